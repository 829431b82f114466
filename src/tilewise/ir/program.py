"""Programs: statements in order, on numbered registers. A lowering writes one, and runs nothing.

The first registers hold the operands of the statement that was lowered, and the next its target.
A traced function is a program too. No step of that changes a register: one that has a place as its
target gives the whole of that register, with the new values in it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tilewise.dtypes import DType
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
    numbers: tuple[Any, ...] = ()  # in a traced function, its scalars: numbers, or their places


class Action(NamedTuple):
    """``result = function(*operands)``: whatever a statement cannot say, such as a sparse step."""

    result: int
    operands: tuple[Place, ...]
    label: str
    function: Callable[..., Any]
    takes_run: bool  # whether the function gets the running program's state first
    has_effect: bool = False  # if so, it runs in its turn even if nothing reads its result


# In the type of an intermediate that is spread: where its tiles lie is left to the plan.
ANY_RANKS = "any"


class Type(NamedTuple):
    """All that a trace knows of an array."""

    structure: Any  # a layout or a packing
    dtype: DType
    backend: Any
    ranks: Any = None  # if it is spread: the communicator, the distribution and their tiling


Step: TypeAlias = Update | Action
# Given the operands, the context in which all steps run.
Setting: TypeAlias = Callable[[Sequence[Any]], AbstractContextManager[object]]


def reads(step: Step) -> list[int]:
    """The registers that a step needs, each as often as it stands."""
    places = (
        (*step.operands, step.target, *step.numbers) if isinstance(step, Update) else step.operands
    )
    return [p.register for p in places if isinstance(p, Place) and p.register is not None]


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    result: int
    setting: Setting | None = None
    # Of a traced function's registers: what later steps take them to hold. A number has a class.
    types: Mapping[int, Any] = field(default_factory=dict)
    # Those whose structure follows from values. They are computed to check it, read or not.
    checked: frozenset[int] = frozenset()
    # Whether it looks at no value, and writes only by statements, reading constants as read-only.
    is_structural: bool = False

    @property
    def nbytes(self) -> int:
        """What it keeps alive, roughly."""
        layouts = {place.layout for step in self.steps for place in step.operands}
        return 2048 * len(self.steps) + sum(layout.nbytes for layout in layouts if layout)

    @cached_property
    def last_reads(self) -> tuple[tuple[int, ...], ...]:
        """For each step, the registers that no later one needs."""
        last: dict[int, int] = {}
        for number, step in enumerate(self.steps):
            last.update(dict.fromkeys([step.result, *reads(step)], number))
        dropped: list[list[int]] = [[] for _ in self.steps]
        for register, number in last.items():
            if register != self.result:
                dropped[number].append(register)
        return tuple(map(tuple, dropped))


# What a lowering gives: a program, or if that depends on the statement's numbers, a way to it.
Lowered: TypeAlias = Program | Callable[[Sequence[complex]], Program]
