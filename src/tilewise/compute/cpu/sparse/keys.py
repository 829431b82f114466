"""Writes the CPU kernels that pass over rising keys, in a fraction of the time of sorting them."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.values import Value
from tilewise.compute.cpu.sparse.tables import index_at, set_index
from tilewise.dtypes import DType


class _Keys(NamedTuple):
    keys: Address
    length: Field
    places: Address


class _Transposition(NamedTuple):
    """It follows the keys and their transpose among the kernel's arguments."""

    rows: Field
    columns: Field
    starts: Address  # a zero for each column, and one more


def merge(index: DType) -> Function:
    """Of two sets of keys: their union, and the place in it of each of their keys."""
    f = KernelFunction(0, ())
    a, b, union = (f.read(_Keys, f.header.scalars, n) for n in range(3))
    i, j, count = (f.variable(0) for _ in range(3))
    with f.while_(lambda: (i < a.length) & (j < b.length)):
        x, y = a.keys[i], b.keys[j]
        union.keys[count] = x.min(y)
        for own, position, is_taken in (a, i, x <= y), (b, j, y <= x):
            set_index(own.places, position, index, count)
            position.add(is_taken.convert("zext", "i64"))
        count.add(1)
    for own, position in (a, i), (b, j):
        with f.loop(position, own.length) as rest:
            union.keys[count] = own.keys[rest]
            set_index(own.places, rest, index, count)
            count.add(1)
    return f


def transpose(index: DType) -> Function:
    """A counting sort: the keys of a matrix's transpose, and the place that each came from."""
    f = KernelFunction(0, ())
    given, turned = (f.read(_Keys, f.header.scalars, n) for n in range(2))
    shape = f.read(_Transposition, f.header.scalars + 2 * 8 * len(_Keys._fields))

    def entries() -> Iterator[tuple[Value, Value, Value]]:
        row, first = f.variable(0), f.variable(0)
        with f.loop(0, given.length) as entry:
            key = given.keys[entry]
            with f.when(key - first >= shape.columns):
                row.set(key // shape.columns)
                first.set(row * shape.columns)
            yield entry, row, key - first

    def advanced(column: Value, step: Value | int) -> Value:
        start = index_at(shape.starts, column, index)
        set_index(shape.starts, column, index, start + step)
        return start

    for _, _, column in entries():
        advanced(column + 1, 1)
    with f.loop(0, shape.columns) as column:
        advanced(column + 1, index_at(shape.starts, column, index))
    for entry, row, column in entries():
        place = advanced(column, 1)
        turned.keys[place] = column * shape.rows + row
        set_index(turned.places, place, index, entry)
    return f
