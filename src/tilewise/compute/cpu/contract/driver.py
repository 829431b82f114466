"""Emits the loops of the packing kernel over tasks and their blocks."""

from typing import NamedTuple

from tilewise.compute.cpu.contract.pack import Packing, run_passes
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import announce, each_task, wait_while
from tilewise.compute.cpu.native.values import BIT, Value, Variable
from tilewise.dtypes import DType
from tilewise.tables import Dim

STACK_BYTES = 48 << 10  # scratch that needs no workspace


class Plan(NamedTuple):
    multiply: Address
    multiply_aligned: Address  # for when C's first element starts a cache line
    c_offset: Field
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
    shared: Field  # 0 or 1 if A or B lies packed in the workspace; otherwise -1
    scratch_start: Field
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
    k_first: Field  # where the sum starts, which is before k_start in the later legs of a relay
    baton: Field  # the word of workspace that says how far the relay has come; -1 for none


class Block(NamedTuple):
    a: Field  # byte offsets
    b: Field
    c: Field
    kind: Field  # blocks at a ragged end have other extents, and so other tables
    size: Field  # rows, vectors (columns if they are scattered), or terms
    places: Address  # in C: of each row or scattered column, or of each vector with its length


class Step(NamedTuple):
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
    sources = [plan.shared.equals(n).select(f.header.workspace, sources[n]) for n in (0, 1)]
    own = f.header.workspace + plan.scratch_start + f.thread * plan.scratch_bytes
    scratch = (plan.scratch_bytes <= STACK_BYTES).select(f.stack(STACK_BYTES), own)
    strips, queue = (scratch, scratch + plan.b_start), scratch + plan.queue_start
    # What the strips hold now, so that a block that is used again is not packed again.
    held = [(f.variable(source), f.variable(f.header.plan)) for source in sources]
    out = f.header.out + plan.c_offset
    aligned = (out.convert("ptrtoint", "i64") % LINE).equals(0)
    multiply = aligned.select(plan.multiply_aligned, plan.multiply)
    step = f.stack(8 * len(Step._fields))

    def is_new(side: int, place: tuple[Value, Value]) -> Value:
        return place[0].differs(held[side][0]) | place[1].differs(held[side][1])

    with each_task(f, f.counter, f.header.tasks) as number:
        task = f.read(Task, plan.tasks, number)
        position, done = [f.variable(start) for start in task[:4]], f.variable(number < 0)
        baton = f.header.workspace + task.baton
        with f.when(task.k_start.differs(task.k_first)):
            wait_while(f, f.header.pool, baton, task.k_start.differs)
        with f.until(done.get):
            places, c, (m, n, k) = _locate(f, plan, position, sources, out + task.c)
            adds = position[1].differs(task.k_first).convert("zext", "i64") | plan.accumulate
            for side, place in enumerate(places):
                with f.when(is_new(side, place)):
                    run_passes(f, place[1], place[0], strips[side])
                    for variable, value in zip(held[side], place, strict=True):
                        variable.set(value)
            a, b = [plan.shared.equals(n).select(places[n][0], strips[n]) for n in (0, 1)]
            done.set(_advance(position, task))
            queued, next_c = f.variable(0), f.variable(c)
            with f.when(done.equals(0)):
                places, after, _ = _locate(f, plan, position, sources, out + task.c)
                next_c.set(after)
                for side, place in enumerate(places):
                    packing = f.read(Packing, place[1])
                    with f.when(is_new(side, place)), f.loop(0, packing.line_count) as line:
                        queue[queued] = place[0] + packing.lines[line]
                        queued.add(1)
            depth = f.read(Block, k).size
            fields = Step(a, b, c, next_c, m, n, depth, adds, f.scalars[0], queue, queued)
            for field, value in enumerate(fields):
                step[field] = value
            f.call(multiply, f.header.plan, step)
        with f.when(task.baton >= 0):
            announce(baton, task.k_stop)
    return f


def clear_batons() -> Function:
    """The kernel whose plan is the number of bytes that they take."""
    f = KernelFunction(0, [])
    with f.loop(0, f.header.plan[0], LINE) as baton:
        (f.header.workspace + baton)[0] = 0
    return f


def _advance(position: list[Variable], task: Task) -> Value:
    """Count on, n fastest; true once the task has ended."""
    carry = position[0].code.constant(1, BIT)
    for loop, index in reversed(list(enumerate(position))):
        moved = index + carry.convert("zext", "i64")
        carry = moved.equals(task[len(position) + loop])
        index.set(carry.select(task[loop], moved))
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
