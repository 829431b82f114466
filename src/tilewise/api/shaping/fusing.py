"""Axes fused tile by tile, which keeps each tile whole, and split again."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from operator import xor

import numpy as np

from tilewise.api.shaping.arguments import axis_number, axis_numbers, require_array
from tilewise.arrays.array import Array, holding
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor, allocate_like
from tilewise.storage.symmetric.rearrange import Arranged
from tilewise.storage.symmetric.storage import packed
from tilewise.structure.axis import Axis, as_shape, cuts_of
from tilewise.structure.fusion import fused_axis, fused_tiles, fusing_signs
from tilewise.structure.layout import Layout, dense_layout, sparse_layout
from tilewise.structure.permutations import Group, exchange, product_of
from tilewise.structure.rule import Rule
from tilewise.structure.signs import Exchanges, of_contraction, of_permutation
from tilewise.structure.views import Transposed, Unfused
from tilewise.tensors import convert
from tilewise.tensors.signs import with_signs
from tilewise.tensors.stores import overwrite, through


@within_limits("fuse_axes")
def fuse_axes(a: Array, *groups: Sequence[int]) -> Array:
    """Copy an array, with each group of axes joined into one axis, tile by tile.

    The new axis has a tile for each tuple of the group's tiles. Both the tiles and the elements
    within a tile are in row-major order. So stored tiles stay whole, but the order of the elements
    differs from that of ``reshape``, unless all axes but the first have a single tile. Charges add,
    each with its sign in the array's rule relative to the first axis of the group.

    Args:
        a: The array.
        *groups: The numbers of the axes to join. The new axis takes the place of the first.

    Examples:
        >>> A = tw.asarray([[0.0, 1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0]], tiles=2)
        >>> tw.fuse_axes(A, (0, 1)).tolist()
        [0.0, 1.0, 4.0, 5.0, 2.0, 3.0, 6.0, 7.0]
    """
    source = require_array(a, "fuse_axes")._contents()
    layout, ndim = source.layout, a.ndim
    members = [axis_numbers(group, ndim) for group in groups]
    if not all(members) or not all(map(np.iterable, groups)):
        raise InvalidError("fuse_axes takes groups of axes, as in fuse_axes(A, (0, 1), (2, 3))")
    taken = axis_numbers([axis for group in members for axis in group], ndim)
    members = sorted([*members, *((axis,) for axis in range(ndim) if axis not in taken)])
    parts = [tuple(layout.tiling[axis] for axis in group) for group in members]
    result = view = allocate_like(source, _fused_layout(layout, tuple(members)), source.dtype)
    for position, axes in reversed(list(enumerate(parts))):
        view = through(view, Unfused(position, axes)) if len(axes) > 1 else view
    order = tuple(axis for group in members for axis in group)
    if layout.rule and layout.is_graded:
        signs = of_permutation(layout.rule, order)
        source = with_signs(
            source, reduce(xor, [_of_fusing(layout.rule, g) for g in members], signs)
        )
    overwrite(view, through(source, Transposed(order)))
    return _with_symmetry(result, _fused_group(a._group, members))


@within_limits("split_axis")
def split_axis(a: Array, axis: int, parts: Sequence[Axis | Sequence[int]]) -> Array:
    """Copy an array, with an axis that ``fuse_axes`` made split into its parts again.

    Args:
        a: The array.
        axis: The number of the axis to split.
        parts: The axes that were fused, each as an ``Axis`` or a list of tile sizes.

    Examples:
        >>> A = tw.ones((2, 4), tiles=2)
        >>> tw.split_axis(tw.fuse_axes(A, (0, 1)), 0, A.axes).shape
        (2, 4)
    """
    source = require_array(a, "split_axis")._contents()
    number, tiling = axis_number(axis, a.ndim), source.layout.tiling
    if not np.iterable(parts) or not (given := list(parts)):
        raise InvalidError("split_axis takes the axes that were fused, as in A.axes[0:2]")
    axes = tuple(part if isinstance(part, Axis) else Axis(part) for part in given)
    extents = tuple(part.extent for part in axes)
    as_shape([*a.shape[:number], *extents, *a.shape[number + 1 :]])
    if prod(extents) != a.shape[number]:
        raise InvalidError(
            f"axis {number} has extent {a.shape[number]}, so it cannot be split into {extents}"
        )
    fused = fused_axis(axes)
    if not np.array_equal(cuts_of(fused), cuts_of(tiling[number])):
        source = convert.converted(source, tiling=(*tiling[:number], fused, *tiling[number + 1 :]))
    view = through(source, Unfused(number, axes))
    if source.layout.is_graded:
        if view.layout.rule is None:
            raise InvalidError(f"the fermionic axis {number} was not fused from these parts")
        if pairs := _of_fusing(view.layout.rule, range(number, number + len(axes))):
            return holding(with_signs(view, pairs))
    result, group = convert.converted(view), a._group
    if group:
        others = [n for n in range(a.ndim) if n != number]
        places = [n + (len(axes) - 1) * (n > number) for n in others]
        group = product_of(len(result.layout.shape), [(places, group.on(others))])
    return _with_symmetry(result, group)


def _with_symmetry(values: Tensor, group: Group) -> Array:
    return holding(packed(Arranged.plain(values), group, values.layout.rule) if group else values)


def _fused_group(group: Group, members: Sequence[tuple[int, ...]]) -> Group:
    """From the permutations that send each group of axes to another, in its order."""
    if not group:
        return group
    alone = [own[0] for own in members if len(own) == 1]
    pairs = (pair for pair in itertools.combinations(members, 2) if len({*map(len, pair)}) == 1)
    orders = [exchange(*pair, group.degree) for pair in pairs]
    orders += [x for x, _ in (*group.generators, *group.on(alone).placed(alone, group.degree))]
    kept = []
    for order in filter(group.sign_of, orders):
        images = [tuple(order[axis] for axis in own) for own in members]
        if set(images) == set(members):
            kept.append((tuple(map(members.index, images)), group.sign_of(order)))
    return Group(len(members)).joined(*kept) or Group(len(members))


def _of_fusing(rule: Rule, group: Sequence[int]) -> Exchanges:
    """A fused bra takes in the signs that summing its legs one by one would give."""
    legs = [axis for axis in group if rule.signs[axis]]
    return of_contraction(rule, legs) if legs and rule.signs[legs[0]] < 0 else frozenset()


@lru_cache(maxsize=16)
def _fused_layout(layout: Layout, groups: tuple[tuple[int, ...], ...]) -> Layout:
    ruled = layout.rule.signs if layout.rule else [0] * len(layout.shape)
    tiling, signs = [], []
    for group in groups:
        parts = [layout.tiling[axis] for axis in group]
        sign, relative = fusing_signs(parts, [ruled[axis] for axis in group])
        tiling.append(fused_axis(parts, relative) if len(parts) > 1 else parts[0])
        signs.append(sign)
    if not layout.sparse:
        return dense_layout(tuple(tiling))
    rule = layout.rule and Rule(signs, layout.rule.total)
    return sparse_layout(tuple(tiling), fused_tiles(layout.tiles(), groups, tiling), rule)
