"""Emits the sweeping kernel, which finds all three tensors' elements through lists of offsets.

A is read a vector at a time, along one index. If that is a row, B is read an element at a time.
If it is summed or a batch index, B is read in vectors too, and each lane meets only its own.
"""

from typing import Literal, NamedTuple, TypeAlias

from tilewise.compute.cpu.contract.micro import Shape, Target, Tile
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import POINTER, Type, Value
from tilewise.compute.cpu.native.vectors import end_lanes
from tilewise.compute.cpu.runs import FRACTION
from tilewise.dtypes import DType, arithmetic_type

Role: TypeAlias = Literal["batch", "m", "k"]
MOST_LINES = 1536  # of one tensor, that are prefetched for one block
_AHEAD = 1024  # bytes
SPARE_LINES = 8  # after each list of lines, and the most that one turn prefetches


class Variant(NamedTuple):
    shape: Shape  # its vectors come from A, and its rows from B
    dtype: DType
    role: Role  # of the index that the lanes lie along
    prefetches: int  # lines of the next block for each term
    masked: bool  # whether the run is shorter than a vector
    follows: bool  # whether each vector of A prefetches one further along its run


class Plan(NamedTuple):
    jobs: Address
    bounds: Address  # of each task's jobs
    swapped: Field
    a_sign: Field
    b_sign: Field
    run: Field  # its length


class Job(NamedTuple):
    """One block. All offsets are in bytes, and one more job follows the last."""

    a: Field
    b: Field
    c: Field
    a_lines: Address  # a count, and the offsets of so many cache lines to ask for beforehand
    b_lines: Address
    c_lines: Address
    m: Address  # each a ``Listing``; this one has the rows of every member of the batch
    n: Address
    k: Address
    adds: Field


class Listing(NamedTuple):
    """The positions of one group of indices in a block. Repeats of the last fill up a tile."""

    entries: Address
    size: Field
    whole: Field  # among terms, how many come before those that overlap another


class Entry(NamedTuple):
    a: Field
    b: Field
    c: Field
    repeated: Field  # its first lanes, which the vector before it has too


def sweep(variant: Variant) -> Function:
    f = KernelFunction(2, [arithmetic_type(variant.dtype)])
    block = _Block(f, variant)
    plan = block.plan
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(plan.bounds[task], plan.bounds[task + 1]) as number,
    ):
        block.run(f.read(Job, plan.jobs, number), f.read(Job, plan.jobs, number + 1))
    return f


class _Block:
    def __init__(self, f: KernelFunction, variant: Variant) -> None:
        self.f, self.variant, self.shape = f, variant, variant.shape
        self.plan = plan = f.read(Plan, f.header.plan)
        self.bases = [*(plan.swapped.equals(n).select(*f.inputs) for n in (0, 1)), f.header.out]
        parts = parts_of(variant.dtype)
        self.mask = (
            end_lanes(plan.run * parts, self.shape.lanes * parts) if variant.masked else None
        )
        self.queue = f.stack(8 * (3 * MOST_LINES + 2 * SPARE_LINES))
        self.cursor, self.pace = f.variable(0), f.variable(0)

    def run(self, job: Job, following: Job) -> None:
        f, plan, (_, width, height, _) = self.f, self.plan, self.shape
        a, b, c = (base + offset for base, offset in zip(self.bases, job, strict=False))
        signs, adds = (plan.b_sign, plan.a_sign), job.adds.differs(0)
        target = Target(arithmetic_type(self.variant.dtype), f.scalars[0], signs, adds)
        m, n, k = (f.read(Listing, each) for each in (job.m, job.n, job.k))
        if self.variant.prefetches:
            self.queue_up(following, (m.size // height) * (n.size // width) * k.size)

        def entries(listing: Listing, first: Value, count: int) -> list[Entry]:
            return [f.read(Entry, listing.entries, first + number) for number in range(count)]

        with f.loop(0, m.size, height) as top, f.loop(0, n.size, width) as left:
            rows, columns = entries(m, top, height), entries(n, left, width)
            in_b = [(b + rows[0].b + column.b).opaque() for column in columns]
            tile = self.add_up(k, [(a + row.a).opaque() for row in rows], in_b)
            # Read again, so that they take no registers during the sum.
            rows, in_c = entries(m, top, height), [c + each.c for each in entries(n, left, width)]
            if self.variant.role == "k":
                tile.across_lanes().store(target, in_c, [(row.c, 1) for row in rows])
            else:
                tile.blend(target, in_c, [(row.c, self.new_lanes(row)) for row in rows], self.mask)

    def new_lanes(self, entry: Entry) -> Value:
        parts, lanes = parts_of(self.variant.dtype), self.shape.lanes
        numbers = self.f.vector([lane // parts for lane in range(lanes * parts)], "i32")
        first: Value = entry.repeated.convert("trunc", "i32")
        return numbers >= first.splat(lanes * parts)

    def queue_up(self, job: Job, turns: Value) -> None:
        """List a job's lines, to be asked for evenly over so many terms."""
        f, queued, vector = self.f, self.f.variable(0), Type("i64", SPARE_LINES)
        for base, offset, lines in zip(self.bases, job[:3], job[3:6], strict=True):
            start = (base + offset).convert("ptrtoint", "i64").splat(SPARE_LINES)
            with f.loop(0, lines[0], SPARE_LINES) as line:
                (self.queue + (queued + line) * 8).store(
                    start + (lines + 8 + line * 8).load(vector)
                )
            queued.add(lines[0])
        (self.queue + queued * 8).store(self.queue.convert("ptrtoint", "i64").splat(SPARE_LINES))
        self.pace.set(((queued << FRACTION) // turns).min(self.variant.prefetches << FRACTION))
        self.cursor.set(0)

    def add_up(self, terms: Listing, a: list[Value], b: list[Value]) -> Tile:
        f, shape, (_, dtype, role, prefetches, masked, follows) = self.f, self.shape, self.variant
        parts, index = parts_of(dtype), f.variable(0)
        # A small tile alone would wait for each addition, so several take terms in turn.
        ways = max(1, 4 // (shape.rows * shape.vectors * parts))
        tiles = [Tile(f, shape, shape.rows, shape.vectors) for _ in range(ways)]

        def add(tile: Tile, position: Value, overlaps: bool = False) -> None:
            for slot in range(prefetches):
                (self.queue + ((self.cursor >> FRACTION) + slot) * 8).load(POINTER).prefetch(1)
            self.cursor.add(self.pace)
            term = f.read(Entry, terms.entries, position)
            in_a, in_b = [start + term.a for start in a], [start + term.b for start in b]
            for address in in_a if follows else ():
                (address + _AHEAD).prefetch(1)
            if role == "m":
                tile.update(dtype, in_b, in_a, mask=self.mask)
            else:
                new = self.new_lanes(term) if overlaps else None
                tile.update_lanes(dtype, in_b, in_a, self.mask, new)

        # Processors prefetch best when each instruction follows a stream of its own.
        unrolls = {1, ways, *[4] * (shape.rows * parts <= 2), *[8] * follows}
        for count in sorted(unrolls, reverse=True):
            with f.steps(index, terms.whole, count) as first:
                for turn in range(count):
                    add(tiles[turn % ways], first + turn)
        if role == "k" and not masked:
            with f.loop(terms.whole, terms.size) as position:
                add(tiles[0], position, overlaps=True)
        for other in tiles[1:]:
            tiles[0].add(other)
        return tiles[0]
