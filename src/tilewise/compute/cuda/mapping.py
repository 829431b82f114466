"""Maps on the card: a flat pass, tiles through shared memory, or teams of threads over boxes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.boxes import Boxes, enumerate_pieces
from tilewise.compute.cuda.formula import (
    THREADS,
    Schedule,
    are_aligned,
    items_per_thread,
    prepare_formula,
)
from tilewise.compute.cuda.gpu import Gpu
from tilewise.compute.cuda.grouping import staged_inputs
from tilewise.compute.cuda.tiling import plan_tiling
from tilewise.dtypes import DType
from tilewise.tables import Instruction, Map, Placement, Program
from tilewise.tables.build import make_map
from tilewise.tables.program import copy_program

# Up to this many elements the launch is the whole cost, so one variant serves every layout.
SMALL = 1 << 15
_MOST_SHIFT = 31  # elements by which a flat pass may start early
_TEAM_SHIFTS = np.array([8, 6, 5, 4, 3, 2])
_TEAM_SIZES = 1 << _TEAM_SHIFTS
_TEAM_OVERHEAD = 4  # finding a job costs about as much as this many more lanes


def prepare_map(gpu: Gpu, table: Map, settings: Settings, common: bool = False) -> Launch:
    """Accepts every map, and needs no workspace.

    A map that is a small part of some work asks for a ``common`` tile, which is soon compiled.
    """
    program = _untyped_if_copy(table.program)
    boxes = Boxes.of(table)
    launch = _prepare(gpu, program, boxes, common)
    if boxes.sizes.sum() <= SMALL:
        return launch

    @cache
    def unaligned() -> Launch:
        return _prepare(gpu, program, replace(Boxes.of(table), aligned=False), common)

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], spare: Buffer) -> None:
        (launch if are_aligned(out, inputs) else unaligned()).run(out, inputs, scalars, spare)

    return replace(launch, run=run, nbytes=launch.nbytes + table.nbytes)


def prepare_zeros(gpu: Gpu, dtype: DType, offset: int, axes: Sequence[tuple[int, int]]) -> Launch:
    """Clears one box, given the extent and the stride of each axis."""
    extents, strides = np.array(axes).T[:, None]
    table = make_map(
        (Instruction("zero", dtype),), extents, Placement(np.array([offset]), strides), ()
    )
    return prepare_map(gpu, table, Settings())


def _prepare(gpu: Gpu, program: Program, boxes: Boxes, common: bool) -> Launch:
    parts = [prepare_formula(gpu, program, *part) for part in _schedules(boxes, common)]
    if len(parts) == 1:
        return parts[0]

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], spare: Buffer) -> None:
        for part in parts:
            part.run(out, inputs, scalars, spare)

    detail = "; ".join(part.detail for part in parts)
    return Launch(run, detail, nbytes=sum(part.nbytes for part in parts))


def _untyped_if_copy(program: Program) -> Program:
    """Copies of all types of one size share their kernels."""
    dtype = program[-1].dtype
    if program != copy_program(dtype, dtype) or dtype.itemsize > 8:
        return program
    raw: DType = np.dtype(f"u{dtype.itemsize}")
    return copy_program(raw, raw)


def _schedules(boxes: Boxes, common: bool) -> list[tuple[Boxes, Schedule]]:
    if boxes.sizes.sum() <= SMALL:
        return [(boxes, _teams(boxes, width=1))]
    if len(boxes) == 1 and boxes.rank == 1:
        return [(boxes, _flat(boxes))]
    schedules = []
    tiling = plan_tiling(boxes, common) if len(boxes) == 1 or staged_inputs(boxes) else None
    if tiling is not None:
        filled = tiling.fills(boxes.sizes)
        if filled.any():
            tiling = tiling.take(filled)
            schedules.append((tiling.boxes, tiling.schedule()))
        if filled.all():
            return schedules
        boxes = boxes.take(~filled)
    return [*schedules, (boxes, _teams(boxes, boxes.pack_width(0, range(len(boxes.itemsizes)))))]


def _flat(boxes: Boxes) -> Schedule:
    width = boxes.pack_width(0, range(len(boxes.itemsizes)), whole=False)
    items = items_per_thread(boxes, width, most=2 if width > 1 else 8)
    blocks = -(-(int(boxes.sizes[0]) + _MOST_SHIFT) // (THREADS * items * width))
    jobs = [np.zeros(1, np.int64)]
    return Schedule("map_flat", "flat pass", blocks, lambda: jobs, width, {"ITEMS": items})


def _teams(boxes: Boxes, width: int) -> Schedule:
    items = items_per_thread(boxes, width, most=4)
    packs = -(-boxes.sizes // (width * items))
    teams = packs + (_TEAM_SIZES[:, None] - 1) >> _TEAM_SHIFTS[:, None]
    best = (teams.sum(axis=1) * (_TEAM_SIZES + _TEAM_OVERHEAD)).argmin()
    lanes, counts = int(_TEAM_SIZES[best]), teams[best]
    return Schedule(
        "map_boxes",
        f"teams of {lanes} threads",
        int(counts.sum()),
        lambda: enumerate_pieces(counts),
        width,
        {"ITEMS": items},
        lanes=(lanes, 1),
    )
