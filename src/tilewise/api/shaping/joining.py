"""Several arrays as one."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, lru_cache
from itertools import accumulate, chain, pairwise
from math import prod
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import (
    axis_number,
    by_entries,
    check_devices,
    compressed,
    require_array,
)
from tilewise.api.shaping.axes import reshape
from tilewise.api.shaping.indexing import sliced
from tilewise.api.shaping.native import by_library, direct
from tilewise.arrays.array import Array, holding
from tilewise.arrays.traced import open_tapes
from tilewise.compute.host import HostMemory
from tilewise.dtypes import promote
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor, is_differentiated
from tilewise.storage.compressed import slices, tiled
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.values import is_packed
from tilewise.structure.axis import (
    Axis,
    Tiling,
    as_integer,
    as_shape,
    charges_of,
    make_tiling,
    moduli_of,
)
from tilewise.structure.layout import Layout, dense_layout
from tilewise.structure.rows import Ints, offsets_of
from tilewise.tensors.assembly import Piece, assembled

# NumPy copies larger arrays sooner than our kernel does, and many short rows.
_SMALL, _FEW_ROWS, _SHORT_ROW = 2**14, 256, 8
_elements_of, _shape_of, _sizes_of = map(attrgetter, ("elements", "shape", "sizes"))

Reshaping: TypeAlias = Callable[[Array], Array]


@within_limits("concatenate")
def concatenate(
    arrays: Iterable[Array], axis: int | None = 0, seen_as: Reshaping | None = None
) -> Array:
    """The arrays end to end along an axis, on which each keeps its tiles; for None, flattened.

    The result is sparse if any of them is, and the first such gives the other axes their tiles.
    Each is first reshaped by ``seen_as``, which may be called only once for arrays that are alike.
    """
    given = _listed(arrays, "concatenate")
    if axis is None:
        seen_as, axis = _flattened, 0
    if (joined := _by_kernel(given, as_integer(axis, "an axis"), False, seen_as)) is not None:
        return joined
    if seen_as:
        given = [seen_as(require_array(a, "concatenate")) for a in given]
    number = axis_number(axis, given[0].ndim)
    if (joined := _by_library(given, number, "concatenate")) is not None:
        return joined
    check_devices(given)
    own = next(filter(None, map(by_entries, given)), None)
    if own and not is_differentiated(*(root_of(a)._held() for a in given)):
        _check_fit(given, number)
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
    if (joined := _by_kernel(given, number, True, None)) is not None:
        return joined
    if (joined := _by_library(given, number, "stack")) is not None:
        return joined
    _check_fit(given, None)
    return concatenate([sliced(a, (slice(None),) * number + (None,)) for a in given], number)


def _entries(a: Array) -> Entries:
    return own.entries if (own := compressed(a)) else tiled.from_tensor(a._contents())


def _listed(arrays: Iterable[Array], function: str) -> list[Array]:
    if not np.iterable(arrays) or not (given := list(arrays)):
        raise InvalidError(f"{function} takes a list of one or more arrays")
    require_array(given[0], function)
    return given


def _flattened(a: Array) -> Array:
    return reshape(a, -1, copy=None)


def _by_library(arrays: list[Array], axis: int, name: str) -> Array | None:
    """In one call of the device's library, if that can reach all of them."""
    tensors = [tensor for a in arrays if (tensor := direct(require_array(a, name)))]
    if len(tensors) < len(arrays):
        return None
    tiles = _dense_tiling(tuple([t.layout for t in tensors]), axis, name == "stack")
    dtype = promote({t.dtype for t in tensors})
    result: Array = by_library(
        name,
        lambda library, *parts: getattr(library, name)(parts, axis, dtype=dtype),
        *arrays,
        tiling=lambda _: tiles,
    )
    return result


def _by_kernel(
    arrays: list[Array], axis: int, stacked: bool, seen_as: Reshaping | None
) -> Array | None:
    """Small packed arrays of one type on one device, whose views cost more than their copies."""
    if not (first := direct(arrays[0])) or first.layout.elements > _SMALL or open_tapes:
        return None
    backend, dtype = first.backend, first.dtype
    if backend.on_host and not isinstance(backend, HostMemory):
        return None
    alike = [
        t
        for a in arrays
        if type(t := a._value if type(a) is Array else isinstance(a, Array) and direct(a)) is Tensor
        and t.dtype is dtype
        and t.backend is backend
        and t.spread is None
    ]
    if len(alike) < len(arrays):
        return None
    layouts = tuple([t.layout for t in alike])
    if seen_as:
        models = dict(zip(layouts, arrays, strict=True))
        if not all(map(is_packed, models)):
            return None
        seen = {layout: dense_layout(seen_as(a).axes) for layout, a in models.items()}
        layouts = tuple(map(seen.__getitem__, layouts))
    if (plan := _in_rows(layouts, axis, stacked)) is None:
        return None
    layout, rows, bounds = plan
    parts, out = (
        [t.buffer.address for t in alike],
        backend.allocate(layout.elements * dtype.itemsize),
    )
    if backend.on_host:
        _kernel()(out.address, parts, bounds, rows, dtype.itemsize)
    else:
        _join_on_card(backend, out, parts, bounds, dtype)
    return holding(Tensor(backend, out, layout, dtype))


def _join_on_card(backend: Any, *arguments: Any) -> None:
    from tilewise.compute.cuda.moves import join

    with backend.library_calls():
        join(backend, *arguments)


@cache
def _kernel() -> Callable[..., None]:
    from tilewise.compute.cpu.joining import join

    return join


@lru_cache(maxsize=64)
def _in_rows(
    layouts: tuple[Layout, ...], axis: int, stacked: bool
) -> tuple[Layout, int, Ints] | None:
    """The result, its rows, and the bounds of the arrays in each; None if NumPy is to join them."""
    if not all(map(is_packed, set(layouts))):
        return None
    axis = axis_number(axis, len(layouts[0].shape) + stacked)
    layout = dense_layout(_joined_tiling(layouts, axis, stacked))
    rows, mean = prod(layout.shape[:axis]), layout.elements // len(layouts)
    if not 0 < mean <= _SMALL or (rows > _FEW_ROWS and mean < rows * _SHORT_ROW):
        return None
    return layout, rows, offsets_of(np.fromiter(map(_elements_of, layouts), np.int64) // rows)


def _joined_tiling(layouts: tuple[Layout, ...], axis: int, stacked: bool) -> Tiling:
    distinct = dict.fromkeys(layouts)
    _check_fit(layouts, None if stacked else axis)
    tiling = _leading(distinct).tiling
    if stacked:
        as_shape([*layouts[0].shape, len(layouts)])
        return (*tiling[:axis], *make_tiling(1, [len(layouts)]), *tiling[axis:])
    axes = {layout: layout.tiling[axis] for layout in distinct}
    joined = _joined_axis(list(map(axes.__getitem__, layouts)), axes.values())
    return (*tiling[:axis], joined, *tiling[axis + 1 :])


_dense_tiling = lru_cache(maxsize=64)(_joined_tiling)  # sparse layouts are too large to keep


def _leading(layouts: Collection[Layout]) -> Layout:
    return next((layout for layout in layouts if layout.sparse), next(iter(layouts)))


def _check_fit(parts: Sequence[Array] | Sequence[Layout], axis: int | None) -> None:
    first = parts[0].shape
    for shape in dict.fromkeys(shapes := list(map(_shape_of, parts))):
        pairs = enumerate(zip(shape, first, strict=False))
        if len(shape) != len(first) or any(m != n and place != axis for place, (m, n) in pairs):
            rule = "be equal" if axis is None else f"differ only along axis {axis}"
            raise InvalidError(
                f"array {shapes.index(shape)} has shape {shape} and array 0 has {first}, "
                f"but they must {rule}"
            )


def _joined_axis(axes: Sequence[Axis], distinct: Collection[Axis]) -> Axis:
    """Charges stay if all are of one group, and so does a space that only one of the axes names."""
    sizes = np.fromiter(chain.from_iterable(map(_sizes_of, axes)), np.int64)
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
