"""The public CUDA layer and unified memory, on a real card."""

import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.compute import AllocationError, LaunchError, get_backend, transfer
from tilewise.compute import cuda as layer

pytestmark = pytest.mark.usefixtures("cuda", "plain_options")

SOURCE = """
struct Step { double by; int count; int unused; };
extern "C" __global__ void add(double* x, int first, int count, double by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) x[first + i] += by;
}
__global__ void step(double* x, Step s) { if (threadIdx.x < s.count) x[threadIdx.x] += s.by; }
__global__ void arithmetic(float* x) {
    x[3] = x[0] * x[0] + x[1]; x[4] = x[2] * 0.5f; x[5] = x[5] / x[6]; x[6] = sqrtf(x[6]);
}
__global__ void slow_copy(double* out, const double* in) {
    for (long long start = clock64(); clock64() - start < 20000000;) {}
    out[threadIdx.x] = ((const volatile double*)in)[threadIdx.x];
}
"""


@pytest.fixture
def stream():
    return layer.new_stream()


def test_launches_bound_launches_and_graphs(stream):
    x, add = stream.full(300, 1.5, np.float64), layer.function(SOURCE, "add")
    stream.launch(add, 3, 128, x, np.int32(0), np.int32(300), np.float64(1))
    bound = stream.bind(add, 64, x, np.int32, np.int32, np.float64(10))
    bound(0, 0, 300)
    replay = stream.capture(lambda: [bound(2, first, 100) for first in (0, 50)])
    for _ in range(2):
        replay()
    record = np.array((100, 2, 0), "f8,i4,i4")[()]
    stream.launch(layer.function(SOURCE, "step"), (1, 1), (32, 1), x[298:], record, together=True)
    assert_array_equal(x.read(), np.repeat([22.5, 42.5, 22.5, 2.5, 102.5], [50, 50, 50, 148, 2]))
    assert add is layer.function(SOURCE, "add") and add.resident_blocks(128) > 0


def test_our_options_keep_ieee_and_the_callers_override_them(stream):
    given = np.array([1 + 2**-12, -1, 1e-40, 0, 0, 1, 3], np.float32)

    def run(*options):
        x = stream.upload(given)
        stream.launch(layer.function(SOURCE, "arithmetic", options), 1, 1, x)
        return x.read()[3:].tolist()

    exact = [given[2] / 2, given[5] / given[6], np.sqrt(given[6])]
    assert run() == [2**-11 + 2**-24, *exact]
    assert run("-fmad=false") == [2**-11, *exact]
    assert run("--use_fast_math")[1] == 0


def test_wrong_launches_are_refused_and_survived(stream):
    x, add = stream.full(4, 0, np.float64), layer.function(SOURCE, "add")
    good = (x, np.int32(0), np.int32(4), np.float64(1))
    for arguments in (
        good[:3],
        (*good[:3], np.float32(1)),
        (*good[:3], 1.0),
        (np.ones(4), *good[1:]),
    ):
        with pytest.raises(tw.InvalidError):
            stream.launch(add, 1, 4, *arguments)
    with pytest.raises(LaunchError):
        stream.launch(add, 1, 2048, *good)
    with pytest.raises(tw.InvalidError):
        stream.capture(x.read)
    stream.launch(add, 1, 4, *good)
    assert_array_equal(x.read(), np.ones(4))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-2, "i1"), (258, "i2"), (7, "u4"), (np.inf, "f8"), (1 - 2j, "c16"), ((1, 2), "u1,u2")],
)
def test_filling_part_of_an_array(stream, value, dtype):
    expected = np.zeros((70_000, 2), dtype)
    x = stream.upload(expected)
    x[1:-3].fill(value)
    expected[1:-3] = value
    assert_array_equal(x.read(), expected)


def test_dropped_arrays_and_streams_are_not_reused_early():
    slow = layer.function(SOURCE, "slow_copy")
    first, second = layer.new_stream(), layer.new_stream()
    out = second.empty(32, np.float64)
    first.launch(slow, 1, 32, out, first.full(32, 5, np.float64))
    others = [second.full(32, -1, np.float64) for _ in range(8)]
    second.wait_for(first)
    del first
    gc.collect()
    assert_array_equal(out.read(), np.full(32, 5))
    assert all((other.read() == -1).all() for other in others)


@pytest.mark.parametrize("streams", [1, 3])
def test_own_kernels_take_turns_with_statements_on_an_array(stream, streams):
    with tw.options(device="cuda", streams=streams):
        big, out = tw.ones((2048, 2048)), tw.zeros(32)
        sums = tw.einsum("ik,kj->i", big, tw.einsum("ik,kj->ij", big, big))
        stream.launch(layer.function(SOURCE, "slow_copy"), 1, 32, out, sums)
        out["i"] *= 2
    assert_array_equal(out.to_numpy(), np.full(32, 2 * 2048.0**3))


def test_large_pinned_and_strided_copies(stream):
    values = np.random.default_rng(0).random((3 * transfer.LEAST_STAGED // 8000 + 1, 1000))
    locked = layer.pinned(values.shape)
    for source in (values, values[::-1, ::2], values.T):
        assert_array_equal(stream.upload(source).read(), source)
    assert stream.upload(values).read(locked) is locked
    A = tw.asarray(locked, device="cuda")
    locked[...] = 0
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(x, values) for x in pool.map(tw.Array.to_numpy, [A] * 3))


def test_memory_is_counted_and_unified_memory_is_real():
    free, total = layer.mem_info()
    assert 0 < free <= total == layer.describe()["memory_bytes"]
    with tw.options(memory="unified"):
        A = tw.asarray(np.arange(5.0), device="cuda")
        with pytest.raises(AllocationError, match="are free"):
            get_backend("cuda").allocate(total + 1)
    tw.synchronize()
    assert A._tensor.backend.host_view(A._tensor.buffer).view(float).tolist() == [0, 1, 2, 3, 4]


def test_queued_results_are_reclaimed_before_the_pool_gives_up():
    pool = pytest.importorskip("cupy").get_default_memory_pool()
    A = tw.ones(1 << 24, device="cuda")
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 4 * A.nbytes)
    try:
        with tw.options(streams=3):
            for _ in range(40):
                A = A.copy()
            # Past the whole limit, since what earlier tests left queued may have been freed too.
            copies = tw.ones(pool.get_limit() // A.nbytes + 1, device="cuda")
            with pytest.raises(AllocationError):
                tw.einsum("i,j->ij", A, copies)
            assert A["i"].sum() == 1 << 24
    finally:
        pool.set_limit(0)


def test_exports_and_files_wait_for_side_streams(tmp_path):
    cupy, consumers = pytest.importorskip("cupy"), ({"non_blocking": True}, {}, {"null": True})
    with tw.options(device="cuda", streams=3):
        big = tw.ones((4096, 4096))
        for kind in consumers:
            square = tw.einsum("ik,kj->ij", big, big)
            with cupy.cuda.Stream(**kind):
                assert (cupy.from_dlpack(square) == 4096).all()
        view = cupy.asarray(square)
        square["i,j"] += big["i,k"] * big["k,j"]
        with cupy.cuda.Stream():
            assert (view == 2 * 4096).all()
        tw.save(tmp_path / "sums.h5", tw.einsum("ij->i", tw.einsum("ik,kj->ij", big, big)))
    assert_array_equal(tw.load(tmp_path / "sums.h5").to_numpy(), np.full(4096, 4096.0**2))


def run_program(text):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", textwrap.dedent(text)]
    return subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)


def test_ctrl_c_stops_a_sliced_statement_that_the_card_is_working_on():
    run = run_program("""
        import _thread, threading, numpy as np, tilewise as tw
        from tilewise.runtime import executor
        executor._FLOPS_BETWEEN_WAITS = 1 << 36
        A, C = tw.ones((8192, 8192), device="cuda"), tw.zeros((8192, 8192), device="cuda")
        def chain():
            with tw.options(memory_limit=A.nbytes // 16):
                C["i,l"] += A["i,j"] * A["j,k"] * A["k,l"]
        chain()
        tw.synchronize()
        try:
            threading.Timer(0.005, _thread.interrupt_main).start()
            chain()
        except KeyboardInterrupt:
            print(A["i,j"].sum() == 8192**2)
            try:
                print(C["i,j"].min() == C["i,j"].max() == 8192**2)
            except tw.InvalidError as error:
                print("half written" in str(error))
    """)
    assert run.stdout.split() == ["True", "True"], run.stderr


def test_a_forked_child_is_told_why_it_has_no_card_and_keeps_its_cpu():
    run = run_program("""
        import os, numpy as np, tilewise as tw
        A = tw.asarray(np.ones((4, 4)), device="cuda")
        tw.einsum("ik,kj->ij", A, A)
        if os.fork() == 0:
            for use in (A.to_numpy, lambda: tw.einsum("ik,kj->ij", A, A), A.copy,
                        lambda: tw.ones(3, device="gpu")):
                try:
                    use()
                except tw.BackendUnavailableError as error:
                    print("spawn" in str(error))
            tw.synchronize()
            print(tw.ones(3)["i"].sum() == 3)
        else:
            print(os.wait()[1] == 0, A["i,j"].sum() == 16)
    """)
    assert run.stdout.split() == ["True"] * 7, run.stderr


def test_threads_run_statements_side_by_side():
    def work(seed):
        x = np.random.default_rng(seed).integers(-3, 4, (60 + seed, 50)).astype(float)
        with tw.options(device="cuda", streams=1 + seed % 3):
            A = tw.asarray(x, tiles=16, sparse=seed % 2)
            squares = [tw.einsum("ik,jk->ij", A, A) for _ in range(20)]
            return all(np.array_equal(square.to_numpy(), x @ x.T) for square in squares)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_a_kernel_that_faults_is_a_launch_error_at_the_read():
    run = run_program("""
        from tilewise.compute import cuda
        stream = cuda.new_stream()
        x = stream.full(1, 0, "i4")
        stream.launch(cuda.function("__global__ void f() { __trap(); }", "f"), 1, 1)
        print(x.read())
    """)
    assert not run.stdout and "LaunchError: a kernel failed" in run.stderr.splitlines()[-1]
