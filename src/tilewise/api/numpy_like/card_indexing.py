"""The commonest lists of positions for a packed array on a card, in one launch.

As on the host, whatever is unusual or wrong is declined, and left to the general route.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tilewise.api.numpy_like.host_indexing import Parsed, is_grid, layout_after, parsed_key
from tilewise.api.shaping.native import about_to_write, direct
from tilewise.arrays.array import Array, holding
from tilewise.compute.backend import Buffer, share_bytes
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed.values import is_packed


def read(a: Array, key: Any) -> Array | None:
    if not (parsed := _parsed(a, key)) or not (shape := _picked_shape(parsed)):
        return None
    tensor, axis, end, _ = parsed
    if not (layout := layout_after(tensor.layout, axis, end, shape)):
        return None
    buffer = tensor.backend.allocate(layout.elements * tensor.dtype.itemsize)
    is_done = _moved(parsed, shape, buffer, writes=False)
    return holding(Tensor(tensor.backend, buffer, layout, tensor.dtype)) if is_done else None


def write(a: Array, key: Any, value: Any) -> bool:
    """Whether it is done. The lists must be on the host, to be seen to name no element twice."""
    if not (parsed := _parsed(a, key)) or not (given := _packed(value, parsed[0])):
        return False
    tensor, axis, end, lists = parsed
    if tensor.read_only or given.dtype != tensor.dtype or share_bytes(given.buffer, tensor.buffer):
        return False
    if given.layout.shape != _picked_shape(parsed) or not given.layout.shape:
        return False
    for numbers, extent in zip(lists, tensor.layout.shape[axis:end], strict=True):
        if type(numbers) is not np.ndarray:
            return False
        ordered = np.sort(numbers.astype(np.int64) % extent, None)
        if (ordered[1:] == ordered[:-1]).any():
            return False
    about_to_write(tensor)
    if is_done := _moved(parsed, given.layout.shape, given.buffer, writes=True):
        a._store(None, 0.0)
    return is_done


def _parsed(a: Array, key: Any) -> Parsed | None:
    if not (tensor := direct(a)) or tensor.backend.on_host or not is_packed(tensor.layout):
        return None
    return parsed_key(tensor, key, lambda x: x if _packed(x, tensor) and x.itemsize == 8 else None)


def _packed(x: Any, beside: Tensor) -> Tensor | None:
    tensor = direct(x) if isinstance(x, Array) else None
    is_near = tensor and tensor.backend is beside.backend and is_packed(tensor.layout)
    return tensor if is_near else None


def _picked_shape(parsed: Parsed) -> tuple[int, ...]:
    """Empty unless the lists are of one shape, or each runs along an axis of its own."""
    from tilewise.compute.cuda.moves import MOST_LISTS, MOST_PICKED

    tensor, axis, end, lists = parsed
    if len(lists) > MOST_LISTS or any(x.dtype.kind == "b" for x in lists):
        return ()
    if is_grid(lists):
        middle = tuple([x.size for x in lists])
    elif len({middle := lists[0].shape, *[x.shape for x in lists[1:]]}) > 1:
        return ()
    shape = (*tensor.layout.shape[:axis], *middle, *tensor.layout.shape[end:])
    return shape if 0 < prod(shape) < MOST_PICKED else ()


def _moved(parsed: Parsed, shape: Sequence[int], picked: Buffer, writes: bool) -> bool:
    """False if a position is out of range. Only lists on the card make the host wait for it."""
    from tilewise.compute.cuda.moves import Numbers, pick

    tensor, axis, end, lists = parsed
    backend: Any = tensor.backend
    whole, buffers, outside = tensor.layout.shape, [], None
    for x, extent in zip(lists, whole[axis:end], strict=True):
        if isinstance(x, Array):
            buffers.append(x._contents().buffer)
            outside = outside or backend.upload(np.zeros(4, np.uint8))
        elif -extent <= x.min() and x.max() < extent:
            buffers.append(backend.upload(np.ascontiguousarray(x, np.int64).ravel().view(np.uint8)))
        else:
            return False
    outer, inner, sizes = prod(whole[:axis]), prod(whole[end:]), [x.size for x in lists]
    grid = is_grid(lists)
    numbers = [
        Numbers(buffer.address, whole[axis + n], prod(sizes[n + 1 :]) if grid else 1, sizes[n])
        for n, buffer in enumerate(buffers)
    ]
    sides = (outer, prod(shape) // (outer * inner), inner)
    with backend.library_calls():
        pick(backend, picked, tensor.buffer, tensor.dtype, numbers, sides, outside, writes)
    return outside is None or not backend.download(outside).any()
