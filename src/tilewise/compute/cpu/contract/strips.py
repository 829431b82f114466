"""Where the packed blocks of one operand lie: in each thread's scratch, or shared by all."""

from itertools import product
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Launch
from tilewise.compute.cpu.contract.cuts import Cut
from tilewise.compute.cpu.contract.forms import dims_of
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.pack import Packing, plan_packing, run_passes
from tilewise.compute.cpu.contract.scheme import Supply
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import KernelFunction, Tables, bind
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import POINTER
from tilewise.structure.rows import Ints, offsets_of
from tilewise.tables import Contraction


class Job(NamedTuple):
    """The packing of one block of a shared operand."""

    input: Field
    source: Field  # byte offsets, in that input and in the workspace
    strips: Field
    packing: Address


class Strips(NamedTuple):
    packings: int  # the address of their table
    strip_bytes: int
    scratch: int  # bytes, for each thread
    lines: int  # the most that one block queues for prefetching
    # A block's byte offset is the sum of one for its rows or columns, and one for its terms.
    across: Ints
    along: Ints
    shared: int = 0  # bytes of workspace


def plan_strips(
    machine: Machine,
    tables: Tables,
    table: Contraction,
    shape: Shape,
    tensor: int,
    supply: Supply,
    side: Cut,
    terms: Cut,
) -> Strips:
    width, itemsize = side.kinds[0].width, table.dtype.itemsize
    # An odd number of lines keeps neighbouring strips in different cache sets.
    strip_bytes = (ceil(terms.kinds[0].size * width * shape.dtype.itemsize / LINE) | 1) * LINE
    size = prod(dim.extent for dim in dims_of(table, tensor)) * itemsize
    nbytes = strip_bytes * max(kind.vectors for kind in side.kinds)
    prefetched = supply == "prefetched" and size > machine.level2 >= nbytes
    packings = [
        plan_packing(tables, table.dtype, strip_bytes, tensor, kind, summed, prefetched=prefetched)
        for kind, summed in product(side.kinds, terms.kinds)
    ]
    across = side.offsets[:, tensor - 1] * itemsize
    along = (terms.offsets[:, tensor - 1] + table.offsets[tensor - 1]) * itemsize
    lines = max(packing.line_count for packing in packings)
    return Strips(tables.add(packings), strip_bytes, nbytes, lines, across, along)


def share(
    tables: Tables, own: Strips, side: Cut, terms: Cut, operand: int, start: int, threads: int
) -> tuple[Strips, Launch]:
    """The same blocks, lying packed in the workspace from ``start``, and what packs them."""
    sizes = np.array([kind.vectors for kind in side.kinds]) * own.strip_bytes
    across = offsets_of(sizes[side.kind_of])
    along = start + np.arange(len(terms.kind_of)) * across[-1]
    kinds = side.kind_of[:, None] * len(terms.kinds) + terms.kind_of
    jobs = Job(
        operand,
        own.across[:, None] + own.along,
        across[:-1, None] + along,
        own.packings + kinds * (8 * len(Packing._fields)),
    )
    lines = tables.add(np.arange(0, own.scratch, LINE))
    ready = tables.add([Packing(0, 0, lines, size // LINE) for size in sizes for _ in terms.kinds])
    nbytes = len(along) * int(across[-1])
    strips = Strips(ready, own.strip_bytes, 0, own.scratch // LINE, across[:-1], along, nbytes)
    kernel, plan = compiled(_pack_shared), [tables.add_columns(jobs)]
    return strips, bind(
        kernel, plan, Tables(), inputs=2, nanoseconds=nbytes / 10, tasks=kinds.size, threads=threads
    )


def _pack_shared() -> Function:
    """The kernel whose plan is the address of a table of jobs."""
    f = KernelFunction(2, [])
    with each_task(f, f.counter, f.header.tasks) as number:
        job = f.read(Job, f.header.plan.load(POINTER), number)
        source = job.input.equals(0).select(f.inputs[0], f.inputs[1]) + job.source
        run_passes(f, job.packing, source, f.header.workspace + job.strips)
    return f
