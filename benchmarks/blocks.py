"""Block-sparse products seen as matrices, and how other libraries can compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.machine import Machine
from benchmarks.race import Call


@dataclass(frozen=True)
class Side:
    """The rows or columns of a matrix: one or more tiled axes, taken row-major."""

    axes: Sequence[Sequence[int]]

    @cached_property
    def shape(self) -> list[int]:
        return [sum(edges) for edges in self.axes]

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The rows of each tile."""
        numbers = np.arange(prod(self.shape)).reshape(self.shape)
        ends = [np.cumsum([0, *edges]) for edges in self.axes]
        cuts = product(*(map(slice, end[:-1], end[1:]) for end in ends))
        return [numbers[cut].ravel() for cut in cuts]

    @cached_property
    def edges(self) -> np.ndarray:
        return np.array([len(rows) for rows in self.members])

    @cached_property
    def tile_of_row(self) -> np.ndarray:
        tiles = np.repeat(np.arange(len(self.edges)), self.edges)
        return tiles[np.argsort(np.concatenate(self.members))]

    @cached_property
    def classes(self) -> list["TileClass"]:
        """Tiles by their edge; if there are many different ones, padded to a power of two."""
        edges = self.edges
        padded = edges if len(set(edges)) <= 6 else 2 ** np.ceil(np.log2(edges)).astype(int)
        classes = []
        for edge in np.unique(padded):
            tiles = np.flatnonzero(padded == edge)
            rows = np.full((len(tiles), edge), -1)
            for n, tile in enumerate(tiles):
                rows[n, : edges[tile]] = self.members[tile]
            classes.append(TileClass(tiles, rows))
        return classes


class TileClass(NamedTuple):
    tiles: np.ndarray
    rows: np.ndarray  # (tiles, edge), padded with -1


class Blocks(NamedTuple):
    """A matrix with zeros outside its stored tiles."""

    dense: torch.Tensor
    rows: Side
    columns: Side
    stored: np.ndarray


class Peer(NamedTuple):
    call: Call
    apply: Callable[[Any, torch.Tensor], torch.Tensor]  # multiplies a result by a vector


class _Stack(NamedTuple):
    """The stored tiles of one shape."""

    slots: torch.Tensor  # for each tile of the two classes, its place in the stack or -1
    rows: torch.Tensor
    columns: torch.Tensor


def _stacks(rows: Side, columns: Side, stored: np.ndarray, device: str) -> dict[tuple, _Stack]:
    stacks = {}
    for (m, down), (n, across) in product(enumerate(rows.classes), enumerate(columns.classes)):
        among = stored[np.ix_(down.tiles, across.tiles)]
        slots = np.where(among, among.cumsum().reshape(among.shape) - 1, -1)
        i, j = np.nonzero(among)
        arrays = (slots, down.rows[i], across.rows[j])
        stacks[m, n] = _Stack(*(torch.from_numpy(array).to(device) for array in arrays))
    return stacks


def _values(matrix: Blocks, stack: _Stack) -> torch.Tensor:
    rows, columns = stack.rows[:, :, None], stack.columns[:, None, :]
    return matrix.dense[rows, columns] * ((rows >= 0) & (columns >= 0))


def _pairs(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> list[torch.Tensor]:
    """The slots in A, B and C of every product of two stored tiles."""
    i, k = torch.nonzero(a >= 0, as_tuple=True)
    left, j = torch.nonzero((b >= 0)[k], as_tuple=True)
    return [a[i, k][left], b[k[left], j], c[i[left], j]]


def batched_peers(machine: Machine, a: Blocks, b: Blocks) -> dict[str, Peer]:
    """PyTorch on stacks of equal tiles, with its lists of pairs made beforehand as our plan is."""
    reached = a.stored.astype(np.float32) @ b.stored.astype(np.float32) > 0
    left, right = (_stacks(x.rows, x.columns, x.stored, machine.device) for x in (a, b))
    outputs = _stacks(a.rows, b.columns, reached, machine.device)
    tiles_a = {key: _values(a, stack) for key, stack in left.items()}
    tiles_b = {key: _values(b, stack) for key, stack in right.items()}
    work = []
    for (m, k), n in product(left, range(len(b.columns.classes))):
        x, y = tiles_a[m, k], tiles_b[k, n]
        pairs = _pairs(left[m, k].slots, right[k, n].slots, outputs[m, n].slots)
        # Gathered tiles stay in the cache of a CPU, and fill a GPU.
        budget = 2**26 if machine.on_gpu else 2**16 * machine.threads
        step = max(machine.threads, budget // max(*x.shape[1:], y.shape[2]) ** 2)
        if len(pairs[0]):
            work += [((m, n), x, y, *p) for p in zip(*(s.split(step) for s in pairs), strict=True)]

    def zeros() -> dict[tuple, torch.Tensor]:
        return {
            k: a.dense.new_zeros((*s.rows.shape, s.columns.shape[1])) for k, s in outputs.items()
        }

    def gather() -> dict[tuple, torch.Tensor]:
        c = zeros()
        for key, x, y, from_a, from_b, to_c in work:
            c[key].index_add_(
                0, to_c, torch.bmm(x.index_select(0, from_a), y.index_select(0, from_b))
            )
        return c

    def loop() -> dict[tuple, torch.Tensor]:
        c = zeros()
        for key, x, y, *slots in work:
            for from_a, from_b, to_c in zip(*(s.tolist() for s in slots), strict=True):
                c[key][to_c].addmm_(x[from_a], y[from_b])
        return c

    def apply(c: dict[tuple, torch.Tensor], vector: torch.Tensor) -> torch.Tensor:
        result = vector.new_zeros(len(a.dense))
        for key, stack in outputs.items():
            # Padding holds zeros, so it may land on any row.
            parts = (c[key] @ vector[stack.columns][:, :, None]).flatten()
            result.index_add_(0, stack.rows.flatten().clamp(min=0), parts)
        return result

    peers = {"Gather + bmm": Peer(gather, apply)}
    if not machine.on_gpu and np.median(a.rows.edges) >= 64:
        peers["A GEMM a pair"] = Peer(loop, apply)
    return peers


def bsr_peer(machine: Machine, a: Blocks, b: Blocks) -> Peer:
    """SciPy on even tiles, with a strip of A's rows for each thread."""
    from scipy.sparse import bsr_array

    def strips(matrix: Blocks, parts: Sequence[slice]) -> list[Any]:
        (stack,) = _stacks(matrix.rows, matrix.columns, matrix.stored, "cpu").values()
        tiles, columns = _values(matrix, stack).numpy(), np.nonzero(matrix.stored)[1]
        starts = np.append(0, matrix.stored.sum(axis=1).cumsum())
        result = []
        for part in parts:
            first = starts[part.start : part.stop + 1]
            held = slice(first[0], first[-1])
            shape = ((len(first) - 1) * tiles.shape[1], matrix.dense.shape[1])
            result.append(bsr_array((tiles[held], columns[held], first - first[0]), shape))
        return result

    left, (right,) = strips(a, machine.parts(len(a.stored))), strips(b, [slice(0, len(b.stored))])

    def apply(c: list[Any], vector: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(machine.spread(lambda s: s @ vector.numpy(), c)))

    return Peer(lambda: machine.spread(lambda strip: strip @ right, left), apply)
