"""Plans one pass that moves values between two arrangements of some axes.

Packing, unpacking and symmetrising are all this one pass. Its target and its source are seen cell
by cell, as views in which the bundles concerned are axes again; all other columns stay as they are.
So the tables grow with the cells of one bundle, not with the product over all bundles.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.structure.axis import Axis, cuts_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.bundles import Arrangement, Bundle, Column, segments_in
from tilewise.structure.layout import Layout, interned, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Order, Signed
from tilewise.structure.rows import Ints, distinct, row_keys, row_major_strides, sorted_union

_LARGE_CELL = 2**10  # elements

# For each axis, the element of the source at which the target begins.
Corner: TypeAlias = tuple[int, ...]


class Move(NamedTuple):
    """``target[x] = Σ sign · source[x[order] + corner]`` over the terms."""

    source: Arrangement
    target: Arrangement
    axes: Order  # those in which the two differ, or that a term permutes
    terms: tuple[Signed, ...]
    corner: Corner


class Views(NamedTuple):
    """``into = Σ added − Σ subtracted``, which is zero in ``lacking``."""

    into: Layout
    added: list[Layout]
    subtracted: list[Layout]
    lacking: Layout | None


def index_of(column: Column, rank: int) -> int:
    """The number by which patterns call a column. That of a plain one is its axis."""
    return column.axes[0] + (rank if column.bundle else 0)


def unique_tiles(layout: Layout, own: Arrangement, axes: Sequence[int]) -> Pattern:
    """The stored tiles, with the bundles among ``axes`` taken apart."""
    pattern = _labelled(layout, own).pattern
    for index, members, bundle in _bundles(own, axes):
        pattern = pattern.regrid({index: cuts_of(bundle.cells.axis)})[0]
        tiles = Pattern(members, tuple(map(cuts_of, bundle.axes)), bundle.cells.tiles)
        pattern = _replaced(pattern, [index], tiles.take(_numbers(pattern, [index])[:, 0]))
    return pattern


def all_tiles(layout: Layout, own: Arrangement, axes: Sequence[int]) -> Pattern:
    """With their images too."""
    pattern = unique_tiles(layout, own, axes)
    for _, members, bundle in _bundles(own, axes):
        images, source = bundle.group.images(_numbers(pattern, members))
        pattern = pattern.take(source)
        pattern.coords[:, pattern.columns(members)] = images
    return pattern


def target_of(move: Move, source: Layout) -> tuple[Arrangement, Layout]:
    """What the result stores; a bundle that lists only the tiles in use gets those."""
    (tiling, columns), rank = move.target, len(move.corner)
    window = {n: (move.corner[n], move.corner[n] + tiling[n].extent) for n in move.axes}
    tiles = all_tiles(source, move.source, move.axes)
    if any(span != (0, move.source.tiling[n].extent) for n, span in window.items()):
        tiles = tiles.cropped(window)
    tiles = tiles.regrid({n: cuts_of(tiling[n]) for n in move.axes})[0]
    copies = [tiles.coords.copy() for _ in move.terms]
    for copy, (order, _) in zip(copies, move.terms, strict=True):
        copy[:, tiles.columns(order[n] for n in move.axes)] = _numbers(tiles, move.axes)
    tiles = Pattern(tiles.indices, tiles.cuts, np.concatenate(copies)).project(tiles.indices)[0]
    final = {}
    for index, members, given in _bundles(move.target, move.axes):
        final[members] = bundle = given.for_tiles(rows := _numbers(tiles, members))
        found = bundle.find_tiles(rows)
        fused = Pattern((index,), (cuts_of(bundle.cells.axis),), found[found >= 0, None])
        tiles = _replaced(tiles.take(found >= 0), members, fused)
    own = Arrangement(tiling, tuple(Column(axes, final.get(axes, x)) for axes, x in columns))
    return own, sparse_layout(own.fused, tiles.project(index_of(x, rank) for x in columns)[0])


def moved_tiles(
    layout: Layout, source: Arrangement, target: Arrangement
) -> tuple[Arrangement, Layout]:
    """What a copy in another arrangement would store."""
    return target_of(_copy(source, target), layout)


def unpacked_view(layout: Layout, source: Arrangement) -> Layout | None:
    """All the elements where they lie, if none has a sign and the cells are large."""
    (_, bundle), *others = source.bundled
    if others or bundle is None or bundle.group.is_signed or not layout.elements:
        return None
    if bundle.cells.axis.extent < _LARGE_CELL * len(bundle.cells.pattern):
        return None
    move = _copy(source, Arrangement.of(source.tiling))
    return views_of(move, layout, target_of(move, layout)[1]).added[0]


def _copy(source: Arrangement, target: Arrangement) -> Move:
    axes = tuple(range(len(source.tiling)))
    moving = sorted({n for column in (*source.bundled, *target.bundled) for n in column.axes})
    return Move(source, target, tuple(moving), ((axes, 1),), (0,) * len(axes))


def views_of(move: Move, source: Layout, target: Layout) -> Views:
    given, into = _cells(source, move.source, move.axes), _cells(target, move.target, move.axes)
    into = _shifted(into, move)
    into = into.locate(into.pattern.regrid(_common_grid(move, given.pattern, into.pattern))[0])
    grid, columns = _numbered(into.pattern, move.axes)
    found = (_located(move, given, into.pattern, term) for term in move.terms)
    narrowed = ((offsets, strides[:, columns], signs) for offsets, strides, signs in found)
    offsets, strides, signs = map(np.stack, zip(*narrowed, strict=True))
    into = Blocks(grid, into.offsets, into.strides[:, columns])
    tiling = tuple(Axis(np.diff(cuts)) for cuts in grid.cuts)

    def view(rows: Ints, offsets: Ints, strides: Ints) -> Layout:
        pattern = Pattern(tuple(range(len(tiling))), grid.cuts, grid.coords[rows])
        return interned(tiling, True, Blocks(pattern, offsets, strides))

    def signed(sign: int) -> Iterator[Layout]:
        # A cell's n-th term of a sign goes to the n-th view, so that few kernels serve all cells.
        turns = np.cumsum(mine := (signs == sign) & (offsets >= 0), axis=0) * mine
        for turn in range(1, turns.max(initial=0) + 1):
            rows, terms = np.nonzero(turn == turns.T)
            yield view(rows, offsets[terms, rows], strides[terms, rows])

    empty = np.flatnonzero((offsets < 0).all(axis=0))
    lacking = view(empty, into.offsets[empty], into.strides[empty]) if len(empty) else None
    whole = view(np.arange(len(grid)), into.offsets, into.strides)
    return Views(whole, list(signed(1)), list(signed(-1)), lacking)


def _numbered(grid: Pattern, axes: Order) -> tuple[Pattern, list[int]]:
    """Single elements go by one number in place of one for each axis, which makes tables narrow.

    Also gives the columns that are left.
    """
    own, columns = grid.columns(axes), list(range(len(grid.indices)))
    if not len(grid) or any(len(grid.cuts[n]) <= grid.cuts[n][-1] for n in own):
        return grid, columns
    first, numbers = distinct(row_keys(grid.coords[:, own], [grid.grid[n] for n in own]))
    single = Pattern((axes[0],), (np.arange(len(first) + 1),), numbers[:, None])
    return _replaced(grid, axes, single), [n for n in columns if n == min(own) or n not in own]


def _located(move: Move, given: Blocks, grid: Pattern, term: Signed) -> tuple[Ints, Ints, Ints]:
    """For each box of the target, where a term's values lie in the source, and their sign."""
    axes, signs = grid.columns(move.axes), np.full(len(grid), term[1])
    # The column of the target that each column of the source is read along.
    along = np.tile(np.arange(len(grid.indices)), (len(grid), 1))
    along[:, axes] = grid.columns(term[0][n] for n in move.axes)
    for _, members, bundle in _bundles(move.source, move.axes):
        own, cuts = grid.columns(members), bundle.cells.pattern.cuts
        rows = np.take_along_axis(grid.coords, along[:, own], 1)
        rows = segments_in(rows, [grid.cuts[column] for column in own], cuts)
        first, same = distinct(row_keys(rows, list(map(len, cuts))))
        orders, more = bundle.kept_image(rows[first], cuts)
        along[:, own] = np.take_along_axis(along[:, own], orders[same], 1)
        signs *= more[same]
    read = given.locate(Pattern(grid.indices, grid.cuts, np.take_along_axis(grid.coords, along, 1)))
    strides = np.empty_like(read.strides)
    np.put_along_axis(strides, along, read.strides, 1)
    return read.offsets, strides, signs


def _common_grid(move: Move, source: Pattern, target: Pattern) -> dict[int, Ints]:
    """Axes that may be permuted into each other are cut alike."""
    grid = dict(zip(source.indices, source.cuts, strict=True))
    for index, cuts in zip(target.indices, target.cuts, strict=True):
        grid[index] = sorted_union(grid[index], cuts)
    return grid | {
        axis: sorted_union(*(grid[n] for n in move.axes if grid[n][-1] == grid[axis][-1]))
        for axis in move.axes
    }


def _shifted(blocks: Blocks, move: Move) -> Blocks:
    """The target's blocks where they lie on the source's axes."""
    indices, cuts, coords = blocks.pattern.indices, list(blocks.pattern.cuts), blocks.pattern.coords
    coords = coords.copy()
    for axis, column in zip(move.axes, blocks.pattern.columns(move.axes), strict=True):
        ends = np.array([0, move.source.tiling[axis].extent])
        cuts[column] = sorted_union(ends, cuts[column] + move.corner[axis])
        coords[:, column] += move.corner[axis] > 0
    return Blocks(Pattern(indices, tuple(cuts), coords), blocks.offsets, blocks.strides)


def _cells(layout: Layout, own: Arrangement, axes: Sequence[int]) -> Blocks:
    """The stored values, with the bundles among ``axes`` taken apart into their cells."""
    blocks = _labelled(layout, own)
    for index, members, bundle in _bundles(own, axes):
        blocks = blocks.locate(blocks.pattern.regrid({index: bundle.cells.starts})[0])
        (column,), kept = blocks.pattern.columns([index]), bundle.cells.pattern
        cells = Pattern(members, kept.cuts, kept.coords[blocks.pattern.coords[:, column]])
        inner = row_major_strides(cells.extents) * blocks.strides[:, [column]]
        strides = np.hstack([blocks.strides[:, :column], inner, blocks.strides[:, column + 1 :]])
        blocks = Blocks(_replaced(blocks.pattern, [index], cells), blocks.offsets, strides)
    return blocks


def _labelled(layout: Layout, own: Arrangement) -> Blocks:
    return layout.blocks.labelled([index_of(column, len(own.tiling)) for column in own.columns])


def _bundles(own: Arrangement, axes: Sequence[int]) -> Iterator[tuple[int, Order, Bundle]]:
    for column in own.columns:
        if column.bundle and column.axes[0] in axes:
            yield index_of(column, len(own.tiling)), column.axes, column.bundle


def _numbers(pattern: Pattern, indices: Sequence[int]) -> Ints:
    return pattern.coords[:, pattern.columns(indices)]


def _replaced(pattern: Pattern, old: Sequence[int], new: Pattern) -> Pattern:
    """With the columns of ``new``, row for row, where the first of ``old`` stood."""
    at = min(pattern.columns(old))
    later = [n for n in range(at, len(pattern.indices)) if pattern.indices[n] not in old]
    return Pattern(
        (*pattern.indices[:at], *new.indices, *(pattern.indices[n] for n in later)),
        (*pattern.cuts[:at], *new.cuts, *(pattern.cuts[n] for n in later)),
        np.hstack([pattern.coords[:, :at], new.coords, pattern.coords[:, later]]),
    )
