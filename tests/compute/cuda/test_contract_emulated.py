"""The source of the newer contraction kernels, run on the host against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from support.box_cases import (
    best_launches,
    grouped_panels_launch,
    panels_launch,
    pieces_launch,
    random_case,
    random_launch,
)
from support.cuda_offline import H100
from support.emulated_cuda import EmulatedGpu
from tilewise.compute.backend import Settings
from tilewise.compute.cuda.contract import blocks
from tilewise.compute.cuda.contract.box_shapes import Warp
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.dtypes import FLOAT64
from tilewise.testing._cases import contraction, grouped
from tilewise.testing._check import Trial
from tilewise.testing._data import fractions, generator, seeds, whole_numbers
from tilewise.testing._layouts import TILE_STYLES


@pytest.fixture
def gpu():
    """With two multiprocessors, so that each takes many jobs."""
    return EmulatedGpu(replace(H100, multiprocessors=2))


def check(gpu, case, rng, launch):
    trial = Trial(case, rng, whole_numbers, exact=True)
    for shifts in ((0,), (1, 0, 3)):
        trial.run(gpu, launch, launch.detail, shifts)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize(
    ("dtype", "warp", "flags"),
    [
        ("float64", Warp(32, 16), {}),
        ("complex64", Warp(8, 16, 4), {}),
        ("bfloat16", Warp(64, 8), {"rounds": True, "accumulate": False}),
    ],
    ids=["float64", "complex64", "bfloat16"],
)
def test_any_box(gpu, dtype, warp, flags, seed):
    rng = generator("any box", dtype, seed)
    case = random_case(rng, dtype, 30, **flags)
    check(gpu, case, rng, random_launch(gpu, rng, case.table, warp))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "complex128", "bfloat16"])
def test_any_panels(gpu, dtype, seed):
    rng = generator("any panels", dtype, seed)
    flags = {"rounds": True, "accumulate": False} if dtype == "bfloat16" and seed % 3 else {}
    case = random_case(rng, dtype, 300 if dtype == "bfloat16" else 100, **flags)
    check(gpu, case, rng, panels_launch(gpu, rng, case.table))


@pytest.mark.slow
@pytest.mark.parametrize("style", TILE_STYLES)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "bfloat16"])
def test_grouped_panels(gpu, dtype, style):
    rng = generator("grouped panels", dtype, style)
    case = grouped(rng, dtype, [5, 133, 1], [3, 70, 16], [13, 140], style, batches=(1, 2))
    check(gpu, case, rng, grouped_panels_launch(gpu, case.table))


@pytest.mark.parametrize("seed", seeds(2))
def test_the_best_box(gpu, seed):
    rng = generator("best box", seed)
    case = random_case(rng, "float32", 70)
    check(gpu, case, rng, *best_launches(gpu, case.table, 1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_product_in_pieces_and_what_stands_in_for_it(gpu, dtype):
    rng = generator("pieces", dtype)
    case = contraction(rng, dtype, "akb,kj->jba", (3, 45, 9, 70))
    launch = pieces_launch(gpu, case.table)
    Trial(case, rng, fractions, exact=False).run(gpu, launch, launch.detail)

    def spoil(_, a, b):
        a[0][0, 0, 0], b[0][1, 1] = np.inf, np.nan

    Trial(case, rng, fractions, exact=False, edit=spoil).run(gpu, launch, launch.detail, (1, 0, 3))


@pytest.mark.parametrize("style", ["packed", "permuted", "ragged"])
def test_a_warp_for_each_small_tile(gpu, style):
    rng = generator("unstaged", style)
    kind = next(block for block in blocks.grouped_menu(H100, FLOAT64) if block.loads)
    for case in (
        grouped(rng, FLOAT64, [5, 23, 40], [5, 13, 23], [13, 33], style, batches=(1, 2)),
        grouped(rng, FLOAT64, [8, 4], [4, 20] * 20 + [700], [12], style, fill=1),
    ):
        check(gpu, case, rng, prepare_grouped(gpu, case.table, Settings(), kinds=(kind,)))
