"""Sorts the axes of boxes into two groups, so that any permutation becomes a transposition.

X starts with the output's fastest axes, and Y with those of the inputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from tilewise.compute.cuda.boxes import Boxes

SECTOR_BYTES = 32
RUN_BYTES = 128  # a contiguous run that is this long uses memory well
_WARP = 32
_LONG_GROUP = 512  # a group of this many elements wastes little in its last tile
_CACHED_BYTES = 16 << 10  # a broadcast input this small is served by the L1 cache in any order


def staged_inputs(boxes: Boxes) -> tuple[int, ...]:
    """The inputs that reading in the output's order would gather from afar, the largest first."""
    size = int(boxes.sizes[boxes.largest])
    near = range(max(_short_axes(boxes), 1))
    staged = [
        k
        for k in boxes.inputs
        if any(axis in near for axis in boxes.axes_by_speed(k))
        and boxes.axes_by_speed(k)[0] not in near
        and boxes.footprint(k) >= min(_CACHED_BYTES, size * boxes.itemsizes[k])
    ]
    return tuple(sorted(staged, key=boxes.footprint, reverse=True))


def group_axes(boxes: Boxes, lead: int, fastest: Sequence[int]) -> Boxes:
    """X follows axis 0 through the output's memory, and Y ``fastest`` through that of ``lead``."""
    extents = boxes.extents[boxes.largest].tolist()
    out_order = list(range(boxes.rank))
    short = _short_axes(boxes)
    x = out_order[: max(short, 1)]
    in_order = list(dict.fromkeys([*boxes.axes_by_speed(lead), *out_order]))
    if short or not fastest:
        in_order = [axis for axis in in_order if axis not in x]
    y = list(fastest or in_order[:1])

    def size(group: list[int]) -> int:
        return prod(extents[axis] for axis in group)

    # The shorter group takes the axis that continues its run, unless the other group has that.
    growing = [(x, out_order), (y, in_order)]
    while growing:
        growing.sort(key=lambda side: size(side[0]))
        group, order = growing[0]
        axis = next((axis for axis in order if axis not in group), None)
        if axis is None or axis in x + y or size(group) >= _LONG_GROUP:
            del growing[0]
        else:
            group.append(axis)

    # The other axes follow by nearness, so blocks that run together stay close in both operands.
    rest = [axis for axis in out_order if axis not in x + y]
    rest.sort(key=lambda axis: (extents[axis] == 1, min(axis, in_order.index(axis))))
    run = RUN_BYTES // boxes.itemsizes[lead]
    if fastest and size(y) < min(run, size(x)):
        return boxes.regroup(x + rest, y)
    # Rows that end inside a sector are better kept apart: the tiling has ways to mend them.
    joins = size(x) * boxes.itemsizes[0] % SECTOR_BYTES == 0
    while joins and rest and run <= size(x) < _LONG_GROUP and size(x) % _WARP:
        x.append(rest.pop(0))
    return boxes.regroup(x, y + rest)


def interleave_axes(boxes: Boxes, lead: int, fastest: Sequence[int]) -> Boxes:
    """Start Y with 64 elements that hold a short run along each of two or three axes."""
    boxes = _split_axes(boxes, fastest, 8 if len(fastest) == 2 else 4)
    # Guards are checked along Y alone, so X keeps to the axes that come before a split one.
    x = range(min(fastest))
    order = dict.fromkeys([*fastest, *boxes.axes_by_speed(lead), *range(boxes.rank)])
    return boxes.regroup(x, [axis for axis in order if axis not in x])


def _short_axes(boxes: Boxes) -> int:
    """How many of the fastest axes one warp covers whole, so that their order does not matter."""
    return int(np.count_nonzero(np.cumprod(boxes.extents[boxes.largest]) <= _WARP))


def _split_axes(boxes: Boxes, axes: Sequence[int], run: int) -> Boxes:
    """Cut ``axes`` to ``run`` elements, adding for each an axis of such runs and a guard."""
    extents, starts, strides = boxes.extents.copy(), boxes.starts, boxes.strides
    for axis in axes:
        whole = extents[:, axis].copy()
        guard = np.zeros_like(strides[:1])
        guard[:, :, axis] = 1
        starts, strides = np.vstack([starts, -whole]), np.concatenate([strides, guard])
        strides = np.concatenate([strides, run * strides[:, :, axis, None]], axis=2)
        extents[:, axis] = run
        extents = np.column_stack([extents, -(-whole // run)])
    return replace(boxes, extents=extents, starts=starts, strides=strides, rank_x=extents.shape[1])
