"""Functions of square matrices."""

import warnings

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.linalg._dense import Dense, Library, LinAlgError, adjoint
from tilewise.linalg._fermions import as_operator
from tilewise.linalg._kinds import work_on
from tilewise.linalg._matrix import Axes, Matrix
from tilewise.linalg._work import COLUMNS, ROWS, Needs


@guarded
def expm(a: Array, *, rows: Axes = None, columns: Axes = None) -> Array:
    """Return the matrix exponential, which has the axes of the rows first.

    It keeps the rule of ``a`` if that conserves the charge.

    Args:
        a: A square matrix, or a batch of them.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.expm(tw.asarray([[0.0, 2.0], [0.0, 0.0]])).tolist()
        [[1.0, 2.0], [0.0, 1.0]]
    """
    matrix = Matrix.of(a, "a", rows, columns)
    work = work_on(Needs("expm", paired=True), matrix)
    parts = work.each(work.library.expm, work.gather())
    return as_operator(work.matrix(parts, (ROWS, COLUMNS), matrix.rule), matrix.split)


@guarded
def sqrtm(a: Array, *, rows: Axes = None, columns: Axes = None) -> Array:
    """Return the principal square root, which has the axes of the rows first.

    The root of a real matrix is complex if an eigenvalue is negative. A Hermitian matrix that is
    semi-definite but for rounding has a Hermitian root.

    Args:
        a: A square matrix, or a batch of them.
        rows: The axes that form the matrix's rows. Either side is enough.
        columns: The axes that form its columns.

    Examples:
        >>> tw.linalg.sqrtm(tw.asarray([[4.0, 5.0], [0.0, 9.0]])).to_numpy().round(9).tolist()
        [[2.0, 1.0], [0.0, 3.0]]
    """
    matrix = Matrix.of(a, "a", rows, columns)
    work = work_on(Needs("sqrtm", paired=True), matrix)
    matrices = work.gather()
    # SciPy warns of every singular matrix, though many have a root; the root is checked instead.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        parts = work.each(lambda block: _root(work.library, block, work.scale()), matrices)
    work.widen(parts)
    return as_operator(work.matrix(parts, (ROWS, COLUMNS), matrix.rule), matrix.split)


def _root(library: Library, a: Dense, scale: float) -> Dense:
    """``scale`` is the largest magnitude in the whole matrix, or 0 if this is a whole one."""
    if not a.size:
        return a.copy()
    xp, eps = library.xp, float(np.finfo(a.dtype).eps)
    largest = abs(a).max(axis=(-2, -1), keepdims=True)
    if (abs(a - adjoint(a)) <= 8 * eps * largest).all():
        w, v = library.eigh(a / 2 + adjoint(a) / 2)
        noise = 4 * a.shape[-1] ** 0.5 * eps * xp.maximum(abs(w).max(axis=-1, keepdims=True), scale)
        roots = xp.sqrt(xp.maximum(w, 0))
        if (w < -noise).any():
            roots = roots + 1j * xp.sqrt(xp.where(w < -noise, -w, 0))
        return v * roots[..., None, :] @ adjoint(v)
    if a.ndim > 2:
        return library.looped(lambda each: _root(library, each, scale), a)
    import scipy.linalg

    # No card has the Schur form.
    root = xp.asarray(scipy.linalg.sqrtm(library.downloaded([a])[0]))
    if not library.largest(root @ root - a) <= eps**0.5 * max(scale, library.largest(largest)):
        raise LinAlgError(f"a has no square root that {a.dtype} can resolve: it is singular")
    return root
