"""Cuts the outputs of a block-sparse product into jobs that suit the caches and the threads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.contract.factors import panel_width, strip_height
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.pairs import Job
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.structure.rows import Ints
from tilewise.tables import GroupedContraction

_NARROW = 64
_TALL = 256
_JOBS_EACH = 8  # the least for each thread


class Outputs(NamedTuple):
    """By columns. One that holds a single value has length 1, so that work on it costs nothing."""

    batch: Ints
    rows: Ints
    columns: Ints
    batch_stride: Ints
    row_stride: Ints
    column_stride: Ints
    depths: Ints

    @classmethod
    def of(cls, table: GroupedContraction) -> "Outputs":
        fields = (*table.c.extents.T, *table.c.strides.T)
        columns = (
            np.ascontiguousarray(f) if np.count_nonzero(f != f[0]) else f[:1] for f in fields
        )
        return cls._make([*columns, table.depths])

    @property
    def scatters(self) -> bool:
        return bool(((self.column_stride != 1) & (self.columns > 1)).any())

    def transposed(self) -> "Outputs":
        return Outputs._make(self[field] for field in (0, 2, 1, 3, 5, 4, 6))

    def cycles(self, shape: Shape) -> NDArray[np.float64]:
        """Roughly what each output takes, with what padding wastes."""
        sums = self.rows * -(-self.columns // shape.lanes) * parts_of(shape.dtype)
        for_term = self.batch * np.maximum(sums, 8) / 2
        cycles: NDArray[np.float64] = for_term * self.depths + (4 * for_term + 30 * self.batch)
        return cycles


def cut_jobs(
    machine: Machine, table: GroupedContraction, outputs: Outputs, shape: Shape, threads: int
) -> tuple[Job, NDArray[np.float64]]:
    """The jobs and their costs. A block of B fits the second cache, and no job is a large share."""
    size, out_size = table.dtype.itemsize, table.out_dtype.itemsize
    cycles, panel = outputs.cycles(shape), panel_width(outputs.columns, shape)
    strip = strip_height(outputs.rows, shape)
    share = cycles.sum() / (_JOBS_EACH * threads) if threads > 1 else np.inf
    room = machine.level2 // 2 // size
    first, last, offsets = table.first[:-1], table.first[1:], table.c.offsets
    starts = np.zeros((1, 3), np.int64)
    if (
        cycles.max() > share
        or outputs.columns.max() * shape.depth > room
        or outputs.rows.max() > _TALL
    ):
        strip, panel, *fields = np.broadcast_arrays(strip, panel, *outputs)
        outputs = Outputs._make(fields)
        chunks = _chunks(outputs, shape, strip, panel, room, cycles / share)
        starts, extents, source = _pieces(outputs, chunks)
        outputs = Outputs._make([*extents.T, *(field[source] for field in outputs[3:])])
        first, last, offsets, strip, panel = (
            f[source] for f in (first, last, offsets, strip, panel)
        )
        cycles = outputs.cycles(shape)
    tiles = -(-outputs.rows // strip) * -(-outputs.columns // panel)
    job = [
        first,
        last,
        offsets * out_size,
        *(stride * out_size for stride in outputs[3:6]),
        *starts.T,
        *(start + extent for start, extent in zip(starts.T, outputs[:3], strict=True)),
        strip,
        panel,
        *(-(-extent * size // tiles) for extent in outputs[1:3]),
    ]
    return Job._make(job), cycles


def _is_tall(outputs: Outputs) -> NDArray[np.bool_]:
    return (outputs.columns <= _NARROW) & (outputs.rows > _TALL)


def _chunks(
    outputs: Outputs, shape: Shape, strip: Ints, panel: Ints, room: int, shares: NDArray[np.float64]
) -> Ints:
    """Of the batch, the rows and the columns, given how many threads' shares each output is."""
    widest = np.maximum(room // np.minimum(outputs.depths, shape.depth), panel)
    chunks = [
        outputs.batch,
        np.where(_is_tall(outputs), _TALL, outputs.rows),
        _even(outputs.columns, widest, panel),
    ]
    shares = shares * chunks[1] / outputs.rows * chunks[2] / outputs.columns
    # Rows are cut finely only as a last resort, since each piece reads all of its B.
    for axis, grain, least in (
        (0, 1, 1),
        (1, strip, 12 * strip),
        (2, panel, panel),
        (1, strip, strip),
    ):
        whole = chunks[axis]
        most = np.maximum(whole / np.maximum(shares, 1), least).astype(np.int64)
        chunks[axis] = _even(whole, most, grain)
        shares = shares * chunks[axis] / whole
    return np.stack(chunks, axis=-1)


def _pieces(outputs: Outputs, chunks: Ints) -> tuple[Ints, Ints, Ints]:
    """Where each piece starts, its extents, and its output."""
    # With unit strides, offsets are coordinates. Rows go last, so that neighbours share their B.
    order, extents = [0, 2, 1], np.stack(outputs[:3], axis=-1)
    unit = np.broadcast_to(np.eye(3, dtype=np.int64)[order], (len(extents), 3, 3))
    pieces, source, _ = Boxes(extents[:, order], np.zeros_like(extents), unit).cut(chunks[:, order])
    # A narrow output reuses little of its long factor, but the same stripe of other outputs does.
    starts = pieces.offsets
    stripe = (
        starts[:, 1] * _is_tall(outputs)[source] + starts[:, 2] * (outputs.rows <= _NARROW)[source]
    )
    by_stripe = np.argsort(stripe // _NARROW, kind="stable")
    return starts[by_stripe], pieces.extents[by_stripe][:, order], source[by_stripe]


def _even(extent: Ints, most: Ints, grain: Ints | int) -> Ints:
    chunk: Ints = -(-extent // -(-extent // most))
    return -(-chunk // grain) * grain
