"""Every kernel for strided contractions, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
import pytest

from tilewise.compute.backend import Settings
from tilewise.compute.selection import get_backend
from tilewise.dtypes import TUNED, DType
from tilewise.testing._cases import contraction, random_contraction
from tilewise.testing._check import Boxes, Trial, check, check_sums, launches
from tilewise.testing._choice import Types, large
from tilewise.testing._data import (
    FLOATS,
    HALVES,
    SUPPORTED,
    Shape,
    generator,
    pick,
    seeds,
    whole_numbers,
)
from tilewise.testing._layouts import STYLES

# Extents are in the alphabetical order of the indices.
LARGE: dict[str, tuple[str, Shape]] = {
    "deep": ("ik,kj->ij", (70, 50, 1100)),
    "tall": ("ik,kj->ij", (4300, 29, 21)),
    "wide": ("ki,kj->ij", (19, 4300, 30)),
    "square": ("ik,jk->ji", (259, 263, 270)),
    "whole blocks": ("ik,kj->ij", (256, 128, 192)),
    "matrix by vector": ("ik,k->i", (515, 600)),
    "vector by matrix": ("k,kj->j", (700, 410)),
    "outer": ("ab,cd->acbd", (24, 23, 20, 25)),
    "hadamard": ("ab,ba->ab", (330, 401)),
    "dot": ("k,k->", (300_007,)),
    "transposed dot": ("abc,cab->", (61, 64, 67)),
    "long sum": ("kil,ljk->ij", (5, 7, 210, 190)),
    "sum over a batch": ("bmk,bnk->mn", (37, 64, 128, 72)),
    "odd sum over a batch": ("bmk,bnk->mn", (41, 37, 35, 67)),
    "many small": ("bik,bkj->bij", (3001, 3, 5, 4)),
    "batch fastest": ("ikb,kjb->ijb", (130, 17, 18, 19)),
    "few large": ("bik,bjk->ibj", (3, 130, 97, 140)),
    "output fastest in the small factor": ("abcd,be->adce", (12, 24, 20, 48, 24)),
    "three different fastest axes": ("aebd,ce->dcba", (23, 19, 24, 25, 22)),
    "fastest axes summed": ("aebf,dfce->dcba", (16, 12, 12, 16, 24, 20)),
    "rank six": ("dega,gfbc->fedcba", (12, 6, 7, 6, 8, 8, 16)),
}


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_every_type(device: str, dtype: DType) -> None:
    rng = generator("types", dtype)
    check_sums(device, contraction(rng, dtype, "ik,kj->ij", (33, 18, 41)), rng)
    check_sums(device, contraction(rng, dtype, "kbil,jlbk->jbi", (2, 9, 7, 3, 5), "wild"), rng)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
@pytest.mark.parametrize("style", ["packed", "padded"])
def test_matrix_products_in_every_transposition(device: str, dtype: DType, style: str) -> None:
    rng = generator("transpositions", dtype, style)
    for a, b, c in product(("ik", "ki"), ("kj", "jk"), ("ij", "ji")):
        batch = pick(rng, ("", "b"))
        extents = (3, 13, 10, 7)[0 if batch else 1 :]
        case = contraction(rng, dtype, f"{batch}{a},{batch}{b}->{batch}{c}", extents, style)
        check(device, case, rng)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,jk->ij", "ijk,k->ji"])
def test_conjugation_and_accumulation(device: str, dtype: str, subscripts: str) -> None:
    rng = generator("flags", dtype, subscripts)
    for conj_a, conj_b, accumulate in product((False, True), repeat=3):
        flags: dict[str, Any] = {"conj_a": conj_a, "conj_b": conj_b, "accumulate": accumulate}
        case = contraction(rng, dtype, subscripts, (18, 11, 9), alpha=0.5 - 2j, **flags)
        check(device, case, rng)


@pytest.mark.parametrize("ranks", list(product((0, 1), repeat=4)), ids=str)
def test_any_group_may_be_empty(device: str, types: Types, ranks: Shape) -> None:
    for seed in seeds(2):
        rng = generator("empty", ranks, seed)
        check(device, random_contraction(rng, types.pick(rng, TUNED), (9, 33, 33, 33), ranks), rng)


@pytest.mark.parametrize("seed", seeds(40))
def test_random_small(device: str, types: Types, seed: int) -> None:
    rng = generator("small", seed)
    dtype = types.pick(rng, FLOATS if seed % 4 else SUPPORTED)
    check_sums(device, random_contraction(rng, dtype, (6, 50, 50, 50)), rng)


@large
@pytest.mark.parametrize("seed", seeds(8))
def test_random_medium(device: str, types: Types, seed: int) -> None:
    rng = generator("medium", seed)
    most = (3, *rng.permutation(pick(rng, ((300, 300, 300), (2000, 70, 40)))))
    ranks = [pick(rng, (0, 0, 1)), *rng.integers(2, 4, 3)]
    check_sums(device, random_contraction(rng, types.in_turn(seed, TUNED), most, ranks), rng)


@large
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(device: str, types: Types, name: str, seed: int) -> None:
    # Six seeds take each shape through every floating type, starting with float64 as it lies.
    rng = generator("large", name, seed)
    dtype, style = types.in_turn(seed + 1, FLOATS), STYLES[seed // 6 % 4]
    check_sums(device, contraction(rng, dtype, *LARGE[name], style), rng)
    check(device, contraction(rng, types.pick(rng, FLOATS), *LARGE[name], pick(rng, STYLES)), rng)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("extents", [(21, 64, 128, 256), (9, 72, 136, 40), (5, 33, 17, 9)], ids=str)
def test_halves_are_summed_in_float32(
    device: str, dtype: DType, accumulate: bool, extents: Shape
) -> None:
    rng = generator("halves", dtype, accumulate, extents)
    check_sums(device, contraction(rng, dtype, "bmk,bnk->mn", extents, accumulate=accumulate), rng)


@pytest.mark.parametrize("seed", seeds(3))
def test_high_rank(device: str, types: Types, seed: int) -> None:
    rng = generator("rank", seed)
    letters = list("abcdefghijklmnopqrst")
    batch, m, n, k = letters[:2], letters[2:8], letters[8:13], letters[13:]
    a, b, c = ("".join(rng.permutation(t)) for t in (batch + m + k, batch + k + n, batch + m + n))
    case = contraction(rng, types.pick(rng, TUNED), f"{a},{b}->{c}", [2] * 20, pick(rng, STYLES))
    check(device, case, rng)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("subscripts", ["ikl,klj->ij", "kil,ljk->ji"])
def test_nan_and_infinity_reach_their_own_outputs_only(
    device: str, dtype: DType, subscripts: str
) -> None:
    def edit(_: Boxes, a: Boxes, b: Boxes) -> None:
        a[0][-1, -1, -1], a[0][0, 1, 0], b[0][-1, -1, -1] = np.inf, np.nan, -np.inf

    rng = generator("special", dtype, subscripts)
    check(device, contraction(rng, dtype, subscripts, (19, 21, 5, 7)), rng, edit=edit)


@pytest.mark.parametrize("settings", [{"deterministic": False}, {"tf32": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64", "bfloat16"])
def test_relaxed_settings_keep_exact_sums_exact(
    device: str, dtype: str, settings: dict[str, Any]
) -> None:
    rng = generator("relaxed", dtype, settings)
    for accumulate in (False, True):
        case = contraction(rng, dtype, "bmk,bnk->mn", (33, 64, 64, 32), accumulate=accumulate)
        check(device, case, rng, **settings)


@large
@pytest.mark.parametrize("name", ["deep", "long sum", "three different fastest axes"])
def test_one_launch_serves_several_threads_at_once(device: str, types: Types, name: str) -> None:
    rng, backend = generator("concurrent", name), get_backend(device)
    case = contraction(rng, types.real, *LARGE[name])
    trials = [Trial(case, rng, whole_numbers, exact=True) for _ in range(4)]
    with ThreadPoolExecutor(len(trials)) as pool:
        for kernel, launch in launches(backend, case.table, Settings(threads=2)):
            for run in [pool.submit(trial.run, backend, launch, kernel) for trial in trials]:
                run.result()
