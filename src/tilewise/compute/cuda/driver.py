"""The few calls of the CUDA driver that CuPy lacks or makes slowly: contexts, modules, launches."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from functools import cache, partial
from operator import gt
from typing import Any, NamedTuple, TypeAlias

from tilewise.compute.cards import FORKED
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.errors import BackendUnavailableError, DeviceError, Error, LaunchError, TooLargeError

# Members of CUdevice_attribute, CUfunction_attribute, CUlaunchAttributeID, CUpointer_attribute.
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_SHARED_PER_MULTIPROCESSOR, _CONCURRENT_MANAGED_ACCESS, _SHARED_PER_BLOCK = 81, 89, 97
_MEMORY_KILOHERTZ, _MEMORY_BITS, _FLOAT64_SLOWDOWN = 36, 37, 87
_MAX_DYNAMIC_SHARED, _STATIC_SHARED = 8, 1
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6
_POINTER_DEVICE_ORDINAL = 9
# Members of the CUtensorMap enumerations.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _L2_PROMOTION_256, _FILL_WITH_ZEROS = 1, 0, 3, 3, 0

# Members of CUresult. The faults of a running kernel are reported by whichever call comes next.
_INVALID_VALUE, OUT_OF_MEMORY, _NOT_INITIALIZED, NOT_READY = 1, 2, 3, 600
_KERNEL_FAULTS = frozenset((700, 702, 710, 714, 715, 716, 717, 718, 719))

_MOST_BLOCKS = (2**31 - 1, 2**16 - 1, 2**16 - 1)
_TENSOR_MAP_BYTES = 128
_OLDEST_DRIVER = 12000
_PARAMETER_ALIGNMENT = 16

Extent: TypeAlias = int | tuple[int, ...]


class Here(threading.local):
    """The stream on which the calling thread queues its work for one card."""

    stream = 0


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


def failure(what: str, status: int, kind: type[Error] = DeviceError) -> Error:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    reason = f"{(text.value or b'unknown').decode()} (CUDA error {status})"
    if status in _KERNEL_FAULTS:
        return LaunchError(f"a kernel failed, and CUDA cannot go on in this process: {reason}")
    hint = f"; {FORKED}" if status == _NOT_INITIALIZED else ""
    return kind(f"{what} failed: {reason}{hint}")


def call(name: str, *arguments: Any, kind: type[Error] = DeviceError) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status, kind)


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
    device, name, context = _device(ordinal), ctypes.create_string_buffer(256), c_void_p()
    call("cuDeviceGetName", name, len(name), device)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    sizes = (_MULTIPROCESSORS, _SHARED_PER_BLOCK, _SHARED_PER_MULTIPROCESSOR, _L2_BYTES)
    kilohertz, bits, *rest = (
        _integer("cuDeviceGetAttribute", which, device)
        for which in (_MEMORY_KILOHERTZ, _MEMORY_BITS, *sizes, _FLOAT64_SLOWDOWN)
    )
    card = Card(name.value.decode(), capability(ordinal), *rest)
    # Memory moves two bits a cycle on each wire. Cards that share the host's report no clock.
    return replace(card, memory_rate=2e3 * kilohertz * bits / 8 or card.memory_rate), context


def needs_cuda_12(ordinal: int) -> bool:
    """Whether CUDA 13 is too new for the driver or the card; it dropped all before Turing."""
    return version() < 13000 or capability(ordinal) < (7, 5)


def capability(ordinal: int) -> tuple[int, int]:
    device = _device(ordinal)
    major, minor = (_integer("cuDeviceGetAttribute", which, device) for which in (_MAJOR, _MINOR))
    return major, minor


def _device(ordinal: int) -> int:
    call("cuInit", 0)
    if ordinal >= (count := _integer("cuDeviceGetCount")):
        raise BackendUnavailableError(f"cuda:{ordinal} names no card; the driver sees {count}")
    return _integer("cuDeviceGet", ordinal)


def migrates_pages(ordinal: int) -> bool:
    """Whether unified memory moves on demand, and so can be prefetched; on Windows it does not."""
    return bool(_integer("cuDeviceGetAttribute", _CONCURRENT_MANAGED_ACCESS, ordinal))


def ordinal_at(address: int) -> int:
    return _integer("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, c_void_p(address))


def memory_info() -> tuple[int, int]:
    """The current card's free and total bytes."""
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def load_module(cubin: bytes) -> c_void_p:
    module = c_void_p()
    call("cuModuleLoadData", byref(module), cubin)
    return module


def find_function(module: c_void_p, entry: str, card: Card) -> c_void_p:
    """A kernel in the current context, allowed all of the card's shared memory."""
    function = c_void_p()
    call("cuModuleGetFunction", byref(function), module, entry.encode())
    dynamic = card.shared_per_block - _integer("cuFuncGetAttribute", _STATIC_SHARED, function)
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, dynamic)
    return function


def parameter_sizes(function: c_void_p) -> tuple[int, ...] | None:
    """The bytes of each of a kernel's parameters; drivers before CUDA 12.4 cannot tell."""
    if not hasattr(library(), "cuFuncGetParamInfo"):
        return None
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    ask = library().cuFuncGetParamInfo
    while not (status := ask(function, c_size_t(len(sizes)), byref(offset), byref(size))):
        sizes.append(size.value)
    if status != _INVALID_VALUE:  # which is the answer past the last parameter
        raise failure("cuFuncGetParamInfo", status)
    return tuple(sizes)


def resident_blocks(function: c_void_p, threads: int, shared: int) -> int:
    """How many blocks of a kernel one multiprocessor holds at once."""
    name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
    return _integer(name, function, threads, c_size_t(shared))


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


class Parameters(NamedTuple):
    """Room for a kernel's arguments, which ``fill(*arguments)`` fills."""

    fill: Callable[..., None]
    pointers: Any


def lay_out(signature: Sequence[str]) -> Parameters:
    layout, offsets = "", []
    for parameter in signature:
        offsets.append(struct.calcsize(layout))
        layout += parameter
        layout += "x" * (-struct.calcsize(layout) % _PARAMETER_ALIGNMENT)
    values = ctypes.create_string_buffer(struct.calcsize(layout))
    pointers = (c_void_p * len(offsets))(*(ctypes.addressof(values) + at for at in offsets))
    return Parameters(partial(struct.Struct(layout).pack_into, values, 0), pointers)


def triple(extent: Extent) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3] if isinstance(extent, tuple) else (extent, 1, 1)


def launch_config(
    blocks: Extent, threads: Extent, shared: int, early: bool, together: bool, stream: int
) -> Any:
    # The driver would see only the lowest 32 bits of each count.
    if any(map(gt, triple(blocks), _MOST_BLOCKS)):
        raise TooLargeError(f"one launch has at most {_MOST_BLOCKS} blocks, not {blocks}")
    wanted = {_PROGRAMMATIC_STREAM_SERIALIZATION: early, _COOPERATIVE: together}
    flags = [_LaunchAttribute(flag, 0, (1,)) for flag, is_set in wanted.items() if is_set]
    attributes = (_LaunchAttribute * len(wanted))(*flags)
    return _LaunchConfig(triple(blocks), triple(threads), shared, stream, attributes, len(flags))


def make_launcher(
    function: c_void_p, name: str, grid: Grid, signature: Sequence[str], here: Here
) -> Launcher:
    """Lay out a launch once, so that each use is one ``pack_into`` and one foreign call."""
    fill, pointers = lay_out(signature)
    stream = 0
    config = launch_config(grid.blocks, grid.threads, grid.shared, grid.early, grid.together, 0)
    reference, launch_kernel, lock = byref(config), library().cuLaunchKernelEx, threading.Lock()

    def launch(*arguments: Any) -> None:
        nonlocal stream
        with lock:  # threads share the arguments' room, which the driver copies before it returns
            fill(*arguments)
            if here.stream != stream:
                config.stream = stream = here.stream
            status = launch_kernel(reference, function, pointers, None)
        if status:
            raise failure(f"launching {name}", status, LaunchError)

    return launch
