"""NumPy's products, each as one einsum."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from tilewise.api.einsum import einsum
from tilewise.api.numpy_like.elementwise import elementwise
from tilewise.api.numpy_like.operands import (
    as_arrays,
    computed,
    delivered,
    indexed,
    with_unit_axes,
)
from tilewise.api.shaping import reshape
from tilewise.api.shaping.arguments import axis_numbers
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_integer

__all__ = ["dot", "inner", "kron", "matmul", "outer", "tensordot", "vdot"]


def matmul(x1: Any, x2: Any, out: Any = None, *, dtype: DTypeLike | None = None) -> Any:
    """``x1 @ x2``: of matrices, of stacks of them with broadcasting, or with a vector."""
    a, b = as_arrays([x1, x2])
    if not a.ndim or not b.ndim:
        raise InvalidError("@ needs arrays with at least one axis; use * for a number")
    _check_extents(a, [a.ndim - 1], b, [max(b.ndim - 2, 0)])
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    product = einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b, out=out, dtype=dtype)
    return product if out is None else out


def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    """The sum over two lists of axes, or over the last ``axes`` of ``a`` and the first of ``b``."""
    a, b = as_arrays([a, b])
    if isinstance(axes, tuple | list) and len(axes) == 2:
        left, right = axis_numbers(axes[0], a.ndim), axis_numbers(axes[1], b.ndim)
    elif 0 <= (count := as_integer(axes, "axes, unless it is a pair,")) <= min(a.ndim, b.ndim):
        left, right = tuple(range(a.ndim - count, a.ndim)), tuple(range(count))
    else:
        raise InvalidError(f"shapes {a.shape} and {b.shape} have no {count} axes to sum over")
    _check_extents(a, left, b, right)
    labels = [left[right.index(n)] if n in right else a.ndim + n for n in range(b.ndim)]
    return einsum(a, range(a.ndim), b, labels)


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
    return computed(indexed(a).conj() * indexed(b), ())


def kron(a: Any, b: Any) -> Array:
    """The Kronecker product: ``a`` with each element replaced by its product with ``b``."""
    a, b = as_arrays([a, b])
    rank = max(a.ndim, b.ndim)
    if not a.ndim or not b.ndim:
        scaled: Array = elementwise("multiply", a, b)
        return scaled
    a, b = (with_unit_axes(x, range(rank - x.ndim)) for x in (a, b))
    product = einsum(a, range(0, 2 * rank, 2), b, range(1, 2 * rank, 2))
    return reshape(product, [m * n for m, n in zip(a.shape, b.shape, strict=True)], copy=None)


def _flat(a: Array) -> Array:
    return a if a.ndim == 1 else reshape(a, -1, copy=None)
