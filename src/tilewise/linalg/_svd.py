"""The singular value decomposition, truncated across sectors."""

from functools import partial
from typing import Any, Self

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.dtypes import real_type
from tilewise.errors import InvalidError
from tilewise.linalg._dense import Dense, Library, adjoint
from tilewise.linalg._kinds import work_on
from tilewise.linalg._lone import factorised_alone, factors_of
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._truncation import Truncation
from tilewise.linalg._work import COLUMNS, ROWS, Needs
from tilewise.structure.axis import as_integer


class SVDResult(tuple[Array, Array, Array]):
    """The factors ``U, s, Vh`` that ``svd`` returns.

    Args:
        factors: The three arrays.
        discarded: The share of ``Σ s²`` that truncation left out. For a batch it is a NumPy array,
            with a share for each matrix.

    Examples:
        >>> found = tw.linalg.svd(tw.asarray([[3.0, 0.0], [0.0, 4.0]]), max_rank=1)
        >>> found.s.tolist(), round(found.discarded, 2)
        ([4.0], 0.36)
    """

    discarded: Any

    def __new__(cls, factors: tuple[Array, Array, Array], discarded: Any = 0.0) -> Self:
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
    degeneracy: float | None = None,
    sort: bool | None = None,
    method: str = "exact",
    iterations: int = 2,
    seed: int = 0,
) -> Any:
    """Return the singular value decomposition ``a = Σ U[rows, k]·s[k]·Vh[k, columns]``.

    Args:
        a: The array, which is read as a matrix or a batch of them.
        full_matrices: Whether ``U`` and ``Vh`` are square. By default they are, as in SciPy, only
            for a matrix that is given without ``rows``, ``columns``, a rule or truncation.
        compute_uv: If false, the result is ``s`` alone.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.
        max_rank: How many of the largest values to keep at most, over all sectors.
        max_discarded: The share of ``Σ s²`` that may be left out. At least one value is kept.
        degeneracy: Neighbouring values that differ by at most this share of their size are one
            multiplet, and a truncation drops a multiplet that it would split.
        sort: Whether ``s`` falls throughout, or only within each sector, which then is one tile. By
            default it falls throughout unless ``a`` has a rule.
        method: ``"randomized"`` approximates the ``max_rank`` largest values from a random sketch,
            which is far quicker if they are few. ``discarded`` still gives the error exactly.
        iterations: The number of power iterations that sharpen the sketch.
        seed: The seed of the sketch.

    Examples:
        >>> U, s, Vh = tw.linalg.svd(tw.random((2, 3, 4), seed=0), rows=(0, 1), max_rank=2)
        >>> U.shape, s.shape, Vh.shape
        ((2, 3, 2), (2,), (2, 4))
    """
    matrix = Matrix.of(a, "a", rows, columns)
    truncation = Truncation.of(max_rank, max_discarded, degeneracy)
    if truncation.truncates and full_matrices:
        raise InvalidError("a truncated svd cannot have full_matrices")
    sketch = _sketch(method, truncation.max_rank, iterations, seed)
    plain = rows is None and columns is None and matrix.rule is None and not truncation.truncates
    full = compute_uv and (plain if full_matrices is None else full_matrices)
    is_usual = compute_uv and sketch is None and not (full and matrix.shape[0] != matrix.shape[1])
    if is_usual and (found := factorised_alone("svd", matrix)):
        (u, s, vh), (places, discarded) = found, truncation.largest(found[1])
        rank = len(places)
        return SVDResult(factors_of(matrix, u[:, :rank], s[:rank], vh[:rank]), discarded)
    settings = full, compute_uv, truncation, sort, sketch
    shared_from = 0 if sketch else 16 if compute_uv else 3
    needs = Needs("svd", settings, complete=plain or full, panelled=True, shared_from=shared_from)
    work = work_on(needs, matrix)
    if full:
        work.check_size((ROWS, COLUMNS), "; full_matrices=False needs less")
    real, unseen = real_type(work.dtype), []
    if sketch is None:
        parts = work.factorise("svd", work.gather(), compute_uv)
    else:
        parts = work.each(partial(_randomized, work.library, *sketch), work.gather())
        unseen = [work.values([part[3] for part in parts], real)]
    values = work.values([part[1] for part in parts], real)
    left = right = work.bond(values, truncation.largest, *unseen, sort=sort)
    if plain or full:
        # SciPy's shapes count the zero singular values that the pattern alone implies.
        left, right = work.extended(left, ROWS, full), work.extended(right, COLUMNS, full)
    s = work.vector(left if len(left.sectors) <= len(right.sectors) else right)
    if not compute_uv:
        return s
    u = work.factor(left, ROWS, [part[0] for part in parts])
    vh = work.factor(right, COLUMNS, [part[2] for part in parts])
    return SVDResult((u, s, vh), left.discarded)


def _sketch(method: Any, rank: int | None, iterations: Any, seed: Any) -> tuple[int, ...] | None:
    """The width of the sketch, its iterations and its seed; None for the exact method."""
    if not isinstance(method, str) or method not in ("exact", "randomized"):
        raise InvalidError(f'the method of svd is "exact" or "randomized", not {method!r}')
    if method == "exact":
        return None
    if rank is None:
        raise InvalidError("a randomized svd needs max_rank")
    numbers = as_integer(iterations, "iterations"), as_integer(seed, "a seed")
    if min(numbers) < 0:
        raise InvalidError(f"iterations and seed cannot be negative, but are {numbers}")
    return rank + max(10, rank // 3), *numbers


def _randomized(library: Library, width: int, iterations: int, seed: int, a: Dense) -> Any:
    """``u, s, vh`` within the range of a sketch, and the norm of what lies outside that range.

    This is the subspace iteration of Halko, Martinsson and Tropp.
    """
    xp, real = library.xp, real_type(a.dtype)
    if min(a.shape[-2:]) <= 2 * width or not a.size:
        return *library.svd(a), xp.zeros((*a.shape[:-2], 1), real)
    noise = np.random.default_rng(seed).standard_normal((a.shape[-1], width), real)
    basis = library.qr(a @ xp.asarray(noise / a.shape[-1], a.dtype))[0]
    for _ in range(iterations):
        basis = library.qr(a @ library.qr(adjoint(adjoint(basis) @ a))[0])[0]
    shadow = adjoint(basis) @ a
    u, s, vh = library.svd(shadow)
    # The difference of the squared norms would lose all that is under √ε.
    rest = basis @ shadow
    rest -= a
    top = xp.where(s[..., :1] > 0, s[..., :1], 1)
    rest /= top[..., None]
    lengths = xp.linalg.norm(rest.reshape(*a.shape[:-2], -1).view(real), axis=-1, keepdims=True)
    return basis @ u, s, vh, top * lengths
