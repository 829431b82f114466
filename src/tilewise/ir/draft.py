"""Writes the program that a statement is lowered to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewise.dtypes import BOOL, DType
from tilewise.ir.nodes import Input, Node
from tilewise.ir.program import Action, Place, Program, Setting, Step, Update
from tilewise.ir.request import Request, Structure
from tilewise.ir.statement import Statement
from tilewise.ir.verify import verify
from tilewise.structure.layout import Layout


class Draft:
    """A program as it is written. The slots of the graphs given to it count in ``places``."""

    def __init__(self, request: Request, is_structural: bool = False) -> None:
        self.request, self.statement = request, request.statement
        self.is_structural = is_structural and not request.screened
        self.places = [Place(register) for register in range(len(request.operands))]
        # The request's own target, as a step would name it.
        self.target: Place | Structure | None = request.target
        if request.target_exists:
            self.target = Place(len(request.operands))
        self.names = self.statement.names
        self._steps: list[Step] = []
        self._slots: dict[Place, int] = {}

    @property
    def target_place(self) -> Place:
        """Of a target that exists."""
        assert isinstance(self.target, Place)
        return self.target

    def new_index(self, name: str) -> int:
        self.names += (name,)
        return len(self.names) - 1

    def structure(self, leaf: Input) -> Structure | None:
        """None if the leaf is not one of the request's own operands."""
        operands = self.request.operands
        return operands[leaf.slot].structure if leaf.slot < len(operands) else None

    def read(self, place: Place, dtype: DType, labels: Sequence[int]) -> Input:
        if place not in self._slots:
            self._slots[place] = len(self.places)
            self.places.append(place)
        return Input(dtype, (), self._slots[place], tuple(labels))

    def moved(self, leaf: Input, place: Place, labels: Sequence[int] | None = None) -> Input:
        """A leaf that reads another place in the stead of ``leaf``."""
        new = self.read(place, leaf.dtype, leaf.labels if labels is None else labels)
        return replace(new, is_exact=leaf.is_exact)

    def guide(self, layout: Layout, labels: Sequence[int]) -> Input:
        """A leaf that is good only for its pattern."""
        return self.read(Place(None, layout), BOOL, labels)

    def part(
        self, value: Node, free: Sequence[int], **fields: Any
    ) -> tuple[Statement, tuple[Place, ...]]:
        """A graph as a statement of its own, and the place of each of its operands."""
        slots: dict[int, int] = {}
        value = value.with_inputs(lambda x: replace(x, slot=slots.setdefault(x.slot, len(slots))))
        statement = Statement(value, tuple(free), self.names, **fields)
        verify(statement)
        return statement, tuple(self.places[slot] for slot in slots)

    def update(
        self,
        value: Node,
        free: Sequence[int],
        target: Place | Structure | None = None,
        gain: float = 0.0,
        memory_limit: int | None = None,
        **fields: Any,
    ) -> Place:
        statement, operands = self.part(value, free, **fields)
        self._steps.append(Update(self._next(), operands, statement, target, gain, memory_limit))
        return Place(self._steps[-1].result)

    def assign(self, value: Node, target: Place | Structure | None, gain: float = 1.0) -> Place:
        """The request's own statement, with another graph for its value."""
        own = self.statement
        assert value.dtype == own.value.dtype, "a lowering must keep the statement's type"
        gain *= self.request.screened
        return self.update(value, own.free, target, gain, reduces=own.reduces, copies=own.copies)

    def act(
        self, label: str, function: Callable[..., Any], *operands: Place, takes_run: bool = False
    ) -> Place:
        self._steps.append(Action(self._next(), operands, label, function, takes_run))
        return Place(self._steps[-1].result)

    def program(self, result: Place, setting: Setting | None = None) -> Program:
        assert result.register is not None and result.layout is None
        return Program(
            tuple(self._steps), result.register, setting, is_structural=self.is_structural
        )

    def finish(self, value: Node, setting: Setting | None = None) -> Program:
        """End by assigning ``value`` to the request's target."""
        return self.program(self.assign(value, self.target), setting)

    def _next(self) -> int:
        return len(self.request.operands) + 1 + len(self._steps)
