"""Several arrays as one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import axis_number, by_entries, check_devices, require_array
from tilewise.api.shaping.axes import reshape
from tilewise.api.shaping.indexing import sliced
from tilewise.api.shaping.native import adopted, by_library, direct
from tilewise.arrays.array import Array, holding
from tilewise.dtypes import promote
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor, is_differentiated
from tilewise.storage.compressed import slices, tiled
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.axis import Axis, Tiling, as_shape, charges_of, make_tiling, moduli_of
from tilewise.structure.layout import Layout, dense_layout
from tilewise.tensors.assembly import Piece, assembled

# Bytes of an array whose view costs about as much as copying it once more.
_SMALL = 2**14


@within_limits("concatenate")
def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """The arrays end to end along an axis, on which each keeps its tiles; for None, flattened.

    The result is sparse if any of them is, and the first such gives the other axes their tiles.
    """
    given = _listed(arrays, "concatenate")
    if axis is None:
        given, axis = [reshape(a, -1, copy=None) for a in given], 0
    number = axis_number(axis, given[0].ndim)
    if (joined := _joined_directly(given, number, "concatenate")) is not None:
        return joined
    check_devices(given)
    own = next(filter(None, map(by_entries, given)), None)
    if own and not is_differentiated(*(root_of(a)._held() for a in given)):
        _check_fit([a.shape for a in given], number)
        dtype = promote({a.dtype for a in given})
        return holding(
            own.holding(slices.joined([_entries(a).typed(dtype) for a in given], number))
        )
    parts = [a._contents() for a in given]
    layouts = tuple(part.layout for part in parts)
    tiling = _joined_tiling(layouts, number, stacked=False)
    ends = pairwise(accumulate((layout.shape[number] for layout in layouts), initial=0))
    whole = tuple(range(axis.extent) for axis in tiling)
    boxes = ((*whole[:number], range(*span), *whole[number + 1 :]) for span in ends)
    return holding(assembled(tiling, list(map(Piece, boxes, parts)), _leading(layouts).rule))


@within_limits("stack")
def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Arrays of one shape along a new axis, on which each is a tile."""
    given = _listed(arrays, "stack")
    number = axis_number(axis, given[0].ndim + 1)
    if (joined := _joined_directly(given, number, "stack")) is not None:
        return joined
    _check_fit([a.shape for a in given], None)
    return concatenate([sliced(a, (slice(None),) * number + (None,)) for a in given], number)


def _entries(a: Array) -> Entries:
    own = a._storage
    return own.entries if isinstance(own, Compressed) else tiled.from_tensor(a._contents())


def _listed(arrays: Iterable[Array], function: str) -> list[Array]:
    if not np.iterable(arrays) or not (given := list(arrays)):
        raise InvalidError(f"{function} takes a list of one or more arrays")
    require_array(given[0], function)
    return given


def _joined_directly(arrays: list[Array], axis: int, name: str) -> Array | None:
    """In one call of the device's library, if that can reach all of them."""
    first, stacked = direct(arrays[0]), name == "stack"
    if first and first.backend.on_host and (joined := _joined_bytes(arrays, first, axis, stacked)):
        return holding(joined)
    tensors = [tensor for a in arrays if (tensor := direct(require_array(a, name)))]
    if len(tensors) < len(arrays):
        return None
    tiles = _joined_tiling(tuple(t.layout for t in tensors), axis, stacked)
    dtype = promote({t.dtype for t in tensors})
    result: Array = by_library(
        name,
        lambda library, *parts: getattr(library, name)(parts, axis, dtype=dtype),
        *arrays,
        tiling=lambda _: tiles,
    )
    return result


def _joined_bytes(arrays: list[Array], first: Tensor, axis: int, stacked: bool) -> Tensor | None:
    """Making a view of a small array takes longer than copying it, so their memory is joined."""
    backend, dtype = first.backend, first.dtype
    if first.buffer.nbytes > _SMALL:
        return None
    alike = [
        t
        for a in arrays
        if type(a) is Array
        and type(t := a._value) is Tensor
        and t.dtype is dtype
        and t.backend is backend
        and t.spread is None
        and t.variables is None
    ]
    if len(alike) < len(arrays):
        return None
    if (plan := _in_rows(tuple([t.layout for t in alike]), axis, stacked)) is None:
        return None
    tiling, rows = plan
    data = bytearray().join([t.buffer.memory for t in alike])
    if len(data) != dense_layout(tiling).elements * dtype.itemsize:
        return None
    values = np.frombuffer(data, dtype)
    if rows > 1:
        values = np.ascontiguousarray(values.reshape(len(alike), rows, -1).swapaxes(0, 1))
    return adopted(values, backend, tiling, dtype)


@lru_cache(maxsize=64)
def _in_rows(layouts: tuple[Layout, ...], axis: int, stacked: bool) -> tuple[Tiling, int] | None:
    """The result's tiles, and into how many equal rows the memory of each array falls.

    None unless all are dense, in row-major order and not empty, with equal rows if several.
    """
    distinct, rows = set(layouts), prod(layouts[0].shape[:axis])
    is_packed = all(not x.sparse and x.elements and x is dense_layout(x.tiling) for x in distinct)
    if not is_packed or (rows > 1 and len({x.shape for x in distinct}) > 1):
        return None
    return _joined_tiling(layouts, axis, stacked), rows


def _joined_tiling(layouts: Sequence[Layout], axis: int, stacked: bool) -> Tiling:
    _check_fit([layout.shape for layout in layouts], None if stacked else axis)
    tiling = _leading(layouts).tiling
    if stacked:
        as_shape([*layouts[0].shape, len(layouts)])
        return (*tiling[:axis], *make_tiling(1, [len(layouts)]), *tiling[axis:])
    joined = _joined_axis([layout.tiling[axis] for layout in layouts])
    return (*tiling[:axis], joined, *tiling[axis + 1 :])


def _leading(layouts: Sequence[Layout]) -> Layout:
    return next((layout for layout in layouts if layout.sparse), layouts[0])


def _check_fit(shapes: Sequence[tuple[int, ...]], axis: int | None) -> None:
    first = shapes[0]
    for shape in dict.fromkeys(shapes):
        pairs = enumerate(zip(shape, first, strict=False))
        if len(shape) != len(first) or any(m != n and place != axis for place, (m, n) in pairs):
            rule = "be equal" if axis is None else f"differ only along axis {axis}"
            raise InvalidError(
                f"array {shapes.index(shape)} has shape {shape} and array 0 has {first}, "
                f"but they must {rule}"
            )


def _joined_axis(axes: Sequence[Axis]) -> Axis:
    """Charges stay if all are of one group, and so does a space that only one of the axes names."""
    sizes = [size for axis in axes for size in axis.sizes]
    distinct = list({id(axis): axis for axis in axes}.values())
    group = axes[0].group if len(set(map(moduli_of, distinct))) == 1 else None
    fermionic = bool(group) and axes[0].fermionic
    charges = np.concatenate([charges_of(axis) for axis in axes]) if group else None
    if not any(axis.spaces for axis in distinct):
        return Axis(sizes, charges=charges, group=group, fermionic=fermionic)
    uses = Counter(name for axis in axes for name in axis.spaces)
    spaces = {
        name: range(before + run.start, before + run.stop)
        for axis, before in zip(axes, accumulate(map(len, axes), initial=0), strict=False)
        for name, run in axis.spaces.items()
        if uses[name] == 1
    }
    return Axis(sizes, spaces=spaces, charges=charges, group=group, fermionic=fermionic)
