"""The long 16-bit sums of Hopper: what they accept, their values, and that their bits repeat."""

import numpy as np
import pytest

from support.cuda_offline import A100, OfflineGpu
from tilewise.compute.backend import Launch, Settings, choose_kernel
from tilewise.compute.cuda.half_sum import NAME, prepare_half_sum
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT16, bfloat16
from tilewise.testing._cases import contraction
from tilewise.testing._check import Trial, check, check_sums
from tilewise.testing._data import fractions, generator

HALVES = (FLOAT16, bfloat16())

# Extents are in the alphabetical order of the indices.
ACCEPTED = [
    ("bmk,bnk->mn", (9, 128, 128, 384)),
    ("bmk,bnk->mn", (33, 72, 130, 7)),
    ("bmk,bnk->nm", (20, 64, 40, 300)),
    ("bkm,bnk->mn", (7, 200, 136, 50)),
    ("bmk,bkn->mn", (7, 200, 50, 136)),
    ("km,kn->mn", (1501, 72, 264)),
    ("mk,nk->mn", (4104, 3, 5)),
    ("abmk,bank->mn", (5, 6, 40, 33, 65)),
    ("zbmk,bnzk->zmn", (11, 96, 20, 24, 3)),
    ("zbmk,bnk->mzn", (11, 96, 20, 24, 3)),
    ("zbmk,zbnk->zmn", (2, 512, 9, 8, 140)),
    ("bmk,bnk->mn", (260, 64, 384, 1152)),
    ("bmk,bnk->mn", (500, 64, 512, 512)),
]


@pytest.fixture
def hopper(cuda):
    if get_backend(cuda).card.capability != (9, 0):
        pytest.skip("the card is not a Hopper")
    return cuda


def offer(gpu, *case, **flags):
    return prepare_half_sum(gpu, contraction(generator(), *case, **flags).table, Settings())


@pytest.mark.parametrize(("subscripts", "extents"), ACCEPTED, ids=str)
def test_compiles_what_it_accepts(subscripts, extents):
    dtype = HALVES[len(extents) % 2]
    assert isinstance(offer(OfflineGpu(), dtype, subscripts, extents), Launch)


@pytest.mark.parametrize(
    ("dtype", "subscripts", "extents", "reason"),
    [
        ("float32", "bmk,bnk->mn", (9, 128, 128, 384), "16-bit"),
        ("float16", "bmk,bnk->mn", (9, 129, 128, 384), "16 bytes"),
        ("float16", "bmk,bnk->mn", (2, 64, 128, 384), "short"),
        ("float16", "mk,nk->mn", (1024, 4096, 4096), "plain GEMM"),
        ("float16", "bkm,nk->mnb", (120, 4224, 8, 1024), "no clear gain"),
        ("float16", "k,nk->n", (4096, 8), "matrices"),
    ],
)
def test_declines_with_a_reason(dtype, subscripts, extents, reason):
    assert reason in offer(OfflineGpu(compiles=False), dtype, subscripts, extents)


RELAXED = [((9, 128, 130, 384), True), ((9, 128, 40, 77), True), ((500, 64, 512, 512), False)]


@pytest.mark.parametrize(("extents", "accumulate"), RELAXED, ids=str)
def test_atomics_need_permission(extents, accumulate):
    table = contraction(generator(), FLOAT16, "bmk,bnk->mn", extents, accumulate=accumulate).table
    for deterministic in (True, False):
        launch = prepare_half_sum(OfflineGpu(), table, Settings(deterministic=deterministic))
        assert ("atomics" in launch.detail) == (launch.workspace == 0) == (not deterministic)


@pytest.mark.parametrize(("extents", "accumulate"), RELAXED, ids=str)
def test_values_with_atomics(hopper, extents, accumulate):
    rng = generator("atomics", extents)
    case = contraction(rng, FLOAT16, "bmk,bnk->mn", extents, accumulate=accumulate)
    check(hopper, case, rng, deterministic=False)


def test_declines_other_cards():
    assert "Hopper" in offer(OfflineGpu(A100, compiles=False), "float16", *ACCEPTED[0])


@pytest.mark.parametrize(("subscripts", "extents"), ACCEPTED, ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_values(hopper, dtype, subscripts, extents):
    rng = generator(dtype, subscripts, extents)
    case = contraction(rng, dtype, subscripts, extents, accumulate=dtype == bfloat16())
    assert choose_kernel(get_backend(hopper), case.table, Settings()).kernel == "cuda half sum"
    check_sums(hopper, case, rng)


@pytest.mark.parametrize(("b", "m", "n", "k"), [(121, 128, 1024, 64), (129, 128, 384, 128)])
def test_fifty_calls_give_one_result(cuda, b, m, n, k):
    rng, backend = generator("fifty"), get_backend(cuda)
    case = contraction(rng, bfloat16(), "bmk,bnk->mn", (b, k, m, n), accumulate=False)
    trial = Trial(case, rng, fractions, exact=False)
    launch = choose_kernel(backend, case.table, Settings()).launch
    checked = trial.run(backend, launch, launch.detail)
    inputs = [backend.upload(trial.data[operand].view(np.uint8)) for operand in case.inputs]
    outs = [backend.allocate(len(checked)) for _ in range(50)]
    workspace = backend.allocate(launch.workspace)
    for out in outs:
        launch.run(out, inputs, case.scalars, workspace)
    assert {backend.download(out).tobytes() for out in outs} == {checked}


def test_long_sums_of_one_sign_do_not_drift(hopper):
    rng, backend = generator("drift"), get_backend(hopper)
    stack, terms = backend.card.multiprocessors // 2, 1 << 17
    case = contraction(
        rng, FLOAT16, "zbmk,zbnk->zmn", (2, terms // 2, 2, 2, stack), accumulate=False
    )
    a, b = (rng.random((stack, 2, 2, terms // 2), np.float32).astype(FLOAT16) for _ in "ab")
    launch = prepare_half_sum(backend, case.table, Settings(kernels=(("cuda", (NAME,)),)))
    out, inputs = (
        backend.allocate(stack * 16),
        [backend.upload(x.ravel().view("u1")) for x in (a, b)],
    )
    launch.run(out, inputs, [np.float32(1)], backend.allocate(launch.workspace))
    expected = np.einsum("zbmk,zbnk->zmn", a, b, dtype=np.float64)
    np.testing.assert_allclose(backend.download(out).view("f4"), expected.ravel(), rtol=2e-5)
