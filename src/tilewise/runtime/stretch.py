"""Joins the plans of many statements into one, whose intermediates all lie in one arena."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.scope import Options
from tilewise.ir.nodes import Operand
from tilewise.ir.program import Place, Type, Update, reads
from tilewise.passes.editing import request_of
from tilewise.plan.lean import lean_plan
from tilewise.plan.plain import plain_plan
from tilewise.plan.statement import analyse
from tilewise.plan.steps import Plan, Schedule, Step
from tilewise.runtime.executor import Executable
from tilewise.runtime.fit import allowance, fit
from tilewise.runtime.graphs import Graphed, uses_graphs
from tilewise.runtime.steps import numbers_of, run_step
from tilewise.runtime.tensor import Tensor, check_room
from tilewise.runtime.wording import caller
from tilewise.structure.layout import dense_layout
from tilewise.structure.owners import held_elements
from tilewise.tables import Contraction, GroupedContraction

_TINY = 1024  # bytes


class Stretch:
    """Statements on plain tensors of one device. ``dead`` are the registers that end with them."""

    def __init__(
        self,
        updates: Sequence[Update],
        types: Mapping[int, Type],
        dead: Collection[int],
        options: Options,
    ) -> None:
        self.updates, self.types, self._options = updates, types, options
        first = types[updates[0].result]
        self.backend = backend = first.backend
        # The register that first had each one's memory.
        self._homes = homes = dict[Any, Any]()
        for update in updates:
            into = update.target.register if isinstance(update.target, Place) else update.result
            homes[update.result] = homes.get(into, into)
        read = dict.fromkeys(register for update in updates for register in reads(update))
        self.given = {register for register in read if register not in homes}
        self._inputs = [r for r in read if r in self.given and isinstance(types[r], Type)]
        self._kept = [(register, home) for register, home in homes.items() if register not in dead]
        self._moved = [(register, home) for register, home in self._kept if register != home]
        self._new = [
            (home, types[home].structure, types[home].dtype, _bytes(types[home]))
            for home in dict.fromkeys(home for _, home in self._kept if home not in self.given)
        ]
        self._allocate = (
            partial(_pooled, backend) if uses_graphs(backend, options) else backend.allocate
        )
        self._numbers = [x for update in updates for x in update.numbers]
        self._nothing = Tensor(backend, backend.allocate(0), dense_layout(()), first.dtype)
        self.plan, self.executable = self._prepared()
        is_constant = not any(isinstance(x, Place) for x in self._numbers)
        self._arguments = self.executable.arguments(self._numbers) if is_constant else None

    def run(self, registers: dict[Any, Any], options: Options) -> None:
        if (recorder := options.recorder) is not None and not recorder.has_statement():
            with recorder.statement(f"a program of {len(self.updates)} statements", caller()):
                return self.run(registers, options)
        if not self._ran_joined(registers, options):
            return self._run_each(registers)
        for register, home in self._moved:
            registers[register] = registers[home] if home in self.given else registers.pop(home)
            registers[register].forget_measures()
        return None

    def _ran_joined(self, registers: dict[Any, Any], options: Options) -> bool:
        """False if some number is 0 or not finite, so that it cannot be folded into a product."""
        if (arguments := self._arguments or self._arguments_for(registers)) is None:
            return False
        self.executable.run(self._nothing, self._tensors(registers), arguments, options.cancel)
        return True

    def _arguments_for(self, registers: Mapping[Any, Any]) -> list[Any] | None:
        return self.executable.arguments(numbers_of(self._numbers, registers))

    def _tensors(self, registers: dict[Any, Any]) -> list[Tensor]:
        """The inputs, and then new memory for what outlives the stretch."""
        backend, tensors = self.backend, [registers[register] for register in self._inputs]
        for home, layout, dtype, nbytes in self._new:
            registers[home] = tensor = Tensor(backend, self._allocate(nbytes), layout, dtype)
            tensors.append(tensor)
        return tensors

    def _run_each(self, registers: dict[Any, Any]) -> None:
        last = {r: update.result for update in self.updates for r in reads(update)}
        kept = {*self.given, *dict(self._kept)}
        for update in self.updates:
            run_step(update, registers, self.types)
            for register in set(reads(update)) - kept:
                if last[register] == update.result:
                    del registers[register]

    def _prepared(self) -> tuple[Plan, Executable]:
        backend, options = self.backend, self._options
        for _, layout, dtype, _ in self._new:
            check_room(layout.elements, dtype, backend)
        kind = Graphed if uses_graphs(backend, options) else Executable
        for is_fitted in (False, True):
            plans = [self._plan(update, is_fitted) for update in self.updates]
            executable = kind(plan := self._joined(plans), backend, options.settings)
            needed = max(executable.workspaces, default=0) + max(own.arena for own in plans)
            if needed <= allowance(backend, options.memory_limit):
                break
        return plan, executable

    def _plan(self, update: Update, is_fitted: bool) -> Plan:
        options = self._options
        request = request_of(update, self.types, options.memory_limit)
        plain, layout = plain_plan(request), self.types[update.result].structure
        if plain and plain.layout is layout and plain.in_place == request.target_exists:
            return plain
        for literal in (False, True):
            bound = analyse(request._replace(literal=literal))
            plan = None if is_fitted else lean_plan(bound)[1]
            if plan is None or plan.arena > allowance(self.backend, options.memory_limit):
                plan = fit(bound, self.backend, options.settings, options.memory_limit)[0]
            if _can_fold(plan, [1.0 if isinstance(x, Place) else x for x in update.numbers]):
                break
        assert plan is not None
        assert plan.in_place if request.target_exists else plan.layout is layout
        return plan

    def _joined(self, plans: Sequence[Plan]) -> Plan:
        outer = [*self._inputs, *(home for home, *_ in self._new)]
        slots = {register: 1 + number for number, register in enumerate(outer)}
        schedule, numbers = Schedule(1 + len(slots)), 0

        def scratch(nbytes: int) -> int:
            schedule.sizes.append(nbytes)
            return schedule.first_scratch + len(schedule.sizes) - 1

        for update, plan in zip(self.updates, plans, strict=True):
            if (home := self._homes[update.result]) not in slots:
                slots[home] = scratch(_bytes(self.types[home]))
            registers = [home, *(place.register for place in update.operands)]
            own = [slots[self._homes.get(r, r)] for r in registers]
            own += [scratch(nbytes) for _, nbytes in plan.scratch]
            schedule.steps += [_moved(step, own, numbers) for step in plan.steps]
            numbers += len(update.numbers)
        nothing, first = self._nothing, schedule.first_scratch
        steps = tuple(schedule.steps)
        return Plan(steps, nothing.layout, nothing.dtype, True, first, schedule.arena())


def _pooled(backend: Backend, nbytes: int) -> Buffer:
    """Tiny blocks are cut from slabs in turn, so their addresses would not soon come again."""
    return backend.allocate(nbytes) if nbytes >= _TINY else backend.allocate(_TINY).part(0, nbytes)


def _bytes(own: Type) -> int:
    """That this process holds."""
    layout, ranks = own.structure, own.ranks
    held = held_elements(layout.blocks, ranks[0].rank) if ranks else layout.elements
    return int(held * own.dtype.itemsize)


def _can_fold(plan: Plan, numbers: Sequence[complex]) -> bool:
    products = (x for x in plan.steps if isinstance(x.table, Contraction | GroupedContraction))
    return all(step.scalars[0].is_ordinary(numbers) for step in products)


def _moved(step: Step, slots: Sequence[int], first_number: int) -> Step:
    def moved(operand: Operand) -> Operand:
        return replace(operand, slot=slots[operand.slot])

    scalars = tuple(
        x._replace(factors=tuple(f._replace(slot=f.slot + first_number) for f in x.factors))
        for x in step.scalars
    )
    return Step(step.table, moved(step.out), tuple(map(moved, step.inputs)), scalars)
