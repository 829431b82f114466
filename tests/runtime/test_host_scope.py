"""Device arrays through the CPU's kernels, in plain and in unified memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.lazy_device import LazyDevice, lazy_device
from tilewise.compute import CopyError

pytestmark = pytest.mark.usefixtures("plain_options")
X = np.arange(36.0).reshape(6, 6)


def devices_of(work):
    with tw.profile() as p:
        work()
    return {kernel.device for statement in p.statements for kernel in statement.kernels}


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("memory", ["device", "unified"])
def test_the_cpu_sees_queued_work_and_the_device_sees_the_cpus(queued_device, memory, streams):
    with tw.options(device=queued_device, memory=memory, streams=streams):
        A, S, C = tw.asarray(X, tiles=3), tw.asarray(np.eye(6), tiles=3, sparse=True), tw.Array()
        A["i,j"] += A["i,j"]

        def work():
            C["i,j"] = A["i,k"] * S["k,j"]
            A["i,j"] = A["j,i"]
            A.blocks[0:1, 1:2]["i,j"] += C.blocks[1:2, 1:2]["i,j"]
            S["i,j"] += C["i,j"]
            assert C["i,j"].sum() == 2 * X.sum()

        with tw.options(execution_space="host"):
            assert devices_of(work) == {"cpu"}
        assert devices_of(lambda: A.__setitem__("i,j", A["i,j"] + S["i,j"])) == {queued_device}
    expected = 2 * X.T + 2 * X + np.eye(6)
    expected[:3, 3:] += 2 * X[3:, 3:]
    assert {A.device, S.device, C.device} == {queued_device}
    assert_array_equal(A.to_numpy(), expected)


def test_scopes_nest_survive_exceptions_and_stay_in_their_thread(queued_device):
    A = tw.asarray(X, device=queued_device)
    with tw.options(execution_space="host"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), tw.options(execution_space=None):
            assert devices_of(A.copy) == {queued_device}
            raise KeyError
        assert devices_of(A.copy) == {"cpu"}
        assert devices_of(lambda: tw.ones(3, device=queued_device)) <= {"cpu"}
        assert "on cpu" in tw.explain("ik,kj", A, A)
        assert pool.submit(devices_of, A.copy).result() == {queued_device}
    assert devices_of(A.copy) == {queued_device}


def test_norms_that_a_host_statement_makes_stale_are_dropped(queued_device):
    A = tw.asarray(1e-9 * X, tiles=3, sparse=True, device=queued_device)
    assert A.truncate(1e-3).stored_tiles == 0
    with tw.options(execution_space="host"):
        A["i,j"] *= 1e9
    assert A.truncate(1e-3).stored_tiles == 4


def test_unified_memory_is_not_copied_and_goes_back_after_the_block():
    device = lazy_device()
    with tw.options(memory="unified"):
        A = tw.asarray(X, device=device.device)
    device.log.clear()
    with pytest.raises(KeyError), tw.options(execution_space="host"):
        with tw.options(execution_space="host"):
            A["i,j"] += A["i,j"]
        assert [entry[2] for entry in device.log] == ["host"]
        raise KeyError
    assert [entry[2] for entry in device.log] == ["host", "device"]
    assert_array_equal(A.to_numpy(), 2 * X)


def test_prefetching_keeps_the_values_and_needs_unified_memory(queued_device):
    with tw.options(memory="unified"):
        A = tw.asarray(X, device=queued_device)
    for place in ("host", "device"):
        tw.prefetch(A, place)
        A["i,j"] += A["i,j"]
    assert_array_equal(A.to_numpy(), 4 * X)
    for array, place in ((A, "cpu"), (A.copy(), "host"), (tw.ones(3), "host"), (X, "host")):
        with pytest.raises(tw.InvalidError):
            tw.prefetch(array, place)


def test_a_failed_copy_leaves_the_target_as_it_was():
    device = lazy_device()
    A = tw.asarray(X, device=device.device)
    device.failing_copy = next(device.copies) + 1
    with tw.options(execution_space="host"), pytest.raises(CopyError):
        A["i,j"] += A["i,j"]
    assert_array_equal(A.to_numpy(), X)


def test_a_back_end_without_streams_gets_a_host_scope_but_is_no_execution_space():
    class Bare(LazyDevice):
        side_queue = property()

    tw.compute.register("bare", lambda _: Bare("bare"))
    A = tw.asarray(X, device="bare")
    with tw.options(execution_space="host", streams=3):
        A["i,j"] += A["i,j"]
    assert_allclose(A.to_numpy(), 2 * X)
    with tw.options(execution_space="bare"), pytest.raises(tw.compute.UnsupportedError):
        tw.einsum("ik,kj", X, X)
