"""Small outputs in bundles that share their tiles of A. Mirrors ``grouped_bundles.cu``."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.boxes import enumerate_pieces
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import Block
from tilewise.structure.rows import Ints, offsets_of, spread
from tilewise.tables import GroupedContraction

LEAST_WAVES = 8  # of bundles; with fewer the card idles long while the last ones end
LEAST_FILL = 0.5  # of a block's terms, since this kernel leaves out none beyond a tile's edge
_STEPS_PER_PAIR = 4  # at most, on average: each step takes room in the table
_MOST_STEPS = 2**29  # fetches are counted in 32 bits
_FETCH = np.dtype([("tile", "i4"), ("step", "u2"), ("use", "u1"), ("next", "u1")])


class Bundles(NamedTuple):
    first: NDArray[np.int32]  # of each bundle's fetches
    members: NDArray[np.int32]  # (bundles, members): outputs, or -1
    fetches: NDArray[np.void]


def to_bundle(
    card: Card, table: GroupedContraction, block: Block, outputs: Ints, steps: Ints
) -> NDArray[np.bool_]:
    """Which of these outputs go in bundles, given the steps of their sums."""
    enough = LEAST_WAVES * card.multiprocessors * block.resident * block.members
    if len(outputs) < enough or steps.sum() >= _MOST_STEPS:
        return np.zeros(len(outputs), bool)
    batch, m, n = table.c.extents[outputs].T
    room = block.rows * block.columns * block.depth * steps
    fits: NDArray[np.bool_] = (batch == 1) & (m <= block.rows) & (n <= block.columns)
    fits &= m * n * table.depths[outputs] >= LEAST_FILL * room
    fits &= steps <= np.minimum(_STEPS_PER_PAIR * np.diff(table.first)[outputs], 2**16)
    return fits & (np.count_nonzero(fits) >= enough)


def bundle(table: GroupedContraction, block: Block, outputs: Ints) -> Bundles:
    """Neighbours go together. A step of a tile of A is followed by that of each tile it meets."""
    of_a, places = block.members, block.members + 1  # the uses of a stage, besides a member's
    members = np.full((-(-len(outputs) // block.members), block.members), -1, np.int32)
    members.ravel()[: len(outputs)] = outputs

    counts = np.diff(table.first)[outputs]
    owner, member = np.divmod(np.arange(len(outputs)), block.members)
    pairs = spread(table.first[outputs], counts)[1]
    keys = (owner * len(table.a.offsets)).repeat(counts) + table.pair_a[pairs]
    order = keys.argsort(kind="stable")
    # A run is a tile of A, and then its partners in one bundle.
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    owner, tiles_a = np.divmod(keys[starts], len(table.a.offsets))
    is_of_b = np.ones(len(pairs) + len(starts), bool)
    is_of_b[heads := starts + np.arange(len(starts))] = False
    tiles, uses = np.empty(len(is_of_b), np.int32), np.full(len(is_of_b), of_a, np.uint8)
    tiles[heads], tiles[is_of_b] = tiles_a, table.pair_b[pairs][order]
    uses[is_of_b] = member.astype(np.uint8).repeat(counts)[order]

    lengths = np.diff(heads, append=len(tiles))
    steps = -(-table.a.extents[:, 2] // block.depth)[tiles_a]
    fetches = np.zeros(int(lengths @ steps), _FETCH)
    if len(fetches) > len(tiles):
        run, number = enumerate_pieces(lengths * steps)
        fetches["step"], within = np.divmod(number, lengths[run])
        listed = heads[run] + within
        tiles, uses = tiles[listed], uses[listed]
    first = offsets_of(lengths * steps)[np.searchsorted(owner, np.arange(len(members) + 1))]
    fetches["tile"], fetches["use"], fetches["next"][:-1] = tiles, uses, uses[1:]
    fetches["next"][first[1:] - 1] = places
    return Bundles(first.astype(np.int32), members, fetches)
