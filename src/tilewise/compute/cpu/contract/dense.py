"""The packing kernel for any strided contraction: builds the tables that its loops follow."""

from math import ceil, prod

import numpy as np
from numpy.typing import ArrayLike

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import block, blocking, driver
from tilewise.compute.cpu.contract.cuts import Cut, Kind, cut_groups
from tilewise.compute.cpu.contract.forms import A, B, C, dims_of, relocated
from tilewise.compute.cpu.contract.micro import DEEP, UNROLL, Shape, Stores, shape_for
from tilewise.compute.cpu.contract.scheme import scheme_for
from tilewise.compute.cpu.contract.split import dense_parts, then_add_parts
from tilewise.compute.cpu.contract.strips import plan_strips, share
from tilewise.compute.cpu.contract.tasks import list_tasks
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, bind, in_turn, useful_threads
from tilewise.tables import Contraction, Dim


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
    nanoseconds = (cycles + 100 * batch + table.traffic / 16) / 3
    threads = useful_threads(threads, nanoseconds)
    scheme = scheme_for(machine, table, shape, threads)
    chunks = blocking.chunks_for(machine, table, shape, scheme, threads, parts)
    rows, columns, terms = cuts = cut_groups(table, shape, chunks, scatters)
    counts = (len(rows.kind_of), len(columns.kind_of), len(terms.kind_of))
    tasks, batons = list_tasks(table, shape, scheme, threads, counts, parts)
    threads = min(threads, len(tasks[0]))

    # The workspace holds the batons, a shared operand, and each thread's scratch.
    strips = [
        plan_strips(machine, tables, table, shape, A, scheme.a, rows, terms),
        plan_strips(machine, tables, table, shape, B, scheme.b, columns, terms),
    ]
    shared, packing = (0 if scheme.a == "shared" else 1 if scheme.b == "shared" else -1), None
    if shared >= 0:
        own, side, source = strips[shared], cuts[shared], shared ^ swapped
        strips[shared], packing = share(tables, own, side, terms, source, batons, threads)
    a, b = strips
    variant, aligned = _variants(machine, table, shape, cuts, scatters, a.lines + b.lines)
    queue = (8 * (a.lines + b.lines + variant.prefetches) // LINE + 1) * LINE
    scratch, scratch_start = a.scratch + b.scratch + queue, batons + a.shared + b.shared
    size = table.out_dtype.itemsize

    def blocks(cut: Cut, in_a: ArrayLike, in_b: ArrayLike, facts: list[tuple[int, int]]) -> int:
        in_c = cut.offsets[:, 2] * size
        return tables.add_columns([in_a, in_b, in_c, cut.kind_of, *np.array(facts)[cut.kind_of].T])

    def elements(kind: Kind) -> tuple[int, int]:
        return kind.size, tables.add(kind.offsets(C) * size)

    def vectors(kind: Kind) -> tuple[int, int]:
        return kind.vectors, tables.add_columns([kind.offsets(C)[:, 0] * size, kind.counts()])

    plan = driver.Plan(
        multiply=compiled(block.multiply, variant),
        multiply_aligned=compiled(block.multiply, aligned),
        c_offset=table.offsets[2] * size,
        tasks=tables.add_columns(tasks),
        batch=tables.add([_in_bytes(table, dim) for dim in table.batch[::-1]]),
        batch_rank=len(table.batch),
        m_blocks=blocks(rows, a.across, 0, [*map(elements, rows.kinds)]),
        n_blocks=blocks(
            columns, 0, b.across, [*map(elements if scatters else vectors, columns.kinds)]
        ),
        k_blocks=blocks(terms, a.along, b.along, [(kind.size, 0) for kind in terms.kinds]),
        a_packings=a.packings,
        b_packings=b.packings,
        k_kinds=len(terms.kinds),
        swapped=swapped,
        shared=shared,
        scratch_start=scratch_start,
        scratch_bytes=scratch,
        b_start=a.scratch,
        queue_start=a.scratch + b.scratch,
        a_strip=a.strip_bytes,
        b_strip=b.strip_bytes,
        a_sign=-1 if table.conj_a else 1,
        b_sign=-1 if table.conj_b else 1,
        accumulate=table.accumulate,
    )
    extents = "×".join(str(cut.kinds[0].size) for cut in cuts)
    notes = [f"{shape} in {extents} blocks"]
    notes += [f"{aligned.stores} stores"] * (aligned.stores != "vectors")
    notes += ["shared packing"] * (shared >= 0) + ["relayed"] * (batons > 0)
    launch = bind(
        compiled(driver.drive, table.out_dtype),
        plan,
        tables,
        inputs=2,
        nanoseconds=nanoseconds,
        tasks=len(tasks[0]),
        threads=threads,
        detail=", ".join(notes),
        workspace=scratch_start + (threads * scratch if scratch > driver.STACK_BYTES else 0),
    )
    before = [packing] if packing else []
    if batons:
        clear = compiled(driver.clear_batons)
        before.append(bind(clear, [batons], Tables(), inputs=0, nanoseconds=0))
    return in_turn([*before, launch], launch.detail) if before else launch


def _in_bytes(table: Contraction, dim: Dim) -> Dim:
    size = table.dtype.itemsize
    return Dim(dim.extent, dim.a * size, dim.b * size, dim.c * table.out_dtype.itemsize)


def _variants(
    machine: Machine,
    table: Contraction,
    shape: Shape,
    cuts: tuple[Cut, Cut, Cut],
    scatters: bool,
    queued_lines: int,
) -> tuple[block.Variant, block.Variant]:
    """The product of two blocks for any C, and for one whose first element starts a line."""
    rows, columns, terms = (cut.kinds[0] for cut in cuts)
    turns = rows.vectors * ceil(columns.vectors / shape.vectors) * (terms.size // UNROLL)
    wanted = queued_lines / turns if turns else 0
    prefetches = next((count for count in (0, 1, 2, 4) if wanted <= count), 8)
    stores: Stores = "scattered" if scatters else "vectors"
    deep = terms.size >= DEEP or scatters or table.traffic <= machine.level2
    variant = block.Variant(shape, table.out_dtype, stores, deep, prefetches)
    if not scatters and _can_stream(machine, table, shape, *cuts[1:]):
        return variant, variant._replace(stores="streamed", deep=False)
    return variant, variant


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
