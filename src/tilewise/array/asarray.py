"""``asarray``: from anything array-like to an array."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tilewise.array import convert, foreign
from tilewise.array.array import Array, holding, warn_if_imaginary_is_lost
from tilewise.array.scatter import backend_for, from_entries, host_for, placed
from tilewise.array.symmetry.declare import Declared, Symmetry
from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import TileSpec, as_shape, make_tiling
from tilewise.structure.layout import dense_layout


@within_limits("asarray")
def asarray(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool | None = None,
    device: str | None = None,
    copy: bool | None = True,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """Make an array from NumPy, CuPy, DLPack, SciPy sparse, nested lists or another array.

    Parameters
    ----------
    tiles
        One edge for all axes, or for each axis an edge, a list of sizes or an :class:`Axis`.
    sparse
        Whether tiles of zeros are left out. By default, only if ``x`` is sparse.
    device
        By default a GPU's or tilewise's array stays where it is, and others go to the ``device``
        option's.
    copy
        False shares the memory of a dense ``x`` or raises; None shares it if it can.
    rule
        A conservation rule; only the tiles that it allows are stored.
    symmetric, antisymmetric
        Groups of axes, as ``[(0, 1), (2, 3)]``; only their unique tiles are stored.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if symmetry:
        plain = asarray(x, dtype, tiles=tiles, sparse=sparse, device=device, copy=copy and None)
        if declared := Declared.of(plain.axes, plain.sparse, symmetry):
            _refuse_sharing(copy, "an array with a symmetry stores only some tiles")
            return declared.from_whole(plain)
    if isinstance(x, Array) and x._storage is not None and tiles is None and sparse is None:
        return _from_storage(x, wanted, device, copy)
    if isinstance(x, Array) or foreign.is_on_gpu(x):
        source = x._contents() if isinstance(x, Array) else foreign.gpu_tensor(x)
        backend = source.backend if device is None else get_backend(device)
        warn_if_imaginary_is_lost(source.dtype, source.dtype if wanted is None else wanted)
        return _from_tensor(x, source, wanted, tiles, sparse, backend, copy)

    backend = backend_for(device)
    if foreign.is_scipy_sparse(x):
        _refuse_sharing(copy, "SciPy's sparse formats are not tiled")
        entries = x.tocoo(copy=True)
        entries.sum_duplicates()
        tiling = make_tiling(tiles, as_shape(x.shape), sparse is not False)
        values = foreign.host_array(entries.data).astype(x.dtype if wanted is None else wanted)
        return holding(from_entries(entries.coords, values, tiling, sparse is not False, backend))

    array = foreign.host_array(x, wanted)
    tiling = make_tiling(tiles, as_shape(array.shape), bool(sparse))
    wanted = as_dtype(array.dtype) if wanted is None else wanted
    usable = array.dtype == wanted and foreign.can_share(array)
    if not hasattr(x, "__dlpack__"):
        _refuse_sharing(copy, "it is not an array")
    elif not usable:
        _refuse_sharing(copy, "its type, byte order or alignment differs")
    elif sparse or not backend.on_host:
        _refuse_sharing(copy, "only a dense array on the same device can")
    if not usable:
        array = array.astype(wanted, order="C")
    if sparse:
        source = foreign.host_tensor(array, host_for(backend), tiling)
        return holding(placed(convert.without_zeros(source, tiling), backend))
    if backend.on_host and not copy:
        return holding(foreign.host_tensor(array, backend, tiling))
    if backend.on_host and not array.flags.c_contiguous:
        return holding(convert.converted(foreign.host_tensor(array, backend, tiling)))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return holding(Tensor(backend, backend.upload(data), dense_layout(tiling), wanted))


def _from_storage(x: Array, dtype: DType | None, device: str | None, copy: bool | None) -> Array:
    result = x if dtype is None or dtype == x.dtype else x.astype(dtype)
    if device is not None and get_backend(device).device != x.device:
        result = result.to_device(device)
    if result is x:
        return x.copy() if copy else x
    _refuse_sharing(copy, "the device or type asked for differs from its own")
    return result


def _from_tensor(
    x: Any,
    source: Tensor,
    dtype: DType | None,
    tiles: TileSpec,
    sparse: bool | None,
    backend: Backend,
    copy: bool | None,
) -> Array:
    layout = source.layout
    dtype = source.dtype if dtype is None else dtype
    sparse = layout.sparse if sparse is None else sparse
    keeps_tiling = tiles is None and isinstance(x, Array)
    tiling = layout.tiling if keeps_tiling else make_tiling(tiles, layout.shape, sparse)
    if not copy and (backend, dtype, sparse) == (source.backend, source.dtype, layout.sparse):
        if isinstance(x, Array) and tiling == layout.tiling:
            return x
        if not isinstance(x, Array) and (shared := convert.retiled(source, tiling)):
            return holding(shared)
    _refuse_sharing(copy, "the device, type, tiles or sparsity asked for differ from its own")
    if sparse:
        typed = source if dtype == source.dtype else convert.converted(source, dtype)
        return holding(placed(convert.without_zeros(typed, tiling), backend))
    return holding(placed(convert.converted(source, dtype, tiling, sparse=False), backend))


def _refuse_sharing(copy: bool | None, obstacle: str) -> None:
    if copy is False:
        raise InvalidError(f"copy=False cannot share this input's memory: {obstacle}")
