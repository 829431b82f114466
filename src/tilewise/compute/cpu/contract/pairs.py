"""Emits the grouped kernel: a register tile goes through a list of pairs before it is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from math import ceil, inf
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewise.compute.cpu.contract.micro import (
    UNROLL,
    PairedTile,
    Run,
    Shape,
    Sizes,
    Stores,
    Target,
    Tile,
    each_size,
    scatter,
)
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.function import Address, Field, Function, Known
from tilewise.compute.cpu.native.launch import KernelFunction, Tables
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import I32, POINTER, Operand, Value
from tilewise.compute.cpu.native.vectors import end_lanes
from tilewise.dtypes import DType, arithmetic_type
from tilewise.tables import GroupedContraction

MANY = 2000  # products, from which the extents and strides that all share are compiled in
_FEW = 16  # terms in a pair, up to which all its lines are prefetched at once
_FURTHER = 64 << 10  # bytes of an operand
_AHEAD = 4096  # bytes of output


class Plan(NamedTuple):
    jobs: Address
    bounds: Address  # of each task's jobs
    a: Address  # Factors
    b: Address
    pair_a: Address
    pair_b: Address
    lead: Field  # how many pairs ahead to prefetch
    last_pair: Field
    swapped: Field
    a_sign: Field
    b_sign: Field
    accumulate: Field


def plan_for(
    table: GroupedContraction,
    tables: Tables,
    *,
    jobs: int,
    bounds: ArrayLike,
    factors: Sequence[int],
    swapped: bool,
    lead: int = 0,
) -> Plan:
    lists = (tables.add(table.pair_a, np.int32), tables.add(table.pair_b, np.int32))
    signs = (-1 if table.conj_a else 1, -1 if table.conj_b else 1)
    head, last = (jobs, tables.add(bounds), *factors), len(table.pair_a) - 1
    return Plan._make((*head, *lists, lead, last, swapped, *signs, table.accumulate))


class Factor(NamedTuple):
    """A stack of tiles of A or B, as panels of rows or columns. Offsets are in bytes."""

    packed: Field  # 1 if it is in the workspace
    offset: Field
    batch: Field
    depth: Field
    advance: Field  # a panel's offset for each row or column before it
    step: Field  # along k
    last_step: Field  # along k in a panel that is cut short
    lane: Field  # between the rows of a panel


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
    strip: Field  # rows in a register tile
    panel: Field  # its columns
    a_pace: Field  # bytes of a later pair to prefetch for each term of each register tile
    b_pace: Field


class Variant(NamedTuple):
    shape: Shape
    dtype: DType
    stores: Stores
    deep: bool = True  # whether some pair may be taken in parts
    prefetches: tuple[int, int] = (0, 0)  # lines of A and of B for every few terms
    factors: tuple[Known, Known] = ((), ())
    jobs: Known = ()
    sizes: Sizes | None = None  # of the register tiles that occur, if not all
    paired: bool = False  # see ``can_pair``
    # If so, whether the tiles of A, and of B, are in the cache but for their first use.
    recurring: tuple[bool, bool] = (False, False)


class _Terms(NamedTuple):
    """Pairs ``start`` to ``stop``, and of each at most ``most`` terms after ``skipped``."""

    start: Value
    stop: Value
    skipped: Value
    most: Value


class _Place(NamedTuple):
    """A register tile within its job. Pairs of fields are for A and B."""

    batch: Value
    corner: tuple[Value, Value]
    short: tuple[Value, Value]  # whether the panel is cut short
    number: Value
    paces: tuple[Value, Value]
    columns: Value


def deepest_whole(shape: Shape) -> int:
    return shape.depth + shape.depth // 4


def can_pair(shape: Shape, dtype: DType, rows: int, columns: int, known_a: Known) -> bool:
    """Whether terms go two at a time, since a narrow tile would else wait for its loads."""
    step, last, depth = (dict(known_a).get(name, 0) for name in ("step", "last_step", "depth"))
    is_narrow = dtype.kind == "f" and dtype == shape.dtype and columns <= shape.lanes
    return is_narrow and rows <= shape.rows and step == last == dtype.itemsize and 1 < depth <= _FEW


def multiply_pairs(variant: Variant) -> Function:
    f = KernelFunction(2, [arithmetic_type(variant.dtype)])
    loops = _Loops(f, variant)
    plan = loops.plan
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as number,
    ):
        loops.run(f.read(Job, plan.jobs, number, variant.jobs))
    if variant.stores == "streamed":
        f.fence()
    return f


class _Loops:
    def __init__(self, f: KernelFunction, variant: Variant) -> None:
        self.f, self.variant = f, variant
        self.shape, self.dtype = shape, _ = variant[:2]
        self.scatters = variant.stores == "scattered"
        aligned = (f.header.out.convert("ptrtoint", "i64") % LINE).equals(0)
        self.streams = aligned & (variant.stores == "streamed")
        self.plan = f.read(Plan, f.header.plan)
        self.spill, self.bases = f.stack(shape.rows * shape.columns * 16), f.stack(32)
        for side in (0, 1):
            self.bases[2 * side] = self.plan.swapped.equals(side).select(*f.inputs)
            self.bases[2 * side + 1] = f.header.workspace

    def factor(self, side: int, pair: Value) -> tuple[Factor, Value]:
        plan = self.plan
        table, pairs = (plan.b, plan.pair_b) if side else (plan.a, plan.pair_a)
        index = (pairs + pair * 4).load(I32).convert("sext", "i64")
        factor = self.f.read(Factor, table, index, self.variant.factors[side])
        return factor, (self.bases + (factor.packed + 2 * side) * 8).load(POINTER) + factor.offset

    @contextmanager
    def span(self, job: Job, axis: str, step: str | None = None) -> Iterator[Value]:
        """A loop along one axis of a job, or none if it is known to take one turn."""
        known, names = dict(self.variant.jobs), (f"{axis}_start", f"{axis}_stop")
        start, stop = (getattr(job, name) for name in names)
        if known.get(names[0]) == 0 and known.get(names[1], inf) <= known.get(step or "", 1):
            yield start
            return
        with self.f.loop(start, stop, getattr(job, step) if step else 1) as index:
            yield index

    def run(self, job: Job) -> None:
        f, limit, deep = self.f, self.shape.depth, self.variant.deep
        with self.span(job, "batch") as batch:
            start, skipped = f.variable(job.first_pair), f.variable(0)
            adds = f.variable(self.plan.accumulate.differs(0))
            with f.until(lambda: start >= job.last_pair):
                # Take part of one deep pair, or as many shallow ones as fit the caches.
                depth = f.variable(self.factor(0, start)[0].depth - skipped)
                partly = (depth > deepest_whole(self.shape)) & deep
                stop = f.variable(start + 1)
                if each := dict(self.variant.factors[0]).get("depth"):
                    stop.set(job.last_pair.min(start + max(1, limit // each)))
                else:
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
        # Only an output that is written once can bypass the caches.
        once = adds.equals(0) & terms.stop.equals(job.last_pair) & terms.most.differs(shape.depth)
        streams = self.streams & once
        size, number = out_dtype.itemsize, f.variable(0)
        with (
            self.span(job, "row", "strip") as top,
            self.span(job, "column", "panel") as left,
        ):
            rows = (job.row_stop - top).min(job.strip)
            columns = (job.column_stop - left).min(job.panel)
            c = f.header.out + job.c + batch * job.c_batch + top * job.c_row + left * job.c_column
            short = (rows < job.strip, columns < job.panel)
            place = _Place(
                batch, (top, left), short, number.get(), (job.a_pace, job.b_pace), columns
            )
            if self.scatters:
                with f.loop(0, columns) as column:
                    (c + column * job.c_column + job.c_row * (shape.rows - 1)).prefetch(2)
            vectors = (columns + (shape.lanes - 1)) // shape.lanes
            sizes = self.variant.sizes or (range(1, shape.rows + 1), range(1, shape.vectors + 1))
            for height, width in each_size(f, sizes, rows, vectors):
                tile, starts = Tile(f, shape, height, width), self.starts(width, columns)
                with f.when(streams.equals(0) & (not self.scatters)):
                    self.prefetch_output(job, c, height, starts)
                paired = (
                    PairedTile(f, shape, height) if self.variant.paired and width == 1 else None
                )
                with f.loop(terms.start, terms.stop) as pair:
                    self.add_pair(tile, paired, pair, place, terms)
                if paired:
                    paired.add_to(tile, dict(self.variant.factors[0])["depth"] % 2 > 0)
                if self.scatters:
                    tile.spill(target, self.spill, starts)
                    continue
                addresses = [c + job.c_row * row for row in range(height)]
                offsets = [start * size for start in starts]
                count = columns if width == 1 else shape.lanes
                for streamed in f.either(streams) if self.variant.stores == "streamed" else [False]:
                    if streamed:
                        tile.stream(target, addresses, offsets)
                    else:
                        tile.store(target, addresses, [(offset, count) for offset in offsets])
            if self.scatters:
                addresses = [c + (rows - 1).min(row) * job.c_row for row in range(shape.rows)]
                scatter(
                    f,
                    shape,
                    target,
                    self.spill,
                    addresses,
                    columns,
                    lambda j, _: Run(j * job.c_column, 1),
                )
            number.add(1)

    def prefetch_output(self, job: Job, c: Value, height: int, starts: list[Operand]) -> None:
        """The next strip; or of small tiles, which are written one after another, a later one."""
        size, row_bytes = arithmetic_type(self.dtype).itemsize, dict(self.variant.jobs).get("c_row")
        if row_bytes and row_bytes <= len(starts) * self.shape.lanes * size:
            for line in range(0, height * row_bytes, LINE):
                (c + _AHEAD + line).prefetch(2)
            return
        for row, start in product(range(height), starts):
            (c + job.c_row * (job.strip + row) + start * size).prefetch(2)

    def starts(self, width: int, columns: Value) -> list[Operand]:
        """Each vector's first column. The last steps back to the edge; a lone one is masked."""
        lanes = self.shape.lanes
        return [*range(0, (width - 1) * lanes, lanes), columns - lanes] if width > 1 else [0]

    def add_pair(
        self, tile: Tile, paired: PairedTile | None, pair: Value, place: _Place, terms: _Terms
    ) -> None:
        f, mask, parts = self.f, None, parts_of(self.dtype)
        offsets = [s * self.dtype.itemsize for s in self.starts(tile.vectors, place.columns)]
        if tile.vectors == 1:
            mask = end_lanes(place.columns * parts, self.shape.lanes * parts)
        factors, cursors, steps = [], [], []
        for side in (0, 1):
            factor, start = self.factor(side, pair)
            step = place.short[side].select(factor.last_step, factor.step)
            start += place.batch * factor.batch + place.corner[side] * factor.advance
            factors.append(factor)
            cursors.append(f.variable(start + terms.skipped * step))
            steps.append(step)
        (a, b), k, depth = cursors, f.variable(0), factors[0].depth - terms.skipped
        depth = depth.min(terms.most) if self.variant.deep else depth
        lanes = [factors[0].lane * row for row in range(tile.rows)]

        # Each register tile fetches its share of a later pair's tiles, if these are small, and
        # otherwise one row of the next strip of A.
        later, streams = (pair + self.plan.lead).min(self.plan.last_pair), []
        for side, (lines, pace) in enumerate(
            zip(self.variant.prefetches, place.paces, strict=True)
        ):
            if self.variant.recurring[side]:
                # Its uses take turns to fetch the lines of a tile that lies further on.
                (cursors[side] + _FURTHER + ((pair & 7) * pace * depth >> 3)).prefetch(2)
            elif lines:
                start = self.factor(side, later)[1] + place.number * pace * depth
                streams.append((f.variable(start), pace, lines))
        if not self.variant.prefetches[0] and not self.variant.jobs:
            below = factors[0].advance * self.shape.rows
            start = a + below + factors[0].lane * (place.number % self.shape.rows)
            streams.append((f.variable(start), steps[0], 1))

        def add_terms(count: int) -> None:
            for t in range(count):
                rows, columns = [a + lane for lane in lanes], [b + start for start in offsets]
                tile.update(self.dtype, rows, columns, mask=mask)
                for cursor, step, known in zip(cursors, steps, self.variant.factors, strict=True):
                    cursor.add(step)
                    if t == count - 1 or "step" not in dict(known):
                        cursor.set(cursor.opaque())

        each = dict(self.variant.factors[0]).get("depth", inf)
        if each <= _FEW and (self.variant.sizes or paired):
            for address, _, lines in streams:
                for line in range(ceil(lines * each / UNROLL)):
                    (address + line * LINE).prefetch(1)
            with f.steps(k, depth, 2):  # with more at a time, LLVM would load too far ahead
                if paired:
                    paired.update([a + lane for lane in lanes], [b.get(), b + steps[1]], mask)
                    for cursor, step in zip(cursors, steps, strict=True):
                        cursor.set((cursor + step * 2).opaque())
                else:
                    add_terms(2)
            add_terms(int(each) % 2)
            return
        # Unrolling every size of tile would take long to compile, and gain little.
        unrolls = (UNROLL, 1) if self.variant.sizes or tile.rows == self.shape.rows else (1,)
        for unroll in unrolls:
            with f.steps(k, depth, unroll):
                for address, pace, lines in streams if unroll == unrolls[0] else ():
                    for line in range(-(-lines * unroll // UNROLL)):
                        (address + line * LINE).prefetch(2)
                    address.set((address + pace * unroll).opaque())
                add_terms(unroll)
