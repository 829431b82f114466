"""The QR decomposition, and its mirror image."""

from __future__ import annotations

from typing import Any

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.linalg._dense import Dense, diagonal
from tilewise.linalg._kinds import work_on
from tilewise.linalg._lone import factorised_alone, factors_of
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._work import COLUMNS, ROWS, Needs


@guarded
def qr(
    a: Array,
    *,
    mode: str | None = None,
    positive: bool = False,
    rows: Axes = None,
    columns: Axes = None,
) -> tuple[Array, ...]:
    """Return ``Q, R`` with ``a = Σ Q[rows, k]·R[k, columns]``, where ``R`` is upper triangular.

    If ``a`` has a rule, each sector is one tile of ``k``, and ``R`` is triangular within it.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        mode: ``"full"`` for a square ``Q``, ``"economic"``, or ``"r"`` for ``(R,)`` alone. The
            default is ``"full"``, as in SciPy, only for a matrix that is given without ``rows``,
            ``columns`` or a rule.
        positive: Whether the diagonal of ``R`` is real and not negative, which makes the factors of
            a matrix of full rank unique.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> Q, R = tw.linalg.qr(tw.asarray([[3.0], [4.0]]), mode="economic", positive=True)
        >>> R.to_numpy()
        array([[5.]])
    """
    return _orthogonalised("qr", a, mode, positive, rows, columns)


@guarded
def lq(
    a: Array,
    *,
    mode: str | None = None,
    positive: bool = False,
    rows: Axes = None,
    columns: Axes = None,
) -> tuple[Array, ...]:
    """Return ``L, Q`` with ``a = Σ L[rows, k]·Q[k, columns]``, where ``L`` is lower triangular.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        mode: As in ``qr``, but ``"l"`` gives ``(L,)`` alone.
        positive: Whether the diagonal of ``L`` is real and not negative.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> L, Q = tw.linalg.lq(tw.asarray([[3.0, 4.0]]), mode="economic", positive=True)
        >>> Q.to_numpy()
        array([[0.6, 0.8]])
    """
    return _orthogonalised("lq", a, mode, positive, rows, columns)[::-1]


def _orthogonalised(
    function: str, a: Array, mode: Any, positive: bool, rows: Axes, columns: Axes
) -> tuple[Array, ...]:
    """The orthonormal factor, unless the mode leaves it out, and the triangular one."""
    alone, side, other = ("r", ROWS, COLUMNS) if function == "qr" else ("l", COLUMNS, ROWS)
    if not isinstance(mode, str | None) or mode not in (None, "full", "economic", alone):
        raise InvalidError(
            f'the mode of {function} is "full", "economic" or "{alone}", not {mode!r}'
        )
    matrix = Matrix.of(a, "a", rows, columns)
    plain = rows is None and columns is None and matrix.rule is None
    full = mode == "full" or (plain and mode != "economic")
    is_completed = full and matrix.shape[side] > matrix.shape[other]
    if not is_completed and (found := factorised_alone("qr", matrix, turned=side == COLUMNS)):
        q, r = _made_positive(*found) if positive else found
        left, right = (q, r) if side == ROWS else (r.T, q.T)
        factors = factors_of(matrix, left, None, right)
        return (factors[other],) if mode == alone else (factors[side], factors[other])
    needs = Needs(
        function,
        (mode, positive),
        complete=plain or full,
        ordered=(other,),
        panelled=True,
        shared_from=3,
    )
    work = work_on(needs, matrix)
    if full and mode != alone:
        work.check_size((side,), '; mode="economic" needs less')

    def turned(matrices: list[Dense]) -> list[Dense]:
        return matrices if side == ROWS else [each.swapaxes(-1, -2) for each in matrices]

    parts = work.factorise("qr", turned(work.gather()))
    bases, triangles = [q for q, _ in parts], [r for _, r in parts]
    if positive:
        work.each(_made_positive, bases, triangles)
    bond = work.echelon(other)
    bond = work.extended(bond, side, full) if plain or full else bond
    triangle = work.factor(bond, other, turned(triangles), orthonormal=False)
    return (triangle,) if mode == alone else (work.factor(bond, side, turned(bases)), triangle)


def _made_positive(q: Dense, r: Dense) -> tuple[Dense, Dense]:
    """In place. Householder's reflections leave the diagonal real."""
    signs = (1 - 2 * (diagonal(r).real < 0)).astype(r.dtype)
    q *= signs[..., None, :]
    r *= signs[..., None]
    return q, r
