"""A tensor's elements in the order of a file: its boxes end to end, each row-major."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.api.files.description import Part
from tilewise.compute.backend import HostBytes
from tilewise.runtime.tensor import allocate
from tilewise.structure.layout import Layout
from tilewise.tensors.stores import overwrite


def packed_bytes(part: Part) -> HostBytes:
    """Of a tensor that this process holds whole; its own memory if that is in order already."""
    tensor = part.tensor
    if tensor.layout is not part.layout:
        tensor = allocate(tensor.backend, part.layout, tensor.dtype)
        overwrite(tensor, part.tensor)
    nbytes = part.layout.elements * tensor.dtype.itemsize
    backend = tensor.backend
    data: HostBytes = tensor.buffer.memory if backend.on_host else backend.download(tensor.buffer)
    return data[:nbytes]


class Stretch(NamedTuple):
    """Some of a box's values, and the bytes of the packed order among which they lie."""

    values: NDArray[Any]
    start: int
    stop: int
    strides: tuple[int, ...]

    def within(self, data: Any, data_start: int) -> NDArray[Any]:
        """Their places in a buffer of the packed bytes from ``data_start`` on."""
        shape, dtype = self.values.shape, self.values.dtype
        return np.ndarray(shape, dtype, data, self.start - data_start, self.strides)


class Locator:
    """Finds any box of a tensor's elements in a packed layout."""

    def __init__(self, layout: Layout, longest: int) -> None:
        self._blocks, self._longest = layout.blocks, longest
        self._rows = {tuple(row): n for n, row in enumerate(layout.blocks.pattern.coords.tolist())}

    def stretches(self, corner: Any, values: NDArray[Any]) -> Iterator[Stretch]:
        """Cover the box of ``values``; none reaches over more than ``longest`` bytes."""
        cuts, size = self._blocks.pattern.cuts, values.itemsize
        segments = [
            range(own.searchsorted(start, "right") - 1, own.searchsorted(start + extent))
            for own, start, extent in zip(cuts, corner, values.shape, strict=True)
        ]
        for cell in itertools.product(*segments) if values.size else ():
            row = self._rows[cell]
            offset, strides = int(self._blocks.offsets[row]), self._blocks.strides[row].tolist()
            where: list[Any] = []
            for own, n, start, stride in zip(cuts, cell, corner, strides, strict=True):
                where.append(slice(max(0, own[n] - start), own[n + 1] - start))
                offset += int(max(0, start - own[n])) * stride
            yield from self._cut(values[(*where, ...)], offset * size, [s * size for s in strides])

    def _cut(self, values: NDArray[Any], start: int, strides: list[int]) -> Iterator[Stretch]:
        reach = sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
        if reach < self._longest:
            yield Stretch(values, start, start + reach + values.itemsize, tuple(strides))
            return
        axis = next(axis for axis, extent in enumerate(values.shape) if extent > 1)
        half = values.shape[axis] // 2
        first, second = np.split(values, [half], axis)
        yield from self._cut(first, start, strides)
        yield from self._cut(second, start + half * strides[axis], strides)
