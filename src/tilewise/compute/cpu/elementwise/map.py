"""The map kernel: one compiled loop nest for each program and way of reading its operands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.elementwise.boxes import Access, Boxes, fill_chunks
from tilewise.compute.cpu.elementwise.formula import evaluate, lanes_for, load_scalars
from tilewise.compute.cpu.elementwise.walk import Sheet, Walker, widths
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import KernelFunction, Tables, balance, bind, useful_threads
from tilewise.compute.cpu.native.numbers import Number, encode, parts_of, scalar_of
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import Value
from tilewise.compute.cpu.native.vectors import load_transposed, transposed_depth
from tilewise.dtypes import DType
from tilewise.tables import Map, Program
from tilewise.tables.program import copy_program, slot_types

_RAW = {1: "u1", 2: "u2", 4: "f4", 8: "f8", 16: "c16"}


class _Plan(NamedTuple):
    boxes: Address
    rank: Field
    bounds: Address  # of each task's boxes


def prepare_map(machine: Machine, table: Map, settings: Settings) -> Launch:
    return map_boxes(machine, table.program, Boxes.of(table), settings.threads)


def operand_types(program: Program) -> tuple[DType, ...]:
    return (program[-1].dtype, *slot_types(program, "input"))


def canonical(program: Program) -> Program:
    """Copies depend on the size of an element alone, so they share kernels."""
    if len(program) > 1 or program[0].op != "input":
        return program
    raw = np.dtype(_RAW[program[0].dtype.itemsize])
    return copy_program(raw, raw)


def map_boxes(machine: Machine, program: Program, boxes: Boxes, threads: int) -> Launch:
    program = canonical(program)
    itemsizes = [dtype.itemsize for dtype in operand_types(program)]
    boxes, accesses = arrange(boxes)
    sizes = boxes.sizes
    elements = int(sizes.sum())
    threads = useful_threads(threads, elements * sum(itemsizes) / 40 + 10 * len(sizes))
    if "across" in accesses:
        side = 512 // max(itemsizes)
        if boxes.extents[:, -1].max() > side or threads > 1:
            room = max(side * side, elements // (64 * threads))
            boxes = _cut_squares(boxes, side, room)
    elif threads > 1:
        boxes = boxes.cut(fill_chunks(boxes.extents, max(elements // (16 * threads), 64)))[0]
    tables, bounds = Tables(), balance(boxes.sizes + 32, threads, 4)
    plan = _Plan(boxes.store(tables, itemsizes), boxes.rank, tables.add(bounds))
    lanes = lanes_for(machine, program)
    kind = "transposing" if "across" in accesses else "strided" if "strided" in accesses else "flat"
    return bind(
        compiled(_map, program, accesses, lanes),
        plan,
        tables,
        inputs=len(accesses) - 1,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{kind}, {lanes} lanes",
    )


def _cut_squares(boxes: Boxes, side: int, room: int) -> Boxes:
    """Make the columns an outer loop over strips of ``side``, and cut for the threads."""
    return boxes.cut(fill_chunks(boxes.extents, min(room, 64 * side * side), side))[0]


def arrange(boxes: Boxes) -> tuple[Boxes, tuple[Access, ...]]:
    """Put last but one the axis along which a transposed input is contiguous."""
    operands = range(boxes.offsets.shape[1])
    if boxes.rank == 1:
        boxes = boxes.with_axes([None, 0])
    accesses = [boxes.access(operand) for operand in operands]
    across = {n: boxes.unit_axis(n) for n in operands[1:] if accesses[n] == "strided"}
    if axes := [axis for axis in across.values() if axis is not None]:
        chosen, last = max(axes, key=axes.count), boxes.rank - 1
        boxes = boxes.with_axes([*(a for a in range(last) if a != chosen), chosen, last])
        accesses = ["across" if across.get(n) == chosen else accesses[n] for n in operands]
    return boxes, tuple(accesses)


def _map(program: Program, accesses: tuple[Access, ...], lanes: int) -> Function:
    types, scalar_types = operand_types(program), slot_types(program, "scalar")
    f = KernelFunction(len(types) - 1, scalar_types)
    plan, scalars = f.read(_Plan, f.header.plan), load_scalars(f.scalars, scalar_types)
    operands = list(zip((f.header.out, *f.inputs), types, accesses, strict=True))
    walker = Walker(f, plan.boxes, plan.rank, operands)
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as box,
        walker.sheets(box) as sheet,
    ):
        map_sheet(f, sheet, program, scalars, lanes)
    return f


def map_sheet(
    f: Function, sheet: Sheet, program: Program, scalars: Sequence[Number], lanes: int
) -> None:
    out, *inputs = sheet.operands

    def write(row: Value, column: Value, values: Sequence[Value], width: int) -> None:
        if len(program) == 1 and inputs:
            out.store(row, column, values[0])
        else:
            out.store(row, column, encode(evaluate(f, program, values, scalars, width), out.dtype))

    done_rows = done_columns = f.constant(0)
    if across := [strip.dtype.itemsize for strip in inputs if strip.access == "across"]:
        depth, width = transposed_depth(max(across)), min(lanes, 8)
        done_rows, done_columns = sheet.rows & -depth, sheet.columns & -width
        # Each cache line of a transposed input is used up before the next is touched.
        band = LINE // max(across)
        with (
            f.loop(0, done_rows, band) as top,
            f.loop(0, done_columns, width) as column,
            f.loop(top, done_rows.min(top + band), depth) as row,
        ):
            tiles = [
                load_transposed(
                    strip.addresses(row, column, width),
                    scalar_of(strip.dtype),
                    parts_of(strip.dtype),
                    depth,
                )
                if strip.access == "across"
                else [strip.load(row + t, column, width) for t in range(depth)]
                for strip in inputs
            ]
            for t in range(depth):
                write(row + t, column, [tile[t] for tile in tiles], width)
    first_row = done_columns.equals(sheet.columns).select(done_rows, 0)
    with f.loop(first_row, sheet.rows) as row:
        index = f.variable((row < done_rows).select(done_columns, 0))
        for width in widths(lanes, [strip.access for strip in sheet.operands]):
            with f.steps(index, sheet.columns, width) as column:
                write(row, column, [strip.load(row, column, width) for strip in inputs], width)
