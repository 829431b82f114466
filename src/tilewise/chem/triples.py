"""The closed-shell (T) correction, a slice of occupied triples at a time.

In the form of Rendell, Lee and Komornicki (1991), with P summing over the six orders of the
pairs (i, a), (j, b), (k, c):

    W = P [ <ib|ad> t[j,k,d,c] - t[i,l,a,b] <jk|lc> ]
    V = W + P [ <ij|ab> t[k,c] + t[i,j,a,b] f[k,c] ] / 2
    Z = (4 W_abc + W_bca + W_cab - 2 W_acb - 2 W_bac - 2 W_cba) / D
    D = ε_i + ε_j + ε_k - ε_a - ε_b - ε_c
    E = Σ V Z / 3

The sum over a, b, c does not depend on the order of i, j, k, so only tiles I ≥ J ≥ K are visited.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement, permutations

import tilewise as tw
from tilewise.chem.equations import Amplitudes
from tilewise.chem.integrals import Integrals

# Elements in a slice: enough that launching its statements costs little beside running them.
# Larger slices leave the cache, and repeat more triples where two of their tiles coincide.
_HOST_SLICE = 1 << 17
_GPU_SLICE = 1 << 24
_REPORTS = 50


@dataclass(frozen=True, eq=False)
class _Operands:
    """What a slice reads, with the occupied axes that it cuts in front and tiled."""

    # Joining the summed indices d and l into one, p, makes each term of W a single product.
    left: tw.Array  # [i, a, b, p]: <ib|ad>, then -t[i,l,a,b]
    right: tw.Array  # [j, k, p, c]: t[j,k,d,c], then <jk|lc>
    disconnected: list[tuple[tw.Array, tw.Array]]  # factors [i, j, a, b] and [k, c]
    e_occupied: tw.Array
    e_virtual: tw.Array


def triples_energy(
    g: Integrals, t: Amplitudes, report: Callable[[int, int], None], edge: int | None = None
) -> float:
    """The correction; ``report(done, total)`` follows the slices, of ``edge``³ triples each."""
    o, v = t.t1.shape
    edge = edge or _tile_edge(o, v, on_host=t.t1.device in ("cpu", "reference"))
    operands = _operands(g, t, edge)
    tiles = range(len(operands.e_occupied.tiles[0]))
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
    o, v = t.t1.shape
    left = tw.zeros((o, v, v, v + o), tiles=(edge, v, v, (v, o)))
    left.blocks[:, :, :, 0]["i,a,b,d"] = g.ovvv["i,b,a,d"]
    left.blocks[:, :, :, 1]["i,a,b,l"] = -t.t2["i,l,a,b"]
    right = tw.zeros((o, o, v + o, v), tiles=(edge, edge, (v, o), v))
    right.blocks[:, :, 0]["j,k,d,c"] = t.t2["j,k,d,c"]
    right.blocks[:, :, 1]["j,k,l,c"] = g.ooov["j,k,l,c"]
    factors = [(g.oovv, t.t1)] if g.hartree_fock else [(g.oovv, t.t1), (t.t2, g.fov)]
    disconnected = [(x.retile((edge, edge, v, v)), y.retile((edge, v))) for x, y in factors]
    return _Operands(left, right, disconnected, g.e_occupied.retile(edge), g.e_virtual)


def _add_slice(energy: tw.Array, operands: _Operands, *tiles: int) -> None:
    i, j, k = tiles
    A, B = operands.left.blocks, operands.right.blocks
    eo, ev = operands.e_occupied.blocks, operands.e_virtual
    W, S, Z = tw.Array(), tw.Array(), tw.Array()
    W["i,j,k,a,b,c"] = (
        A[i]["i,a,b,p"] * B[j, k]["j,k,p,c"]
        + A[i]["i,a,c,p"] * B[k, j]["k,j,p,b"]
        + A[j]["j,b,a,p"] * B[i, k]["i,k,p,c"]
        + A[j]["j,b,c,p"] * B[k, i]["k,i,p,a"]
        + A[k]["k,c,a,p"] * B[i, j]["i,j,p,b"]
        + A[k]["k,c,b,p"] * B[j, i]["j,i,p,a"]
    )
    # The odd permutations of W are the even ones with a and b swapped.
    S["i,j,k,a,b,c"] = W["i,j,k,a,b,c"] + W["i,j,k,b,c,a"] + W["i,j,k,c,a,b"]
    Z["i,j,k,a,b,c"] = (3 * W["i,j,k,a,b,c"] + S["i,j,k,a,b,c"] - 2 * S["i,j,k,b,a,c"]) / (
        eo[i]["i"] + eo[j]["j"] + eo[k]["k"] - ev["a"] - ev["b"] - ev["c"]
    )
    weight, z = len(set(permutations(tiles))) / 3, Z["i,j,k,a,b,c"]
    energy[""] += weight * z * W["i,j,k,a,b,c"]
    for pair, single in operands.disconnected:
        energy[""] += (
            weight * z * pair.blocks[i, j]["i,j,a,b"] * single.blocks[k]["k,c"]
            + weight * z * pair.blocks[i, k]["i,k,a,c"] * single.blocks[j]["j,b"]
            + weight * z * pair.blocks[j, k]["j,k,b,c"] * single.blocks[i]["i,a"]
        )
