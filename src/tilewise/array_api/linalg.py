"""``tw.linalg`` under the conventions of the standard and of ``numpy.linalg``, which calls it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import tilewise as tw
from tilewise import cross, linalg, matmul, matrix_transpose, tensordot, vecdot
from tilewise.api.numpy_like.operands import as_array, as_arrays, broadcast_shapes, exact, one_of
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.linalg import (
    LinAlgError,
    cond,
    matrix_norm,
    matrix_power,
    multi_dot,
    norm,
    svdvals,
    vector_norm,
)

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    """What ``eig`` and ``eigh`` give."""

    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    """What ``qr`` gives."""

    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    """What ``slogdet`` gives."""

    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    """What ``svd`` gives."""

    U: Array
    S: Array
    Vh: Array


@guarded
def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    """The lower triangular factor, or the ``upper`` one. Only that triangle is read."""
    return linalg.cholesky(as_array(a), not upper, check_hermitian=False)


@guarded
def det(a: Any, /) -> Array:
    """The determinant."""
    return linalg.det(as_array(a))


@guarded
def slogdet(a: Any, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size."""
    return SlogdetResult(*linalg.slogdet(as_array(a)))


@guarded
def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """A copy of a diagonal of the last two axes."""
    return tw.diagonal(x, offset, -2, -1)


@guarded
def trace(x: Any, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """The sum of a diagonal of the last two axes."""
    return tw.trace(x, offset, -2, -1, dtype)


@guarded
def outer(x1: Any, x2: Any, /) -> Any:
    """The matrix of all products of the elements of two vectors."""
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise InvalidError(f"outer takes vectors, not shapes {np.shape(x1)} and {np.shape(x2)}")
    return tw.outer(x1, x2)


@guarded
def eig(a: Any, /) -> EigResult:
    """The eigenvalues and right vectors. They are real wherever NumPy's would be."""
    array = as_array(a)
    values, vectors = linalg.eig(array)
    values = _real_if_it_can_be(values, array)
    return EigResult(values, vectors.astype(values.dtype, copy=False))


@guarded
def eigvals(a: Any, /) -> Array:
    """The eigenvalues, as ``eig`` gives them."""
    return _real_if_it_can_be(linalg.eigvals(a), as_array(a))


@exact
def _real_if_it_can_be(values: Array, a: Array) -> Array:
    # From version 2.5, NumPy's are always complex.
    is_complex = a.dtype.kind == "c" or np.iscomplexobj(np.linalg.eigvals([[1.0]]))
    return values if is_complex or values.imag.any() else values.real.copy()


@guarded
def eigh(a: Any, /, UPLO: str = "L") -> EigResult:
    """The rising eigenvalues and the vectors. Only the triangle "L" or "U" is read."""
    found = linalg.eigh(as_array(a), lower=_is_lower(UPLO), sort=True, check_hermitian=False)
    return EigResult(*found)


@guarded
def eigvalsh(a: Any, /, UPLO: str = "L") -> Array:
    """The eigenvalues, as ``eigh`` gives them."""
    return linalg.eigvalsh(a, lower=_is_lower(UPLO), check_hermitian=False)


def _is_lower(triangle: str) -> bool:
    return one_of(triangle, ("L", "U", "l", "u"), "UPLO") in "Ll"


@guarded
def inv(a: Any, /) -> Array:
    """The inverse."""
    return linalg.inv(as_array(a))


@guarded
def solve(a: Any, b: Any, /) -> Array:
    """The ``x`` with ``a @ x == b``, for one vector or for matrices. Stacks are broadcast."""
    matrices, right = as_arrays([a, b])
    if right.ndim > 2 and matrices.ndim > 1:
        batch = broadcast_shapes(matrices.shape[:-2], right.shape[:-2])
        matrices = tw.broadcast_to(matrices, batch + matrices.shape[-2:])
    return linalg.solve(matrices, right)


@guarded
def tensorsolve(a: Any, b: Any) -> Array:
    """The ``x`` with ``tensordot(a, x, x.ndim) == b``."""
    tensor, right = as_arrays([a, b])
    return linalg.solve(tensor, right, rows=range(right.ndim))


@guarded
def tensorinv(a: Any, ind: int = 2) -> Array:
    """The inverse, with the first ``ind`` axes as the rows."""
    return linalg.inv(as_array(a), rows=range(ind))


@guarded
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Any, Array]:
    """``x, residuals, rank, s`` of the least squares problem."""
    matrix, right = as_arrays([a, b])
    x, residuals, rank, values = linalg.lstsq(matrix, right, rcond if (rcond or 0) >= 0 else None)
    return x, tw.atleast_1d(residuals), rank, values


@guarded
def matrix_rank(a: Any, /, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """How many singular values are above ``tol``, or above ``rtol`` times the greatest."""
    return linalg.matrix_rank(_completed(as_array(a), hermitian), tol, rtol=rtol)


@guarded
@exact
def pinv(a: Any, /, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """The pseudo-inverse. Singular values up to ``rtol`` times the greatest count as zero."""
    if rcond is not None and rtol is not None:
        raise InvalidError("rcond is another name for rtol; give only one")
    array, share = _completed(as_array(a), hermitian), rcond if rtol is None else rtol
    if not np.ndim(share):
        inverse: Array = linalg.pinv(array, rtol=None if share is None else float(share))
        return inverse
    u, s, vh = svd(array, False)
    counts = s > tw.expand_dims(as_array(share, array), -1) * s[..., :1]
    return tw.einsum("...ki,...k,...jk->...ij", vh.conj(), tw.where(counts, 1 / s, 0), u.conj())


@exact
def _completed(a: Array, hermitian: bool) -> Array:
    """NumPy reads only the lower triangle of what is said to be Hermitian."""
    whole: Array = tw.tril(a) + tw.tril(a, -1).mT.conj() if hermitian else a
    return whole


@guarded
def qr(a: Any, /, mode: str = "reduced") -> Any:
    """``Q, R``. The mode "complete" makes ``Q`` square, and "r" gives ``R`` alone."""
    one_of(mode, ("reduced", "complete", "r"), "the mode")
    factors = linalg.qr(as_array(a), mode="full" if mode == "complete" else "economic")
    return factors[1] if mode == "r" else QRResult(*factors)


@guarded
def svd(
    a: Any, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """``U, S, Vh``, with ``S`` from the greatest down; or ``S`` alone."""
    found = linalg.svd(_completed(as_array(a), hermitian), full_matrices, compute_uv, sort=True)
    return SVDResult(*found) if compute_uv else found
