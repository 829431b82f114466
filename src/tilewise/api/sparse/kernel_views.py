"""Sparse arrays as arguments of users' own kernels. Mirrors ``kernel_views.cuh``."""

from importlib.resources import files
from weakref import WeakKeyDictionary

import numpy as np

from tilewise.compute.backend import Buffer
from tilewise.errors import InvalidError
from tilewise.storage.compressed.storage import Compressed
from tilewise.tensors import convert

_views: WeakKeyDictionary[Compressed, tuple[np.void, list[Buffer]]] = WeakKeyDictionary()


def cuda_header() -> str:
    """Return the C++ that declares ``tilewise::Csr<T>`` and the views of the other formats.

    Put it before the source of a kernel that takes a ``SparseArray.kernel_view``.

    Examples:
        >>> source = tw.sparse.cuda_header() + "__global__ void f(tilewise::Csr<double> a) {}"
        >>> kernel = tw.compute.cuda.function(source, "f")
    """
    return (files(__package__) / "kernel_views.cuh").read_text(encoding="utf-8")


def kernel_view(storage: Compressed) -> np.void:
    if storage.backend.on_host:
        raise InvalidError(f"a kernel cannot read an array on {storage.backend.device}")
    if storage not in _views:
        _views[storage] = fields(storage)
    # The kernel's stream knows nothing of the work that makes the values.
    storage.backend.synchronize()
    return _views[storage][0].copy()


def fields(storage: Compressed) -> tuple[np.void, list[Buffer]]:
    """The view, and the memory that it points to."""
    format, entries, shape = storage.format, storage.entries, storage.shape
    if len(shape) > 2:
        raise InvalidError(f"only vectors and matrices have views, not arrays of shape {shape}")
    indices = format.indices(entries)[-len(shape) :]
    buffers = [convert.uploaded(storage.backend, x.astype(np.int64)).buffer for x in indices]
    buffers.append(format.data(entries).buffer)
    sizes = (*shape, len(entries.points), *(format.blocksize or ()))
    record = [("sizes", np.int64, (len(sizes),)), ("pointers", np.uint64, (len(buffers),))]
    view: np.void = np.array([(sizes, [buffer.address for buffer in buffers])], record)[0]
    return view, buffers
