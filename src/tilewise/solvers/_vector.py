"""An array, or a tuple of arrays, as one vector."""

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Any, TypeAlias, TypeVar

import numpy as np

import tilewise as tw
from tilewise.api.numpy_like.operands import unscreened
from tilewise.arrays.array import nested_of
from tilewise.compute.scope import overridden
from tilewise.solvers import _flat
from tilewise.solvers._ranks import decided, ranks_of
from tilewise.structure.lazy import cached_property

# The user's vector: an array, or a tuple, named tuple or list of arrays.
V = TypeVar("V")
Operator: TypeAlias = Callable[[V], V] | tw.Array

# Terms in one statement. Each number of them is a plan and a kernel, so few are allowed.
_TERMS = 6


@cache
def names(rank: int, letter: str = "i") -> str:
    return ",".join(f"{letter}{axis}" for axis in range(rank))


def names_of(array: tw.Array) -> str:
    own = nested_of(array)
    return names(array.ndim) + ("" if own is None else ";" + names(own.shapes.inner, "a"))


def whole(array: tw.Array) -> tw.Expression:
    return array[names_of(array)]


@cache
def inexact(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a solver works on values of this type."""
    return np.result_type(np.float32, np.float64 if dtype.kind in "biu" else dtype)


@dataclass(frozen=True)
class Vector:
    parts: tuple[tw.Array, ...]
    container: type | None  # of the user's vector; None for a bare array

    @staticmethod
    def of(given: Any, what: str, like: "Vector | None" = None) -> "Vector":
        several = isinstance(given, tuple | list)
        parts = tuple(given) if several else (given,)
        if not parts or not all(isinstance(part, tw.Array) for part in parts):
            found = ", ".join(type(part).__name__ for part in parts) or "nothing"
            raise tw.InvalidError(
                f"{what} must be a tilewise array or a tuple of them, but holds {found}"
            )
        vector = Vector(parts, type(given) if several else None)
        if like is None:
            return vector
        if vector.shapes != like.shapes:
            raise tw.InvalidError(f"{what} has shapes {vector.shapes}, but needs {like.shapes}")
        return Vector(parts, like.container)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [part.shape for part in self.parts]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def epsilon(self) -> float:
        """The rounding error of the least precise part."""
        return max(float(np.finfo(inexact(part.dtype)).eps) for part in self.parts)

    def unwrapped(self) -> Any:
        """In the form in which the user gave it."""
        if self.container is None:
            return self.parts[0]
        return getattr(self.container, "_make", self.container)(self.parts)

    def copy(self) -> "Vector":
        parts = (
            x.astype(inexact(x.dtype)) if flat is None else _flat.copied(flat)
            for x, flat in zip(self.parts, self.flats, strict=True)
        )
        return Vector(tuple(parts), self.container)

    def as_precise_as(self, other: "Vector") -> "Vector":
        if None not in self.flats:  # which are in double precision
            return self
        least = np.float32 if other.epsilon > np.finfo(np.float64).eps else np.float64
        types = [np.result_type(inexact(part.dtype), least) for part in self.parts]
        parts = (x if x.dtype == t else x.astype(t) for x, t in zip(self.parts, types, strict=True))
        return Vector(tuple(parts), self.container)

    def stored_as(self, other: "Vector") -> "Vector":
        """With the same tiles stored throughout, all later statements share their plans."""
        return combination([1, 0], [self, other]) if self.nbytes < other.nbytes else self

    def inner(self, other: "Vector") -> Any:
        total = 0.0
        for n, pair in enumerate(zip(self.flats, other.flats, strict=True)):
            if (own := _flat.inner(*pair)) is None:
                own = whole(self.parts[n]).inner(whole(other.parts[n]))
            total += own
        return self._agreed(total)

    @cached_property
    def flats(self) -> tuple[_flat.Flat | None, ...]:
        return tuple(map(_flat.flat, self.parts))

    @cached_property
    def norm(self) -> float:
        """Kept, since the solvers never write to a vector."""
        return float(self._agreed(math.hypot(*map(_norm, self.parts, self.flats))))

    def _agreed(self, number: complex) -> Any:
        """Each rank sums a replicated part for itself, even beside parts that are spread."""
        if len(self.parts) == 1 or all(map(ranks_of, self.parts)):
            return number
        return decided(self.parts, lambda: number)


def _norm(array: tw.Array, flat: _flat.Flat | None) -> float:
    # Squares that leave the range of floats need the statement's scaling.
    if 1e-280 < (square := (_flat.inner(flat, flat) or 0).real) < math.inf:
        return math.sqrt(square)
    return float(whole(array).norm())


def finite(value: Any, what: str) -> Any:
    if not cmath.isfinite(value):
        raise tw.InvalidError(f"{what} holds NaN or infinity")
    return value


def combination(weights: Any, vectors: Sequence[Vector]) -> Vector:
    """``Σ weight·vector``, in new arrays."""
    numbers = (1.0 * np.asarray(weights)).tolist()  # Python's numbers keep float32 as it is
    parts = []
    for n in range(len(vectors[0].parts)):
        if _flat.alike(flats := [vector.flats[n] for vector in vectors]):
            parts.append(_flat.combined(numbers, flats))
        else:
            # A threshold would make a residual look smaller than it is.
            with unscreened():
                parts.append(_combined(numbers, [vector.parts[n] for vector in vectors]))
    return Vector(tuple(parts), vectors[0].container)


def _combined(weights: Sequence[complex], arrays: Sequence[tw.Array]) -> tw.Array:
    indices = names_of(arrays[0])
    terms = [weight * array[indices] for weight, array in zip(weights, arrays, strict=True)]
    while True:
        total = tw.Array()
        total[indices] = reduce(add, terms[:_TERMS])
        if len(terms) <= _TERMS:
            return total
        terms[:_TERMS] = [type(weights[0])(1) * total[indices]]


def mapped(formula: Callable[..., Any], *vectors: Vector) -> Vector:
    """An elementwise function of expressions, applied to each part."""
    parts = []
    with overridden({"threshold": 0.0, "graded": False}):
        for arrays in zip(*(vector.parts for vector in vectors), strict=True):
            result = tw.Array()
            result[names_of(arrays[0])] = formula(*map(whole, arrays))
            parts.append(result)
    return Vector(tuple(parts), vectors[0].container)


def divided(vector: Vector, diagonal: Vector) -> Vector:
    # Nothing is squared, which would leave the range of floats long before the result.
    return mapped(lambda x, d: x / abs(d) * np.sign(d).conj(), vector, diagonal)


def as_function(operator: Any, what: str) -> Callable[..., Vector]:
    """A user's function, or an array whose later half of indices is summed, on vectors."""
    if isinstance(operator, tw.Array):
        return lambda vector: _multiplied(operator, vector, what)
    if not callable(operator):
        raise tw.InvalidError(
            f"{what} must be a function or a tilewise array, not {type(operator).__name__}"
        )
    works_in_place = True  # until a call shows that it does not

    def call(vector: Vector, *rest: float) -> Vector:
        nonlocal works_in_place
        given = vector.copy() if works_in_place else vector
        result = Vector.of(operator(given.unwrapped(), *rest), f"the result of {what}", vector)
        works_in_place = any(x is y for x in given.parts for y in result.parts)
        return result

    return call


def _multiplied(matrix: tw.Array, vector: Vector, what: str) -> Vector:
    x, product = vector.parts[0], tw.Array()
    if len(vector.parts) > 1 or matrix.shape != 2 * x.shape:
        raise tw.InvalidError(
            f"{what}, of shape {matrix.shape}, is no square matrix on shapes {vector.shapes}"
        )
    rows, columns = names(x.ndim), names(x.ndim, "j")
    product[rows] = matrix[f"{rows},{columns}" if x.ndim else ""] * x[columns]
    return Vector((product,), vector.container)
