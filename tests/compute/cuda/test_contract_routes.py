"""Every route and every block on a card, whichever of them the cost model would choose."""

import numpy as np
import pytest

from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda.contract import blocks, bundles, jobs, large_tiles, slices
from tilewise.compute.cuda.contract.dense import ROUTES
from tilewise.compute.cuda.contract.direct import direct_routes
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT64, TUNED, supported
from tilewise.testing._cases import contraction, grouped, random_contraction
from tilewise.testing._check import Trial, check_sums
from tilewise.testing._data import fractions, generator, pick, seeds, whole_numbers
from tilewise.testing._layouts import EDGES, STYLES, TILE_STYLES

# Extents are in the alphabetical order of the indices.
SHAPES = {
    "wide copies along k": ("ik,jk->ij", (132, 76, 40)),
    "wide copies along rows": ("ki,kj->ji", (140, 84, 28)),
    "head in the rows": ("akb,kj->jba", (12, 24, 20, 9)),
    "padded head": ("akb,jk->jba", (7, 23, 9, 17)),
    "heads on both sides": ("akb,ckd->badc", (6, 16, 8, 12, 5)),
    "head in the sum": ("ikl,jlk->ij", (18, 11, 23, 31)),
    "long leading index": ("ab,->ba", (1031, 15)),
    "long sum": ("bik,bkj->bij", (2, 9, 10, 1501)),
}


def check_launches(backend, case, rng, launches):
    exact = Trial(case, rng, whole_numbers, exact=True)
    rounded = case.out.dtype.kind in "fc" and Trial(case, rng, fractions, exact=False)
    for launch in launches:
        exact.run(backend, launch, launch.detail, pick(rng, ((1, 0, 3), (0, 1, 2))))
        (rounded or exact).run(backend, launch, launch.detail)


def check_every_route(backend, case, rng):
    routes = [route(backend, case.table, Settings()) for route in ROUTES.values()]
    routes += direct_routes(backend, case.table).values()
    check_launches(backend, case, rng, (r.build() for r in routes if not isinstance(r, str)))


@pytest.mark.parametrize("dtype", [*TUNED, "float16", "bfloat16", "bool", "int8", "int64"], ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_every_route_of_each_way_of_walking(cuda, name, dtype):
    rng = generator("routes", name, dtype)
    check_every_route(get_backend(cuda), contraction(rng, dtype, *SHAPES[name]), rng)


@pytest.mark.parametrize("seed", seeds(24))
def test_every_route_at_random(cuda, seed):
    rng = generator("routes", seed)
    most = (4, *rng.permutation([200, 80, 40]))
    case = random_contraction(rng, pick(rng, TUNED if seed % 3 else supported()), most)
    check_every_route(get_backend(cuda), case, rng)


@pytest.mark.parametrize("dtype", [*TUNED, "bfloat16", "bool", "int16"], ids=str)
@pytest.mark.parametrize("style", ["packed", "permuted", "ragged"])
def test_every_kind_of_grouped_job(cuda, dtype, style):
    rng, backend = generator("jobs", dtype, style), get_backend(cuda)
    edges = (4, 12, 68, 136) if style != "ragged" else EDGES
    shapes = ([pick(rng, edges) for _ in range(2)] for _ in "mkn")
    cases = [
        grouped(rng, dtype, *shapes, style, batches=(1, 2)),
        grouped(rng, dtype, [8, 4], [4, 20] * 20 + [700], [12], style, fill=1),
        grouped(rng, dtype, [3, 8] * 17, [5, 40], [6, 2] * 17, style, fill=0.8),  # many waves
    ]
    for kind in (*blocks.grouped_menu(backend.card, np.dtype(dtype)), None):
        for case in cases:
            launch = prepare_grouped(backend, case.table, Settings(), kinds=(kind,))
            check_launches(backend, case, rng, [launch])


@pytest.mark.parametrize("seed", seeds(12))
def test_bundles(cuda, monkeypatch, seed):
    rng, backend, style = generator("bundles", seed), get_backend(cuda), TILE_STYLES[seed % 6]
    monkeypatch.setattr(bundles, "LEAST_WAVES", 0)
    monkeypatch.setattr(bundles, "LEAST_FILL", 0)
    monkeypatch.setattr(jobs, "LEAST_STEPS", 10**6)  # so that long sums stay whole
    for kind in blocks.grouped_menu(backend.card, FLOAT64):
        if not blocks.bundling(kind, FLOAT64):
            continue
        edges = (kind.rows, kind.rows - 2, 1, 17, kind.rows + 1) if seed % 4 else (kind.rows,)
        few = ([pick(rng, edges) for _ in range(4)] for _ in "mkn")
        for case in (
            grouped(rng, FLOAT64, *([kind.rows, *each] for each in few), style, batches=(1, 2)),
            grouped(rng, FLOAT64, [4] * 3, [5, 40] * 50, [6] * 9, style, fill=0.9),
            grouped(rng, FLOAT64, [3, 2] * 33, [5, 40, 2], [2, 1] * 33, style),  # many waves
        )[:: 1 if seed < 2 else 3]:
            launch = prepare_grouped(backend, case.table, Settings(), kinds=(kind,))
            assert "bundles" in launch.detail
            check_launches(backend, case, rng, [launch])


@pytest.mark.parametrize("style", STYLES)
def test_large_tiles_run_one_by_one_beside_the_rest(cuda, monkeypatch, style):
    rng, backend = generator("large tiles", style), get_backend(cuda)
    monkeypatch.setattr(large_tiles, "_LARGE_CYCLES", 30_000 / 32 / backend.card.multiprocessors)
    case = grouped(rng, "complex128", [70, 3], [40, 30], [50, 2], style, fill=1)
    assert choose_kernel(backend, case.table, Settings()).kernel == "large tiles"
    check_sums(cuda, case, rng)


@pytest.mark.parametrize("seed", seeds(4))
def test_slices_add_up_to_the_whole(cuda, monkeypatch, seed):
    rng = generator("slices", seed)
    monkeypatch.setattr(slices, "_MOST_POSITIONS", 100)
    case = contraction(rng, TUNED[seed % 4], "bikl,lbkj->jbi", (3, 9, 11, 13, 15), STYLES[seed % 4])
    assert choose_kernel(get_backend(cuda), case.table, Settings()).kernel == "sliced contract"
    check_sums(cuda, case, rng)
