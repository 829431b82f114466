"""Emits the one kernel of each type for small dense contractions, whatever their layout.

It lists the offsets of its rows, columns and terms as it runs, so it needs no plan but the indices.
A is read where it lies, through those lists, and B is packed a panel at a time on the stack.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewise.compute.cpu.contract.micro import (
    Run,
    Shape,
    Target,
    Tile,
    each_size,
    scatter,
    to_registers,
)
from tilewise.compute.cpu.elementwise.boxes import MAX_RANK
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.numbers import parts_of, scalar_of, stored_type
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import BIT, I64, POINTER, Operand, Type, Value
from tilewise.compute.cpu.native.vectors import (
    concatenate,
    end_lanes,
    load_masked,
    load_transposed,
    transposed_depth,
)
from tilewise.dtypes import DType, arithmetic_type
from tilewise.tables import Dim

LISTED = 480  # the most offsets in one list; a multiple of every register tile's height and width
PANEL_BYTES = 30 << 10
_SPARE = 16  # entries after a list, which repeat its last one; no vector or strip has more
_LIST_BYTES = 8 * (LISTED + _SPARE)
_STEP = 8  # offsets that are listed at a time


class Plan(NamedTuple):
    """A ``Group`` follows for the batch, m, n and k, and then their ``Dim``s, fastest first."""

    list_offsets: Address
    a: Field  # offsets, which like the strides count elements
    b: Field
    c: Field
    swapped: Field
    a_sign: Field
    b_sign: Field
    accumulate: Field


class Group(NamedTuple):
    size: Field
    chunk: Field  # its share in one task; for k, in one panel
    dims: Field  # their distance from the start of the plan
    rank: Field


class _Listed(NamedTuple):
    """The byte offsets of ``size`` successive positions of a group, in each tensor."""

    start: Value
    size: Value
    a: Value
    b: Value
    c: Value


def list_offsets(itemsize: int, out_itemsize: int) -> Function:
    """``function(dims, rank, start, count, lists)`` fills the three lists of a ``_Listed``."""
    f = Function(POINTER, I64, I64, I64, POINTER)
    dims, rank, start, count, memory = f.args
    lists = [memory + tensor * _LIST_BYTES for tensor in range(3)]
    sizes, width = (itemsize, itemsize, out_itemsize), 8 * len(Dim._fields)
    position, rest = f.stack(8 * MAX_RANK), f.variable(start)
    offsets, done = [f.variable(0) for _ in lists], f.variable(0)

    def move(dim: Value, steps: Value) -> None:
        for tensor, offset in enumerate(offsets):
            offset.add(dim[1 + tensor] * sizes[tensor] * steps)

    with f.loop(0, rank) as axis:
        position[axis] = 0
        with f.when(rest > 0):
            dim = dims + axis * width
            position[axis] = rest % dim[0]
            move(dim, position[axis])
            rest.set(rest // dim[0])
    strides = [dims[1 + tensor] * size for tensor, size in enumerate(sizes)]
    ramps = [stride.splat(_STEP) * f.vector(range(_STEP), "i64") for stride in strides]
    with f.until(lambda: done >= count):
        run = (dims[0] - position[0]).min(count - done)
        with f.loop(0, run, _STEP) as index:
            for entries, offset, stride, ramp in zip(lists, offsets, strides, ramps, strict=True):
                (entries + (done + index) * 8).store((offset + stride * index).splat(_STEP) + ramp)
        done.add(run)
        move(dims, -position[0])
        position[0] = 0
        # Count on like an odometer.
        wheel, carry = f.variable(1), f.variable(done < count)
        with f.while_(carry.get):
            dim, old = dims + wheel * width, position[wheel]
            carry.set((old + 1).equals(dim[0]))
            steps = carry.select(-old, 1)
            position[wheel] = old + steps
            move(dim, steps)
            wheel.add(1)
    for entries in lists:
        last = entries[count - 1].splat(_STEP)
        for spare in range(0, _SPARE, _STEP):
            (entries + (count + spare) * 8).store(last)
    return f


def contract(shape: Shape, dtype: DType) -> Function:
    f = KernelFunction(2, [arithmetic_type(dtype)])
    plan = f.read(Plan, f.header.plan)
    groups = [f.read(Group, f.header.plan + 8 * len(Plan._fields), row) for row in range(4)]

    @contextmanager
    def blocks(group: Group, start: Operand, stop: Value, most: Operand) -> Iterator[_Listed]:
        memory = f.stack(3 * _LIST_BYTES)
        with f.loop(start, stop, most) as first:
            count = (stop - first).min(most)
            f.call(plan.list_offsets, f.header.plan + group.dims, group.rank, first, count, memory)
            yield _Listed(first, count, *(memory + tensor * _LIST_BYTES for tensor in range(3)))

    panels = _Panels(f, plan, shape, dtype)
    with each_task(f, f.counter, f.header.tasks) as task:
        ranges = []
        for group in groups[:3]:
            pieces = (group.size + group.chunk - 1) // group.chunk
            start, task = task % pieces * group.chunk, task // pieces
            ranges.append((group, start, group.size.min(start + group.chunk), LISTED))
        with (
            blocks(*ranges[0]) as batch,
            blocks(*ranges[1]) as rows,
            blocks(groups[3], 0, groups[3].size, groups[3].chunk) as terms,
            blocks(*ranges[2]) as columns,
        ):
            panels.multiply(batch, rows, columns, terms)
    return f


class _Panels:
    def __init__(self, f: KernelFunction, plan: Plan, shape: Shape, dtype: DType) -> None:
        self.f, self.plan, self.shape, self.dtype = f, plan, shape, dtype
        self.out_dtype = arithmetic_type(dtype)
        self.a, self.b = (
            plan.swapped.equals(side).select(*f.inputs) + offset * dtype.itemsize
            for side, offset in enumerate((plan.a, plan.b))
        )
        self.c = f.header.out + plan.c * self.out_dtype.itemsize
        self.vector_bytes = shape.lanes * shape.dtype.itemsize
        self.step = shape.vectors * self.vector_bytes  # from one term to the next in the panel
        self.panel, self.spill = f.stack(PANEL_BYTES), f.stack(shape.rows * self.step + 64)
        self.runs = f.stack(shape.columns * 8 * len(Run._fields))

    def multiply(self, batch: _Listed, rows: _Listed, columns: _Listed, terms: _Listed) -> None:
        f, plan, shape = self.f, self.plan, self.shape
        adds = (terms.start | plan.accumulate).differs(0)
        target = Target(self.out_dtype, f.scalars[0], (plan.a_sign, plan.b_sign), adds)
        left = f.variable(0)
        with f.until(lambda: left >= columns.size):
            width = columns.size - left
            # Four vectors run faster as two and two than as three and one.
            four = (width > 3 * shape.lanes) & (width <= 4 * shape.lanes)
            width = four.select(f.constant(2 * shape.lanes), width.min(shape.columns))
            in_b, in_c = columns.b + left * 8, columns.c + left * 8
            runs = self.list_runs(in_c, width)
            with f.loop(0, batch.size) as member:
                with f.loop(0, width, shape.lanes) as column:
                    count = (width - column).min(shape.lanes)
                    strip = self.panel + column * shape.dtype.itemsize
                    self.pack(self.b + batch.b[member], in_b + column * 8, count, terms, strip)
                a, c = self.a + batch.a[member], self.c + batch.c[member]
                with f.loop(0, rows.size, shape.rows) as top:
                    strip_of = rows._replace(
                        size=rows.size - top, a=rows.a + top * 8, c=rows.c + top * 8
                    )
                    self.tile(a, c, strip_of, terms, in_c, width, runs, target)
            left.add(width)

    def list_runs(self, offsets: Value, width: Value) -> Value:
        """How many runs of C the panel's columns make; 0 if each of its vectors is one."""
        f, lanes, size = self.f, self.shape.lanes, self.out_dtype.itemsize
        whole, count = f.variable(f.constant(1, BIT)), f.variable(0)
        with f.loop(0, width, lanes) as column:
            whole.set(whole & _contiguous(offsets + column * 8, lanes, width - column, size))
        with f.when(whole.equals(0)):
            start = f.variable(0)
            with f.until(lambda: start >= width):
                stop, most = f.variable(start + 1), width.min(start + lanes)
                with f.while_(
                    lambda: (stop < most) & (offsets[stop] - offsets[stop - 1]).equals(size)
                ):
                    stop.add(1)
                for field, value in enumerate(Run(offsets[start], stop - start)):
                    self.runs[count * len(Run._fields) + field] = value
                count.add(1)
                start.set(stop)
        return count.get()

    def pack(self, b: Value, offsets: Value, count: Value, terms: _Listed, strip: Value) -> None:
        """One vector of ``count`` columns, for every term."""
        f, dtype, lanes = self.f, self.dtype, self.shape.lanes
        size, parts, depth = dtype.itemsize, parts_of(dtype), transposed_depth(dtype.itemsize)
        vector, index = stored_type(dtype, lanes), f.variable(0)

        def put(term: Value, value: Value) -> None:
            (strip + term * self.step).store(to_registers(value, dtype))

        for contiguous in f.either(_contiguous(offsets, lanes, count, size)):
            if contiguous:
                start, mask = b + offsets[0], end_lanes(count * parts, vector.lanes)
                for whole in f.either(count.equals(lanes)):
                    with f.loop(0, terms.size) as term:
                        source = start + terms.b[term]
                        put(
                            term,
                            source.load(vector) if whole else load_masked(source, vector, mask),
                        )
                continue
            starts = [b + offsets[lane] for lane in range(lanes)]
            with f.until(lambda: index >= terms.size):
                term = index.get()
                sources = [start + terms.b[term] for start in starts]
                in_line = _contiguous(terms.b + term * 8, depth, f.constant(depth), size)
                for transposes in f.either(in_line):
                    if transposes:
                        values = load_transposed(sources, scalar_of(dtype), parts, depth)
                    else:
                        values = [concatenate([s.load(stored_type(dtype, 1)) for s in sources])]
                    for later, value in enumerate(values):
                        put(term + later, value)
                    index.add(len(values))

    def tile(
        self,
        a: Value,
        c: Value,
        rows: _Listed,
        terms: _Listed,
        in_c: Value,
        columns: Value,
        runs: Value,
        target: Target,
    ) -> None:
        f, shape = self.f, self.shape
        vectors, grain = (columns + (shape.lanes - 1)) // shape.lanes, max(shape.rows // 4, 1)
        sizes = (range(grain, shape.rows + 1, grain), range(1, shape.vectors + 1))
        for height, width in each_size(f, sizes, rows.size, vectors):
            tile, b = Tile(f, shape, height, width), f.variable(self.panel)
            starts = [(a + rows.a[row]).opaque() for row in range(height)]
            with f.loop(0, terms.size) as term:
                offset = terms.a[term]
                strips = [b + vector * self.vector_bytes for vector in range(width)]
                tile.update(self.dtype, [s + offset for s in starts], strips, shape.dtype)
                b.add(self.step)
            firsts = range(0, width * shape.lanes, shape.lanes)
            for scattered in f.either(runs > 0):
                if scattered:
                    tile.spill(target, self.spill, firsts)
                    continue
                counts: list[Operand] = [*[shape.lanes] * (width - 1), columns - firsts[-1]]
                places = [(in_c[first], count) for first, count in zip(firsts, counts, strict=True)]
                tile.store(target, [c + rows.c[row] for row in range(height)], places)
        with f.when(runs > 0):
            scatter(
                f,
                shape,
                target,
                self.spill,
                [c + rows.c[row] for row in range(shape.rows)],
                columns,
                lambda run, _: f.read(Run, self.runs, run),
            )


def _contiguous(offsets: Value, lanes: int, count: Value, size: int) -> Value:
    """Whether the first ``count`` of ``lanes`` listed offsets are those of neighbours."""
    code = offsets.code
    ramp = code.vector(range(0, lanes * size, size), "i64")
    strays = offsets.load(Type("i64", lanes)).differs(offsets[0].splat(lanes) + ramp)
    strays &= code.vector(range(lanes), "i64") < count.splat(lanes)
    return code.intrinsic(f"vector.reduce.or.{strays.type.suffix}", BIT, strays).equals(0)
