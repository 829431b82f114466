"""The one road from a form and its tensors to a result: plan once, then look up and run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, WeakType, as_dtype
from tilewise.errors import InvalidError, TooLargeError
from tilewise.notation.form import Form, Names
from tilewise.plan.lower import lower
from tilewise.plan.request import APART, OVERLAPS, SAME, OperandSpec, Request
from tilewise.plan.screen import screen
from tilewise.plan.statement import Statement, analyse
from tilewise.plan.steps import Plan
from tilewise.runtime.cache import plans
from tilewise.runtime.executor import Executable
from tilewise.runtime.measure import tile_norms
from tilewise.runtime.options import Options, current
from tilewise.runtime.tensor import Tensor
from tilewise.structure.layout import Layout

_WEAK = {weak.value: weak for weak in WeakType}


class Outcome(NamedTuple):
    tensor: Tensor  # the target itself, if that was written in place
    screening_error: float
    skips_zeros: bool


def evaluate(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any] = (),
    target: Tensor | Layout | None = None,
    dtype: DType | None = None,
    *,
    screened: bool = False,
) -> Outcome:
    """``target[left] = form``. Only a ``screened`` statement heeds the threshold.

    A layout as target asks for a new tensor of that tiling, sparse or dense as it is.
    """
    options = current()
    backend, request, numbers = _request(form, left, operands, scalars, target, dtype)
    threshold = options.threshold if screened else 0.0
    executable, error = _executable(request, backend, options, threshold, operands, numbers)
    if not executable.accepts(numbers):
        request = request._replace(literal=True)
        executable, error = _executable(request, backend, options, threshold, operands, numbers)
    buffers = [operand.buffer for operand in operands]
    result = executable.run(target if isinstance(target, Tensor) else None, buffers, numbers)
    return Outcome(result, error, executable.skips_zeros)


def plan_only(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any] = (),
    target: Tensor | None = None,
    dtype: DType | None = None,
) -> tuple[Plan, Backend]:
    """The plan that :func:`evaluate` would run for a screened statement."""
    backend, request, numbers = _request(form, left, operands, scalars, target, dtype)
    with _within_limits():
        statement = analyse(request)
        if threshold := current().threshold:
            statement = screen(statement, threshold, numbers, lambda n: tile_norms(operands[n]))[0]
        return lower(statement), backend


def _request(
    form: Form,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any],
    target: Tensor | Layout | None,
    dtype: DType | None,
) -> tuple[Backend, Request, Sequence[complex]]:
    layout: Layout | None
    if isinstance(target, Tensor):
        backend, layout, dtype = target.backend, target.layout, target.dtype
        start = target.buffer.address
        end = start + target.buffer.nbytes
    else:
        backend = operands[0].backend if operands else get_backend(current().device)
        layout, start, end = target, 0, 0
    specs: list[OperandSpec] = []
    for operand in operands:
        if operand.backend is not backend:
            other = "operand 1" if layout is target else "the target"
            raise InvalidError(
                f"operand {len(specs) + 1} is on {operand.backend.device}, but "
                f"{other} is on {backend.device}; "
                "move one of them with to_device"
            )
        buffer, alias = operand.buffer, APART
        if buffer.address < end and start < buffer.address + buffer.nbytes:
            same = buffer.address == start and operand.layout is layout and operand.dtype == dtype
            alias = SAME if same else OVERLAPS
        specs.append((operand.layout, operand.dtype, alias))
    types: tuple[DType | WeakType, ...] = ()
    if scalars:
        types = tuple(
            as_dtype(s.dtype) if isinstance(s, np.generic) else _WEAK[type(s)] for s in scalars
        )
        scalars = [s.item() if isinstance(s, np.generic) else s for s in scalars]
    exists = layout is not target
    return backend, Request(form, left, tuple(specs), types, layout, dtype, exists), scalars


def _executable(
    request: Request,
    backend: Backend,
    options: Options,
    threshold: float,
    operands: Sequence[Tensor],
    numbers: Sequence[complex],
) -> tuple[Executable, float]:
    key: tuple[Any, ...] = (request, backend, options.settings)
    statement, error = None, 0.0
    if threshold:
        with _within_limits():
            statement, survivors, error = screen(
                _analysed(request), threshold, numbers, lambda n: tile_norms(operands[n])
            )
        key = (key, survivors)
    executable = plans.get(key)
    if executable is None:
        with _within_limits():
            plan = lower(statement or analyse(request))
        executable = Executable(plan, backend, options.settings)
        plans.put(key, executable, executable.nbytes + _key_bytes(request))
    return executable, error


def _analysed(request: Request) -> Statement:
    statement: Statement | None = plans.get(request)
    if statement is None:
        statement = analyse(request)
        plans.put(request, statement, 2 * _key_bytes(request))
    return statement


def _key_bytes(request: Request) -> int:
    return sum(layout.nbytes for layout in {layout for layout, _, _ in request.operands})


@contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise
    except MemoryError as error:
        raise TooLargeError(
            "the statement's tables do not fit in memory; use larger tiles"
        ) from error
    except RecursionError as error:
        raise TooLargeError("the statement nests too deeply; split it into several") from error
