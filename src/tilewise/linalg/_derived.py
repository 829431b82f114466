"""The names of ``numpy.linalg`` that follow from the factorisations. They take stacks too."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.api.creation import eye
from tilewise.api.einsum import einsum
from tilewise.api.numpy_like import namespace as xp
from tilewise.api.numpy_like import reductions
from tilewise.api.numpy_like.operands import (
    Axes,
    as_array,
    as_arrays,
    chosen_axes,
    exact,
    with_unit_axes,
)
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.linalg._eigen import eig, eigh
from tilewise.linalg._svd import svd
from tilewise.linalg._systems import inv
from tilewise.structure.axis import as_integer


@guarded
def svdvals(a: Any) -> Array:
    """As ``numpy.linalg.svdvals``: the singular values, from the largest down."""
    values: Array = svd(as_array(a), compute_uv=False, sort=True)
    return values


@guarded
def eigvalsh(a: Any, *, lower: bool = True, check_hermitian: bool = True) -> Array:
    """As ``numpy.linalg.eigvalsh``, but with the keywords of ``eigh``."""
    values: Array = eigh(
        as_array(a), lower=lower, eigvals_only=True, sort=True, check_hermitian=check_hermitian
    )
    return values


@guarded
def eigvals(a: Any) -> Array:
    """As ``numpy.linalg.eigvals``, but the values are always complex."""
    values: Array = eig(as_array(a), right=False)
    return values


@guarded
def norm(
    x: Any, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Array:
    """As ``numpy.linalg.norm``: by default the norm of all the elements."""
    a = as_array(x)
    axes = () if ord is None else chosen_axes(axis, a.ndim)
    if len(axes) != 2 or not np.isscalar(ord) or ord not in (2, -2, "nuc"):
        return reductions.norm(a, ord, axis, keepdims)
    values = svdvals(xp.moveaxis(a, axes, (-2, -1)))
    result = reductions.norm(values, {2: math.inf, -2: -math.inf, "nuc": 1}[ord], -1)
    return with_unit_axes(result, axes) if keepdims else result


@guarded
def matrix_norm(x: Any, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """As ``numpy.linalg.matrix_norm``: the ``norm`` along the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


@guarded
def vector_norm(x: Any, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """As ``numpy.linalg.vector_norm``: the ``norm`` of vectors along any number of axes."""
    return reductions.norm(x, ord, axis, keepdims, of_vectors=True)


@guarded
@exact
def cond(x: Any, p: float | str | None = None) -> Array:
    """As ``numpy.linalg.cond``: the condition number in the norm of order ``p``."""
    a = as_array(x)
    if p not in (None, 2, -2):
        product: Array = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
        return product
    values = xp.array(svdvals(a), sparse=False, copy=None)
    most, least = values.max(-1), values.min(-1)
    ratio: Array = xp.where(most == 0, math.inf, least / most if p == -2 else most / least)
    return ratio


@guarded
@exact
def matrix_rank(a: Any, tol: Any = None, *, rtol: Any = None) -> Array:
    """As ``numpy.linalg.matrix_rank``, without its keyword ``hermitian``."""
    array = xp.atleast_2d(a)
    if tol is not None and rtol is not None:
        raise InvalidError("matrix_rank takes tol or rtol, not both")
    values = svdvals(array)
    if tol is None:
        rtol = max(array.shape[-2:]) * xp.finfo(values.dtype).eps if rtol is None else rtol
        tol = reductions.norm(values, math.inf, -1) * rtol
    return xp.count_nonzero(values > xp.expand_dims(as_array(tol, array), -1), -1)


@guarded
@exact
def matrix_power(a: Any, n: int) -> Array:
    """As ``numpy.linalg.matrix_power``: an integer power of a square matrix."""
    array, count = as_array(a), as_integer(n, "the power")
    if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
        raise InvalidError(f"only square matrices have powers, and the shape is {array.shape}")
    if not count:
        given = {"tiles": array.axes[-2:], "sparse": array.sparse, "device": array.device}
        unit = eye(array.shape[-1], dtype=array.dtype, **given)  # type: ignore[arg-type]
        return xp.broadcast_to(unit, array.shape).copy()
    result = base = inv(array) if count < 0 else array
    for bit in f"{abs(count):b}"[1:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result.copy() if result is array else result


@guarded
def multi_dot(arrays: Sequence[Any]) -> Array:
    """As ``numpy.linalg.multi_dot``: a chain of matrices multiplied in its cheapest order."""
    given = as_arrays(list(arrays)) if np.iterable(arrays) and len(arrays) > 1 else []
    ends = [x.ndim for x in given[:1] + given[-1:]]
    if not given or not set(ends) <= {1, 2} or any(x.ndim != 2 for x in given[1:-1]):
        raise InvalidError("multi_dot takes two or more matrices, of which the ends may be vectors")
    labels = [[n, n + 1] for n in range(len(given))]
    labels[0], labels[-1] = labels[0][-ends[0] :], labels[-1][: ends[1]]
    for n in range(1, len(given)):
        if given[n - 1].shape[-1] != given[n].shape[0]:
            raise InvalidError(f"shapes {given[n - 1].shape} and {given[n].shape} have no product")
    return einsum(*(x for pair in zip(given, labels, strict=True) for x in pair))
