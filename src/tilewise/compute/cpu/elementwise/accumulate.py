"""Emits the reduction kernel, which gathers a group's totals on the stack and then stores them."""

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from tilewise.compute.cpu.elementwise.boxes import Access
from tilewise.compute.cpu.elementwise.formula import combine, evaluate, load_scalars, operand_types
from tilewise.compute.cpu.elementwise.walk import Sheet, Walker, widths
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.numbers import Number, decode, encode, stored_type
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import Value, Variable
from tilewise.compute.cpu.native.vectors import concatenate
from tilewise.dtypes import BOOL
from tilewise.tables import Program
from tilewise.tables.elementwise import ReduceOp
from tilewise.tables.program import slot_types

TOTALS_BYTES = 24 << 10
_BAND = 8  # rows that are added in registers before they meet the totals


class Plan(NamedTuple):
    boxes: Address  # operand 0 is the totals
    rank: Field
    first: Address  # of each group's boxes
    outputs: Address  # a box for each group, of the output and the totals
    output_rank: Field
    sizes: Address  # of each group's totals
    bounds: Address  # of each task's groups
    accumulate: Field
    uses_workspace: Field  # for totals that do not fit the stack, on one thread


class Variant(NamedTuple):
    op: ReduceOp
    program: Program
    # The totals are "unit" if the last axis is kept, "fixed" if it is summed, or "any" for both.
    accesses: tuple[Access, ...]
    lanes: int
    streams: int  # parts of a long row that are read side by side, to keep memory busier
    scaled: bool  # whether one more scalar multiplies the totals, which may be added to the output


def reduce(variant: Variant) -> Function:
    types, scalar_types = operand_types(variant.program), slot_types(variant.program, "scalar")
    dtype = types[0]
    scalar_types += (dtype,) * variant.scaled
    f = KernelFunction(len(types) - 1, scalar_types)
    plan, scalars = f.read(Plan, f.header.plan), load_scalars(f.scalars, scalar_types)
    folder, totals = _Folder(f, variant, scalars), f.stack(2 * TOTALS_BYTES)
    totals = plan.uses_workspace.equals(0).select(totals, f.header.workspace)
    operands = list(zip((totals, *f.inputs), types, variant.accesses, strict=True))
    reader = Walker(f, plan.boxes, plan.rank, operands)
    ends: list[tuple[Value, np.dtype, Access]] = [
        (f.header.out, dtype, "any"),
        (totals, dtype, "unit"),
    ]
    writer = Walker(f, plan.outputs, plan.output_rank, ends)
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as group,
    ):
        with f.loop(0, plan.sizes[group], variant.lanes) as index:
            (totals + index * dtype.itemsize).store(encode(folder.identity(variant.lanes), dtype))
        with f.loop(plan.first[group], plan.first[group + 1]) as box, reader.sheets(box) as sheet:
            folder.fold(sheet)
        with writer.sheets(group) as sheet, f.loop(0, sheet.rows) as row:
            (out, source), index = sheet.operands, f.variable(0)
            for width, stop in (
                (min(variant.lanes, 8), out.is_unit.select(sheet.columns, 0)),
                (1, sheet.columns),
            ):
                out = out._replace(access="unit" if width > 1 else "strided")
                with f.steps(index, stop, width) as column:
                    total = decode(source.load(row, column, width), dtype)
                    if variant.scaled:
                        old = functools.partial(out.load, row, column, width)
                        total = _finish(f, total, scalars[-1], old, plan.accumulate, dtype)
                    out.store(row, column, encode(total, dtype))
    return f


def _finish(
    f: Function,
    total: Number,
    alpha: Number,
    load: Callable[[], Value],
    accumulate: Value,
    dtype: np.dtype,
) -> Number:
    alpha = tuple(part.shuffle([0] * total[0].type.lanes) for part in alpha)
    scaled = combine("mul", alpha, total, dtype)
    if dtype.kind == "c":  # a real factor must not turn an infinite part into NaN
        real = alpha[1].equals(0)
        scaled = tuple(real.select(t * alpha[0], s) for t, s in zip(total, scaled, strict=True))
    result = [f.variable(part) for part in scaled]
    with f.when(accumulate.differs(0)):
        old = decode(load(), dtype)
        _assign(result, combine("add", old, scaled, dtype))
    return tuple(result)


def _assign(variables: Sequence[Variable], number: Number) -> None:
    for variable, part in zip(variables, number, strict=True):
        variable.set(part)


class _Folder:
    """Folds one sheet into the totals."""

    def __init__(self, f: Function, variant: Variant, scalars: Sequence[Number]) -> None:
        self.f, self.variant, self.scalars = f, variant, scalars
        self.dtype = variant.program[-1].dtype
        self.op = {"sum": "add", "prod": "mul"}.get(variant.op, variant.op)
        # Several registers at a time hide the latency of each addition.
        registers = 2 if self.dtype.kind == "c" or len(variant.program) > 8 else 4
        self.registers = max(registers, variant.streams)

    def identity(self, lanes: int) -> Number:
        value: float = self.op == "mul"
        if self.op in ("min", "max"):
            low, high = (-inf, inf) if self.dtype != BOOL else (0, 1)
            if self.dtype.kind in "iu":
                low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            value = high if self.op == "min" else low
        stored = stored_type(self.dtype, lanes)
        parts = [value, 0] if self.dtype.kind == "c" else [value]
        return decode(self.f.vector(parts * lanes, stored.scalar), self.dtype)

    def fold(self, sheet: Sheet) -> None:
        totals = sheet.operands[0]
        known = [totals.access == "unit"]
        for kept in self.f.either(totals.is_unit) if totals.access == "any" else known:
            for case in sheet.each_access("unit" if kept else "fixed"):
                steps = widths(self.variant.lanes, case.accesses, self.registers)
                (self.down_columns if kept else self.along_rows)(case, steps)

    def down_columns(self, sheet: Sheet, widths: list[int]) -> None:
        f = self.f
        with f.loop(0, sheet.rows, _BAND) as top:
            index = f.variable(0)
            for width in widths:
                with f.steps(index, sheet.columns, width) as column:
                    partial = self._start(width)
                    with f.loop(top, sheet.rows.min(top + _BAND)) as row:
                        self._add_term(partial, sheet, row, column)
                    self._add_to_totals(tuple(partial), sheet, top, column)

    def along_rows(self, sheet: Sheet, widths: list[int]) -> None:
        f, zero = self.f, self.f.constant(0)

        def add_row(partials: list[list[Variable]], row: Value) -> None:
            index = f.variable(0)
            if (streams := self.variant.streams) > 1:
                lanes, span = (
                    self.variant.lanes,
                    sheet.columns // widths[0] * self.variant.lanes,
                )
                with f.loop(0, span, lanes) as column:
                    self._add_term(
                        partials[0], sheet, row, *(column + span * n for n in range(streams))
                    )
                index.set(span * streams)
            for width, partial in [*zip(widths, partials, strict=True)][streams > 1 :]:
                with f.steps(index, sheet.columns, width) as column:
                    self._add_term(partial, sheet, row, column)

        # Rows that share a total are added up together.
        together = sheet.operands[0].row_stride.equals(0).select(sheet.rows, 1)
        with f.loop(0, sheet.rows, together) as top:
            partials, row = [self._start(width) for width in widths], f.variable(top)
            with f.until(lambda: row >= top + together):
                add_row(partials, row.get())
                row.add(1)
            self._add_to_totals(self._collapse(partials), sheet, top, zero)

    def _start(self, width: int) -> list[Variable]:
        return [self.f.variable(part) for part in self.identity(width)]

    def _add_term(self, partial: list[Variable], sheet: Sheet, row: Value, *columns: Value) -> None:
        width = partial[0].type.lanes
        inputs = [
            concatenate([strip.load(row, column, width // len(columns)) for column in columns])
            for strip in sheet.operands[1:]
        ]
        term = evaluate(self.f, self.variant.program, inputs, self.scalars, width)
        _assign(partial, combine(self.op, tuple(partial), term, self.dtype))

    def _add_to_totals(self, partial: Number, sheet: Sheet, row: Value, column: Value) -> None:
        totals, dtype = sheet.operands[0], self.dtype
        old = decode(totals.load(row, column, partial[0].type.lanes), dtype)
        totals.at(row, column).store(encode(combine(self.op, old, partial, dtype), dtype))

    def _collapse(self, partials: list[list[Variable]]) -> Number:
        """One lane from vectors of falling widths, by halving."""
        total: Number = tuple(partials[0])
        for partial in partials[1:]:
            while (lanes := total[0].type.lanes) > partial[0].type.lanes:
                low, high = (
                    tuple(part.shuffle(half) for part in total)
                    for half in (range(lanes // 2), range(lanes // 2, lanes))
                )
                total = combine(self.op, low, high, self.dtype)
            total = combine(self.op, total, tuple(partial), self.dtype)
        return total
