"""Every kernel for lists of tile products, on every back end, against NumPy."""

from itertools import product

import numpy as np
import pytest

from compute_cases import EDGES, STYLES, grouped
from compute_check import HALVES, SUPPORTED, check, check_sums, generator, pick, seeds
from tilewise.dtypes import TUNED

FLOATS = (*TUNED, *HALVES)
TILE_STYLES = (*STYLES, "ragged", "windows")

# Tile edges of the rows, the summed axis and the columns, and the share of tiles stored.
LARGE = {
    "many small tiles": ([8] * 20, [8] * 20, [8] * 20, 0.25),
    "single elements": ([1] * 12, [1] * 30, [1] * 12, 0.3),
    "few large tiles": ([130, 257], [300, 65], [140, 129], 0.9),
    "one large among small": ([2, 200, 1, 5], [3, 1, 270], [7, 190, 2], 1),
    "long list into one tile": ([9], [1, 16, 7, 40] * 150, [11], 1),
    "deep tiles into small ones": ([3, 4], [9000, 4097], [5], 1),
    "tall": ([2500, 3], [6, 11], [9, 2], 1),
    "wide": ([4, 7], [12, 5], [2500, 30], 1),
    "outer products": ([70, 33], [1], [65, 128], 1),
    "matrix by vector": ([64, 100, 31], [128, 50, 77], [1], 0.8),
}


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_every_type(device, dtype):
    rng = generator("types", dtype)
    for style in ("packed", "ragged"):
        check_sums(device, grouped(rng, dtype, [5, 17, 1], [8, 1, 19], [3, 33], style), rng)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
@pytest.mark.parametrize("edge", [4, 8, 16, 32, 64, 128])
def test_even_tiles(tuned_device, dtype, edge):
    rng = generator("even", dtype, edge)
    edges = [edge] * (4 if edge < 64 else 2)
    check_sums(tuned_device, grouped(rng, dtype, edges, edges, edges, "packed"), rng)
    check(tuned_device, grouped(rng, dtype, edges, edges, [*edges, edge - 1], "permuted"), rng)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_conjugation_and_accumulation(device, dtype):
    rng = generator("flags", dtype)
    for conj_a, conj_b, accumulate in product((False, True), repeat=3):
        flags = {"conj_a": conj_a, "conj_b": conj_b, "accumulate": accumulate}
        style = pick(rng, ("packed", "permuted"))
        check(device, grouped(rng, dtype, [8, 13], [16, 5], [24, 7], style, **flags), rng)


@pytest.mark.parametrize("seed", seeds(36))
def test_random(device, seed):
    rng = generator("random", seed)
    dtype = pick(rng, FLOATS if seed % 5 else SUPPORTED)
    sizes = pick(rng, (EDGES[:5], EDGES[:12], EDGES))
    rows, depths, columns = ([pick(rng, sizes) for _ in range(rng.integers(1, 6))] for _ in "mkn")
    batches = pick(rng, ((1,), (1,), (3,), (2, 1, 5)))
    style, fill = TILE_STYLES[seed % 6], pick(rng, (0.3, 0.6, 1))
    case = grouped(rng, dtype, rows, depths, columns, style, batches=batches, fill=fill)
    check_sums(device, case, rng)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(tuned_device, name, seed):
    rng = generator("large", name, seed)
    *edges, fill = LARGE[name]
    check_sums(tuned_device, grouped(rng, FLOATS[(seed + 1) % 6], *edges, "packed", fill=fill), rng)
    check(
        tuned_device,
        grouped(rng, pick(rng, FLOATS), *edges, pick(rng, TILE_STYLES), fill=fill),
        rng,
    )


@pytest.mark.parametrize("edge", [1, 3])
@pytest.mark.parametrize("style", ["packed", "permuted"])
def test_long_batches(tuned_device, edge, style):
    rng = generator("batches", edge, style)
    edges = [edge, 1]
    case = grouped(rng, "float64", edges, edges, edges, style, batches=(70_001 // edge**3, 2))
    check(tuned_device, case, rng)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_reach_their_own_outputs_only(device, dtype):
    def edit(_, a, b):
        a[0][0, -1, -1], a[-1][0, 0, 0], b[-1][0, -1, -1] = np.inf, np.nan, -np.inf

    rng = generator("special", dtype)
    for edges in ([5, 9, 3], [8] * 4):
        check(device, grouped(rng, dtype, edges, edges, edges, "packed"), rng, edit=edit)


@pytest.mark.parametrize("settings", [{"deterministic": False}, {"tf32": True}], ids=str)
def test_relaxed_settings_keep_exact_sums_exact(device, settings):
    rng = generator("relaxed", settings)
    for accumulate in (False, True):
        case = grouped(rng, "float32", [32], [64] * 40, [32, 9], "packed", accumulate=accumulate)
        check(device, case, rng, **settings)
