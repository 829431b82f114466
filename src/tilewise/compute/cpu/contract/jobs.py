"""Cuts the outputs of a block-sparse product into jobs that suit the caches and the threads."""

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.contract.factors import panel_width
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.pairs import Job
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.structure.rows import Ints
from tilewise.tables import GroupedContraction

_NARROW = 64


def cycles_of(extents: Ints, depths: Ints, shape: Shape) -> NDArray[np.float64]:
    """Roughly what each output takes, with what padding wastes."""
    batch, rows, columns = extents.T
    sums = (rows + -rows % (shape.rows // 2)) * parts_of(shape.dtype) * -(-columns // shape.lanes)
    cycles: NDArray[np.float64] = batch * (np.maximum(sums, 8) * (depths + 4) / 2 + 30)
    return cycles


def cut_jobs(
    machine: Machine, table: GroupedContraction, shape: Shape, depths: Ints, threads: int
) -> tuple[Job, NDArray[np.float64]]:
    """The jobs and their costs. A block of B fits the second cache, and no job is a large share."""
    extents, size = table.c.extents, table.dtype.itemsize
    batch, rows, columns = extents.T
    panel = panel_width(columns, shape)
    room = machine.level2 // 2 // (np.minimum(depths, shape.depth) * size)
    chunks = np.stack([batch, rows, _even(columns, np.maximum(room, panel), panel)], axis=-1)
    # A narrow output reuses little of its wide factor, but its neighbours use the same tiles.
    tall, wide = (columns <= _NARROW) & (rows > 4 * _NARROW), rows <= _NARROW
    chunks[tall, 1] = 4 * _NARROW
    if threads > 1:
        cycles = cycles_of(extents, depths, shape)
        excess = cycles * chunks[:, 2] / columns / (cycles.sum() / (8 * threads))
        strip = shape.rows
        for axis, grain, least in (
            (0, 1, 1),
            (1, strip, 12 * strip),
            (2, panel, panel),
            (1, strip, strip),
        ):
            whole = chunks[:, axis].copy()
            most = np.maximum(whole / np.maximum(excess, 1), least).astype(np.int64)
            chunks[:, axis] = _even(whole, most, grain)
            excess = excess * chunks[:, axis] / whole
    # With unit strides a piece's offsets say where it starts. Rows go last, so that neighbouring
    # jobs share a block of B.
    unit, order = np.broadcast_to(np.eye(3, dtype=np.int64), (len(rows), 3, 3)), [0, 2, 1]
    boxes = Boxes(extents[:, order], np.zeros_like(extents), unit[:, order])
    pieces, output, _ = boxes.cut(chunks[:, order])
    if len(output) > len(rows):
        stripe = pieces.offsets[:, 1] * tall[output] + pieces.offsets[:, 2] * wide[output]
        by_stripe = np.argsort(stripe // _NARROW, kind="stable")
        pieces, output = pieces.take(by_stripe), output[by_stripe]
    extents, panel = pieces.extents[:, order], panel[output]
    tiles = -(-extents[:, 1] // shape.rows) * -(-extents[:, 2] // panel)
    out_size = table.out_dtype.itemsize
    fields = [
        table.first[output],
        table.first[output + 1],
        table.c.offsets[output] * out_size,
        *(table.c.strides[output] * out_size).T,
        *pieces.offsets.T,
        *(pieces.offsets + extents).T,
        panel,
        *(-(-extents[:, axis] * size // tiles) for axis in (1, 2)),
    ]
    return Job._make(fields), cycles_of(extents, depths[output], shape)


def _even(extent: Ints, most: Ints, grain: Ints | int) -> Ints:
    chunk: Ints = -(-extent // -(-extent // most))
    return -(-chunk // grain) * grain
