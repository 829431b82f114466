"""Lanczos's recurrence: Davidson's steps towards one root of a Hermitian operator, at a fixed cost.

The basis is not kept orthogonal. Even so ``A·V = V·T + remainder·e_lastᵀ`` holds to rounding,
whatever the operator, and that gives the residual of a Ritz vector without computing it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.solvers._vector import Vector, combination, finite


class Estimate(NamedTuple):
    """The lowest Ritz pair so far. Its residual is that of ``Σ weights·basis``, unnormalised."""

    value: float
    residual: float
    weights: NDArray[Any]
    basis: list[Vector]

    def normalised(self) -> tuple[Vector, float]:
        """The Ritz vector, and the norm of its residual."""
        vector = combination(self.weights, self.basis)
        return combination([1 / vector.norm], [vector]), self.residual / vector.norm


def lanczos(apply: Callable[[Vector], Vector], start: Vector, room: int) -> Iterator[Estimate]:
    """One estimate for each product, until the basis is full or rounding hides the residual."""
    start = start.as_precise_as(start)  # at least single precision
    basis = [combination([1 / start.norm], [start])]
    product = apply(basis[0])
    if basis[0].epsilon > product.epsilon:
        yield from lanczos(apply, start.as_precise_as(product), room)
        return
    if basis[0].nbytes < product.nbytes:
        # With the same tiles stored throughout, all later statements share their plans.
        basis[0] = combination([1, 0], [basis[0], product])
    matrix, beta, epsilon = np.zeros((1, 1)), 0.0, basis[0].epsilon
    while True:
        alpha = finite(basis[-1].inner(product), "the result of the operator").real
        remainder = combination([1.0, -alpha, -beta], [product, basis[-1], basis[-2:][0]])
        matrix[-1, -1], beta = alpha, finite(remainder.norm, "the result of the operator")
        values, columns = np.linalg.eigh(matrix)
        residual = beta * abs(float(columns[-1, 0]))
        rounding = len(basis) * epsilon * float(max(-values[0], values[-1]))
        yield Estimate(float(values[0]), residual + rounding, columns[:, 0], basis)
        if residual <= rounding or len(basis) == room:
            return
        basis = [*basis, combination([1 / beta], [remainder])]
        product, known = apply(basis[-1]), matrix
        matrix = np.zeros((len(basis), len(basis)))
        matrix[:-1, :-1], matrix[-1, -2] = known, beta  # eigh reads the lower triangle
