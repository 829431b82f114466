"""Nested arrays from the user's elements."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import on_host
from tilewise.api.creation import Shape
from tilewise.api.resident import boxes_of, owned_by, visiting
from tilewise.arrays.array import Array, holding, nested_of, warn_if_imaginary_is_lost
from tilewise.arrays.expression import Expression, as_expression
from tilewise.compute.backend import Backend
from tilewise.dtypes import FLOAT64, DType, as_dtype, promote
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import INNER, Form, Names
from tilewise.runtime.tensor import Home, allocate
from tilewise.storage.nested.shapes import Shapes
from tilewise.storage.nested.storage import Nested
from tilewise.structure.axis import as_integer, as_shape
from tilewise.structure.layout import Layout
from tilewise.structure.rows import Ints
from tilewise.tensors.convert import identity
from tilewise.tensors.local import Index, agreed_tiles, from_everyone, home_for, together
from tilewise.tensors.scatter import backend_for, host_for


@within_limits("nested")
def nested(
    elements: Mapping[Any, Any] | np.ndarray,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    local: bool = False,
) -> Array:
    """Make a tensor of tensors, whose indices are written as in ``T["i,j;a,b"]``.

    Args:
        elements: A mapping from outer positions to arrays, or a NumPy array of objects with None
            for an absent element. All elements have one rank, but their extents may differ.
        shape: The outer shape; by default the smallest that holds the positions.
        dtype: The type of the numbers; by default that of the elements.
        device: Where the array lives; by default the ``device`` option decides.
        local: Whether each rank gives only its own elements.

    Examples:
        >>> T = tw.nested({0: np.ones(2), 1: np.ones(3)})
        >>> (T["i;a"] * T["i;a"]).evaluate("i").tolist()
        [2.0, 3.0]
    """
    if isinstance(elements, np.ndarray) and elements.dtype == object:
        shape = elements.shape if shape is None else shape
        elements = dict(np.ndenumerate(elements))
    if not isinstance(elements, Mapping):
        raise InvalidError("nested takes a mapping from positions to arrays, or an object array")
    backend, home = backend_for(device), home_for()
    wanted = None if dtype is None else as_dtype(dtype)
    with together(home, "nested"):
        given = {_position(k): on_host(x, wanted) for k, x in elements.items() if x is not None}
        if len(given) < sum(x is not None for x in elements.values()):
            raise InvalidError("an element is given twice")
    given = agreed_tiles(None if local else home, given)
    array = from_elements(given, shape, dtype, host_for(backend), home, local)
    return array if backend.on_host else array.to_device(backend.device)


def from_elements(
    given: Mapping[Index, Any],
    shape: Shape | None,
    dtype: DTypeLike | None,
    backend: Backend,
    home: Home | None,
    local: bool,
    inner: int | None = None,
    usual: DType = FLOAT64,
) -> Array:
    """From arrays of the back end's library; of none, ``inner`` and ``usual`` are rank and type."""
    own = [(position, x.shape, as_dtype(x.dtype)) for position, x in given.items()]
    each = from_everyone(home, own) if local else [own]
    shapes = _checked_shapes([row[:2] for rows in each for row in rows], shape, inner)
    usual = usual if dtype is None else as_dtype(dtype)
    types = {row[2] for rows in each for row in rows} or {usual}
    wanted, layout = promote(types) if dtype is None else as_dtype(dtype), shapes.layout()
    warn_if_imaginary_is_lost(promote(types), wanted)
    if local:
        owners = {row[0]: rank for rank, rows in enumerate(each) for row in rows}
        tensor = owned_by(owners_of(layout, shapes.outer, owners), backend, layout, wanted, home)
    else:
        tensor = allocate(backend, layout, wanted, home)
    with visiting(tensor, "nested"):
        for corner, tile in boxes_of(tensor, layout.tiles()):
            value = given[corner[: shapes.outer]]
            tile[...] = value.real if wanted.kind not in "cb" else value
    return holding(Nested(tensor, shapes))


def owners_of(layout: Layout, outer: int, owners: Mapping[Index, int]) -> Ints:
    """For each row of ``layout.tiles()``, from the owner of each outer position."""
    return np.array(
        [owners[tuple(row)] for row in layout.tiles().starts[:, :outer].tolist()], np.int64
    )


def inner_shapes(a: Array) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Return the shape of each element of a nested array, by its outer position.

    Args:
        a: A nested array.

    Examples:
        >>> tw.inner_shapes(tw.nested({0: np.ones(2), 1: np.ones(3)}))
        {(0,): (2,), (1,): (3,)}
    """
    own = nested_of(a) if isinstance(a, Array) else None
    if own is None:
        raise InvalidError("inner_shapes takes a nested array")
    outer = own.shapes.outer
    return {tuple(row[:outer]): tuple(row[outer:]) for row in own.shapes.table().tolist()}


def _checked_shapes(
    listed: list[tuple[Index, Index]], shape: Shape | None, inner: int | None
) -> Shapes:
    """From each element's position and shape."""
    if not listed and inner is not None:
        return Shapes.listed(np.zeros((0, len(as_shape(shape)) + inner), np.int64), as_shape(shape))
    if not listed:
        raise InvalidError("a nested array needs an element, which tells its inner rank")
    (first, first_shape), seen = listed[0], set()
    for position, extents in listed:
        if (len(position), len(extents)) != (len(first), len(first_shape)):
            raise InvalidError(
                f"element {position} has shape {extents}, but element {first} has {first_shape}: "
                "all positions need one length, and all elements one rank"
            )
        if position in seen:
            raise InvalidError(f"element {position} is given twice")
        seen.add(position)
    as_shape([1] * (len(first) + len(first_shape)))
    least = as_shape(max(column) + 1 for column in zip(*seen, strict=True))
    extents = least if shape is None else as_shape(shape)
    if len(extents) != len(least) or any(map(int.__gt__, least, extents)):
        raise InvalidError(f"the elements' positions need the shape {least} or more, not {extents}")
    rows = [position + extents for position, extents in listed]
    return Shapes.listed(np.array(rows, np.int64), extents)


def _position(key: Any) -> tuple[int, ...]:
    position = tuple(
        as_integer(n, "a position") for n in (key if isinstance(key, tuple) else [key])
    )
    if min(position, default=0) < 0:
        raise InvalidError(f"element {position} has a negative position")
    return position


def with_inner_names(terms: Sequence[Expression], left: Names) -> tuple[list[Expression], Names]:
    """For NumPy's elementwise functions, whose operands come with their outer names alone."""
    storages = [nested_of(term._arrays[0]) if term._arrays else None for term in terms]
    ranks = sorted({own.shapes.inner for own in storages if own is not None})
    if len(ranks) > 1:
        raise InvalidError(f"elements of {ranks[0]} and of {ranks[1]} axes cannot be combined")
    inner = (INNER, *(f"a{axis}" for axis in range(ranks[0])))
    named = [
        Expression(Form("operand", (), (*term._form.names, *inner)), term._arrays) if own else term
        for term, own in zip(terms, storages, strict=True)
    ]
    return named, (*left, *inner)


def filled(array: Array, value: Any) -> Array:
    """The nested array, with this number throughout each of its elements."""
    outer = identity(array.ndim).names
    array._evaluate(with_inner_names([array._indexed(outer)], outer)[1], as_expression(value))
    return array
