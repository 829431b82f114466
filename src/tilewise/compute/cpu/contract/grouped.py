"""Plans block-sparse products: which tiles to pack, once each, and how to share out the outputs.

Tiles that the micro-kernel can read well where they lie are not packed. It then reads whole
vectors and strips, past a ragged edge too, provided that this stays among the operand's elements.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cpu.contract import pairs
from tilewise.compute.cpu.contract.blocking import SCATTER_COST
from tilewise.compute.cpu.contract.micro import Shape, shape_for
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, balance, bind, useful_threads
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.dtypes import DType
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints
from tilewise.tables.program import copy_program

NEAR = 256  # bytes along k, beyond which a tile that is used often is worth packing
PREFETCH = 2048
OFTEN = 64


class _Operand(NamedTuple):
    factors: pairs.Factor
    packing: list[Boxes]
    end: int  # elements of workspace taken so far


def prepare_grouped(machine: Machine, table: GroupedContraction, settings: Settings) -> Launch:
    shape, depths, size = shape_for(machine, table.dtype), table.depths, table.dtype.itemsize
    forms = (table, _swapped(table))
    times = [_cycles(form, shape, depths) for form in forms]
    swapped = bool(times[1] < times[0])
    table, threads = forms[swapped], useful_threads(settings.threads, times[swapped] / 3)

    counts = np.diff(table.first)
    _, rows, columns = table.c.extents.T
    uses_a = np.bincount(table.pair_a, np.repeat(columns, counts), len(table.a.offsets))
    uses_b = np.bincount(table.pair_b, np.repeat(rows, counts), len(table.b.offsets))
    a = _operand(table.a, table.dtype, shape, uses_a, 0, is_b=False)
    b = _operand(_transposed(table.b), table.dtype, shape, uses_b, a.end, is_b=True)

    tables = Tables()
    jobs, costs = _jobs(machine, table, shape, depths, threads)
    bounds, scatters = balance(costs, threads), _scatters(table.c)
    plan = pairs.Plan(
        tables.add_columns(np.append(field, field[-1]) for field in jobs),
        tables.add(bounds),
        tables.add_columns(a.factors),
        tables.add_columns(b.factors),
        tables.add(table.pair_a, np.int32),
        tables.add(table.pair_b, np.int32),
        swapped,
        -1 if table.conj_a else 1,
        -1 if table.conj_b else 1,
        table.accumulate,
    )
    packed = sum(int(operand.factors.packed.sum()) for operand in (a, b))
    launch = bind(
        compiled(pairs.multiply_pairs, shape, table.dtype, scatters),
        plan,
        tables,
        inputs=2,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{shape}, {packed} factors packed{', scattered' * scatters}",
    )
    program = copy_program(table.dtype, table.dtype)
    copies = [
        (side ^ swapped, map_boxes(machine, program, boxes, threads))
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
    return Launch(run, launch.detail, (b.end + max(shape.columns, shape.rows)) * size, nbytes)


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


def _gaps(matrices: Matrices, axis: int) -> NDArray[np.bool_]:
    """Which stacks are not contiguous along an axis."""
    gaps: NDArray[np.bool_] = (matrices.strides[:, axis] != 1) & (matrices.extents[:, axis] > 1)
    return gaps


def _scatters(c: Matrices) -> bool:
    return bool(_gaps(c, 2).any())


def _tile_cycles(extents: Ints, depths: Ints, shape: Shape) -> NDArray[np.float64]:
    batch, rows, columns = extents.T
    sums = (rows + -rows % (shape.rows // 2)) * parts_of(shape.dtype) * -(-columns // shape.lanes)
    cycles: NDArray[np.float64] = batch * (np.maximum(sums, 8) * (depths + 4) / 2 + 30)
    return cycles


def _cycles(table: GroupedContraction, shape: Shape, depths: Ints) -> float:
    cycles = _tile_cycles(table.c.extents, depths, shape).sum()
    if _scatters(table.c):
        cycles += SCATTER_COST * table.c.extents.prod(axis=1) @ -(-depths // shape.depth)
    return float(cycles + 2 * table.b.extents[_gaps(table.b, 2)].prod(axis=1).sum())


def _panel(columns: Ints, shape: Shape) -> Ints:
    """Four vectors run faster as two and two than as three and one."""
    return np.where(-(-columns // shape.lanes) == 4, 2 * shape.lanes, shape.columns)


def _operand(
    tiles: Matrices, dtype: DType, shape: Shape, uses: NDArray[Any], start: int, *, is_b: bool
) -> _Operand:
    """``tiles`` are (batch, rows of A or columns of B, k); each meets ``uses`` of the other's."""
    size, (batch, width, depth) = dtype.itemsize, tiles.extents.T
    strides = np.where(tiles.extents > 1, tiles.strides, [0, is_b, 0])
    reach = strides * (tiles.extents - 1)
    low = tiles.offsets + np.minimum(reach, 0).sum(axis=1)
    high = tiles.offsets + np.maximum(reach, 0).sum(axis=1)
    beyond = strides[:, 1] * (-width % (shape.lanes if is_b else shape.rows // 2))
    packed = (low + beyond < low.min()) | (high + beyond > high.max())
    packed |= (abs(strides[:, 2]) * size > NEAR) & (uses >= OFTEN)
    if is_b:
        packed |= strides[:, 1] != 1
    panel = _panel(width, shape) if is_b else np.full_like(width, shape.rows)

    elements = np.where(packed, batch * width * depth, 0)
    # Large tiles start on a cache line; for small ones the gaps would outweigh the tiles.
    large, grain = elements * size >= 16 * LINE, LINE // size
    places = np.zeros_like(elements)
    for chosen, room in ((large, elements + -elements % grain), (~large, elements)):
        start += -start % grain
        places[chosen] = start + np.cumsum(room[chosen]) - room[chosen]
        start += int(room[chosen].sum())
    span = np.where(packed, elements, high - low + 1) * size
    factors = pairs.Factor(
        packed,
        np.where(packed, places, tiles.offsets) * size,
        np.where(packed, width * depth, strides[:, 0]) * size,
        depth,
        np.where(packed, depth, strides[:, 1]) * size,
        np.where(packed, panel, strides[:, 2]) * size,
        np.where(packed, width % panel, strides[:, 2]) * size,
        np.where(span <= PREFETCH, span, 0) if is_b else np.where(packed, 1, strides[:, 1]) * size,
    )
    along_k = _gaps(tiles, 1) & ~_gaps(tiles, 2)
    classes = (along_k, ~_gaps(tiles, 1), _gaps(tiles, 1) & ~along_k)
    packing = [
        _panels(Matrices(*(field[chosen] for field in tiles)), places[chosen], panel[chosen])
        for chosen in (packed & members for members in classes)
        if chosen.any()
    ]
    return _Operand(factors, packing, start)


def _panels(tiles: Matrices, places: Ints, panel: Ints) -> Boxes:
    """The copy of each tile into whole panels and one shorter one, as (batch, panel, k, lane)."""
    (batch, width, depth), (by_batch, by_lane, by_k) = tiles.extents.T, tiles.strides.T
    whole, rest = np.divmod(width, panel)
    one, parts = np.ones_like(width), []
    for count, lanes, before in ((whole, panel, 0), (one, rest, whole * panel)):
        target = np.stack([width * depth, lanes * depth, lanes, one], axis=-1)
        source = np.stack([by_batch, lanes * by_lane, by_k, by_lane], axis=-1)
        parts.append(
            (
                np.stack([batch, count, depth, lanes], axis=-1),
                np.stack([places + before * depth, tiles.offsets + before * by_lane], axis=-1),
                np.stack([target, source], axis=-1),
            )
        )
    boxes = Boxes(*(np.concatenate(fields) for fields in zip(*parts, strict=True)))
    boxes = boxes.take(np.flatnonzero(boxes.sizes))
    if not boxes.has_stride(3, 1, 1):
        return boxes
    # A few source rows at a time, so that each is read as one stream.
    chunks = boxes.extents.copy()
    chunks[:, 2] = np.where(boxes.sizes > 2048, 16, chunks[:, 2])
    return boxes.cut(chunks)[0]


def _jobs(
    machine: Machine, table: GroupedContraction, shape: Shape, depths: Ints, threads: int
) -> tuple[pairs.Job, NDArray[np.float64]]:
    """Outputs cut until a block of B fits the second cache, and every thread has several jobs."""
    extents, size = table.c.extents, table.out_dtype.itemsize
    batch, rows, columns = extents.T
    panel = _panel(columns, shape)
    room = machine.level2 // 2 // (np.minimum(depths, shape.depth) * table.dtype.itemsize)
    chunk = _even(columns, np.maximum(room, panel), panel)
    chunks = np.stack([batch, rows, chunk], axis=-1)
    if threads > 1:
        cycles = _tile_cycles(extents, depths, shape)
        excess = cycles * chunk / columns / (cycles.sum() / (8 * threads))
        for axis, grain, least in ((0, 1, 1), (1, shape.rows, 4 * shape.rows), (2, panel, panel)):
            whole = chunks[:, axis].copy()
            most = np.maximum(whole / np.maximum(excess, 1), least).astype(np.int64)
            chunks[:, axis] = _even(whole, most, grain)
            excess = excess * chunks[:, axis] / whole
    # Offsets with unit strides count where each piece starts.
    starts, unit = (
        np.zeros_like(extents),
        np.broadcast_to(np.eye(3, dtype=np.int64), (len(rows), 3, 3)),
    )
    order = [0, 2, 1]  # rows fastest, so that neighbouring jobs share a block of B
    pieces, output, _ = Boxes(extents, starts, unit).with_axes(order).cut(chunks[:, order])
    extents = pieces.extents[:, order]
    job = pairs.Job(
        table.first[output],
        table.first[output + 1],
        table.c.offsets[output] * size,
        *(table.c.strides[output] * size).T,
        *pieces.offsets.T,
        *(pieces.offsets + extents).T,
        panel[output],
    )
    return job, _tile_cycles(extents, depths[output], shape)


def _even(extent: Ints, most: Ints, grain: Ints | int) -> Ints:
    chunk = -(-extent // -(-extent // most))
    return chunk + -chunk % grain
