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
    """Make an array that is sparse element by element.

    Args:
        x: A sparse array of SciPy or CuPy, or anything that ``tw.asarray`` takes. It is copied.
        format: ``"csr"``, ``"csc"``, ``"coo"`` or ``"bsr"``. By default it is that of ``x`` if that
            has one of these, or else ``"csr"`` for a matrix and ``"coo"`` for any other rank.
        device: Where the array lives, as in ``tw.asarray``.
        dtype: The type of the elements; by default that of ``x``.
        blocksize: The shape of a block for ``"bsr"``, unless ``x`` has one.

    Examples:
        >>> S = tw.sparse.asarray(np.eye(3))
        >>> S.format, S.nnz
        ('csr', 3)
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
