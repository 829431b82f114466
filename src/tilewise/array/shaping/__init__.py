"""Views and copies of arrays under other shapes. Sparse arrays stay sparse throughout."""

from tilewise.array.shaping.axes import broadcast_to, reshape, transpose
from tilewise.array.shaping.fusing import fuse_axes, split_axis
from tilewise.array.shaping.indexing import assign, picked, sliced, take
from tilewise.array.shaping.joining import concatenate, stack

__all__ = [
    "assign",
    "broadcast_to",
    "concatenate",
    "fuse_axes",
    "picked",
    "reshape",
    "sliced",
    "split_axis",
    "stack",
    "take",
    "transpose",
]
