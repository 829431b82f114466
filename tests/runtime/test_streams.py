"""Several streams give the bits of one, on a device that exploits every missing wait."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from support.lazy_device import lazy_device
from support.scale import SCALE
from tilewise.compute import LaunchError
from tilewise.runtime import executor, lanes

pytestmark = pytest.mark.usefixtures("plain_options")


def program(device, seed, n, steps=60):
    """Random statements on a few arrays: chains, views, overwritten inputs, dropped temporaries."""
    rng = np.random.default_rng(seed)
    arrays = [tw.asarray(x, tiles=n // 2, device=device) for x in rng.normal(size=(7, n, n))]
    sums = []
    for _ in range(steps):
        target, (A, B, C) = rng.integers(7), (arrays[k] for k in rng.integers(7, size=3))
        match rng.integers(12):
            case 0 | 1:
                A["i,j"] = B["i,k"] * C["k,j"] * n**-0.5
            case 2 | 3:
                A["i,j"] = 0.7 * A["i,j"] + 0.7 * B["j,i"]
            case 4 | 5:
                A["i,j"] += B["i,k"] * C["k,l"] * B["j,l"] / (n * n)
            case 6 | 7:
                arrays[target] = tw.einsum("ij,ij->ji", B.copy(), tw.ones((n, n), device=device))
            case 8 | 9 | 10:
                A.blocks[0:1, 0:2]["i,j"] = B.blocks[0:2, 1:2]["j,i"]
            case _:
                sums.append(A["i,j"].dot(B["i,j"]))
    return [np.array(sums), *(array.to_numpy() for array in arrays)]


def edge(device):
    return 768 if device == "cuda" else 4  # on a card, kernels must outlast their launches


def assert_same_bits(found, expected):
    # Now and then a program overflows, but not so far that nothing is left to compare.
    assert any(np.isfinite(values).all() for values in expected)
    assert [values.tobytes() for values in found] == [values.tobytes() for values in expected]


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_three_streams_give_the_bits_of_one(queued_device, seed):
    expected = program(queued_device, seed, edge(queued_device))
    with tw.options(streams=3):
        assert_same_bits(program(queued_device, seed, edge(queued_device)), expected)


def test_the_lazy_device_exposes_a_missing_wait(monkeypatch):
    monkeypatch.setattr(lanes, "_meet", lambda *_: False)
    with tw.options(streams=3), pytest.raises(AssertionError):
        assert_same_bits(program(lazy_device().device, 0, 4), program("reference", 0, 4))


def test_threads_with_different_numbers_of_streams_share_a_device(queued_device):
    def run(seed):
        with tw.options(streams=1 + seed % 3):
            return program(queued_device, seed, edge(queued_device), steps=30)

    expected = [program(queued_device, seed, edge(queued_device), steps=30) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for found, wanted in zip(pool.map(run, range(6)), expected, strict=True):
            assert_same_bits(found, wanted)


def test_independent_statements_spread_out_and_a_chain_stays_together():
    device = lazy_device()
    A, *others = (tw.ones((3, 3), device=device.device) for _ in range(4))
    device.log.clear()
    with tw.options(streams=3):
        for B in others:
            B["i,j"] = A["j,i"]
        for _ in range(3):
            others[1]["i,j"] += A["i,j"]
    streams = [stream for stream, _ in device.logged("kernel")]
    assert len(set(streams[:3])) == 3 and set(streams[3:]) == {streams[1]} and 0 not in streams


def test_memory_that_another_library_sees_stays_on_the_default_stream():
    device = lazy_device()
    A = tw.ones((4, 4), tiles=2, device=device.device)
    device.lent.add(A._tensor.buffer)
    with tw.options(streams=3):
        A.blocks[1:2, 1:2]["i,j"] *= 2
    assert {stream for stream, _ in device.logged("kernel")} == {0}


def test_the_host_cannot_run_so_far_ahead_that_memory_runs_out():
    device = lazy_device(capacity=4 * 8000)
    A = tw.ones(1000, device=device.device)
    with tw.options(streams=3):
        for _ in range(100):
            A = tw.einsum("i,->i", A, 1.0).copy()
    assert_array_equal(A.to_numpy(), np.ones(1000))
    del A
    tw.synchronize()
    gc.collect()
    assert device.in_use == 0


def test_a_statement_that_is_interrupted_leaves_no_work_behind(monkeypatch):
    device = lazy_device()
    A, C = tw.ones((3, 3), device=device.device), tw.Array()
    token, checks = tw.compute.CancelToken(), iter([None, KeyboardInterrupt])

    def check():
        if error := next(checks):
            raise error

    monkeypatch.setattr(token, "check", check)
    with tw.options(streams=3):
        with tw.options(cancel=token), pytest.raises(KeyboardInterrupt):
            C["i,j"] = A["i,k"] * A["k,l"] * A["l,j"]
        assert not any(queue.waiting for queue in device.queues.values())
        C["i,j"] = A["i,k"] * A["k,l"] * A["l,j"]
    assert_array_equal(C.to_numpy(), np.full((3, 3), 9))


@pytest.mark.parametrize(
    "read", [tw.Array.to_numpy, lambda A: A["i"].sum(), lambda _: tw.synchronize()]
)
@pytest.mark.parametrize("streams", [1, 3])
def test_a_kernel_that_fails_in_the_queue_is_raised_before_any_value_is_read(read, streams):
    device = lazy_device()
    with tw.options(streams=streams):
        A = tw.ones(3, device=device.device).copy()
        device.fault = LaunchError("an injected fault")
        with pytest.raises(LaunchError):
            read(A)


def test_independent_statements_overlap_on_the_card(cuda):
    arrays = [tw.random((96, 2048), seed=seed, device=cuda) for seed in range(3)]
    big = tw.random((4096, 4096), seed=0, device=cuda)
    for _ in range(2):
        with tw.options(streams=3), tw.profile() as p:
            for A in arrays:
                tw.einsum("ik,kj->ij", big, big)
                tw.einsum("ik,jk->ij", A, A)
    kernels = sorted((k for s in p.statements for k in s.kernels), key=lambda k: k.start)
    assert len({kernel.stream for kernel in kernels}) == 3
    assert kernels[1].start < kernels[0].start + kernels[0].seconds


@pytest.mark.parametrize(
    "option",
    [{"streams": 0}, {"streams": 17}, {"streams": 1.5}, {"memory": "managed"}, {"memory": None}]
    + [{"execution_space": space} for space in ("cpu", "device", 3)],
    ids=str,
)
def test_bad_options_are_named(option):
    with pytest.raises(tw.InvalidError, match=next(iter(option))):
        tw.configure(**option)


def test_a_long_plan_is_not_queued_so_far_ahead_that_it_cannot_be_cancelled(monkeypatch):
    monkeypatch.setattr(executor, "_FLOPS_BETWEEN_WAITS", 1)
    device, token = lazy_device(), tw.compute.CancelToken()
    A = tw.ones((40, 40), device=device.device)
    device.queue.put(token.cancel)  # takes effect only once the device has caught up
    device.log.clear()
    with tw.options(cancel=token, memory_limit=2000), pytest.raises(tw.CancelledError):
        tw.einsum("ij,jk,kl", A, A, A)
    assert len(device.logged("kernel")) == 1
