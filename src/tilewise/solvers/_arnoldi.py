"""Arnoldi's process, on which GMRES and the exponential rest."""

from collections.abc import Callable, Iterator
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.solvers._basis import first_product, split
from tilewise.solvers._vector import Vector, combination, finite

_WHAT = "the result of the operator"


class Krylov(NamedTuple):
    """``A·basis = [*basis, next]·matrix``. The last row is zero if A leads nowhere else."""

    basis: list[Vector]
    matrix: NDArray[Any]


def arnoldi(apply: Callable[[Vector], Vector], start: Vector, room: int) -> Iterator[Krylov]:
    """One space for each product, until it has ``room`` vectors or can grow no more."""
    unit, product = first_product(apply, start)
    basis, matrix, epsilon = [unit], np.zeros((1, 0)), unit.epsilon
    while True:
        # Of a Hermitian operator's product, the older vectors then hold rounding alone.
        recent = [finite(vector.inner(product), _WHAT) for vector in basis[-2:]]
        rest = combination([1.0, *(-x for x in recent)], [product, *basis[-2:]])
        overlaps, length, direction = split(rest, basis, _WHAT, epsilon, epsilon**0.75)
        if length <= epsilon * max(map(abs, recent)):
            direction = None
        padded = [0.0] * (len(basis) - len(recent)) + recent
        column = np.array([*map(add, overlaps, padded), length if direction else 0.0])
        known, matrix = matrix, np.zeros((len(column), len(basis)), np.result_type(matrix, column))
        matrix[:-1, :-1], matrix[:, -1] = known, column
        yield Krylov(basis, matrix)
        if direction is None or len(basis) == room:
            return
        basis, product = [*basis, direction], apply(direction)
