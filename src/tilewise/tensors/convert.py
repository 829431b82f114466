"""Copies of tensors with another type, tiling, pattern or device. None heeds the threshold."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend
from tilewise.compute.scope import current, overridden
from tilewise.compute.selection import get_backend
from tilewise.compute.transfer import copied
from tilewise.dtypes import DType
from tilewise.errors import within_limits
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import measure, tile_norms
from tilewise.runtime.tensor import Home, Spread, Tensor, allocate, allocate_like, is_differentiated
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import (
    default_layout,
    dense_layout,
    embedded_layout,
    empty_layout,
    packed_layout,
    sparse_layout,
    tiles_outside,
)
from tilewise.structure.pattern import Pattern
from tilewise.tensors.local import together


@cache
def identity(rank: int) -> Form:
    """An operand with a name of its own on each axis."""
    return Form("operand", (), tuple(f"i{axis}" for axis in range(rank)))


def uploaded(backend: Backend, values: NDArray[Any]) -> Tensor:
    """A dense tensor with default tiles, whole on each rank."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return Tensor(backend, backend.upload(data), default_layout(values.shape), values.dtype)


def write(target: Tensor, source: Tensor) -> Tensor:
    """``target = source``; the result is a new tensor if the pattern changes."""
    form = identity(len(source.layout.shape))
    return evaluate(form, form.names, [source], (), target)[0]


def converted(
    source: Tensor,
    dtype: DType | None = None,
    tiling: Tiling | None = None,
    sparse: bool | None = None,
    keep: Pattern | None = None,
) -> Tensor:
    """A packed copy, of only the part inside ``keep``. Any cast is allowed."""
    tiling = source.layout.tiling if tiling is None else tiling
    sparse = source.layout.sparse if sparse is None else sparse
    form = operand = identity(len(tiling))
    operands = [source]
    if keep is not None:
        form = Form("mask", (operand, operand))
        operands.append(source.viewed(sparse_layout(tiling, keep)))
    layout = empty_layout(tiling) if sparse else dense_layout(tiling)
    dtype = source.dtype if dtype is None else dtype
    return evaluate(Form("astype", (form,)), operand.names, operands, (), layout, dtype)[0]


def without_zeros(source: Tensor, tiling: Tiling, threshold: float = 0.0) -> Tensor:
    """A sparse copy on ``tiling``, less the tiles that are zero or have a norm under threshold."""
    layout = source.layout
    if layout.tiling != tiling:
        # The places of the elements stay, unless the new tiles reach into absent ones.
        source = retiled(source, tiling) or converted(source, tiling=tiling)
    if threshold:
        with overridden({"tape": None}):
            tiles, norms = tile_norms(source)
        kept = ~(norms < threshold)
    elif current().keeps_zero_tiles or is_differentiated(source):
        return converted(source, sparse=True)  # a tile that is zero may still have a derivative
    else:
        tiles, kept = source.layout.tiles(), measure(source, "nonzero")
    return converted(source, sparse=True, keep=tiles.take(kept))


def emptied(source: Tensor) -> Tensor:
    """A sparse tensor like ``source`` that stores nothing."""
    return allocate_like(source, empty_layout(source.layout.tiling), source.dtype)


def retiled(source: Tensor, tiling: Tiling) -> Tensor | None:
    """The same memory under another tiling, if it is one whole block."""
    blocks = source.layout.blocks
    if len(blocks.pattern) > 1 or not blocks.pattern.is_full:
        return None
    layout = dense_layout(tiling, int(blocks.offsets.sum()), tuple(blocks.strides.ravel().tolist()))
    return source.viewed(layout)


def spliced(parent: Tensor, part: Tensor, chosen: Sequence[Sequence[int]]) -> Tensor:
    """A copy of a sparse tensor with ``part`` in place of the chosen tiles."""
    tiling = parent.layout.tiling
    operand = identity(len(tiling))
    outside = parent.viewed(sparse_layout(tiling, tiles_outside(parent.layout, chosen)))
    inside = part.viewed(embedded_layout(part.layout, tiling, chosen))
    form = Form("sum", (Form("mask", (operand, operand)), operand))
    operands = [parent, outside, inside]
    return evaluate(form, operand.names, operands, (), parent.layout, parent.dtype)[0]


def moved(source: Tensor, backend: Backend) -> Tensor:
    """A packed copy on a device."""
    if source.backend is backend:
        return converted(source)
    if source.shared:
        source = converted(source)
    with together(source.home, "moving an array"):
        buffer = copied(source.buffer, source.backend, backend)
    spread = source.home and Spread(source.home, source.layout.tiling)
    return Tensor(backend, buffer, source.layout, source.dtype, spread=spread)


def redistributed(source: Tensor, home: Home | None) -> Tensor:
    """A packed copy with other owners; with no home, a whole one on every rank."""
    return write(allocate(source.backend, packed_layout(source.layout), source.dtype, home), source)


@within_limits("to_numpy")
def to_numpy(source: Tensor) -> NDArray[Any]:
    layout = source.layout
    if source.spread is not None:
        return _gathered(source)
    if source.backend.on_host and layout.strided:
        place = layout.place_in_bytes(source.dtype.itemsize)
        return np.ndarray(layout.shape, source.dtype, source.buffer.memory, *place).copy()
    if len(layout.blocks.pattern) > 1 and not source.backend.on_host:
        # Only stored tiles cross the bus.
        source = moved(source, get_backend("cpu"))
    blocks = source.layout.blocks
    if len(blocks.pattern) == 1 and blocks.pattern.is_full and source.backend.on_host:
        size = source.dtype.itemsize
        offset, strides = int(blocks.offsets[0]) * size, (blocks.strides[0] * size).tolist()
        return np.ndarray(layout.shape, source.dtype, source.buffer.memory, offset, strides).copy()
    if source.shared or source.layout is not dense_layout(layout.tiling):
        source = converted(source, sparse=False)
    return source.backend.download(source.buffer).view(source.dtype).reshape(layout.shape)


def _gathered(source: Tensor) -> NDArray[Any]:
    if not source.backend.on_host:
        source = moved(source, get_backend("cpu"))
    # As on one process, the limit on scratch has no say in this.
    with overridden({"memory_limit": None}):
        with together(source.home, "to_numpy"):
            whole = allocate(source.backend, dense_layout(source.layout.tiling), source.dtype)
        write(whole, source)
    values: NDArray[Any] = whole.buffer.memory.view(source.dtype)
    return values.reshape(source.layout.shape)
