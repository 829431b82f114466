"""Lends a dense array's memory to other libraries: ``__array__``, DLPack and CUDA's interface."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.arrays.array import Array
from tilewise.compute import dlpack
from tilewise.compute.scope import current
from tilewise.dtypes import is_bfloat16
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.tensors import convert

_NOT_ONE_BLOCK = "only a dense array in one piece can share its memory"


class ExportError(InvalidError, BufferError):
    """A ``BufferError`` too, as DLPack asks."""


def root_of(a: Array) -> Array:
    """The array whose memory a view shows."""
    while (parent := getattr(a, "_parent", None)) is not None:
        a = parent
    return a


def refuse_gathering(a: Array) -> None:
    root = root_of(a)
    spread = root._held().spread
    if spread is not None and spread.comm.size > 1 and spread.distribution != "replicated":
        raise ExportError(
            f"this array is spread over {spread.comm.size} ranks; to gather it, call to_numpy() "
            "on every rank"
        )


def as_numpy(a: Array, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
    """The array's own memory if it is dense and in one piece, else a copy."""
    if not (held := root_of(a)._held()).backend.on_host:
        raise ExportError(f"this array is on {a.device}; copy it with to_numpy()")
    if held.spread is not None:
        refuse_gathering(a)
    converts = dtype is not None and np.dtype(dtype) != a.dtype
    tensor = None if copy or converts else _lent(a)
    if tensor is None:
        if copy is False:
            raise ExportError("another type needs a copy" if converts else _NOT_ONE_BLOCK)
        return np.asarray(a.to_numpy(), dtype)
    tensor.backend.synchronize()
    layout, dtype = tensor.layout, tensor.dtype
    place = layout.place_in_bytes(dtype.itemsize)
    view: NDArray[Any] = np.ndarray(layout.shape, dtype, tensor.buffer.memory, *place)
    if tensor.read_only:
        view.flags.writeable = False
    return view


def dlpack_device(a: Array) -> tuple[int, int]:
    backend = a._held().backend
    kind, _, ordinal = backend.device.partition(":")
    if kind == "cuda":
        return dlpack.CUDA, int(ordinal or 0)
    return dlpack.CPU if backend.on_host else dlpack.OTHER, 0


def as_capsule(
    a: Array,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """The array for DLPack. The consumer's ``stream`` waits for the work that is queued on it."""
    own = dlpack_device(a)
    wanted = own if dl_device is None else tuple(dl_device)
    refuse_gathering(a)
    if wanted != own and (wanted != (dlpack.CPU, 0) or copy is False):
        raise ExportError(f"this array is on {a.device}; move it with to_device")
    if wanted[0] == dlpack.OTHER:
        raise ExportError(f"{a.device} cannot lend its memory; copy the array with to_numpy()")
    # Before version 1 a capsule cannot say that memory is read-only, and CuPy and PyTorch do not
    # heed that it does. So there such memory is lent only to one who asks for no copy.
    versions: dict[str, Any] = {} if max_version is None else {"max_version": max_version}
    has_flags = max_version is not None and max_version[0] >= 1
    tensor = None if copy or wanted != own else _lent(a)
    if tensor is not None and tensor.read_only:
        if copy is False and not has_flags:
            raise ExportError("read-only memory is lent only with DLPack's max_version=(1, 0)")
        tensor = tensor if has_flags and (copy is False or own[0] == dlpack.CPU) else None
    if tensor is None and copy is False:
        raise ExportError(_NOT_ONE_BLOCK)
    flags = dlpack.IS_COPIED if tensor is None else dlpack.READ_ONLY * tensor.read_only
    if wanted[0] == dlpack.CPU:
        view = a.to_numpy() if tensor is None else as_numpy(a)
        capsule = (view.view(np.uint16) if is_bfloat16(a.dtype) else view).__dlpack__(**versions)
    else:
        tensor = tensor or convert.converted(a._contents(), sparse=False)
        backend: Any = tensor.backend
        backend.lend(tensor.buffer, stream)
        with backend.context.entered():
            capsule = _as_cupy(tensor, own[1]).__dlpack__(stream=dlpack.NO_ORDER, **versions)
        # CuPy gives unified memory a kind of device of its own, which PyTorch refuses.
        dlpack.set_device(capsule, own)
    if is_bfloat16(a.dtype):  # NumPy exports none, so its bits go as integers
        dlpack.relabel_as_bfloat16(capsule)
    dlpack.add_flags(capsule, flags)
    return capsule


def cuda_interface(a: Array) -> dict[str, Any]:
    on_card = not a._is_empty and dlpack_device(a)[0] == dlpack.CUDA and not is_bfloat16(a.dtype)
    if on_card:
        refuse_gathering(a)
    if not on_card or (tensor := _lent(a)) is None:
        raise AttributeError("only a dense array on a CUDA card has __cuda_array_interface__")
    backend: Any = tensor.backend
    backend.lend(tensor.buffer, None, anywhere=True)
    offset, strides = tensor.layout.place_in_bytes(tensor.dtype.itemsize)
    return {
        "version": 3,
        "shape": a.shape,
        "typestr": a.dtype.str,
        "data": (tensor.buffer.address + offset if a.size else 0, tensor.read_only),
        "strides": strides,
        "stream": dlpack.LEGACY_STREAM,  # which follows all our work
    }


def _lent(a: Array) -> Tensor | None:
    """The array's one block, which from now on is written in place and keeps no norms."""
    root = root_of(a)
    if root._storage is not None or a.sparse:
        return None
    tensor = a._contents()
    if tensor.spread or not (tensor.layout.strided or len(tensor.layout.blocks.pattern) <= 1):
        return None
    owner = root._contents()
    if (tape := current().tape) is not None:
        tape.release_all(owner)
    owner.shared, owner.norms = True, None
    (owner.base or owner).shared = True
    return tensor


def _as_cupy(tensor: Tensor, ordinal: int) -> Any:
    import cupy

    buffer, (offset, strides) = tensor.buffer, tensor.layout.place_in_bytes(tensor.dtype.itemsize)
    dtype = np.dtype(np.uint16) if is_bfloat16(tensor.dtype) else tensor.dtype
    if strides is None:
        return cupy.empty(tensor.layout.shape, dtype)
    # The consumer keeps the buffer itself alive, so that the loan lasts as long as it should.
    memory = cupy.cuda.UnownedMemory(buffer.address, buffer.nbytes, buffer, ordinal)
    return cupy.ndarray(
        tensor.layout.shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides
    )
