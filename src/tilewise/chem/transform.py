"""The two-electron integrals from atomic to molecular orbitals, packed on both sides."""

import threading

import numpy as np
from threadpoolctl import threadpool_limits

from tilewise.chem.hamiltonian import Floats, pair_count, pair_index
from tilewise.chem.host import PIECE, in_threads

# Pairs that a thread transforms at once. They are the contiguous axis of all its arrays.
_WIDTH = 16


def transform_bytes(coefficients: Floats) -> int:
    """The atomic, the half-transformed and the finished integrals."""
    sets, atomic, molecular = len(coefficients), *map(pair_count, coefficients.shape[1:])
    return 8 * (pair_count(atomic) + atomic * molecular + pair_count(sets * molecular))


def transformed_fourfold(whole: Floats, coefficients: Floats) -> tuple[Floats, Floats]:
    """``Hamiltonian.two_electron`` and ``crossed``, from integrals with all four indices."""
    p, q = np.tril_indices(coefficients.shape[-1])
    half = np.concatenate([(c.T @ whole @ c)[..., p, q] for c in coefficients], axis=-1)
    sets = [c.T @ half.transpose(2, 0, 1) @ c for c in coefficients]
    lower = np.tril_indices(half.shape[-1])
    direct, crossed = (np.hstack([x[:, r, s] for x in sets])[lower] for r, s in ((p, q), (q, p)))
    return direct, crossed


def transformed(atomic: Floats, coefficients: Floats) -> Floats:
    """``Hamiltonian.two_electron``, for coefficients [set, atomic orbital, orbital]."""
    sets, functions, n = coefficients.shape
    pairs, atomic_pairs, (p, q) = (
        pair_count(n),
        np.arange(pair_count(functions)),
        np.tril_indices(n),
    )
    square = pair_index(*np.ix_(range(functions), range(functions)))
    half, packed = np.empty((pairs, len(atomic_pairs))), np.empty(pair_count(sets * pairs))

    own = threading.local()

    def one_side(columns: Floats, c: Floats) -> Floats:
        """From [atomic pair, x] to [pair of the orbitals in c, x]."""
        if not hasattr(own, "scratch"):  # fresh pages would cost as much as the arithmetic
            own.scratch = np.empty((2, functions * functions * _WIDTH))

        def scratch(number: int, *shape: int) -> Floats:
            return np.ndarray((*shape, columns.shape[1]), buffer=own.scratch[number])

        k = c.shape[1]
        x, y, z = scratch(0, functions, functions), scratch(1, k, functions), scratch(0, k, k)
        columns.take(square, axis=0, out=x, mode="clip")
        np.matmul(c.T, x.reshape(functions, -1), out=y.reshape(k, -1))
        np.matmul(c.T, y, out=z)
        return np.asarray(z.reshape(k * k, -1)[p[: pair_count(k)] * k + q[: pair_count(k)]])

    def first(rows: range) -> None:
        columns = atomic.take(pair_index(atomic_pairs[:, None], np.array(rows)))
        half[:, rows.start : rows.stop] = one_side(columns, coefficients[row_set])

    def second(rows: range) -> None:
        columns = np.ascontiguousarray(half[rows.start : rows.stop].T)
        # Within one set only rs ≤ pq is kept, for which later orbitals are not needed.
        parts = [*coefficients[:row_set], coefficients[row_set, :, : p[rows[-1]] + 1]]
        values = np.vstack([one_side(columns, c) for c in parts]).T.copy()
        for row, row_values in enumerate(values, row_set * pairs + rows.start):
            packed[pair_count(row) : pair_count(row + 1)] = row_values[: row + 1]

    with threadpool_limits(1, "blas"):
        for row_set in range(sets):  # noqa: B007
            in_threads(first, len(atomic_pairs), PIECE // _WIDTH)
            in_threads(second, pairs, PIECE // _WIDTH)
    return packed
