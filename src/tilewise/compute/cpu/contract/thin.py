"""Contractions with too little reuse to repay packing, run as maps or reductions.

These are elementwise and outer products, dot products, and small matrix-vector products.
"""

from collections.abc import Sequence

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.forms import UNIT, A, B, C
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes, small_map
from tilewise.compute.cpu.elementwise.reduce import Fold, is_small_fold, prepare_fold, small_fold
from tilewise.compute.cpu.machine import Machine
from tilewise.tables import Contraction, Dim, Instruction, Program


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
    return prepare_fold(machine, fold, settings.threads)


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
