"""Eigenvalues and eigenvectors of Hermitian matrices and pairs of them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import real_type
from tilewise.errors import InvalidError
from tilewise.linalg._bond import flattened, left_factor
from tilewise.linalg._dense import Dense, Library
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._sectors import square
from tilewise.linalg._work import Work
from tilewise.structure.axis import as_integer
from tilewise.structure.rows import Ints, offsets_of


@guarded
def eigh(
    a: Array,
    b: Array | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    rows: Axes = None,
    columns: Axes = None,
    sort: bool | None = None,
    check_hermitian: bool = True,
) -> Any:
    """``w, v`` with ``a·v[:, k] = w[k]·b·v[:, k]``, for Hermitian ``a`` and ``b``, ``b`` positive.

    Parameters
    ----------
    lower
        Which triangle is factorised.
    eigvals_only
        Whether to return ``w`` alone.
    type
        As in SciPy, 2 solves ``a·b·v = w·v``, and 3 solves ``b·a·v = w·v``.
    subset_by_index, subset_by_value
        Keep the values from a first to a last, counted from the least over all sectors; or those
        above one bound and up to another.
    rows, columns
        The numbers of the axes on each side. One of them is enough.
    sort
        Whether ``w`` rises throughout, or only within each sector, which then is one tile. By
        default it rises throughout unless ``a`` has a rule.
    check_hermitian
        If false, only the triangle that ``lower`` names counts, as in SciPy.
    """
    matrices = [Matrix.of(a, "a", rows, columns)]
    matrices[0].check_square(axis_by_axis=True)
    if b is not None:
        matrices.append(Matrix.of(b, "b", rows, columns))
        if b.shape != a.shape:
            raise InvalidError(f"a has shape {a.shape}, but b has {b.shape}")
    if as_integer(type, "the type of eigh") not in (1, 2, 3):
        raise InvalidError(f"the type of eigh is 1, 2 or 3, not {type!r}")
    _check_subset(subset_by_index, subset_by_value, matrices[0].shape[0])
    grids = square(matrices)
    settings = lower, eigvals_only, type, subset_by_index, subset_by_value, sort, check_hermitian
    work, side = Work("eigh", matrices, grids[0], *settings), grids[0].rows
    library, gathered = work.library, list(map(work.gather, matrices, grids))

    def decompose(sector: int) -> Any:
        blocks, order = [], None if check_hermitian else side.natural_order(sector)
        for matrix, (sectors, largest) in zip(matrices, gathered, strict=True):
            if check_hermitian:
                library.check_symmetry(sectors[sector], largest, matrix.name)
            blocks.append(library.hermitian(library.ordered(sectors[sector], order, order), lower))
        w, v = _eigenpairs(library, blocks, type, not eigvals_only)
        return w, None if eigvals_only else library.restored(v, order, None)

    parts = work.each(decompose)
    values, vectors = flattened(work.shared(lambda n: parts[n][0]), real_type(work.dtype))
    kept = _subset(values, subset_by_index, subset_by_value)
    kept = kept if (matrices[0].rule is None if sort is None else sort) else np.sort(kept)
    factor = left_factor(matrices[0], side, vectors[kept])
    w = work.vector(values[kept], factor.grid.tiling[-1])
    if eigvals_only:
        return w
    first = side.size.copy()
    np.minimum.at(first, vectors[kept], kept - offsets_of(side.size)[vectors[kept]])
    last = first + factor.grid.columns.size
    return w, work.scatter(factor, lambda n: parts[n][1][:, first[n] : last[n]])


def _eigenpairs(library: Library, blocks: list[Dense], kind: int, vectors: bool) -> Any:
    """A pair of matrices is reduced to one through ``b = L·Lᴴ``."""
    a, factor = blocks[0], library.cholesky(blocks[1], "b") if blocks[1:] else None
    if factor is not None and kind == 1:
        a = library.triangular(factor, library.triangular(factor, a, True).conj().T, True)
    elif factor is not None:
        a = factor.conj().T @ a @ factor
    if not vectors:
        return library.eigh(a, False), None
    w, v = library.eigh(a, True)
    if factor is None:
        return w, v
    return w, factor @ v if kind == 3 else library.triangular(factor, v, True, trans=2)


def _check_subset(by_index: Any, by_value: Any, size: int) -> None:
    if by_index is not None and by_value is not None:
        raise InvalidError("give subset_by_index or subset_by_value, not both")
    given = by_value if by_index is None else by_index
    ends = given.tolist() if isinstance(given, np.ndarray) else given
    is_pair = isinstance(ends, Sequence) and len(ends) == 2
    if given is not None and not (is_pair and all(isinstance(end, Real) for end in ends)):
        raise InvalidError(f"a subset is given by two numbers, not by {given!r}")
    if by_index is not None:
        first, last = (as_integer(end, "an end of subset_by_index") for end in by_index)
        if not 0 <= first <= last < size:
            raise InvalidError(f"subset_by_index must lie in order from 0 to {size - 1}: {given}")
    if by_value is not None and not by_value[0] < by_value[1]:
        raise InvalidError(f"subset_by_value must rise: {given}")


def _subset(values: NDArray[Any], by_index: Any, by_value: Any) -> Ints:
    """The places of the wanted values, from the least up."""
    order = np.argsort(values, kind="stable")
    if by_value is not None:
        first, stop = np.searchsorted(values[order], by_value, side="right")
        return order[first:stop]
    return order if by_index is None else order[by_index[0] : by_index[1] + 1]
