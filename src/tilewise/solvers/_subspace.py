"""An orthonormal basis, an operator's products with it, and the Ritz pairs of that subspace."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.solvers._vector import Vector, combination, finite


class Ritz(NamedTuple):
    """``H·columns = columns·action``, by rising real part of the values.

    ``action`` is diagonal, except that a real H keeps a complex pair real: its two columns are the
    real and imaginary parts of the first one's vector, and ``action`` has a 2×2 block.
    """

    values: NDArray[Any]
    columns: NDArray[Any]
    action: NDArray[Any]
    partners: NDArray[np.int64]  # the other column of a pair; otherwise the column itself


class Subspace:
    def __init__(self, apply: Callable[[Vector], Vector], hermitian: bool) -> None:
        self._apply, self._hermitian = apply, hermitian
        self._basis: list[Vector] = []
        self._products: list[Vector] = []
        self._matrix: NDArray[Any] = np.zeros((0, 0))

    def __len__(self) -> int:
        return len(self._basis)

    def extend(self, direction: Vector, what: str) -> bool:
        """Add what is new in ``direction``, and say whether anything was."""
        direction = direction.as_precise_as(self._basis[0] if self._basis else direction)
        new = self._orthonormal(direction, what)
        if new is None:
            return False
        product = self._apply(new).copy()  # the user may write to that array again
        if not self._basis and new.epsilon > product.epsilon:
            return self.extend(new.as_precise_as(product), what)
        if new.nbytes < product.nbytes:
            # With the same tiles stored throughout, all later statements share their plans.
            new = combination([1, 0], [new, product])
        self._basis.append(new)
        column = np.array([vector.inner(product) for vector in self._basis])
        finite(column.sum(), "the result of the operator")
        self._products.append(product)
        row = column.conj() if self._hermitian else np.array([*map(new.inner, self._products)])
        matrix = np.zeros((len(self), len(self)), np.result_type(self._matrix, column, row))
        matrix[:-1, :-1], matrix[-1], matrix[:, -1] = self._matrix, row, column
        self._matrix = matrix
        return True

    def ritz(self, resolution: float) -> Ritz:
        """Values closer to each other than ``resolution`` count as one degenerate value."""
        if self._hermitian:
            values, columns = np.linalg.eigh(self._matrix)
            return Ritz(values, columns, np.diag(values), np.arange(len(values)))
        return _general_ritz(self._matrix, resolution)

    def vector(self, column: NDArray[Any]) -> Vector:
        return combination(column, self._basis)

    def residual(self, ritz: Ritz, n: int) -> Vector:
        weights = np.concatenate([-ritz.columns @ ritz.action[:, n], ritz.columns[:, n]])
        return combination(weights, self._basis + self._products)

    def collapse(self, columns: NDArray[Any]) -> None:
        """Shrink to the span of these combinations of the basis."""
        q = np.linalg.qr(columns).Q
        self._basis = [combination(column, self._basis) for column in q.T]
        self._products = [combination(column, self._products) for column in q.T]
        self._matrix = q.conj().T @ self._matrix @ q

    def _orthonormal(self, vector: Vector, what: str) -> Vector | None:
        norm = finite(vector.norm, what)
        floor = math.sqrt(vector.epsilon) * norm
        while norm > floor:
            overlaps = np.array([known.inner(vector) for known in self._basis])
            weights, left = np.append(1.0, -overlaps), 1 - np.sum(abs(overlaps / norm) ** 2)
            # With little cancellation one pass of Gram-Schmidt is enough, and the norm is known.
            if left > 0.5:
                return combination(weights / (norm * math.sqrt(left)), [vector, *self._basis])
            vector = combination(weights, [vector, *self._basis])
            norm = vector.norm
        return None


def _general_ritz(matrix: NDArray[Any], resolution: float) -> Ritz:
    values, vectors = np.linalg.eig(matrix)
    # LAPACK lists a pair together, positive imaginary part first, and this sort keeps that.
    order = np.argsort(values.real, kind="stable")
    values, columns, partners = values[order], vectors[:, order], np.arange(len(order))
    # Rounding splits a degenerate value, often into a complex pair.
    signs = np.sign(values.imag).astype(np.int64)
    values = np.where(abs(values.imag) <= resolution, values.real, values)
    action = np.diag(values)
    if np.isrealobj(matrix):
        columns = np.where(signs < 0, -columns.imag, columns.real)
        partners += np.where(values.imag != 0, signs, 0)
        action = np.diag(values.real)
        action[np.arange(len(order)), partners] += values.imag
    # The vectors of a degenerate value may come out nearly parallel.
    starts = np.flatnonzero(abs(np.diff(values)) > resolution) + 1
    for cluster in np.split(np.arange(len(order)), starts):
        if (partners[cluster] == cluster).all():
            columns[:, cluster] = np.linalg.qr(columns[:, cluster]).Q
    return Ritz(values, columns, action, partners)
