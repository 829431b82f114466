"""Plans reductions. Long ones are split into parts, whose results a second reduction combines.

The cuts depend on the shapes alone, so the bits are the same on any number of threads.
"""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.elementwise.accumulate import TOTALS_BYTES, Plan, Variant, reduce
from tilewise.compute.cpu.elementwise.boxes import ANY, Boxes, count_elements, fill_chunks
from tilewise.compute.cpu.elementwise.formula import lanes_for, operand_types
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.calls import INPUTS, SCALARS, WORKSPACE, Place
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import (
    Tables,
    balance,
    bind,
    in_turn,
    redirected,
    useful_threads,
)
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, row_major_strides
from tilewise.tables import Program, Reduction
from tilewise.tables.elementwise import ReduceOp
from tilewise.tables.program import copy_program, slot_types

_PIECE = 1 << 14  # elements that registers add up before they meet the totals
_PIECES_IN_PART = 4
_MOST_PARTIALS = 1 << 18  # elements of workspace, beyond which parts grow longer instead


class Fold(NamedTuple):
    """A reduction, whose results may be scaled by one more scalar and added to the output."""

    op: ReduceOp
    program: Program
    boxes: Boxes
    kept: int
    first: Ints
    scaled: bool = False
    accumulate: bool = False


def prepare_small_reduction(machine: Machine, table: Reduction, _: Settings) -> Launch | str:
    if not is_small_fold(machine, count_elements(table.extents), table.program[-1].dtype):
        return "it is large enough to repay a kernel for its layout"
    fold = Fold(table.op, table.program, Boxes.of(table), table.kept, table.first)
    return small_fold(machine, fold)


def is_small_fold(machine: Machine, terms: int, dtype: DType) -> bool:
    return terms <= _PIECE * _PIECES_IN_PART and terms * dtype.itemsize <= machine.small_bytes


def small_fold(machine: Machine, fold: Fold) -> Launch:
    """In one piece and on one thread, by the formula's one kernel for every layout."""
    extents, strides = fold.boxes.largest()
    kept, axes = fold.kept, list(range(len(extents)))

    def cost(axis: int) -> float:
        """Of a term, with vectors along this axis."""
        gathers = sum([stride not in (0, 1) for stride in strides[axis][1:]])
        run = extents[axis]
        if axis == kept - 1:  # the kept axes that run on from it are joined to it
            for outer in reversed(range(axis)):
                if strides[outer][1:] != [stride * run for stride in strides[axis][1:]]:
                    break
                run *= extents[outer]
        return gathers + (7 if axis < kept else 8) / run

    last = min(axes[::-1], key=cost)
    across = last < kept
    axes.remove(last)
    axes.insert(kept - 1 if across else len(axes), last)
    boxes, outputs = _with_totals(fold._replace(boxes=fold.boxes.with_axes(axes)), across)
    kernel, itemsizes = any_layout_fold(machine, fold.op, fold.program, fold.scaled)
    tables, sizes = Tables(), outputs.sizes
    nbytes = (max(sizes.tolist()) + LINE) * itemsizes[0]  # totals are set in whole vectors
    workspace = nbytes if nbytes > 2 * TOTALS_BYTES else 0
    return bind(
        kernel,
        _plan(fold, boxes, outputs, sizes, (0, len(sizes)), tables, itemsizes, workspace),
        tables,
        inputs=len(itemsizes) - 1,
        nanoseconds=len(boxes.extents) * (20 + prod(extents)),
        detail=f"any layout, {'across outputs' if across else 'along the sum'}",
        workspace=workspace,
    )


@cache
def any_layout_fold(
    machine: Machine, op: ReduceOp, program: Program, scaled: bool
) -> tuple[int, list[int]]:
    """The kernel, and the size of an element of each operand."""
    types = operand_types(program)
    variant = Variant(op, program, (ANY,) * len(types), lanes_for(machine, program), 1, scaled)
    return compiled(reduce, variant), [dtype.itemsize for dtype in types]


def prepare_reduction(machine: Machine, table: Reduction, settings: Settings) -> Launch:
    fold = Fold(table.op, table.program, Boxes.of(table), table.kept, table.first)
    return prepare_fold(machine, fold, settings.threads)


def prepare_fold(machine: Machine, fold: Fold, threads: int) -> Launch:
    across = _runs_across_outputs(fold)
    fold = _cut(fold, across)
    boxes, kept, first = fold.boxes, fold.kept, fold.first
    outputs = boxes.extents[first[:-1], :kept].prod(axis=1)
    sizes = boxes.sizes
    lengths = np.add.reduceat(sizes, first[:-1])
    # A part is long enough to make the writing of its totals cheap.
    part = np.maximum(_PIECE * _PIECES_IN_PART, 128 * outputs)
    part *= max(1, int((lengths // part) @ outputs) // _MOST_PARTIALS)
    if (lengths < 2 * part).all():
        return _single_pass(machine, fold, across, threads)

    group = np.repeat(np.arange(len(outputs)), np.diff(first))
    before = np.cumsum(sizes) - sizes
    number = (before - before[first[:-1]][group]) // part[group]
    opens = np.append(True, (np.diff(group) != 0) | (np.diff(number) != 0))
    starts = np.flatnonzero(opens)
    part_outputs = outputs[group[starts]]
    places = np.cumsum(part_outputs) - part_outputs
    first_part = np.searchsorted(starts, first)

    spilled = Boxes(boxes.extents, boxes.offsets.copy(), boxes.strides.copy())
    spilled.offsets[:, 0] = places[np.cumsum(opens) - 1]
    spilled.strides[:, :kept, 0] = row_major_strides(boxes.extents[:, :kept])
    parts = Fold(fold.op, fold.program, spilled, kept, np.append(starts, len(sizes)))

    heads = boxes.take(first[:-1]).with_axes([*range(kept), None])
    heads.extents[:, kept] = np.diff(first_part)
    strides = np.stack([heads.strides[..., 0], spilled.strides[first[:-1], : kept + 1, 0]], axis=-1)
    strides[:, kept] = np.stack([0 * outputs, outputs], axis=-1)
    offsets = np.stack([heads.offsets[:, 0], places[first_part[:-1]]], axis=-1)
    dtype = fold.program[-1].dtype
    last = fold._replace(
        program=copy_program(dtype, dtype),
        boxes=Boxes(heads.extents, offsets, strides),
        first=np.arange(len(first)),
    )
    taken = sum(each.itemsize for each in slot_types(fold.program, "scalar"))
    return in_two_passes(
        _single_pass(machine, parts, across, threads),
        prepare_fold(machine, last, threads),
        int(part_outputs.sum()) * dtype.itemsize,
        boxes.offsets.shape[1] - 1,
        ((SCALARS, 0), (SCALARS, taken)),
    )


def in_two_passes(
    first: Launch, second: Launch, nbytes: int, inputs: int, scalars: tuple[Place, Place]
) -> Launch:
    """``first`` writes ``nbytes`` of workspace, which are the one input of ``second``."""
    nbytes += -nbytes % LINE
    given = range(INPUTS, INPUTS + inputs)
    launches = [
        redirected(first, given, out=WORKSPACE, scalars=scalars[0], skipped=nbytes),
        redirected(second, [WORKSPACE], scalars=scalars[1], skipped=nbytes),
    ]
    return in_turn(launches, f"split sum, {first.detail}")


def _runs_across_outputs(fold: Fold) -> bool:
    """Whether vectors should span outputs, rather than the terms of one output."""
    if not fold.kept:
        return False
    extents, offsets, strides = fold.boxes
    inputs = Boxes(extents, offsets[:, 1:], strides[..., 1:])
    largest = fold.boxes.sizes.argmax()

    def gather_cost(axis: int, n: int) -> float:
        if inputs.has_stride(axis, n, 1) or inputs.has_stride(axis, n, 0):
            return 0
        # An input that is read only once comes from memory, and much of each line would go unused.
        steps = abs(inputs.strides[largest, :, n])
        return 5 if steps[axis] >= 8 and steps[extents[largest] > 1].all() else 1

    def cost(first: int, last: int) -> float:
        start = last
        while start > first and inputs.continues(start - 1):
            start -= 1
        gathers = sum(gather_cost(last, n) for n in range(inputs.offsets.shape[1]))
        return float(gathers + 8 / extents[:, start : last + 1].prod(axis=1).mean())

    return cost(0, fold.kept - 1) < cost(fold.kept, inputs.rank - 1)


def _cut(fold: Fold, across: bool) -> Fold:
    """Cut groups until their totals fit the stack, and boxes until their sums are short."""
    boxes, kept, first = fold.boxes, fold.kept, fold.first
    most = min(TOTALS_BYTES // fold.program[-1].dtype.itemsize, 2048)
    if boxes.sizes.max() <= _PIECE and boxes.extents[:, :kept].prod(axis=1).max() <= most:
        return fold
    group = np.repeat(np.arange(len(first) - 1), np.diff(first))
    # Broadcast operands can span far more elements than memory holds; the table must not.
    piece = max(_PIECE, int(boxes.sizes.sum()) >> 17)
    if kept:
        depth = np.add.reduceat(boxes.extents[:, kept:].prod(axis=1), first[:-1])
        room = most if across else np.clip(2 * piece // depth, 16, most)[group]
        chunks = boxes.extents.copy()
        chunks[:, :kept] = fill_chunks(boxes.extents[:, :kept], room)
        boxes, parent, number = boxes.cut(chunks)
        order = np.lexsort((number, group[parent]))
        boxes, group, number = boxes.take(order), group[parent[order]], number[order]
        group = np.cumsum(np.append(False, (np.diff(group) != 0) | (np.diff(number) != 0)))
    chunks, side = boxes.extents.copy(), None
    if across:
        room = np.maximum(piece // boxes.extents[:, :kept].prod(axis=1), 128)
    else:
        room = piece
        if (axis := _transposed_axis(boxes, kept)) is not None:
            others = [a for a in range(boxes.rank - 1) if a != axis]
            boxes, side = boxes.with_axes([*others, axis, boxes.rank - 1]), 64
    chunks[:, kept:] = fill_chunks(boxes.extents[:, kept:], room, side)
    boxes, parent, _ = boxes.cut(chunks)
    first = np.searchsorted(group[parent], np.arange(group[-1] + 2))
    return fold._replace(boxes=boxes, first=first)


def _transposed_axis(boxes: Boxes, kept: int) -> int | None:
    """A summed axis, other than the last, along which an input is contiguous."""
    axes = (boxes.unit_axis(operand) for operand in range(1, boxes.offsets.shape[1]))
    return next((a for a in axes if a is not None and kept <= a < boxes.rank - 1), None)


def _with_totals(fold: Fold, across: bool) -> tuple[Boxes, Boxes]:
    """The boxes that add to each group's totals, and the copies of those to the output."""
    (extents, offsets, strides), kept, first = fold.boxes, fold.kept, fold.first
    totals, rank = row_major_strides(extents[:, :kept]), extents.shape[1]
    groups = len(first) - 1
    heads = slice(None) if groups == len(extents) else first[:-1]
    places = np.zeros((groups, 2), np.int64)
    steps = np.empty((groups, kept, 2), np.int64)
    places[:, 0], steps[..., 0], steps[..., 1] = (
        offsets[heads, 0],
        strides[heads, :kept, 0],
        totals[heads],
    )
    outputs = Boxes(extents[heads, :kept], places, steps)

    boxes = Boxes(extents, offsets.copy(), strides.copy())
    boxes.offsets[:, 0], boxes.strides[:, :kept, 0] = 0, totals
    # The totals lie in the order of the inputs, so axes that only the output kept apart can join.
    for axis in reversed(range(kept - 1)):
        if boxes.continues(axis):
            boxes, kept, rank = boxes.joined(axis), kept - 1, rank - 1
    if across:
        boxes = boxes.with_axes([*range(kept - 1), *range(kept, rank), kept - 1])
    return boxes, outputs


def _plan(
    fold: Fold,
    boxes: Boxes,
    outputs: Boxes,
    sizes: Ints,
    bounds: ArrayLike,
    tables: Tables,
    itemsizes: list[int],
    workspace: int = 0,
) -> Plan:
    return Plan(
        boxes.store(tables, itemsizes),
        boxes.rank,
        tables.add(fold.first),
        outputs.store(tables, itemsizes[:1] * 2),
        outputs.rank,
        tables.add(sizes),
        tables.add(bounds),
        fold.accumulate,
        workspace > 0,
    )


def _single_pass(machine: Machine, fold: Fold, across: bool, threads: int) -> Launch:
    for axis in reversed(range(fold.kept, fold.boxes.rank - 1)):
        if fold.boxes.continues(axis):
            fold = fold._replace(boxes=fold.boxes.joined(axis))
    (boxes, outputs), first = _with_totals(fold, across), fold.first
    itemsizes = [dtype.itemsize for dtype in operand_types(fold.program)]
    accesses = tuple(boxes.access(operand) for operand in range(1, len(itemsizes)))
    costs = np.add.reduceat(boxes.sizes + 64, first[:-1])
    traffic = int(costs.sum()) * max(sum(itemsizes[1:]), 4)
    contiguous = not across and {*accesses} <= {"unit", "fixed"}
    long_rows = contiguous and boxes.extents[:, -1].mean() * max(itemsizes) >= 8192
    variant = Variant(
        fold.op,
        fold.program,
        ("unit" if across else "fixed", *accesses),
        lanes_for(machine, fold.program),
        4 if long_rows and traffic > 4 * machine.level2 else 1,
        fold.scaled,
    )
    threads = useful_threads(threads, traffic / 40)
    tables, bounds = Tables(), balance(costs, threads, 4)
    plan = _plan(fold, boxes, outputs, outputs.sizes, bounds, tables, itemsizes)
    return bind(
        compiled(reduce, variant),
        plan,
        tables,
        inputs=len(accesses),
        nanoseconds=traffic / 40,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{variant.lanes} lanes {'across outputs' if across else 'along the sum'}",
    )
