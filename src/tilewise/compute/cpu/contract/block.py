"""Emits the product of two packed blocks, a register tile at a time."""

from typing import NamedTuple

from tilewise.compute.cpu.contract.driver import Block, Plan, Step
from tilewise.compute.cpu.contract.micro import (
    UNROLL,
    Run,
    Shape,
    Stores,
    Target,
    Tile,
    each_size,
    scatter,
)
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.values import POINTER, Value
from tilewise.compute.cpu.runs import FRACTION
from tilewise.dtypes import DType


class Variant(NamedTuple):
    shape: Shape
    out_dtype: DType
    stores: Stores
    deep: bool  # whether a tile takes long enough for its own part of C to arrive
    prefetches: int  # queued lines to ask for in each turn of the innermost loop


def multiply(variant: Variant) -> Function:
    f, shape = Function(POINTER, POINTER), variant.shape
    block = _BlockProduct(f, variant)
    with f.loop(0, block.strips) as strip:
        first = f.variable(0)
        with f.until(lambda: first >= block.vectors):
            left = block.vectors - first
            # Four vectors run faster as two and two than as three and one.
            count = left.equals(4).select(f.constant(2), left.min(shape.vectors))
            block.tile(strip, first.get(), count)
            first.add(count)
    if variant.stores == "streamed":
        f.fence()
    return f


class _BlockProduct:
    def __init__(self, f: Function, variant: Variant) -> None:
        self.f, self.variant, shape = f, variant, variant.shape
        self.plan, self.step = plan, step = f.read(Plan, f.args[0]), f.read(Step, f.args[1])
        self.m, self.n = f.read(Block, step.m), f.read(Block, step.n)
        signs = (plan.a_sign, plan.b_sign)
        self.target = Target(variant.out_dtype, step.alpha, signs, step.adds.differs(0))
        self.spill = f.stack(shape.rows * shape.columns * shape.dtype.itemsize)
        self.strips = _ceil(self.m.size, shape.rows)
        self.vectors = _ceil(self.n.size, shape.lanes if variant.stores == "scattered" else 1)
        # Spread the queue evenly over the step, so that memory works while the multipliers do.
        turns = self.strips * _ceil(self.vectors, shape.vectors) * (step.depth // UNROLL)
        self.pace = ((step.queued << FRACTION) // (turns + 1)).min(variant.prefetches << FRACTION)
        self.cursor = f.variable(0)
        for slot in range(variant.prefetches):
            step.queue[step.queued + slot] = step.queue

    def tile(self, strip: Value, first: Value, count: Value) -> None:
        f, shape, stores, c = self.f, self.variant.shape, self.variant.stores, self.step.c
        rows, columns = self.m.places + strip * (8 * shape.rows), self.n.places + first * 16
        rows_left = self.m.size - strip * shape.rows
        sizes = ((shape.rows // 2, shape.rows), range(1, shape.vectors + 1))
        for height, width in each_size(f, sizes, rows_left, count):
            tile = Tile(f, shape, height, width)
            self.add_up(tile, strip, first)
            if stores == "scattered":
                tile.spill(self.target, self.spill, range(0, width * shape.lanes, shape.lanes))
                continue
            addresses = [c + rows[row] for row in range(height)]
            if stores == "streamed":
                tile.stream(self.target, addresses, [columns[2 * v] for v in range(width)])
            else:
                places = [(columns[2 * v], columns[2 * v + 1]) for v in range(width)]
                tile.store(self.target, addresses, places)
        if stores == "scattered":
            left, places_of = first * shape.lanes, self.n.places
            scatter(
                f,
                shape,
                self.target,
                self.spill,
                [c + rows[row] for row in range(shape.rows)],
                (self.n.size - left).min(count * shape.lanes),
                lambda _, column: Run(places_of[left + column], 1),
            )

    def add_up(self, tile: Tile, strip: Value, first: Value) -> None:
        f, plan, step, shape = self.f, self.plan, self.step, self.variant.shape
        size, k = shape.dtype.itemsize, f.variable(0)
        a = f.variable(step.a + strip * plan.a_strip)
        b = [f.variable(step.b + (first + v) * plan.b_strip) for v in range(tile.vectors)]

        def terms(stop: Value, unroll: int) -> None:
            with f.steps(k, stop, unroll):
                if unroll > 1 and self.variant.prefetches:
                    entry = step.queue + (self.cursor >> FRACTION) * 8
                    for slot in range(self.variant.prefetches):
                        (entry + 8 * slot).load(POINTER).prefetch(2)
                    self.cursor.add(self.pace)
                for t in range(unroll):
                    tile.update(
                        shape.dtype,
                        [a + (t * shape.rows + row) * size for row in range(tile.rows)],
                        [start + t * shape.lanes * size for start in b],
                    )
                a.add(unroll * shape.rows * size)
                for start in b:
                    start.add(unroll * shape.lanes * size)

        if self.variant.stores != "vectors":
            terms(step.depth, UNROLL)
        else:
            # A row of C at a time, since a burst of misses would stall the multipliers.
            starts, rows = self.to_prefetch(strip, first, tile.vectors)
            share = (step.depth // (UNROLL * shape.rows)).min(4) * UNROLL
            share = share.equals(0).select(f.constant(UNROLL), share)
            with f.loop(0, shape.rows) as row:
                offset = rows[row]
                for start in starts:
                    (start + offset).prefetch(2)
                last = row.equals(shape.rows - 1)
                terms(last.select(step.depth, step.depth.min(k + share)), UNROLL)
        terms(step.depth, 1)

    def to_prefetch(self, strip: Value, first: Value, width: int) -> tuple[list[Value], Value]:
        """The columns and the table of rows of this tile, or else of the one in the next strip."""
        c, strip = self.step.c, strip if self.variant.deep else strip + 1
        if not self.variant.deep:
            wraps = strip.equals(self.strips)
            c, strip = wraps.select(self.step.next_c, c), wraps.select(self.f.constant(0), strip)
        starts = [c + self.n.places[(first + vector) * 2] for vector in range(width)]
        return starts, self.m.places + strip * (8 * self.variant.shape.rows)


def _ceil(value: Value, divisor: int) -> Value:
    return (value + (divisor - 1)) // divisor
