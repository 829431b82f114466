"""Views and copies of arrays under other shapes. Sparse arrays stay sparse throughout."""

from tilewise.api.shaping.axes import broadcast_to, reshape, transpose
from tilewise.api.shaping.fusing import fuse_axes, split_axis
from tilewise.api.shaping.indexing import assign, fitted, picked, sliced, take
from tilewise.api.shaping.joining import concatenate, stack

__all__ = [
    "assign",
    "broadcast_to",
    "concatenate",
    "fitted",
    "fuse_axes",
    "picked",
    "reshape",
    "sliced",
    "split_axis",
    "stack",
    "take",
    "transpose",
]
