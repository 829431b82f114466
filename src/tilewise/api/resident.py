"""This rank's tiles as arrays of the device's own library, NumPy or CuPy, for users' functions."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewise.api.asarray import on_host
from tilewise.arrays.array import Array
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType, as_dtype, casts_same_kind
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Home, Tensor, allocate, allocate_as_placed
from tilewise.structure.layout import Layout, with_blocks
from tilewise.structure.owners import spread_blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.tensors import foreign
from tilewise.tensors.local import Index, together


def library_of(tensor: Tensor) -> Any:
    memory, cupy = tensor.buffer.memory, sys.modules.get("cupy")
    if isinstance(memory, np.ndarray):
        return np
    if cupy is not None and isinstance(memory, cupy.ndarray):
        return cupy
    raise InvalidError(
        f"tiles on {tensor.backend.device} are neither NumPy's nor CuPy's; use to_device first"
    )


@contextmanager
def visiting(tensor: Tensor, subject: str) -> Iterator[Any]:
    """Gives the library, ordered with our own queued work. One rank's failure is raised on all."""
    with together(tensor.home, subject):
        library = library_of(tensor)
        tensor.backend.synchronize()
        if library is np:
            yield np
            return
        with library.cuda.Device(int(tensor.backend.device.partition(":")[2] or 0)):
            yield library
            library.cuda.get_current_stream().synchronize()


def elements_of(tensor: Tensor) -> Any:
    """This rank's buffer, as a vector."""
    return tensor.buffer.memory.view(tensor.dtype)


def boxes_of(tensor: Tensor, boxes: Pattern) -> Iterator[tuple[Index, Any]]:
    """The corner and a view of each of these boxes that the rank holds; each lies in one block."""
    blocks, size = tensor.held(tensor.layout.blocks.locate(boxes)), tensor.dtype.itemsize
    library, memory = library_of(tensor), tensor.buffer.memory
    columns = (
        blocks.pattern.starts,
        blocks.pattern.extents,
        blocks.offsets * size,
        blocks.strides * size,
    )
    for corner, shape, offset, strides in zip(*(c.tolist() for c in columns), strict=True):
        if library is np:
            view = np.ndarray(shape, tensor.dtype, memory, offset, strides)
        else:
            view = library.ndarray(shape, tensor.dtype, memory.data + offset, tuple(strides))
        yield tuple(corner), view


def as_resident(value: Any, library: Any) -> Any:
    """What a user's function gave, as an array of ``library``; perhaps in the same memory."""
    if library is np or isinstance(value, Array) or not foreign.is_on_gpu(value):
        value = on_host(value)
    elif not isinstance(value, library.ndarray):
        view = (library.from_dlpack if hasattr(value, "__dlpack__") else library.asarray)(value)
        copy = view.copy()  # which must end before the value's library can reuse the memory
        library.cuda.get_current_stream().synchronize()
        value = copy
    value = library.asarray(value)
    as_dtype(value.dtype)
    return value


def check_cast(given: DType, wanted: DType) -> None:
    if not casts_same_kind(given, wanted):
        raise InvalidError(
            f"the values are {given}, and would lose information as {wanted} "
            "(NumPy's same_kind rule)"
        )


def owned_by(
    owners: Ints, backend: Backend, layout: Layout, dtype: DType, home: Home | None
) -> Tensor:
    """An uninitialised tensor, with an owner for each row of ``layout.tiles()``."""
    if home is None or not layout.shape:
        return allocate(backend, layout, dtype)
    placed = with_blocks(layout, spread_blocks(layout.tiles(), owners))
    return allocate_as_placed(backend, placed, dtype, home)
