"""Slices a statement until its scratch and its kernels' workspace fit under the memory limit."""

from collections.abc import Callable
from typing import NamedTuple

from tilewise.compute.backend import Backend, Settings
from tilewise.errors import TooLargeError
from tilewise.plan.lower import lower
from tilewise.plan.slices import MAX_SLICES, Slicing, finer
from tilewise.plan.statement import Statement
from tilewise.plan.steps import Plan
from tilewise.runtime.executor import Executable

# The default limit, as a share of the device's total memory: the arrays need the rest.
_DEFAULT_SHARE = 0.25
# How often finer slices may fail to lower the peak, as they do while several terms share it.
_PATIENCE = 8


def allowance(backend: Backend, limit: int | None) -> int:
    """The bytes that a statement may use beyond its arrays, under the ``memory_limit`` option."""
    return int(backend.capacity * _DEFAULT_SHARE) if limit is None else limit


class Attempt(NamedTuple):
    plan: Plan
    executable: Executable
    needed: int  # bytes of scratch
    finer: Slicing | None  # what to try next, if that is too much


def fit(
    statement: Statement, backend: Backend, settings: Settings, limit: int | None
) -> tuple[Plan, Executable]:
    """The outcome depends on the limit alone, never on what happens to be free."""
    room = allowance(backend, limit)

    def try_slicing(slicing: Slicing) -> Attempt:
        plan = lower(statement, slicing)
        return attempt(statement, slicing, plan, Executable(plan, backend, settings), room)

    return fitted(try_slicing, backend, room)


def attempt(
    statement: Statement, slicing: Slicing, plan: Plan, executable: Executable, limit: int
) -> Attempt:
    needed = executable.scratch_bytes
    if needed <= limit:
        return Attempt(plan, executable, needed, None)
    following = finer(slicing, plan, executable.workspaces, statement.shape, -(-needed // limit))
    return Attempt(plan, executable, needed, following)


def fitted(
    try_slicing: Callable[[Slicing], Attempt], backend: Backend, limit: int
) -> tuple[Plan, Executable]:
    slicing: Slicing | None = {}
    least, stalls = None, 0
    while slicing is not None and stalls < _PATIENCE:
        plan, executable, needed, slicing = try_slicing(slicing)
        if needed <= limit:
            return plan, executable
        least, stalls = (needed, 0) if least is None or needed < least else (least, stalls + 1)
    raise TooLargeError(
        f"this statement needs {least:,} bytes of scratch on {backend.device}, memory_limit leaves "
        f"{limit:,} free, and no cut into {MAX_SLICES:,} slices or fewer would fit"
    )
