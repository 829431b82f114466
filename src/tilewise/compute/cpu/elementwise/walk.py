"""Emits the loops over a box of any rank, and the reads and writes along its last axis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import NamedTuple

from tilewise.compute.cpu.elementwise.boxes import MAX_RANK, Access
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.numbers import parts_of, stored_type
from tilewise.compute.cpu.native.values import Operand, Value
from tilewise.compute.cpu.native.vectors import concatenate
from tilewise.dtypes import DType


class Strip(NamedTuple):
    """One operand within the last two axes of a box."""

    start: Value
    dtype: DType
    access: Access
    row_stride: Value
    column_stride: Value

    def at(self, row: Operand, column: Operand) -> Value:
        if self.access == "listed":
            return self.start + self.column_stride.convert("inttoptr", "ptr")[column]
        address = self.start + (
            row * self.dtype.itemsize if self.access == "across" else self.row_stride * row
        )
        if self.access == "fixed":
            return address
        if self.access == "unit":
            return address + column * self.dtype.itemsize
        return address + self.column_stride * column

    def addresses(self, row: Operand, column: Operand, lanes: int) -> list[Value]:
        first = self.at(row, column)
        return [first + self.column_stride * lane for lane in range(lanes)]

    def load(self, row: Operand, column: Operand, lanes: int) -> Value:
        one = stored_type(self.dtype, 1)
        if self.access == "either" and lanes > 1:
            f = self.function
            value = f.variable(f.constant(0, stored_type(self.dtype, lanes)))
            for unit in f.either(self.column_stride.differs(0)):
                value.set(
                    self._replace(access="unit" if unit else "fixed").load(row, column, lanes)
                )
            return value.get()
        if self.access == "unit":
            return self.at(row, column).load(stored_type(self.dtype, lanes))
        if self.access == "fixed":
            return self.at(row, column).load(one).shuffle([*range(one.lanes)] * lanes)
        return concatenate([address.load(one) for address in self.addresses(row, column, lanes)])

    def store(self, row: Operand, column: Operand, value: Value) -> None:
        if self.access == "unit":
            self.at(row, column).store(value)
            return
        parts = parts_of(self.dtype)
        for lane, address in enumerate(self.addresses(row, column, value.type.lanes // parts)):
            address.store(value.shuffle(range(lane * parts, (lane + 1) * parts)))

    @property
    def function(self) -> Function:
        assert isinstance(self.start.code, Function)
        return self.start.code

    @property
    def is_gathered(self) -> Value:
        """Whether its row is neither contiguous nor one repeated element."""
        return self.column_stride.differs(self.dtype.itemsize) & self.column_stride.differs(0)

    @property
    def is_across(self) -> Value:
        return self.is_gathered & self.row_stride.equals(self.dtype.itemsize)

    @property
    def is_unit(self) -> Value:
        return self.column_stride.equals(self.dtype.itemsize)


class Sheet(NamedTuple):
    """The last two axes of a box, at one position on the others."""

    rows: Value
    columns: Value
    operands: list[Strip]

    @property
    def accesses(self) -> list[Access]:
        return [strip.access for strip in self.operands]

    def with_accesses(self, first: Access, others: Access) -> "Sheet":
        head, *rest = self.operands
        strips = [head._replace(access=first), *(s._replace(access=others) for s in rest)]
        return self._replace(operands=strips)

    def each_access(self, first: Access) -> Iterator["Sheet"]:
        """With operand 0 taken as ``first``, branch on whether some "any" input is gathered."""
        if "any" not in self.accesses[1:]:
            yield self._replace(
                operands=[self.operands[0]._replace(access=first), *self.operands[1:]]
            )
            return
        gathers = reduce(or_, (strip.is_gathered for strip in self.operands[1:]))
        for gathered in self.operands[0].function.either(gathers):
            yield self.with_accesses(first, "strided" if gathered else "either")


class Walker:
    """Walks the boxes of a table that ``Boxes.store`` made."""

    def __init__(
        self,
        f: Function,
        table: Value,
        rank: Value,
        operands: Sequence[tuple[Value, DType, Access]],
    ) -> None:
        self.f, self.table, self.operands = f, table, operands
        self.rank = rank.apply("smax", 2)
        # A finished walk leaves these at zero again.
        self.position = f.stack(8 * MAX_RANK)
        with f.loop(2, rank) as axis:
            self.position[axis] = 0

    def starts(self, number: Value) -> list[Value]:
        """The address of a box's first element in each operand."""
        box = self._row(number)
        return [base + box[1 + n] for n, (base, _, _) in enumerate(self.operands)]

    def _row(self, number: Value) -> Value:
        return self.table + number * (self.rank + 1) * (8 * (len(self.operands) + 1))

    @contextmanager
    def sheets(self, number: Value) -> Iterator[Sheet]:
        f, width = self.f, 8 * (len(self.operands) + 1)
        box = self._row(number)
        columns, rows = box + width, box + 2 * width
        starts = [f.variable(start) for start in self.starts(number)]
        axis = f.variable(2)
        with f.until(lambda: axis >= self.rank):
            strips = [
                Strip(starts[n].get(), dtype, access, rows[1 + n], columns[1 + n])
                for n, (_, dtype, access) in enumerate(self.operands)
            ]
            yield Sheet(rows[0], columns[0], strips)
            # Count on like an odometer.
            axis.set(2)
            carry = f.variable(axis < self.rank)
            with f.while_(carry.get):
                entry, old = box + (axis + 1) * width, self.position[axis]
                wraps = (old + 1).equals(entry[0])
                move = wraps.select(-old, 1)
                self.position[axis] = old + move
                for n, start in enumerate(starts):
                    start.add(entry[1 + n] * move)
                axis.add(wraps.convert("zext", "i64"))
                carry.set(wraps & (axis < self.rank))


def widths(lanes: int, accesses: Sequence[Access], most: int = 1) -> list[int]:
    """Elements for each step of successive loops along a row, the last taking what is left."""
    if "listed" in accesses:
        return [1]
    if any(access not in ("unit", "fixed", "either") for access in accesses):
        return sorted({min(lanes, 4), 1}, reverse=True)
    return sorted({most * lanes, lanes, 4 if lanes > 8 else 1, 1}, reverse=True)
