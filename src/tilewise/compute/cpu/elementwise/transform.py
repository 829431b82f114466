"""Emits the map kernel: one loop nest for each program and way of reading its operands."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Literal, NamedTuple, TypeAlias

from tilewise.compute.cpu.elementwise.boxes import Access
from tilewise.compute.cpu.elementwise.formula import evaluate, load_scalars, operand_types
from tilewise.compute.cpu.elementwise.lookahead import Lookahead
from tilewise.compute.cpu.elementwise.staging import stream_sheet
from tilewise.compute.cpu.elementwise.walk import Sheet, Strip, Walker, widths
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.numbers import encode, parts_of, scalar_of, stored_type
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import Value, Variable
from tilewise.compute.cpu.native.vectors import (
    end_lanes,
    load_masked,
    load_transposed,
    store_masked,
    transposed_depth,
)
from tilewise.tables import Program
from tilewise.tables.program import slot_types

# "streamed" stores bypass the caches directly, and "staged" ones by way of a block of scratch.
Stores: TypeAlias = Literal["cached", "streamed", "staged"]
_LIGHT = 12  # instructions; a longer formula is bound by its arithmetic


class Plan(NamedTuple):
    boxes: Address
    rank: Field
    bounds: Address  # of each task's boxes
    lines: Address = 0
    staged: Address = 0  # the boxes again, with scratch for their output
    copies: Address = 0  # from that scratch to the output
    copy_rank: Field = 0
    scratch_bytes: Field = 0


class Variant(NamedTuple):
    program: Program
    accesses: tuple[Access, ...]
    lanes: int
    vector_bytes: int
    stores: Stores
    prefetched: tuple[int, ...]  # the operands whose next block is fetched ahead


def transform(variant: Variant) -> Function:
    types = operand_types(variant.program)
    f = KernelFunction(len(types) - 1, slot_types(variant.program, "scalar"))
    plan, writer, out = f.read(Plan, f.header.plan), _Writer(f, variant), f.header.out
    table, copier = plan.boxes, None
    if variant.stores == "staged":
        scratch = f.header.workspace + f.thread * plan.scratch_bytes
        ends = [(out, types[0]), (scratch, types[0])]
        copier = Walker(f, plan.copies, plan.copy_rank, [(*end, "unit") for end in ends])
        out, table = writer.streams.select(scratch, out), writer.streams.select(plan.staged, table)
    operands = list(zip((out, *f.inputs), types, variant.accesses, strict=True))
    walker = Walker(f, table, plan.rank, operands)
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as box,
    ):
        following = (box + 1).min(plan.bounds[task + 1] - 1)
        starts = [(copier or walker).starts(following)[0], *walker.starts(following)[1:]]
        passes = writer.streams.select(f.constant(2 if copier else 1), 1)
        fetched = [starts[operand] for operand in variant.prefetched]
        ahead = Lookahead(f, plan.lines, following, fetched, passes)
        with walker.sheets(box) as sheet:
            writer.sheet(sheet, ahead)
        if copier:
            with f.when(writer.streams), copier.sheets(box) as sheet:
                stream_sheet(f, sheet, variant.vector_bytes, ahead)
    if variant.stores != "cached":
        f.fence()
    return f


class _Writer:
    def __init__(self, f: KernelFunction, variant: Variant) -> None:
        self.f, self.variant, self.dtype = f, variant, variant.program[-1].dtype
        self.scalars = load_scalars(f.scalars, slot_types(variant.program, "scalar"))
        is_copy = len(variant.program) == 1 == len(f.inputs)
        self.masks_copies = is_copy and variant.vector_bytes == 64 and variant.stores == "cached"
        # An update has read its lines already, and a skewed element never starts one.
        out = f.header.out.convert("ptrtoint", "i64")
        self.streams = (out % self.dtype.itemsize).equals(0) & (variant.stores != "cached")
        for address in f.inputs:
            self.streams &= address.differs(f.header.out)

    def sheet(self, sheet: Sheet, ahead: Lookahead) -> None:
        f, (out, *inputs) = self.f, sheet.operands
        if out.access != "any":
            self.rows(sheet, ahead)
            return
        for unit in f.either(out.is_unit):
            if not unit:
                self.rows(sheet.with_accesses("strided", "strided"), ahead)
                continue
            for copies in f.either(inputs[0].is_unit) if self.masks_copies else [False]:
                if copies:
                    self.copy_rows(sheet.with_accesses("unit", "unit"))
                else:
                    self.into_unit_rows(sheet, ahead)

    def into_unit_rows(self, sheet: Sheet, ahead: Lookahead) -> None:
        inputs = sheet.operands[1:]
        for case in sheet.each_access("unit"):
            tiled = "strided" in case.accesses and len(self.variant.program) <= _LIGHT
            done = None
            if tiled:
                tiles = reduce(and_, (s.is_across | s.is_gathered.equals(0) for s in inputs))
                whole = sheet.with_accesses("unit", "any" if inputs[1:] else "across")
                done = self.transpose(whole._replace(rows=tiles.select(sheet.rows, 0)), ahead)
            self.rows(case, ahead, done)

    def copy_rows(self, sheet: Sheet) -> None:
        """The rows of small blocks are short, so their ends would cost more than all the rest."""
        f, (out, source) = self.f, sheet.operands
        lanes = self.variant.vector_bytes // self.dtype.itemsize
        vector, last = stored_type(self.dtype, lanes), sheet.columns - 1 & -lanes
        mask = end_lanes((sheet.columns - last) * parts_of(self.dtype), vector.lanes)
        with f.loop(0, sheet.rows) as row:
            with f.loop(0, last, lanes) as column:
                out.store(row, column, source.load(row, column, lanes))
            store_masked(out.at(row, last), load_masked(source.at(row, last), vector, mask), mask)

    def rows(self, sheet: Sheet, ahead: Lookahead, done: tuple[Value, Value] | None = None) -> None:
        """All but the rows and columns that register tiles have ``done``."""
        f, lanes = self.f, self.variant.lanes
        if "across" in sheet.accesses:
            done = self.transpose(sheet, ahead)
        done_rows, done_columns = done or (f.constant(0), f.constant(0))
        # Wide steps make up for the branch in each load.
        unroll = 4 if "either" in sheet.accesses and len(self.variant.program) <= _LIGHT else 1
        first_row = done_columns.equals(sheet.columns).select(done_rows, 0)
        with f.loop(first_row, sheet.rows) as row:
            index = f.variable((row < done_rows).select(done_columns, 0))
            if self.variant.stores == "streamed":
                with f.when(self.streams):
                    self.stream_row(sheet, row, index)
            with f.until(lambda: index >= sheet.columns):
                stop = sheet.columns
                if self.variant.prefetched:
                    stop = stop.min(index + 16 * lanes)
                    ahead.advance(stop - index)
                for width in widths(lanes, sheet.accesses, unroll):
                    with f.steps(index, stop, width) as column:
                        sheet.operands[0].store(row, column, self.at(sheet, row, column, width))

    def stream_row(self, sheet: Sheet, row: Value, index: Variable) -> None:
        """All but the end of a row: up to the start of a cache line, and then whole lines."""
        f, out, size = self.f, sheet.operands[0], self.dtype.itemsize
        head = (-out.at(row, 0).convert("ptrtoint", "i64") & LINE - 1) // size
        with f.steps(index, head.min(sheet.columns), 1) as column:
            out.store(row, column, self.at(sheet, row, column, 1))
        width = LINE // size
        with f.steps(index, sheet.columns, width) as column:
            out.at(row, column).stream(self.at(sheet, row, column, width))

    def transpose(self, sheet: Sheet, ahead: Lookahead) -> tuple[Value, Value]:
        """Write the rows and columns that make whole register tiles, and return how many."""
        f = self.f
        size = max(
            strip.dtype.itemsize for strip in sheet.operands if strip.access in ("across", "any")
        )
        depth, width = transposed_depth(size), min(self.variant.lanes, 8)
        rows, columns = sheet.rows & -depth, sheet.columns & -width
        # Unless an input is the output itself, the last tile can overlap the one before it.
        overlaps = (rows > 0) & (columns > 0)
        for strip in sheet.operands[1:]:
            overlaps &= strip.start.differs(sheet.operands[0].start)
        rows, columns = overlaps.select(sheet.rows, rows), overlaps.select(sheet.columns, columns)
        # Each cache line of a transposed input is used up before the next is touched.
        band = LINE // size
        done = f.variable(0)
        with f.while_(lambda: done < rows):
            top = done.min(rows - depth)
            height = (rows - top).min(band) & -depth
            with f.loop(0, columns, width) as left:
                ahead.advance((top + height - done) * (columns - left).min(width))
                column = left.min(columns - width)
                cursors = [f.variable(strip.at(top, column)) for strip in sheet.operands]
                with f.loop(0, height, depth):
                    moved = [
                        s._replace(start=c.get())
                        for s, c in zip(sheet.operands, cursors, strict=True)
                    ]
                    self.tile(moved, depth, width)
                    for cursor, strip in zip(cursors, moved, strict=True):
                        cursor.set(strip.at(depth, 0).opaque())
            done.set(top + height)
        return rows, columns

    def tile(self, operands: Sequence[Strip], depth: int, width: int) -> None:
        out, *inputs = operands
        tiles = [_load_tile(strip, depth, width) for strip in inputs]
        for row, values in enumerate(zip(*tiles, strict=True)):
            out.store(row, 0, self.result(values, width))

    def at(self, sheet: Sheet, row: Value, column: Value, width: int) -> Value:
        return self.result([strip.load(row, column, width) for strip in sheet.operands[1:]], width)

    def result(self, inputs: Sequence[Value], width: int) -> Value:
        program = self.variant.program
        if len(program) == 1 and inputs:
            return inputs[0]
        return encode(evaluate(self.f, program, inputs, self.scalars, width), self.dtype)


def _load_tile(strip: Strip, depth: int, width: int) -> Sequence[Value]:
    f, dtype = strip.function, strip.dtype
    if strip.access == "across":
        return load_transposed(
            strip.addresses(0, 0, width), scalar_of(dtype), parts_of(dtype), depth
        )
    if strip.access != "any":
        return [strip.load(row, 0, width) for row in range(depth)]
    rows = [f.variable(f.constant(0, stored_type(dtype, width))) for _ in range(depth)]
    for across in f.either(strip.is_across):
        values = _load_tile(strip._replace(access="across" if across else "either"), depth, width)
        for row, value in zip(rows, values, strict=True):
            row.set(value)
    return [row.get() for row in rows]
