"""What follows from the singular values, whatever the rank: pseudo-inverses and null spaces."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.api.creation import zeros
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import real_type
from tilewise.errors import InvalidError
from tilewise.linalg._dense import Dense, adjoint
from tilewise.linalg._fermions import as_operator
from tilewise.linalg._kinds import right_side_of, work_on
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._rules import gram_rule, inverse_rule, solution_rule
from tilewise.linalg._truncation import Truncation, where
from tilewise.linalg._work import COLUMNS, RIGHT, ROWS, Choice, Needs, Work


class _Cutoff(NamedTuple):
    """Singular values up to ``absolute + relative·largest`` count as zero."""

    absolute: float
    relative: float | None  # by default ε times the longer side, as rounding leaves that much

    def counts(self, s: NDArray[Any], shape: tuple[int, int]) -> NDArray[np.bool_]:
        relative = (
            max(shape) * float(np.finfo(s.dtype).eps) if self.relative is None else self.relative
        )
        largest = s.max(axis=-1, keepdims=True, initial=0).astype(np.float64)
        return np.asarray(s > self.absolute + relative * largest)


@guarded
def pinv(
    a: Array,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    return_rank: bool = False,
    rows: Axes = None,
    columns: Axes = None,
) -> Any:
    """Return the pseudo-inverse, whose axes are those of the columns and then those of the rows.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        atol: Singular values up to ``atol + rtol·largest``, over all sectors, count as zero. By
            default it is 0.
        rtol: By default it is the precision of the type times the longer side, as in SciPy.
        return_rank: Whether to return the number of the remaining singular values too.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.pinv(tw.asarray([[2.0, 0.0], [0.0, 0.0]])).to_numpy()
        array([[0.5, 0. ],
               [0. , 0. ]])
    """
    matrix = Matrix.of(a, "a", rows, columns)
    cutoff = _Cutoff(_tolerance(atol, "atol") or 0.0, _tolerance(rtol, "rtol"))
    work = work_on(Needs("pinv", (cutoff, return_rank), complete=False, panelled=True), matrix)
    parts, _, counted = _weighed(work, work.gather(), cutoff)

    def invert(u: Dense, s: Dense, vh: Dense, counts: NDArray[np.bool_]) -> Dense:
        return adjoint(vh) @ _divided(work, adjoint(u), s, counts)

    inverses = work.each(invert, *_by_factor(parts), work.parted(counted))
    result = work.matrix(inverses, (COLUMNS, ROWS), inverse_rule(matrix))
    result = as_operator(result, len(matrix.order) - matrix.split)
    return (result, _ranks(work, counted)) if return_rank else result


@guarded
def lstsq(
    a: Array, b: Array, cond: float | None = None, *, rows: Axes = None, columns: Axes = None
) -> tuple[Array, Array, Any, Array]:
    """Find the ``x`` of least norm that brings ``a·x`` nearest to ``b``.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        b: The right-hand sides.
        cond: Singular values up to this share of the largest count as zero. By default it is the
            precision of the type times the longer side, as in NumPy.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Returns:
        ``x, residues, rank, s``. The residues are the squared norms of the columns of ``b − a·x``.
            As in SciPy they are empty unless ``a`` is tall and of full rank, but a batch always has
            them. ``s`` is as in ``svd``.

    Examples:
        >>> x, residues, rank, s = tw.linalg.lstsq(tw.ones((2, 1)), tw.asarray([1.0, 3.0]))
        >>> x.to_numpy().round(12), round(float(residues), 12), rank
        (array([2.]), 2.0, 1)
    """
    matrix, cutoff = Matrix.of(a, "a", rows, columns), _Cutoff(0.0, _tolerance(cond, "cond"))
    plain = rows is None and columns is None
    right = right_side_of(matrix, b, plain)
    work = work_on(Needs("lstsq", (cutoff,), panelled=True), matrix, right)
    matrices, given = work.gather(), work.gather(1)
    parts, values, counted = _weighed(work, matrices, cutoff)

    def fit(u: Dense, s: Dense, vh: Dense, counts: NDArray[np.bool_], y: Dense) -> Dense:
        return adjoint(vh) @ _divided(work, adjoint(u) @ y, s, counts)

    solutions = work.each(fit, *_by_factor(parts), work.parted(counted), given)
    x = work.matrix(solutions, (COLUMNS, RIGHT), solution_rule(matrix, right))
    bond = work.bond(values, Truncation(None, None, None).largest)
    s = work.vector(work.extended(bond, ROWS, False) if plain and not matrix.rule else bond)
    rank = _ranks(work, counted)
    if not matrix.outer and not matrix.shape[0] > matrix.shape[1] == rank:
        return x, zeros(0, s.dtype, device=s.device, distribution="replicated"), rank, s
    squares = work.each(lambda m, z, y: abs(m @ z - y) ** 2, matrices, solutions, given)
    return x, work.column_sums(squares), rank, s


@guarded
def null_space(
    a: Array, rcond: float | None = None, *, rows: Axes = None, columns: Axes = None
) -> Array:
    """Return an orthonormal basis of the null space, with the columns' axes and then a new one.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        rcond: Singular values up to this share of the largest count as zero. By default it is the
            precision of the type times the longer side.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> abs(tw.linalg.null_space(tw.asarray([[3.0, 4.0]])).to_numpy())
        array([[0.8],
               [0.6]])
    """
    cutoff = _Cutoff(0.0, _tolerance(rcond, "rcond"))
    # They are the conjugates of the transpose's left vectors, and get the opposite signs in a rule.
    matrix = Matrix.of(a, "a", rows, columns).transposed().conjugated()
    work = work_on(Needs("null_space", (cutoff,), panelled=True), matrix)
    work.check_size((ROWS,))
    library = work.library

    def whole_basis(u: Dense, s: Dense, _: Dense) -> tuple[Dense, Dense]:
        return library.completed(u, u.shape[-2]).conj(), library.widened(s, u.shape[-2])

    parts = work.each(whole_basis, *_by_factor(work.factorise("svd", work.gather())))
    values = work.values([s for _, s in parts], real_type(work.dtype))

    def choose(s: NDArray[Any], shape: tuple[int, int]) -> Choice:
        return Choice(where(~cutoff.counts(s, shape), "null vectors"))

    bond = work.bond(values, choose, work.whole_shapes(), sort=False)
    return work.factor(bond, ROWS, [u for u, _ in parts])


@guarded
def polar(
    a: Array, side: str = "right", *, rows: Axes = None, columns: Axes = None
) -> tuple[Array, Array]:
    """Return ``u, p`` with ``a = u·p``: the nearest isometry, and a positive semi-definite matrix.

    If ``a`` has a rule, ``u`` has it too, and is an isometry within each charge. ``u`` has the axes
    of the rows first. ``p`` has those of the columns twice, or on the left those of the rows.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        side: ``"left"`` gives ``a = p·u``, still with ``u`` first.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> u, p = tw.linalg.polar(tw.asarray([[0.0, 2.0], [-3.0, 0.0]]))
        >>> p.to_numpy()
        array([[3., 0.],
               [0., 2.]])
    """
    if not isinstance(side, str) or side not in ("left", "right"):
        raise InvalidError(f'the side of polar is "left" or "right", not {side!r}')
    matrix, own = Matrix.of(a, "a", rows, columns), ROWS if side == "left" else COLUMNS
    work = work_on(Needs("polar", (side,), balanced=True, panelled=True), matrix)
    work.check_size((own,), "; try the other side")

    def factors(u: Dense, s: Dense, vh: Dense) -> tuple[Dense, Dense]:
        basis = u if own == ROWS else adjoint(vh)
        half = basis * (s / 2)[..., None, :] @ adjoint(basis)
        return u @ vh, half + adjoint(half)

    parts = work.each(factors, *_by_factor(work.factorise("svd", work.gather())))
    rule = gram_rule(matrix if own == ROWS else matrix.transposed().conjugated())
    u = work.matrix([u for u, _ in parts], (ROWS, COLUMNS), matrix.rule)
    return u, work.matrix([p for _, p in parts], (own, own), rule)


def _weighed(work: Work, matrices: list[Dense], cutoff: _Cutoff) -> tuple[Any, Any, Any]:
    """The svd of each sector; the values of each problem; and which of them count."""
    parts = work.factorise("svd", matrices)
    values = work.values([s for _, s, _ in parts], real_type(work.dtype))
    return parts, values, work.decide(cutoff.counts, values, work.whole_shapes())


def _by_factor(parts: list[Any]) -> list[list[Dense]]:
    return [[part[n] for part in parts] for n in range(3)]


def _divided(work: Work, x: Dense, s: Dense, counts: NDArray[np.bool_]) -> Dense:
    """Each row by its value, or zero if that does not count."""
    xp = work.library.xp
    wanted = xp.asarray(counts)[..., None]
    return xp.where(wanted, x / xp.where(wanted, s[..., None], 1), 0)


def _ranks(work: Work, counted: list[NDArray[np.bool_]]) -> Any:
    return work.facts([counts.sum(axis=-1) for counts in counted], np.int64)


def _tolerance(value: Any, name: str) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < np.inf):
        raise InvalidError(f"{name} must be a finite number that is not negative, not {value!r}")
    return None if value is None else float(value)
