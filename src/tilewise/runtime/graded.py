"""Runs a statement on fermionic arrays as plain statements, with tables of signs as factors.

So all that comes later, from ``tw.jit`` to the kernels, needs to know nothing of fermions.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewise.compute.backend import Backend, Buffer, share_bytes
from tilewise.compute.scope import Options, current
from tilewise.dtypes import DType
from tilewise.ir.request import Request, Structure
from tilewise.notation.form import Form
from tilewise.passes.grading.signs import Signed, parities_of, signed
from tilewise.passes.grading.steps import Step, steps_of, steps_of_inner, with_conjugates_ordered
from tilewise.passes.terms import Term, term_of_statement
from tilewise.runtime.quick import signed_runner
from tilewise.runtime.runner import Outcome, Runner
from tilewise.runtime.tensor import Packed, Tensor, Value
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout

_STEP_BYTES = 2048

_steps: Cache[list[Step]] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=64)
_signed: Cache[Signed] = Cache(least_bytes=16 << 20, most_bytes=256 << 20, spared=128)
_terms: Cache[Runner | bool] = Cache(least_bytes=16 << 20, most_bytes=256 << 20, spared=128)


def run_term(term: Term, operands: Sequence[Any], target: Any, options: Options) -> Outcome | None:
    """A small one, on a back end that plans it natively. None if it needs the tables of signs."""
    is_recorded = options.tape is not None or options.trace is not None
    if is_recorded or options.kernels or options.threshold or options.execution_space is not None:
        return None
    dtype, backend = operands[0].dtype, operands[0].backend
    layouts: list[Any] = []
    for x in operands if target is None else (*operands, target):
        if type(x) is not Tensor or x.dtype != dtype or x.backend is not backend or x.spread:
            return None
        layouts.append(x.layout)
    if target is not None and any(share_bytes(x.buffer, target.buffer) for x in operands):
        return None
    if (runner := _terms.get(key := (term, dtype, backend, options.planning, *layouts))) is None:
        nbytes = sum([x.nbytes for x in layouts])
        layouts += [None] * (target is None)
        runner = signed_runner(term, layouts, dtype, backend, options) or False
        _terms.put(key, runner, nbytes + getattr(runner, "nbytes", 0))
    return None if isinstance(runner, bool) else runner.run(target, operands, (), options)


def sign_table(backend: Backend, layout: Layout, dtype: DType) -> Tensor:
    return Tensor(backend, _plus_and_minus_one(backend, dtype), layout, dtype, read_only=True)


@cache
def _plus_and_minus_one(backend: Backend, dtype: DType) -> Buffer:
    return backend.upload(np.array([1, -1]).astype(dtype).view(np.uint8))


def evaluate_graded(
    key: tuple[object, ...],
    form: Form | None,
    typed: Callable[[Form | None], Request],
    operands: Sequence[Value],
    numbers: Sequence[Any],
    target: Value | Structure | None,
    screened: bool,
    evaluate: Callable[..., Outcome],
) -> Outcome:
    """``typed`` gives the request for the statement, or for another form of it."""
    if (steps := _steps.get(key)) is None:
        steps = _planned(form, typed, operands)
        _steps.put(key, steps, _STEP_BYTES * len(steps) + sum(x.structure.nbytes for x in operands))
    registers = dict(enumerate(operands))
    for register, step in enumerate(steps, len(operands)):
        into = target if step is steps[-1] else None
        given = [registers.pop(n) for n in step.reads]
        term = term_of_statement(step.statement) if step.has_signs else None
        if term and (outcome := run_term(term, given, into, current())):
            registers[register] = outcome[0]
            continue
        like = into.structure if isinstance(into, Tensor | Packed) else into
        structures = [x.structure for x in given]
        if not step.has_signs:
            plain: Signed | None = Signed(step.statement, [])
        elif (plain := _signed.get(own := (step.statement, like, *structures))) is None:
            plain = signed(step.statement, structures, like)
            held = [*structures, *(layout for layout, _ in plain.signs)]
            _signed.put(own, plain, _STEP_BYTES + sum(x.nbytes for x in held))
        assert plain is not None
        given += [sign_table(given[0].backend, *table) for table in plain.signs]
        heeds = screened and step is steps[-1]
        outcome = evaluate(plain.statement, (), given, numbers, into, None, heeds)
        registers[register] = outcome[0]
    assert outcome is not None
    return outcome


def _planned(
    form: Form | None, typed: Callable[[Form | None], Request], operands: Sequence[Value]
) -> list[Step]:
    parities = parities_of([x.structure for x in operands])
    is_inner = form is not None and form.kind == "reduce" and form.names == ("inner",)
    if form is not None:
        odd = [parities.get(n, 0) for n in range(len(operands))]
        form = with_conjugates_ordered(form._replace(names=("dot",)) if is_inner else form, odd)
    request = typed(form)
    cut = steps_of_inner if is_inner else steps_of
    return cut(request.statement, len(operands), parities, request.extents())
