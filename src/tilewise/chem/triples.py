"""The closed-shell (T) correction, a slice of occupied triples at a time.

In the form of Rendell, Lee and Komornicki (1991), with P summing over the six orders of the
pairs (i, a), (j, b), (k, c):

    X = <ib|ad> t[j,k,d,c] - t[i,l,a,b] <jk|lc>
    W = P X
    V = W + P [ <ij|ab> t[k,c] + t[i,j,a,b] f[k,c] ] / 2
    Z = (4 W_abc + W_bca + W_cab - 2 W_acb - 2 W_bac - 2 W_cba) / D
    D = ε_i + ε_j + ε_k - ε_a - ε_b - ε_c
    E = Σ V Z / 3

The sum over a, b, c does not depend on the order of i, j, k, so only tiles I ≥ J ≥ K are visited.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement, permutations, product
from typing import TypeAlias

import tilewise as tw
from tilewise.chem.equations import Amplitudes
from tilewise.chem.integrals import Integrals

# Elements in a slice: enough that launching its statements costs little beside running them.
# Larger slices leave the cache, and repeat more triples where two of their tiles coincide.
_HOST_SLICE = 1 << 17
_GPU_SLICE = 1 << 24
_REPORTS = 50

_Tiles: TypeAlias = dict[tuple[int, ...], tw.Array]


@dataclass(frozen=True, eq=False)
class _Operands:
    """What the slices read, cut into one contiguous array for each tile of occupied orbitals."""

    # Joining the summed indices d and l into one, p, makes X a single GEMM.
    left: _Tiles  # [i, a, b, p]: <ib|ad>, then -t[i,l,a,b]
    right: _Tiles  # [j, k, c, p]: t[j,k,d,c], then <jk|lc>
    disconnected: list[tuple[_Tiles, _Tiles]]  # factors [i, j, a, b] and [k, c]
    e_occupied: _Tiles
    e_virtual: tw.Array


def triples_energy(g: Integrals, t: Amplitudes, report: Callable[[int, int], object]) -> float:
    """The correction; ``report(done, total)`` follows the slices."""
    o, v = t.t1.shape
    edge = _tile_edge(o, v, on_host=t.t1.device in ("cpu", "reference"))
    operands = _operands(g, t, edge)
    tiles = range(len(operands.e_occupied))
    # Three electrons cannot leave one orbital, so i = j = k adds nothing.
    slices = [s for s in combinations_with_replacement(tiles, 3) if edge > 1 or len(set(s)) > 1]
    energy = tw.zeros(())
    report(0, len(slices))
    for done, (third, second, first) in enumerate(slices, 1):
        _add_slice(energy, operands, first, second, third)
        if done * _REPORTS // len(slices) > (done - 1) * _REPORTS // len(slices):
            tw.synchronize()  # or progress would count work that is only queued
            report(done, len(slices))
    return float(energy)


def _tile_edge(o: int, v: int, on_host: bool) -> int:
    wanted = max(1, round((_HOST_SLICE if on_host else _GPU_SLICE) ** (1 / 3) / v))
    tiles = -(-o // wanted)
    return -(-o // tiles)


def _operands(g: Integrals, t: Amplitudes, edge: int) -> _Operands:
    def cut(array: tw.Array, axes: int) -> _Tiles:
        numbers = product(*(range(len(sizes)) for sizes in array.tiles[:axes]))
        return {tile: array.blocks[tile].copy() for tile in numbers}

    o, v = t.t1.shape
    left = tw.zeros((o, v, v, v + o), tiles=(edge, v, v, (v, o)))
    left.blocks[..., 0]["i,a,b,d"] = g.ovvv["i,b,a,d"]
    left.blocks[..., 1]["i,a,b,l"] = -t.t2["i,l,a,b"]
    right = tw.zeros((o, o, v, v + o), tiles=(edge, edge, v, (v, o)))
    right.blocks[..., 0]["j,k,c,d"] = t.t2["j,k,d,c"]
    right.blocks[..., 1]["j,k,c,l"] = g.ooov["j,k,l,c"]
    factors = [(g.oovv, t.t1)] if g.hartree_fock else [(g.oovv, t.t1), (t.t2, g.fov)]
    return _Operands(
        left=cut(left, 1),
        right=cut(right, 2),
        disconnected=[
            (cut(pair.retile((edge, edge, v, v)), 2), cut(single.retile((edge, v)), 1))
            for pair, single in factors
        ],
        e_occupied=cut(g.e_occupied.retile(edge), 1),
        e_virtual=g.e_virtual,
    )


def _add_slice(energy: tw.Array, operands: _Operands, i: int, j: int, k: int) -> None:
    # Where two tiles coincide, so do some of the six products.
    X = {order: tw.Array() for order in permutations((i, j, k))}
    for (x, y, z), term in X.items():
        term["i,a,b,j,k,c"] = operands.left[x,]["i,a,b,p"] * operands.right[y, z]["j,k,c,p"]
    W, S = tw.Array(), tw.Array()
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
    eo, ev = operands.e_occupied, operands.e_virtual
    D = eo[i,]["i"] + eo[j,]["j"] + eo[k,]["k"] - ev["a"] - ev["b"] - ev["c"]
    Z = (3 * W["i,j,k,a,b,c"] + S["i,j,k,a,b,c"] - 2 * S["i,j,k,b,a,c"]) / D
    V = W["i,j,k,a,b,c"]
    for pair, single in operands.disconnected:
        V += (
            pair[i, j]["i,j,a,b"] * single[k,]["k,c"]
            + pair[i, k]["i,k,a,c"] * single[j,]["j,b"]
            + pair[j, k]["j,k,b,c"] * single[i,]["i,a"]
        )
    energy[""] += len(X) / 3 * V * Z
