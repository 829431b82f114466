"""Emits the grouped kernel, which takes each register tile through a list of pairs before storing."""

from typing import NamedTuple

from tilewise.compute.cpu.contract.micro import Shape, Target, Tile, each_size, scatter
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import I32, POINTER, Value
from tilewise.dtypes import DType, arithmetic_type

_UNROLL = 4


class Plan(NamedTuple):
    jobs: Address  # with a spare one at the end, to look ahead to
    bounds: Address  # of each task's jobs
    a: Address  # Factors
    b: Address
    pair_a: Address
    pair_b: Address
    swapped: Field
    a_sign: Field
    b_sign: Field
    accumulate: Field


class Factor(NamedTuple):
    """A stack of tiles of A or B, as panels of rows or columns. Everything but depth is in bytes."""

    packed: Field  # 1 if it is in the workspace
    offset: Field
    batch: Field
    depth: Field
    advance: Field  # a panel's offset for each row or column before it
    step: Field  # along k
    last_step: Field  # along k in a panel that is cut short
    lane: Field  # between the rows of a panel; in B, how much to prefetch


class Job(NamedTuple):
    """A box within one output."""

    first_pair: Field
    last_pair: Field
    c: Field
    c_batch: Field
    c_row: Field
    c_column: Field
    batch_start: Field
    row_start: Field
    column_start: Field
    batch_stop: Field
    row_stop: Field
    column_stop: Field
    panel: Field  # columns


class _Terms(NamedTuple):
    """Pairs ``start`` to ``stop``, and of each at most ``most`` terms after ``skipped``."""

    start: Value
    stop: Value
    skipped: Value
    most: Value


def multiply_pairs(shape: Shape, dtype: DType, scatters: bool) -> Function:
    f = KernelFunction(2, [arithmetic_type(dtype)])
    loops = _Loops(f, shape, dtype, scatters)
    plan = loops.plan
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as number,
    ):
        loops.prefetch(f.read(Job, plan.jobs, number + 1))
        loops.run(f.read(Job, plan.jobs, number))
    return f


class _Loops:
    def __init__(self, f: KernelFunction, shape: Shape, dtype: DType, scatters: bool) -> None:
        self.f, self.shape, self.dtype, self.scatters = f, shape, dtype, scatters
        self.plan = f.read(Plan, f.header.plan)
        self.spill, self.bases = f.stack(shape.rows * shape.columns * 16), f.stack(32)
        for side in (0, 1):
            self.bases[2 * side] = self.plan.swapped.equals(side).select(*f.inputs)
            self.bases[2 * side + 1] = f.header.workspace

    def factor(self, side: int, pair: Value) -> tuple[Factor, Value]:
        plan = self.plan
        table, pairs = (plan.b, plan.pair_b) if side else (plan.a, plan.pair_a)
        factor = self.f.read(Factor, table, (pairs + pair * 4).load(I32).convert("sext", "i64"))
        return factor, (self.bases + (factor.packed + 2 * side) * 8).load(POINTER) + factor.offset

    def prefetch(self, job: Job) -> None:
        """Small tiles of B are used up before the hardware would notice a stream in them."""
        f = self.f
        with f.loop(job.first_pair, job.last_pair.min(job.first_pair + 8)) as pair:
            factor, start = self.factor(1, pair)
            with f.loop(0, factor.lane, LINE) as offset:
                (start + offset).prefetch(2)

    def run(self, job: Job) -> None:
        f, limit = self.f, self.shape.depth
        with f.loop(job.batch_start, job.batch_stop) as batch:
            start, skipped = f.variable(job.first_pair), f.variable(0)
            adds = f.variable(self.plan.accumulate.differs(0))
            with f.until(lambda: start >= job.last_pair):
                # Take part of one deep pair, or as many shallow ones as fit the caches.
                depth = f.variable(self.factor(0, start)[0].depth - skipped)
                partly = depth > limit + limit // 4
                stop = f.variable(start + 1)
                more = f.variable(skipped.equals(0) & (stop < job.last_pair))
                with f.while_(more.get):
                    depth.add(self.factor(0, stop)[0].depth)
                    stop.add((depth <= limit).convert("zext", "i64"))
                    more.set((depth <= limit) & (stop < job.last_pair))
                most = partly.select(f.constant(limit), 2 * limit)
                self.block(job, batch, _Terms(start.get(), stop.get(), skipped.get(), most), adds)
                start.set(partly.select(start, stop))
                skipped.set(partly.select(skipped + limit, 0))
                adds.set(1)

    def block(self, job: Job, batch: Value, terms: _Terms, adds: Value) -> None:
        f, shape, out_dtype = self.f, self.shape, arithmetic_type(self.dtype)
        target = Target(out_dtype, f.scalars[0], (self.plan.a_sign, self.plan.b_sign), adds)
        with (
            f.loop(job.row_start, job.row_stop, shape.rows) as top,
            f.loop(job.column_start, job.column_stop, job.panel) as left,
        ):
            rows = (job.row_stop - top).min(shape.rows)
            columns = (job.column_stop - left).min(job.panel)
            c = f.header.out + job.c + batch * job.c_batch + top * job.c_row + left * job.c_column
            short = (rows < shape.rows, columns < job.panel)
            vectors = (columns + (shape.lanes - 1)) // shape.lanes
            for height, width in each_size(f, shape, rows, vectors):
                tile = Tile(f, shape, height, width)
                if not self.scatters:
                    for row in range(shape.rows):
                        for v in range(width):
                            offset = v * shape.lanes * out_dtype.itemsize
                            (c + job.c_row * (shape.rows + row) + offset).prefetch(2)
                with f.loop(terms.start, terms.stop) as pair:
                    self.add_pair(tile, pair, batch, (top, left), short, terms)
                if self.scatters:
                    tile.spill(target, self.spill)
                    continue
                starts = range(0, width * shape.lanes, shape.lanes)
                tile.store(
                    target,
                    [c + (rows - 1).min(row) * job.c_row for row in range(height)],
                    [
                        (n * out_dtype.itemsize, columns - n if n == starts[-1] else shape.lanes)
                        for n in starts
                    ],
                )
            if self.scatters:
                scatter(
                    f,
                    shape,
                    target,
                    self.spill,
                    (rows, columns),
                    lambda i, j: c + i * job.c_row + j * job.c_column,
                )

    def add_pair(
        self,
        tile: Tile,
        pair: Value,
        batch: Value,
        corner: tuple[Value, Value],
        short: tuple[Value, Value],
        terms: _Terms,
    ) -> None:
        f, vector_bytes = self.f, self.shape.lanes * self.dtype.itemsize
        factors, cursors, steps = [], [], []
        for side in (0, 1):
            factor, start = self.factor(side, pair)
            step = short[side].select(factor.last_step, factor.step)
            start += batch * factor.batch + corner[side] * factor.advance + terms.skipped * step
            factors.append(factor)
            cursors.append(f.variable(start))
            steps.append(step)
        (a, b), k = cursors, f.variable(0)
        depth = (factors[0].depth - terms.skipped).min(terms.most)
        for unroll in (_UNROLL, 1):
            with f.steps(k, depth, unroll):
                for _ in range(unroll):
                    tile.update(
                        self.dtype,
                        [a + factors[0].lane * row for row in range(tile.rows)],
                        [b + v * vector_bytes for v in range(tile.vectors)],
                    )
                    for cursor, step in zip(cursors, steps, strict=True):
                        cursor.add(step)
