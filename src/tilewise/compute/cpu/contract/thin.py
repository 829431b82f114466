"""Contractions with too little reuse to repay packing, run as maps or reductions.

These are elementwise and outer products, dot products, and products of a matrix with a vector.
"""

from collections.abc import Sequence

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.forms import UNIT, A, B, C
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes, small_map
from tilewise.compute.cpu.elementwise.reduce import Fold, is_small_fold, prepare_fold, small_fold
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.calls import INPUTS, WORKSPACE
from tilewise.compute.cpu.native.launch import in_turn, redirected
from tilewise.structure.rows import row_major_strides
from tilewise.tables import Contraction, Dim, Instruction, Program
from tilewise.tables.program import copy_program

# The smaller operand is worth permuting if it is read this often, in a product of this many flops.
_REUSED = 4
_LONG = 1 << 17


def is_thin(table: Contraction, sizes: Sequence[int]) -> bool:
    _, m, n, k = sizes
    if m == 1 or n == 1:
        return True
    # Vectors can span the members of a batch only if these lie side by side.
    side_by_side = bool(table.batch) and {*table.batch[-1][1:]} <= {0, 1}
    return bool(table.batch) and m * n * k <= (2048 if side_by_side else 32)


def small_thin(machine: Machine, table: Contraction, terms: int) -> Launch | None:
    if not is_small_fold(machine, terms, table.out_dtype):
        return None
    work = _as_elementwise(table)
    return small_fold(machine, work) if isinstance(work, Fold) else small_map(machine, *work)


def prepare_thin(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    _, m, n, _ = sizes = table.sizes
    if not is_thin(table, sizes):
        return f"its operands are reused over {m} rows and {n} columns"
    if not isinstance(fold := _as_elementwise(table), Fold):
        return map_boxes(machine, *fold, settings.threads)
    (lead, other), copy = (A, B) if m >= n else (B, A), None
    if max(m, n) >= _REUSED and table.flops >= _LONG:
        box, copy = _reordered(fold.boxes, lead, other)
        fold = fold._replace(boxes=box)
    launch = prepare_fold(machine, fold, settings.threads)
    if copy is None:
        return launch
    copying = map_boxes(machine, copy_program(table.dtype, table.dtype), copy, settings.threads)
    return _after_copy(copying, other - 1, int(copy.sizes[0]) * table.dtype.itemsize, launch)


def _as_elementwise(table: Contraction) -> Fold | tuple[Program, Boxes]:
    _, m, n, _ = table.sizes
    outer = table.batch + table.m + table.n
    program = _product(table)
    if not table.k and not table.accumulate:
        dims = sorted(outer, key=lambda dim: -abs(dim.c)) or [UNIT]
        dtype, last = table.out_dtype, len(program) - 1
        program += (Instruction("scalar", dtype, (0,)), Instruction("mul", dtype, (last, last + 1)))
        return program, _box(table, dims)
    # The larger operand decides the order of the loops; the other is more likely to be in cache.
    lead, other = (A, B) if m >= n else (B, A)

    def slowest_first(dim: Dim) -> int:
        return -abs(dim[lead] or dim[other])

    kept, summed = sorted(outer, key=slowest_first), sorted(table.k, key=slowest_first) or [UNIT]
    box = _box(table, kept + summed)
    return Fold("sum", program, box, len(kept), np.arange(2), True, table.accumulate)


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
    return Boxes(columns[..., 0], np.array([[c, a, b]], np.int64), columns.take((C, A, B), 2))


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
