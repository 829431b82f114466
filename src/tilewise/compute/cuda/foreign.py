"""Views of other libraries' device arrays: CuPy, DLPack and ``__cuda_array_interface__``."""

from typing import Any, NamedTuple

from tilewise.compute import dlpack
from tilewise.compute.backend import Buffer
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.buffer import DeviceBuffer
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError

_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError, KeyError)


class View(NamedTuple):
    """A strided array in a buffer that starts at its lowest address; all in elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    read_only: bool


def ordinal_of(obj: Any) -> int:
    """The number of the card that holds ``obj``."""
    if hasattr(obj, "__dlpack_device__"):
        kind, ordinal = obj.__dlpack_device__()
        if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return int(ordinal)
    elif hasattr(obj, "__cuda_array_interface__"):
        address = obj.__cuda_array_interface__["data"][0]
        return driver.ordinal_at(address) if address else 0
    raise InvalidError(f"this {type(obj).__name__} is not in the memory of a CUDA card")


def follows_current_streams(obj: Any) -> bool:
    """Whether its library works on CuPy's or PyTorch's current stream, or on the default one."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(obj).__mro__}
    return hasattr(obj, "__dlpack__") and not libraries.isdisjoint(("cupy", "torch", "tilewise"))


def view_of(obj: Any, ordinal: int, must_share: bool) -> View:
    """View ``obj`` from the current card, whose default stream then waits for its producer."""
    import cupy

    if (found := ordinal_of(obj)) != ordinal:
        raise InvalidError(f"this {type(obj).__name__} is on cuda:{found}, not on cuda:{ordinal}")
    array, read_only = _as_cupy(obj, must_share)
    dtype, address = as_dtype(array.dtype), array.data.ptr
    size = dtype.itemsize
    steps = [s if n > 1 else 0 for n, s in zip(array.shape, array.strides, strict=True)]
    if not array.dtype.isnative:
        raise InvalidError("a device array must have the machine's byte order")
    if array.size == 0:
        return View(DeviceBuffer(None, 0, 0), dtype, array.shape, 0, (0,) * array.ndim, read_only)
    if any(place % size for place in (address, *steps)):
        raise InvalidError(
            f"a device array's address and strides must be multiples of {size} bytes"
        )
    reaches = [(n - 1) * step for n, step in zip(array.shape, steps, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    nbytes = sum(map(abs, reaches)) + size
    owner = cupy.cuda.UnownedMemory(address - below, nbytes, (array, obj), ordinal)
    buffer = DeviceBuffer(cupy.cuda.MemoryPointer(owner, 0), address - below, nbytes)
    strides = tuple(step // size for step in steps)
    return View(buffer, dtype, array.shape, below // size, strides, read_only)


def _as_cupy(obj: Any, must_share: bool) -> tuple[Any, bool]:
    """And whether it is read-only, which CuPy does not heed."""
    import cupy

    ours = cupy.cuda.Stream.null
    if isinstance(obj, cupy.ndarray):
        if (producer := cupy.cuda.get_current_stream()).ptr:
            ours.wait_event(producer.record())
        return obj, False
    # PyTorch exports a lazily negated tensor as the memory under it, with the wrong sign.
    if getattr(obj, "is_neg", bool)():
        raise InvalidError("cannot view a lazily negated tensor; call resolve_neg() first")
    try:
        if hasattr(obj, "__dlpack__"):
            capsule = _capsule_of(obj, must_share)
            read_only = _is_read_only(obj, dlpack.flags_of(capsule))
            return cupy.from_dlpack(capsule), read_only
        with ours:  # CuPy waits for the stream that the interface names
            return cupy.asarray(obj), bool(obj.__cuda_array_interface__["data"][1])
    except _REFUSALS as error:
        raise InvalidError(f"cannot view this {type(obj).__name__}: {error}") from error


def _capsule_of(obj: Any, must_share: bool) -> Any:
    copy = False if must_share else None
    try:
        return obj.__dlpack__(stream=dlpack.LEGACY_STREAM, max_version=(1, 0), copy=copy)
    except TypeError:  # which is how a producer from before version 1 is told
        return obj.__dlpack__(stream=dlpack.LEGACY_STREAM)


def _is_read_only(obj: Any, flags: int | None) -> bool:
    """As in NumPy, memory of which neither protocol says that it is writable is not."""
    if flags is not None and flags & dlpack.READ_ONLY:
        return True
    if follows_current_streams(obj):
        return False
    try:
        return bool(obj.__cuda_array_interface__["data"][1])
    except (AttributeError, *_REFUSALS):
        return flags is None
