"""Computes elementwise values within the one statement that reads them, so that none is stored."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tilewise.dtypes import is_half
from tilewise.ir.nodes import Input, Mask, Node, Summing
from tilewise.ir.program import Place, Program, Update, reads
from tilewise.passes.editing import compacted, type_at, with_slots
from tilewise.structure.layout import Layout

# What one kernel takes without trouble.
_MOST_OPERANDS, _MOST_NODES = 8, 64


def fused(program: Program) -> Program:
    uses = Counter[Any](register for step in program.steps for register in reads(step))
    maps: dict[Any, Update] = {}
    steps = []
    for step in program.steps:
        if isinstance(step, Update) and _is_dense(step, program):
            for place in step.operands:
                if place.layout is None and uses[place.register] == 1 and place.register in maps:
                    step = _joined(step, maps[place.register], place) or step
            if _is_map(step) and step.result not in program.checked:
                maps[step.result] = step
        steps.append(step)
    return replace(program, steps=tuple(steps))


def _is_dense(update: Update, program: Program) -> bool:
    """With a target that settles the result's tiles, whatever the operands are."""
    places = [*update.operands, Place(update.result)]
    found = [type_at(place, program.types) for place in places]
    if update.target is None or any(x.ranks for x in found):
        return False
    return all(isinstance(x.structure, Layout) and not x.structure.sparse for x in found)


def _is_map(update: Update) -> bool:
    value = update.statement.value
    if isinstance(update.target, Place) or is_half(value.dtype):
        return False
    is_whole = set(value.free) == set(update.statement.free)
    return is_whole and not any(isinstance(node, Summing | Mask) for node in value.walk())


def _joined(reader: Update, writer: Update, place: Place) -> Update | None:
    slot, value = reader.operands.index(place), reader.statement.value
    leaves = [leaf for leaf in value.inputs() if leaf.slot == slot]
    if len(leaves) != 1 or not _reads_each_once(value, leaves[0], reader.statement.free):
        return None
    # What a statement reads of its own target would keep that from being written in place.
    if isinstance(reader.target, Place) and reader.target.register in reads(writer):
        return None
    inner = with_slots(
        writer.statement.value,
        lambda slot: slot + len(reader.operands),
        lambda slot: slot + len(reader.numbers),
    )
    inner = inner.renamed(dict(zip(writer.statement.free, leaves[0].labels, strict=True)))
    value = value.with_inputs(lambda leaf: inner if leaf is leaves[0] else leaf)
    nodes = list(value.walk())
    if sum(isinstance(x, Input) for x in nodes) > _MOST_OPERANDS or len(nodes) > _MOST_NODES:
        return None
    both = reader._replace(operands=reader.operands + writer.operands)
    both = both._replace(statement=replace(both.statement, copies=False))
    return compacted(both, value, reader.numbers + writer.numbers)


def _reads_each_once(node: Node, leaf: Input, indices: tuple[int, ...]) -> bool:
    """Whether the leaf stands in a loop over no more than its own indices, which are distinct."""
    if isinstance(node, Mask):
        return False
    if node is leaf:
        return sorted(leaf.labels) == sorted(indices)
    if isinstance(node, Summing):
        indices = (*indices, *node.summed)
        # The factors of a product are stored in any case, or it would be no product of matrices.
        if any(len(arg.free) < len(indices) for arg in node.args if arg.free):
            return False
    return any(_reads_each_once(arg, leaf, indices) for arg in node.args)
