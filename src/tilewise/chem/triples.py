"""The (T) correction, a slice of occupied triples at a time. The triples are never stored.

Both kinds of reference start from the same product, and divide by the same gaps:

    X = <id|ab> t[j,k,d,c] - t[i,l,a,b] <jk|lc>
    U = <ij|ab> t[k,c] + t[i,j,a,b] f[k,c]
    D = ε_i + ε_j + ε_k - ε_a - ε_b - ε_c

A closed shell follows Rendell, Lee and Komornicki (1991), with P summing over the six orders of the
pairs (i, a), (j, b), (k, c):

    W = P X
    Z = (4 W_abc + W_bca + W_cab - 2 W_acb - 2 W_bac - 2 W_cba) / D
    E = Σ (W + P U / 2) Z / 3

Spin orbitals follow Watts, Gauss and Bartlett (1993), with C summing over three cyclic orders:

    W = C(abc) C(ijk) X
    E = Σ W C(ijk) (X + U) / 12 D

The sum over a, b, c does not depend on the order of i, j, k, so only tiles I ≥ J ≥ K are visited.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement, permutations, product
from typing import TypeAlias

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.host import from_all_ranks
from tilewise.chem.integrals import Integrals
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.sectors import axis_of, from_matrix, pair_labels, rule_of

# Elements in a slice: enough that launching its statements costs little beside running them.
# Larger slices leave the cache, and repeat more triples where two of their tiles coincide.
_HOST_SLICE = 1 << 17
_GPU_SLICE = 1 << 24
# With charges a slice is a single triple, so that few plans serve all. It may be this much smaller.
_THINNER = 16
_REPORTS = 50
# With a smaller norm, f[k,c] adds less than 1e-9 hartree.
_HARTREE_FOCK = 1e-7

_Tiles: TypeAlias = dict[tuple[int, ...], tw.Array]


@dataclass(frozen=True)
class Slicing:
    edge: int  # of the tiles of occupied orbitals
    charged: bool  # whether slices are block-sparse
    elements: int  # in a slice


@dataclass(frozen=True, eq=False)
class _Operands:
    """What the slices read, cut into an array for each tile of occupied orbitals."""

    # Joining the summed indices d and l into one, p, makes X a single product.
    left: _Tiles  # [i, a, b, p]: <id|ab> and -t[i,l,a,b]
    right: _Tiles  # [j, k, c, p]: t[j,k,d,c] and <jk|lc>
    disconnected: list[tuple[_Tiles, _Tiles]]  # the factors [i, j, a, b] and [k, c] of U
    e_occupied: _Tiles
    e_virtual: tw.Array

    @property
    def share(self) -> float:
        """Of the connected triples, for each term of U: so one plan serves both terms."""
        return 1 / len(self.disconnected)


def slicing(o: Space, v: Space, device: str) -> Slicing:
    wanted = _HOST_SLICE if tw.compute.get_backend(device).on_host else _GPU_SLICE
    sparse = len(v) ** 3 // len(np.unique(v.labels))
    if v.group and sparse * _THINNER >= wanted:
        return Slicing(1, True, sparse)
    tiles = -(-len(o) // max(1, round(wanted ** (1 / 3) / len(v))))
    edge = -(-len(o) // tiles)
    return Slicing(edge, False, (edge * len(v)) ** 3)


class Triples:
    def __init__(self, problem: Problem, g: Integrals, t: Amplitudes) -> None:
        self._g, self._t = g, t
        self._spaces, self._closed = spaces, closed = problem.spaces, problem.reference.closed
        self.slicing = cut = slicing(*spaces, t.t1.device)
        # Three electrons cannot leave one orbital, nor two a spin orbital.
        least = 1 if cut.edge > 1 else 2 if closed else 3
        tiles = range(-(-len(spaces[0]) // cut.edge))
        self.slices = [s for s in combinations_with_replacement(tiles, 3) if len(set(s)) >= least]

    def parts(self, first: int) -> Iterator[tuple[int, float]]:
        """From slice ``first`` on, now and then: the slices done, and the latest ones' energy."""
        if first == len(self.slices):
            return
        device = self._t.t1.device
        add_slice = _add_closed_slice if self._closed else _add_open_slice
        operands = _operands(self._g, self._t, *self._spaces, self.slicing)
        world, total = tw.world(), len(self.slices)
        step = world.size * -(-total // (_REPORTS * world.size))
        for start in range(first, total, step):
            # Each rank takes whole slices, and sends nothing until they are done.
            with tw.options(comm=None):
                energy = tw.zeros((), device=device)
                for k, j, i in self.slices[start : start + step][world.rank :: world.size]:
                    add_slice(energy, operands, i, j, k)
            yield min(start + step, total), math.fsum(from_all_ranks(float(energy)))


def _operands(g: Integrals, t: Amplitudes, o: Space, v: Space, cut: Slicing) -> _Operands:
    """Each new layout costs a plan, and the views of one dense array share theirs."""
    labels = np.append(v.labels, o.labels)
    order = np.argsort(labels, kind="stable")
    joined, place = axis_of(labels[order], len(labels), v.group), np.eye(len(labels))[:, order]
    from_d = from_matrix(place[: len(v)], v.axis, joined)
    from_l = from_matrix(place[len(v) :], o.axis, joined)
    left, right = tw.Array(), tw.Array()
    left["i,a,b,p"] = g.ovvv["i,d,a,b"] * from_d["d,p"] - t.t2["i,l,a,b"] * from_l["l,p"]
    right["j,k,c,p"] = t.t2["j,k,d,c"] * from_d["d,p"] + g.ooov["j,k,l,c"] * from_l["l,p"]

    def views(array: tw.Array, occupied_axes: int) -> _Tiles:
        tiles = product(range(-(-len(o) // cut.edge)), repeat=occupied_axes)
        return {x: array[tuple(slice(n * cut.edge, (n + 1) * cut.edge) for n in x)] for x in tiles}

    def charged(pieces: _Tiles, axes: tuple[tw.Axis, ...], signs: tuple[int, ...]) -> _Tiles:
        """With their occupied axes uncharged, all pieces of one total charge have one layout."""
        found, with_total = {}, {}
        for tile, piece in pieces.items():
            total = int(reduce(pair_labels, o.labels[list(tile)]))
            if total not in with_total:
                own = (tw.Axis([1]),) * len(tile) + axes
                rule = rule_of(own, (0,) * len(tile) + signs, total)
                with_total[total] = tw.zeros(
                    piece.shape, tiles=own, rule=rule, distribution="replicated"
                )
            found[tile] = copy = with_total[total].copy()
            copy["p,q,r,s"] += piece["p,q,r,s"].mask(copy["p,q,r,s"])
        return found

    if cut.charged:
        lefts = charged(views(left, 1), left.axes[1:], (1, 1, -1))
        rights = charged(views(_dense(right), 2), right.axes[2:], (1, 1))
    else:
        lefts = views(_dense(left), 1)
        rights = {tile: piece.copy() for tile, piece in views(_dense(right), 2).items()}
    del left, right
    factors = [(g.oovv, t.t1)]
    if g.fov["i,a"].norm() >= _HARTREE_FOCK:
        factors.append((t.t2, g.fov))
    return _Operands(
        left=lefts,
        right=rights,
        disconnected=[(views(_dense(x), 2), views(_dense(y), 1)) for x, y in factors],
        e_occupied=views(_dense(g.e_occupied), 1),
        e_virtual=g.e_virtual.redistribute("replicated"),
    )


def _dense(array: tw.Array) -> tw.Array:
    """A dense copy on every rank."""
    copy, names = tw.zeros(array.shape, distribution="replicated"), ",".join("pqrs"[: array.ndim])
    copy[names] += array[names]
    return copy


def _gaps(operands: _Operands, i: int, j: int, k: int) -> tw.Expression:
    eo, ev = operands.e_occupied, operands.e_virtual
    return eo[i,]["i"] + eo[j,]["j"] + eo[k,]["k"] - ev["a"] - ev["b"] - ev["c"]


def _products(operands: _Operands, orders: list[tuple[int, ...]]) -> _Tiles:
    """X for these orders of three tiles. Where two tiles coincide, so do some of the products."""
    X = {order: tw.Array() for order in orders}
    for (x, y, z), term in X.items():
        term["i,a,b,j,k,c"] = operands.left[x,]["i,a,b,p"] * operands.right[y, z]["j,k,c,p"]
    return X


def _add_closed_slice(energy: tw.Array, operands: _Operands, i: int, j: int, k: int) -> None:
    X = _products(operands, list(permutations((i, j, k))))
    W, S, Z = tw.Array(), tw.Array(), tw.Array()
    W["i,j,k,a,b,c"] = (
        X[i, j, k]["i,a,b,j,k,c"]
        + X[i, k, j]["i,a,c,k,j,b"]
        + X[j, i, k]["j,b,a,i,k,c"]
        + X[j, k, i]["j,b,c,k,i,a"]
        + X[k, i, j]["k,c,a,i,j,b"]
        + X[k, j, i]["k,c,b,j,i,a"]
    )
    # The odd permutations of W are the even ones with a and b swapped.
    S["i,j,k,a,b,c"] = W["i,j,k,a,b,c"] + W["i,j,k,b,c,a"] + W["i,j,k,c,a,b"]
    Z["i,j,k,a,b,c"] = (3 * W["i,j,k,a,b,c"] + S["i,j,k,a,b,c"] - 2 * S["i,j,k,b,a,c"]) / _gaps(
        operands, i, j, k
    )
    for pair, single in operands.disconnected:
        V = (
            operands.share * W["i,j,k,a,b,c"]
            + pair[i, j]["i,j,a,b"] * single[k,]["k,c"]
            + pair[i, k]["i,k,a,c"] * single[j,]["j,b"]
            + pair[j, k]["j,k,b,c"] * single[i,]["i,a"]
        )
        energy[""] += len(X) / 3 * V * Z["i,j,k,a,b,c"]


def _add_open_slice(energy: tw.Array, operands: _Operands, i: int, j: int, k: int) -> None:
    X = _products(operands, [(i, j, k), (j, k, i), (k, i, j)])
    Y, Z = tw.Array(), tw.Array()
    Y["i,j,k,a,b,c"] = (
        X[i, j, k]["i,a,b,j,k,c"] + X[j, k, i]["j,a,b,k,i,c"] + X[k, i, j]["k,a,b,i,j,c"]
    )
    W = Y["i,j,k,a,b,c"] + Y["i,j,k,b,c,a"] + Y["i,j,k,c,a,b"]
    Z["i,j,k,a,b,c"] = W / _gaps(operands, i, j, k)
    for pair, single in operands.disconnected:
        V = (
            operands.share * Y["i,j,k,a,b,c"]
            + pair[i, j]["i,j,a,b"] * single[k,]["k,c"]
            - pair[i, k]["i,k,a,b"] * single[j,]["j,c"]
            + pair[j, k]["j,k,a,b"] * single[i,]["i,c"]
        )
        energy[""] += len(set(permutations((i, j, k)))) / 12 * V * Z["i,j,k,a,b,c"]
