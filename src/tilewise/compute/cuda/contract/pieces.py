"""Single precision as six bfloat16 products on Hopper's tensor cores. Mirrors ``pieces.cuh``.

The operands are laid out anew in the workspace. If that meets an infinity, a NaN or an element near
the ends of the range, the box kernel does the product instead. The card decides, so nothing waits.
"""

import struct
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.blocks import Block
from tilewise.compute.cuda.contract.box import box_launcher, plan_box, refusal
from tilewise.compute.cuda.contract.box_search import best_boxes
from tilewise.compute.cuda.contract.indexing import A, B, C, divisor, nearest, pack_groups
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    SECTOR,
    Route,
    ceil_div,
    flags_of,
    memory_cycles,
    overlapped,
)
from tilewise.compute.cuda.contract.slices import halves, one_after_another
from tilewise.compute.cuda.contract.tiling import Tiling, access, tile
from tilewise.compute.cuda.gpu import Gpu, Grid
from tilewise.compute.cuda.mapping import prepare_zeros
from tilewise.dtypes import FLOAT32, real_type
from tilewise.tables import Contraction
from tilewise.tables.mirror import swapped

# Plain float32 may have the smaller error over fewer real terms, and so may cuBLAS where a result
# has so few tiles that it cuts the sum into parts.
LEAST_TERMS, LEAST_WAVES = 1024, 1
_EDGE, _DEPTH, _WORKERS = 128, 64, 256
_B_BYTES = 3 * 2 * _EDGE * _DEPTH
_FLAG_BYTES = 1024
# Cycles, fitted on Hopper.
_STEP, _STORE, _STORED_LINE, _PACKED_LINE, _PACKING = 3900, 2500, 1.0, 1.5, 1.15


def pieces_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if real_type(table.dtype) != FLOAT32 or gpu.card.capability != (9, 0):
        return "it is for single precision on Hopper"
    if reason := refusal(gpu.card, table):
        return reason
    if table.sizes[3] * _parts(table) < LEAST_TERMS:
        return "the sum is so short that plain arithmetic may be more accurate"
    batch, m, n, k = table.sizes
    if batch * m * n * _parts(table) < LEAST_WAVES * gpu.card.multiprocessors * _EDGE**2:
        return "the result is too small to fill the card"
    room = batch * (m * k + n * k + m * n) * table.dtype.itemsize
    # Two halves of a long sum can take turns in the workspace.
    for pieces in ([table], halves(table, max(table.k, key=lambda dim: (dim.extent > 7, dim.a)))):
        if route := one_after_another([_fastest(gpu, piece, room) for piece in pieces]):
            return route
    return "its copies would be larger than the operands and the result"


def _parts(table: Contraction) -> int:
    return 2 if table.dtype.kind == "c" else 1


def _fastest(gpu: Gpu, table: Contraction, room: float) -> Route | None:
    routes, parts = [], _parts(table)
    block = Block(_EDGE // parts, _EDGE, _DEPTH // parts, 0, 0, 0, 1)
    for swap, turned in enumerate((table, swapped(table))):
        for head in (SECTOR // table.dtype.itemsize, 1):
            tiling = tile(turned, block, head)
            if _FLAG_BYTES + sum(_packed_bytes(tiling)) < room:
                build = partial(_prepare, gpu, turned, tiling, bool(swap))
                routes.append(Route(_cycles(gpu.card, turned, tiling), build))
    return min(routes, key=lambda route: route.cycles, default=None)


def _steps(tiling: Tiling) -> int:
    return ceil_div(tiling.k.size, tiling.block.depth)


def _a_bytes(block: Block) -> int:
    return 4 * block.rows * _DEPTH


def _packed_bytes(tiling: Tiling) -> tuple[int, int]:
    (down, across), steps = tiling.counts, tiling.batch.size * _steps(tiling)
    return steps * down * _a_bytes(tiling.block), steps * across * _B_BYTES


def _cycles(card: Card, table: Contraction, tiling: Tiling) -> float:
    (batch, m, n, k), size = table.sizes, table.dtype.itemsize
    lines = [access(tiling, slot, size).lines for slot in (A, B, C)]
    packed = sum(_packed_bytes(tiling))
    packing = overlapped(
        _PACKING * memory_cycles(card, batch * (m + n) * k * size + packed),
        _PACKED_LINE * batch * k * (m * lines[A] + n * lines[B]) / card.multiprocessors,
    )
    waves = ceil_div(batch * prod(tiling.counts), card.multiprocessors)
    storing = _STORE + _STORED_LINE * tiling.block.rows * _EDGE * lines[C]
    multiplying = overlapped(
        waves * (_steps(tiling) * _STEP + storing),
        memory_cycles(card, packed + batch * m * n * size),
    )
    return 4 * LAUNCH_CYCLES + packing + multiplying


def _prepare(gpu: Gpu, table: Contraction, tiling: Tiling, swap: bool) -> Launch:
    (down, across), batch, steps = tiling.counts, tiling.batch.size, _steps(tiling)
    groups, axes = pack_groups(tiling.groups, table.dtype, table.dtype)
    fields = [number for count in (batch, down, across, steps) for number in divisor(count)]
    batch_first = any(nearest(table.batch, slot) * table.dtype.itemsize < 256 for slot in (A, B))
    fields += [tiling.along_rows(A), tiling.along_rows(B), batch_first, flags_of(table)]
    shape, size = groups + struct.pack("=12I", *fields) + axes, table.dtype.itemsize

    def launcher(name: str, grid: Grid, *signature: str) -> Any:
        code = Code.of(f"{name}.cu", name, ELEMENT=c_type(table.dtype))
        return gpu.launcher(code, grid, (*signature, f"{len(shape)}s"))

    clear = prepare_zeros(gpu, np.dtype("u4"), 0, [(1, 1)])
    pack = launcher("pieces_pack", Grid(batch * (down + across) * steps, _WORKERS), "P", "P", "3P")
    shared = 1024 + 3 * _B_BYTES + 2 * _a_bytes(tiling.block)
    grid = Grid(min(batch * down * across, gpu.card.multiprocessors), _WORKERS + 128, shared, True)
    multiply = launcher("pieces_gemm", grid, "P", "3P", f"{size}s")
    plans = (plan_box(gpu.card, table, box) for box, _ in best_boxes(gpu.card, table, splits=False))
    otherwise = box_launcher(gpu, table, next(filter(None, plans)))
    a_start, b_start, c_start = (offset * size for offset in table.offsets)
    a_bytes, b_bytes = _packed_bytes(tiling)

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
        a, b = inputs[swap].address + a_start, inputs[not swap].address + b_start
        c, alpha, flag = out.address + c_start, scalars[0].tobytes(), space.address
        places = flag, flag + _FLAG_BYTES, flag + _FLAG_BYTES + a_bytes
        clear.run(space, (), (), space)
        pack(a, b, *places, shape)
        multiply(c, *places, alpha, shape)
        otherwise(c, a, b, alpha, flag)

    detail = f"six bfloat16 products on {tiling.block} tiles"
    return Launch(run, detail, _FLAG_BYTES + a_bytes + b_bytes)
