"""What the slices of (T) read, cut into an array for each tile of occupied orbitals.

A statement is planned anew for each layout of its operands, and users only ever see a first run.
So the pieces have as few layouts as can be: most are views of one dense array, which share theirs.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import TypeAlias

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.integrals import Integrals
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import axis_of, from_matrix, pair_labels, rule_of

# With a smaller norm, f[k,c] adds less than 1e-9 hartree.
_HARTREE_FOCK = 1e-7

Tiles: TypeAlias = dict[tuple[int, ...], tw.Array]


@dataclass(frozen=True)
class Slicing:
    edge: int  # of the tiles of occupied orbitals
    charged: bool  # whether slices are block-sparse
    elements: int  # in a slice


@dataclass(frozen=True, eq=False)
class Operands:
    """Every rank holds all of them."""

    # Joining the summed indices d and l into one, p, makes X a single product.
    left: Tiles  # [i, a, b, p]: <id|ab> and -t[i,l,a,b]
    right: Tiles  # [j, k, c, p]: t[j,k,d,c] and <jk|lc>
    disconnected: list[tuple[Tiles, Tiles]]  # the factors [i, j, a, b] and [k, c] of U's terms
    e_occupied: Tiles
    e_virtual: tw.Array

    @property
    def share(self) -> float:
        """Of the connected triples, for each term of U: so one plan serves both terms."""
        return 1 / len(self.disconnected)


def make_operands(g: Integrals, t: Amplitudes, o: Space, v: Space, cut: Slicing) -> Operands:
    left, right = _charged_factors(g, t, o, v) if cut.charged else _dense_factors(g, t, cut.edge)
    terms = [(g.oovv, t.t1)]
    if g.fov["i,a"].norm() >= _HARTREE_FOCK:
        terms.append((t.t2, g.fov))
    return Operands(
        left,
        right,
        [(_views(_dense(x), 2, cut.edge), _views(_dense(y), 1, cut.edge)) for x, y in terms],
        _views(_dense(g.e_occupied), 1, cut.edge),
        g.e_virtual.redistribute("replicated"),
    )


def _dense_factors(g: Integrals, t: Amplitudes, edge: int) -> tuple[Tiles, Tiles]:
    o, v = t.t1.shape
    left, right = _zeros((o, v, v, v + o)), _zeros((o, o, v, v + o))
    left[..., :v]["i,a,b,d"] += g.ovvv["i,d,a,b"]
    left[..., v:]["i,a,b,l"] -= t.t2["i,l,a,b"]
    right[..., :v]["j,k,c,d"] += t.t2["j,k,d,c"]
    right[..., v:]["j,k,c,l"] += g.ooov["j,k,l,c"]
    # Only a contiguous piece is one matrix.
    return _views(left, 1, edge), {x: piece.copy() for x, piece in _views(right, 2, edge).items()}


def _charged_factors(g: Integrals, t: Amplitudes, o: Space, v: Space) -> tuple[Tiles, Tiles]:
    """Here p is sorted by its charges, so that each sector is one matrix."""
    labels = np.append(v.labels, o.labels)
    order = np.argsort(labels, kind="stable")
    joined, place = axis_of(labels[order], len(labels), v.group), np.eye(len(labels))[:, order]
    from_d = from_matrix(place[: len(v)], v.axis, joined)
    from_l = from_matrix(place[len(v) :], o.axis, joined)
    left, right = tw.Array(), tw.Array()
    left["i,a,b,p"] = g.ovvv["i,d,a,b"] * from_d["d,p"] - t.t2["i,l,a,b"] * from_l["l,p"]
    right["j,k,c,p"] = t.t2["j,k,d,c"] * from_d["d,p"] + g.ooov["j,k,l,c"] * from_l["l,p"]
    return (
        _by_total_charge(_views(left, 1, 1), o, left.axes[1:], (1, 1, -1)),
        _by_total_charge(_views(_dense(right), 2, 1), o, right.axes[2:], (1, 1)),
    )


def _by_total_charge(
    pieces: Tiles, o: Space, axes: tuple[tw.Axis, ...], signs: tuple[int, ...]
) -> Tiles:
    """Copies with uncharged occupied axes, so that all of one total charge have one layout."""
    found, blanks = {}, {}
    for tile, piece in pieces.items():
        total = int(reduce(pair_labels, o.labels[list(tile)]))
        if total not in blanks:
            own = (tw.Axis([1]),) * len(tile) + axes
            rule = rule_of(own, (0,) * len(tile) + signs, total)
            blanks[total] = tw.zeros(piece.shape, tiles=own, rule=rule, distribution="replicated")
        found[tile] = copy = blanks[total].copy()
        copy["p,q,r,s"] += piece["p,q,r,s"].mask(copy["p,q,r,s"])
    return found


def _views(array: tw.Array, occupied_axes: int, edge: int) -> Tiles:
    tiles = product(range(-(-array.shape[0] // edge)), repeat=occupied_axes)
    return {x: array[tuple(slice(n * edge, (n + 1) * edge) for n in x)] for x in tiles}


def _zeros(shape: tuple[int, ...]) -> tw.Array:
    return tw.zeros(shape, distribution="replicated")


def _dense(array: tw.Array) -> tw.Array:
    copy, names = _zeros(array.shape), ",".join("pqrs"[: array.ndim])
    copy[names] += array[names]
    return copy
