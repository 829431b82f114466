"""Options, the plan cache, threads, and devices that are missing."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.runtime.evaluate import runners
from tilewise.runtime.options import current, usable_cores

SOURCE = Path(tw.__file__).parents[1]


@pytest.mark.parametrize("threshold", [0, 1e-8])
def test_a_second_pass_plans_nothing(device, threshold):
    def iteration(seed):
        values = np.random.default_rng(seed).uniform(1, 2, (12, 12))
        values *= np.kron(np.eye(3) + 1e-12 * np.eye(3, k=1), np.ones((4, 4)))
        A, C = tw.asarray(values, tiles=4, sparse=True, device=device), tw.Array()
        C["i,j"] = (seed + 0.5) * A["i,k"] * A["k,j"]
        C.blocks[:2, :2]["i,j"] += A.blocks[1:, 1:]["j,i"]
        return C["i,j"].norm()

    with tw.options(threshold=threshold):
        first, planned = iteration(0), runners.insertions
        assert iteration(1) != first
    assert runners.insertions == planned


def test_the_same_bits_on_every_run(tuned_device):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(96, 96)) * np.kron(rng.random((12, 12)) < 0.4, np.ones((8, 8)))
    S = tw.asarray(values, tiles=8, sparse=True, device=tuned_device)
    D = tw.random((96, 5000), device=tuned_device)
    runs = [tw.einsum("ij,jk,lk->il", S, D, D).to_numpy() for _ in range(5)]
    assert len({run.tobytes() for run in runs}) == 1


def test_statements_from_several_threads(tuned_device):
    def power(seed):
        values = np.random.default_rng(seed).normal(size=(60, 60))
        A, P = tw.asarray(values, device=tuned_device), tw.eye(60, device=tuned_device)
        for _ in range(6):
            P["i,j"] = P["i,k"] * A["k,j"] + P["j,i"] - P["j,i"]
        assert_allclose(P.to_numpy(), np.linalg.matrix_power(values, 6), atol=1e-6)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(power, range(16)))


def test_options_nest_and_stay_in_their_thread_or_task():
    async def threshold_in_a_block(value):
        with tw.options(threshold=value):
            await asyncio.sleep(0)
            return current().threshold

    async def both():
        return await asyncio.gather(threshold_in_a_block(1.0), threshold_in_a_block(2.0))

    assert asyncio.run(both()) == [1.0, 2.0]
    with tw.options(device="reference"):
        with pytest.raises(KeyError), tw.options(threads=3):
            assert (tw.ones(1).device, current().threads) == ("reference", 3)
            raise KeyError
        assert current().threads == usable_cores()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: tw.ones(1).device).result() == "cpu"


def test_configure_shows_through_blocks():
    with tw.options(threads=1):
        tw.configure(threshold=0.5)
        try:
            assert (current().threads, current().threshold) == (1, 0.5)
        finally:
            tw.configure(threshold=0)


def test_threads_honour_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert usable_cores() == 5


@pytest.mark.parametrize(
    "bad", [{"thread": 2}, {"threads": 0}, {"threshold": -1}, {"threshold": np.nan}, {"device": 0}]
)
def test_bad_options_are_refused(bad):
    before = current()
    with pytest.raises(tw.InvalidError):
        tw.configure(tf32=True, **bad)
    with pytest.raises(tw.InvalidError):
        tw.options(**bad)
    assert current() is before


@pytest.mark.parametrize("name", ["cuda:99", "hip"])
def test_a_missing_device_is_an_error_and_never_the_cpu(name):
    A = tw.ones(3)
    with pytest.raises(tw.BackendUnavailableError) as caught:
        A.to_device(name)
    assert caught.value.code == "BACKEND_UNAVAILABLE"
    assert_array_equal(A.to_numpy(), 1)


def test_importing_loads_nothing_heavy():
    script = "import sys, tilewise; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=SOURCE).split()
    assert "tilewise" in loaded
    assert not {"numba", "llvmlite", "scipy", "cupy", "rich", "ml_dtypes", "opt_einsum"} & set(
        loaded
    )


def test_the_order_of_factors_does_not_depend_on_the_hash_seed():
    script = (
        "import tilewise as tw; M = tw.ones((2, 2), device='reference');"
        "print([tw.explain(','.join(r[i : i + 2] for i in range(len(r) - 1)), *[M] * (len(r) - 1))"
        " for r in ('abcdefa', 'abcdefghijklmnopqa')])"
    )
    run = partial(subprocess.check_output, [sys.executable, "-c", script], cwd=SOURCE)
    assert len({run(env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"}) == 1
