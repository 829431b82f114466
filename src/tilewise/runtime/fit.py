"""Slices a statement until its scratch and its kernels' workspace fit under the memory limit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilewise.compute.backend import Backend, Settings
from tilewise.errors import TooLargeError
from tilewise.plan.lean import lean_plan
from tilewise.plan.lower import lower, lower_sample
from tilewise.plan.slices import Slicing, finer, slice_count
from tilewise.plan.statement import Bound
from tilewise.plan.steps import Plan
from tilewise.runtime.executor import Executable

# The default limit, as a share of the device's total memory: the arrays need the rest.
_DEFAULT_SHARE = 0.25
# How often finer slices may fail to lower the peak, as they do while several terms share it.
_PATIENCE = 8
# With no more slices than this, a search for fewer is not worth the kernels that it compiles.
_FEW_SLICES = 32


def allowance(backend: Backend, limit: int | None) -> int:
    """The bytes that a statement may use beyond its arrays, under the ``memory_limit`` option."""
    return int(backend.capacity * _DEFAULT_SHARE) if limit is None else limit


class Attempt(NamedTuple):
    plan: Plan
    executable: Executable | None  # None if the plan's own scratch is already too much
    needed: int  # bytes of scratch
    finer: Slicing | None  # what to try next, if that is too much


def fit(
    statement: Bound, backend: Backend, settings: Settings, limit: int | None
) -> tuple[Plan, Executable]:
    """The outcome depends on the limit alone, never on what happens to be free."""
    room, is_relaxed = allowance(backend, limit), False
    if getattr(type(backend), "rounds_sums", False):
        statement = replace(statement, rounds_sums=True)

    def tried(slicing: Slicing, plan: Plan) -> Attempt:
        executable = Executable(plan, backend, settings) if plan.arena <= room else None
        return attempt(statement, slicing, plan, executable, room)

    def sampled(slicing: Slicing) -> Attempt:
        return tried(slicing, lower_sample(statement, slicing))

    def try_slicing(slicing: Slicing) -> Attempt:
        nonlocal is_relaxed
        # If one slice does not fit, there is no need to plan thousands.
        if slicing and (sample := sampled(slicing)).needed > room:
            return sample
        if slicing and not is_relaxed and slice_count(statement, slicing) > _FEW_SLICES:
            slicing, is_relaxed = _relaxed(slicing, lambda cut: sampled(cut).needed <= room), True
        return (
            tried(slicing, lower(statement, slicing)) if slicing else tried(*lean_plan(statement))
        )

    return fitted(try_slicing, backend, room)


def _relaxed(slicing: Slicing, fits: Callable[[Slicing], bool]) -> Slicing:
    """Without the cuts that did not help, or that later ones made needless."""
    for index in slicing:
        if fits(uncut := {**slicing, index: 1}):
            slicing = uncut
        while slicing[index] > 2 and fits(halved := {**slicing, index: -(-slicing[index] // 2)}):
            slicing = halved
    return slicing


def attempt(
    statement: Bound, slicing: Slicing, plan: Plan, executable: Executable | None, limit: int
) -> Attempt:
    needed = executable.scratch_bytes if executable else plan.arena
    if needed <= limit:
        return Attempt(plan, executable, needed, None)
    workspaces = executable.workspaces if executable else [0] * len(plan.steps)
    following = finer(statement, slicing, plan, workspaces, -(-needed // limit))
    return Attempt(plan, executable, needed, following)


def fitted(
    try_slicing: Callable[[Slicing], Attempt], backend: Backend, limit: int
) -> tuple[Plan, Executable]:
    slicing: Slicing | None = {}
    least, stalls = None, 0
    while slicing is not None and stalls < _PATIENCE:
        plan, executable, needed, slicing = try_slicing(slicing)
        if executable is not None and needed <= limit:
            return plan, executable
        least, stalls = (needed, 0) if least is None or needed < least else (least, stalls + 1)
    raise TooLargeError(
        f"this statement needs {least:,} bytes of scratch on {backend.device}, memory_limit leaves "
        f"{limit:,} free, and no finer slices would fit"
    )
