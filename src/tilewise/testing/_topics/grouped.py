"""Every kernel for lists of tile products, against NumPy."""

from itertools import product
from typing import Any

import numpy as np
import pytest

from tilewise.dtypes import TUNED, DType
from tilewise.testing._cases import grouped
from tilewise.testing._check import Boxes, check, check_sums
from tilewise.testing._choice import Types, large
from tilewise.testing._data import FLOATS, SUPPORTED, Shape, generator, pick, seeds
from tilewise.testing._layouts import EDGES, TILE_STYLES

# Tile edges of the rows, the summed axis and the columns, and the share of tiles stored.
LARGE: dict[str, tuple[Shape, Shape, Shape, float]] = {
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
def test_every_type(device: str, dtype: DType) -> None:
    rng = generator("types", dtype)
    for style in ("packed", "ragged"):
        check_sums(device, grouped(rng, dtype, [5, 17, 1], [8, 1, 19], [3, 33], style), rng)


@large
@pytest.mark.parametrize("dtype", TUNED, ids=str)
@pytest.mark.parametrize("edge", [4, 8, 16, 32, 64, 128])
def test_even_tiles(device: str, dtype: DType, edge: int) -> None:
    rng = generator("even", dtype, edge)
    edges = [edge] * (4 if edge < 64 else 2)
    check_sums(device, grouped(rng, dtype, edges, edges, edges, "packed"), rng)
    check(device, grouped(rng, dtype, edges, edges, [*edges, edge - 1], "permuted"), rng)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_conjugation_and_accumulation(device: str, dtype: str) -> None:
    rng = generator("flags", dtype)
    for conj_a, conj_b, accumulate in product((False, True), repeat=3):
        flags: dict[str, Any] = {"conj_a": conj_a, "conj_b": conj_b, "accumulate": accumulate}
        style = pick(rng, ("packed", "permuted"))
        check(device, grouped(rng, dtype, [8, 13], [16, 5], [24, 7], style, **flags), rng)


@pytest.mark.parametrize("seed", seeds(36))
def test_random(device: str, types: Types, seed: int) -> None:
    rng = generator("random", seed)
    dtype = types.pick(rng, FLOATS if seed % 5 else SUPPORTED)
    sizes = pick(rng, (EDGES[:5], EDGES[:12], EDGES))
    rows, depths, columns = ([pick(rng, sizes) for _ in range(rng.integers(1, 6))] for _ in "mkn")
    batches = pick(rng, ((1,), (1,), (3,), (2, 1, 5)))
    style, fill = TILE_STYLES[seed % 6], pick(rng, (0.3, 0.6, 1))
    case = grouped(rng, dtype, rows, depths, columns, style, batches=batches, fill=fill)
    check_sums(device, case, rng)


@large
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(device: str, types: Types, name: str, seed: int) -> None:
    rng = generator("large", name, seed)
    edges, fill = LARGE[name][:3], LARGE[name][3]
    check_sums(
        device, grouped(rng, types.in_turn(seed + 1, FLOATS), *edges, "packed", fill=fill), rng
    )
    case = grouped(rng, types.pick(rng, FLOATS), *edges, pick(rng, TILE_STYLES), fill=fill)
    check(device, case, rng)


@large
@pytest.mark.parametrize("edge", [1, 3])
@pytest.mark.parametrize("style", ["packed", "permuted"])
def test_long_batches(device: str, types: Types, edge: int, style: str) -> None:
    rng = generator("batches", edge, style)
    edges = [edge, 1]
    case = grouped(rng, types.real, edges, edges, edges, style, batches=(70_001 // edge**3, 2))
    check(device, case, rng)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_reach_their_own_outputs_only(device: str, dtype: DType) -> None:
    def edit(_: Boxes, a: Boxes, b: Boxes) -> None:
        a[0][0, -1, -1], a[-1][0, 0, 0], b[-1][0, -1, -1] = np.inf, np.nan, -np.inf

    rng = generator("special", dtype)
    for edges in ([5, 9, 3], [8] * 4):
        check(device, grouped(rng, dtype, edges, edges, edges, "packed"), rng, edit=edit)


@pytest.mark.parametrize("settings", [{"deterministic": False}, {"tf32": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float32"])
def test_relaxed_settings_keep_exact_sums_exact(
    device: str, dtype: str, settings: dict[str, Any]
) -> None:
    rng = generator("relaxed", settings)
    for accumulate in (False, True):
        case = grouped(rng, dtype, [32], [64] * 40, [32, 9], "packed", accumulate=accumulate)
        check(device, case, rng, **settings)
