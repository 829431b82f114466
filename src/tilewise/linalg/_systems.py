"""Linear systems, inverses, determinants and Cholesky's factor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import FLOAT64, real_type
from tilewise.errors import InvalidError
from tilewise.linalg._dense import Dense, LinAlgError, adjoint, diagonal
from tilewise.linalg._fermions import as_operator
from tilewise.linalg._kinds import right_side_of, work_on
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._rules import inverse_rule, solution_rule
from tilewise.linalg._work import COLUMNS, RIGHT, ROWS, Needs, Work

_KINDS: dict[str | None, str] = {
    **dict.fromkeys((None, "gen", "general"), "gen"),
    **dict.fromkeys(("sym", "symmetric"), "sym"),
    **dict.fromkeys(("her", "hermitian"), "her"),
    **dict.fromkeys(("pos", "positive definite"), "pos"),
}
_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


@guarded
def cholesky(
    a: Array,
    lower: bool = False,
    *,
    rows: Axes = None,
    columns: Axes = None,
    check_hermitian: bool = True,
) -> Array:
    """Return the upper triangular ``U`` with ``a = Uᴴ·U``, which has the axes of the rows first.

    Args:
        a: A Hermitian positive definite matrix, or a batch of them.
        lower: Whether to return the lower triangular ``L`` with ``a = L·Lᴴ`` instead.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.
        check_hermitian: If false, only the triangle that ``lower`` names is read, as in SciPy.

    Examples:
        >>> tw.linalg.cholesky(tw.asarray([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 1.0], [0.0, 3.0]]
    """
    matrix = Matrix.of(a, "a", rows, columns)
    needs = Needs(
        "cholesky", (lower, check_hermitian), paired=True, ordered=(ROWS, COLUMNS), shared_from=3
    )
    work = work_on(needs, matrix)

    def decompose(block: Dense) -> Dense:
        factor = work.library.cholesky(block, "a")
        return factor if lower else adjoint(factor)

    parts = work.each(decompose, work.hermitian(0, check_hermitian, lower, True))
    result = work.matrix(parts, (ROWS, COLUMNS), matrix.rule)
    return result.truncate() if matrix.sparse and not matrix.outer else result


@guarded
def inv(a: Array, *, rows: Axes = None, columns: Axes = None) -> Array:
    """Return the inverse, whose axes are those of the columns of ``a`` and then those of its rows.

    Args:
        a: A square matrix, or a batch of them.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.inv(tw.asarray([[2.0, 1.0], [2.0, 2.0]])).tolist()
        [[1.0, -0.5], [-1.0, 1.0]]
    """
    matrix = Matrix.of(a, "a", rows, columns)
    work = work_on(Needs("inv", square=True, regular=True, shared_from=3), matrix)
    library = work.library
    parts = work.each(lambda x: library.solve(x, library.identity(x, *x.shape[-2:])), work.gather())
    inverse = work.matrix(parts, (COLUMNS, ROWS), inverse_rule(matrix))
    return as_operator(inverse, len(matrix.order) - matrix.split)


@guarded
def solve(
    a: Array,
    b: Array,
    lower: bool = False,
    *,
    assume_a: str | None = None,
    transposed: bool = False,
    rows: Axes = None,
    columns: Axes = None,
) -> Array:
    """Return the ``x`` with ``Σ a[rows, columns]·x[columns, …] = b[rows, …]``.

    Args:
        a: A square matrix, or a batch of them.
        b: The right-hand sides.
        lower: It is accepted for SciPy's sake, but both triangles are read.
        assume_a: ``"gen"``, ``"sym"``, ``"her"``, or ``"pos"`` to solve through Cholesky's factor.
            The assumption is checked.
        transposed: Whether to solve with the transpose of ``a``.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.solve(tw.asarray([[2.0, 1.0], [2.0, 2.0]]), tw.ones(2)).tolist()
        [0.5, 0.0]
    """
    if not isinstance(assume_a, str | None) or assume_a not in _KINDS:
        raise InvalidError(f'assume_a is "gen", "sym", "her" or "pos", not {assume_a!r}')
    kind, matrix = _KINDS[assume_a], Matrix.of(a, "a", rows, columns)
    matrix = matrix.transposed() if transposed else matrix
    right = right_side_of(matrix, b, rows is None and columns is None)
    needs = Needs("solve", (kind,), square=True, paired=kind != "gen", regular=True, shared_from=3)
    work = work_on(needs, matrix, right)
    library, matrices = work.library, work.gather()

    def solve_one(block: Dense, given: Dense) -> Dense:
        if kind == "gen":
            return library.solve(block, given)
        nearest = library.hermitian(block, work.scale(), "a", kind == "pos", kind != "sym")
        # The system is the one that was given, however slightly it differs from a Hermitian one.
        if kind == "pos" and nearest is not block:
            library.cholesky(nearest, "a")
        return library.solve(block, given, definite=kind == "pos" and nearest is block)

    # A sector in which b is zero is factorised too, so that a singular one is always refused.
    parts = work.each(solve_one, matrices, work.gather(1))
    return work.matrix(parts, (COLUMNS, RIGHT), solution_rule(matrix, right))


@guarded
def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    rows: Axes = None,
    columns: Axes = None,
) -> Array:
    """Return the ``x`` with ``a·x = b``, reading only one triangle of ``a``.

    Args:
        a: A square matrix, or a batch of them.
        b: The right-hand sides.
        trans: 0 or ``"N"`` solves with ``a``, 1 or ``"T"`` with its transpose, and 2 or ``"C"``
            with its conjugate transpose.
        lower: Whether to read the lower triangle and not the upper one.
        unit_diagonal: Whether to assume ones on the diagonal.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.solve_triangular(tw.asarray([[1.0, 1.0], [0.0, 2.0]]), tw.ones(2)).tolist()
        [0.5, 0.5]
    """
    if not isinstance(trans, int | str | np.integer) or trans not in _TRANSPOSITIONS:
        raise InvalidError(f'trans is 0, 1, 2, "N", "T" or "C", not {trans!r}')
    turn, matrix = _TRANSPOSITIONS[trans], Matrix.of(a, "a", rows, columns)
    matrix = matrix.transposed() if turn else matrix
    right = right_side_of(matrix, b, rows is None and columns is None)
    settings = turn, lower, unit_diagonal
    needs = Needs("solve_triangular", settings, paired=True, ordered=(ROWS, COLUMNS), shared_from=3)
    work = work_on(needs, matrix, right)

    def solve_one(block: Dense, given: Dense) -> Dense:
        if not unit_diagonal and not diagonal(block).all():
            raise LinAlgError("a is singular: it has a zero on its diagonal")
        block = block.conj() if turn == 2 else block
        return work.library.triangular(block, given, lower != bool(turn), unit=unit_diagonal)

    parts = work.each(solve_one, work.gather(), work.gather(1))
    return work.matrix(parts, (COLUMNS, RIGHT), solution_rule(matrix, right))


@guarded
def slogdet(a: Array, *, rows: Axes = None, columns: Axes = None) -> tuple[Array, Array]:
    """Return the sign or phase of the determinant, and the logarithm of its magnitude.

    For a determinant of zero they are 0 and -inf.

    Args:
        a: A square matrix, or a batch of them.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> sign, size = tw.linalg.slogdet(tw.asarray([[0.0, 1.0], [1.0, 0.0]]))
        >>> float(sign), float(size)
        (-1.0, 0.0)
    """
    work, found = _determinants("slogdet", a, rows, columns)
    signs, sizes = [sign for sign, _ in found], [size for _, size in found]
    return work.numbers(signs, work.dtype), work.numbers(sizes, real_type(work.dtype))


@guarded
def det(a: Array, *, rows: Axes = None, columns: Axes = None) -> Array:
    """Return the determinant. One that overflows its type is an error, and needs ``slogdet``.

    Args:
        a: A square matrix, or a batch of them.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> round(float(tw.linalg.det(tw.asarray([[1.0, 2.0], [3.0, 4.0]]))), 12)
        -2.0
    """
    work, found = _determinants("det", a, rows, columns)

    def value(pair: tuple[Any, Any]) -> NDArray[Any]:
        product = np.asarray(pair[0] * np.exp(pair[1])).astype(work.dtype)
        if not np.isfinite(product).all():
            raise LinAlgError(f"the determinant overflows {work.dtype}; use slogdet")
        return product

    return work.numbers(work.decide(value, found), work.dtype)


def _determinants(function: str, a: Array, rows: Axes, columns: Axes) -> tuple[Work, list[Any]]:
    """The sign and the logarithm of each problem's, in double precision."""
    work = work_on(Needs(function, square=True), Matrix.of(a, "a", rows, columns))
    library, xp, wide = work.library, work.library.xp, np.result_type(work.dtype, FLOAT64)

    def of_sector(block: Dense) -> tuple[Dense, Dense]:
        shape, is_square = (*block.shape[:-2], 1), block.shape[-2] == block.shape[-1]
        if not (is_square and block.size):
            return xp.full(shape, is_square, wide), xp.full(shape, 0.0 if is_square else -np.inf)
        # Rows of like size keep the pivots within range.
        block = block.astype(wide)
        scales = library.scales(abs(block).max(axis=-1))
        sign, size = xp.linalg.slogdet(block * scales[..., None])
        return sign.reshape(shape), (size - xp.log(scales).sum(axis=-1)).reshape(shape)

    def of_problem(signs: NDArray[Any], sizes: NDArray[Any]) -> tuple[Any, Any]:
        if np.isnan(sizes).any() or np.isposinf(sizes).any():
            raise LinAlgError(f"a pivot of {function} overflows {wide}")
        return work.parity() * signs.prod(axis=-1) + 0, sizes.sum(axis=-1)

    parts = work.each(of_sector, work.gather())
    signs = work.values([sign for sign, _ in parts], wide)
    sizes = work.values([size for _, size in parts], FLOAT64, finite=False)
    return work, work.decide(of_problem, signs, sizes)
