"""Block-sparse statements on a card, whose tables the compiled planner writes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewise.compute.cpu.quick.tabling import Place, Tabler
from tilewise.compute.cpu.quick.words import ARENA_SLOT, RESULT_SLOT
from tilewise.compute.scope import Options
from tilewise.dtypes import DType
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.nodes import Operand
from tilewise.ir.statement import Statement
from tilewise.plan.steps import Plan, Schedule, Step, arena_bytes
from tilewise.runtime.called import Template
from tilewise.runtime.executor import Executable
from tilewise.runtime.explain import describe
from tilewise.runtime.fit import allowance
from tilewise.runtime.lanes import run_in_lane
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Tensor
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout
from tilewise.structure.pattern import Pattern
from tilewise.tables import Map
from tilewise.tables.recipe import Recipe


class Scheduled(NamedTuple):
    steps: tuple[Step, ...]
    places: tuple[tuple[int, int], ...]  # of the scratch
    table: bytes | None  # of the result's layout; None if the target keeps its own
    elements: int

    @property
    def scratch(self) -> int:
        return arena_bytes(self.places)

    @property
    def flops(self) -> int:
        return sum([step.table.flops for step in self.steps])


class TablePlanner:
    def __init__(self, recipe: Recipe, operands: int) -> None:
        self._tabler, self._first_scratch = Tabler(recipe), 1 + operands
        self._dtype, self._names = recipe.steps[-1].dtype, recipe.names

    def plan(self, tables: Sequence[bytes], threads: int, merges: bool = True) -> Scheduled | None:
        if (found := self._tabler.plan(tables, 1, merges)) is None:
            return None
        schedule, numbers = Schedule(self._first_scratch), dict[int, int]()

        def operand(place: Place) -> Operand:
            if place.slot != ARENA_SLOT:
                return _named(place.slot - RESULT_SLOT, place.indices, self._dtype)
            if (number := numbers.setdefault(place.start, len(numbers))) == len(schedule.sizes):
                schedule.sizes.append(place.nbytes)
            return _named(self._first_scratch + number, place.indices, self._dtype)

        for table, places, scalars in found.steps:
            out, *inputs = map(operand, places)
            own = tuple(scalars) if isinstance(table, Map) else (Coefficient(table.dtype),)
            schedule.steps.append(Step(table, out, tuple(inputs), own))
        schedule.borrow_result(found.elements * self._dtype.itemsize)
        return Scheduled(tuple(schedule.steps), schedule.arena(), found.result, found.elements)

    def runner(
        self, found: Scheduled, layout: Layout, template: Template, options: Options
    ) -> "Tabled | None":
        """None if it has to be sliced."""
        steps, places, table, _ = found
        plan = Plan(
            steps, layout, self._dtype, table is None, self._first_scratch, places, self._names
        )
        executable = Executable(plan, backend := template.backend, options.settings)
        fits = executable.scratch_bytes <= allowance(backend, options.memory_limit)
        return Tabled(plan, executable, template.statement) if fits else None


@lru_cache(maxsize=1024)
def _named(slot: int, indices: tuple[int, ...], dtype: DType) -> Operand:
    """A step needs only the buffer of a tensor, and an explanation only its indices."""
    return Operand(dtype, (), slot, Blocks.packed(Pattern.full(dict.fromkeys(indices, 1))))


class Tabled:
    def __init__(self, plan: Plan, executable: Executable, statement: Statement) -> None:
        self._plan, self._executable, self._statement = plan, executable, statement
        self.nbytes = executable.nbytes

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        plan, executable = self._plan, self._executable
        if (rehearsal := options.rehearsal) is not None:
            rehearsal.planned(describe(plan, backend := executable.backend), self._statement)
            if not rehearsal.is_live:
                made = rehearsal.hollow_tensor(backend, plan.layout, plan.dtype)
                return target if plan.in_place else made, 0.0
        values = executable.arguments(numbers)
        assert values is not None, "no number is folded into a product"
        return run_in_lane(executable, target, operands, values, options), 0.0
