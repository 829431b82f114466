"""``tilewise.sparse.asarray``."""

from typing import Any

from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray as as_tiled
from tilewise.api.sparse.array import SparseArray, as_sparse
from tilewise.api.sparse.convert import from_scipy
from tilewise.arrays.array import Array, warn_if_imaginary_is_lost
from tilewise.arrays.calls import guarded
from tilewise.compute.selection import get_backend
from tilewise.dtypes import as_dtype
from tilewise.runtime.options import options
from tilewise.storage.compressed import tiled
from tilewise.storage.compressed.formats import NAMES, Format, chosen_format
from tilewise.storage.compressed.storage import Compressed
from tilewise.tensors import convert, foreign
from tilewise.tensors.scatter import backend_for


@guarded
def asarray(
    x: Any,
    format: str | None = None,
    device: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    blocksize: tuple[int, int] | None = None,
) -> SparseArray:
    """A sparse copy of SciPy's or CuPy's sparse array, or of anything that ``tw.asarray`` takes.

    Parameters
    ----------
    format
        "csr", "csc", "coo" or "bsr". By default that of ``x`` if it has one of these; else "csr"
        for a matrix and "coo" for any other rank.
    device
        By default a GPU's or tilewise's array stays where it is, and others go to the ``device``
        option's.
    blocksize
        For "bsr", unless ``x`` has one.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if (issparse := foreign.loaded("cupyx.scipy.sparse", "issparse")) and issparse(x):
        x, device = x.get(), f"cuda:{x.data.device.id}" if device is None else device
    if foreign.is_scipy_sparse(x):
        own = Format(x.format, getattr(x, "blocksize", None)) if x.format in NAMES else None
        chosen = chosen_format(own, format, blocksize, x.shape)
        entries = from_scipy(x, chosen.name == "csc", backend_for(device))
    else:
        with options(comm=None):
            array = x if isinstance(x, Array) else as_tiled(x, device=device, copy=None)
        own = array._storage.format if isinstance(array._storage, Compressed) else None
        chosen = chosen_format(own, format, blocksize, array.shape)
        if isinstance(array._storage, Compressed):
            entries = array._storage.entries
        else:
            entries = tiled.from_tensor(array._contents())
        if device is not None and (backend := get_backend(device)) is not entries.backend:
            entries = entries._replace(values=convert.moved(entries.values, backend))
    if wanted is not None:
        warn_if_imaginary_is_lost(entries.dtype, wanted)
        entries = entries.typed(wanted)
    return as_sparse(Compressed.of(chosen, entries))
