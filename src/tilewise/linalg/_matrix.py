"""An array seen as a matrix: some of its axes number the rows, and the others the columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.dtypes import FLOAT32, FLOAT64, DType, kind_of, promote
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Tiling, as_integer, cuts_of
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule

Axes: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Matrix:
    """Its tiling, rule and boxes list the row axes first."""

    tensor: Tensor
    name: str
    order: tuple[int, ...]  # the tensor's axes: those of the rows, then those of the columns
    split: int  # how many are of the rows

    @staticmethod
    def of(array: Any, name: str, rows: Axes, columns: Axes) -> "Matrix":
        tensor = tensor_of(array, name)
        rank = len(tensor.layout.shape)
        if rows is None and columns is None:
            if rank != 2:
                raise InvalidError(
                    f"{name} has {rank} axes, so say which are the rows, as in rows=(0, 1)"
                )
            return Matrix(tensor, name, (0, 1), 1)
        first, second = _numbers(rows, rank), _numbers(columns, rank)
        others = [axis for axis in range(rank) if axis not in first + second]
        first, second = others if rows is None else first, others if columns is None else second
        if sorted(first + second) != list(range(rank)):
            raise InvalidError(
                f"rows {tuple(first)} and columns {tuple(second)} must name each of the {rank} "
                f"axes of {name} once"
            )
        return Matrix(tensor, name, (*first, *second), len(first))

    @cached_property
    def tiling(self) -> Tiling:
        return tuple(self.tensor.layout.tiling[axis] for axis in self.order)

    @cached_property
    def rule(self) -> Rule | None:
        rule = self.tensor.layout.rule
        return rule and Rule([rule.signs[axis] for axis in self.order], rule.total)

    @property
    def structure(self) -> object:
        """All but its values, as a key to what has been worked out for such a matrix."""
        return self.tensor.layout, self.order, self.split

    @property
    def sparse(self) -> bool:
        return self.tensor.layout.sparse

    @property
    def extents(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the row axes, and of the column axes."""
        extents = tuple(axis.extent for axis in self.tiling)
        return extents[: self.split], extents[self.split :]

    @property
    def shape(self) -> tuple[int, int]:
        return prod(self.extents[0]), prod(self.extents[1])

    @property
    def cuts(self) -> list[Ints]:
        """A grid on which each box is wholly stored or wholly absent, and has one charge."""
        if self.rule is None and self.tensor.layout.blocks.pattern.is_full:
            return list(Pattern.full(dict(enumerate(a.extent for a in self.tiling))).cuts)
        return [cuts_of(axis) for axis in self.tiling]

    def boxes(self, cuts: Sequence[Ints]) -> Pattern:
        """The stored boxes, on a grid at least as fine as its own."""
        pattern = self.tensor.layout.blocks.pattern
        boxes = pattern.regrid(dict(zip(self.order, cuts, strict=True)))[0].project(self.order)[0]
        return Pattern(tuple(range(len(cuts))), boxes.cuts, boxes.coords)

    def transposed(self) -> "Matrix":
        order = self.order[self.split :] + self.order[: self.split]
        return Matrix(self.tensor, self.name, order, len(order) - self.split)

    def check_square(self, axis_by_axis: bool) -> None:
        rows, columns = self.extents if axis_by_axis else self.shape
        if rows != columns:
            raise InvalidError(
                f"{self.name} must be square, but has rows {self.extents[0]} and columns "
                f"{self.extents[1]}"
            )


def tensor_of(array: Any, name: str) -> Tensor:
    if not isinstance(array, Array):
        advice = "assign it to a tw.Array()" if isinstance(array, Expression) else "use tw.asarray"
        raise InvalidError(f"{name} must be a tilewise array, not {type(array).__name__}; {advice}")
    return array._contents()


def working_type(matrices: Sequence[Matrix]) -> DType:
    """Integers are factorised in float64, and 16-bit floats in float32."""
    types = [matrix.tensor.dtype for matrix in matrices]
    return promote([FLOAT32, *(FLOAT64 if kind_of(t) in "biu" else t for t in types)])


def _numbers(axes: Axes, rank: int) -> list[int]:
    given = [] if axes is None else axes if np.iterable(axes) else [axes]
    numbers = [as_integer(axis, "the number of an axis") for axis in given]
    for number in numbers:
        if not -rank <= number < rank:
            raise InvalidError(f"axis {number} is out of range for an array of {rank} axes")
    return [number % rank for number in numbers]
