"""Arrays as matrices, over any split of their axes, for the derivatives of factorisations."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewise import linalg
from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.compute.scope import overridden

Given: TypeAlias = dict[str, Any]  # the arguments of a call
Found: TypeAlias = dict[str, Array]  # the gradients of some of them
# From the matrix, the arguments, the results, and their gradients or None.
Pull: TypeAlias = Callable[["Matrix", Given, list[Array], list[Any]], Found]
where: Any = np.where


@dataclass(frozen=True)
class Matrix:
    """Its axes are those of a batch, the rows and the columns. Elements have the names
    ``b0…``, ``r0…`` and ``c0…``."""

    array: Array
    batch: int
    rows: int
    is_turned: bool = False  # whether the array has the columns first
    is_conjugate: bool = False

    @property
    def columns(self) -> int:
        return self.array.ndim - self.batch - self.rows

    @property
    def shape(self) -> tuple[int, int]:
        extents = self.array.shape[self.batch :]
        first = self.columns if self.is_turned else self.rows
        one, other = prod(extents[:first]), prod(extents[first:])
        return (other, one) if self.is_turned else (one, other)

    @property
    def T(self) -> "Matrix":
        return Matrix(self.array, self.batch, self.columns, not self.is_turned, self.is_conjugate)

    @property
    def H(self) -> "Matrix":
        turned = not self.is_turned
        return Matrix(self.array, self.batch, self.columns, turned, not self.is_conjugate)

    @property
    def sides(self) -> dict[str, Any]:
        """As the functions of ``linalg`` take them, for :meth:`stored`."""
        middle = self.batch + self.rows
        return {"rows": range(self.batch, middle), "columns": range(middle, self.array.ndim)}

    @property
    def elements(self) -> Expression:
        return self.at("r", "c")

    def names(self, sides: str) -> list[str]:
        counts = {"b": self.batch, "r": self.rows, "c": self.columns}
        return [name for side in sides for name in _names(side, counts[side])]

    def diagonal(self) -> Array:
        """Of a matrix with one axis on each side."""
        diagonal: Array = self.at("r", "r").evaluate(self.names("br"))
        return diagonal

    def at(self, rows: str, columns: str) -> Expression:
        sides = _names(rows, self.rows), _names(columns, self.columns)
        first, second = sides[::-1] if self.is_turned else sides
        values = self.array._indexed((*_names("b", self.batch), *first, *second))
        return values.conj() if self.is_conjugate else values

    def of(self, elements: Expression, columns: int | None = None) -> "Matrix":
        """A new one with as many axes on each side."""
        own = _names("c", self.columns if columns is None else columns)
        left = [*_names("b", self.batch), *_names("r", self.rows), *own]
        return Matrix(elements.evaluate(left), self.batch, self.rows)

    def stored(self) -> Array:
        return self.of(self.elements).array if self.is_turned or self.is_conjugate else self.array

    def along(self, vector: Array, side: str) -> Expression:
        return vector._indexed((*_names("b", self.batch), f"{side}0"))

    def times(self, vector: Array) -> "Matrix":
        """With its columns scaled."""
        return self.of(self.elements * self.along(vector, "c"))

    def positions(self, side: str) -> Expression:
        """The number of each row or column."""
        count, start = (self.rows, 0) if side == "r" else (self.columns, self.rows)
        if self.is_turned:
            start = self.columns if side == "r" else 0
        axes = self.array.axes[self.batch + start :][:count]
        shape = [axis.extent for axis in axes]
        numbers = np.arange(prod(shape)).reshape(shape)
        given = asarray(numbers, tiles=axes, device=self.array.device, copy=None)
        return given._indexed(_names(side, count))

    def lower(self, diagonal: float) -> "Matrix":
        """The triangle, with this share of the diagonal."""
        offset, x = self.positions("r") - self.positions("c"), self.elements
        return self.of(where(offset > 0, x, where(offset == 0, diagonal * x, 0)))

    def solve(self, right: "Matrix", lower: bool | None = None) -> "Matrix":
        """``lower`` is for a triangular matrix."""
        a, b = self.stored(), right.stored()
        if lower is None:
            return Matrix(linalg.solve(a, b, **self.sides), self.batch, self.columns)
        found = linalg.solve_triangular(a, b, lower=lower, **self.sides)
        return Matrix(found, self.batch, self.columns)

    def __matmul__(self, other: "Matrix") -> "Matrix":
        return self.of(self.at("r", "k") * other.at("k", "c"), other.columns)

    def __add__(self, other: "Matrix") -> "Matrix":
        return self.of(self.elements + other.elements)

    def __sub__(self, other: "Matrix") -> "Matrix":
        return self.of(self.elements - other.elements)

    def __rmul__(self, number: complex) -> "Matrix":
        return self.of(number * self.elements)


def total(terms: list[Matrix]) -> Matrix:
    first, *others = terms
    return first.of(reduce(operator.add, [x.elements for x in terms])) if others else first


def rounding(a: Matrix, values: Array) -> Expression:
    """The gap under which two values count as equal."""
    eps = float(np.finfo(values.dtype).eps) ** 0.8
    with overridden({"tape": None}):
        largest: Array = linalg.vector_norm(values, axis=-1, ord=np.inf)
    gap: Expression = eps * largest._indexed(tuple(a.names("b")))
    return gap


def over(x: Expression, limit: Expression) -> Expression:
    """``1 / x``, or 0 if that is rounding. No branch is infinite, or the next order would be."""
    is_gap = abs(x) > limit
    return where(is_gap, 1 / where(is_gap, x, 1), 0)  # type: ignore[no-any-return]


@cache
def _names(letter: str, count: int) -> tuple[str, ...]:
    return tuple(f"{letter}{n}" for n in range(count))
