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
    memory_cycles,
    overlapped,
    round_up,
    terms_per_cycle,
)
from tilewise.compute.cuda.gpu import Gpu
from tilewise.dtypes import HALVES
from tilewise.tables import Contraction
from tilewise.tables.gemm import Gemm, as_gemm

_TF32_SPEED_UP = 6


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
    rate = terms_per_cycle(card, table.dtype, vendor=True)
    if cublas.uses_tf32(card, table.dtype, settings):
        rate *= _TF32_SPEED_UP
    leading = (gemm.left.leading, gemm.right.leading)
    if table.dtype in HALVES and any(size * table.dtype.itemsize % WIDE_BYTES for size in leading):
        rate /= 4
    terms = gemm.batch * round_up(gemm.m, 32) * round_up(gemm.n, 32) * (gemm.k + 16)
    arithmetic = terms / (rate * card.multiprocessors)
    return LAUNCH_CYCLES + overlapped(arithmetic, 1.2 * memory_cycles(card, table.traffic))
