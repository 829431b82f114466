"""An array seen as a matrix: some of its axes number the rows, and others the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt, prod
from typing import Any, TypeAlias

import numpy as np

from tilewise.arrays.array import Array, nested_of
from tilewise.arrays.expression import Expression
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, Tiling, as_integer, cuts_of, default_tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.partition import even_cuts, process_grid
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, are_equal, sorted_union
from tilewise.structure.rule import Rule

Axes: TypeAlias = int | Sequence[int] | None


@dataclass(eq=False)
class Matrix:
    """Its tiling, rule and blocks list the row axes first, and leave out the axes of a batch."""

    tensor: Tensor
    name: str
    order: tuple[int, ...]  # the tensor's axes: those of the rows, then those of the columns
    split: int  # how many are of the rows
    outer: tuple[int, ...] = ()  # the axes that number the matrices of a batch
    nested: Array | None = None  # the nested array whose elements are the matrices
    is_right_side: bool = False  # of a system: its columns are its own
    negated: bool = False  # whether its rule is the opposite of the tensor's

    def __post_init__(self) -> None:
        layout, split = self.tensor.layout, self.split
        self.tiling: Tiling = tuple(map(layout.tiling.__getitem__, self.order))
        self.sparse, extent_of = layout.sparse, layout.shape.__getitem__
        self.batch = tuple(map(extent_of, self.outer))  # its shape
        extents = tuple(map(extent_of, self.order))
        self.extents = extents[:split], extents[split:]  # of the row axes, and of the column axes
        self.shape = prod(extents[:split]), prod(extents[split:])

    @staticmethod
    def of(array: Any, name: str, rows: Axes, columns: Axes) -> "Matrix":
        """For a nested array, ``rows`` and ``columns`` count the axes of an element."""
        tensor, skipped, nested = _opened(array, name)
        rank, outer = len(tensor.layout.tiling) - skipped, tuple(range(skipped))
        first, second = _sides(name, rank, rows, columns)
        order = tuple([skipped + axis for axis in first + second] if skipped else first + second)
        if len(order) < rank:
            outer, rule = tuple(n for n in range(rank) if n not in order), tensor.layout.rule
            # Such an array is far more often a site of a network than a batch.
            if nested is not None or (rule and any(rule.signs[axis] for axis in outer)):
                raise InvalidError(
                    f"{name} has {rank} axes, so say which are the rows, as in rows=(0, 1); the "
                    "axes of a batch take no part in a rule, and are the outer ones if it is nested"
                )
        return Matrix(tensor, name, order, len(first), outer, nested)

    @staticmethod
    def unsplit(array: Any, name: str) -> "Matrix":
        """With all axes as columns, but for the outer ones of a nested array."""
        tensor, skipped, nested = _opened(array, name)
        axes = tuple(range(len(tensor.layout.tiling)))
        return Matrix(tensor, name, axes[skipped:], 0, axes[:skipped], nested)

    @cached_property
    def rule(self) -> Rule | None:
        """A batch is factorised as dense matrices, and so has none."""
        rule = None if self.outer else self.tensor.layout.rule
        if rule is None or (self.order == tuple(sorted(self.order)) and not self.negated):
            return rule
        turn = -1 if self.negated else 1
        signs = [turn * rule.signs[axis] for axis in self.order]
        return Rule(signs, np.multiply(turn, rule.total).tolist())

    @property
    def structure(self) -> tuple[object, ...]:
        """All but its values, as a key to what has been worked out for such a matrix."""
        return self.tensor.layout, bytes([*self.order, self.split, self.negated])

    @cached_property
    def blocks(self) -> Blocks:
        blocks, order = self.tensor.layout.blocks, list(self.order)
        if order == sorted(order):
            return blocks
        cuts = tuple(blocks.pattern.cuts[axis] for axis in order)
        pattern = Pattern(tuple(sorted(order)), cuts, blocks.pattern.coords[:, order])
        return Blocks(pattern, blocks.offsets, blocks.strides[:, order])

    def cuts(self, holders: int) -> list[Ints]:
        """A grid on which each box has one charge, and is absent or lies within one block.

        It is fine enough for so many ranks to hold equal parts of the matrix or of its factors.
        """
        pattern = self.blocks.pattern
        cuts = list(pattern.cuts)
        if self.rule is not None or not pattern.is_full:
            cuts = list(map(finest, map(cuts_of, self.tiling), cuts))
        if holders == 1:
            return cuts
        even: list[Ints] = []
        for side, parts in zip(
            self.extents, process_grid(self.shape, self.shape, holders), strict=True
        ):
            even += map(
                even_cuts, side, process_grid(side, side, max(parts, isqrt(holders - 1) + 1))
            )
        return list(map(finest, cuts, even))

    def boxes(self, cuts: Sequence[Ints]) -> Pattern:
        """The stored boxes, on a grid at least as fine as its own."""
        pattern = self.blocks.pattern
        if list(map(len, cuts)) != list(map(len, pattern.cuts)):
            pattern = pattern.regrid(dict(enumerate(cuts)))[0]
        return Pattern(pattern.indices, tuple(cuts), pattern.coords)

    def plain_axis(self, length: int) -> Axis:
        """A new axis with the tiles of one of its own that is as long, if there is one."""
        for axis in reversed(self.tiling):
            if axis.extent == length:
                return Axis(axis.sizes) if axis.group or axis.spaces else axis
        return default_tiling((length, length))[0]

    def transposed(self) -> "Matrix":
        order = self.order[self.split :] + self.order[: self.split]
        return replace(self, order=order, split=len(order) - self.split)

    def conjugated(self) -> "Matrix":
        """With the rule of its conjugate. The values stay as they are."""
        return replace(self, negated=not self.negated)


def _opened(array: Any, name: str) -> tuple[Tensor, int, Array | None]:
    """The values; and if they are nested, how many axes are outer ones, and the array."""
    if not isinstance(array, Array):
        is_expression = isinstance(array, Expression)
        advice = "assign it to a tw.Array()" if is_expression else "use tw.asarray"
        raise InvalidError(f"{name} must be a tilewise array, not {type(array).__name__}; {advice}")
    if (nested := nested_of(array)) is None:
        return array._contents(), 0, None
    return nested.tensor, array.ndim, array


def finest(cuts: Ints, *others: Ints) -> Ints:
    """All these cuts of an axis; the first array itself if the others add none."""
    for other in others:
        if not are_equal(cuts, other) and len(union := sorted_union(cuts, other)) > len(cuts):
            cuts = union
    return cuts


def _sides(name: str, rank: int, rows: Axes, columns: Axes) -> tuple[list[int], list[int]]:
    if rows is None and columns is None:
        if rank < 2:
            raise InvalidError(f"{name} has {rank} axes, so say which are the rows, as in rows=0")
        return [rank - 2], [rank - 1]
    first, second = _numbers(rows, rank), _numbers(columns, rank)
    named = first + second
    if len(set(named)) < len(named):
        raise InvalidError(
            f"rows {tuple(first)} and columns {tuple(second)} may name each of the {rank} axes of "
            f"{name} only once"
        )
    others = [axis for axis in range(rank) if axis not in named]
    return others if rows is None else first, others if columns is None else second


def _numbers(axes: Axes, rank: int) -> list[int]:
    if axes is None:
        return []
    given = axes if type(axes) is tuple or np.iterable(axes) else [axes]
    numbers = [as_integer(axis, "the number of an axis") for axis in given]
    for number in numbers:
        if not -rank <= number < rank:
            raise InvalidError(f"axis {number} is out of range for an array of {rank} axes")
    return [number % rank for number in numbers]
