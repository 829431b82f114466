"""The layout of an array: its tiling, its stored tiles, and where they lie in one flat buffer.

Neighbouring slabs of tiles with the same pattern are stored as one block. So a dense array, and a
sparse one that stores every tile, is a single strided block whatever its tiling.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.structure.axis import (
    Axis,
    Tiling,
    bounds_of,
    cuts_of,
    default_tiling,
    extent_of,
    signature_of,
    sub_axis,
    tile_count,
)
from tilewise.structure.blocks import Blocks, no_box_table, one_box_table, row_major
from tilewise.structure.cache import Cache
from tilewise.structure.lazy import cached_property
from tilewise.structure.owners import SPAN, is_spread, reach
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, are_equal, digest_of, sorted_union
from tilewise.structure.rule import Rule, is_graded
from tilewise.structure.selection import Runs

MAX_ELEMENTS = 2**56
# What the Python objects of a layout take, measured.
_OBJECT_BYTES, _OBJECT_BYTES_PER_AXIS = 1024, 768
_SMALL_BYTES = 1 << 20

_bounds_bytes = attrgetter("_bounds.nbytes")
_Key = TypeVar("_Key", bound=Hashable)


class Layout:
    """Immutable and interned, so equal layouts are one object. Its indices are the axis numbers.

    It is made from its blocks or from their table, and works out the other only if that is needed.
    """

    def __init__(
        self, tiling: Tiling, sparse: bool, blocks: Blocks | bytes, rule: Rule | None = None
    ) -> None:
        self.tiling, self.sparse = tiling, sparse
        self.rule = rule  # which every stored tile obeys
        self.shape = tuple(map(extent_of, tiling))
        self.is_graded = rule is not None and is_graded(rule, tiling)
        if isinstance(blocks, bytes):
            self.table, size = blocks, len(blocks)
        else:
            self.blocks, size = blocks, blocks.table_bytes
        self.is_small = size <= _SMALL_BYTES  # whether its table is short enough to be kept
        # Of the layout itself.
        self.nbytes = _OBJECT_BYTES + _OBJECT_BYTES_PER_AXIS * len(tiling)
        self.nbytes += sum(map(_bounds_bytes, tiling)) + (4 if self.is_small else 2) * size

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.of_table(self.table)

    @cached_property
    def table(self) -> bytes:
        return self.blocks.table()

    @cached_property
    def strided(self) -> tuple[int, tuple[int, ...]] | None:
        """The offset and the strides, if it is dense, in one piece and not spread."""
        rank = len(self.tiling)
        if self.sparse or not self.is_small or len(self.table) != 8 * (3 + 5 * rank):
            return None
        words = memoryview(self.table).cast("q")
        offset, *strides = words[2 + 4 * rank :]
        return (offset, tuple(strides)) if words[1] == 1 and offset < SPAN else None

    def place_in_bytes(self, itemsize: int) -> tuple[int, tuple[int, ...] | None]:
        """``strided`` as NumPy's constructor takes it, also for a layout with no elements."""
        if (box := self.strided) is None:
            return 0, None
        return box[0] * itemsize, tuple([stride * itemsize for stride in box[1]])

    @cached_property
    def elements(self) -> int:
        """How many elements are stored."""
        return self.blocks.pattern.elements

    @cached_property
    def stored_tiles(self) -> int:
        if not self.sparse:
            return tile_count(self.tiling)
        pattern = self.blocks.pattern
        ranks = map(np.searchsorted, map(cuts_of, self.tiling), pattern.cuts)
        return Pattern(pattern.indices, tuple(ranks), pattern.coords).elements  # one a tile

    @cached_property
    def is_canonical(self) -> bool:
        """Whether a new array with these tiles would have this very layout."""
        return packed_layout(self) is self

    def tiles(self) -> Pattern:
        """The stored tiles that hold elements, one a row."""
        return self.blocks.pattern.regrid(dict(enumerate(map(cuts_of, self.tiling))))[0]

    def same_pattern(self, other: "Layout") -> bool:
        return self is other or self._pattern_digest == other._pattern_digest

    @cached_property
    def digest(self) -> bytes:
        """Equal in every process for layouts that place the same tiles alike."""
        blocks = self.blocks
        tables = [*blocks.pattern.cuts, blocks.pattern.coords, blocks.offsets, blocks.strides]
        return digest_of([*map(bounds_of, self.tiling), *tables, np.array([self.sparse])])

    @cached_property
    def signature(self) -> bytes:
        """Equal for equal layouts alone: unlike the digest, it tells charges, spaces and rules."""
        table = (
            self.table if self.is_small else b"large" + hashlib.sha256(self.blocks.table()).digest()
        )
        return _signature(self.tiling, self.sparse, table, self.rule)

    @cached_property
    def _pattern_digest(self) -> bytes:
        pattern = self.blocks.pattern.coarsened()
        return digest_of([*pattern.cuts, pattern.coords])


def _signature(tiling: Tiling, sparse: bool, table: bytes, rule: Rule | None) -> bytes:
    kind = rule._signature if rule else b"s" if sparse else b"d"
    return b"".join([table, *map(signature_of, tiling), kind])


_interned: WeakValueDictionary[bytes, Layout] = WeakValueDictionary()
_lock = threading.Lock()


def _forget_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)


def interned(
    tiling: Tiling, sparse: bool, blocks: Blocks | bytes, rule: Rule | None = None
) -> Layout:
    """The one layout with these fields."""
    layout = Layout(tiling, sparse, blocks, rule)
    if isinstance(blocks, bytes) and layout.is_small:
        layout.signature = _signature(tiling, sparse, blocks, rule)
    signature = layout.signature
    with _lock:
        return _interned.setdefault(signature, layout)


def packed_from_table(
    tiling: Tiling, sparse: bool, table: bytes, rule: Rule | None, elements: int
) -> Layout:
    """Of whole tiles that are coarsened and packed already."""
    layout = interned(tiling, sparse, table, rule)
    layout.elements, layout.is_canonical = elements, True
    return layout


def with_blocks(layout: Layout, blocks: Blocks) -> Layout:
    """The same tiles in other places."""
    return interned(layout.tiling, layout.sparse, blocks, layout.rule)


def packed_layout(layout: Layout) -> Layout:
    """The same tiles, end to end in one buffer."""
    if layout.sparse:
        return sparse_layout(layout.tiling, layout.blocks.pattern, layout.rule)
    return dense_layout(layout.tiling)


def tile_numbers(boxes: Pattern, tiling: Tiling) -> Ints:
    """The index of the tile in which each box begins."""
    numbers = boxes.starts
    for column, axis in enumerate(tiling):
        numbers[:, column] = bounds_of(axis).searchsorted(numbers[:, column], "right") - 1
    return numbers


def whole(tiling: Tiling) -> Pattern:
    return Pattern.full({number: axis.extent for number, axis in enumerate(tiling)})


@lru_cache(maxsize=1024)
def dense_layout(tiling: Tiling, offset: int = 0, strides: tuple[int, ...] | None = None) -> Layout:
    """One block: row-major, unless ``strides`` says otherwise."""
    shape = tuple(map(extent_of, tiling))
    if not 0 < (elements := prod(shape)) <= MAX_ELEMENTS:
        check_size(pattern := whole(tiling))
        return interned(tiling, False, Blocks.packed(pattern))
    if strides is None:
        return packed_from_table(
            tiling, False, one_box_table(shape, 0, row_major(shape)), None, elements
        )
    layout = interned(tiling, False, one_box_table(shape, offset, strides))
    vars(layout)["elements"] = elements
    return layout


@lru_cache(maxsize=256)
def default_layout(shape: tuple[int, ...]) -> Layout:
    """Dense, with the library's own tiles."""
    return dense_layout(default_tiling(shape))


def sparse_layout(tiling: Tiling, pattern: Pattern, rule: Rule | None = None) -> Layout:
    """Stores the tiles that ``pattern`` touches; its indices are taken in the order of the axes."""
    axes = tuple(range(len(tiling)))
    snapped = {n: _snap(pattern.cuts[n], cuts_of(tiling[n])) for n in axes}
    tiles = Pattern(axes, pattern.cuts, pattern.coords).regrid(snapped)[0]
    if tiles.coords is not pattern.coords:
        tiles = tiles.project(axes)[0]
    check_size(tiles)
    return canonical_layout(tiling, Blocks.packed(tiles.coarsened()), rule)


def canonical_layout(tiling: Tiling, blocks: Blocks, rule: Rule | None) -> Layout:
    """A sparse one, of whole tiles that are coarsened and packed already."""
    layout = interned(tiling, True, blocks, rule)
    vars(layout)["is_canonical"] = True  # which saves finding it out
    return layout


def full_layout(tiling: Tiling, sparse: bool) -> Layout:
    return sparse_layout(tiling, whole(tiling)) if sparse else dense_layout(tiling)


@lru_cache(maxsize=256)
def empty_layout(tiling: Tiling, rule: Rule | None = None) -> Layout:
    return packed_from_table(tiling, True, no_box_table([*map(extent_of, tiling)]), rule, 0)


class Window(NamedTuple):
    """A layout within part of another's buffer. Views that differ only in ``start`` share plans."""

    layout: Layout
    start: int
    length: int | None


_windows: Cache[Window] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)


def remembered(make: Callable[[Layout, _Key], Window], parent: Layout, key: _Key) -> Window:
    """``make(parent, key)``, through a cache that does not keep the parent alive."""
    window = _windows.get((parent.signature, key))
    if window is None:
        window = make(parent, key)
        _windows.put((parent.signature, key), window, window.layout.nbytes)
    return window


def view_of(parent: Layout, chosen: tuple[Sequence[int], ...]) -> Window:
    """The tiles chosen along each axis."""
    return remembered(_make_view, parent, chosen)


def _make_view(parent: Layout, chosen: tuple[Sequence[int], ...]) -> Window:
    blocks, tiling = parent.blocks, []
    for column, (axis, tiles) in enumerate(zip(parent.tiling, chosen, strict=True)):
        numbers = np.array(tiles, np.int64)
        starts, sizes = bounds_of(axis)[numbers], np.diff(bounds_of(axis))[numbers]
        tiling.append(sub_axis(axis, numbers))
        blocks = Runs(axis, starts[sizes > 0], sizes[sizes > 0]).pick(blocks, column)
    return trimmed(Layout(tuple(tiling), parent.sparse, blocks, parent.rule))


def trimmed(layout: Layout) -> Window:
    """A view's layout within the part of the buffer that it reaches; all of it, if it is spread."""
    blocks = layout.blocks
    if is_spread(blocks):
        return Window(with_blocks(layout, blocks), 0, None)
    lows, highs = reach(blocks)
    start, stop = (int(lows.min()), int(highs.max())) if len(lows) else (0, 0)
    shifted = Blocks(blocks.pattern, blocks.offsets - start, blocks.strides)
    return Window(with_blocks(layout, shifted), start, stop - start)


def embedded_layout(part: Layout, tiling: Tiling, chosen: Sequence[Sequence[int]]) -> Layout:
    """The inverse of a view: ``part``, in its own buffer, as the chosen tiles of a larger array."""
    tiles = part.blocks.locate(part.tiles())
    coords = np.empty_like(tiles.pattern.coords)
    for column, segments in enumerate(map(_segments, tiling, chosen)):
        coords[:, column] = segments[tiles.pattern.coords[:, column]]
    pattern = Pattern(tiles.pattern.indices, tuple(map(cuts_of, tiling)), coords)
    return interned(tiling, True, Blocks(pattern, tiles.offsets, tiles.strides), part.rule)


def tiles_outside(layout: Layout, chosen: Sequence[Sequence[int]]) -> Pattern:
    """The stored tiles that a view leaves out."""
    tiles = layout.tiles()
    inside = np.ones(len(tiles), bool)
    for column, segments in enumerate(map(_segments, layout.tiling, chosen)):
        inside &= np.isin(tiles.coords[:, column], segments)
    return tiles.take(~inside)


def _segments(axis: Axis, tiles: Sequence[int]) -> Ints:
    """The places of these tiles among those that hold elements; empty ones are dropped."""
    numbers, holds = np.array(tiles, np.int64), np.diff(bounds_of(axis)) > 0
    return (np.cumsum(holds) - 1)[numbers[holds[numbers]]]


def _snap(cuts: Ints, tile_cuts: Ints) -> Ints:
    """The tile bounds on either side of each cut."""
    if are_equal(cuts, tile_cuts):
        return tile_cuts
    below = tile_cuts[np.searchsorted(tile_cuts, cuts, side="right") - 1]
    return sorted_union(below, tile_cuts[np.searchsorted(tile_cuts, cuts)])


def check_size(pattern: Pattern) -> None:
    """Refuse a pattern whose offsets could overflow."""
    might = prod(pattern.shape.values()) > MAX_ELEMENTS
    if might and np.exp2(np.log2(pattern.extents).sum(axis=1).clip(max=64)).sum() > MAX_ELEMENTS:
        raise TooLargeError(f"an array or a reduction can have at most {MAX_ELEMENTS:,} elements")
