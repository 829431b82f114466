"""Looks for the boxes that are estimated to be fastest.

Each group of indices offers the edges that cover it well with a given number of positions. They
are put together for every way of dealing the warps out, and the best few ways get a closer look.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from math import prod
from operator import mul

import numpy as np

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.box_cost import (
    GROUPS,
    Floats,
    Geometry,
    Schedule,
    count_work,
    estimate,
)
from tilewise.compute.cuda.contract.box_shapes import Box, K, Warp, round_terms, warps
from tilewise.compute.cuda.contract.box_weights import WEIGHTS
from tilewise.compute.cuda.contract.indexing import A, B, C, reach
from tilewise.compute.cuda.contract.route import SECTOR
from tilewise.dtypes import DType
from tilewise.structure.rows import sorted_union
from tilewise.tables import Contraction
from tilewise.tables.elementwise import Ints

_MOST_POSITIONS = (32, 512, 512, 256)  # of each group in a box
_DEPTHS = np.array([8, 16, 24, 32, 48, 64, 128, 256])
# Edges that are tried.
_LADDER = np.r_[2:16, 16:32:2, 32:64:4, 64:128:8, 128:256:16, 256:513:64]
# How much short runs count against a group's edges, in each of its two largest tensors.
_CARES = np.array([(0.4, 0.4), (0.03, 0.03), (2.0, 0.1), (0.1, 2.0)])
# The rows of an array of ways: a block's positions, ``Warp.counts``, and the warp's number.
_BLOCK, _WARP, _NUMBER = slice(0, 3), slice(3, 9), 9


def best_boxes(
    card: Card, table: Contraction, closer: int = 10, splits: bool = True
) -> Iterator[tuple[Box, float]]:
    """Boxes and their cycles, fastest first, from the ``closer`` most promising ways."""
    geometry, weights = Geometry(table), WEIGHTS[table.dtype.name]
    offers = [_Offers(geometry, group) for group in range(4)]
    shapes, ways = _useful_ways(table)
    depths, counts = offers[K].best(_DEPTHS), [len(offer.sizes) for offer in offers]

    def weigh(ways: Ints, cares: int) -> tuple[Ints, Ints, Floats, Schedule]:
        batch, m, n = (offers[group].best(ways[group])[:cares] for group in range(K))
        k, numbers = sorted_union(depths[:cares])[:, None], np.arange(ways.shape[1])
        *picks, way = np.broadcast_arrays(batch[0], m[:, None, None], n[:, None], k, numbers)
        # Ways that differ only in warps that would stay idle are the same.
        keys = np.ravel_multi_index((*picks, ways[_NUMBER, way]), (*counts, len(shapes)))
        distinct = np.unique(keys, return_index=True)[1]
        *chosen, way = (each.ravel()[distinct] for each in (*picks, way))
        edges = np.concatenate([x.edges[:, n] for x, n in zip(offers, chosen, strict=True)])
        parts = None if splits else np.ones((1, len(way)), np.int64)
        work = count_work(card, geometry, edges, ways[_WARP, way], parts)
        cycles = np.where(work.schedule.fits, estimate(work, weights), np.inf)
        return way, edges, cycles, work.schedule

    way, _, cycles, _ = weigh(ways, 1)
    ranked = way[cycles.min(axis=0).argsort(kind="stable")].tolist()
    ways = ways[:, list(dict.fromkeys(ranked))[:closer]]
    way, edges, cycles, (parts, shares, *_) = weigh(ways, len(_CARES))
    for number in cycles.argsort(axis=None, kind="stable").tolist():
        at = row, column = divmod(number, len(way))
        if cycles[at] < np.inf and (row == 0 or parts[at] != parts[row - 1, column]):
            own = tuple(edges[:, column].tolist()), int(parts[at]), bool(shares[at])
            warp, swapped = shapes[ways[_NUMBER, way[column]]]
            yield Box(warp, swapped, *own), float(cycles[at])


class _Offers:
    """A group's edges: each covers the fastest few indices of one tensor, and of another."""

    def __init__(self, geometry: Geometry, group: int) -> None:
        own, most = geometry.groups[group], _MOST_POSITIONS[group]
        holders = (slot for slot in (A, B, C) if group in GROUPS[slot])
        slots, extents = (
            sorted(holders, key=geometry.nbytes.__getitem__)[-2:],
            geometry.extents[own],
        )
        first, second = (_beginnings(extents, geometry.strides[slot, own], most) for slot in slots)
        edges = np.maximum(first[:, :, None], second[:, None])
        edges = edges.reshape(len(extents), prod(edges.shape[1:]))
        sizes = edges.prod(axis=0)
        kept = sizes.argsort(kind="stable")[: np.count_nonzero(sizes <= most)]
        self.edges, self.sizes = edges[:, kept], sizes[kept]

        # The other groups are supposed to be generous.
        whole = np.minimum(geometry.extents, 32)[:, None].repeat(len(kept), axis=1)
        whole[own] = self.edges
        runs = (geometry.runs(slot, whole) for slot in slots)
        waste = np.array([(2 * SECTOR - np.minimum(grain, SECTOR)) / run for run, grain in runs])
        terms = round_terms(geometry.table.dtype)
        each = -(-self.sizes // terms) * terms + 3 if group == K else self.sizes**0.15
        scores = (-(-extents[:, None] // self.edges)).prod(axis=0) * each * (1 + _CARES @ waste)
        is_best = scores <= np.minimum.accumulate(scores, axis=1)
        self._best: Ints = np.maximum.accumulate(is_best * np.arange(len(kept)), axis=1)

    def best(self, positions: Ints) -> Ints:
        """For each of ``_CARES``, the numbers of the best offers with at most so many positions."""
        return self._best[:, self.sizes.searchsorted(positions, "right") - 1]


def _beginnings(extents: Ints, strides: Ints, most: int) -> Ints:
    """Edges that take some indices whole, in the order of their strides, and part of the next."""
    edges = np.ones((len(extents), 1), np.int64)
    found = [edges.copy()]
    for index in sorted(range(len(extents)), key=partial(reach, strides.tolist())):
        pieces = _pieces(int(extents[index]))
        pieces = pieces[pieces <= most]
        found.append(edges.repeat(len(pieces), axis=1))
        found[-1][index], edges[index] = pieces, extents[index]
        if (most := most // extents[index]) < 2:
            break
    return np.concatenate(found, axis=1)


def _pieces(extent: int) -> Ints:
    """Edges that cut an index evenly, and those that also keep its runs aligned."""
    even = -(-extent // -(-extent // _LADDER))
    aligned = (np.minimum(-(-even // n) * n, extent) for n in (4, 8) if extent % 2 == 0)
    return sorted_union(even, *aligned)


@cache
def _all_ways(dtype: DType) -> tuple[list[tuple[Warp, bool]], Ints]:
    """Each warp either way up, and a column for each way of putting up to a team in a block."""
    shapes = list(product(warps(dtype), (False, True)))
    ways = []
    for number, (warp, swapped) in enumerate(shapes):
        own = warp.counts(dtype, swapped)
        grids = (g for g in product(range(1, warp.team + 1), repeat=3) if prod(g) <= warp.team)
        ways += [(*map(mul, grid, own), *own, number) for grid in grids]
    return shapes, np.array(ways).T


def _useful_ways(table: Contraction) -> tuple[list[tuple[Warp, bool]], Ints]:
    """Those in which each warp has work, and no more warps could."""
    shapes, ways = _all_ways(table.dtype)
    whole, own, needed = ways[_BLOCK], ways[_WARP][:K], np.array(table.sizes[:K])[:, None]
    grid = whole // own
    could_grow = (whole < needed) & (grid.prod(axis=0) // grid * (grid + 1) <= ways[_WARP][-1])
    useful = (whole - own < needed).all(axis=0) & ~could_grow[1:].any(axis=0)
    return shapes, ways[:, useful & (own[0] < 2 * needed[0])]
