"""Emits the loops of the packing kernel: over tasks, over blocks, and over the tiles of a block."""

from typing import NamedTuple

from tilewise.compute.cpu.contract.micro import Shape, Target, Tile, each_size, scatter
from tilewise.compute.cpu.contract.pack import Packing, Pass
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import POINTER, Value, Variable
from tilewise.dtypes import DType
from tilewise.tables import Dim

STACK_BYTES = 48 << 10  # scratch that needs no workspace
UNROLL = 4
_FRACTION = 16  # bits after the point in a position in the prefetch queue


class Plan(NamedTuple):
    multiply: Address
    tasks: Address
    batch: Address  # Dims, fastest first, with strides in bytes
    batch_rank: Field
    m_blocks: Address
    n_blocks: Address
    k_blocks: Address
    a_packings: Address  # by the kinds of a block of m and of k
    b_packings: Address
    k_kinds: Field
    swapped: Field
    scratch_bytes: Field  # of one thread: A's strips, B's strips, and the queue
    b_start: Field
    queue_start: Field
    a_strip: Field
    b_strip: Field
    a_sign: Field
    b_sign: Field
    accumulate: Field


class Task(NamedTuple):
    """Ranges of the batch and of blocks, in the order of the loops."""

    batch_start: Field
    k_start: Field
    m_start: Field
    n_start: Field
    batch_stop: Field
    k_stop: Field
    m_stop: Field
    n_stop: Field
    c: Field


class Block(NamedTuple):
    a: Field  # byte offsets
    b: Field
    c: Field
    kind: Field  # blocks at a ragged end have other extents, and so other tables
    size: Field  # rows, vectors (columns if they are scattered), or terms
    places: Address  # in C: of each row or scattered column, or of each vector with its length


class _Step(NamedTuple):
    """One product of two packed blocks."""

    a: Address
    b: Address
    c: Address
    next_c: Address
    m: Address
    n: Address
    depth: Field
    adds: Field
    alpha: Address
    queue: Address  # addresses that the next step will read
    queued: Field


def drive(out_dtype: DType) -> Function:
    f = KernelFunction(2, [out_dtype])
    plan = f.read(Plan, f.header.plan)
    sources = [plan.swapped.equals(n).select(f.inputs[0], f.inputs[1]) for n in (0, 1)]
    own = f.header.workspace + f.thread * plan.scratch_bytes
    scratch = (plan.scratch_bytes <= STACK_BYTES).select(f.stack(STACK_BYTES), own)
    strips, queue = (scratch, scratch + plan.b_start), scratch + plan.queue_start
    # What the strips hold now, so that a block that is used again is not packed again.
    held = [(f.variable(source), f.variable(f.header.plan)) for source in sources]
    step = f.stack(8 * len(_Step._fields))

    def is_new(side: int, place: tuple[Value, Value]) -> Value:
        return place[0].differs(held[side][0]) | place[1].differs(held[side][1])

    with each_task(f, f.counter, f.header.tasks) as number:
        task = f.read(Task, plan.tasks, number)
        position, done = [f.variable(start) for start in task[:4]], f.variable(number < 0)
        with f.until(done.get):
            places, c, (m, n, k) = _locate(f, plan, position, sources, f.header.out + task.c)
            adds = position[1].differs(task.k_start).convert("zext", "i64") | plan.accumulate
            for side, place in enumerate(places):
                with f.when(is_new(side, place)):
                    packing = f.read(Packing, place[1])
                    with f.loop(0, packing.pass_count) as index:
                        one = packing.passes + index * (8 * len(Pass._fields))
                        f.call(f.read(Pass, one).function, one, place[0], strips[side])
                    for variable, value in zip(held[side], place, strict=True):
                        variable.set(value)
            done.set(_advance(position, task))
            queued, next_c = f.variable(0), f.variable(c)
            with f.when(done.equals(0)):
                places, after, _ = _locate(f, plan, position, sources, f.header.out + task.c)
                next_c.set(after)
                for side, place in enumerate(places):
                    packing = f.read(Packing, place[1])
                    with f.when(is_new(side, place)), f.loop(0, packing.line_count) as line:
                        queue[queued] = place[0] + packing.lines[line]
                        queued.add(1)
            depth = f.read(Block, k).size
            fields = _Step(*strips, c, next_c, m, n, depth, adds, f.scalars[0], queue, queued)
            for index, value in enumerate(fields):
                step[index] = value
            f.call(plan.multiply, f.header.plan, step)
    return f


def _advance(position: list[Variable], task: Task) -> Value:
    """Count on, n fastest; true once the task has ended."""
    carry = position[0].code.constant(1).equals(1)
    for index, start, stop in reversed(list(zip(position, task[:4], task[4:8], strict=True))):
        moved = index + carry.convert("zext", "i64")
        carry = moved.equals(stop)
        index.set(carry.select(start, moved))
    return carry


def _locate(
    f: Function, plan: Plan, position: list[Variable], sources: list[Value], out: Value
) -> tuple[list[tuple[Value, Value]], Value, list[Value]]:
    """The address and the packing of the blocks of A and B, C's address, and the three blocks."""
    rest, a, b, c = (f.variable(value) for value in (position[0], *sources, out))
    with f.loop(0, plan.batch_rank) as axis:
        dim = plan.batch + axis * (8 * len(Dim._fields))
        index = rest % dim[0]
        rest.set(rest // dim[0])
        for field, address in enumerate((a, b, c), 1):
            address.add(index * dim[field])
    tables = ((plan.m_blocks, 2), (plan.n_blocks, 3), (plan.k_blocks, 1))
    rows = [table + position[loop] * (8 * len(Block._fields)) for table, loop in tables]
    m, n, k = (f.read(Block, row) for row in rows)
    width = 8 * len(Packing._fields)
    places = [
        (a + m.a + k.a, plan.a_packings + (m.kind * plan.k_kinds + k.kind) * width),
        (b + n.b + k.b, plan.b_packings + (n.kind * plan.k_kinds + k.kind) * width),
    ]
    return places, c + m.c + n.c, rows


def multiply(shape: Shape, out_dtype: DType, scatters: bool, prefetches: int) -> Function:
    """One step. Each turn of the innermost loop also asks for ``prefetches`` queued lines."""
    f = Function(POINTER, POINTER)
    plan, step = f.read(Plan, f.args[0]), f.read(_Step, f.args[1])
    m, n = f.read(Block, step.m), f.read(Block, step.n)
    target = Target(out_dtype, step.alpha, (plan.a_sign, plan.b_sign), step.adds.differs(0))
    size, spill = shape.dtype.itemsize, f.stack(shape.rows * shape.columns * 16)
    vectors = (n.size + (shape.lanes - 1)) // shape.lanes if scatters else n.size
    strips = (m.size + (shape.rows - 1)) // shape.rows
    # Spread the queue evenly over the step, so that memory works while the multipliers do.
    turns = strips * ((vectors + (shape.vectors - 1)) // shape.vectors) * (step.depth // UNROLL)
    pace = ((step.queued << _FRACTION) // (turns + 1)).min(prefetches << _FRACTION)
    cursor = f.variable(0)
    for slot in range(prefetches):
        step.queue[step.queued + slot] = step.queue

    with f.loop(0, strips) as strip:
        top = strip * shape.rows
        rows, first = m.places + top * 8, f.variable(0)
        last = (strip + 1).equals(strips)
        next_c, next_rows = (
            last.select(step.next_c, step.c),
            last.select(m.places, rows + 8 * shape.rows),
        )
        with f.until(lambda: first >= vectors):
            left = vectors - first
            count = left.equals(4).select(f.constant(2), left.min(shape.vectors))
            for height, width in each_size(f, shape, m.size - top, count):
                columns = n.places + first * 16
                if not scatters:
                    for row in range(shape.rows):
                        for vector in range(width):
                            (next_c + next_rows[row] + columns[2 * vector]).prefetch(2)
                tile, k = Tile(f, shape, height, width), f.variable(0)
                a = f.variable(step.a + strip * plan.a_strip)
                b = [f.variable(step.b + (first + v) * plan.b_strip) for v in range(width)]
                for unroll in (UNROLL, 1):
                    with f.steps(k, step.depth, unroll):
                        if unroll > 1 and prefetches:
                            entry = step.queue + (cursor >> _FRACTION) * 8
                            for slot in range(prefetches):
                                (entry + 8 * slot).load(POINTER).prefetch(2)
                            cursor.add(pace)
                        for t in range(unroll):
                            tile.update(
                                shape.dtype,
                                [a + (t * shape.rows + row) * size for row in range(height)],
                                [start + t * shape.lanes * size for start in b],
                            )
                        a.add(unroll * shape.rows * size)
                        for start in b:
                            start.add(unroll * shape.lanes * size)
                if scatters:
                    tile.spill(target, spill)
                else:
                    places = [(columns[2 * v], columns[2 * v + 1]) for v in range(width)]
                    tile.store(target, [step.c + rows[row] for row in range(height)], places)
            if scatters:
                start = first * shape.lanes
                extents = (m.size - top).min(shape.rows), (n.size - start).min(count * shape.lanes)
                scatter(
                    f,
                    shape,
                    target,
                    spill,
                    extents,
                    lambda i, j: step.c + rows[i] + n.places[start + j],
                )
            first.add(count)
    return f
