"""The one road from a form and its tensors to a result: plan once, then look up and run."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, WeakType, as_dtype
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import Form, Names
from tilewise.plan.flat import flat_plan
from tilewise.plan.request import APART, OVERLAPS, SAME, Request
from tilewise.plan.screen import Screened, screen
from tilewise.plan.statement import Statement, analyse
from tilewise.plan.steps import Plan
from tilewise.runtime import spaces
from tilewise.runtime.cache import plans
from tilewise.runtime.executor import Executable
from tilewise.runtime.fit import allowance, fit
from tilewise.runtime.lanes import lanes_of
from tilewise.runtime.measure import tile_norms
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor, check_room
from tilewise.runtime.wording import caller, formula
from tilewise.structure.layout import Layout

_WEAK = {weak.value: weak for weak in WeakType}

# A request's fields as a plain tuple, which is quicker to make: most are only looked up.
_Fields: TypeAlias = tuple[Any, ...]


def evaluate(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any] = (),
    target: Tensor | Layout | None = None,
    dtype: DType | None = None,
    screened: bool = False,
    placed: bool = False,
) -> tuple[Tensor, float, bool]:
    """``target[left] = form``. Only a ``screened`` statement heeds the threshold.

    A layout as target asks for a new tensor of that tiling, sparse or dense as it is. Returns the
    result, which is the target itself if that was written in place; the bound on what screening
    left out; and whether a reduction passed over absent tiles. A statement is ``placed`` once its
    execution space has been heeded.
    """
    options = current()
    if not (options.is_plain or placed):
        return _evaluate_in_space(form, left, operands, scalars, target, dtype, screened)
    backend, fields, numbers = _request(form, left, operands, scalars, target, dtype)
    existing = target if isinstance(target, Tensor) else None
    is_spread = existing is not None and existing.spread is not None
    for operand in operands:
        is_spread = is_spread or operand.spread is not None
    if is_spread:
        return _evaluate_spread(Request(*fields), backend, operands, existing, numbers, screened)
    statement, survivors, error = None, None, 0.0
    while True:
        if screened and options.threshold:
            statement, survivors, error = _screened(
                Request(*fields), options.threshold, operands, numbers
            )
        key = (fields, backend, options.planning, survivors)
        executable = plans.get(key) or _prepare(key, Request(*fields), backend, statement)
        if (values := executable.arguments(numbers)) is not None:
            break
        # A literal plan folds no scalars, so it takes any.
        fields = Request(*fields)._replace(literal=True)
    if options.streams > 1 and (lanes := lanes_of(backend)):
        result = lanes.run(options.streams, executable, existing, operands, values, options.cancel)
    else:
        result = executable.run(existing, operands, values, options.cancel)
    return result, error, executable.skips_zeros


def evaluate_text(
    text: str,
    operands: Sequence[Tensor],
    parse: Callable[[str, Sequence[Tensor]], tuple[Form, Names]],
) -> Tensor | None:
    """The commonest case of :func:`evaluate`, at half its cost: the plan is found by the text.

    The result is new, and there are no scalars. None if the options or the operands ask for more.
    """
    options = current()
    if not options.is_plain or options.threshold or options.streams > 1:
        return None
    facts: list[object] = [text, options.planning]
    for operand in operands:
        if operand.spread is not None:
            return None
        facts += (operand.layout, operand.dtype, operand.backend)
    executable: Executable | None = plans.get(key := tuple(facts))
    if executable is None:
        backend, fields, _ = _request(*parse(text, operands), operands, (), None, None)
        executable = _prepare(key, Request(*fields), backend, None)
    return executable.run(None, operands, executable.arguments(()) or (), options.cancel)


def _evaluate_in_space(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any],
    target: Tensor | Layout | None,
    dtype: DType | None,
    screened: bool,
) -> tuple[Tensor, float, bool]:
    def run(twins: Sequence[Tensor], into: Tensor | Layout | None) -> tuple[Tensor, float, bool]:
        return evaluate(form, left, twins, scalars, into, dtype, screened, placed=True)

    recorder = current().recorder
    with recorder.statement(formula(form, left), caller()) if recorder else nullcontext():
        home, fields, _ = _request(form, left, operands, scalars, target, dtype)
        away, setting = spaces.choose(home, Request(*fields), operands, target)
        if away is home:
            return run(operands, target)
        with setting:
            return spaces.visit(home, away, operands, target, run)


def plan_only(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any] = (),
    target: Tensor | None = None,
    dtype: DType | None = None,
) -> tuple[Plan, Backend]:
    """The plan that :func:`evaluate` would run for a screened statement."""
    backend, fields, numbers = _request(form, left, operands, scalars, target, dtype)
    request, options = Request(*fields), current()
    backend = spaces.choose(backend, request, operands, target)[0]
    if any(tensor is not None and tensor.spread is not None for tensor in (target, *operands)):
        from tilewise.runtime.ranks import SpreadStatement

        spread = SpreadStatement(request, backend, operands, target, numbers)
        if options.threshold:
            return spread.plan(_screened(spread.request, options.threshold, operands, numbers))
        return spread.plan(None)
    with within_limits("planning this statement"):
        if options.threshold:
            statement = _screened(request, options.threshold, operands, numbers).statement
        else:
            statement = analyse(request)
        return fit(statement, backend, options.settings, options.memory_limit)[0], backend


def _evaluate_spread(
    request: Request,
    backend: Backend,
    operands: Sequence[Tensor],
    target: Tensor | None,
    numbers: Sequence[complex],
    screened: bool,
) -> tuple[Tensor, float, bool]:
    from tilewise.runtime.ranks import SpreadStatement

    spread, threshold = (
        SpreadStatement(request, backend, operands, target, numbers),
        current().threshold,
    )
    left = (
        _screened(spread.request, threshold, operands, numbers) if screened and threshold else None
    )
    return spread.run(left) or _evaluate_spread(
        request._replace(literal=True), backend, operands, target, numbers, screened
    )


def _request(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any],
    target: Tensor | Layout | None,
    dtype: DType | None,
) -> tuple[Backend, _Fields, Sequence[complex]]:
    layout: Layout | None
    if isinstance(target, Tensor):
        backend, layout, dtype = target.backend, target.layout, target.dtype
        start = target.buffer.address
        end = start + target.buffer.nbytes
    else:
        backend = operands[0].backend if operands else get_backend(current().device)
        layout, start, end = target, 0, 0
    specs = []
    for operand in operands:
        if operand.backend is not backend:
            other = "operand 1" if layout is target else "the target"
            raise InvalidError(
                f"operand {operands.index(operand) + 1} is on {operand.backend.device}, but "
                f"{other} is on {backend.device}; move one of them with to_device"
            )
        buffer, alias = operand.buffer, APART
        if buffer.address < end and start < buffer.address + buffer.nbytes:
            same = buffer.address == start and operand.layout is layout and operand.dtype == dtype
            alias = SAME if same else OVERLAPS
        specs.append((operand.layout, operand.dtype, alias))
    types: tuple[DType | WeakType, ...] = ()
    if scalars:
        types = tuple([_WEAK.get(type(s)) or as_dtype(s.dtype) for s in scalars])
        scalars = [s.item() if isinstance(s, np.generic) else s for s in scalars]
    return backend, (form, left, tuple(specs), types, layout, dtype, layout is not target), scalars


def _prepare(
    key: object, request: Request, backend: Backend, screened: Statement | None
) -> Executable:
    settings, memory_limit = current().settings, current().memory_limit
    with within_limits("planning this statement"):
        flat = None if screened else flat_plan(request)
        executable = Executable(flat, backend, settings) if flat else None
        if executable is None or executable.scratch_bytes > allowance(backend, memory_limit):
            statement = screened or analyse(request)
            if not (statement.sparse or request.target_exists):
                check_room(prod(statement.shape.values()), statement.value.dtype, backend)
            _, executable = fit(statement, backend, settings, memory_limit)
    plans.put(key, executable, executable.nbytes + request.nbytes)
    return executable


def _screened(
    request: Request, threshold: float, operands: Sequence[Tensor], numbers: Sequence[complex]
) -> Screened:
    with within_limits("planning this statement"):
        statement: Statement | None = plans.get(request)
        if statement is None:
            statement = analyse(request)
            plans.put(request, statement, 2 * request.nbytes)
        return screen(statement, threshold, numbers, lambda n: tile_norms(operands[n]))
