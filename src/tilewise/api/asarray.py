"""``asarray``: from anything array-like to an array."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.api.declare import AxisGroups, Declared, Generators, Symmetry, with_total
from tilewise.arrays.array import Array, holding, warn_if_imaginary_is_lost
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import measure
from tilewise.runtime.tensor import Home, Tensor, allocate
from tilewise.structure.axis import TileSpec, Tiling, as_shape, make_tiling
from tilewise.structure.distribution import Distribution
from tilewise.structure.layout import dense_layout, sparse_layout
from tilewise.structure.rule import Rule
from tilewise.tensors import convert, foreign
from tilewise.tensors.local import agreed, home_for
from tilewise.tensors.scatter import backend_for, from_entries, host_for, placed, tiling_for


@within_limits("asarray")
def asarray(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool | None = None,
    device: str | None = None,
    copy: bool | None = True,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
    tolerance: float | None = None,
) -> Array:
    """Make an array from a NumPy, CuPy, DLPack, SciPy sparse or tilewise array, or from lists.

    Args:
        x: The values.
        dtype: The type of the elements; by default that of ``x``.
        tiles: One tile size for all axes, or for each axis a size, a list of sizes or an ``Axis``.
            By default a tile holds about 2²⁰ elements, or 2¹² in a sparse array.
        sparse: Whether tiles of zeros are left out. By default they are only if ``x`` is sparse.
        device: Where the array lives, such as ``"cpu"`` or ``"cuda:1"``. By default a GPU array or
            a tilewise array stays where it is, and others follow the ``device`` option.
        copy: False shares the memory of a dense ``x`` or raises an error. None shares it if it can.
        distribution: Which rank of the ``comm`` option holds each tile: ``"blocked"``,
            ``"cyclic"``, ``"balanced"``, ``"replicated"``, a name with a process grid as in
            ``("cyclic", (2, 3))``, or a function from a tile's index to a rank. Every rank must
            give the same ``x``. By default a tilewise array keeps its owners, and shared memory is
            replicated.
        rule: A conservation rule. Only the tiles that it allows are stored. If its total is
            None, it gets the total charge of the largest value.
        symmetric: Groups of axes, such as ``[(0, 1), (2, 3)]``. Any two axes of a group may be
            exchanged.
        antisymmetric: Groups of axes whose exchange changes the sign.
        symmetries: Generators of any permutational symmetry. Each is a pair ``(order, sign)`` with
            ``x.transpose(order) == sign * x``.
        tolerance: By how much ``x`` may miss its rule or symmetry, relative to its norm. That much
            is projected away. By default it is 1e-8, or the rounding of the type if that is more.

    Examples:
        >>> A = tw.asarray(np.eye(4), tiles=2, sparse=True)
        >>> A.tiles, A.stored_tiles
        (((2, 2), (2, 2)), 2)
    """
    wanted = None if dtype is None else as_dtype(dtype)
    # Memory that may be shared is whole on every rank.
    may_share = not copy and distribution is None
    home = None if isinstance(x, Array) or may_share else home_for(distribution)
    again = partial(asarray, x, dtype, tiles=tiles, sparse=sparse, device=device)
    if symmetry := Symmetry(rule, symmetric, antisymmetric, symmetries, tolerance):
        plain = again(copy=copy and (True if home else None), distribution=distribution)
        if tiles is None and home is not None and symmetry.has_groups:
            plain = plain.retile(None)  # tiles that share it out evenly differ from axis to axis
        if isinstance(rule, Rule) and rule.total is None:
            symmetry = symmetry._replace(rule=with_total(rule, plain))
        if declared := Declared.of(plain.axes, plain.sparse, symmetry):
            _refuse_sharing(copy, "an array with a symmetry stores only some tiles")
            return _copied(declared.from_whole(plain), x, copy)
    if isinstance(x, Array) and distribution is not None:
        _refuse_sharing(copy, "it is to get other owners")
        return again(copy=None).redistribute(distribution)
    if home is not None:
        _refuse_sharing(copy, "a rank holds only its own tiles")
    if isinstance(x, Array) and x._storage is not None and tiles is None and sparse is None:
        return _from_storage(x, wanted, device, copy)
    if isinstance(x, Array) or foreign.is_on_gpu(x):
        source = x._contents() if isinstance(x, Array) else foreign.gpu_tensor(x, copy is False)
        backend = source.backend if device is None else backend_for(device)
        warn_if_imaginary_is_lost(source.dtype, source.dtype if wanted is None else wanted)
        if home is not None:
            tiling = tiling_for(tiles, source.layout.shape, bool(sparse), home)
            typed = source if wanted in (None, source.dtype) else convert.converted(source, wanted)
            share = placed(_own_share(typed, tiling, bool(sparse), home), backend)
            return _copied(holding(share), x, copy)
        return _copied(_from_tensor(x, source, wanted, tiles, sparse, backend, copy), x, copy)

    backend = backend_for(device)
    if foreign.is_scipy_sparse(x):
        _refuse_sharing(copy, "SciPy's sparse formats are not tiled")
        entries = x.tocoo(copy=True)
        entries.sum_duplicates()
        tiling = tiling_for(tiles, as_shape(x.shape), sparse is not False, home)
        values = foreign.host_array(entries.data).astype(x.dtype if wanted is None else wanted)
        *positions, values = agreed(home, *(x.astype(np.int64) for x in entries.coords), values)
        tensor = from_entries(positions, values, tiling, sparse is not False, backend, home)
        return holding(tensor)

    array = foreign.host_array(x, wanted, copy is False)
    tiling = tiling_for(tiles, as_shape(array.shape), bool(sparse), home)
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
    if sparse or home is not None:
        source = foreign.host_tensor(agreed(home, array)[0], host_for(backend), tiling)
        return holding(placed(_own_share(source, tiling, bool(sparse), home), backend))
    if backend.on_host and not copy:
        return holding(foreign.host_tensor(array, backend, tiling))
    if backend.on_host and not array.flags.c_contiguous:
        return holding(convert.converted(foreign.host_tensor(array, backend, tiling)))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return holding(Tensor(backend, backend.upload(data), dense_layout(tiling), wanted))


def on_host(values: Any, dtype: DType | None = None) -> NDArray[Any]:
    """Anything array-like as a NumPy array, perhaps in the same memory.

    Python's integers take ``dtype``, and must fit it; all else keeps its type.
    """
    if isinstance(values, Array) or foreign.is_on_gpu(values):
        return asarray(values, copy=None).to_numpy()
    return foreign.host_array(values, dtype)


def _copied(result: Array, x: Any, copy: bool | None) -> Array:
    if copy and not isinstance(x, Array):
        foreign.finish_reading(x)
    return result


def _own_share(whole: Tensor, tiling: Tiling, sparse: bool, home: Home | None) -> Tensor:
    """A copy of this rank's tiles of a dense tensor that every rank has."""
    if home is None:
        return convert.without_zeros(whole, tiling)
    if not sparse:
        share = allocate(whole.backend, dense_layout(tiling), whole.dtype, home)
        return convert.write(share, whole)
    whole = convert.retiled(whole, tiling) or whole
    layout = sparse_layout(tiling, whole.layout.tiles().take(measure(whole, "nonzero")))
    share, form = allocate(whole.backend, layout, whole.dtype, home), convert.identity(len(tiling))
    return evaluate(Form("mask", (form, form)), form.names, [whole, share], (), share)[0]


def _from_storage(x: Array, dtype: DType | None, device: str | None, copy: bool | None) -> Array:
    result = x if dtype is None or dtype == x.dtype else x.astype(dtype)
    if device is not None and backend_for(device).device != x.device:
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
