"""Plans block-sparse products: one pass that packs tiles, then one that multiplies the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import pairs
from tilewise.compute.cpu.contract.blocking import SCATTER_COST
from tilewise.compute.cpu.contract.factors import Factors, has_gaps, panel_width, place_factors
from tilewise.compute.cpu.contract.jobs import Outputs, cut_jobs
from tilewise.compute.cpu.contract.micro import DEEP, UNROLL, Shape, Sizes, Stores, shape_for
from tilewise.compute.cpu.contract.split import grouped_parts, then_add_parts
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.calls import INPUTS, WORKSPACE
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import (
    Tables,
    balance,
    bind,
    in_turn,
    redirected,
    useful_threads,
)
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.structure.rows import Ints, sorted_union, volumes
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.mirror import swapped_pairs, transposed
from tilewise.tables.program import copy_program

# Where many small products make loop overheads count, the extents and strides that they all share
# are compiled in. Only small values are, which bounds the number of kernels.
_SMALL = 48
_SHORT = 200_000  # cycles
_RECENT = 512  # pairs


def prepare_grouped(machine: Machine, table: GroupedContraction, settings: Settings) -> Launch:
    if (split := grouped_parts(table)) is None:
        return prepare_pairs(machine, table, settings)
    parts, outputs, counts = split
    launch = prepare_pairs(machine, parts, settings)
    return then_add_parts(machine, table, launch, outputs, counts, settings.threads)


def prepare_pairs(machine: Machine, table: GroupedContraction, settings: Settings) -> Launch:
    shape, outputs, size = shape_for(machine, table.dtype), Outputs.of(table), table.dtype.itemsize
    times = [
        _cycles(table, outputs, table.b, has_gaps(table.b, 2), shape),
        _cycles(table, outputs.transposed(), table.a, has_gaps(table.a, 1), shape),
    ]
    swapped = times[1] < times[0]
    if swapped:
        table, outputs = swapped_pairs(table), outputs.transposed()
    threads = useful_threads(settings.threads, min(times) / 3)
    if len(table.pair_a) >= pairs.MANY and len(outputs.rows) == len(outputs.columns) == 1:
        shape = _reshaped(shape, outputs)
    pair_counts = table.first[1:] - table.first[:-1]

    def uses(pairs: NDArray[np.int32], tiles: Matrices, extents: Ints) -> NDArray[Any]:
        if len(extents) == 1:
            return np.bincount(pairs, None, len(tiles.offsets)) * int(extents[0])
        return np.bincount(pairs, extents.repeat(pair_counts), len(tiles.offsets))

    uses_a = uses(table.pair_a, table.a, outputs.columns)
    uses_b = uses(table.pair_b, table.b, outputs.rows)
    room = table.workspace_allowance // size * 7 // 8  # the rest is for alignment
    b = place_factors(transposed(table.b), size, shape, uses_b, 0, room, is_b=True)
    a = place_factors(table.a, size, shape, uses_a, b.end, room - b.end, is_b=False)
    launch = _multiply(machine, table, outputs, (a, b), shape, threads, swapped)

    program = copy_program(table.dtype, table.dtype)
    copies = [
        redirected(
            map_boxes(machine, program, boxes, threads, may_stream=False),
            [INPUTS + (side ^ swapped)],
            out=WORKSPACE,
        )
        for side, operand in enumerate((a, b))
        for boxes in operand.packing
    ]
    if not copies:
        return launch

    return replace(in_turn([*copies, launch], launch.detail), workspace=a.end * size)


def _reshaped(shape: Shape, outputs: Outputs) -> Shape:
    """For outputs that are all alike: narrow ones leave registers for more rows."""
    columns = min(outputs.columns[0], panel_width(outputs.columns, shape)[0])
    if columns > 2 * shape.lanes:
        return shape
    return shape._replace(rows=shape.rows + 2 // parts_of(shape.dtype), vectors=2)


def _multiply(
    machine: Machine,
    table: GroupedContraction,
    outputs: Outputs,
    operands: tuple[Factors, Factors],
    shape: Shape,
    threads: int,
    swapped: bool,
) -> Launch:
    tables, pair_count = Tables(), len(table.pair_a)
    jobs, costs = cut_jobs(machine, table, outputs, shape, threads)
    bounds, depths = balance(costs, threads), outputs.depths
    products = int((outputs.batch * np.diff(table.first)).sum())
    folds = products >= pairs.MANY and int((outputs.batch * depths).sum()) <= _SMALL * products

    def limits(names: Sequence[str]) -> dict[str, int]:
        most = _SMALL * table.out_dtype.itemsize
        counted = ("batch_stop", "row_stop", "column_stop", "depth")
        return {name: _SMALL if name in counted else most for name in names if folds}

    job_table, known_jobs = tables.add_records(jobs, limits(pairs.Job._fields[3:]))
    (a_table, known_a), (b_table, known_b) = (
        tables.add_records(operand.records, limits(("packed", *pairs.Factor._fields[2:])))
        for operand in operands
    )
    # Short work gains nothing from variants, so it all shares one kernel.
    short = costs.sum() <= _SHORT and not folds
    lines = [
        next((n for n in (1, 2, 3) if UNROLL * pace.mean() <= n * LINE), 4)
        if operand.compact and not short
        else 0
        for operand, pace in zip(operands, (jobs.a_pace, jobs.b_pace), strict=True)
    ]
    stores = _stores(machine, table, outputs, shape)
    deep = bool(short or table.a.extents[:, 2].max() > pairs.deepest_whole(shape))
    largest = int(outputs.rows.max()), int(outputs.columns.max())
    paired = pairs.can_pair(shape_for(machine, table.dtype), table.dtype, *largest, known_a)
    variant = pairs.Variant(
        shape,
        table.dtype,
        stores,
        deep,
        (lines[0], lines[1]),
        (known_a, known_b),
        known_jobs,
        _sizes(shape, jobs) if folds else None,
        paired,
        (paired and _recur(table.pair_a), paired and _recur(table.pair_b)),
    )
    at_once = min(pair_count / len(depths), shape.depth * pair_count / depths.sum())
    plan = pairs.plan_for(
        table,
        tables,
        jobs=job_table,
        bounds=bounds,
        factors=(a_table, b_table),
        swapped=swapped,
        lead=int(1.5 * at_once + 1),
    )
    packed = np.concatenate([operand.records.packed for operand in operands])
    note = "" if stores == "vectors" else f", {stores} stores"
    return bind(
        compiled(pairs.multiply_pairs, variant),
        plan,
        tables,
        inputs=2,
        nanoseconds=costs.sum() / 3,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{shape}, {packed.sum()} of {len(packed)} factors packed{note}",
    )


def _recur(tiles: NDArray[np.int32]) -> bool:
    """Whether pairs mostly take a tile that a recent one took, as along a row of outputs."""
    sample = tiles[len(tiles) // 2 :][:_RECENT]
    return 8 * len(sorted_union(sample)) <= len(sample)


def _sizes(shape: Shape, jobs: pairs.Job) -> Sizes | None:
    """The heights and widths of the register tiles, if they are few."""

    def occurring(extents: Ints, step: Ints, grain: int) -> tuple[int, ...]:
        pieces = np.concatenate([np.minimum(extents, step), (extents - 1) % step + 1])
        return tuple(np.bincount(-(-pieces // grain)).nonzero()[0].tolist())

    heights = occurring(jobs.row_stop - jobs.row_start, jobs.strip, 1)
    widths = occurring(jobs.column_stop - jobs.column_start, jobs.panel, shape.lanes)
    return (heights, widths) if len(heights) * len(widths) <= 4 else None


def _stores(machine: Machine, table: GroupedContraction, outputs: Outputs, shape: Shape) -> Stores:
    """A large result is streamed if its rows are whole cache lines and its sums are short."""
    if outputs.scatters:
        return "scattered"
    size = table.out_dtype.itemsize
    lengths = (
        table.c.offsets,
        outputs.columns,
        outputs.row_stride,
        outputs.batch_stride * (outputs.batch > 1),
    )
    streams = (
        not table.accumulate
        and shape.dtype == table.out_dtype
        and outputs.depths.mean() < DEEP
        and machine.bypasses_caches(table.c.elements * size)
        and not any((length % (LINE // size)).any() for length in lengths)
    )
    return "streamed" if streams else "vectors"


def _cycles(
    table: GroupedContraction,
    outputs: Outputs,
    columns: Matrices,
    gaps: NDArray[np.bool_],
    shape: Shape,
) -> float:
    """With the scattering of C, and the packing of those ``columns`` that have ``gaps``."""
    cycles = outputs.cycles(shape).sum()
    if outputs.scatters:
        passes = -(-outputs.depths // shape.depth)
        cycles += SCATTER_COST * (outputs.batch * outputs.rows * outputs.columns * passes).sum()
    packed = int(volumes(columns.extents) @ gaps)
    if packed and packed * table.dtype.itemsize > table.workspace_allowance:
        cycles *= 2
    return float(cycles + 2 * packed)
