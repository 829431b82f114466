"""The CUDA layer, for users' own kernels. Importing it needs neither CuPy nor a card."""

from tilewise.compute.cuda.arrays import DeviceArray
from tilewise.compute.cuda.compiler import compile_source
from tilewise.compute.cuda.functions import Function, function
from tilewise.compute.cuda.named import describe, mem_info, pinned
from tilewise.compute.cuda.streams import Stream, new_stream

__all__ = [
    "DeviceArray",
    "Function",
    "Stream",
    "compile_source",
    "describe",
    "function",
    "mem_info",
    "new_stream",
    "pinned",
]
