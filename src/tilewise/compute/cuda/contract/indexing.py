"""The order in which a kernel walks a group of indices. Mirrors ``contract_index.cuh``.

A block takes consecutive positions of each group. When two tensors are contiguous along different
indices of one group, a short *head* of one comes first and the other follows, so that the block
covers a box with runs in both.
"""

import struct
from collections.abc import Iterable, Sequence
from math import inf, prod
from typing import NamedTuple

from tilewise.compute.cuda.contract.route import SECTOR, ceil_div, round_up
from tilewise.dtypes import DType
from tilewise.tables import Dim

A, B, C = 0, 1, 2
MAX_AXES = 48
_AXIS = struct.Struct("=4I3q")
_UNCUT = 2**32 - 1
_LONG_LEAD = 1024  # a longer index is cut, so that the head's lines are finished while in L2


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in A, B and C
    weights: tuple[int, int] = (0, 0)  # in the values of the group's two cut indices


class Group(NamedTuple):
    axes: tuple[Axis, ...]  # fastest first
    limits: tuple[int, int] = (_UNCUT, _UNCUT)  # the extents of the cut indices
    head: int = 1  # positions from one element of the leading tensor's run to the next

    @property
    def size(self) -> int:
        """Positions, padding included."""
        return prod(axis.extent for axis in self.axes)

    def box(self, count: int) -> list[Axis]:
        """The part of each axis that ``count`` consecutive positions cover."""
        covered = []
        for axis in self.axes:
            if count > 1:
                covered.append(Axis(min(axis.extent, count), axis.strides))
            count = ceil_div(count, axis.extent)
        return covered


def reach(strides: Sequence[int], slot: int) -> float:
    """The distance between neighbours in one tensor; a broadcast index has none."""
    return abs(strides[slot]) or inf


def nearest(dims: Iterable[Dim], slot: int) -> float:
    return min((reach(dim[1:], slot) for dim in dims), default=inf)


def walk(dims: Sequence[Dim], lead: int, other: int | None = None, head: int = 1) -> Group:
    """Walk ``dims`` in the order of tensor ``lead``, after about ``head`` elements of ``other``."""
    axes = sorted((Axis(dim.extent, dim[1:]) for dim in dims), key=lambda x: reach(x.strides, lead))
    if other is None or head == 1 or not axes:
        return Group(tuple(axes))
    limits, first, size = [_UNCUT, _UNCUT], [], 1
    while 2 * size <= head:
        axis = min(axes, key=lambda x: reach(x.strides, other))
        if axis is axes[0]:
            break
        axes.remove(axis)
        if (piece := _head_piece(axis.extent, head // size)) < axis.extent:
            limits[0] = axis.extent
            axis, rest = _cut(axis, piece, 0)
            axes.append(rest)
            head = 0
        first.append(axis)
        size *= axis.extent
    if not first:
        return Group(tuple(axes))
    leading, *others = axes
    if leading.extent > _LONG_LEAD:
        limits[1] = leading.extent
        piece = round_up(ceil_div(leading.extent, leading.extent // (_LONG_LEAD // 4)), 4)
        leading, rest = _cut(leading, piece, 1)
        others.append(rest)
    run, after = [leading], leading.extent
    while others and others[0].weights == (0, 0):
        goes_on = (
            reach(others[0].strides, lead) == after and after * others[0].extent <= 2 * _LONG_LEAD
        )
        if after >= 16 and not goes_on:
            break
        after *= others[0].extent
        run.append(others.pop(0))
    others.sort(key=lambda x: min(reach(x.strides, lead), reach(x.strides, other)))
    return Group((*first, *run, *others), (limits[0], limits[1]), size)


def _head_piece(extent: int, wanted: int) -> int:
    """The power of two to cut an index at, or its extent if every cut would pad it much."""
    piece = 1 << wanted.bit_length() - 1
    while piece > 2 and round_up(extent, piece) > 1.15 * extent:
        piece //= 2
    return extent if extent <= wanted or round_up(extent, piece) > 1.15 * extent else piece


def _cut(axis: Axis, piece: int, which: int) -> tuple[Axis, Axis]:
    def part(extent: int, step: int) -> Axis:
        strides = tuple(stride * step for stride in axis.strides)
        return Axis(extent, strides, (0, step) if which else (step, 0))

    return part(piece, 1), part(ceil_div(axis.extent, piece), piece)


def run_of(box: Iterable[Axis], slot: int) -> int:
    """Elements in each contiguous run of one tensor within a box."""
    run = 1
    for axis in sorted(box, key=lambda x: reach(x.strides, slot)):
        if reach(axis.strides, slot) != run:
            break
        run *= axis.extent
    return run


def overfetch(run: int, itemsize: int, aligned: bool) -> float:
    """Bytes that move for each byte of a tensor that is taken in runs of ``run`` elements."""
    nbytes = run * itemsize
    return (round_up(nbytes, SECTOR) if aligned else nbytes + SECTOR - itemsize) / nbytes


def in_multiples(groups: Iterable[Group], along: Group, slot: int, width: int) -> bool:
    """Whether every ``width`` positions of ``along`` are contiguous, aligned and whole."""
    if not along.axes:
        return False
    first = along.axes[0]
    whole = [limit for limit, weight in zip(along.limits, first.weights, strict=True) if weight]
    strides = [axis.strides[slot] for group in groups for axis in group.axes if axis is not first]
    sizes = (first.extent, *whole, *strides)
    return first.strides[slot] == 1 and all(size % width == 0 for size in sizes)


def pack_groups(groups: Sequence[Group], dtype: DType, stored: DType) -> tuple[bytes, bytes]:
    """An array of ``Group``, and the array of ``Axis`` that it points into."""
    itemsizes = (dtype.itemsize, dtype.itemsize, stored.itemsize)
    heads, axes = [], list[bytes]()
    for group in groups:
        first = len(axes)
        for extent, strides, weights in group.axes or (Axis(1, (0, 0, 0)),):
            in_bytes = (stride * size for stride, size in zip(strides, itemsizes, strict=True))
            axes.append(_AXIS.pack(*divisor(extent), *weights, *in_bytes))
        heads.append(struct.pack("=5I", first, len(axes) - 1, group.size, *group.limits))
    return b"".join(heads), b"".join(axes).ljust(MAX_AXES * _AXIS.size, b"\0")


def divisor(value: int) -> tuple[int, int]:
    return value, (2**32 - 1) // value
