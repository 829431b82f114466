"""An orthonormal basis, an operator's products with it, and the Ritz pairs of that subspace."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.solvers._accuracy import Accuracy
from tilewise.solvers._basis import deflated, first_product, split
from tilewise.solvers._ranks import decided
from tilewise.solvers._vector import Vector, combination, finite

_PARALLEL = 0.1  # unit vectors whose least singular value is below this are nearly parallel


@dataclass(frozen=True)
class Problem:
    """An operator, and which of its roots are wanted: those whose ``order`` is least."""

    apply: Callable[[Vector], Vector]
    hermitian: bool
    order: Callable[[Any], Any]  # of a value, or of an array of them
    accuracy: Accuracy


class Ritz(NamedTuple):
    """``H·columns = columns·action``, with the best values first, and ``moved`` holds either side.

    ``action`` is diagonal, except that a real H keeps a complex pair real: its two columns are the
    real and imaginary parts of the first one's vector, and ``action`` has a 2×2 block.
    """

    values: NDArray[Any]
    columns: NDArray[Any]
    moved: NDArray[Any]
    partners: NDArray[np.int64]  # the other column of a pair; otherwise the column itself

    def column(self, n: int) -> NDArray[Any]:
        """The weights of the basis in a Ritz vector, which for one of a pair are complex."""
        first, second = sorted((n, int(self.partners[n])))
        if first == second:
            return self.columns[:, n]
        sign = 1j if n == first else -1j
        return np.asarray(self.columns[:, first] + sign * self.columns[:, second])


class Subspace:
    """It stays orthogonal to the ``locked`` vectors, whose roots it then no longer has."""

    def __init__(self, problem: Problem, locked: Sequence[Vector] = ()) -> None:
        self._problem, self._locked = problem, locked
        self.basis: list[Vector] = []
        self.products: list[Vector] = []
        self._matrix: NDArray[Any] = np.zeros((0, 0))

    def __len__(self) -> int:
        return len(self.basis)

    def extend(self, direction: Vector, what: str) -> bool:
        """Add what is new in ``direction``, and say whether anything was."""
        known = [*self._locked, *self.basis]
        direction = direction.as_precise_as(known[0] if known else direction)
        new = split(direction, known, what, math.sqrt(direction.epsilon)).direction
        if new is None:
            return False
        apply = self._problem.apply
        new, product = (new, apply(new)) if known else first_product(apply, new)
        # Either makes a copy, for the user may write to that array again.
        product = deflated(product, self._locked) if self._locked else product.copy()
        new = new.stored_as(product)
        self.basis.append(new)
        self.products.append(product)
        column = np.array([vector.inner(product) for vector in self.basis])
        finite(column.sum(), "the result of the operator")
        hermitian = self._problem.hermitian
        row = column.conj() if hermitian else np.array([*map(new.inner, self.products[:-1]), 0])
        matrix = np.zeros((len(self), len(self)), np.result_type(self._matrix, column, row))
        matrix[:-1, :-1], matrix[-1], matrix[:, -1] = self._matrix, row, column
        self._matrix = matrix
        return True

    def ritz(self) -> Ritz:
        ritz = decided(self.products[-1].parts, _ritz, self._matrix, self._problem)
        values, entries = ritz.values.tolist(), self._matrix[:, -1].tolist()
        width = max(abs(value - values[0]) for value in values)
        self._problem.accuracy.observe(
            self.basis[0].epsilon, max(map(abs, values + entries)), width
        )
        return ritz

    def vector(self, column: NDArray[Any]) -> Vector:
        return combination(column, self.basis)

    def residual(self, ritz: Ritz, n: int) -> Vector:
        weights = np.concatenate([-ritz.moved[:, n], ritz.columns[:, n]])
        return combination(weights, self.basis + self.products)

    def spanning(self, columns: NDArray[Any]) -> list[Vector]:
        """An orthonormal basis for the span of these combinations."""
        return [*map(self.vector, decided(self.products[-1].parts, np.linalg.qr, columns).Q.T)]

    def collapse(self, columns: NDArray[Any]) -> None:
        """Shrink to the span of these combinations of the basis."""
        q, self._matrix = decided(self.products[-1].parts, _projected, self._matrix, columns)
        self.basis = [combination(column, self.basis) for column in q.T]
        self.products = [combination(column, self.products) for column in q.T]


def _projected(matrix: NDArray[Any], columns: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    q = np.linalg.qr(columns).Q
    return q, q.conj().T @ matrix @ q


def _ritz(matrix: NDArray[Any], problem: Problem) -> Ritz:
    if problem.hermitian:
        values, columns = np.linalg.eigh(matrix)
        return Ritz(values, columns, columns * values, np.arange(len(values)))
    from scipy.linalg import schur

    # By itself, eig would balance a matrix that is nearly Hessenberg, and spoil its vectors.
    triangle, basis = schur(matrix)
    values, vectors = np.linalg.eig(triangle)
    vectors = basis @ vectors
    # LAPACK lists a pair together, positive imaginary part first, and this sort keeps that.
    order = np.argsort(problem.order(values), kind="stable")
    values, columns, partners = values[order], vectors[:, order], np.arange(len(order))
    # Rounding splits a degenerate value, often into a complex pair.
    goals = np.array([*map(problem.accuracy.goal, values.tolist())])
    resolution = np.maximum(goals / 4, 2 * problem.accuracy.rounding)
    # It splits one further if the vectors come out nearly parallel. A pair stays in one cluster.
    reach = np.maximum(resolution, 16 * problem.accuracy.rounding)
    for cluster in _clusters(values.real + 1j * abs(values.imag), reach):
        if np.linalg.svd(columns[:, cluster], compute_uv=False)[-1] < _PARALLEL:
            resolution[cluster] = reach[cluster]
    signs = np.sign(values.imag).astype(np.int64)
    values = np.where(abs(values.imag) <= resolution, values.real, values)
    action = np.diag(values)
    if np.isrealobj(matrix):
        columns = np.where(signs < 0, -columns.imag, columns.real)
        partners += np.where(values.imag != 0, signs, 0)
        action = np.diag(values.real)
        action[np.arange(len(order)), partners] += values.imag
    for cluster in _clusters(values, resolution):
        if (partners[cluster] == cluster).all():
            # Orthogonalising such vectors would magnify their errors, so take the null space.
            shifted = matrix - action[cluster, cluster].mean() * np.eye(len(matrix))
            columns[:, cluster] = np.linalg.svd(shifted).Vh[::-1][: len(cluster)].conj().T
    return Ritz(values, columns, columns @ action, partners)


def _clusters(values: NDArray[Any], reach: NDArray[Any]) -> list[NDArray[np.intp]]:
    """The positions in each group of two or more values that lie within reach of its first."""
    leaders = (abs(values - values[:, None]) <= reach).argmax(axis=0)
    return [np.flatnonzero(leaders == n) for n in np.flatnonzero(np.bincount(leaders) > 1)]
