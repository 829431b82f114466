"""Other libraries' arrays as tensors, sharing their memory where it can be shared."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute import dlpack
from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.host import address_of
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, as_dtype, bfloat16
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Tiling, as_shape, make_tiling
from tilewise.structure.layout import dense_layout


def loaded(module: str, name: str) -> Any:
    """A name of a library that is in use; None if it is not, or another thread is importing it."""
    return getattr(sys.modules.get(module), name, None)


def is_scipy_sparse(value: Any) -> bool:
    issparse = loaded("scipy.sparse", "issparse")
    return issparse is not None and bool(issparse(value))


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        except (TypeError, ValueError, BufferError) as error:
            raise InvalidError(f"cannot read this {type(value).__name__}: {error}") from error
    return hasattr(value, "__cuda_array_interface__")


def gpu_tensor(value: Any, must_share: bool = False) -> Tensor:
    backend = _card_of(value)
    buffer, dtype, shape, offset, strides, read_only = backend.adopt(value, must_share)
    layout = dense_layout(make_tiling(None, as_shape(shape)), offset, tuple(strides))
    read_only = read_only or _overlaps_itself(shape, strides)
    return Tensor(backend, buffer, layout, as_dtype(dtype), True, read_only)


def finish_reading(value: Any) -> None:
    """Wait for our copy of a GPU's array, which its library may then change on any stream."""
    if is_on_gpu(value):
        _card_of(value).queue.synchronize()


def _card_of(value: Any) -> Any:
    from tilewise.compute.cuda.foreign import ordinal_of

    return get_backend(f"cuda:{ordinal_of(value)}")


def host_array(value: Any, dtype: DType | None = None, must_share: bool = False) -> NDArray[Any]:
    """``value`` as a NumPy array of a supported type; ``dtype`` only guides Python numbers."""
    if type(value) is not np.ndarray:
        try:
            value = _read(value, dtype, must_share)
        except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
            raise InvalidError(f"cannot read this {type(value).__name__}: {error}") from error
    as_dtype(value.dtype)
    array: NDArray[Any] = value
    return array


def can_share(array: NDArray[Any]) -> bool:
    size = array.itemsize
    if not size or not array.dtype.isnative or address_of(array) % size:
        return False
    return array.flags.c_contiguous or all(stride % size == 0 for stride in array.strides)


def host_tensor(array: NDArray[Any], backend: Backend, tiling: Tiling) -> Tensor:
    """The memory of an array that ``can_share`` accepts."""
    dtype, size, read_only = as_dtype(array.dtype), array.itemsize, not array.flags.writeable
    if array.flags.c_contiguous or not array.size:
        flat, layout = array.reshape(-1), dense_layout(tiling)
    else:
        strides = tuple(stride // size for stride in array.strides)
        reach = [(extent - 1) * stride for extent, stride in zip(array.shape, strides, strict=True)]
        lowest = array[tuple(slice(-1, None) if r < 0 else slice(1) for r in reach)]
        flat = np.lib.stride_tricks.as_strided(lowest, (1 + sum(map(abs, reach)),), (size,))
        layout = dense_layout(tiling, -sum(r for r in reach if r < 0), strides)
        read_only = read_only or _overlaps_itself(array.shape, strides)
    memory = flat.view(np.uint8)
    buffer = Buffer(memory, address_of(memory), memory.nbytes)
    return Tensor(backend, buffer, layout, dtype, True, read_only)


def _read(value: Any, dtype: DType | None, must_share: bool) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):  # which is slow to import
            raise ValueError("its mask would be lost; call .filled() first")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        array = np.asarray(value)
        if array.dtype.kind == "O" and not array.ndim and not isinstance(value, int):
            raise TypeError("it is neither a number nor an array")
        # Integers past 64 bits, or out of the wanted type's range, need NumPy's own checks.
        is_pythons = isinstance(value, list | tuple | range | int)
        exact = dtype is not None and array.dtype.kind in "iuO" and is_pythons
        return np.asarray(value, dtype) if exact and array.size else array
    if isinstance(value, loaded("torch", "Tensor") or ()):
        torch = sys.modules["torch"]
        # PyTorch's conjugate and negative views are flags that DLPack does not carry.
        if must_share and (value.is_conj() or value.is_neg()):
            raise ValueError("copy=False cannot share a view that is lazily conjugated or negated")
        value = value.resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            return np.from_dlpack(value.view(torch.int16)).view(bfloat16())
    return np.from_dlpack(value)


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address."""
    reach = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False
