"""Long sums of 16-bit products into float32 on Hopper, such as ``bmk,bnk->mn``.

Each sum is cut into as many parts as fill the card. The parts go to the workspace, and the blocks
that made them then add them in a fixed order, all in one launch.
"""

import secrets
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, cast

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.dense import faster_route
from tilewise.compute.cuda.contract.route import CYCLES_PER_MICROSECOND
from tilewise.compute.cuda.contract.thin import in_parts
from tilewise.compute.cuda.gpu import Gpu, Grid
from tilewise.compute.cuda.half_layout import DEPTH, EDGE, Layout, Tensor, fit_layout
from tilewise.compute.cuda.mapping import prepare_zeros
from tilewise.dtypes import is_half
from tilewise.tables import Contraction
from tilewise.tables.gemm import as_gemm

NAME = "cuda half sum"
_THREADS = 288
# By the panels of a tile. Deeper queues measure slower where blocks share what they read.
_STAGES = {1: 3, 2: 4}
_PANEL_BYTES, _SWIZZLE_BYTES = EDGE * DEPTH * 2, 1024
_LEAST_TERMS, _LEAST_INNER_TERMS, _LEAST_STEPS_PER_PART = 1024, 16, 2
# Tensor cores truncate as they add, and a wide tile has no registers left to round its sums into.
_MOST_WIDE_STEPS = 256
_PROBLEM = struct.Struct("4q12i")
_REMEMBERED_ADDRESSES = 16
# A multiprocessor's cycles for one panel: to fetch it from the L2 cache or from memory, to multiply
# by it, and to pass its sums through the workspace.
_FETCH_CYCLES, _MEMORY_CYCLES, _PRODUCT_CYCLES, _PART_CYCLES = 360, 1000, 512, 6000
_ROUNDING = 1.4  # the cost of a result in 16 bits, which takes a second pass
_WORTH_COMPARING = 20 * CYCLES_PER_MICROSECOND  # no other kernel gains on so short a run
# The random start keeps tokens apart from whatever else a workspace once held.
_tokens = count(secrets.randbits(62) | 1 << 62)


class _Split(NamedTuple):
    layout: Layout
    panels: int  # of 128 columns in a tile
    tiles_m: int
    tiles_n: int
    tiles: int
    parts: int
    cost: float
    swapped: bool = False


def prepare_half_sum(gpu: Gpu, table: Contraction, settings: Settings) -> Launch | str:
    if isinstance(split := _best_split(gpu, table), str):
        return split
    if split.parts == 1 and not isinstance(as_gemm(table), str):
        return "it is a plain GEMM that fills the card"
    cycles = split.cost * (_ROUNDING if table.rounds else 1)
    if cycles > _WORTH_COMPARING and (reason := faster_route(NAME, gpu, table, settings, cycles)):
        return reason
    if table.rounds:
        return in_parts(
            gpu,
            table,
            1,
            lambda into: _prepare(gpu, into, cast(_Split, _best_split(gpu, into)), settings),
        )
    return _prepare(gpu, table, split, settings)


def _best_split(gpu: Gpu, table: Contraction) -> _Split | str:
    if not is_half(table.dtype):
        return "the operands are not 16-bit floats"
    if gpu.card.capability != (9, 0):
        return "the card is not a Hopper"
    layout = fit_layout(table)
    if isinstance(layout, str):
        return layout
    if table.sizes[3] < _LEAST_TERMS or layout.k[0].extent < _LEAST_INNER_TERMS:
        return "the sum, or its contiguous part, is short"
    options = (_split(gpu.card, x, n) for x in (layout, layout.transposed()) for n in _STAGES)
    accurate = (x for x in options if x.panels == 1 or layout.steps <= x.parts * _MOST_WIDE_STEPS)
    split = min(accurate, key=lambda option: (option.cost, option.layout.n.c != 1))
    if max(layout.steps, split.tiles) >= 2**31:
        return "a count exceeds 32 bits"
    return split._replace(swapped=split.layout is not layout)


def _split(card: Card, layout: Layout, panels: int) -> _Split:
    tiles_m, tiles_n = -(-layout.m.extent // EDGE), -(-layout.n.extent // (panels * EDGE))
    tiles = tiles_m * tiles_n * layout.stack.extent
    parts = max(min(card.multiprocessors // tiles, layout.steps // _LEAST_STEPS_PER_PART), 1)
    # Wide tiles fetch less for each product, but leave more in the workspace.
    step = max((1 + panels) * _FETCH_CYCLES, panels * _PRODUCT_CYCLES)
    waves = -(-tiles * parts // card.multiprocessors)
    fetched = layout.stack.extent * layout.steps * (layout.m.extent + layout.n.extent) / EDGE
    cycles = max(
        waves * -(-layout.steps // parts) * step, fetched * _MEMORY_CYCLES / card.multiprocessors
    )
    return _Split(layout, panels, tiles_m, tiles_n, tiles, parts, cycles + panels * _PART_CYCLES)


def _prepare(gpu: Gpu, table: Contraction, split: _Split, settings: Settings) -> Launch:
    layout, panels, tiles_m, tiles_n, tiles, parts, _, swapped = split
    # Atomics gain only in pairs, and only where C needs no clearing or the parts are large.
    atomics_gain = layout.n.c == 1 and (table.accumulate or panels > 1)
    atomic = atomics_gain and parts > 1 and not settings.deterministic
    problem = _PROBLEM.pack(
        *(table.offsets[2], layout.m.c, layout.n.c, layout.stack.c),
        *(layout.m.extent, layout.n.extent, tiles_m, tiles_n, tiles, parts),
        *(-(-layout.k[0].extent // DEPTH), layout.k[1].extent, layout.steps),
        *(layout.a.extents[-1] > 1, layout.b.extents[-1] > 1, table.accumulate),
    )
    stages, meets = _STAGES[panels], parts > 1 and not atomic
    code = Code.of(
        "half_sum.cu",
        "half_sum",
        ELEMENT=c_type(table.dtype),
        PANELS=panels,
        STAGES=stages,
        SPLIT=meets,
        ATOMIC=atomic,
        A_ALONG_M=layout.a.along_rows,
        B_ALONG_N=layout.b.along_rows,
    )
    shared = stages * (1 + panels) * _PANEL_BYTES + _SWIZZLE_BYTES
    grid = Grid(tiles * parts, _THREADS, shared, together=meets)
    launch = gpu.launcher(code, grid, ("128s", "128s", f"{_PROBLEM.size}s", "P", "P", "f", "Q"))
    clear = _clearing(gpu, table) if atomic and not table.accumulate else None
    map_a, map_b = (
        lru_cache(_REMEMBERED_ADDRESSES)(partial(_tensor_map, tensor))
        for tensor in (layout.a, layout.b)
    )

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], spare: Buffer) -> None:
        a, b = inputs[::-1] if swapped else inputs
        if (a.address | b.address) % 16:
            a, b = _aligned(gpu, a, layout.a), _aligned(gpu, b, layout.b)
        if clear:
            clear.run(out, (), (), spare)
        maps = map_a(a.address), map_b(b.address)
        launch(*maps, problem, out.address, spare.address, scalars[0], next(_tokens))

    detail = f"wgmma on {EDGE}×{panels * EDGE} tiles, each sum in {parts} parts"
    detail += ", added by atomics" if atomic else ""
    part_bytes = panels * EDGE * EDGE * 4 + 8  # its sums and its flag
    return Launch(run, detail, workspace=tiles * parts * part_bytes if meets else 0)


def _clearing(gpu: Gpu, table: Contraction) -> Launch:
    axes = [(dim.extent, dim.c) for dim in (*table.batch, *table.m, *table.n)]
    return prepare_zeros(gpu, table.out_dtype, table.offsets[2], axes)


def _tensor_map(tensor: Tensor, address: int) -> bytes:
    strides = [2 * stride for stride in tensor.strides[1:]]
    return driver.tensor_map(address + 2 * tensor.offset, tensor.extents, strides, tensor.box)


def _aligned(gpu: Gpu, buffer: Buffer, tensor: Tensor) -> Buffer:
    """``buffer``, or a copy of it if another library put it where bulk copies cannot start."""
    if buffer.address % 16 == 0:
        return buffer
    return gpu.duplicate(buffer.part(0, 2 * (tensor.offset + tensor.span)))
