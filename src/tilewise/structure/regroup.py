"""Blocks under another arrangement of their axes, in NumPy's element order."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.structure.axis import MAX_EXTENT
from tilewise.structure.blocks import UNUSED, Blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, check_boxes, sorted_union, spread


def arranged(blocks: Blocks, labels: Sequence[int], shape: Sequence[int]) -> Blocks:
    """Axis ``n`` becomes axis ``labels[n]`` of ``shape``, or goes if that is ``UNUSED``. The other
    axes of ``shape`` repeat the elements."""
    named = blocks.labelled(labels)
    pattern = named.pattern.arranged(dict(enumerate(shape)))
    strides = np.zeros_like(pattern.coords)
    strides[:, list(named.pattern.indices)] = named.strides[: len(pattern)]
    return Blocks(pattern, named.offsets[: len(pattern)], strides)


def matching_axes(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest groups of axes that hold the same elements in two shapes, neither of them
    empty. Axes of extent 1 are in no group."""
    sources, targets = ([n for n, extent in enumerate(s) if extent > 1] for s in (old, new))
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while excess := prod(old[n] for n in left) - prod(new[n] for n in right):
            group, rest = (right, targets) if excess > 0 else (left, sources)
            group.append(rest.pop(0))
        yield left, right


def reshaped(blocks: Blocks, shape: Sequence[int]) -> Blocks:
    """The same elements in row-major order under ``shape``, in as many boxes as that takes."""
    old = list(blocks.pattern.shape.values())
    if not prod(shape):
        return Blocks.packed(Pattern.full(dict(enumerate(shape))))
    long = [n for n, extent in enumerate(old) if extent > 1]
    labels = [long.index(n) if n in long else UNUSED for n in range(len(old))]
    blocks, column = blocks.labelled(labels), 0
    for sources, targets in matching_axes(old, shape):
        for position in reversed(range(len(sources) - 1)):
            blocks = _merged(blocks, column + position)
        for target in reversed(targets[1:]):
            blocks = _divided(blocks, column, shape[target])
        column += len(targets)
    return arranged(blocks, [n for n, extent in enumerate(shape) if extent > 1], shape)


def _merged(blocks: Blocks, column: int) -> Blocks:
    """One axis in place of this one and the next. A box whose rows lie apart gives one a row."""
    pattern, pair = blocks.pattern, slice(column, column + 2)
    (height, width), (down, along) = pattern.extents[:, pair].T, blocks.strides[:, pair].T
    outer, inner = pattern.cuts[pair]
    length, rows = int(inner[-1]), np.arange(len(pattern))
    if int(outer[-1]) * length > MAX_EXTENT:
        raise TooLargeError(f"reshaping would join axes into one of over {MAX_EXTENT:,} elements")
    if len(inner) == 2 and ((down == length * along) | (height == 1)).all():
        cuts, segments = outer * length, pattern.coords[:, column]
        return with_columns(blocks, rows, pair, [cuts], segments[:, None], along[:, None])
    check_boxes(height)
    rows, within = spread(np.zeros_like(height), height)
    top, left = pattern.starts[:, pair][rows].T
    starts = (top + within) * length + left
    cuts = sorted_union(np.array([0, outer[-1] * length]), starts, starts + width[rows])
    segments = np.searchsorted(cuts, starts)
    merged = with_columns(blocks, rows, pair, [cuts], segments[:, None], along[rows, None])
    return Blocks(merged.pattern, merged.offsets + within * down[rows], merged.strides)


def _divided(blocks: Blocks, column: int, length: int) -> Blocks:
    """Two axes in place of one, the second of them ``length`` long."""
    flat = blocks.pattern.cuts[column]
    outer = sorted_union(flat // length, -(-flat // length))
    inner = sorted_union(flat % length, np.array([length]))
    # On this grid a box is either whole rows or part of one.
    blocks = blocks.locate(blocks.pattern.regrid({column: sorted_union(flat, outer * length)})[0])
    top, left = np.divmod(blocks.pattern.starts[:, column], length)
    right = np.minimum(left + blocks.pattern.extents[:, column], length)
    first = np.searchsorted(inner, left)
    counts = np.searchsorted(inner, right) - first
    check_boxes(counts)
    rows, segments = spread(first, counts)
    along = blocks.strides[rows, column]
    coords = np.stack([np.searchsorted(outer, top)[rows], segments], axis=1)
    strides = np.stack([along * length, along], axis=1)
    result = with_columns(blocks, rows, slice(column, column + 1), [outer, inner], coords, strides)
    return Blocks(
        result.pattern, result.offsets + (inner[segments] - left[rows]) * along, result.strides
    )


def with_columns(
    blocks: Blocks,
    rows: Ints | slice,
    old: slice,
    cuts: Sequence[Ints],
    coords: Ints,
    strides: Ints,
) -> Blocks:
    """Some rows of the blocks, with new axes in place of the ``old`` ones."""

    def spliced(table: Ints, middle: Ints) -> Ints:
        return np.hstack([table[rows, : old.start], middle, table[rows, old.stop :]])

    all_cuts = (*blocks.pattern.cuts[: old.start], *cuts, *blocks.pattern.cuts[old.stop :])
    pattern = Pattern(tuple(range(len(all_cuts))), all_cuts, spliced(blocks.pattern.coords, coords))
    return Blocks(pattern, blocks.offsets[rows], spliced(blocks.strides, strides))
