"""Statements from many threads at once, and in worker processes."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from support.scale import SCALE
from tilewise.runtime.evaluate import runners
from tilewise.structure import layout
from tilewise.structure.pattern import Pattern


def banded(seed, device="cpu"):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(24, 24)) * np.kron(rng.random((6, 6)) < 0.5, np.ones((4, 4)))
    return tw.asarray(values, tiles=4, sparse=True, device=device), values


def squared(A):
    C = tw.Array()
    C["i,j"] = A["i,k"] * A["k,j"]
    return C


def check_a_new_plan(seed):
    A, a = banded(seed)
    assert_allclose(squared(A).to_numpy(), a @ a, atol=1e-12)


def test_threads_share_operands_and_a_cache_that_keeps_overflowing(tuned_device, monkeypatch):
    for name in ("least_bytes", "most_bytes"):
        monkeypatch.setattr(runners, name, 100_000)
    shared = [banded(seed, tuned_device) for seed in range(3)]

    def work(number):
        A, a = shared[number % 3]
        threshold = (0, 12.0)[number % 2]
        with tw.options(threshold=threshold, threads=1 + number % 2):
            C = squared(A)
            assert A.blocks[1:]["i,j"].norm() == pytest.approx(np.linalg.norm(a[4:]))
        assert (C.screening_error > 0) == (threshold > 0)
        assert np.linalg.norm(C.to_numpy() - a @ a) <= C.screening_error + 1e-10
        return C.to_numpy().tobytes()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(24 * SCALE)))
    finally:
        sys.setswitchinterval(interval)
    assert results == results[:6] * (4 * SCALE)


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_arrays_and_errors_travel_to_workers_and_back(method):
    A, a = banded(0)
    with multiprocessing.get_context(method).Pool(1) as pool:
        product = pool.apply_async(tw.einsum, ("ik,kj", A, A)).get(120)
        with pytest.raises(tw.InvalidError, match="subscripts"):
            pool.apply_async(tw.einsum, ("ijk", A)).get(120)
    assert_allclose(product.to_numpy(), a @ a, atol=1e-12)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_is_in_the_midst_of_planning():
    check_a_new_plan(1)
    inside, forked = threading.Event(), threading.Event()

    class Cuts(tuple):
        def __iter__(self):
            inside.set()
            forked.wait()
            return iter(())

    def hold_everything():
        with runners._lock, layout._lock:
            return Pattern((), Cuts(), None).grid  # waits inside a cached property

    (thread := threading.Thread(target=hold_everything)).start()
    child = multiprocessing.get_context("fork").Process(target=check_a_new_plan, args=(2,))
    try:
        inside.wait()
        child.start()
    finally:
        forked.set()
        thread.join()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
