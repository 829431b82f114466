"""Eigenvalues and eigenvectors of matrices, and of pairs of them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from operator import eq
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import real_type
from tilewise.errors import InvalidError
from tilewise.linalg._dense import (
    Columns,
    Dense,
    Library,
    LinAlgError,
    Spectrum,
    WithoutBlas,
    adjoint,
)
from tilewise.linalg._kinds import work_on
from tilewise.linalg._lone import factorised_alone, factors_of
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._truncation import Truncation, everything, where
from tilewise.linalg._work import ALL, COLUMNS, ROWS, Choice, Needs
from tilewise.structure.axis import as_integer


class EighResult(tuple[Array, Array]):
    """The pair ``w, v`` of eigenvalues and eigenvectors that ``eigh`` returns.

    Args:
        factors: The pair.
        discarded: The share of ``Σ w²`` that truncation left out. For a batch it is a NumPy array,
            with a share for each matrix.

    Examples:
        >>> round(tw.linalg.eigh(tw.asarray(np.diag([1.0, 3.0])), max_rank=1).discarded, 6)
        0.1
    """

    discarded: Any

    def __new__(cls, factors: tuple[Array, Array], discarded: Any = 0.0) -> Self:
        result = super().__new__(cls, factors)
        result.discarded = discarded
        return result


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
    max_rank: int | None = None,
    max_discarded: float | None = None,
    degeneracy: float | None = None,
    rows: Axes = None,
    columns: Axes = None,
    sort: bool | None = None,
    check_hermitian: bool = True,
) -> Any:
    """Solve ``a·v[:, k] = w[k]·b·v[:, k]`` for a Hermitian matrix, and return ``w, v``.

    Args:
        a: The Hermitian matrix, or a batch of them.
        b: A positive definite matrix; by default the identity.
        lower: Whether the lower or the upper triangle is read if ``check_hermitian`` is false.
        eigvals_only: Whether to return ``w`` alone.
        type: As in SciPy, 2 solves ``a·b·v = w·v``, and 3 solves ``b·a·v = w·v``.
        subset_by_index: The first and last eigenvalue to keep, counted from the smallest over all
            sectors.
        subset_by_value: Two bounds. The values above the first and up to the second are kept.
        max_rank: How many values of largest magnitude to keep. They still come in rising order.
        max_discarded: The share of ``Σ w²`` that may be left out, as in ``svd``.
        degeneracy: The relative gap within a multiplet that is kept whole, as in ``svd``.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.
        sort: Whether ``w`` rises throughout, or only within each sector, which then is one tile. By
            default it rises throughout unless ``a`` has a rule.
        check_hermitian: Whether a matrix that is not Hermitian is an error.

    Examples:
        >>> w, v = tw.linalg.eigh(tw.asarray(np.diag([1.0, -3.0, 2.0])), max_rank=2)
        >>> w.tolist()
        [-3.0, 2.0]
    """
    operands = _operands(a, b, rows, columns)
    if as_integer(type, "the type of eigh") not in (1, 2, 3):
        raise InvalidError(f"the type of eigh is 1, 2 or 3, not {type!r}")
    truncation = Truncation.of(max_rank, max_discarded, degeneracy)
    by_index, by_value = _subset(subset_by_index, subset_by_value, truncation)
    is_usual = b is None and check_hermitian and not (eigvals_only or by_index or by_value)
    (matrix, *_), discarded = operands, 0.0
    if is_usual and eq(*matrix.extents) and (found := factorised_alone("eigh", matrix)):
        w, v = found
        if truncation.truncates:
            places, discarded = truncation.largest(abs(w))
            w, v = w[kept := np.sort(places)], v[:, kept]
        v, w = factors_of(matrix, v, w, None)
        return EighResult((w, v), discarded)
    settings = lower, eigvals_only, type, by_index, by_value, truncation, sort, check_hermitian
    ordered = () if check_hermitian else (ROWS, COLUMNS)
    work = work_on(Needs("eigh", settings, paired=True, ordered=ordered, shared_from=3), *operands)
    if by_index is not None:
        work.decide(lambda shape: _check_indices(by_index, shape[0]), work.whole_shapes())
    library, matrices = work.library, work.hermitian(0, check_hermitian, lower, False)
    metrics: list[Dense] = [None] * len(matrices)
    if b is not None:
        blocks = work.hermitian(1, check_hermitian, lower, True)
        metrics = work.each(lambda block: library.cholesky(block, "b"), blocks)
        matrices = work.each(
            lambda x, factor: _reduced(library, x, factor, type), matrices, metrics
        )

    def choose(w: NDArray[Any]) -> Choice:
        order = w.argsort(kind="stable")
        if by_index is not None:
            return Choice(order[..., by_index[0] : by_index[1] + 1])
        if by_value is None and not truncation.truncates:
            return Choice(order)
        rising = np.take_along_axis(w, order, -1)
        if by_value is None:
            places, discarded = truncation.largest(abs(rising))
            return Choice(np.take_along_axis(order, np.sort(places), -1), discarded)
        exact = rising.astype(np.float64)
        places = where((by_value[0] < exact) & (exact <= by_value[1]), "values in the subset")
        return Choice(np.take_along_axis(order, places, -1))

    def vectors(_: Dense, spectrum: Spectrum, chosen: Columns, factor: Dense) -> Dense:
        v = spectrum.vectors(chosen)
        if factor is None:
            return v
        return factor @ v if type == 3 else library.triangular(factor, v, True, trans=2)

    if eigvals_only:
        spectra = work.factorise("eigh", matrices, False)
    else:
        with work.running():
            spectra = library.spectra(matrices, bool(by_index or by_value or truncation.truncates))
    values = work.values([w for w, _ in spectra], real_type(work.dtype))
    bond = work.bond(values, choose, sort=sort)
    if eigvals_only:
        return work.vector(bond)
    blas = b is not None or not all(isinstance(x.vectors, WithoutBlas) for x in spectra)
    parts = work.each(vectors, matrices, spectra, bond.columns, metrics, blas=blas)
    w = work.vector(bond)
    bond.columns, bond.is_plain = [ALL] * len(parts), True
    return EighResult((w, work.factor(bond, ROWS, parts, b is None)), bond.discarded)


@guarded
def eig(
    a: Array,
    b: Array | None = None,
    left: bool = False,
    right: bool = True,
    *,
    rows: Axes = None,
    columns: Axes = None,
) -> Any:
    """Solve ``a·v[:, k] = w[k]·b·v[:, k]`` for any square matrix, and return ``w, v``.

    The values are complex, and in no order but that of their sectors. The vectors have norm 1, and
    are real if ``a``, ``b`` and all values are.

    Args:
        a: The matrix, or a batch of them.
        b: A second matrix; by default the identity.
        left: Whether the left vectors follow ``w`` in the result. They obey ``vᴴ·a = w·vᴴ·b``.
        right: Whether the right vectors come last. With no vectors, the result is ``w`` alone.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> w, v = tw.linalg.eig(tw.asarray([[0.0, -1.0], [1.0, 0.0]]))
        >>> w.to_numpy()
        array([0.+1.j, 0.-1.j])
    """
    work = work_on(Needs("eig", (left, right), paired=True), *_operands(a, b, rows, columns))
    matrices = work.gather()
    metrics = [None] * len(matrices) if b is None else work.gather(1)
    parts = work.each(lambda x, y: work.library.eig(x, y, left, right), matrices, metrics)
    kind = np.result_type(work.dtype, np.complex64)
    # A singular b has infinite values.
    values = work.values([part[0] for part in parts], kind, finite=b is None)

    def choose(w: NDArray[Any]) -> Choice:
        if b is not None and np.isnan(w).any():
            raise LinAlgError("a and b are singular together, so their eigenvalues are not defined")
        return everything(w)

    bond = work.bond(values, choose, sort=False)
    wanted = [n for n, asked in ((1, left), (2, right)) if asked]
    work.widen(part[n] for part in parts for n in wanted)
    vectors = [work.factor(bond, ROWS, [part[n] for part in parts], False) for n in wanted]
    return (work.vector(bond), *vectors) if vectors else work.vector(bond)


def _operands(a: Array, b: Array | None, rows: Axes, columns: Axes) -> list[Matrix]:
    first = Matrix.of(a, "a", rows, columns)
    return [first] if b is None else [first, Matrix.of(b, "b", rows, columns)]


def _reduced(library: Library, a: Dense, factor: Dense, kind: int) -> Dense:
    """A pair of matrices is reduced to one through ``b = L·Lᴴ``."""
    if kind == 1:
        a = library.triangular(factor, adjoint(library.triangular(factor, a, True)), True)
    else:
        a = adjoint(factor) @ a @ factor
    if not np.isfinite(library.largest(a)):
        raise LinAlgError(f"the result of eigh overflows {a.dtype}")
    return a / 2 + adjoint(a) / 2


def _subset(by_index: Any, by_value: Any, truncation: Truncation) -> tuple[Any, Any]:
    """Each as a pair of Python's numbers, or None."""
    if (by_index is not None) + (by_value is not None) + truncation.truncates > 1:
        raise InvalidError("give only one of subset_by_index, subset_by_value and a truncation")
    if (given := by_value if by_index is None else by_index) is None:
        return None, None
    ends = given.tolist() if isinstance(given, np.ndarray) else given
    is_pair = isinstance(ends, Sequence) and len(ends) == 2
    if not (is_pair and all(isinstance(end, Real) for end in ends)):
        raise InvalidError(f"a subset is given by two numbers, not by {given!r}")
    if by_index is not None:
        return tuple(as_integer(end, "an end of subset_by_index") for end in ends), None
    if not ends[0] < ends[1]:
        raise InvalidError(f"subset_by_value must rise: {given}")
    return None, tuple(map(float, ends))


def _check_indices(ends: tuple[int, int], size: int) -> None:
    if not 0 <= ends[0] <= ends[1] < size:
        raise InvalidError(f"subset_by_index must lie in order from 0 to {size - 1}: {ends}")
