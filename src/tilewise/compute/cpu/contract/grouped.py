"""Plans block-sparse products: one pass that packs tiles, then one that multiplies the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cpu.contract import pairs
from tilewise.compute.cpu.contract.blocking import SCATTER_COST
from tilewise.compute.cpu.contract.factors import Factors, Span, has_gaps, place_factors
from tilewise.compute.cpu.contract.jobs import cut_jobs, cycles_of
from tilewise.compute.cpu.contract.micro import UNROLL, Shape, shape_for
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, balance, bind, useful_threads
from tilewise.structure.rows import Ints, volumes
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.program import copy_program

# Where many small products make loop overheads count, the extents and strides that they all share
# are compiled in. Only small values are, which bounds the number of kernels.
_MANY = 2000
_SMALL = 48


def prepare_grouped(
    machine: Machine,
    table: GroupedContraction,
    settings: Settings,
    spans: tuple[Span | None, Span | None] = (None, None),
) -> Launch:
    """``spans`` may say that A and B can be read beyond the table's own tiles."""
    shape, depths, size = shape_for(machine, table.dtype), table.depths, table.dtype.itemsize
    forms = (table, _swapped(table))
    times = [_cycles(form, shape, depths) for form in forms]
    swapped = bool(times[1] < times[0])
    table, threads = forms[swapped], useful_threads(settings.threads, times[swapped] / 3)

    counts = np.diff(table.first)
    _, rows, columns = table.c.extents.T
    uses_a = np.bincount(table.pair_a, np.repeat(columns, counts), len(table.a.offsets))
    uses_b = np.bincount(table.pair_b, np.repeat(rows, counts), len(table.b.offsets))
    room = table.workspace_allowance // size * 7 // 8  # the rest is for alignment
    b = place_factors(
        _transposed(table.b), size, shape, uses_b, 0, room, spans[not swapped], is_b=True
    )
    a = place_factors(table.a, size, shape, uses_a, b.end, room - b.end, spans[swapped], is_b=False)
    launch = _multiply(machine, table, depths, (a, b), threads, swapped)

    program = copy_program(table.dtype, table.dtype)
    copies = [
        (side ^ swapped, map_boxes(machine, program, boxes, threads, may_stream=False))
        for side, operand in enumerate((a, b))
        for boxes in operand.packing
    ]
    if not copies:
        return launch

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], work: Buffer) -> None:
        for slot, copy in copies:
            copy.run(work, (inputs[slot],), (), work)
        launch.run(out, inputs, scalars, work)

    nbytes = launch.nbytes + sum(copy.nbytes for _, copy in copies)
    return Launch(run, launch.detail, (a.end + max(shape.lanes, shape.rows)) * size, nbytes)


def _multiply(
    machine: Machine,
    table: GroupedContraction,
    depths: Ints,
    operands: tuple[Factors, Factors],
    threads: int,
    swapped: bool,
) -> Launch:
    shape, tables, pair_count = shape_for(machine, table.dtype), Tables(), len(table.pair_a)
    jobs, costs = cut_jobs(machine, table, shape, depths, threads)
    bounds, batches = balance(costs, threads), table.c.extents[:, 0]
    products = int(batches @ np.diff(table.first))
    folds = products >= _MANY and int(batches @ depths) <= _SMALL * products

    def limits(names: Sequence[str]) -> dict[str, int]:
        most = _SMALL * table.out_dtype.itemsize
        counted = ("batch_stop", "row_stop", "column_stop", "depth")
        return {name: _SMALL if name in counted else most for name in names if folds}

    job_table, known_jobs = tables.add_records(jobs, limits(pairs.Job._fields[3:]))
    (a_table, known_a), (b_table, known_b) = (
        tables.add_records(operand.records, limits(("packed", *pairs.Factor._fields[2:])))
        for operand in operands
    )
    lines = [
        next((n for n in (1, 2) if UNROLL * pace.mean() <= n * LINE), 4) if operand.compact else 0
        for operand, pace in zip(operands, (jobs.a_pace, jobs.b_pace), strict=True)
    ]
    scatters = bool(has_gaps(table.c, 2).any())
    deep = bool(table.a.extents[:, 2].max() > pairs.deepest_whole(shape))
    variant = pairs.Variant(
        shape, table.dtype, scatters, deep, (lines[0], lines[1]), (known_a, known_b), known_jobs
    )
    at_once = min(pair_count / len(depths), shape.depth * pair_count / depths.sum())
    plan = pairs.Plan(
        jobs=job_table,
        bounds=tables.add(bounds),
        a=a_table,
        b=b_table,
        pair_a=tables.add(table.pair_a, np.int32),
        pair_b=tables.add(table.pair_b, np.int32),
        lead=int(1.5 * at_once + 1),
        last_pair=pair_count - 1,
        swapped=swapped,
        a_sign=-1 if table.conj_a else 1,
        b_sign=-1 if table.conj_b else 1,
        accumulate=table.accumulate,
    )
    packed = np.concatenate([operand.records.packed for operand in operands])
    note = ", scattered stores" if scatters else ""
    return bind(
        compiled(pairs.multiply_pairs, variant),
        plan,
        tables,
        inputs=2,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{shape}, {packed.sum()} of {len(packed)} factors packed{note}",
    )


def _transposed(matrices: Matrices) -> Matrices:
    order = [0, 2, 1]
    return Matrices(matrices.offsets, matrices.extents[:, order], matrices.strides[:, order])


def _swapped(table: GroupedContraction) -> GroupedContraction:
    return replace(
        table,
        a=_transposed(table.b),
        b=_transposed(table.a),
        c=_transposed(table.c),
        pair_a=table.pair_b,
        pair_b=table.pair_a,
        conj_a=table.conj_b,
        conj_b=table.conj_a,
    )


def _cycles(table: GroupedContraction, shape: Shape, depths: Ints) -> float:
    """With the packing that transposes B and the scattering of C, where they are needed."""
    cycles = cycles_of(table.c.extents, depths, shape).sum()
    if has_gaps(table.c, 2).any():
        cycles += SCATTER_COST * volumes(table.c.extents) @ -(-depths // shape.depth)
    packed = int(volumes(table.b.extents) @ has_gaps(table.b, 2))
    if packed and packed * table.dtype.itemsize > table.workspace_allowance:
        cycles *= 2
    return float(cycles + 2 * packed)
