"""The kernel for contractions without reuse, which also adds up the parts of split sums."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.contract.indexing import (
    A,
    B,
    C,
    Group,
    divisor,
    nearest,
    overfetch,
    pack_groups,
    run_of,
    walk,
)
from tilewise.compute.cuda.contract.route import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_CYCLES,
    SECTOR,
    Route,
    ceil_div,
    element_macro,
    flags_of,
    memory_cycles,
    overlapped,
    round_up,
    terms_per_cycle,
)
from tilewise.compute.cuda.gpu import Gpu, Grid
from tilewise.dtypes import DType
from tilewise.tables import Contraction, Dim

_THREAD_BITS = 8
_THREADS = 1 << _THREAD_BITS
_BUSY_THREADS = 2048  # on a multiprocessor
_TERMS_AT_ONCE = 8
_OFF_PEAK = 1.5  # its slowdown where arithmetic is the limit, which is greater than any block's


class _Layout(NamedTuple):
    out: Group
    k: Group
    lane_bits: int  # log2 of the threads that share an element
    along_k: bool  # whether those threads are neighbours
    parts: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.out.size, _THREADS >> self.lane_bits)

    @property
    def part_terms(self) -> int:
        return round_up(ceil_div(self.k.size, self.parts), _TERMS_AT_ONCE << self.lane_bits)


def thin_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route:
    layout = _lay_out(gpu.card, table, most_parts(table))

    def prepare(into: Contraction) -> Launch:
        launch = _launcher(
            gpu, into, layout._replace(out=_walk_outputs(into)), True, into.out_dtype
        )
        return as_launch(into, launch, f"{1 << layout.lane_bits} threads an element")

    build = partial(in_parts, gpu, table, layout.parts, prepare)
    return Route(_cycles(gpu.card, table, layout), build)


# launch(c, a, b, alpha), with the addresses of the three tensors' first elements.
Launcher = Callable[[int, int, int, bytes], None]


def most_parts(table: Contraction) -> int:
    """How far a sum may be split before its parts outgrow the operands."""
    _, m, n, k = table.sizes
    return max(1, (m + n) * k * table.dtype.itemsize // (m * n * table.sum_dtype.itemsize))


def adding_cycles(card: Card, table: Contraction, parts: int) -> float:
    nbytes = parts * prod(table.sizes[:3]) * table.sum_dtype.itemsize
    return LAUNCH_CYCLES + 2 * memory_cycles(card, nbytes) if parts > 1 or table.rounds else 0.0


def as_launch(table: Contraction, launch: Launcher, detail: str, swap: bool = False) -> Launch:
    """``swap`` says that the table's A is the second input."""
    a_start, b_start = (offset * table.dtype.itemsize for offset in table.offsets[:2])
    c_start = table.offsets[C] * table.out_dtype.itemsize

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], _: Buffer) -> None:
        a, b = inputs[swap].address + a_start, inputs[not swap].address + b_start
        launch(out.address + c_start, a, b, scalars[0].tobytes())

    return Launch(run, detail)


def _compact_strides(table: Contraction) -> tuple[dict[Dim, int], int]:
    strides, size = {}, 1
    for dim in sorted(table.batch + table.m + table.n, key=lambda dim: abs(dim.c)):
        strides[dim], size = size, size * dim.extent
    return strides, size


def into_parts(table: Contraction) -> Contraction:
    """The product that writes one compact part."""
    strides, offsets = _compact_strides(table)[0], (table.offsets[A], table.offsets[B], 0)
    batch, m, n = (
        tuple(dim._replace(c=strides[dim]) for dim in dims)
        for dims in (table.batch, table.m, table.n)
    )
    return replace(table, batch=batch, m=m, n=n, offsets=offsets, accumulate=False, rounds=False)


def in_parts(
    gpu: Gpu,
    table: Contraction,
    parts: int,
    prepare: Callable[[Contraction], Launch],
    can_round: bool = False,
) -> Launch:
    """Run a kernel straight into C, or into compact parts that are then added in a fixed order.

    Unless the kernel ``can_round`` its sums to 16 bits, the adding does that too.
    """
    if parts == 1 and (can_round or not table.rounds):
        return prepare(table)
    multiply, (compact, size) = prepare(into_parts(table)), _compact_strides(table)
    outputs = tuple(Dim(dim.extent, stride, 0, dim.c) for dim, stride in compact.items())
    over, sums = (Dim(parts, size, 0, 0),), table.sum_dtype
    total = Contraction(sums, False, False, table.accumulate, (), outputs, (), over, (0, 0, 0))
    add = _launcher(gpu, total, _lay_out(gpu.card, total, 1), False, table.out_dtype)
    one, c_start = [sums.type(1)], table.offsets[C] * table.out_dtype.itemsize
    end = round_up(parts * size * sums.itemsize, 256 if multiply.workspace else 1)

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
        rest = space.part(end, multiply.workspace) if multiply.workspace else space
        multiply.run(space, inputs, one, rest)
        add(out.address + c_start, space.address, 0, scalars[0].tobytes())

    detail = multiply.detail + (f", sum in {parts} parts" if parts > 1 else ", then rounded")
    return Launch(run, detail, end + multiply.workspace, multiply.nbytes)


def _larger(table: Contraction) -> int:
    _, m, n, _ = table.sizes
    return A if m >= n else B


def _walk_outputs(table: Contraction) -> Group:
    """Follow the larger operand where it is contiguous along an output index, and otherwise C."""
    dims, larger = table.batch + table.m + table.n, _larger(table)
    _, m, n, k = table.sizes
    if nearest(dims, larger) > nearest(table.k, larger):
        return walk(dims, C)
    head = max(1, SECTOR // table.dtype.itemsize)
    if k >= 4 * min(m, n) and min(m, n) == 1:
        return walk(dims, larger)
    return walk(dims, C, larger, head)


def _lay_out(card: Card, table: Contraction, most: int) -> _Layout:
    larger = _larger(table)
    out, k = _walk_outputs(table), walk(table.k, larger)
    along_k = nearest(table.k, larger) < nearest(table.batch + table.m + table.n, larger)
    spare = card.multiprocessors * _BUSY_THREADS // out.size  # threads to be had for each element
    useful = ceil_div(k.size, _TERMS_AT_ONCE)
    if along_k:
        lanes = min(useful, max(32, spare), _THREADS)
    else:
        lanes = min(useful, max(1, spare), _THREADS // min(32, out.size))
    lane_bits = lanes.bit_length() - 1
    parts = max(1, min(spare >> lane_bits, useful >> lane_bits + 2, most))
    layout = _Layout(out, k, lane_bits, along_k, parts)
    return layout._replace(parts=ceil_div(k.size, layout.part_terms))


def _cycles(card: Card, table: Contraction, layout: _Layout) -> float:
    lanes, size = 1 << layout.lane_bits, table.dtype.itemsize
    in_warp = min(lanes, 32) if layout.along_k else max(1, lanes // 8)
    box = layout.out.box(32 // in_warp) + layout.k.box(in_warp)
    # A warp's load takes a cycle for each line that it touches.
    lines = 0.0
    for slot in (A, B):
        run = run_of(box, slot)
        distinct = prod(axis.extent for axis in box if axis.strides[slot])
        lines += max(1.0, distinct / run * ceil_div(run * size, 128))
    per_term = max(
        lines,
        8.0 + 4 * len(layout.k.axes),
        _OFF_PEAK * 32 / terms_per_cycle(card, table.dtype, False),
    )
    per_thread = 70.0 + 8 * len(layout.out.axes) + 4 * layout.lane_bits
    warps = layout.blocks * layout.parts * _THREADS / 32
    issue = (
        layout.out.size * layout.k.size / 32 * per_term + warps * per_thread
    ) / card.multiprocessors

    box = layout.out.box(_THREADS // lanes) + layout.k.box(layout.part_terms)
    fetched = sum(
        prod(axis.extent for axis in box if axis.strides[slot])
        * overfetch(run_of(box, slot), size, aligned=True)
        for slot in (A, B, C)
    )
    cache = fetched * size * layout.blocks * layout.parts / card.multiprocessors
    latency = 700.0 * layout.part_terms / (lanes * _TERMS_AT_ONCE)
    busy = overlapped(
        issue, cache / L2_BYTES_PER_CYCLE, memory_cycles(card, table.traffic), latency
    )
    return LAUNCH_CYCLES + busy + adding_cycles(card, table, layout.parts)


def _launcher(
    gpu: Gpu, table: Contraction, layout: _Layout, product: bool, stored: DType
) -> Launcher:
    groups, axes = pack_groups((layout.out, layout.k), table.dtype, stored)
    part_bytes = prod(table.sizes[:3]) * table.out_dtype.itemsize
    lane_shift = 0 if layout.along_k else _THREAD_BITS - layout.lane_bits
    fields = (layout.part_terms, layout.lane_bits, lane_shift, flags_of(table))
    shape = groups + struct.pack("=2Iq4I", *divisor(layout.blocks), part_bytes, *fields) + axes
    types = {"ELEMENT": element_macro(table.dtype), "STORED": element_macro(stored)}
    code = Code.of("contract_thin.cu", "contract_thin", PRODUCT=product, **types)
    early = not product and gpu.card.capability >= (9, 0)
    grid = Grid(layout.blocks * layout.parts, _THREADS, early=early)
    signature = ("P", "P", "P", f"{table.out_dtype.itemsize}s", f"{len(shape)}s")
    launch = gpu.launcher(code, grid, signature)
    return lambda c, a, b, alpha: launch(c, a, b, alpha, shape)
