"""The box kernel, the product in pieces and Ampere's instruction, on a card."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

import tilewise as tw
from support.box_cases import (
    best_launches,
    grouped_panels_launch,
    panels_launch,
    pieces_launch,
    random_case,
    random_launch,
)
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda.contract import blocks, box
from tilewise.compute.cuda.contract.box_shapes import warps
from tilewise.compute.cuda.contract.dense import ROUTES
from tilewise.compute.cuda.contract.direct import direct_route
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.panel_layout import fastest_layouts
from tilewise.compute.cuda.contract.panels import Tiling, prepare_panels
from tilewise.compute.cuda.contract.permuted import by_cublas, with_copies
from tilewise.compute.selection import get_backend
from tilewise.dtypes import TUNED, as_dtype
from tilewise.testing._cases import contraction, grouped
from tilewise.testing._check import Trial
from tilewise.testing._data import fractions, generator, seeds, whole_numbers
from tilewise.testing._layouts import TILE_STYLES

ROUNDED = {"rounds": True, "accumulate": False}


@pytest.fixture
def hopper(cuda):
    backend = get_backend(cuda)
    if box.refusal(backend.card, contraction(generator(), "float32", "i,i->", (2,)).table):
        pytest.skip("the card cannot run the box kernel in every type")
    return backend


def check(backend, case, rng, launches):
    trials = [Trial(case, rng, whole_numbers, exact=True)]
    trials += [Trial(case, rng, fractions, exact=False)] * (case.out.dtype.itemsize > 2)
    for launch in launches:
        trials[0].run(backend, launch, launch.detail, (1, 0, 3))
        first, second = (trials[-1].run(backend, launch, launch.detail) for _ in "12")
        assert first == second


@pytest.mark.parametrize(
    ("dtype", "warp"),
    [(dtype, warp) for dtype in (*TUNED, as_dtype("bfloat16")) for warp in warps(dtype)],
    ids=lambda value: getattr(value, "name", None) or "x".join(map(str, value)),
)
def test_any_box_of_every_warp(hopper, dtype, warp):
    rng = generator("any box", dtype, warp)
    for _ in range(3):
        case = random_case(rng, dtype, 200, **(ROUNDED if dtype.itemsize == 2 else {}))
        check(hopper, case, rng, [random_launch(hopper, rng, case.table, warp)])


@pytest.mark.parametrize("seed", seeds(18))
def test_the_best_boxes(hopper, seed):
    rng = generator("best boxes", seed)
    case = random_case(rng, (*TUNED, "float16", "bfloat16")[seed % 6], 500)
    check(hopper, case, rng, best_launches(hopper, case.table, 2))


@pytest.mark.parametrize("seed", seeds(48))
def test_any_panels(hopper, seed):
    rng, dtype = generator("any panels", seed), (*TUNED, "float16", "bfloat16")[seed % 6]
    case = random_case(rng, dtype, 700, **(ROUNDED if seed % 6 > 3 and seed > 12 else {}))
    check(hopper, case, rng, [panels_launch(hopper, rng, case.table) for _ in range(3)])


@pytest.mark.parametrize("style", TILE_STYLES)
@pytest.mark.parametrize("dtype", [*TUNED, "float16", "bfloat16"], ids=str)
def test_grouped_panels(hopper, dtype, style):
    rng = generator("grouped panels", dtype, style)
    for edges in (rng.integers(1, 280, (3, 3)).tolist(), rng.integers(1, 20, (3, 14)).tolist()):
        case = grouped(rng, dtype, *edges, style, batches=(1, 2))
        check(hopper, case, rng, [grouped_panels_launch(hopper, case.table)])


def test_a_stage_is_not_refilled_while_its_reads_queue_behind_stores(hopper):
    """Small tiles release stages soon after reading them, and scattered stores clog the queue."""
    rng = generator("clogged")
    case = contraction(rng, "complex64", "zpa,zpi->iaz", (545, 162, 150, 8))
    both, trial = (
        fastest_layouts(hopper.card, case.table),
        Trial(case, rng, whole_numbers, exact=True),
    )
    for swapped, edges in list(product((False, True), ((16, 32), (16, 64), (24, 64)))) * 4:
        launch = prepare_panels(hopper, case.table, both, Tiling(swapped, edges, 1))
        trial.run(hopper, launch, launch.detail)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [("ik,kj->ij", (40, 56, 24)), ("akb,kj->jba", (7, 9, 5, 11)), ("bmk,bnk->mn", (40, 64, 24, 8))],
)
def test_every_route_rounds_its_sums_once(cuda, dtype, subscripts, extents):
    rng, backend = generator("rounds", dtype, subscripts), get_backend(cuda)
    case = contraction(rng, dtype, subscripts, extents, **ROUNDED)
    routes = [route(backend, case.table, Settings()) for route in ROUTES.values()]
    launches = [route.build() for route in routes if not isinstance(route, str)]
    check(backend, case, rng, [*launches, choose_kernel(backend, case.table, Settings()).launch])


@pytest.mark.parametrize("seed", seeds(6))
def test_copies_for_cublas_are_padded_in_half_precision(cuda, seed):
    rng, backend = generator("padded", seed), get_backend(cuda)
    case = random_case(rng, "float16", 400, **(ROUNDED if seed % 2 else {}))
    moves, multiply = [(0, 1, 2), (0, 2), (1, 2), (0, 1)], partial(by_cublas, backend, Settings())
    routes = (with_copies(backend, case.table, Settings(), x, 1 << 40, multiply) for x in moves)
    launches = [route.build() for route in routes if route]
    assert "A and B and C permuted" in launches[0].detail
    check(backend, case, rng, launches)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_small_operand_that_lies_scattered_is_copied_first(cuda, plain_options, dtype):
    rng, subscripts = generator("scattered", dtype), "qbpa,ijpqk->kiajb"
    a, b = (rng.integers(-2, 3, shape) for shape in ((5, 134, 2, 19), (21, 24, 2, 5, 24)))
    A, B = (tw.asarray(x, device=cuda).astype(dtype) for x in (a, b))
    with tw.options(kernels={"cuda": ["box contract"]}):
        assert "permuted, boxes" in tw.explain(subscripts, A, B)
        result = tw.einsum(subscripts, A, B).astype("f4").to_numpy()
    assert np.array_equal(
        result, np.einsum(subscripts, a.astype("f4"), b.astype("f4"), optimize=True)
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_statement_in_half_precision_is_one_step(cuda, plain_options, dtype):
    rng = generator("one step", dtype)
    a, b = (rng.integers(-4, 5, shape).astype("f4") for shape in ((150, 90, 70), (90, 33)))
    A, B = (tw.asarray(x, device=cuda).astype(dtype) for x in (a, b))
    expected = (0.5 * np.einsum("akb,kj->jba", a, b)).astype(as_dtype(dtype))
    product = 0.5 * A["a,k,b"] * B["k,j"]
    assert np.array_equal(product.evaluate("j,b,a").to_numpy(), expected)
    assert "cuda map" not in str(product.explain("j,b,a"))


@pytest.mark.parametrize("seed", seeds(8))
def test_products_in_pieces(hopper, seed):
    rng = generator("pieces", seed)
    case = random_case(rng, ("float32", "complex64")[seed % 2], 500)
    check(hopper, case, rng, [pieces_launch(hopper, case.table)])


def _scaled_lines(rng, shape):
    powers = rng.integers(-12, 12, (shape[0], 1)) + rng.integers(-12, 12, shape[1])
    return rng.normal(size=shape) * 2.0**powers


INPUTS = {
    "random": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.random(shape),
    "scaled lines": _scaled_lines,
    "scaled elements": lambda rng, s: (1 + rng.random(s)) * 2.0 ** rng.integers(-40, 40, s),
    "subnormal products": lambda rng, shape: 1e-21 * rng.normal(size=shape),
    "subnormal": lambda rng, s: rng.normal(size=s) * (1e-41 if s[0] > s[1] else 1e30),
    "overflowing": lambda rng, shape: 1e20 * (1 + rng.random(shape)),
    "not finite": lambda rng, s: rng.choice([1, 0, np.inf, np.nan], s, p=[0.9, 0.0998, 1e-4, 1e-4]),
}


@pytest.mark.parametrize("name", INPUTS)
def test_pieces_are_no_less_accurate_than_cublas(hopper, plain_options, name):
    """At the shortest sum and about the smallest result that they take."""
    rng, results = generator("accuracy", name), []
    a, b = (INPUTS[name](rng, shape).astype("f4") for shape in ((2048, 1024), (1024, 2176)))
    A, B = (tw.asarray(x, device=hopper.device) for x in (a, b))
    assert "six bfloat16 products" in str((A["i,k"] * B["k,j"]).explain("i,j"))
    for kernels in ([], ["cublas gemm"]):
        with tw.options(kernels={"cuda": kernels}):
            results.append((A @ B).to_numpy()[:256])
    with np.errstate(invalid="ignore"):
        exact = a[:256].astype("f8") @ b.astype("f8")
    finite = np.isfinite(results[1])
    assert np.array_equal(results[0][~finite], results[1][~finite], equal_nan=True)
    ours, theirs = (np.linalg.norm(result[finite] - exact[finite]) for result in results)
    assert ours <= theirs


class AsAmpere:
    """Plans for an A100, and compiles its instructions for the card at hand."""

    def __init__(self, gpu):
        self._gpu, self.upload, self.card = gpu, gpu.upload, replace(gpu.card, capability=(8, 0))

    def launcher(self, code, grid, signature):
        older = code._replace(macros=(*code.macros, ("PTX_ARCH", "800")))
        return self._gpu.launcher(older, grid, signature)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_the_float64_instruction_of_ampere(hopper, dtype):
    rng, gpu = generator("ampere", dtype), AsAmpere(hopper)
    case = random_case(rng, dtype, 200)
    launch = direct_route(gpu, case.table, Settings()).build()
    assert "tensor cores" in launch.detail
    check(hopper, case, rng, [launch])
    case = grouped(rng, dtype, [70, 5], [23, 40], [13, 66], "ragged", fill=1)
    kinds = blocks.grouped_menu(gpu.card, dtype)
    check(hopper, case, rng, (prepare_grouped(gpu, case.table, Settings(), [x]) for x in kinds))
