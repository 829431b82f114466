"""Lanczos's recurrence: Davidson's steps towards one root of a Hermitian operator, at a fixed cost.

The basis is not kept orthogonal. Even so ``A·V = V·T + remainder·e_lastᵀ`` holds to rounding,
whatever the operator, and that gives the residual of a Ritz vector without computing it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.solvers._accuracy import Accuracy
from tilewise.solvers._basis import first_product
from tilewise.solvers._ranks import decided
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


def lanczos(
    apply: Callable[[Vector], Vector], start: Vector, room: int, accuracy: Accuracy
) -> Iterator[Estimate]:
    """One estimate for each product, until the basis is full or rounding hides the residual."""
    unit, product = first_product(apply, start)
    basis, matrix, beta, epsilon = [unit], np.zeros((1, 1)), 0.0, unit.epsilon
    while True:
        size = len(basis)
        alpha = finite(basis[-1].inner(product), "the result of the operator").real
        remainder = combination([1.0, -alpha, -beta], [product, basis[-1], basis[-2:][0]])
        matrix[-1, -1] = alpha
        beta = finite(remainder.norm, "the result of the operator")
        values, columns = decided(product.parts, np.linalg.eigh, matrix)
        lowest, highest = float(values[0]), float(values[-1])
        accuracy.observe(epsilon, max(-lowest, highest), max(highest - lowest, beta))
        residual = beta * abs(float(columns[-1, 0]))
        rounding = size * epsilon * max(-lowest, highest)
        yield Estimate(lowest, residual + rounding, columns[:, 0], basis)
        if residual <= rounding or size == room:
            return
        basis = [*basis, combination([1 / beta], [remainder])]
        product, known = apply(basis[-1]), matrix
        matrix = np.zeros((size + 1, size + 1))
        matrix[:-1, :-1], matrix[-1, -2] = known, beta  # eigh reads the lower triangle
