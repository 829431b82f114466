"""A user's function over the elements of nested arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from tilewise.api.nested import from_elements, inner_shapes, owners_of
from tilewise.api.resident import as_resident, boxes_of, check_cast, owned_by, visiting
from tilewise.arrays.array import Array, nested_of
from tilewise.dtypes import DType, as_dtype, promote
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Home, Tensor
from tilewise.storage.nested.storage import Nested
from tilewise.structure.layout import packed_layout
from tilewise.structure.owners import holders
from tilewise.tensors.local import Index
from tilewise.tensors.stores import home_of, overwrite


def foreach_element(
    function: Callable[..., Any],
    arrays: Sequence[Array],
    any_suffices: bool,
    index: bool,
    dtype: DTypeLike | None,
    in_place: bool = False,
) -> Array:
    """An absent element is None, and the function may return any shape, or None for no element."""
    storages = [own for own in map(nested_of, arrays) if own is not None]
    if len(storages) < len(arrays):
        raise InvalidError("foreach takes either plain arrays or nested ones, but not both")
    first, shapes = storages[0], list(map(inner_shapes, arrays))
    positions = sorted(set().union(*shapes))
    home = home_of([own.tensor for own in storages], ())
    owners = _owners(storages, positions)
    tensors = [_copied(own, owners, home) for own in storages]
    results: dict[Index, Any] = {}
    with visiting(tensors[0], "foreach") as library:
        held = [_elements(tensor, first.shapes.outer) for tensor in tensors]
        for position in (p for p in positions if home is None or owners[p] == home.comm.rank):
            elements = [
                _element(tiles, own, position, library, tensor.dtype)
                for tiles, own, tensor in zip(held, shapes, tensors, strict=True)
            ]
            value = None
            if any_suffices or all(position in own for own in shapes):
                value = function(position, *elements) if index else function(*elements)
            value = elements[0] if value is None and in_place else value
            if value is not None:
                results[position] = as_resident(value, library).copy()
                if in_place or dtype is not None:
                    wanted = first.dtype if in_place else as_dtype(dtype)
                    check_cast(as_dtype(results[position].dtype), wanted)
    dtype = first.dtype if in_place else dtype
    return from_elements(
        results,
        first.shapes.shape,
        dtype,
        first.backend,
        home,
        True,
        first.shapes.inner,
        promote(tensor.dtype for tensor in tensors),
    )


def _element(
    tiles: Mapping[Index, Any], shapes: Mapping[Index, Index], at: Index, library: Any, dtype: DType
) -> Any:
    """An element that is empty has a shape, but no tile."""
    return library.zeros(shapes[at], dtype) if at in shapes and at not in tiles else tiles.get(at)


def _owners(storages: Sequence[Nested], positions: Sequence[Index]) -> dict[Index, int]:
    """The rank that holds the element of the first array that has one."""
    owners = dict.fromkeys(positions, 0)
    for own in reversed(storages):
        if own.tensor.spread is not None:
            tiles = own.tensor.layout.blocks.locate(own.tensor.layout.tiles())
            corners = map(tuple, tiles.pattern.starts[:, : own.shapes.outer].tolist())
            owners.update(zip(corners, holders(tiles.offsets).tolist(), strict=True))
    return owners


def _copied(own: Nested, owners: Mapping[Index, int], home: Home | None) -> Tensor:
    layout = packed_layout(own.tensor.layout)
    copy = owned_by(
        owners_of(layout, own.shapes.outer, owners), own.backend, layout, own.dtype, home
    )
    overwrite(copy, own.tensor)
    return copy


def _elements(tensor: Tensor, outer: int) -> dict[Index, Any]:
    tiles = boxes_of(tensor, tensor.layout.tiles())
    return {corner[:outer]: tile[(0,) * outer + (...,)] for corner, tile in tiles}
