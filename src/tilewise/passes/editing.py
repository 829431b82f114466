"""Small edits of a traced program's steps, which its passes share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewise.ir.nodes import Input, Node, Scalar
from tilewise.ir.program import Place, Program, Step, Type, Update
from tilewise.ir.request import APART, OVERLAPS, SAME, Request, Spec
from tilewise.structure.layout import Layout


def with_leaves(node: Node, change: Callable[[Node], Node]) -> Node:
    if not node.args:
        return change(node)
    return node.with_args([with_leaves(arg, change) for arg in node.args])


def with_slots(node: Node, operand: Callable[[int], int], number: Callable[[int], int]) -> Node:
    def moved(leaf: Node) -> Node:
        if isinstance(leaf, Input):
            return leaf if (slot := operand(leaf.slot)) == leaf.slot else replace(leaf, slot=slot)
        assert isinstance(leaf, Scalar)
        factors = tuple(f._replace(slot=number(f.slot)) for f in leaf.coefficient.factors)
        return replace(leaf, coefficient=leaf.coefficient._replace(factors=factors))

    return with_leaves(node, moved)


def compacted(update: Update, value: Node, numbers: Sequence[Any]) -> Update:
    """With another value, and only the operands and numbers that it reads, each in its turn."""
    operands: dict[int, int] = {}
    used: dict[int, int] = {}
    value = with_slots(
        value,
        lambda slot: operands.setdefault(slot, len(operands)),
        lambda slot: used.setdefault(slot, len(used)),
    )
    return update._replace(
        statement=replace(update.statement, value=value),
        operands=tuple(update.operands[slot] for slot in operands),
        numbers=tuple(numbers[slot] for slot in used),
    )


def redirected(step: Step, registers: Mapping[Any, int]) -> Step:
    """Reading other registers."""

    def moved(place: Any) -> Any:
        is_moved = isinstance(place, Place) and place.register in registers
        return Place(registers[place.register], place.layout) if is_moved else place

    step = step._replace(operands=tuple(map(moved, step.operands)))
    if isinstance(step, Update):
        step = step._replace(target=moved(step.target), numbers=tuple(map(moved, step.numbers)))
    return step


def type_at(place: Place, types: Mapping[Any, Any]) -> Type:
    own: Type = types[place.register]
    return own if place.layout is None else own._replace(structure=place.layout)


def is_plain(step: Step, types: Mapping[Any, Any]) -> bool:
    """Whether it is a statement on tensors that this process holds whole."""
    if not isinstance(step, Update) or not isinstance(step.target, Place | Layout | None):
        return False
    places = [*step.operands, Place(step.result)]
    places += [step.target] if isinstance(step.target, Place) else []
    found = [type_at(place, types) for place in places]
    return all(isinstance(x.structure, Layout) and x.ranks is None for x in found)


def request_of(update: Update, types: Mapping[Any, Any], memory_limit: int | None) -> Request:
    into = update.target if isinstance(update.target, Place) else None
    specs, memories = [], dict[Any, int]()
    for place in update.operands:
        own = type_at(place, types)
        overlaps = into is not None and place.register == into.register
        alias = SAME if place == into else OVERLAPS if overlaps else APART
        memory = memories.setdefault(place.register, len(memories))
        specs.append(Spec(own.structure, own.dtype, alias, memory, own.ranks is not None))
    target: Any = update.target if into is None else type_at(into, types).structure
    return Request(update.statement, tuple(specs), target, into is not None, False, memory_limit)


def next_register(program: Program) -> int:
    return 1 + max(program.result, *program.types, *(step.result for step in program.steps))
