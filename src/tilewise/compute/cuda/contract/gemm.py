"""Contractions that cuBLAS can take as they lie in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract import cublas
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    WIDE_BYTES,
    Route,
    ceil_div,
    memory_cycles,
    overlapped,
    round_up,
    terms_per_cycle,
)
from tilewise.compute.cuda.gpu import Gpu
from tilewise.dtypes import COMPLEX128, FLOAT32, FLOAT64, is_half
from tilewise.tables import Contraction
from tilewise.tables.gemm import Gemm, as_gemm

_TF32_SPEED_UP = 6
# Of its kernels, against the peak.
_SLOWDOWN = {"float32": 1.25, "complex64": 1.1, "float16": 1.4, "bfloat16": 1.4}
_TILE = 32  # its smallest, which costs _TILE_CYCLES however little is in it
_TILE_CYCLES = 800
_LONE_TILE = 64 * 64  # what a tile costs for each term where there are too few to fill the card
_CALL_CYCLES = 30_000  # that the host takes over a call
_EXTRA_CYCLES = 14_000  # by which a call outlasts its work, more than one of our kernels does


def gemm_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := cublas.refusal(gpu.card, table.dtype):
        return reason
    gemm = _find_gemm(table)
    if isinstance(gemm, str):
        return gemm

    def build() -> Launch:
        multiply = cublas.bind(gpu, gemm, table, settings)
        a_start, b_start = (offset * table.dtype.itemsize for offset in table.offsets[:2])
        c_start = table.offsets[2] * table.out_dtype.itemsize

        def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], _: Buffer) -> None:
            a, b = inputs[0].address + a_start, inputs[1].address + b_start
            multiply(out.address + c_start, a, b, scalars[0])

        detail = f"{gemm.m}×{gemm.n}×{gemm.k} {gemm.left.trans}{gemm.right.trans}"
        detail += f", {gemm.batch} in a batch" * (gemm.batch > 1)
        return Launch(run, detail + ", TF32" * cublas.uses_tf32(gpu.card, table.dtype, settings))

    return Route(_cycles(gpu.card, table, gemm, settings), build)


def _find_gemm(table: Contraction) -> Gemm | str:
    """A free index that fuses with no other can serve as the batch, if there is none."""
    gemm = as_gemm(table)
    if isinstance(gemm, str) and not table.batch:
        looped = [replace(table, batch=table.m[:1], m=table.m[1:])] * (len(table.m) == 2)
        looped += [replace(table, batch=table.n[:1], n=table.n[1:])] * (len(table.n) == 2)
        return next((g for g in map(as_gemm, looped) if isinstance(g, Gemm)), gemm)
    return gemm


def _cycles(card: Card, table: Contraction, gemm: Gemm, settings: Settings) -> float:
    dtype = table.dtype
    rate = terms_per_cycle(card, dtype, vendor=True) / _SLOWDOWN.get(dtype.name, 1)
    if cublas.uses_tf32(card, dtype, settings):
        rate *= _TF32_SPEED_UP
    edge = 2 * _TILE if is_half(dtype) else _TILE
    if is_half(dtype) and gemm.batch > 1 and not table.batch:  # each reads all of one operand again
        edge *= 2
    depth = gemm.k + (48 if dtype == COMPLEX128 else 16)  # storing a tile costs as some more terms
    terms = gemm.batch * round_up(gemm.m, edge) * round_up(gemm.n, edge) * depth
    tiles = gemm.batch * ceil_div(gemm.m, edge) * ceil_div(gemm.n, edge)
    if min(gemm.m, gemm.n) == 1:  # it has kernels for vectors
        terms, tiles = 0, gemm.batch
    arithmetic, memory = _misalignment(gemm, table) if terms else (1, 1)
    busy = overlapped(
        arithmetic * terms / (rate * card.multiprocessors),
        memory * tiles * _TILE_CYCLES / card.multiprocessors,
        memory * 1.05 * memory_cycles(card, table.traffic),
    )
    if terms and gemm.batch > 1:  # it then never splits a sum
        busy *= 1.27 if dtype == FLOAT32 else 1.1
        busy = overlapped(busy, gemm.k * arithmetic * _LONE_TILE / rate)
    return LAUNCH_CYCLES + _EXTRA_CYCLES + overlapped(busy, _CALL_CYCLES)


def _misalignment(gemm: Gemm, table: Contraction) -> tuple[float, float]:
    """Slowdowns of arithmetic and of memory in kernels that cannot copy 16 bytes at a time."""
    wide = WIDE_BYTES // table.dtype.itemsize
    steps = [gemm.left.leading, gemm.right.leading]
    if is_half(table.dtype):
        # Here the contiguous extents count too.
        steps += [gemm.left.batch_stride, gemm.m if gemm.left.trans == "N" else gemm.k]
        steps += [gemm.right.batch_stride, gemm.k if gemm.right.trans == "N" else gemm.n]
        steps += [x * (2 - table.rounds) for x in (gemm.m, gemm.c_leading, gemm.c_batch_stride)]
        return (5, 2) if any(step % wide for step in steps) else (1, 1)
    if table.dtype != FLOAT64:
        return 1, 1
    if any(step % wide for step in steps):
        return 1.44, 1.44
    return (1.25, 1.25) if (gemm.m | gemm.n | gemm.k) % 2 else (1, 1)
