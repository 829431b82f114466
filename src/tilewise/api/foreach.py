"""A user's function over the tiles, or over the elements, of one or more arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from tilewise.api.nested_foreach import foreach_element
from tilewise.api.resident import (
    as_resident,
    boxes_of,
    check_cast,
    elements_of,
    owned_by,
    visiting,
)
from tilewise.api.shaping.arguments import check_devices, require_array
from tilewise.arrays.array import Array, holding, nested_of
from tilewise.dtypes import DType, as_dtype, promote
from tilewise.errors import InvalidError, within_limits
from tilewise.passes.conserve import result_rule
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor, allocate, allocate_as_placed
from tilewise.structure.layout import Layout, dense_layout, sparse_layout, tile_numbers
from tilewise.structure.owners import holders
from tilewise.structure.pattern import Pattern, intersection, union
from tilewise.tensors import convert
from tilewise.tensors.local import Index, from_everyone
from tilewise.tensors.scatter import positions_in
from tilewise.tensors.stores import home_of, overwrite

Which: TypeAlias = Literal["union", "intersection"]

# Elements for which map_indexed lists the positions at a time.
_CHUNK = 2**20


@within_limits("foreach")
def foreach(
    function: Callable[..., Any],
    *arrays: Array,
    pattern: Which = "union",
    index: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Make the array whose tiles are ``function(a, b, …)`` of the tiles of other arrays.

    Args:
        function: It gets NumPy arrays on the host and CuPy arrays on a GPU, and each rank takes its
            own tiles. It returns a tile of the same shape, or None for zeros.
        *arrays: The operands. The result is tiled as the first is.
        pattern: ``"union"`` visits the tiles that any operand stores, with zeros for absent ones.
            ``"intersection"`` visits those that all operands store.
        index: Whether the function gets the tile's index as its first argument.
        dtype: The type of the result; by default that of the tiles that the function returns.

    Examples:
        >>> A = tw.asarray([1.0, 2.0, 3.0, 4.0], tiles=2)
        >>> tw.foreach(lambda tile: tile[::-1], A).tolist()
        [2.0, 1.0, 4.0, 3.0]
    """
    _check(function, arrays, pattern)
    if any(map(nested_of, arrays)):
        return foreach_element(function, arrays, pattern == "union", index, dtype)
    tensors = _tensors(arrays)
    tensors = _aligned(tensors, _layout(tensors, pattern))
    first, results = tensors[0], []
    with visiting(first, "foreach") as library:
        for numbers, tiles in _tiles(tensors, first.layout.tiles()):
            value = function(numbers, *tiles) if index else function(*tiles)
            results.append(
                value if value is None else _tile(value, tiles[0], numbers, library).copy()
            )
    result = _result(tensors, results, dtype)
    with visiting(result, "foreach"):
        for (_, tile), value in zip(boxes_of(result, first.layout.tiles()), results, strict=True):
            tile[...] = 0 if value is None else value
    layout = result.layout
    return holding(convert.without_zeros(result, layout.tiling) if layout.sparse else result)


@within_limits("foreach_inplace")
def foreach_inplace(
    function: Callable[..., Any],
    target: Array,
    *others: Array,
    pattern: Which = "union",
    index: bool = False,
) -> None:
    """Change an array tile by tile. If the function raises an error, the array stays as it was.

    Args:
        function: As in ``foreach``, but it changes its first tile or returns a new value for it.
        target: The array to change, whose tile comes first.
        *others: Further operands.
        pattern: Which tiles to visit, as in ``foreach``.
        index: Whether the function gets the tile's index as its first argument.

    Examples:
        >>> A = tw.ones(4, tiles=2)
        >>> tw.foreach_inplace(lambda index, tile: index[0] * tile, A, index=True)
        >>> A.tolist()
        [0.0, 0.0, 1.0, 1.0]
    """
    arrays = (target, *others)
    _check(function, arrays, pattern)
    if any(map(nested_of, arrays)):
        changed = foreach_element(function, arrays, pattern == "union", index, None, in_place=True)
        target._store(changed._value, 0.0)
        return
    tensors = _tensors(arrays)
    visited, own = _layout(tensors, pattern), tensors[0].layout
    kept = union([visited.blocks.pattern, own.blocks.pattern], dict(enumerate(own.shape)))
    tensors = _aligned(tensors, _with_pattern(own, kept if own.sparse else None))
    with visiting(tensors[0], "foreach_inplace") as library:
        for numbers, tiles in _tiles(tensors, visited.tiles()):
            value = function(numbers, *tiles) if index else function(*tiles)
            if value is not None:
                value = _tile(value, tiles[0], numbers, library)
                check_cast(as_dtype(value.dtype), target.dtype)
                tiles[0][...] = value
    names = convert.identity(target.ndim).names
    with options(threshold=0):
        target._evaluate(names, holding(tensors[0])._indexed(names))


@within_limits("map_indexed")
def map_indexed(
    function: Callable[..., Any],
    *arrays: Array,
    pattern: Which = "union",
    dtype: DTypeLike | None = None,
) -> Array:
    """Make the array that has ``function((i, j, …), a, b, …)`` at each visited element.

    Args:
        function: It gets positions and values as vectors of one length, from many tiles at a time
            and in no fixed order.
        *arrays: The operands. The result is tiled as the first is.
        pattern: Which tiles to visit, as in ``foreach``.
        dtype: The type of the result; by default that of the function's values.

    Examples:
        >>> tw.map_indexed(lambda at, x: x + at[0], tw.ones(3)).tolist()
        [1.0, 2.0, 3.0]
    """
    _check(function, arrays, pattern)
    tensors = _tensors(arrays)
    tensors = _aligned(tensors, _layout(tensors, pattern))
    first, results = tensors[0], []
    with visiting(first, "map_indexed") as library:
        for span, position in positions_in(first, _CHUNK, library):
            values = [elements_of(tensor)[span] for tensor in tensors]
            value = as_resident(function(position, *values), library)
            if value.shape not in ((), values[0].shape):
                raise InvalidError(
                    f"the function gave shape {value.shape} for {len(values[0]):,} positions"
                )
            results.append(value.copy())
    result = _result(tensors, results, dtype)
    with visiting(result, "map_indexed"):
        for number, value in enumerate(results):
            elements_of(result)[number * _CHUNK : (number + 1) * _CHUNK] = value
    return holding(result)


def _check(function: Any, arrays: Sequence[Array], pattern: Any) -> None:
    if not callable(function) or not arrays:
        raise InvalidError("this takes a function, and then one or more arrays")
    if not isinstance(pattern, str) or pattern not in ("union", "intersection"):
        raise InvalidError(f'pattern is "union" or "intersection", not {pattern!r}')
    for position, array in enumerate(arrays):
        if require_array(array, "a function over tiles").shape != arrays[0].shape:
            raise InvalidError(
                f"array {position} has shape {array.shape}, but array 0 has {arrays[0].shape}"
            )
    check_devices(arrays)


def _tensors(arrays: Sequence[Array]) -> list[Tensor]:
    return [array._contents() for array in arrays]


def _layout(tensors: Sequence[Tensor], which: Which) -> Layout:
    """Of the tiles that are visited."""
    first, patterns = tensors[0].layout, [tensor.layout.blocks.pattern for tensor in tensors]
    if not (all if which == "union" else any)(tensor.layout.sparse for tensor in tensors):
        return _with_pattern(first, None)
    shape = dict(enumerate(first.shape))
    return _with_pattern(
        first, union(patterns, shape) if which == "union" else intersection(patterns)
    )


def _with_pattern(first: Layout, pattern: Pattern | None) -> Layout:
    if pattern is None:
        return dense_layout(first.tiling)
    return sparse_layout(first.tiling, pattern, result_rule(first, None, pattern))


def _aligned(tensors: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Copies with one layout and one set of owners, the first's if it has that pattern."""
    first, home = tensors[0], home_of(tensors, layout.tiling)
    if first.spread is not None and layout.same_pattern(first.layout):
        owners = holders(first.layout.blocks.locate(layout.tiles()).offsets)
        model = owned_by(owners, first.backend, layout, first.dtype, home)
    else:
        model = allocate(first.backend, layout, first.dtype, home)
    copies = [model, *(_beside(model, tensor.dtype) for tensor in tensors[1:])]
    for copy, tensor in zip(copies, tensors, strict=True):
        overwrite(copy, tensor)
    return copies


def _beside(model: Tensor, dtype: DType) -> Tensor:
    if model.home is None:
        return allocate(model.backend, model.layout, dtype)
    return allocate_as_placed(model.backend, model.layout, dtype, model.home)


def _result(tensors: Sequence[Tensor], results: Sequence[Any], dtype: DTypeLike | None) -> Tensor:
    model, given = tensors[0], {tensor.dtype for tensor in tensors}
    own = {as_dtype(value.dtype) for value in results if value is not None}
    found = set().union(*from_everyone(model.home, own))
    wanted = promote(found or given) if dtype is None else as_dtype(dtype)
    if found:
        check_cast(promote(found), wanted)
    return _beside(model, wanted)


def _tiles(tensors: Sequence[Tensor], tiles: Pattern) -> Iterator[tuple[Index, list[Any]]]:
    first = tensors[0]
    own = first.held(first.layout.blocks.locate(tiles)).pattern
    numbers = map(tuple, tile_numbers(own, first.layout.tiling).tolist())
    for index, *boxes in zip(numbers, *(boxes_of(tensor, own) for tensor in tensors), strict=True):
        yield index, [view for _, view in boxes]


def _tile(value: Any, tile: Any, index: Index, library: Any) -> Any:
    value = as_resident(value, library)
    if value.shape != tile.shape:
        raise InvalidError(
            f"tile {index} has shape {tile.shape}, but the function gave {value.shape}"
        )
    return value
