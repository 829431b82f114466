"""Programs: statements in order, on numbered registers. A lowering writes one, and runs nothing.

The first registers hold the operands of the statement that was lowered, and the next its target.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tilewise.ir.statement import Statement
from tilewise.structure.layout import Layout
from tilewise.structure.lazy import cached_property


class Place(NamedTuple):
    """What a register holds; with a layout, its memory as a plain tensor of that layout."""

    register: int | None  # None for a layout with no memory, which serves as a mask
    layout: Layout | None = None


class Update(NamedTuple):
    """``result = statement(operands)``, written into ``target`` if that is a place."""

    result: int
    operands: tuple[Place, ...]
    statement: Statement
    target: Hashable  # a place; else a layout or a packing for a new result, or None
    # The factor by which what screening leaves out here counts in the whole; 0 for no screening.
    gain: float
    memory_limit: int | None = None  # in place of the option's


class Action(NamedTuple):
    """``result = function(*operands)``: whatever a statement cannot say, such as a sparse step."""

    result: int
    operands: tuple[Place, ...]
    label: str
    function: Callable[..., Any]
    takes_run: bool  # whether the function gets the running program's state first


Step: TypeAlias = Update | Action
# Given the operands, the context in which all steps run.
Setting: TypeAlias = Callable[[Sequence[Any]], AbstractContextManager[object]]


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    result: int
    setting: Setting | None = None

    @property
    def nbytes(self) -> int:
        """What it keeps alive, roughly."""
        layouts = {place.layout for step in self.steps for place in step.operands}
        return 2048 * len(self.steps) + sum(layout.nbytes for layout in layouts if layout)

    @cached_property
    def last_reads(self) -> tuple[tuple[int, ...], ...]:
        """For each step, the registers that no later one needs."""
        last: dict[int | None, int] = {}
        for number, step in enumerate(self.steps):
            target = step.target if isinstance(step, Update) else None
            places = (*step.operands, target) if isinstance(target, Place) else step.operands
            last.update(dict.fromkeys([step.result, *(place.register for place in places)], number))
        dropped: list[list[int]] = [[] for _ in self.steps]
        for register, number in last.items():
            if register is not None and register != self.result:
                dropped[number].append(register)
        return tuple(map(tuple, dropped))


# What a lowering gives: a program, or if that depends on the statement's numbers, a way to it.
Lowered: TypeAlias = Program | Callable[[Sequence[complex]], Program]
