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
from itertools import combinations_with_replacement, permutations

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.integrals import Integrals
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_all_ranks, from_first_rank
from tilewise.chem.triples_operands import Operands, Slicing, Tiles, make_operands

# Elements in a slice: enough that launching its statements costs little beside running them.
# Larger slices leave the cache, and repeat more triples where two of their tiles coincide.
_HOST_SLICE = 1 << 17
_GPU_SLICE = 1 << 24
# With charges a slice is a single triple, so that few plans serve all. It may be this much smaller.
_THINNER = 16
_REPORTS = 50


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
        self._spaces, self._closed = spaces, closed = problem.spaces, problem.closed
        self.slicing = cut = from_first_rank(lambda: slicing(*spaces, t.t1.device))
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
        operands = make_operands(self._g, self._t, *self._spaces, self.slicing)
        world, total = tw.world(), len(self.slices)
        step = world.size * -(-total // (_REPORTS * world.size))
        for start in range(first, total, step):
            # Each rank takes whole slices, and sends nothing until they are done.
            with tw.options(comm=None):
                energy = tw.zeros((), device=device)
                for k, j, i in self.slices[start : start + step][world.rank :: world.size]:
                    add_slice(energy, operands, i, j, k)
            yield min(start + step, total), math.fsum(from_all_ranks(float(energy)))


def _gaps(operands: Operands, i: int, j: int, k: int) -> tw.Expression:
    eo, ev = operands.e_occupied, operands.e_virtual
    return eo[i,]["i"] + eo[j,]["j"] + eo[k,]["k"] - ev["a"] - ev["b"] - ev["c"]


def _products(operands: Operands, orders: list[tuple[int, ...]]) -> Tiles:
    """X for these orders of three tiles. Where two tiles coincide, so do some of the products."""
    X = {order: tw.Array() for order in orders}
    for (x, y, z), term in X.items():
        term["i,a,b,j,k,c"] = operands.left[x,]["i,a,b,p"] * operands.right[y, z]["j,k,c,p"]
    return X


def _add_closed_slice(energy: tw.Array, operands: Operands, i: int, j: int, k: int) -> None:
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


def _add_open_slice(energy: tw.Array, operands: Operands, i: int, j: int, k: int) -> None:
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
