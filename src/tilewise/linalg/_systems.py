"""Linear systems, inverses and Cholesky's factor."""

from collections.abc import Callable

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.linalg._bond import Factor
from tilewise.linalg._dense import Dense, Library, LinAlgError
from tilewise.linalg._matrix import Axes, Matrix, tensor_of
from tilewise.linalg._sectors import Grid, Side, rectangular, right_side, square
from tilewise.linalg._work import Work
from tilewise.structure.axis import same_charges
from tilewise.structure.rows import sorted_union
from tilewise.structure.rule import Rule, checked_rule, obeying, rule_moduli, total_of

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
    """The upper triangular ``U`` with ``a = Uᴴ·U``; if ``lower``, the ``L`` with ``a = L·Lᴴ``.

    Parameters
    ----------
    rows, columns
        The numbers of the axes on each side. One of them is enough. The result has the rows first.
    check_hermitian
        If false, only the triangle that ``lower`` names counts, as in SciPy.
    """
    matrix = Matrix.of(a, "a", rows, columns)
    matrix.check_square(axis_by_axis=True)
    (grid,) = square([matrix])
    work = Work("cholesky", [matrix], grid, lower, check_hermitian)
    library, (sectors, largest) = work.library, work.gather(matrix, grid)

    def decompose(sector: int) -> Dense:
        if check_hermitian:
            library.check_symmetry(sectors[sector], largest, "a")
        order = grid.rows.natural_order(sector)
        block = library.hermitian(library.ordered(sectors[sector], order, order), lower)
        factor = library.cholesky(block, "a")
        return library.restored(factor if lower else factor.conj().T, order, order)

    result = work.scatter(_factor(grid.rows, grid.columns, matrix.sparse, matrix.rule), decompose)
    return result.truncate() if matrix.sparse else result


@guarded
def inv(a: Array, *, rows: Axes = None, columns: Axes = None) -> Array:
    """The inverse, whose axes are those of the columns of ``a`` and then those of its rows."""
    matrix = Matrix.of(a, "a", rows, columns)
    matrix.check_square(axis_by_axis=False)
    grid = _regular(rectangular(matrix, complete=True))
    work = Work("inv", [matrix], grid)
    library, sectors = work.library, work.gather(matrix, grid).matrices
    rule = matrix.transposed().rule
    rule = rule and Rule([-sign for sign in rule.signs], np.negative(rule.total).tolist())

    def invert(sector: int) -> Dense:
        block = sectors[sector]
        return library.solve(block, library.xp.eye(len(block), dtype=work.dtype), "a")

    return work.scatter(_factor(grid.columns, grid.rows, matrix.sparse, rule), invert)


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
    """The ``x`` with ``Σ a[rows, columns]·x[columns, …] = b[rows, …]``.

    Parameters
    ----------
    assume_a
        ``"gen"``, ``"sym"``, ``"her"`` or ``"pos"``, which solves through Cholesky's factor. What
        is assumed is checked, so ``lower`` only says which triangle ``"pos"`` works on.
    transposed
        Whether to solve with the transpose of ``a``.
    rows, columns
        The numbers of the axes of ``a`` on each side. One of them is enough.
    """
    if not isinstance(assume_a, str | None) or assume_a not in _KINDS:
        raise InvalidError(f'assume_a is "gen", "sym", "her" or "pos", not {assume_a!r}')
    kind, matrix = _KINDS[assume_a], Matrix.of(a, "a", rows, columns)

    def solve_one(library: Library, block: Dense, right: Dense, largest: float) -> Dense:
        if kind != "gen":
            library.check_symmetry(block, largest, "a", conjugate=kind != "sym")
        if kind != "pos":
            return library.solve(block, right, "a")
        factor = library.cholesky(library.hermitian(block, lower), "a")
        if not right.size:
            return right
        return library.triangular(factor, library.triangular(factor, right, True), True, trans=2)

    matrix = matrix.transposed() if transposed else matrix
    return _solved("solve", matrix, b, solve_one, kind != "gen", (kind, lower))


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
    """As :func:`solve`, with only the upper triangle of ``a``, or the ``lower`` one.

    Parameters
    ----------
    trans
        0 or ``"N"`` solves with ``a``, 1 or ``"T"`` with its transpose, and 2 or ``"C"`` with its
        conjugate transpose.
    unit_diagonal
        Whether to take the diagonal for ones.
    """
    if not isinstance(trans, int | str | np.integer) or trans not in _TRANSPOSITIONS:
        raise InvalidError(f'trans is 0, 1, 2, "N", "T" or "C", not {trans!r}')
    turn, matrix = _TRANSPOSITIONS[trans], Matrix.of(a, "a", rows, columns)

    def solve_one(library: Library, block: Dense, right: Dense, _: float) -> Dense:
        if not unit_diagonal and not block.diagonal().all():
            raise LinAlgError("a is singular: it has a zero on its diagonal")
        if not right.size:
            return right
        block = block.conj() if turn == 2 else block
        return library.triangular(block, right, bool(lower) != bool(turn), unit=unit_diagonal)

    matrix = matrix.transposed() if turn else matrix
    return _solved("solve_triangular", matrix, b, solve_one, True, (turn, lower, unit_diagonal))


def _solved(
    function: str,
    a: Matrix,
    array: Array,
    solve_one: Callable[[Library, Dense, Dense, float], Dense],
    paired: bool,
    settings: tuple[object, ...],
) -> Array:
    """With ``paired``, each row stays with the column of its number, and both in NumPy's order."""
    tensor = tensor_of(array, "b")
    b = Matrix(tensor, "b", tuple(range(array.ndim)), a.split)
    a.check_square(axis_by_axis=paired)
    if b.extents[0] != a.extents[0]:
        raise InvalidError(f"b has shape {array.shape}, which must start with {a.extents[0]}")
    if paired:
        (grid,) = square([a], b.cuts[: a.split])
    else:
        cuts = [*map(sorted_union, a.cuts[: a.split], b.cuts), *a.cuts[a.split :]]
        grid = _regular(rectangular(a, True, cuts))
    work, given = Work(function, [a, b], grid, *settings), right_side(b, grid.rows)
    library, (sectors, largest) = work.library, work.gather(a, grid)
    rights = work.gather(b, given).matrices

    def solve_sector(sector: int) -> Dense:
        order = grid.rows.natural_order(sector) if paired else None
        block = library.ordered(sectors[sector], order, order)
        x = solve_one(library, block, library.ordered(rights[sector], order, None), largest)
        return library.restored(x, order, None)

    # A sector in which b is zero is factorised too, so that a singular one is always refused.
    solutions = work.each(solve_sector)
    factor = _factor(grid.columns, given.columns, b.sparse, _solution_rule(a, b))
    return work.scatter(factor, solutions.__getitem__)


def _regular(grid: Grid) -> Grid:
    for height, width in zip(grid.rows.size.tolist(), grid.columns.size.tolist(), strict=True):
        if height != width:
            raise LinAlgError(
                f"a is singular: its stored tiles make a sector of {height} by {width}"
            )
    return grid


def _factor(rows: Side, columns: Side, sparse: bool, rule: Rule | None) -> Factor:
    """A result that fills its sectors, with the rule if they obey it."""
    grid = Grid.filled(rows, columns)
    if rule is None or not any(rule.signs):
        return Factor(grid, sparse, None)
    pattern = grid.blocks(np.zeros_like(rows.size)).pattern
    holds = obeying(rule, grid.tiling, pattern)[1].all()
    return Factor(grid, sparse, checked_rule(rule, grid.tiling) if holds else None)


def _solution_rule(a: Matrix, b: Matrix) -> Rule | None:
    """The rule of ``b`` less that of ``a``, if their terms in the rows cancel."""
    if a.rule is None or b.rule is None:
        return None
    split, moduli = a.split, rule_moduli(a.rule, a.tiling)
    if moduli != rule_moduli(b.rule, b.tiling):
        return None
    if not all(map(same_charges, a.tiling[:split], b.tiling[:split])):
        return None
    sign = 1 if a.rule.signs[:split] == b.rule.signs[:split] else -1
    signs = [-sign * own for own in a.rule.signs[split:]] + list(b.rule.signs[split:])
    return Rule(signs, (total_of(b.rule, moduli) - sign * total_of(a.rule, moduli)).tolist())
