"""Operands laid out anew in the workspace. Mirrors ``panels.cuh`` and ``panels_pack.cu``."""

import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.indexing import (
    A,
    Axis,
    B,
    C,
    Group,
    divisor,
    pack_groups,
    reach,
    run_of,
    walk,
)
from tilewise.compute.cuda.contract.panel_jobs import cell_edge, row_places
from tilewise.compute.cuda.contract.route import (
    LINE,
    SECTOR,
    WIDE_BYTES,
    ceil_div,
    memory_cycles,
    overlapped,
    round_up,
)
from tilewise.compute.cuda.gpu import Gpu, Grid, Launcher
from tilewise.dtypes import DType
from tilewise.tables import Contraction

_AS_GIVEN = np.dtype("u1")  # the type under which strides are not scaled
WARPS = 8
# Cycles of a multiprocessor, fitted on Hopper.
_JOB, _LOADED_LINE, _BYTE, _MEMORY = 41, 0.28, 0.039, 0.98


def row_unit(dtype: DType, turned: bool) -> int:
    """A matrix's rows are padded to a multiple of this."""
    return cell_edge(dtype) if turned else 8


def packing_cycles(card: Card, jobs: float, lines: float, fetched: float, written: float) -> float:
    """Given the warps' jobs, the lines that their loads touch, and the bytes from and to L2."""
    issuing = _JOB * jobs + _LOADED_LINE * lines + _BYTE * (fetched + written)
    return overlapped(issuing / card.multiprocessors, _MEMORY * memory_cycles(card, 2 * written))


class Panels(NamedTuple):
    """One operand's copy."""

    dtype: DType
    turned: bool  # whether a line holds one term of many rows
    x: Group  # along the lines
    y: Group  # its strides are those of the tensor, of the matrix's number and of the line's
    matrices: int
    rows: int  # with their padding
    terms: int

    @property
    def steps(self) -> int:
        return ceil_div(self.terms, cell_edge(self.dtype))

    @property
    def row_unit(self) -> int:
        return row_unit(self.dtype, self.turned)

    @property
    def step_places(self) -> int:
        return self.rows * row_places(self.dtype)

    @property
    def places(self) -> int:
        return self.matrices * self.steps * self.step_places

    @property
    def blanks(self) -> int:
        """Lines of zeros at the end of each matrix."""
        return self.turned * (-self.terms % cell_edge(self.dtype))

    @property
    def jobs(self) -> tuple[int, int, int]:
        """Of the warps: near each other along Y, along X, and further along Y."""
        down = ceil_div(self.y.size + self.matrices * self.blanks, 32)
        far = ceil_div(down, WARPS)
        return ceil_div(down, far), ceil_div(self.x.size * self.dtype.itemsize, LINE), far

    def cycles(self, card: Card) -> float:
        size = self.dtype.itemsize
        of_warp = run_of(self.y.box(32), 0) * size
        of_block = run_of(self.y.box(32 * WARPS) + self.x.box(LINE // size), 0) * size
        nbytes = self.x.size * self.y.size * size
        lines = nbytes * (1 / LINE + (1 - size / LINE) / of_warp)
        fetched = nbytes * (1 + (SECTOR - size) / of_block)
        return packing_cycles(card, prod(self.jobs), lines, fetched, self.places * WIDE_BYTES)


def layouts(table: Contraction, slot: int, terms: Group) -> list[Panels]:
    """An operand's copy either way up. Rows and matrices are numbered in the order of C."""
    batch, rows = walk(table.batch, C), walk((table.m, table.n)[slot], C)
    found = []
    for turned, along, across in ((False, terms, rows), (True, rows, terms)):
        x = tuple(Axis(axis.extent, (axis.strides[slot], 0, 0)) for axis in along.axes)
        y = [Axis(extent, (stride, unit, 0)) for extent, stride, unit in _digits(batch, slot)]
        y += [Axis(extent, (stride, 0, unit)) for extent, stride, unit in _digits(across, slot)]
        y.sort(key=lambda axis: reach(axis.strides, 0))
        padded = round_up(rows.size, row_unit(table.dtype, turned))
        sizes = batch.size, padded, terms.size
        found.append(Panels(table.dtype, turned, Group(x), Group(tuple(y)), *sizes))
    return found


def _digits(group: Group, slot: int) -> list[tuple[int, int, int]]:
    """Each axis's extent, its stride in a tensor, and its weight in the group's positions."""
    extents = [axis.extent for axis in group.axes]
    return [(x.extent, x.strides[slot], prod(extents[:n])) for n, x in enumerate(group.axes)]


def fastest_layouts(card: Card, table: Contraction) -> tuple[Panels, Panels]:
    """Both have their terms in one order, which is that of either operand."""

    def fastest(slot: int, terms: Group) -> Panels:
        return min(layouts(table, slot, terms), key=lambda panels: panels.cycles(card))

    orders = dict.fromkeys(walk(table.k, slot) for slot in (A, B))
    pairs = [(fastest(A, terms), fastest(B, terms)) for terms in orders]
    return min(pairs, key=lambda pair: pair[A].cycles(card) + pair[B].cycles(card))


def pack_launcher(gpu: Gpu, table: Contraction, both: Sequence[Panels]) -> Launcher:
    """``launch(workspace, a, b)``. The copy of B follows that of A."""
    groups, axes = pack_groups([group for x in both for group in (x.x, x.y)], _AS_GIVEN, _AS_GIVEN)
    shape, half = b"", len(groups) // 2
    for slot, panels in enumerate(both):
        near, spans, _ = panels.jobs
        cell = cell_edge(table.dtype) * row_places(table.dtype)
        fields = [*divisor(near), *divisor(spans), *divisor(panels.blanks or 1), prod(panels.jobs)]
        fields += [panels.y.size + panels.matrices * panels.blanks, panels.terms]
        fields += [slot * both[A].places]
        fields += (cell, panels.step_places) if panels.turned else (panels.step_places, cell)
        fields += [panels.steps * panels.step_places, (table.conj_a, table.conj_b)[slot]]
        shape += groups[slot * half :][:half] + struct.pack("=14I", *fields)
    shape += axes
    grid = Grid(ceil_div(sum(prod(x.jobs) for x in both), WARPS), 32 * WARPS, early=True)
    code = Code.of("panels_pack.cu", "panels_pack", ELEMENT=c_type(table.dtype))
    launch = gpu.launcher(code, grid, ("P", "P", "P", f"{len(shape)}s"))
    return lambda space, a, b: launch(space, a, b, shape)
