"""Runs the steps of a traced program one at a time."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from tilewise.compute.scope import current, overridden
from tilewise.dtypes import python_numbers
from tilewise.ir.nodes import Input, copy_as
from tilewise.ir.program import ANY_RANKS, Action, Place, Step, Type, Update, reads
from tilewise.ir.statement import Statement
from tilewise.passes.sharing import needed_steps
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Home, Packed, Tensor, allocate_as_placed, tensor_of
from tilewise.structure.owners import reach


class Changed(Exception):
    """A step gave another structure than the steps after it were traced for."""


def type_of(value: Any) -> Any:
    if not isinstance(value, Tensor | Packed):
        return type(value)
    spread = value.spread
    ranks = spread and (spread.comm, spread.distribution, spread.tiling)
    return Type(value.structure, value.dtype, value.backend, ranks)


def unset_like(own: Type) -> Tensor:
    """An uninitialised tensor with the very layout, which need not be a packed one."""
    layout, ranks = own.structure, own.ranks
    if isinstance(ranks, tuple):
        tensor = allocate_as_placed(own.backend, layout, own.dtype, Home(*ranks[:2]))
        assert tensor.spread is not None
        tensor.spread.tiling = ranks[2]
        return tensor
    elements = (
        layout.elements if layout.is_canonical else int(reach(layout.blocks)[1].max(initial=0))
    )
    return Tensor(
        own.backend, own.backend.allocate(elements * own.dtype.itemsize), layout, own.dtype
    )


def duplicate(value: Any) -> Any:
    """A copy that has the very same structure."""
    if isinstance(value, Tensor):
        return _write(unset_like(type_of(value)), value)
    return value if value.is_immutable else value.copied(duplicate)


def read(place: Place, registers: Mapping[Any, Any]) -> Any:
    value = registers[place.register]
    return value if place.layout is None else tensor_of(value).viewed(place.layout)


def numbers_of(numbers: Sequence[Any], registers: Mapping[Any, Any]) -> list[Any]:
    found = [registers[x.register] if type(x) is Place else x for x in numbers]
    return python_numbers(found)


def run_step(step: Step, registers: dict[Any, Any], types: Mapping[int, Any]) -> None:
    """A target that is a place is overwritten."""
    given = [read(place, registers) for place in step.operands]
    if isinstance(step, Action):
        value = step.function(*given)
    else:
        into, numbers = step.target, numbers_of(step.numbers, registers)
        target: Any = read(into, registers) if isinstance(into, Place) else into
        # With no operand to follow, a statement takes its device from the options.
        with nullcontext() if given else overridden({"device": _device(step, types)}):
            value = evaluate(step.statement, (), given, numbers, target)[0]
        if isinstance(into, Place) and into.layout is not None:
            if value is not target:
                _write(target, value)
            value = registers[into.register]
    wanted = types.get(step.result)
    if wanted and type_of(value) != wanted and getattr(wanted, "ranks", None) is not ANY_RANKS:
        raise Changed(step.result)
    registers[step.result] = value


def _device(step: Step, types: Mapping[int, Any]) -> str:
    return str(types[step.result].backend.device if step.result in types else current().device)


def _write(target: Tensor, source: Tensor) -> Tensor:
    free = tuple(range(len(source.layout.shape)))
    value = copy_as(Input(source.dtype, (), 0, free), source.dtype)
    statement = Statement(value, free, tuple(f"i{axis}" for axis in free), copies=True)
    return evaluate(statement, (), [source], (), target)[0]


class Probe:
    """Runs as much of an unfinished program as it takes to see one result, and each step once."""

    def __init__(self, given: Mapping[int, Any]) -> None:
        self._given, self._values = given, dict[Any, Any]()
        self._waiting: list[Step] = []
        self._seen = 0

    def forget(self, steps: Sequence[Step], remaining: int) -> None:
        gone = {step.result for step in steps}
        self._waiting = [step for step in self._waiting if step.result not in gone]
        self._seen = min(self._seen, remaining)

    def value(
        self,
        register: int,
        steps: Sequence[Step],
        types: Mapping[int, Any],
        live: Collection[Any] | None,
    ) -> Any:
        """Only the ``live`` registers can be read by steps to come; None stands for all."""
        waiting, values = [*self._waiting, *steps[self._seen :]], self._values
        self._seen, self._waiting = len(steps), waiting
        values |= self._given
        now = needed_steps([step for step in waiting if step.result not in values], [register])
        with overridden({"trace": None, "is_probe": True, "recorder": None}):
            for step in now:
                if isinstance(step, Update) and isinstance(into := step.target, Place):
                    values[None] = duplicate(values[into.register])
                    step = step._replace(target=Place(None, into.layout))
                run_step(step, values, types)
        self._waiting = [step for step in waiting if step.result not in values]
        if live is not None:
            self._waiting = needed_steps(self._waiting, live)
            kept = {register, *live, *(r for step in self._waiting for r in reads(step))}
            self._values = {r: value for r, value in values.items() if r in kept and r is not None}
        return values[register]
