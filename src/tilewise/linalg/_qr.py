"""The QR decomposition."""

from typing import Any

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.linalg._bond import Factor, flattened, left_factor, padded, right_factor
from tilewise.linalg._dense import Dense
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._sectors import Grid, rectangular
from tilewise.linalg._work import Work


@guarded
def qr(
    a: Array, *, mode: str | None = None, rows: Axes = None, columns: Axes = None
) -> tuple[Array, ...]:
    """``Q, R`` with ``a[rows, columns] = Σ Q[rows, k]·R[k, columns]``, and ``R`` upper triangular.

    If ``a`` has a rule, each sector is one tile of ``k``, and ``R`` is triangular within it.

    Parameters
    ----------
    mode
        ``"full"`` for a square ``Q``, ``"economic"``, or ``"r"`` for ``(R,)`` alone. The default is
        ``"full"``, as in SciPy, only for a matrix given without ``rows``, ``columns`` or a rule.
    rows, columns
        The numbers of the axes on each side. One of them is enough.
    """
    if not isinstance(mode, str | None) or mode not in (None, "full", "economic", "r"):
        raise InvalidError(f'the mode of qr is "full", "economic" or "r", not {mode!r}')
    matrix = Matrix.of(a, "a", rows, columns)
    plain = rows is None and columns is None and matrix.rule is None
    full = mode == "full" or (plain and mode != "economic")
    grid = rectangular(matrix, complete=plain or full)
    work = Work("qr", [matrix], grid, mode)
    library, heights = work.library, grid.rows.size
    if full and mode != "r":
        work.check_size(heights, heights, '; mode="economic" needs less')
    sectors = work.gather(matrix, grid).matrices

    def decompose(sector: int) -> Any:
        block, order = sectors[sector], grid.columns.natural_order(sector)
        if not block.size:
            return block[:, :0], block[:0]
        q, r = library.qr(library.ordered(block, None, order))
        return q, library.restored(r, None, order)

    parts = work.each(decompose)
    # Each row of R starts at a column of its own, so in the order of those R stays triangular.
    firsts = [np.sort(keys)[:n] for keys, n in zip(grid.columns.positions, heights, strict=True)]
    starts, vectors = flattened(firsts, np.int64)
    if matrix.rule is None:
        vectors = vectors[np.argsort(starts)]
    length = matrix.shape[0] if full else min(matrix.shape) if plain else len(vectors)
    left = left_factor(matrix, grid.rows, padded(vectors, grid.rows, length))
    bond, rule = left.grid.columns, right_factor(matrix, grid.columns, vectors).rule

    def with_zero_rows(sector: int) -> Dense:
        r = parts[sector][1]
        lacking = int(bond.size[sector]) - len(r)
        return library.xp.pad(r, ((0, lacking), (0, 0))) if lacking else r

    r = work.scatter(Factor(Grid.filled(bond, grid.columns), matrix.sparse, rule), with_zero_rows)
    if mode == "r":
        return (r,)
    return work.scatter(left, lambda n: library.completed(parts[n][0], bond.size[n])), r
