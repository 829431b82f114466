"""Strided boxes in memory: the offsets of their elements and cache lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.compute.cpu.machine import LINE
from tilewise.structure.rows import Ints, box_offsets

FRACTION = 16  # bits after the point in a position in a list of lines


class Axis(NamedTuple):
    extent: int
    stride: int


def cache_lines(axes: Sequence[Axis], itemsize: int) -> Ints:
    """Byte offsets that touch each line of a box, however the box is aligned."""
    span = itemsize
    outer: list[Axis] = []
    for extent, stride in sorted(axes, key=lambda axis: abs(axis.stride)):
        if not outer and 0 <= stride * itemsize <= max(span, LINE):
            span += (extent - 1) * stride * itemsize
        else:
            outer.append(Axis(extent, stride * itemsize))
    run = np.minimum(np.arange(0, span - itemsize + LINE, LINE), span - itemsize)
    return (box_offsets(outer)[:, None] + run).ravel()
