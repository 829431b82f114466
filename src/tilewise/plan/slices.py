"""Cuts a statement along its indices, so that only a slice of each scratch tensor exists at a time.

Slices along a free index write separate parts of the target; those along a summed index are added.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from operator import is_
from typing import TypeAlias, TypeVar

from tilewise.ir.nodes import Masked, Node, Operand, Product, Shape, Total
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.passes.folds import merged
from tilewise.plan.statement import Bound
from tilewise.plan.steps import ALIGNMENT, Plan

MAX_SLICES = 4096
# Slicing one index very finely makes thin products, so each round cuts at most this much.
_LARGEST_CUT = 8

Slicing: TypeAlias = Mapping[int, int]  # index: into how many slices it is cut
Window: TypeAlias = Mapping[int, tuple[int, int]]  # index: start and stop
_Node = TypeVar("_Node", bound=Node)


def windows(shape: Shape, slicing: Slicing) -> Iterator[Window]:
    """Every slice of the indices of ``shape`` that are cut."""
    spans = {
        index: list(itertools.pairwise(extent * n // count for n in range(count + 1)))
        for index, extent in shape.items()
        if (count := min(slicing.get(index, 1), extent)) > 1
    }
    return (dict(zip(spans, choice, strict=True)) for choice in itertools.product(*spans.values()))


def summed_shape(node: Total | Product) -> Shape:
    return {index: node.args[0].shape[index] for index in node.summed}


def crop(node: _Node, window: Window) -> _Node:
    """The part of a tree inside a window, with each index counted from the window's start."""
    return unwound(_cropped(node, window)) if window else node


def _cropped(node: _Node, window: Window) -> Recursion[_Node]:
    if isinstance(node, Operand):
        is_cut = any(index in window for index in node.shape)
        return replace(node, blocks=node.blocks.cropped(window)) if is_cut else node
    args = yield [_cropped(arg, window) for arg in node.args]
    if all(map(is_, args, node.args)) and not isinstance(node, Masked):
        return node
    cropped = replace(node, args=tuple(args))
    if isinstance(cropped, Masked):
        return replace(cropped, region=cropped.region.cropped(window))
    if isinstance(cropped, Product):
        regions = tuple(region.cropped(window) for region in cropped.regions)
        pairs = None if cropped.pairs is None else cropped.pairs.cropped(window)
        return replace(cropped, regions=regions, pairs=pairs)
    return cropped


def split_sums(node: Node, slicing: Slicing) -> Node:
    """The same value, with each reduction over a cut index made from those of its slices."""
    return unwound(_split(node, slicing)) if slicing else node


def _split(node: Node, slicing: Slicing) -> Recursion[Node]:
    parts = [node]
    if isinstance(node, Product | Total):
        parts = [crop(node, window) for window in windows(summed_shape(node), slicing)]
    for number, part in enumerate(parts):
        parts[number] = part.with_args((yield [_split(arg, slicing) for arg in part.args]))
    return merged(node.op if isinstance(node, Total) else "sum", parts)


def sample(statement: Bound, slicing: Slicing) -> Window:
    """The last slice of every index that is cut, which none exceeds."""
    extents = {i: n for operand in statement.value.operands() for i, n in operand.shape.items()}
    return {
        index: (extent * (count - 1) // count, extent)
        for index, extent in (extents | statement.shape).items()
        if (count := min(slicing.get(index, 1), extent)) > 1
    }


def finer(
    statement: Bound, slicing: Slicing, plan: Plan, workspaces: Sequence[int], excess: int
) -> Slicing | None:
    """A slicing that makes the plan's largest buffer smaller, or None if there is no hope.

    The plan takes ``excess`` times the memory that it may.
    """
    free = statement.shape
    users: list[tuple[int, Shape]] = []
    for step, workspace in zip(plan.steps, workspaces, strict=True):
        operands = (step.out, *step.inputs)
        users.append((workspace, max(operands, key=lambda o: o.pattern.elements).shape))
        if step.out.slot >= plan.first_scratch:
            users.append((plan.scratch[step.out.slot - plan.first_scratch][1], step.out.shape))
    nbytes, shape = max(users, key=lambda user: user[0])
    # Long indices keep the slices' products efficient, and a free one needs no adding up.
    index = max(shape, key=lambda i: (shape[i] - 1) * (4 if i in free else 1), default=None)
    if index is None or shape[index] == 1 or nbytes <= ALIGNMENT or excess > MAX_SLICES:
        return None
    return {**slicing, index: slicing.get(index, 1) * min(excess, _LARGEST_CUT, shape[index])}


def slice_count(statement: Bound, slicing: Slicing) -> int:
    """The most times that any part of a statement is computed."""
    return _count(statement.shape, slicing) * unwound(_nested_slices(statement.value, slicing))


def _nested_slices(node: Node, slicing: Slicing) -> Recursion[int]:
    below = max((yield [_nested_slices(arg, slicing) for arg in node.args]), default=1)
    return below * _count(summed_shape(node) if isinstance(node, Product | Total) else {}, slicing)


def _count(shape: Shape, slicing: Slicing) -> int:
    return prod(min(slicing.get(index, 1), max(extent, 1)) for index, extent in shape.items())
