"""Cases for the box kernel and the product in pieces, on a card or on its emulation."""

from dataclasses import replace
from itertools import islice

import numpy as np

from tilewise.compute.cuda.contract import panel_groups, panel_layout, panels, pieces
from tilewise.compute.cuda.contract.box import plan_box, prepare_box
from tilewise.compute.cuda.contract.box_search import best_boxes
from tilewise.compute.cuda.contract.box_shapes import Box
from tilewise.compute.cuda.contract.indexing import walk
from tilewise.testing._cases import contraction
from tilewise.testing._data import pick
from tilewise.testing._layouts import STYLES


def random_case(rng, dtype, top, **flags):
    """One or two indices in each group and perhaps a batch, in any order and with any strides."""
    m, n, k = (letters[: rng.integers(1, 3)] for letters in ("ab", "ij", "pq"))
    batch = "z" * int(rng.integers(2))
    terms = ("".join(rng.permutation(list(batch + term))) for term in (m + k, k + n, m + n))
    extents = [int(rng.integers(2, top ** (1 / len(role)))) for role in (m, n, k) for _ in role]
    if rng.random() < 0.4:  # then runs may lie on 16 bytes
        extents = [-(-extent // 8) * 8 for extent in extents]
    extents += [pick(rng, (2, 5, 8))] * len(batch)
    style = pick(rng, ("packed", "packed", *STYLES))
    return contraction(rng, dtype, "{},{}->{}".format(*terms), extents, style, **flags)


def best_launches(gpu, table, count):
    plans = (plan_box(gpu.card, table, box) for box, _ in best_boxes(gpu.card, table))
    return [prepare_box(gpu, table, plan) for plan in islice(filter(None, plans), count)]


def random_launch(gpu, rng, table, warp):
    """Any box that the warps can hold, whatever it costs."""
    while True:
        swapped, grid = bool(rng.integers(2)), pick(rng, ((1, 4, 2), (2, 2, 2), (4, 1, 1)))
        own = (warp.matrices, *(warp[1::-1] if swapped else warp[:2]))
        groups, edges = (table.batch, table.m, table.n, table.k), []
        for dims, room in zip(groups, (*np.multiply(grid, own), 40), strict=True):
            for dim in dims:
                most = min(room, dim.extent)
                edges.append(int(pick(rng, (most, rng.integers(most) + 1))))
                room //= edges[-1]
        summed = zip(table.k, edges[len(edges) - len(table.k) :], strict=True)
        steps = int(np.prod([-(-dim.extent // edge) for dim, edge in summed]))
        parts = -(-steps // -(-steps // pick(rng, (1, 1, 3))))
        box = Box(warp, swapped, tuple(edges), parts, bool(rng.integers(2)))
        if plan := plan_box(gpu.card, table, box):
            return prepare_box(gpu, table, plan)


def panels_launch(gpu, rng, table):
    """Any layouts and any tile, whatever they cost."""
    terms = walk(table.k, int(rng.integers(2)))
    both = [pick(rng, panel_layout.layouts(table, slot, terms)) for slot in (0, 1)]
    wide = replace(gpu.card, multiprocessors=8)  # so that some sums are split
    _, tiling = pick(rng, sorted(panels.weighed_tilings(wide, table, pick(rng, (1, 3)))))
    return panels.prepare_panels(gpu, table, both, tiling)


def grouped_panels_launch(gpu, table):
    return panel_groups.grouped_panel_route(gpu, table, np.inf).build()


def pieces_launch(gpu, table):
    """Whatever its size."""
    return pieces._fastest(gpu, table, np.inf).build()
