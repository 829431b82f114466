"""Transposition, broadcasting and reshaping, as NumPy has them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from tilewise.api.shaping.arguments import axis_numbers, by_entries, require_array
from tilewise.arrays.array import Array, holding, nested_of
from tilewise.arrays.live import view_on
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import allocate_like
from tilewise.storage.compressed import slices
from tilewise.structure.axis import (
    Axis,
    TileSpec,
    Tiling,
    as_integer,
    as_shape,
    default_tiling,
    make_tiling,
)
from tilewise.structure.blocks import row_major
from tilewise.structure.layout import Layout, dense_layout
from tilewise.structure.regroup import matching_axes
from tilewise.structure.signs import of_permutation
from tilewise.structure.views import Broadcast, Reshaped, Transposed, refined
from tilewise.tensors import convert
from tilewise.tensors.signs import with_signs
from tilewise.tensors.stores import sealed, through


def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    """A view whose axis ``n`` is axis ``axes[n]`` of ``a``; by default the axes are reversed.

    Fermionic legs that change their order give signs, so the result is then a read-only copy.
    """
    structure = require_array(a, "transpose")._structure
    ndim = len(structure.shape)
    order = tuple(reversed(range(ndim))) if axes is None else axis_numbers(axes, ndim)
    if len(order) != ndim:
        raise InvalidError(f"axes {order} must name each of the array's {ndim} axes")
    if structure.is_graded and a.rule and (pairs := of_permutation(a.rule, order)):
        return holding(sealed(through(with_signs(a._contents(), pairs), Transposed(order))))
    return view_on(a, Transposed(order))


def broadcast_to(a: Array, shape: int | Sequence[int]) -> Array:
    """A read-only view that repeats ``a`` along new leading axes and along those of extent 1."""
    own, wanted = require_array(a, "broadcast_to").shape, as_shape(shape)
    pairs = zip(reversed(own), reversed(wanted), strict=False)
    if len(own) > len(wanted) or any(old not in (1, new) for old, new in pairs):
        raise InvalidError(f"shape {own} cannot be broadcast to {wanted}")
    return view_on(a, Broadcast(wanted))


@within_limits("reshape")
def reshape(
    a: Array, shape: int | Sequence[int], *, tiles: TileSpec = None, copy: bool | None = True
) -> Array:
    """The same elements in row-major order under another shape, in which one extent may be -1.

    By default an axis that is neither joined nor divided keeps its tiles. The others of a sparse
    array get the largest tiles that store no more elements than ``a`` does, which can be small:
    ``fuse_axes`` keeps tiles whole. ``copy=False`` gives a view or raises, and None gives one if it
    can. That takes a dense array in one piece, with strides that allow it.
    """
    old = require_array(a, "reshape").shape
    extents = _completed(shape, old)
    if not copy and tiles is None and extents == old and not nested_of(a):
        return view_on(a, Transposed(tuple(range(len(old)))))
    may_list = extents and tiles is None and copy is not False
    if may_list and (own := by_entries(a)):
        return holding(own.holding(slices.reshaped(own.entries, extents)))
    source = a._contents()
    layout = source.layout
    kept, tiling = _default_tiles(layout, extents)
    if layout.is_graded and _fermionic(kept.values()) != _fermionic(layout.tiling):
        raise InvalidError(
            "reshape cannot join or divide fermionic legs; use fuse_axes or split_axis"
        )
    if tiles is not None:
        tiling = make_tiling(tiles, extents, layout.sparse)
    if not copy and a._storage is None and _reshapes_in_place(layout, extents):
        return view_on(a, Reshaped(tiling))
    if copy is False:
        raise InvalidError(f"copy=False, but shape {extents} is no view of this array's memory")
    if not layout.sparse:
        # A packed result has a view of any shape, whatever the strides of the source.
        result = allocate_like(source, dense_layout(tiling), source.dtype)
        convert.write(through(result, Reshaped(layout.tiling)), source)
        return holding(result)
    whole = tuple(kept.get(n) or Axis([extent]) for n, extent in enumerate(extents))
    view = through(source, Reshaped(whole))
    if tiles is None:
        tiling = tuple(map(refined, whole, view.layout.blocks.pattern.coarsened().cuts))
    return holding(convert.converted(view, tiling=tiling))


def _fermionic(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.fermionic]


def _completed(shape: Any, old: tuple[int, ...]) -> tuple[int, ...]:
    is_list = type(shape) is tuple or (type(shape) is not int and np.iterable(shape))
    return _completed_numbers(
        old, *[as_integer(n, "an extent") for n in (shape if is_list else [shape])]
    )


@lru_cache(maxsize=256)
def _completed_numbers(old: tuple[int, ...], *given: int) -> tuple[int, ...]:
    known, size = prod(as_shape([n for n in given if n != -1])), prod(old)
    extents = [size // known if n == -1 and known else n for n in given]
    if given.count(-1) > 1 or -1 in extents or prod(extents) != size:
        raise InvalidError(f"an array of shape {old} cannot take the shape {given}")
    return as_shape(extents)


@lru_cache(maxsize=64)
def _default_tiles(layout: Layout, shape: tuple[int, ...]) -> tuple[dict[int, Axis], Tiling]:
    """The axes that are neither joined nor divided, by their new numbers; and all the new axes."""
    groups = matching_axes(layout.shape, shape) if prod(shape) else ()
    kept = {new[0]: layout.tiling[old[0]] for old, new in groups if len(old) == len(new) == 1}
    return kept, tuple(map(kept.get, range(len(shape)), default_tiling(shape)))


@lru_cache(maxsize=64)
def _reshapes_in_place(layout: Layout, shape: tuple[int, ...]) -> bool:
    if (box := layout.strided) and box[1] == row_major(layout.shape):
        return True
    old, blocks = layout.shape, layout.blocks
    if layout.sparse or len(blocks.pattern) != 1:
        return not layout.sparse and not prod(shape)
    strides = blocks.strides[0].tolist()
    return all(
        strides[outer] == strides[inner] * old[inner]
        for group, _ in matching_axes(old, shape)
        for outer, inner in pairwise(group)
    )
