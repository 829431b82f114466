"""Reductions on the card, in a fixed order and without atomics.

Where outputs are few, each sum is cut into parts. Their results go to the workspace, and reducing
those is one more, much smaller, reduction.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.boxes import Boxes, enumerate_pieces, power_above
from tilewise.compute.cuda.formula import THREADS, Schedule, items_per_thread, prepare_formula
from tilewise.compute.cuda.gpu import Gpu
from tilewise.compute.cuda.grouping import staged_inputs
from tilewise.compute.cuda.mapping import SMALL
from tilewise.compute.cuda.tiling import Tiling, plan_tiling
from tilewise.tables import Placement, Reduction
from tilewise.tables.elementwise import Ints
from tilewise.tables.program import copy_program

_THREADS_PER_MULTIPROCESSOR = 8192  # several waves, so that the last one matters little
_PACKS_PER_THREAD = (16, 512)  # fewer do not repay a part; more lose accuracy
_SECTOR_LANES = 8  # each way, where inputs disagree on the fastest axis
_WORKSPACE_ALIGNMENT = 256


def prepare_reduction(gpu: Gpu, table: Reduction, settings: Settings) -> Launch:
    """Accepts every reduction."""
    return _prepare(gpu, table, early=False)


def _prepare(gpu: Gpu, table: Reduction, early: bool) -> Launch:
    boxes = Boxes.of(table)
    if (tiling := _tiling(table, boxes)) is not None:
        schedule = tiling.schedule(COMBINE=table.op.upper())
        first = prepare_formula(gpu, table.program, tiling.boxes, schedule)
        return _finish(gpu, table, first, np.add.reduceat(tiling.counts, table.first[:-1]))
    summed = boxes.rank - table.kept
    boxes = boxes.regroup(range(summed, boxes.rank), range(summed))
    schedule, parts = _schedule(gpu, table, boxes)
    schedule = replace(schedule, early=early)
    if parts.max() == 1:
        return prepare_formula(gpu, table.program, boxes, schedule)

    # The workspace holds each group's parts one after another, each contiguous.
    groups = np.repeat(np.arange(len(parts)), np.diff(table.first))
    places = _partial_results(table, parts)
    starts, strides = boxes.starts.copy(), boxes.strides.copy()
    starts[0], strides[0, :, : table.kept] = places.offsets[groups], places.strides[groups, -2::-1]
    first = prepare_formula(
        gpu, table.program, replace(boxes, starts=starts, strides=strides), schedule
    )
    return _finish(gpu, table, first, parts)


def _tiling(table: Reduction, boxes: Boxes) -> Tiling | None:
    """Tiles for a full reduction of inputs that lie in different orders."""
    if table.kept or boxes.sizes.sum() <= SMALL or not staged_inputs(boxes):
        return None
    tiling = plan_tiling(boxes)
    if tiling is None or 2 * tiling.counts[tiling.fills(boxes.sizes)].sum() < tiling.counts.sum():
        return None
    return tiling


def _schedule(gpu: Gpu, table: Reduction, boxes: Boxes) -> tuple[Schedule, Ints]:
    """The schedule of ``reduce.cu``, and the number of parts in each group."""
    kept, heads = table.kept, table.first[:-1]
    ranked = sorted(boxes.inputs, key=boxes.footprint, reverse=True)
    large = [k for k in ranked if boxes.footprint(k) * 4 >= boxes.footprint(ranked[0])]
    sides = [axes[0] < kept for k in large if (axes := boxes.axes_by_speed(k))]
    across = bool(sides and sides[0])
    pack_axis = 0 if across else kept
    width = boxes.pack_width(pack_axis, boxes.inputs) if boxes.sizes.sum() > SMALL else 1
    width_x, width_y = (width, 1) if across else (1, width)
    lanes_x, lanes_y = _lanes(
        boxes.sizes_x.mean() / width_x, boxes.sizes_y.mean() / width_y, across, len(set(sides)) > 1
    )

    wanted = gpu.card.multiprocessors * _THREADS_PER_MULTIPROCESSOR
    packs = int(np.clip(boxes.sizes.sum() // (width * wanted), *_PACKS_PER_THREAD))
    lengths = np.add.reduceat(boxes.sizes_y, heads)
    part_length = power_above(packs) * lanes_y * width_y
    if lengths.max() <= 2 * part_length:
        part_length *= 2
    parts = -(-lengths // part_length)
    strips = -(-boxes.sizes_x[heads] // (lanes_x * width_x))

    def jobs() -> list[Ints]:
        group, number = enumerate_pieces(parts * strips)
        part, strip = np.divmod(number, strips[group])
        begins = np.cumsum(boxes.sizes_y) - boxes.sizes_y
        position = begins[heads][group] + part * part_length
        box = np.searchsorted(begins, position, side="right") - 1
        length = np.minimum(part_length, lengths[group] - part * part_length)
        return [box, position - begins[box], length, strip, part * boxes.sizes_x[box]]

    macros: dict[str, str | int] = {
        "COMBINE": table.op.upper(),
        "ACROSS": across,
        "FLAT": boxes.rank == kept + 1,
        "ITEMS": items_per_thread(boxes, width, most=4),
    }
    schedule = Schedule(
        "reduce",
        f"{'columns' if across else 'rows'} by teams of {lanes_x}×{lanes_y} threads",
        int(parts @ strips),
        jobs,
        width,
        macros,
        lanes=(lanes_x, lanes_y),
        pack_axis=pack_axis,
        part_length=part_length,
    )
    return schedule, parts


def _lanes(packs_x: float, packs_y: float, across: bool, mixed: bool) -> tuple[int, int]:
    """Threads of a team along X and Y: enough to read whole lines, and several packs for each."""
    all_x, all_y = power_above(packs_x), power_above(packs_y)
    if mixed:
        near = min(all_x if across else all_y, _SECTOR_LANES)
        far = min(all_y if across else all_x, THREADS // near)
        return (near, far) if across else (far, near)
    if across:
        lanes_y = min(THREADS // min(all_x, 32), max(all_y // 8, 1))
    else:
        lanes_y = min(max(all_y // 8, min(all_y // 4, 4), 1), THREADS)
    return min(THREADS // lanes_y, all_x), lanes_y


def _partial_results(table: Reduction, parts: Ints) -> Placement:
    """Where each group's parts lie in the workspace: its kept axes, then the axis of parts."""
    extents = table.extents[table.first[:-1], : table.kept]
    spans = np.cumprod(np.column_stack([np.ones_like(parts), extents[:, ::-1]]), axis=1)
    totals = spans[:, -1] * parts
    return Placement(np.cumsum(totals) - totals, np.column_stack([spans[:, -2::-1], spans[:, -1]]))


def _finish(gpu: Gpu, table: Reduction, first: Launch, parts: Ints) -> Launch:
    """Follow ``first``, which fills the workspace, with the reduction of its parts."""
    dtype, heads = table.program[-1].dtype, table.first[:-1]
    out = table.out.take(heads)
    remainder = Reduction(
        copy_program(dtype, dtype),
        np.column_stack([table.extents[heads, : table.kept], parts]),
        Placement(out.offsets, out.strides[:, : table.kept + 1]),
        (_partial_results(table, parts),),
        table.op,
        table.kept,
        np.arange(len(parts) + 1),
    )
    rest = _prepare(gpu, remainder, early=gpu.card.capability >= (9, 0))
    used = -(-remainder.elements * dtype.itemsize // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], spare: Buffer) -> None:
        first.run(spare, inputs, scalars, spare)
        rest.run(out, (spare,), (), spare.part(used, rest.workspace) if rest.workspace else spare)

    detail = f"{first.detail}, in up to {parts.max()} parts"
    return Launch(run, detail, used + rest.workspace, first.nbytes + rest.nbytes)
