"""The packing kernel for any strided contraction: builds the tables that its loops follow."""

from itertools import product
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import block, blocking, driver
from tilewise.compute.cpu.contract.cuts import Cut, Kind, cut_groups
from tilewise.compute.cpu.contract.forms import A, B, C, dims_of, relocated
from tilewise.compute.cpu.contract.micro import DEEP, UNROLL, Shape, Stores, shape_for
from tilewise.compute.cpu.contract.pack import plan_packing
from tilewise.compute.cpu.contract.split import dense_parts, then_add_parts
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, bind, useful_threads
from tilewise.tables import Contraction


class _Strips(NamedTuple):
    """The packing of one operand."""

    packings: int  # the address of their table
    strip_bytes: int
    nbytes: int
    lines: int  # the most that one block queues for prefetching


def prepare_dense(machine: Machine, table: Contraction, settings: Settings) -> Launch:
    if (parts := dense_parts(table)) == 1:
        return _prepare(machine, table, settings.threads, 1)
    partial, output = relocated(table, C, 0)
    launch = _prepare(machine, partial, settings.threads, parts)
    return then_add_parts(machine, table, launch, output, np.array([parts]), settings.threads)


def _prepare(machine: Machine, table: Contraction, threads: int, parts: int) -> Launch:
    shape, tables = shape_for(machine, table.dtype), Tables()
    table, swapped, scatters = blocking.orient(table, shape)
    batch, m, n, _ = table.sizes
    cycles = batch * m * n * blocking.cycles_per_output(table, shape, scatters)
    threads = useful_threads(threads, (cycles + 100 * batch + table.traffic / 16) / 3)
    chunks = blocking.chunks_for(machine, table, shape, threads, parts)
    rows, columns, terms = cuts = cut_groups(table, shape, chunks, scatters)
    tasks = _tasks(table, shape, cuts, threads, parts)
    threads, depth = min(threads, len(tasks[0])), terms.kinds[0].size

    a = _strips(machine, tables, table, shape, A, rows, terms)
    b = _strips(machine, tables, table, shape, B, columns, terms)
    turns = (
        rows.kinds[0].vectors * ceil(columns.kinds[0].vectors / shape.vectors) * (depth // UNROLL)
    )
    wanted = (a.lines + b.lines) / turns if turns else 0
    prefetches = next((count for count in (0, 1, 2, 4) if wanted <= count), 8)
    scratch = a.nbytes + b.nbytes + (8 * (a.lines + b.lines + prefetches) // LINE + 1) * LINE
    stores: Stores = "scattered" if scatters else "vectors"
    deep = depth >= DEEP or scatters or table.traffic <= machine.level2
    variant = aligned = block.Variant(shape, table.out_dtype, stores, deep, prefetches)
    if not scatters and _can_stream(machine, table, shape, columns, terms):
        aligned = variant._replace(stores="streamed", deep=False)

    sizes = np.array([table.dtype.itemsize] * 2 + [table.out_dtype.itemsize])

    def blocks(cut: Cut, facts: list[tuple[int, int]]) -> int:
        return tables.add(
            np.column_stack([cut.offsets * sizes, cut.kind_of, np.array(facts)[cut.kind_of]])
        )

    def elements(kind: Kind) -> tuple[int, int]:
        return kind.size, tables.add(kind.offsets(C) * sizes[2])

    def vectors(kind: Kind) -> tuple[int, int]:
        return kind.vectors, tables.add_columns([kind.offsets(C)[:, 0] * sizes[2], kind.counts()])

    terms.offsets[:, :2] += table.offsets[:2]
    plan = driver.Plan(
        multiply=compiled(block.multiply, variant),
        multiply_aligned=compiled(block.multiply, aligned),
        c_offset=table.offsets[2] * sizes[2],
        tasks=tables.add_columns(tasks),
        batch=tables.add([[dim.extent, *dim[1:] * sizes] for dim in table.batch[::-1]]),
        batch_rank=len(table.batch),
        m_blocks=blocks(rows, [*map(elements, rows.kinds)]),
        n_blocks=blocks(columns, [*map(elements if scatters else vectors, columns.kinds)]),
        k_blocks=blocks(terms, [(kind.size, 0) for kind in terms.kinds]),
        a_packings=a.packings,
        b_packings=b.packings,
        k_kinds=len(terms.kinds),
        swapped=swapped,
        scratch_bytes=scratch,
        b_start=a.nbytes,
        queue_start=a.nbytes + b.nbytes,
        a_strip=a.strip_bytes,
        b_strip=b.strip_bytes,
        a_sign=-1 if table.conj_a else 1,
        b_sign=-1 if table.conj_b else 1,
        accumulate=table.accumulate,
    )
    extents = "×".join(str(cut.kinds[0].size) for cut in cuts)
    note = "" if aligned.stores == "vectors" else f", {aligned.stores} stores"
    return bind(
        compiled(driver.drive, table.out_dtype),
        plan,
        tables,
        inputs=2,
        tasks=len(tasks[0]),
        threads=threads,
        detail=f"{shape} in {extents} blocks{note}",
        workspace=threads * scratch if scratch > driver.STACK_BYTES else 0,
    )


def _strips(
    machine: Machine,
    tables: Tables,
    table: Contraction,
    shape: Shape,
    tensor: int,
    side: Cut,
    terms: Cut,
) -> _Strips:
    width = side.kinds[0].width
    # An odd number of lines keeps neighbouring strips in different cache sets.
    strip_bytes = (ceil(terms.kinds[0].size * width * shape.dtype.itemsize / LINE) | 1) * LINE
    size = prod(dim.extent for dim in dims_of(table, tensor)) * table.dtype.itemsize
    nbytes = strip_bytes * max(kind.vectors for kind in side.kinds)
    prefetched = blocking.is_narrow(table) and size > machine.level2 >= nbytes
    packings = [
        plan_packing(tables, table.dtype, strip_bytes, tensor, kind, summed, prefetched=prefetched)
        for kind, summed in product(side.kinds, terms.kinds)
    ]
    return _Strips(tables.add(packings), strip_bytes, nbytes, max(p.line_count for p in packings))


def _tasks(
    table: Contraction, shape: Shape, cuts: tuple[Cut, Cut, Cut], threads: int, parts: int
) -> driver.Task:
    batch, m, n, _ = table.sizes
    rows, columns, terms = (len(cut.kind_of) for cut in cuts)
    pieces = blocking.split_work(table, shape, threads, (batch, rows, columns), parts)
    pieces_each = (pieces[0], parts, *pieces[1:])
    grid = np.indices(pieces_each).reshape(4, -1)
    loops = list(zip(grid, (batch, terms, rows, columns), pieces_each, strict=True))
    bounds = ((index + end) * count // cut for end in (0, 1) for index, count, cut in loops)
    return driver.Task._make([*bounds, grid[1] * (batch * m * n * table.out_dtype.itemsize)])


def _can_stream(
    machine: Machine, table: Contraction, shape: Shape, columns: Cut, terms: Cut
) -> bool:
    """Whether C is large and is written once, in whole lines if its first element starts one."""
    batch, m, n, k = table.sizes
    line = LINE // table.out_dtype.itemsize
    if table.accumulate or len(terms.kind_of) > 1 or shape.dtype != table.out_dtype:
        return False
    if k >= DEEP:  # the reading of C is hidden anyway
        return False
    run = prod(table.n[position].extent for position in blocking.contiguous_run(table.n))
    steps = [dim.c for dim in dims_of(table, C) if not 0 < dim.c < run]
    vectors = (kind.offsets(C) for kind in columns.kinds)
    return (
        machine.bypasses_caches(batch * m * n * table.out_dtype.itemsize)
        and not any(step % line for step in (run, *steps))
        and not (columns.offsets[:, 2] % line).any()
        and all((lanes % shape.lanes == np.arange(shape.lanes)).all() for lanes in vectors)
    )
