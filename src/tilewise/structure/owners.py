"""Which rank holds a block, as part of its offset.

Offsets lie in a virtual space cut into ranges of ``SPAN`` elements. The first range is held by
every rank, so a plain layout is a replicated one; range ``r + 1`` is the buffer of rank ``r``.
A layout that is derived from another's blocks therefore knows its owners without being told.
"""

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, offsets_of, row_major_strides, volumes

_SPAN_BITS = 44
SPAN = 1 << _SPAN_BITS
MAX_RANKS = 2**18
EVERYONE = -1

# A pattern's index that counts ranks; no statement has so many names.
RANK_INDEX = 2**30


def holders(offsets: Ints) -> Ints:
    """The rank that holds each offset, or ``EVERYONE``; less than that for an absent box's."""
    return (offsets >> _SPAN_BITS) - 1


def on_ranks(local_offsets: Ints, ranks: Ints) -> Ints:
    """The virtual offsets of places in the ranks' own buffers."""
    return local_offsets + ((ranks + 1) << _SPAN_BITS)


def is_spread(blocks: Blocks) -> bool:
    return bool(len(blocks.offsets) and blocks.offsets[0] >= SPAN)


def held(blocks: Blocks, rank: int) -> Blocks:
    """The blocks that a rank holds, with offsets into its own buffer."""
    if not is_spread(blocks):
        return blocks
    rows = np.flatnonzero(holders(blocks.offsets) == rank)
    return Blocks(blocks.pattern.take(rows), blocks.offsets[rows] % SPAN, blocks.strides[rows])


def reach(blocks: Blocks) -> tuple[Ints, Ints]:
    """The lowest offset of each block, and one past its highest."""
    steps = (blocks.pattern.extents - 1) * blocks.strides
    return blocks.offsets + steps.clip(max=0).sum(1), blocks.offsets + steps.clip(min=0).sum(1) + 1


def held_elements(blocks: Blocks, rank: int) -> int:
    """The length of a rank's buffer."""
    return int(reach(held(blocks, rank))[1].max(initial=0))


def overlap(first: Blocks, second: Blocks) -> bool:
    """Whether the stretch of memory of some block meets that of a block of the other."""
    (starts, stops), (other_starts, other_stops) = reach(first), reach(second)
    begun = np.searchsorted(np.sort(other_starts), stops)
    return bool((begun > np.searchsorted(np.sort(other_stops), starts, side="right")).any())


def with_ranks(pattern: Pattern, ranks: Ints) -> Pattern:
    """The boxes with one more index, ``RANK_INDEX``, so that a box may stand once for each rank."""
    cuts = np.arange(ranks.max(initial=0) + 2)
    coords = np.column_stack([pattern.coords, ranks])
    return Pattern((*pattern.indices, RANK_INDEX), (*pattern.cuts, cuts), coords)


def spread_blocks(pattern: Pattern, owners: Ints) -> Blocks:
    """Row-major boxes, end to end in each rank's buffer; like slabs of one owner are merged."""
    if not len(pattern):
        return Blocks.packed(pattern.coarsened())
    merged = with_ranks(pattern, owners).coarsened()
    owners = merged.cuts[-1][merged.coords[:, -1]]
    pattern = Pattern(pattern.indices, merged.cuts[:-1], merged.coords[:, :-1].copy())
    order = np.argsort(owners, kind="stable")
    sizes = volumes(pattern.extents)[order]
    starts = offsets_of(sizes)[:-1]
    starts -= starts[np.searchsorted(owners[order], owners[order])]
    if (starts + sizes).max() > SPAN:
        raise TooLargeError(f"one rank can hold at most {SPAN:,} elements of an array")
    offsets = np.empty_like(starts)
    offsets[order] = on_ranks(starts, owners[order])
    return Blocks(pattern, offsets, row_major_strides(pattern.extents))
