"""The singular value decomposition, truncated across sectors."""

from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import real_type
from tilewise.errors import InvalidError
from tilewise.linalg._bond import flattened, left_factor, padded, right_factor
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._sectors import rectangular
from tilewise.linalg._work import Work
from tilewise.structure.axis import as_integer


class SVDResult(tuple[Array, Array, Array]):
    """``U, s, Vh``. ``discarded`` is the share of ``Σ s²`` that truncation left out."""

    discarded: float

    def __new__(cls, factors: tuple[Array, Array, Array], discarded: float = 0.0) -> Self:
        result = super().__new__(cls, factors)
        result.discarded = discarded
        return result

    @property
    def U(self) -> Array:
        """The left vectors."""
        return self[0]

    @property
    def s(self) -> Array:
        """The singular values."""
        return self[1]

    @property
    def Vh(self) -> Array:
        """The conjugates of the right vectors."""
        return self[2]


@guarded
def svd(
    a: Array,
    full_matrices: bool | None = None,
    compute_uv: bool = True,
    *,
    rows: Axes = None,
    columns: Axes = None,
    max_rank: int | None = None,
    max_discarded: float | None = None,
    sort: bool | None = None,
) -> Any:
    """``U, s, Vh`` with ``a[rows, columns] = Σ U[rows, k]·s[k]·Vh[k, columns]``; or ``s`` alone.

    Parameters
    ----------
    full_matrices
        Whether ``U`` and ``Vh`` are square. By default they are, as in SciPy, only for a plain
        matrix: one given without ``rows``, ``columns``, a rule or truncation.
    rows, columns
        The numbers of the axes on each side. One of them is enough.
    max_rank, max_discarded
        Keep the largest values over all sectors: at most ``max_rank``, and no more than are needed
        to lose at most the share ``max_discarded`` of ``Σ s²``, but at least one.
    sort
        Whether ``s`` falls throughout, or only within each sector, which then is one tile. By
        default it falls throughout unless ``a`` has a rule.
    """
    matrix = Matrix.of(a, "a", rows, columns)
    truncates = _check_truncation(max_rank, max_discarded)
    if truncates and full_matrices:
        raise InvalidError("a truncated svd cannot have full_matrices")
    plain = rows is None and columns is None and matrix.rule is None and not truncates
    full = compute_uv and (plain if full_matrices is None else full_matrices)
    grid = rectangular(matrix, complete=plain or full)
    work = Work("svd", [matrix], grid, full, compute_uv, max_rank, max_discarded, sort)
    library, real = work.library, real_type(work.dtype)
    for size in (grid.rows.size, grid.columns.size) if full else ():
        work.check_size(size, size, "; full_matrices=False needs less")
    sectors = work.gather(matrix, grid).matrices

    def decompose(sector: int) -> Any:
        block = sectors[sector]
        if not block.size:
            return block[:, :0], library.xp.zeros(0, real), block[:0]
        return library.svd(block, True) if compute_uv else (None, library.svd(block, False), None)

    parts = work.each(decompose)
    values, vectors = flattened(work.shared(lambda sector: parts[sector][1]), real)
    kept = np.argsort(-values, kind="stable")
    rank, discarded = _truncation(values[kept], max_rank, max_discarded)
    kept = kept[:rank] if (matrix.rule is None if sort is None else sort) else np.sort(kept[:rank])
    values, vectors = values[kept], vectors[kept]

    # SciPy's shapes count the zero singular values that the pattern alone implies.
    if plain or full:
        values = np.pad(values, (0, min(matrix.shape) - rank))
    height, width = matrix.shape if full else (len(values), len(values))
    left = left_factor(matrix, grid.rows, padded(vectors, grid.rows, height))
    right = right_factor(matrix, grid.columns, padded(vectors, grid.columns, width))
    s = work.vector(values, left.grid.tiling[-1] if height <= width else right.grid.tiling[0])
    if not compute_uv:
        return s
    u = work.scatter(left, lambda n: library.completed(parts[n][0], left.grid.columns.size[n]))
    vh = work.scatter(right, lambda n: library.completed(parts[n][2].T, right.grid.rows.size[n]).T)
    return SVDResult((u, s, vh), discarded)


def _check_truncation(max_rank: Any, max_discarded: Any) -> bool:
    if max_rank is not None and as_integer(max_rank, "max_rank") < 1:
        raise InvalidError(f"max_rank must be at least 1, not {max_rank}")
    if max_discarded is not None and not (
        isinstance(max_discarded, Real) and 0 <= float(max_discarded) < 1
    ):
        raise InvalidError(f"max_discarded is a share, from 0 to under 1, not {max_discarded!r}")
    return max_rank is not None or max_discarded is not None


def _truncation(
    falling: NDArray[Any], max_rank: int | None, max_discarded: float | None
) -> tuple[int, float]:
    """How many values to keep, and the share of their squares that is then lost."""
    lost = np.zeros(len(falling) + 1)  # if the values from here on are left out
    if len(falling) and 0 < falling[0] < np.inf:
        lost[:-1] = np.cumsum((falling[::-1].astype(np.float64) / falling[0]) ** 2)[::-1]
        lost /= lost[0]
    rank = len(falling) if max_rank is None else min(len(falling), int(max_rank))
    if max_discarded is not None:
        rank = min(rank, max(1, int(np.count_nonzero(lost > max_discarded))))
    return rank, float(lost[rank])
