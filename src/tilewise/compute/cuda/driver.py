"""The few calls of the CUDA driver that CuPy lacks or makes slowly: contexts, modules, launches."""

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.errors import BackendUnavailableError, DeviceError

# Members of CUdevice_attribute, CUfunction_attribute, CUlaunchAttributeID, CUpointer_attribute.
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_SHARED_PER_MULTIPROCESSOR, _SHARED_PER_BLOCK = 81, 97
_MAX_DYNAMIC_SHARED, _STATIC_SHARED = 8, 1
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_POINTER_DEVICE_ORDINAL = 9
# Members of the CUtensorMap enumerations.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _L2_PROMOTION_256, _FILL_WITH_ZEROS = 1, 0, 3, 3, 0

_TENSOR_MAP_BYTES = 128
_OLDEST_DRIVER = 12000
_PARAMETER_ALIGNMENT = 16


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise BackendUnavailableError(f"no NVIDIA driver is installed ({error})") from error


def failure(what: str, status: int) -> DeviceError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return DeviceError(
        f"{what} failed: {(text.value or b'unknown').decode()} (CUDA error {status})"
    )


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def _integer(name: str, *arguments: Any) -> int:
    value = c_int()
    call(name, byref(value), *arguments)
    return value.value


def version() -> int:
    """The newest CUDA release that the driver supports, as 1000 × major + 10 × minor."""
    return _integer("cuDriverGetVersion")


def open_card(ordinal: int) -> tuple[Card, c_void_p]:
    """A card and its primary context, which CuPy and PyTorch use too."""
    if version() < _OLDEST_DRIVER:
        raise BackendUnavailableError("the NVIDIA driver is too old: CUDA 12 or later is needed")
    call("cuInit", 0)
    if ordinal >= (count := _integer("cuDeviceGetCount")):
        raise BackendUnavailableError(f"cuda:{ordinal} names no card; the driver sees {count}")
    device, name, context = (
        _integer("cuDeviceGet", ordinal),
        ctypes.create_string_buffer(256),
        c_void_p(),
    )
    call("cuDeviceGetName", name, len(name), device)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    sizes = (_MULTIPROCESSORS, _SHARED_PER_BLOCK, _SHARED_PER_MULTIPROCESSOR, _L2_BYTES)
    major, minor, *rest = (
        _integer("cuDeviceGetAttribute", which, device) for which in (_MAJOR, _MINOR, *sizes)
    )
    return Card(name.value.decode(), (major, minor), *rest), context


def ordinal_at(address: int) -> int:
    return _integer("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, c_void_p(address))


def load_function(cubin: bytes, entry: str, card: Card) -> c_void_p:
    """A kernel in the current context, allowed all of the card's shared memory."""
    module, function = c_void_p(), c_void_p()
    call("cuModuleLoadData", byref(module), cubin)
    call("cuModuleGetFunction", byref(function), module, entry.encode())
    dynamic = card.shared_per_block - _integer("cuFuncGetAttribute", _STATIC_SHARED, function)
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, dynamic)
    return function


def tensor_map(
    address: int, extents: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Describes 16-bit elements to Hopper's copy engine, which will swizzle 128-byte lines.

    ``strides`` are in bytes, and leave out the first, contiguous, axis.
    """
    rank, room = len(extents), ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    start = -ctypes.addressof(room) % _TENSOR_MAP_BYTES
    call(
        "cuTensorMapEncodeTiled",
        *(byref(room, start), _UINT16, rank, c_void_p(address)),
        *((c_uint64 * rank)(*extents), (c_uint64 * rank)(*strides)),
        *((c_uint * rank)(*box), (c_uint * rank)(*[1] * rank)),
        *(_NO_INTERLEAVE, _SWIZZLE_128, _L2_PROMOTION_256, _FILL_WITH_ZEROS),
    )
    return room.raw[start : start + _TENSOR_MAP_BYTES]


def make_launcher(
    function: c_void_p, name: str, grid: Grid, signature: Sequence[str], stream: int
) -> Launcher:
    """Lay out a launch once, so that each use is one ``pack_into`` and one foreign call."""
    layout, offsets = "", []
    for parameter in signature:
        offsets.append(struct.calcsize(layout))
        layout += parameter
        layout += "x" * (-struct.calcsize(layout) % _PARAMETER_ALIGNMENT)
    pack = struct.Struct(layout).pack_into
    values = ctypes.create_string_buffer(struct.calcsize(layout))
    pointers = (c_void_p * len(offsets))(*(ctypes.addressof(values) + at for at in offsets))
    blocks = grid.blocks if isinstance(grid.blocks, tuple) else (grid.blocks, 1, 1)
    wanted = {_PROGRAMMATIC_STREAM_SERIALIZATION: grid.early, _COOPERATIVE: grid.together}
    flags = [_LaunchAttribute(flag, 0, (1,)) for flag, is_set in wanted.items() if is_set]
    attributes = (_LaunchAttribute * len(wanted))(*flags)
    config = byref(
        _LaunchConfig(blocks, (grid.threads, 1, 1), grid.shared, stream, attributes, len(flags))
    )
    launch_kernel, lock = library().cuLaunchKernelEx, threading.Lock()

    def launch(*arguments: Any) -> None:
        with lock:  # threads share ``values``, which the driver copies before it returns
            pack(values, 0, *arguments)
            status = launch_kernel(config, function, pointers, None)
        if status:
            raise failure(f"launching {name}", status)

    return launch
