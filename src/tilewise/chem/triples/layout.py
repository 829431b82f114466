"""Where each element X[i,a,b; j,k,c] lies among the matrix products of a slice.

Occupied orbitals come in *tiles* of ``edge``, and virtual ones in *blocks* of one label. A *sector*
is the part of the summed index that has one label. It has a left matrix for each tile, with the
rows (i, a, b), and a right one for each two tiles, with the columns (j, k, c). Their product goes
to one of three *slots*. Over spin orbitals X is odd in (a, b) and in (j, k), so half is left out.
"""

from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from tilewise.chem.hamiltonian import Indices
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import negated, pair_labels, runs


class Tables(NamedTuple):
    """What the pass reads. Its work is one triple and one *cube*, of three boxes of virtuals."""

    rows: Indices  # [i, block, block]: first row, step for a, step for b, sign
    columns: Indices  # [j, k, block]: offset in a slot, length of a row, sign (0 if X is)
    boxes: Indices  # block, start in the block, start among all virtuals, length
    cubes: Indices  # three boxes, falling
    triples: Indices  # i ≥ j ≥ k, their first cube, and the number of their cubes


class Sizes(NamedTuple):
    o: int
    v: int
    blocks: int
    edge: int
    slot: int  # its elements
    orders: int  # of three indices: all six for a closed shell, else the three cyclic ones
    terms: int  # of U
    most_cubes: int


class Layout:
    """``box`` is the edge of a cube, and rows of X start at multiples of ``alignment``."""

    def __init__(self, o: Space, v: Space, closed: bool, edge: int, box: int, alignment: int):
        self._o, self._v, self._closed, self.edge = o, v, closed, edge
        self.tiles = [range(len(o))[n : n + edge] for n in range(0, len(o), edge)]
        self._starts = runs(v.labels)
        self._labels, self._lengths = v.labels[self._starts[:-1]], np.diff(self._starts)
        summed = np.append(v.labels, o.labels)
        self._sector = {label: n for n, label in enumerate(np.unique(summed).tolist())}
        # The positions of p, where the one after the last holds zeros. Even lengths align the rows.
        self.summed = [_padded([np.flatnonzero(summed == x)], 2, len(summed)) for x in self._sector]
        self._rows = np.zeros((len(o), len(self._labels), len(self._labels), 4), np.int64)
        self._columns = np.zeros((len(o), len(o), len(self._labels), 3), np.int64)
        self._alignment = alignment
        # By tile, or by two, and then by sector: positions in [i in the tile, a, b] or [j, k, c].
        self.left = [self._left(tile) for tile in self.tiles]
        pairs = combinations_with_replacement(range(len(self.tiles)), 2)
        self.right = {pair: self._right(*pair) for pair in pairs}
        most = [
            np.max([list(map(len, x)) for x in y], axis=0) for y in (self.left, self.right.values())
        ]
        self.offsets = np.append(0, np.cumsum(most[0] * most[1]))  # of the sectors in a slot
        self._boxes = np.array(
            [
                (block, start, self._starts[block] + start, min(box, length - start))
                for block, length in enumerate(self._lengths.tolist())
                for start in range(0, length, box)
            ]
        )

    def tables(self, slices: list[tuple[int, int, int]]) -> tuple[Tables, Indices]:
        """With the first triple of each of these slices, and then the number of triples."""
        o, labels = self._o.labels, self._labels
        sectors = self._sectors(pair_labels(o[:, None], o)[..., None], labels)
        columns = self._columns.copy()
        columns[..., 0] += self.offsets[sectors]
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
        tables = Tables(self._rows, columns, self._boxes, cubes[order], listed)
        return Tables(*map(np.ascontiguousarray, tables)), np.cumsum([0, *map(len, triples)])

    def _sectors(self, pairs: Indices, third: Indices) -> Indices:
        """Of the p that completes three indices; -1 where there is none."""
        labels = pair_labels(pairs, negated(third))
        return np.array([self._sector.get(x, -1) for x in labels.flat]).reshape(labels.shape)

    def _block(self, n: int) -> Indices:
        return np.arange(self._starts[n], self._starts[n + 1])

    def _left(self, tile: range) -> list[Indices]:
        v, labels = len(self._v), self._labels
        parts: list[list[Indices]] = [[] for _ in self.summed]
        for i in tile:
            sectors = self._sectors(pair_labels(labels[:, None], labels), self._o.labels[i])
            for (a, b), sector in np.ndenumerate(sectors):
                if sector >= 0 and (self._closed or a >= b):
                    first, width = sum(map(len, parts[sector])), self._lengths[b]
                    if not self._closed:
                        self._rows[i, b, a] = first, 1, width, -1
                    self._rows[i, a, b] = first, width, 1, 1
                    rows = ((i - tile.start) * v + self._block(a)[:, None]) * v + self._block(b)
                    parts[sector].append(rows.ravel())
        return [self._rounded(x, 1) for x in parts]

    def _right(self, lower: int, upper: int) -> list[Indices]:
        o, v = self._o.labels, len(self._v)
        pairs = [
            x
            for x in product(self.tiles[upper], self.tiles[lower])
            if x[0] >= x[1] + (not self._closed)
        ]
        pairs += [(k, j) for j, k in pairs if self._closed and j != k]
        parts: list[list[Indices]] = [[] for _ in self.summed]
        placed = []
        for j, k in pairs:
            for c, sector in enumerate(
                self._sectors(pair_labels(o[j], o[k]), self._labels).tolist()
            ):
                if sector >= 0:
                    placed.append((j, k, c, sector, sum(map(len, parts[sector]))))
                    positions = (j * len(o) + k) * v + self._block(c)
                    parts[sector].append(_padded([positions], self._alignment, 0))
        columns = [self._rounded(x, self._alignment) for x in parts]
        for j, k, c, sector, first in placed:
            self._columns[j, k, c] = first, len(columns[sector]), 1
            if not self._closed:
                self._columns[k, j, c] = first, len(columns[sector]), -1
        return columns

    def _rounded(self, parts: list[Indices], least: int) -> Indices:
        """Each new shape is planned anew, so with several sectors lengths keep only four bits."""
        step = 1 << max(sum(map(len, parts)).bit_length() - 4, 0) if len(self._sector) > 1 else 1
        return _padded(parts, max(step, least), 0)


def _padded(parts: list[Indices], multiple: int, filler: int) -> Indices:
    return np.concatenate([*parts, np.full(-sum(map(len, parts)) % multiple, filler)])


def _total(labels: Indices) -> Indices:
    return pair_labels(pair_labels(labels[:, 0], labels[:, 1]), labels[:, 2])
