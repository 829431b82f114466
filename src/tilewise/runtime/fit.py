"""Slices a statement until its scratch and its kernels' workspace fit under the memory limit."""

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


def fit(
    statement: Statement, backend: Backend, settings: Settings, limit: int | None
) -> tuple[Plan, Executable]:
    """The outcome depends on the limit alone, never on what happens to be free."""
    limit = allowance(backend, limit)
    slicing: Slicing | None = {}
    least, stalls = None, 0
    while slicing is not None and stalls < _PATIENCE:
        plan = lower(statement, slicing)
        executable = Executable(plan, backend, settings)
        needed = executable.scratch_bytes
        if needed <= limit:
            return plan, executable
        least, stalls = (needed, 0) if least is None or needed < least else (least, stalls + 1)
        slicing = finer(slicing, plan, executable.workspaces, statement.shape, -(-needed // limit))
    raise TooLargeError(
        f"this statement needs {least:,} bytes of scratch on {backend.device}, memory_limit leaves "
        f"{limit:,} free, and no cut into {MAX_SLICES:,} slices or fewer would fit"
    )
