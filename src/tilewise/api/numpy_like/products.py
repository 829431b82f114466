"""NumPy's products, each as one einsum."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.einsum import einsum
from tilewise.api.numpy_like.axes import moveaxis
from tilewise.api.numpy_like.elementwise import elementwise, fused
from tilewise.api.numpy_like.operands import (
    as_array,
    as_arrays,
    bounded_as,
    computed,
    delivered,
    exact,
    indexed,
    with_unit_axes,
)
from tilewise.api.shaping import concatenate, reshape
from tilewise.api.shaping.arguments import axis_numbers
from tilewise.arrays.array import Array, result_of
from tilewise.compute.scope import overridden
from tilewise.errors import InvalidError
from tilewise.notation.form import Form, Names
from tilewise.structure.axis import as_integer

__all__ = ["cross", "dot", "inner", "kron", "matmul", "outer", "tensordot", "vdot", "vecdot"]


def matmul(x1: Any, x2: Any, out: Any = None, *, dtype: DTypeLike | None = None) -> Any:
    """``x1 @ x2``: of matrices, of stacks of them with broadcasting, or with a vector."""
    a, b = as_arrays([x1, x2])
    first, second = a.shape, b.shape
    if not first or not second:
        raise InvalidError("@ needs arrays with at least one axis; use * for a number")
    if first[-1] != second[summed := max(len(second) - 2, 0)]:
        _check_extents(a, [len(first) - 1], b, [summed])
    rows, columns = "i" * (len(first) > 1), "j" * (len(second) > 1)
    product = einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b, out=out, dtype=dtype)
    return product if out is None else out


def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    """The sum over two lists of axes, or over the last ``axes`` of ``a`` and the first of ``b``."""
    if type(a) is not Array or type(b) is not Array:
        a, b = as_arrays([a, b])
    x, y = a._held(), b._held()
    first, second = x.structure.shape, y.structure.shape
    if isinstance(axes, (tuple, list)) and len(axes) == 2:
        left, right = axis_numbers(axes[0], len(first)), axis_numbers(axes[1], len(second))
    elif (
        0
        <= (count := as_integer(axes, "axes, unless it is a pair,"))
        <= min(len(first), len(second))
    ):
        left, right = tuple(range(len(first) - count, len(first))), tuple(range(count))
    else:
        raise InvalidError(f"shapes {first} and {second} have no {count} axes to sum over")
    if [*map(first.__getitem__, left)] != [*map(second.__getitem__, right)]:
        _check_extents(a, left, b, right)
    form, names = _tensordot_form(len(first), len(second), left, right)
    return result_of(form, names, (x, y))


@lru_cache(maxsize=1024)
def _tensordot_form(
    first: int, second: int, left: tuple[int, ...], right: tuple[int, ...]
) -> tuple[Form, Names]:
    a, b = [f"i{n}" for n in range(first)], [f"i{first + n}" for n in range(second)]
    for one, other in zip(left, right, strict=True):
        b[other] = a[one]
    operands = Form("operand", (), tuple(a)), Form("operand", (), tuple(b))
    summed = tuple([a[n] for n in sorted(left)])
    return Form("einsum", operands, summed), tuple([x for x in a + b if x not in summed])


def _check_extents(a: Array, left: Sequence[int], b: Array, right: Sequence[int]) -> None:
    """einsum would broadcast an extent of 1."""
    if [a.shape[n] for n in left] != [b.shape[n] for n in right]:
        raise InvalidError(
            f"axes {tuple(left)} of shape {a.shape} do not match axes {tuple(right)} of shape "
            f"{b.shape}, with which they are to be summed"
        )


def dot(a: Any, b: Any, out: Any = None) -> Any:
    """The sum over the last axis of ``a`` and the last but one of ``b``, or its only one."""
    a, b = as_arrays([a, b])
    axes = (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0
    return delivered(tensordot(a, b, axes), out)


def inner(a: Any, b: Any) -> Array:
    """The sum over the last axis of each; unlike an expression's ``inner``, not conjugated."""
    a, b = as_arrays([a, b])
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def outer(a: Any, b: Any, out: Any = None) -> Any:
    """The matrix of all products of an element of ``a`` and one of ``b``."""
    return delivered(einsum("i,j", *map(_flat, as_arrays([a, b]))), out)


def vdot(a: Any, b: Any) -> Array:
    """``Σ conj(a)·b`` over the flattened arrays."""
    a, b = as_arrays([a, b])
    if a.shape != b.shape:
        a, b = _flat(a), _flat(b)
        _check_extents(a, [0], b, [0])
    with overridden({"graded": False}):
        return computed(indexed(a).conj() * indexed(b), ())


def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Array:
    """``Σ conj(x1)·x2`` along one axis of each; their other axes are broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in as_arrays([x1, x2]))
    _check_extents(a, [a.ndim - 1], b, [b.ndim - 1])
    return einsum("...k,...k->...", conjugated(a), b)


def cross(a: Any, b: Any, *, axis: int = -1) -> Array:
    """The cross products of vectors of three elements, which lie along an axis."""
    x, y = (moveaxis(vectors, axis, -1) for vectors in as_arrays([a, b]))
    if not x.shape[-1] == y.shape[-1] == 3:
        raise InvalidError(f"cross takes vectors of 3, not of {x.shape[-1]} and {y.shape[-1]}")
    # Twice over, each rotation of the three is a slice.
    x, y = concatenate([x, x], -1), concatenate([y, y], -1)
    factors = x[..., 1:4], y[..., 2:5], x[..., 2:5], y[..., 1:4]
    return moveaxis(fused(lambda p, q, r, s: p * q - r * s, factors), -1, axis)


def kron(a: Any, b: Any) -> Array:
    """The Kronecker product: ``a`` with each element replaced by its product with ``b``."""
    a, b = as_arrays([a, b])
    rank = max(a.ndim, b.ndim)
    if not a.ndim or not b.ndim:
        scaled: Array = elementwise("multiply", a, b)
        return scaled
    a, b = (with_unit_axes(x, range(rank - x.ndim)) for x in (a, b))
    product = einsum(a, range(0, 2 * rank, 2), b, range(1, 2 * rank, 2))
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    return bounded_as(reshape(product, shape, copy=None), product)


def matvec(a: Array, x: Any) -> Any:
    """Return ``A @ x``. This method makes a matrix an operator for SciPy's solvers.

    Args:
        x: A vector or a matrix. If it is a NumPy array, so is the product.

    Examples:
        >>> tw.asarray([[1.0, 2.0]]).matvec(np.ones(2))
        array([3.])
    """
    product = as_array(a) @ as_array(x, as_array(a))
    return product.to_numpy() if isinstance(x, np.ndarray) else product


def rmatvec(a: Array, x: Any) -> Any:
    """Return the product of the conjugate transpose with ``x``, for SciPy's solvers.

    Args:
        x: A vector or a matrix. If it is a NumPy array, so is the product.

    Examples:
        >>> tw.asarray([[1.0, 2.0]]).rmatvec(np.ones(1))
        array([1., 2.])
    """
    matrix = as_array(a)
    product = matrix.mT @ conjugated(as_array(x, matrix))
    product = bounded_as(conjugated(product), product)
    return product.to_numpy() if isinstance(x, np.ndarray) else product


@exact
def conjugated(a: Array) -> Array:
    return a.conj() if a.dtype.kind == "c" else a


def _flat(a: Array) -> Array:
    return a if a.ndim == 1 else reshape(a, -1, copy=None)
