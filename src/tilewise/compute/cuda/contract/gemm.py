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
from tilewise.dtypes import COMPLEX128, FLOAT64, DType, is_half
from tilewise.tables import Contraction
from tilewise.tables.gemm import Gemm, as_gemm

_TF32_SPEED_UP = 6
_SLOWDOWN = {"float32": 1.25, "complex64": 1.1}  # of its kernels, against the peak
_TILE = 32  # its smallest, which costs _TILE_CYCLES however little is in it
_TILE_CYCLES = 800
_CALL_CYCLES = 30_000  # that the host takes over a call


def gemm_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := cublas.refusal(gpu.card, table.dtype):
        return reason
    gemm = _find_gemm(table)
    if isinstance(gemm, str):
        return gemm

    def build() -> Launch:
        multiply = cublas.bind(gpu, gemm, table.dtype, table.accumulate, settings)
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
    edge = 2 * _TILE if dtype == COMPLEX128 and max(gemm.m, gemm.n) > _TILE else _TILE
    terms = gemm.batch * round_up(gemm.m, edge) * round_up(gemm.n, edge) * (gemm.k + 16)
    tiles = gemm.batch * ceil_div(gemm.m, _TILE) * ceil_div(gemm.n, _TILE)
    if min(gemm.m, gemm.n) == 1:  # it has kernels for vectors
        terms, tiles = 0, gemm.batch
    busy = overlapped(
        terms / (rate * card.multiprocessors),
        tiles * _TILE_CYCLES / card.multiprocessors,
        1.05 * memory_cycles(card, table.traffic),
    )
    if terms and gemm.batch > 1:
        busy *= 1.1
    return LAUNCH_CYCLES + overlapped(
        busy * _misalignment(gemm, dtype) if terms else busy, _CALL_CYCLES
    )


def _misalignment(gemm: Gemm, dtype: DType) -> float:
    """The slowdown of the tensor-core kernels that cannot copy 16 bytes at a time."""
    if dtype != FLOAT64 and not is_half(dtype):
        return 1
    wide = WIDE_BYTES // dtype.itemsize
    if gemm.left.leading % wide or gemm.right.leading % wide:
        return 1.44 if dtype == FLOAT64 else 4
    return 1.25 if (gemm.m | gemm.n | gemm.k) % 2 else 1
