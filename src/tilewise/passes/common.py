"""Finds the parts of a bound graph that are worth computing once: repeats, and halves of A·Aᵀ."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.ir.canonical import Naming, Speller, Spelling
from tilewise.ir.nodes import SHORT_TREE, Node, Operand, Product, Total, apply, is_op
from tilewise.structure.pattern import Pattern
from tilewise.structure.products import Groups
from tilewise.structure.rows import digest_of, sorted_union

# Orders of a repeat's free indices that are tried against the first of its kind.
_ORDERS = 24
# A symmetric product is cut into about so many panels a side, of at least so many rows. With
# shorter sums than these, the pass that mirrors it costs more than the half that it saves.
_PANELS, _LEAST_PANEL, _LEAST_DEPTH = 16, 64, 128


class Repeat(NamedTuple):
    """A part that equals ``first``, once the free indices of that are called ``indices``."""

    first: Node
    indices: dict[int, int]


class Triangle(NamedTuple):
    """Half of a product that gives the other half when its rows and columns are exchanged."""

    half: Product
    exchange: dict[int, int]
    mirrored: Pattern  # the part of the half that is not its own image
    conjugates: bool


def reads_twice(root: Node) -> bool:
    """Whether some array stands twice in a graph that has sums, as it must for any of this."""
    memories = [operand.memory for operand in root.operands() if operand.memory is not None]
    return root.height <= SHORT_TREE and len(set(memories)) < len(memories)


def repeats(root: Node) -> dict[Node, Repeat]:
    """Every sum or product that stands more than once, the first of its kind included."""
    alike: dict[object, list[Node]] = defaultdict(list)
    for node in root.walk():
        if isinstance(node, Product | Total):
            memories = sorted(str(operand.memory) for operand in node.operands())
            alike[type(node), *memories, *sorted(node.shape.values())].append(node)
    found: dict[Node, Repeat] = {}
    for nodes in (nodes for nodes in alike.values() if len(nodes) > 1):
        speller, firsts = _speller(), dict[Spelling, Node]()
        for node in nodes:
            for order in itertools.islice(
                itertools.permutations(node.shape), _ORDERS * bool(firsts)
            ):
                if first := firsts.get(speller.spell(node, order)):
                    found[first] = Repeat(first, {index: index for index in first.shape})
                    found[node] = Repeat(first, dict(zip(first.shape, order, strict=True)))
                    break
            else:
                firsts[speller.spell(node, tuple(node.shape))] = node
    return found


def triangle(node: Product) -> Triangle | None:
    """For a large ``A·Aᵀ`` or ``A·A†`` that is wanted everywhere."""
    left, right = node.args
    batch, rows, columns, inner = Groups.of(tuple(left.shape), tuple(right.shape), node.summed)
    if node.regions or node.pairs is not None or not rows or len(rows) != len(columns):
        return None
    side, depth = (prod(left.shape[index] for index in group) for group in (rows, inner))
    if side < 4 * _LEAST_PANEL or depth < _LEAST_DEPTH or not left.pattern.is_one_box:
        return None
    speller = _speller()
    for conjugates, images in _images(node, columns):
        if conjugates:
            other = right.args[0] if is_op(right, "conj") else apply("conj", right)
        else:
            other = right
        mine, theirs = (*batch, *inner, *rows), (*batch, *inner, *images)
        if speller.spell(left, mine) == speller.spell(other, theirs):
            row = max(rows, key=left.shape.__getitem__)
            upper, strict = _upper(row, images[rows.index(row)], left.shape[row], side)
            exchange = dict(zip((*rows, *images), (*images, *rows), strict=True))
            return Triangle(replace(node, regions=(upper,)), exchange, strict, conjugates)
    return None


def _images(node: Product, columns: Sequence[int]) -> Iterator[tuple[bool, tuple[int, ...]]]:
    orders = itertools.islice(itertools.permutations(columns), _ORDERS)
    return itertools.product((False, True)[: 1 + (node.dtype.kind == "c")], orders)


def _upper(row: int, column: int, extent: int, side: int) -> tuple[Pattern, Pattern]:
    """The panels on and above the diagonal, and those above it."""
    rows_in_panel = -(-side // (_PANELS * _LEAST_PANEL)) * _LEAST_PANEL
    step = max(rows_in_panel * extent // side, 1)
    cuts = sorted_union(np.arange(0, extent, step), np.array([extent]))
    panels = np.column_stack(np.triu_indices(len(cuts) - 1))
    upper = Pattern((row, column), (cuts, cuts), panels)
    return upper, upper.take(panels[:, 0] < panels[:, 1])


def _speller() -> Speller:
    """Operands are equal if they are the same elements of one memory, however they got there."""
    known: dict[Node, tuple[str, list[int]]] = {}

    def leaf(node: Node, names: Naming) -> Spelling:
        assert isinstance(node, Operand)
        if node not in known:
            pattern, strides = node.pattern, node.blocks.strides
            order = np.argsort(strides[:1].sum(axis=0), kind="stable")
            tables = [pattern.coords[:, order], node.blocks.offsets, strides[:, order]]
            digest = digest_of([*(pattern.cuts[n] for n in order), *tables]).hex()
            memory = f"slot {node.slot}" if node.memory is None else node.memory
            known[node] = f"{memory}{node.dtype}{digest}", [pattern.indices[n] for n in order]
        text, indices = known[node]
        return Spelling(f"{text}[{','.join(names[index] for index in indices)}]")

    return Speller(leaf)
