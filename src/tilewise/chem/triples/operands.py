"""The matrices whose products are X, and the factors of U. Every rank holds all of them."""

from dataclasses import replace

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.hamiltonian import Indices
from tilewise.chem.integrals import Integrals
from tilewise.chem.triples.layout import Layout

# With a smaller norm, f[k,c] adds less than 1e-9 hartree.
_HARTREE_FOCK = 1e-7


class Operands:
    """Making them is collective. Of left matrices that come from fitted factors, ``room`` stay."""

    def __init__(self, g: Integrals, t: Amplitudes, layout: Layout, room: int) -> None:
        (o, v), self._layout, self._device = t.t1.shape, layout, t.t1.device
        self._width = (v + o + 2) // 2 * 2 if len(layout.summed) > 1 else len(layout.summed[0])
        terms = [(g.oovv, t.t1)]
        if g.fov["i,a"].norm() >= _HARTREE_FOCK:
            terms.append((t.t2, g.fov))
        self.pairs, self.singles = (
            self._zeros(len(terms), o, o, v, v),
            self._zeros(len(terms), o, v),
        )
        for n, (pair, single) in enumerate(terms):
            self.pairs[n]["i,j,a,b"] += pair["i,j,a,b"]
            self.singles[n]["k,c"] += single["k,c"]

        right = self._zeros(o, o, v, self._width)
        right[..., :v]["j,k,c,d"] += t.t2["j,k,d,c"]
        right[..., v : v + o]["j,k,c,l"] += g.ooov["j,k,l,c"]
        self.right: dict[tuple[int, ...], list[tw.Array]] = {pair: [] for pair in layout.right}
        for sector, columns in enumerate(zip(*layout.right.values(), strict=True)):
            whole, ends = (
                self._picked(right, np.hstack(columns), sector),
                np.cumsum(list(map(len, columns))),
            )
            whole = tw.einsum("np->pn", whole)  # a card's GEMM is a seventh faster this way round
            for matrices, some, end in zip(
                self.right.values(), columns, ends.tolist(), strict=True
            ):
                matrices.append(whole[:, end - len(some) : end])
        del right

        self._g, self._t2, tiles = g, t.t2, range(len(layout.tiles))
        if tw.world().size > 1:  # gathering it whole takes one plan, and tile by tile many
            self._t2 = t.t2.redistribute("replicated")
        if g.fitted and room < len(tiles) and tw.world().size > 1:  # for each rank to go on alone
            bvo, bvv = (x.redistribute("replicated") for x in (g.bvo, g.bvv))
            self._g = replace(g, bvo=bvo, bvv=bvv)
        # The last tiles are in the most slices.
        self._kept = {n: self._left(n) for n in (tiles[::-1][:room] if g.fitted else tiles)}
        self._passing: dict[int, list[tw.Array]] = {}

    def left(self, tiles: tuple[int, ...]) -> dict[int, list[tw.Array]]:
        """The matrices of a slice's tiles, by sector."""
        self._passing = {n: x for n, x in self._passing.items() if n in tiles}
        self._passing |= {n: self._left(n) for n in set(tiles) - {*self._kept, *self._passing}}
        return self._kept | self._passing

    def _left(self, number: int) -> list[tw.Array]:
        tile, g, (o, _, v, _) = self._layout.tiles[number], self._g, self._t2.shape
        left, some = self._zeros(len(tile), v, v, self._width), slice(tile.start, tile.stop)
        g = replace(g, bvo=g.bvo[..., some]) if g.fitted else replace(g, ovvv=g.ovvv[some])
        left[..., :v]["i,a,b,d"] = g.ovvv_times("i,d,a,b", 1.0)
        left[..., v : v + o]["i,a,b,l"] = -self._t2[some]["i,l,a,b"]
        return [self._picked(left, rows, n) for n, rows in enumerate(self._layout.left[number])]

    def _picked(self, array: tw.Array, rows: Indices, sector: int) -> tw.Array:
        matrix: tw.Array = array.reshape(-1, self._width)
        for axis, positions in enumerate((rows, self._layout.summed[sector])):
            if not np.array_equal(positions, np.arange(matrix.shape[axis])):
                matrix = matrix.take(positions, axis)
        return matrix

    def _zeros(self, *shape: int) -> tw.Array:
        return tw.zeros(shape, tiles=shape, device=self._device, distribution="replicated")
