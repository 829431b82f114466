"""The slices of (T): three tiles of occupied orbitals each, which ranks share out."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.host import memory_of
from tilewise.chem.integrals import Integrals
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_all_ranks, from_first_rank, ranks_on_a_node
from tilewise.chem.triples.energy import CudaPass, HostPass
from tilewise.chem.triples.layout import Layout, Sizes
from tilewise.chem.triples.operands import Operands

# Elements in X for one order of a slice: enough that its statements cost little to launch.
_HOST_SLICE = 1 << 20
_GPU_SLICE = 1 << 26
_LONGEST_EDGE = 32  # so that a grid of a card can number a slice's triples
# The share of the device in which three-virtual integrals wait that could be made again.
_KEPT = 0.2
_REPORTS = 50
# A report waits for the card, so it comes only after so many elements in each slot.
_LEAST_REPORTED = 1 << 31


def tile_edge(problem: Problem, device: str) -> int:
    (o, v), wanted = problem.spaces, _HOST_SLICE
    labels = len(np.unique(v.labels))
    if not tw.compute.get_backend(device).on_host:
        # Each label takes launches of its own. The products fill about a tenth of the card.
        wanted = min(_GPU_SLICE * labels, (memory_of(device) or 0) // 512)
    edge = round((wanted * labels) ** (1 / 3) / len(v))
    tiles = -(-len(o) // min(max(edge, 1), _LONGEST_EDGE))
    return -(-len(o) // tiles)


def triples_elements(problem: Problem, device: str) -> int:
    """About what each rank holds: the matrices, their products and the factors of U."""
    (o, v), edge = map(len, problem.spaces), tile_edge(problem, device)
    labels, tiles = len(np.unique(problem.spaces[1].labels)), -(-o // edge)
    if problem.hamiltonian.fitted:
        tiles = min(tiles, _room(problem, edge, device) + 3)
    left = edge * v * v * (v + o)  # which is dense while it is made
    return (tiles * left + 8 * (edge * v) ** 3) // labels + 2 * left + 4 * o * o * v * (v + o)


def _room(problem: Problem, edge: int, device: str) -> int:
    o, v = problem.spaces
    each = 8 * edge * len(v) ** 2 * (len(v) + len(o)) / len(np.unique(v.labels))
    sharers = ranks_on_a_node() if device == "cpu" else 1
    return int(min(from_all_ranks(_KEPT * (memory_of(device) or 0) / sharers // each)))


class Triples:
    def __init__(self, problem: Problem, g: Integrals, t: Amplitudes) -> None:
        self._problem, self._g, self._t = problem, g, t
        self.edge = edge = from_first_rank(lambda: tile_edge(problem, t.t1.device))
        # Three electrons cannot leave one orbital, nor two a spin orbital.
        least = 1 if edge > 1 else 2 if problem.closed else 3
        tiles = range(-(-len(problem.spaces[0]) // edge))
        self.slices = [s for s in combinations_with_replacement(tiles, 3) if len(set(s)) >= least]

    def parts(self, first: int) -> Iterator[tuple[int, float]]:
        """From slice ``first`` on, now and then: the slices done, and the latest ones' energy."""
        if first == len(self.slices):
            return
        (o, v), closed, device = self._problem.spaces, self._problem.closed, self._t.t1.device
        kind = CudaPass if device.startswith("cuda") else HostPass
        layout = Layout(o, v, closed, self.edge, kind.box, kind.alignment)
        tables, starts = layout.tables(self.slices)
        operands = Operands(self._g, self._t, layout, _room(self._problem, self.edge, device))
        sizes = Sizes(
            *(len(o), len(v), tables.lines.shape[2], len(tables.boxes)),
            *(self.edge, int(layout.offsets[-1])),
            *(6 if closed else 3, len(operands.singles), int(tables.triples[:, 4].max(initial=1))),
        )
        with tw.options(comm=None):
            energies = np.append(o.energies, v.energies)
            energy = kind(tables, sizes, operands.pairs, operands.singles, energies)
            products = tw.zeros((3 if len(layout.tiles) > 1 else 1) * sizes.slot + 1, device=device)

        @cache
        def target(start: int, rows: int, columns: int) -> tw.Array:
            matrix: tw.Array = products[start : start + rows * columns].reshape(rows, columns)
            return matrix

        def add(number: int) -> None:
            k, j, i = self.slices[number]
            left = operands.left((i, j, k))
            for slot, (tile, pair) in enumerate([(i, (k, j)), (j, (k, i)), (k, (j, i))]):
                if tile not in (i, j)[:slot]:
                    offsets = (slot * sizes.slot + layout.offsets[:-1]).tolist()
                    for start, x, y in zip(offsets, left[tile], operands.right[pair], strict=True):
                        if x.size and y.size:
                            target(start, y.shape[1], len(x))["n,m"] = x["m,p"] * y["p,n"]
            energy.add(products, int(starts[number]), int(starts[number + 1] - starts[number]))

        world, total = tw.world(), len(self.slices)
        least = _LEAST_REPORTED // (sizes.slot + 1) if kind is CudaPass else 1
        step = world.size * max(-(-total // (_REPORTS * world.size)), least)
        for start in range(first, total, step):
            # Each rank takes whole slices, and sends nothing until they are done.
            with tw.options(comm=None):
                for number in range(total)[start : start + step][world.rank :: world.size]:
                    add(number)
                part = energy.take()
            yield min(start + step, total), math.fsum(from_all_ranks(part))
