"""Views of other libraries' device arrays: CuPy, DLPack and ``__cuda_array_interface__``."""

from typing import Any, NamedTuple

from tilewise.compute.backend import Buffer
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.buffer import DeviceBuffer
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError, KeyError)


class View(NamedTuple):
    """A strided array in a buffer that starts at its lowest address; all in elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


def ordinal_of(obj: Any) -> int:
    """The number of the card that holds ``obj``."""
    if hasattr(obj, "__dlpack_device__"):
        kind, ordinal = obj.__dlpack_device__()
        if kind in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
            return int(ordinal)
    elif hasattr(obj, "__cuda_array_interface__"):
        address = obj.__cuda_array_interface__["data"][0]
        return driver.ordinal_at(address) if address else 0
    raise InvalidError(f"this {type(obj).__name__} is not in the memory of a CUDA card")


def view_of(obj: Any, ordinal: int) -> View:
    """View ``obj`` from the current card, whose default stream then waits for its producer."""
    import cupy

    if (found := ordinal_of(obj)) != ordinal:
        raise InvalidError(f"this {type(obj).__name__} is on cuda:{found}, not on cuda:{ordinal}")
    array = _as_cupy(obj)
    dtype, address = as_dtype(array.dtype), array.data.ptr
    size = dtype.itemsize
    steps = [s if n > 1 else 0 for n, s in zip(array.shape, array.strides, strict=True)]
    if not array.dtype.isnative:
        raise InvalidError("a device array must have the machine's byte order")
    if array.size == 0:
        return View(DeviceBuffer(None, 0, 0), dtype, array.shape, 0, (0,) * array.ndim)
    if any(place % size for place in (address, *steps)):
        raise InvalidError(
            f"a device array's address and strides must be multiples of {size} bytes"
        )
    reaches = [(n - 1) * step for n, step in zip(array.shape, steps, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    nbytes = sum(map(abs, reaches)) + size
    owner = cupy.cuda.UnownedMemory(address - below, nbytes, (array, obj), ordinal)
    buffer = DeviceBuffer(cupy.cuda.MemoryPointer(owner, 0), address - below, nbytes)
    return View(buffer, dtype, array.shape, below // size, tuple(step // size for step in steps))


def _as_cupy(obj: Any) -> Any:
    import cupy

    ours = cupy.cuda.Stream.null
    if isinstance(obj, cupy.ndarray):
        if (producer := cupy.cuda.get_current_stream()).ptr:
            ours.wait_event(producer.record())
        return obj
    # PyTorch exports a lazily negated tensor as the memory under it, with the wrong sign.
    if getattr(obj, "is_neg", bool)():
        raise InvalidError("cannot view a lazily negated tensor; call resolve_neg() first")
    try:
        # Both protocols order the producer's work before that of the current stream.
        with ours:
            return cupy.from_dlpack(obj) if hasattr(obj, "__dlpack__") else cupy.asarray(obj)
    except _REFUSALS as error:
        raise InvalidError(f"cannot view this {type(obj).__name__}: {error}") from error
