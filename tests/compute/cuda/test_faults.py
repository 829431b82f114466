"""The CUDA back end over a stand-in for the driver and CuPy, in which any call can be made to fail.

Its memory is the host's and its kernels do nothing.
"""

import ctypes
import gc
import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from support.cuda_offline import H100, require_nvrtc
from tilewise.compute import cuda as layer
from tilewise.compute import selection, transfer
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda import compiler, driver, functions, nvrtc
from tilewise.compute.cuda.opening import open_backend
from tilewise.compute.once import Once
from tilewise.testing._cases import grouped
from tilewise.testing._data import generator

pytestmark = pytest.mark.usefixtures("plain_options")
SOURCE = "__global__ void twice(float* x, int n) { x[n] *= 2; }"
TOTAL = 1 << 24


class Driver:
    def __init__(self):
        self.log = []
        self.calls, self.failures, self.free, self.blocks = Counter(), {}, TOTAL, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            self.log.append((name, arguments))
            if name in self.failures:
                return self.failures.pop(name)
            return self.act(name, [getattr(a, "_obj", a) for a in arguments]) or 0

        return call

    def act(self, name, arguments):
        if name.startswith("cuMemcpy"):
            ctypes.memmove(*arguments[:3])
        elif name == "cuMemGetInfo_v2":
            arguments[0].value, arguments[1].value = self.free, TOTAL
        elif name == "cuMemHostAlloc":
            arguments[0].value = self.allocate(arguments[1].value).ptr
        elif name == "cuDeviceGetAttribute":
            arguments[0].value = 1
        elif name == "cuFuncGetParamInfo":
            arguments[3].value = (8, 4, 0)[arguments[1].value]
            return not arguments[3].value

    def allocate(self, nbytes):
        if "allocate" in self.failures:
            raise self.failures["allocate"]
        self.blocks.append(np.zeros(nbytes, np.uint8))
        return SimpleNamespace(ptr=self.blocks[-1].ctypes.data)


def stand_in_for_cupy(fake):
    class Stream:
        def __init__(self, ptr=7, non_blocking=False):
            self.ptr = ptr

        def __enter__(self):
            stack.append(self)

        def __exit__(self, *_):
            stack.pop()

    def pool(malloc=None):
        return SimpleNamespace(malloc=malloc, free_bytes=int, total_bytes=int, free_all_blocks=int)

    stack, failure = [Stream(0)], type("Failure", (Exception,), {})
    Stream.null = stack[0]
    cuda = SimpleNamespace(
        **dict.fromkeys(("alloc", "malloc_managed"), fake.allocate),
        Stream=Stream,
        MemoryPool=pool,
        get_current_stream=lambda: stack[-1],
        runtime=SimpleNamespace(CUDARuntimeError=failure),
        driver=SimpleNamespace(CUDADriverError=failure, ctxGetCurrent=lambda: 1),
    )
    return SimpleNamespace(cuda=cuda, get_default_memory_pool=pool)


@pytest.fixture
def fake(monkeypatch):
    require_nvrtc()
    fake = Driver()
    monkeypatch.setitem(sys.modules, "cupy", stand_in_for_cupy(fake))
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(driver, "open_card", lambda _: (H100, ctypes.c_void_p(1)))
    monkeypatch.setattr(driver, "needs_cuda_12", lambda _: False)
    for name in ("_modules", "_functions"):
        monkeypatch.setattr(functions, name, Once())
    bound_to_cupy = [
        f"{layer.__name__}.{n}" for n in ["context", "loans", "memory", "pinning", "device"]
    ]
    real = {name: sys.modules.pop(name) for name in bound_to_cupy if name in sys.modules}
    monkeypatch.setitem(selection._backends, "cuda", open_backend(0))
    for module in (sys.modules[bound_to_cupy[-1]], compiler):
        monkeypatch.setattr(module, "compile_code", lambda *_, **__: b"")
    gc.freeze()  # a collection then skips all that earlier tests left
    yield fake
    gc.collect()
    gc.unfreeze()
    for name in bound_to_cupy:
        del sys.modules[name]
    sys.modules.update(real)


def work():
    A = tw.asarray(np.ones((4, 4), np.float32), device="cuda")
    return A.copy().to_numpy()


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    ("call", "failure", "code"),
    [
        ("allocate", MemoryError(), "ALLOCATION"),
        ("allocate", ZeroDivisionError(), "BACKEND_FAULT"),
        ("cuMemcpyHtoDAsync_v2", 1, "COPY"),
        ("cuMemcpyDtoHAsync_v2", 1, "COPY"),
        ("cuLaunchKernelEx", 701, "LAUNCH"),
        ("cuMemcpyDtoHAsync_v2", 700, "LAUNCH"),
        ("cuStreamSynchronize", 719, "LAUNCH"),
        ("cuModuleLoadData", 999, "DEVICE"),
    ],
)
def test_each_failure_has_its_code_and_is_survived(fake, call, failure, code, streams):
    fake.failures[call] = failure
    with tw.options(streams=streams):
        with pytest.raises(tw.Error) as caught:
            work()
        fake.failures.clear()
        assert caught.value.code == code and work().shape == (4, 4)
    tw.synchronize()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_the_card(fake):
    A = tw.asarray(np.ones(4, np.float32), device="cuda")
    if not (child := os.fork()):
        refusals = 0
        try:
            for use in (A.to_numpy, A.copy, work):
                try:
                    use()
                except tw.BackendUnavailableError as error:
                    refusals += "spawn" in str(error)
            fake.failures["cuEventRecord"] = 3
            tw.synchronize()
            os._exit(refusals)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert A.to_numpy().tolist() == [1] * 4


def test_unified_memory_past_what_is_free_is_never_asked_for(fake):
    backend, fake.free = tw.compute.get_backend("cuda"), 1000
    with tw.options(memory="unified"):
        with pytest.raises(tw.compute.AllocationError, match=r"1,001 bytes.* 1,000 of"):
            backend.allocate(1001)
        assert not fake.blocks
        buffer = backend.upload(np.arange(9, dtype=np.uint8))
    assert backend.host_view(buffer.part(7, 2)).tolist() == [7, 8]
    assert fake.calls["cuMemPrefetchAsync"] == 1


def test_small_blocks_share_a_slab_except_on_a_side_stream(fake):
    backend = tw.compute.get_backend("cuda")
    starts = sorted(backend.allocate(nbytes).address for nbytes in [1, 512] * 32)
    assert len(fake.blocks) == 2 and np.diff(starts).min() == 512
    backend.side_queue(0).run(backend.allocate, 8)
    assert fake.blocks[-1].nbytes == 8


def test_large_copies_reuse_pinned_buffers(fake, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(transfer, "LEAST_STAGED", 8192)
    values, stream = np.arange(9000.0).reshape(3, 3000), layer.new_stream()
    with tw.options(threads=3):
        for source in (values, values.T, values[:, ::-2]):
            assert_array_equal(stream.upload(source).read(), source)
    assert fake.calls["cuMemHostAlloc"] <= 12
    locked, before = layer.pinned(values.shape), fake.calls["cuMemcpyHtoDAsync_v2"]
    stream.upload(locked[1:])
    assert fake.calls["cuMemcpyHtoDAsync_v2"] == before + 1


def test_a_source_is_compiled_once_for_each_full_set_of_options(fake, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    seen, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *a: seen.append(a[3]) or compile_cubin(*a))
    source = f"{SOURCE} // {tmp_path}"
    for options in [(), ["-fmad=false", "-arch=sm_80"]] * 2:
        layer.function(source, "twice", options)
    ours, theirs = seen
    assert {"--fmad=true", "--ftz=false", "--gpu-architecture=sm_90a"} <= set(ours)
    assert set(ours) ^ set(theirs) == {"--fmad=true", ours[-1], "-fmad=false", "-arch=sm_80"}


def test_the_kernels_of_a_statement_are_compiled_side_by_side(fake, monkeypatch):
    x = tw.asarray(np.ones((40, 40)), device="cuda")
    both = threading.Barrier(2, timeout=30)  # which one compilation after another would never pass
    monkeypatch.setattr(compiler, "compile_code", lambda *_, **__: bytes(both.wait()))
    loaded = fake.calls["cuModuleLoadData"]
    (x["i,k"] * x["k,j"] + x["j,i"]).evaluate("i,j")
    assert fake.calls["cuModuleLoadData"] == loaded + 2


def test_a_failed_compilation_refuses_the_statement_before_any_launch(fake, monkeypatch):
    x = tw.asarray(np.ones((40, 40)), device="cuda")

    def fail(*_, **__):
        raise tw.CompileError("no room")

    launched = fake.calls["cuLaunchKernelEx"]
    with monkeypatch.context() as patch, pytest.raises(tw.CompileError, match="no room"):
        patch.setattr(compiler, "compile_code", fail)
        (x["i,k"] * x["k,j"] + x["j,i"]).evaluate("i,j")
    assert fake.calls["cuLaunchKernelEx"] == launched
    (x["i,k"] * x["k,j"] + x["j,i"]).evaluate("i,j")
    assert fake.calls["cuLaunchKernelEx"] == launched + 2


def test_the_tables_of_a_grouped_product_go_up_in_one_copy_without_a_wait(fake):
    table = grouped(generator(), "float64", [5, 70], [9, 40], [13, 64], "packed", fill=1).table
    fake.calls.clear()
    choose_kernel(selection.get_backend("cuda"), table, Settings())
    assert fake.calls["cuMemcpyHtoDAsync_v2"] == 1
    assert not any("Synchronize" in name for name in fake.calls)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_a_lone_dense_product_rounds_its_own_sums(fake, dtype):
    x = tw.asarray(np.ones((40, 40)), device="cuda").astype(dtype)
    product = 2 * x["i,k"] * x["k,j"]
    assert "cuda map" not in str(product.explain("i,j"))
    assert "cuda map" in str((product + x["i,j"]).explain("i,j"))


def test_a_compile_error_holds_the_log_and_leaks_nothing(fake, monkeypatch):
    calls, call = Counter(), nvrtc._call
    monkeypatch.setattr(nvrtc, "_call", lambda name, *a: (calls.update([name]), call(name, *a)))
    for source, options, text in (("oops", (), "oops"), (SOURCE, ["--bad"], "--bad")):
        with pytest.raises(tw.CompileError, match=text):
            layer.function(source, "twice", options)
    assert calls["nvrtcCreateProgram"] == calls["nvrtcDestroyProgram"] == 2
    assert not fake.calls["cuModuleLoadData"]


def test_misuse_of_the_layer_launches_nothing(fake):
    stream, twice = layer.new_stream(), layer.function(SOURCE, "twice")
    x = stream.full(4, 1, np.int32)
    other = layer.new_stream()
    bound = stream.bind(twice, 1, x, np.int32)
    for misuse in (
        lambda: layer.function(SOURCE, "thrice"),
        lambda: layer.function(SOURCE, "twice", "--fmad=false"),
        lambda: layer.new_stream("cpu"),
        lambda: layer.pinned(3, object),
        lambda: stream.launch(twice, 1, 1, x),
        lambda: stream.launch(twice, 1, 1, x, 3),
        lambda: stream.launch(twice, 1, 1, x, np.int64(3)),
        lambda: stream.launch(twice, -1, 1, x, np.int32(3)),
        lambda: stream.capture(lambda: stream.empty(3, float)),
        lambda: bound(1),
        lambda: bound(1, 2**31),
        lambda: x.write([1, 2]),
        lambda: x.fill(0.5),
        lambda: x.read(np.empty(4)),
        lambda: x[::2],
        lambda: x[0.5:],
        lambda: x.fill(np.int64(2**40)),
        lambda: stream.full(1, np.complex128(1j), float),
        lambda: stream.capture(None),
        lambda: stream.capture(lambda: stream.wait_for(other)),
        lambda: twice.resident_blocks(1.5),
    ):
        with pytest.raises(tw.InvalidError):
            misuse()
    assert not fake.calls["cuLaunchKernelEx"]
    stream.capture(lambda: bound(1, 3))()
    assert (fake.calls["cuLaunchKernelEx"], fake.calls["cuGraphLaunch"]) == (1, 1)


def test_a_failure_is_not_taken_for_the_end_of_the_parameters(fake):
    fake.failures["cuFuncGetParamInfo"] = 700
    with pytest.raises(tw.compute.LaunchError):
        layer.function(SOURCE, "twice")


@pytest.mark.parametrize("blocks", [2**32 + 1, (1, 2**16, 1)])
def test_a_grid_is_not_cut_to_32_bits(blocks):
    with pytest.raises(tw.TooLargeError, match="one launch"):
        driver.launch_config(blocks, 32, 0, False, False, 0)


def ordering_in(fake, work):
    """The launches, the copies and the waits; a wait is the stream and the one that it awaits."""
    fake.log.clear()
    work()
    steps, recorded = [], None
    for name, arguments in fake.log:
        if name == "cuEventRecord":
            recorded = arguments[1].value or 0
        elif name == "cuStreamWaitEvent":
            steps.append((arguments[0].value or 0, recorded))
        elif name.startswith(("cuLaunch", "cuMemcpy")):
            steps.append("work")
        elif name in ("cuCtxSynchronize", "cuStreamSynchronize"):
            steps.append("card" if "Ctx" in name else "host")
    return steps


@pytest.mark.parametrize("streams", [1, 3])
def test_work_on_shared_memory_takes_its_turn_in_the_current_stream(fake, streams):
    shared, own = (tw.asarray(np.ones(4, np.float32), device="cuda") for _ in range(2))
    assert shared.__cuda_array_interface__
    with tw.options(streams=streams):
        for _ in range(3):  # a statement that repeats may take a shorter route
            shared * 2
        assert ordering_in(fake, lambda: shared * 2) == ["work"]
        with sys.modules["cupy"].cuda.Stream(55):
            assert ordering_in(fake, lambda: shared * 2) == [(0, 55), "work", (55, 0)]
            assert ordering_in(fake, lambda: own * 2) == ["work"]
            assert ordering_in(fake, shared.to_numpy)[:2] == [(0, 55), "work"]
            assert ordering_in(fake, lambda: shared.to_device("cpu"))[:2] == [(0, 55), "work"]


def test_the_host_waits_round_work_on_memory_of_an_unknown_library(fake):
    A = tw.asarray(np.ones(4, np.float32), device="cuda")
    A * 2
    tw.compute.get_backend("cuda").loans.add(A._tensor.buffer, of_stranger=True)
    assert ordering_in(fake, lambda: A * 2) == ["card", "work", "host"]


def test_lent_memory_is_reused_only_after_the_whole_card_is_idle(fake):
    backend = tw.compute.get_backend("cuda")
    for stream, waits in ((None, []), (1, []), (55, ["card"]), (-1, ["card"])):
        buffer = backend.allocate(1000)
        for _ in range(2):
            backend.lend(buffer.part(8, 8), stream)
        assert not ordering_in(fake, lambda: backend.allocate(1000))
        del buffer
        assert ordering_in(fake, lambda: [backend.allocate(1000) for _ in range(2)]) == waits
        assert not backend.loans._pointers
