"""Sums and inner products of small arrays that share a layout, straight on their memory.

A solver in a sweep meets each layout a few times, and a statement would take longer to plan and to
launch than all of this arithmetic. The choice depends on the arrays alone, so the bits repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.array import holding
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT64
from tilewise.ir.request import Structure
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor, allocate, held_boxes, tensor_of
from tilewise.storage.symmetric.storage import Symmetric, Unique
from tilewise.structure.layout import Layout
from tilewise.structure.lazy import cached_property

# Past this, one fused pass on threads is quicker than NumPy's several.
_MOST_ELEMENTS = 1 << 17
# BLAS sums so few on one thread, and so in one order.
_PIECE = 1 << 13


@dataclass(eq=False)
class Flat:
    tensor: Tensor
    values: NDArray[Any]
    structure: Structure  # the tensor's layout, or the symmetry that it is packed by

    @cached_property
    def weighted(self) -> NDArray[Any] | None:
        """Each value times how often it counts in an inner product; None if that is not known."""
        if type(own := self.structure) is Layout:
            return self.values
        with np.errstate(all="ignore"):
            return None if (images := _images(own)) is None else self.values * images


def flat(array: tw.Array) -> Flat | None:
    """None unless the array is small, in double precision, and fills memory of its own."""
    held = array._held()
    if type(held) is not Tensor and (type(held) is not Symmetric or held.structure.declared):
        return None
    tensor = tensor_of(held)
    if tensor.shared or tensor.spread or tensor.backend.device != "cpu":
        return None
    elements, dtype = tensor.layout.elements, tensor.dtype
    is_whole = 0 < tensor.buffer.nbytes == elements * dtype.itemsize
    # Over ranks, statements also see to it that the copies of an array stay equal.
    if not is_whole or elements > _MOST_ELEMENTS or dtype.char not in "dD" or current().comm:
        return None
    return Flat(tensor, tensor.buffer.memory.view(dtype), held.structure)


def alike(arrays: Sequence[Any]) -> bool:
    return None not in arrays and len({id(x.structure) for x in arrays}) == 1


@lru_cache(maxsize=8)
def _images(own: Unique) -> NDArray[Any] | None:
    """How many elements of a symmetric array each stored value stands for."""
    if not own.arrangement.is_complete:
        return None
    tensor = allocate(get_backend("cpu"), own.layout, FLOAT64)
    counts = {
        axis: np.repeat(bundle.cells.weights, np.diff(bundle.cells.starts))
        for axis, (_, bundle) in enumerate(own.arrangement.columns)
        if bundle
    }
    for corner, box in held_boxes(tensor):
        box[...] = 1
        for axis, along in counts.items():
            np.moveaxis(box, axis, -1)[...] *= along[corner[axis] :][: box.shape[axis]]
    images: NDArray[Any] = tensor.buffer.memory.view(FLOAT64)
    return images


def inner(first: Flat | None, second: Flat | None) -> Any:
    """None if it takes a statement."""
    if first is None or second is None or first.structure is not second.structure:
        return None
    if (y := second.weighted) is None:
        return None
    if len(x := first.values) <= _PIECE:
        return np.vdot(x, y).item()
    starts = range(0, len(x), _PIECE)
    return sum(np.vdot(x[n : n + _PIECE], y[n : n + _PIECE]).item() for n in starts)


def combined(weights: Sequence[complex], arrays: Sequence[Any]) -> tw.Array:
    like, structure = arrays[0].tensor, arrays[0].structure
    if type(weights[0]) is float and len({x.tensor.dtype for x in arrays}) == 1:
        tensor = allocate(like.backend, like.layout, like.dtype)
        like.backend.combine(tensor.buffer, weights, [x.tensor.buffer for x in arrays])
        return _array(tensor, structure)
    first, *others = [x.values for x in arrays]
    tensor = allocate(like.backend, like.layout, np.result_type(weights[0], first, *others))
    total = tensor.buffer.memory.view(tensor.dtype)
    with np.errstate(all="ignore"):
        np.multiply(first, weights[0], total)
        for weight, values in zip(weights[1:], others, strict=True):
            total += weight * values
    return _array(tensor, structure)


def copied(array: Flat) -> tw.Array:
    tensor = allocate(array.tensor.backend, array.tensor.layout, array.tensor.dtype)
    tensor.buffer.memory[:] = array.tensor.buffer.memory
    return _array(tensor, array.structure)


def _array(tensor: Tensor, structure: Structure) -> tw.Array:
    return holding(tensor if isinstance(structure, Layout) else Symmetric(structure, tensor))
