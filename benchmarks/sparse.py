"""Block-sparse products: random, banded, uneven, with symmetry blocks, and fully stored."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch

import tilewise as tw
from benchmarks.blocks import Blocks, Peer, Side, batched_peers, bsr_peer
from benchmarks.machine import Machine
from benchmarks.race import Limit, flops_per_term, gemm_limit, race
from benchmarks.results import OURS, Aim, Case, Row

# For each tile edge, the target and the goal as shares of the GEMM rate.
CPU_AIMS = {
    6: (0.42, 0.5),
    8: (0.3, 0.6),
    9: (0.55, 0.8),
    14: (0.7, 0.9),
    16: (0.5, 0.8),
    19: (0.75, 0.9),
    32: (0.7, 0.9),
    128: (0.75, 0.9),
}
GPU_AIMS = {32: (0.45, 0.7), 64: (0.65, 0.85), 128: (0.75, 0.9), 256: (0.8, 0.95)}
_MIXED = {(5, 13, 23): (0.15, 0.25), tuple(range(17, 151)): (0.55, 0.75)}
_SYMMETRIC, _ENVIRONMENT = (0.45, 0.7), (0.25, 0.5)

# Says which tiles are stored, given the sides of a matrix.
Pattern = Callable[[Side, Side], np.ndarray]


def sparse(machine: Machine) -> Iterator[Case]:
    n = machine.extent(machine.choose(2048, 8192, 16384), 2)
    half = machine.extent(machine.choose(2048, 4096, 8192), 2)
    edge = 64 if machine.on_gpu else 16
    for dtype in machine.types():
        for size, aim in (GPU_AIMS if machine.on_gpu else CPU_AIMS).items():
            measure = partial(_product, machine, [even(n, size)] * 3, at_random(0.1))
            aims = (Aim("limit", "each", *aim),) if dtype == "float64" else ()
            yield Case(f"Block-sparse, n = {n}", f"edge {size}", dtype, measure, aims)
        others = {
            f"banded, n = {half}, edge {edge}": ([even(half, edge)] * 3, _banded),
            f"uneven, n = {half}, edges {edge // 4 + 1} to {5 * edge // 2}": (
                [_uneven(half, edge, seed) for seed in range(3)],
                at_random(0.1),
            ),
            "rank 4, symmetry blocks": _symmetric(machine),
        }
        for name, (sides, pattern) in others.items():
            measure = partial(_product, machine, sides, pattern)
            aims = (Aim("limit", "each", *_SYMMETRIC),) * (machine.on_gpu and "rank 4" in name)
            yield Case(
                "Other block patterns", name, dtype, measure, (Aim("peer", "each", 1), *aims)
            )
        for edges, aim in _MIXED.items() if machine.on_gpu else ():
            sides = [_mixed(half, edges, seed) for seed in range(3)]
            measure = partial(_product, machine, sides, at_random(0.1))
            name = f"n = {sum(sides[0].edges)}, {len(edges)} edges from {edges[0]} to {edges[-1]}"
            yield Case("Mixed edges", name, dtype, measure, (Aim("limit", "each", *aim),))
        if machine.on_gpu:
            measure = partial(_environment, machine, bond := machine.extent(1000, 1))
            aims = (Aim("limit", "each", *_ENVIRONMENT),)
            yield Case("U(1)×U(1) environment", f"bond {bond}", dtype, measure, aims)
        for size in (edge, 4 * edge):
            measure = partial(_fully_stored, machine, machine.choose(half // 2, half, half), size)
            aims = (Aim("limit", "each", 1 / 1.15, 1),)
            yield Case("Fully stored sparse", f"edge {size}", dtype, measure, aims)


def even(n: int, edge: int) -> Side:
    return Side([[edge] * max(2, n // edge)])


def at_random(fill: float, seed: int = 0) -> Pattern:
    rng = np.random.default_rng(seed)

    def pattern(rows: Side, columns: Side) -> np.ndarray:
        stored = rng.random((len(rows.edges), len(columns.edges))) < fill
        stored[0, 0] = True  # so that even a dry run has a product
        return stored

    return pattern


def _banded(rows: Side, columns: Side) -> np.ndarray:
    i, j = np.ogrid[: len(rows.edges), : len(columns.edges)]
    return abs(i - j) <= len(rows.edges) // 20


def _uneven(n: int, edge: int, seed: int) -> Side:
    return _mixed(n, (edge // 4 + 1, edge // 2 + 1, edge - 3, edge + 2, 5 * edge // 2), seed)


def _mixed(n: int, sizes: tuple[int, ...], seed: int) -> Side:
    repeats = max(1, round(n / sum(sizes)))
    return Side([np.random.default_rng(seed).permutation(sizes * repeats).tolist()])


def _symmetric(machine: Machine) -> tuple[list[Side], Pattern]:
    """``t[i,j,c,d] V[c,d,a,b]`` in a group of eight irreps, with a median block of about 80."""
    rng = np.random.default_rng(0)
    counts = (8, 8) if machine.shrink > 1 else machine.choose((8, 16), (16, 16), (16, 24))
    occupied, virtual = (rng.permutation([1, 2, 2, 3, 3, 4, 5, 8] * (n // 8)) for n in counts)

    def irreps(side: Side) -> np.ndarray:
        first, second = (np.arange(len(axis)) * 8 // len(axis) for axis in side.axes)
        return (first[:, None] ^ second).ravel()

    sides = [Side([edges.tolist()] * 2) for edges in (occupied, virtual, virtual)]
    return sides, lambda rows, columns: irreps(rows)[:, None] == irreps(columns)


def blocks(machine: Machine, dtype: str, rows: Side, columns: Side, pattern: Pattern) -> Blocks:
    stored = pattern(rows, columns)
    absent = torch.from_numpy(~stored[:, columns.tile_of_row]).to(machine.device)
    absent = absent[torch.from_numpy(rows.tile_of_row).to(machine.device)]
    dense = machine.random(absent.shape, dtype).masked_fill_(absent, 0)
    return Blocks(dense, rows, columns, stored)


def as_sparse(machine: Machine, matrix: Blocks) -> tw.Array:
    tiles = tuple(tuple(edges) for side in (matrix.rows, matrix.columns) for edges in side.axes)
    tensor = matrix.dense.view(matrix.rows.shape + matrix.columns.shape)
    return tw.asarray(machine.native(tensor), tiles=tiles, sparse=True)


def _product(machine: Machine, sides: Sequence[Side], pattern: Pattern, row: Row) -> None:
    rows, depth, columns = sides
    a = blocks(machine, row.dtype, rows, depth, pattern)
    b = blocks(machine, row.dtype, depth, columns, pattern)
    terms = int((rows.edges @ a.stored) * depth.edges @ (b.stored @ columns.edges))
    row.flops = flops_per_term(row.dtype) * terms
    subscripts = "ik,kj->ij" if len(rows.axes) == 1 else "ijcd,cdab->ijab"

    def apply(c: Any, vector: torch.Tensor) -> torch.Tensor:
        return machine.tensor(c).view(len(a.dense), -1) @ vector

    ours = partial(tw.einsum, subscripts, as_sparse(machine, a), as_sparse(machine, b))
    peers = {OURS: Peer(ours, apply)}
    if "SciPy" in machine.peers and all(len(set(side.edges)) == 1 for side in sides):
        peers["SciPy BSR"] = bsr_peer(machine, a, b)
    # On a CPU, gathering many millions of small tiles takes seconds, and SciPy is the faster.
    if "SciPy BSR" not in peers or a.stored.sum(axis=0) @ b.stored.sum(axis=1) < 2**22:
        peers |= batched_peers(machine, a, b)
    # A dense GEMM runs where it is affordable; elsewhere it does a hundred times the work.
    if prod(prod(side.shape) for side in sides) <= machine.choose(2**32, 2**36.2, 2**39.2):
        peers["Dense GEMM"] = Peer(partial(torch.mm, a.dense, b.dense), apply)

    # Multiplying by a random vector checks every element, and spares a dense product.
    vector = machine.random([b.dense.shape[1]], row.dtype)
    race(
        machine,
        row,
        {name: peer.call for name, peer in peers.items()},
        gemm_limit(machine, row.dtype, row.flops),
        expected=a.dense @ (b.dense @ vector),
        read=lambda name, result: peers[name].apply(result, vector),
    )


def _environment(machine: Machine, bond: int, row: Row) -> None:
    """An environment of the Hubbard chain times two sites. Each charge's spread is Gaussian."""
    charges = list(product(range(-3, 4), repeat=2))
    weights = np.exp(-np.square(charges).sum(axis=1) / 2.2)
    sizes = np.maximum(np.round(bond * weights / weights.sum()), 1).astype(int).tolist()
    site, channel = (
        list(product((0, 1), repeat=2)),
        [(0, 0), (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)],
    )
    a, s, u = (
        tw.Axis(edges, charges=own, group="U1xU1")
        for edges, own in ((sizes, charges), ([1] * 4, site), ([1] * 6, channel))
    )
    settings = {"dtype": row.dtype, "device": machine.device}
    E = tw.random(tiles=(a, u, a), rule=tw.Rule((1, -1, -1)), **settings)
    T = tw.random(tiles=(a, s, s, a), rule=tw.Rule((1, 1, 1, -1), (1, 1)), **settings)
    subscripts = "cua,astb->custb"
    row.flops = tw.explain(subscripts, E, T).flops
    dense = partial(torch.tensordot, machine.tensor(E), machine.tensor(T), 1)
    contestants = {OURS: partial(tw.einsum, subscripts, E, T), "Dense GEMM": dense}
    race(machine, row, contestants, gemm_limit(machine, row.dtype, row.flops))


def _fully_stored(machine: Machine, n: int, edge: int, row: Row) -> None:
    a, b = (machine.random((n, n), row.dtype) for _ in "ab")
    A, B = (tw.asarray(machine.native(x), tiles=edge, sparse=True) for x in (a, b))
    dense = partial(tw.einsum, "ik,kj->ij", machine.shared(a), machine.shared(b))
    row.flops = flops_per_term(row.dtype) * n**3
    contestants = {OURS: partial(tw.einsum, "ik,kj->ij", A, B)}
    race(
        machine, row, contestants, Limit("Dense tilewise", {OURS: dense}), expected=a @ b, rounds=2
    )
