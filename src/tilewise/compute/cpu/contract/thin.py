"""Contractions with too little reuse to repay packing, run as maps or reductions.

These are elementwise and outer products, dot products, and products of a matrix with a vector.
"""

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.forms import UNIT
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.elementwise.reduce import Fold, prepare_fold
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.calls import INPUTS, WORKSPACE
from tilewise.compute.cpu.native.launch import in_turn, redirected
from tilewise.structure.rows import row_major_strides
from tilewise.tables import Contraction, Dim, Instruction, Program
from tilewise.tables.program import copy_program

# The smaller operand is worth permuting if it is read this often, in a product of this many flops.
_REUSED = 4
_LONG = 1 << 17


def prepare_thin(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    _, m, n, k = table.sizes
    # Vectors can span the members of a batch only if these lie side by side.
    side_by_side = bool(table.batch) and {*table.batch[-1][1:]} <= {0, 1}
    if min(m, n) > 1 and m * n * k > (2048 if side_by_side else 32):
        return f"its operands are reused over {m} rows and {n} columns"
    outer = table.batch + table.m + table.n
    program = _product(table)
    if not table.k and not table.accumulate:
        dims = sorted(outer, key=lambda dim: -abs(dim.c)) or [UNIT]
        dtype, last = table.out_dtype, len(program) - 1
        program += (Instruction("scalar", dtype, (0,)), Instruction("mul", dtype, (last, last + 1)))
        return map_boxes(machine, program, _box(table, dims), settings.threads)
    # The larger operand decides the order of the loops; the other is more likely to be in cache.
    lead, other = (1, 2) if m >= n else (2, 1)

    def slowest_first(dim: Dim) -> int:
        return -abs(dim[lead] or dim[other])

    kept, summed = sorted(outer, key=slowest_first), sorted(table.k, key=slowest_first) or [UNIT]
    box, copy = _box(table, kept + summed), None
    if max(m, n) >= _REUSED and table.flops >= _LONG:
        box, copy = _reordered(box, lead, other)
    fold = Fold("sum", program, box, len(kept), np.arange(2), True, table.accumulate)
    launch = prepare_fold(machine, fold, settings.threads)
    if copy is None:
        return launch
    copying = map_boxes(machine, copy_program(table.dtype, table.dtype), copy, settings.threads)
    return _after_copy(copying, other - 1, int(copy.sizes[0]) * table.dtype.itemsize, launch)


def _reordered(box: Boxes, lead: int, other: int) -> tuple[Boxes, Boxes | None]:
    """With the operand ``other`` in the order of ``lead``, and the copy that takes, if any."""
    extents, strides = box.extents[0], box.strides[0]
    axes = np.argsort(-abs(strides[:, lead]), kind="stable")
    axes = axes[strides[axes, other] != 0]
    wanted = row_major_strides(extents[None, axes])[0]
    if (strides[axes, other] == wanted).all():
        return box, None
    moved = Boxes(box.extents, box.offsets.copy(), box.strides.copy())
    moved.offsets[0, other], moved.strides[0, axes, other] = 0, wanted
    steps = np.stack([wanted, strides[axes, other]], axis=-1)
    return moved, Boxes(extents[None, axes], np.array([[0, box.offsets[0, other]]]), steps[None])


def _after_copy(copy: Launch, slot: int, nbytes: int, product: Launch) -> Launch:
    """``product`` reads one input from the workspace, where ``copy`` has put its ``nbytes``."""
    nbytes += -nbytes % LINE

    inputs = (INPUTS, WORKSPACE) if slot else (WORKSPACE, INPUTS + 1)
    launches = [
        redirected(copy, [INPUTS + slot], out=WORKSPACE, skipped=nbytes),
        redirected(product, inputs, skipped=nbytes),
    ]
    return in_turn(launches, f"{'AB'[slot]} permuted, {product.detail}")


def _box(table: Contraction, dims: list[Dim]) -> Boxes:
    columns, (a, b, c) = np.array([dims], np.int64), table.offsets
    return Boxes(columns[..., 0], np.array([[c, a, b]], np.int64), columns[..., [3, 1, 2]])


def _product(table: Contraction) -> Program:
    steps: list[Instruction] = []
    factors = []
    for slot, conjugated in enumerate((table.conj_a, table.conj_b)):
        steps.append(Instruction("input", table.dtype, (slot,)))
        if table.dtype != table.out_dtype:
            steps.append(Instruction("cast", table.out_dtype, (len(steps) - 1,)))
        if conjugated:
            steps.append(Instruction("conj", table.out_dtype, (len(steps) - 1,)))
        factors.append(len(steps) - 1)
    return (*steps, Instruction("mul", table.out_dtype, tuple(factors)))
