"""Launches joined into one native call."""

import ctypes
import signal
from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cancel import CancelToken
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.machine import AVX2
from tilewise.compute.cpu.native import calls
from tilewise.compute.cpu.native.launch import in_turn
from tilewise.compute.host import address_of
from tilewise.tables import Dim
from tilewise.tables.build import make_contraction

BACKEND = CpuBackend(AVX2)  # on which BLAS takes large products


def product(m, n, k, threads=1, accumulate=False):
    groups = [[], [Dim(m, k, 0, n)], [Dim(n, 0, 1, 1)], [Dim(k, 1, n, 0)]]
    table = make_contraction(np.dtype(float), groups, accumulate=accumulate)
    return choose_kernel(BACKEND, table, Settings(threads)).launch


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", [(5, 4, 3), (8, 8, 90_000), (1, 1, 300_000), (512, 512, 512)])
def test_a_chain_passes_results_through_an_arena(sizes, threads):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b, c = (rng.integers(-3, 4, shape).astype(float) for shape in ((m, k), (k, n), (n, 7)))
    first, second, out = product(m, n, k, threads), product(m, 7, n, threads), np.empty((m, 7))
    middle, work = (3, 64), (3, 64 + 64 * m * n)
    arena = BACKEND.allocate(work[1] + max(first.workspace, second.workspace))
    chain = BACKEND.chain(
        [(first, 8, [middle, work, (0, 0), (1, 0)]), (second, 0, [(4, 0), work, middle, (2, 0)])]
    )
    addresses = [*map(address_of, (a, b, c)), arena.address, address_of(out)]
    chain.run(addresses, np.array([-3.0, 2.0]).tobytes())
    assert np.array_equal(out, -6 * (a @ b @ c))


def counting(times):
    """A chain that adds 1 to a matrix so many times, its addresses, and the matrices."""
    arrays = [np.zeros((2, 2)), np.ones((2, 2)), np.eye(2)]
    step = (product(2, 2, 2, accumulate=True), 0, [(0, 0), (0, 0), (1, 0), (2, 0)])
    return BACKEND.chain([step] * times), [*map(address_of, arrays)], arrays


def test_short_launches_share_one_native_call():
    chain, addresses, arrays = counting(1000)
    native, made = chain._native, []
    chain._native = lambda *arguments: made.append(native(*arguments))
    chain.run(addresses, np.float64(1).tobytes())
    assert (len(made), arrays[0][0, 0]) == (1, 1000)


@pytest.mark.parametrize("error", [tw.CancelledError, KeyboardInterrupt])
def test_a_long_chain_can_be_stopped(monkeypatch, error):
    monkeypatch.setattr(calls, "_NANOSECONDS_BETWEEN_CHECKS", 100)
    (chain, addresses, arrays), token = counting(1000), CancelToken()
    native, made = chain._native, ctypes.c_int64()

    def then_stop(*arguments):
        native(*arguments)
        token.cancel() if error is tw.CancelledError else signal.raise_signal(signal.SIGINT)

    chain._native = then_stop
    with pytest.raises(error):
        chain.run(addresses, np.float64(1).tobytes(), token, made)
    assert 0 < arrays[0][0, 0] < 1000
    assert chain.progress(made) == (arrays[0][0, 0],) * 2


def test_progress_tells_a_launch_that_stopped_between_its_calls(monkeypatch):
    monkeypatch.setattr(calls, "_NANOSECONDS_BETWEEN_CHECKS", -1)
    once, (_, addresses, arrays) = product(2, 2, 2, accumulate=True), counting(0)
    step = (in_turn([once, once], "twice"), 0, [(0, 0), (0, 0), (1, 0), (2, 0)])
    chain, made = BACKEND.chain([step] * 2), ctypes.c_int64()
    native, seen = chain._native, []

    def watched(*arguments):
        seen.append((arrays[0][0, 0], *chain.progress(made)))
        native(*arguments)

    chain._native = watched
    chain.run(addresses, np.float64(1).tobytes(), None, made)
    assert seen == [(0, 0, 0), (1, 1, 0), (2, 1, 1), (3, 2, 1)]
    assert chain.progress(made) == (2, 2)


def test_a_launch_that_runs_python_cannot_be_chained():
    launch = replace(product(2, 2, 2), run=lambda *_: None)
    assert BACKEND.chain([(launch, 0, [(0, 0)] * 4)]) is None
