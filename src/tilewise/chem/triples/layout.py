"""Where each element X[i,a,b; j,k,c] lies among the matrix products of a slice.

Occupied orbitals come in *tiles* of ``edge``, and virtual ones in *blocks* of one label, which are
cut into *boxes*. A *sector* is the part of the summed index that has one label. It has a left
matrix for each tile, with the rows (i, a, b), and a right one for each two tiles, with the rows (j,
k, c). Their product has a line for each (j, k, c), and goes to one of three *slots*. Along a line,
all (a, b) of two boxes lie together, so that a cube is read in long runs. Over spin orbitals X is
odd in (a, b) and in (j, k), so half is left out.
"""

from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from tilewise.chem.hamiltonian import Indices
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import negated, pair_labels, runs


class Tables(NamedTuple):
    """What the pass reads. Its work is one triple and one *cube*, of three boxes of virtuals."""

    pairs: Indices  # [i, box, box]: offset in a slot, steps for a, b and a line, sign (0 if X is)
    lines: Indices  # [j, k, block]: first line, sign
    boxes: Indices  # block, start in the block, start among all virtuals, length
    cubes: Indices  # three boxes, falling
    triples: Indices  # i ≥ j ≥ k, their first cube, and the number of their cubes


class Sizes(NamedTuple):
    o: int
    v: int
    blocks: int
    boxes: int
    edge: int
    slot: int  # its elements
    orders: int  # of three indices: all six for a closed shell, else the three cyclic ones
    terms: int  # of U
    most_cubes: int


class Layout:
    """``box`` is the edge of a cube, and lines of X start at multiples of ``alignment``."""

    def __init__(self, o: Space, v: Space, closed: bool, edge: int, box: int, alignment: int):
        self._o, self._v, self._closed, self.edge = o, v, closed, edge
        self.tiles = [range(len(o))[n : n + edge] for n in range(0, len(o), edge)]
        self._starts = runs(v.labels)
        self._labels, self._lengths = v.labels[self._starts[:-1]], np.diff(self._starts)
        summed = np.append(v.labels, o.labels)
        self._sector = {label: n for n, label in enumerate(np.unique(summed).tolist())}
        # The positions of p, where the one after the last holds zeros. Padding aligns the rows.
        places, step = (np.flatnonzero(summed == x) for x in self._sector), max(2, alignment // 2)
        self.summed = [_padded([some], step, len(summed)) for some in places]
        self._boxes = np.array(
            [
                (block, start, self._starts[block] + start, min(box, length - start))
                for block, length in enumerate(self._lengths.tolist())
                for start in range(0, length, box)
            ]
        )
        # Until the sectors have their places in a slot, a sixth column holds each pair's sector.
        self._pairs = np.zeros((len(o), len(self._boxes), len(self._boxes), 6), np.int64)
        self._lines = np.zeros((len(o), len(o), len(self._labels), 2), np.int64)
        # By tile, or by two, and then by sector: positions in [i in the tile, a, b] or [j, k, c].
        self.left = [self._left(tile, alignment) for tile in self.tiles]
        pairs = combinations_with_replacement(range(len(self.tiles)), 2)
        self.right = {pair: self._right(*pair) for pair in pairs}
        most = [
            np.max([list(map(len, x)) for x in y], axis=0) for y in (self.left, self.right.values())
        ]
        self.offsets = np.append(0, np.cumsum(most[0] * most[1]))  # of the sectors in a slot
        self._pairs[..., 0] += self.offsets[self._pairs[..., 5]]

    def tables(self, slices: list[tuple[int, int, int]]) -> tuple[Tables, Indices]:
        """With the first triple of each of these slices, and then the number of triples."""
        o, labels = self._o.labels, self._labels
        cubes = np.array(list(combinations_with_replacement(range(len(self._boxes)), 3)))[:, ::-1]
        totals = _total(labels[self._boxes[cubes, 0]])
        order = np.argsort(totals, kind="stable")
        least = 2 if self._closed else 3  # three electrons cannot leave one orbital
        triples = [
            [
                x
                for x in product(*(self.tiles[n] for n in tiles[::-1]))
                if x[0] >= x[1] >= x[2] and len(set(x)) >= least
            ]
            for tiles in slices
        ]
        ijk = np.array([x for some in triples for x in some], np.int64).reshape(-1, 3)
        first, end = (totals[order].searchsorted(_total(o[ijk]), x) for x in ("left", "right"))
        listed = np.column_stack([ijk, first, end - first])
        tables = Tables(self._pairs[..., :5], self._lines, self._boxes, cubes[order], listed)
        return Tables(*map(np.ascontiguousarray, tables)), np.cumsum([0, *map(len, triples)])

    def _sectors(self, pairs: Indices, third: Indices) -> Indices:
        """Of the p that completes three indices; -1 where there is none."""
        labels = pair_labels(pairs, negated(third))
        return np.array([self._sector.get(x, -1) for x in labels.flat]).reshape(labels.shape)

    def _block(self, n: int) -> Indices:
        return np.arange(self._starts[n], self._starts[n + 1])

    @cached_property
    def _box_by_box(self) -> Indices:
        """The positions in [a, b], two boxes after two boxes."""
        of_virtual = np.arange(len(self._boxes)).repeat(self._boxes[:, 3])
        return (of_virtual[:, None] * len(self._boxes) + of_virtual).argsort(None, "stable")

    def _left(self, tile: range, alignment: int) -> list[Indices]:
        blocks, lengths = self._boxes[:, 0], self._boxes[:, 3]
        sizes, stored = np.outer(lengths, lengths), np.tri(len(blocks), dtype=bool) | self._closed
        labels, parts = self._labels, [list[Indices]() for _ in self.summed]
        for i in tile:
            sectors = self._sectors(pair_labels(labels[:, None], labels), self._o.labels[i])
            sectors, pairs = sectors[np.ix_(blocks, blocks)], self._pairs[i]
            for sector, rows in enumerate(parts):
                a, b = (own := stored & (sectors == sector)).nonzero()
                first, ones = sum(map(len, rows)) + sizes[own].cumsum() - sizes[own], 0 * a + 1
                if not self._closed:
                    pairs[b, a, :5] = np.column_stack([first, ones, lengths[b], ones, -ones])
                pairs[a, b, :5] = np.column_stack([first, lengths[b], ones, ones, ones])
                positions = self._box_by_box[own.repeat(sizes.ravel())]
                rows.append(positions + (i - tile.start) * len(self._v) ** 2)
            pairs[..., 5] = sectors
        matrices, pairs = [self._rounded(x, alignment) for x in parts], self._pairs[tile.start :]
        pairs[: len(tile), ..., 3] *= np.array([*map(len, matrices)])[pairs[: len(tile), ..., 5]]
        return matrices

    def _right(self, lower: int, upper: int) -> list[Indices]:
        o, v = self._o.labels, len(self._v)
        pairs = [
            x
            for x in product(self.tiles[upper], self.tiles[lower])
            if x[0] >= x[1] + (not self._closed)
        ]
        pairs += [(k, j) for j, k in pairs if self._closed and j != k]
        parts: list[list[Indices]] = [[] for _ in self.summed]
        for j, k in pairs:
            sectors = self._sectors(pair_labels(o[j], o[k]), self._labels)
            for c, sector in enumerate(sectors.tolist()):
                if sector >= 0:
                    self._lines[j, k, c] = (first := sum(map(len, parts[sector]))), 1
                    if not self._closed:
                        self._lines[k, j, c] = first, -1
                    parts[sector].append((j * len(o) + k) * v + self._block(c))
        return [self._rounded(x, 2) for x in parts]

    def _rounded(self, parts: list[Indices], least: int) -> Indices:
        """Each new shape is planned anew, so with several sectors lengths keep only four bits."""
        step = 1 << max(sum(map(len, parts)).bit_length() - 4, 0) if len(self._sector) > 1 else 1
        return _padded(parts, max(step, least), 0)


def _padded(parts: list[Indices], multiple: int, filler: int) -> Indices:
    return np.concatenate([*parts, np.full(-sum(map(len, parts)) % multiple, filler)])


def _total(labels: Indices) -> Indices:
    return pair_labels(pair_labels(labels[:, 0], labels[:, 1]), labels[:, 2])
