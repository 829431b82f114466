"""The portable kernels: they hold no PTX, HIP compiles them, and they conform on a card."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tilewise as tw
from kernel_tour import queue_lines, queue_sparse, stops
from support.cuda_offline import H100, OfflineGpu, require_nvrtc
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda import catalogue, portable
from tilewise.compute.cuda.compiler import compile_code
from tilewise.compute.hip import open_backend
from tilewise.compute.hip.source import whole_source
from tilewise.dtypes import supported
from tilewise.testing._cases import contraction, grouped
from tilewise.testing._data import generator

ENTRIES = (
    *("map_flat", "map_boxes", "tiles", "reduce"),
    *("contract_direct", "contract_thin", "grouped_blocks", "grouped_thin"),
    *("gather", "clear", "scatter", "sparse_rows", "scan", "find", "join", "pick"),
)


@pytest.fixture(scope="module")
def variants():
    gpu = OfflineGpu(compiles=False)
    for stop in stops(portable.Plain(gpu), ("complex128", "float16")):
        stop.prepare()
    queue_sparse(gpu, "complex128")
    queue_lines(gpu, "float64")
    assert {code.entry for code in gpu.codes} == set(ENTRIES)
    return sorted(gpu.codes)


def first_and_last(variants, entry):
    codes = [code for code in variants if code.entry == entry]
    return dict.fromkeys((codes[0], codes[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES)
def test_no_ptx_and_no_shuffle_is_compiled(variants, entry):
    require_nvrtc()
    banned = tuple((name, "not portable") for name in ("asm", "__shfl_sync", "__shfl_down_sync"))
    for code in first_and_last(variants, entry):
        assert entry.encode() in compile_code(code._replace(macros=code.macros + banned), H100)


@pytest.mark.skipif(not shutil.which("hipcc"), reason="hipcc is not installed")
@pytest.mark.parametrize("entry", [e for e in ENTRIES if e not in ("clear", "scatter")])  # gather's
def test_hipcc_compiles_them_for_wavefronts_of_64(variants, entry, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    source, image = tmp_path / "kernel.hip", tmp_path / "kernel.hsaco"
    code, *_ = first_and_last(variants, entry)
    source.write_text(f"#include <hip/hip_runtime.h>\n{whole_source(code)}\n")
    command = ["hipcc", "--genco", "--offload-arch=gfx90a", "-std=c++17", source, "-o", image]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert entry.encode() in image.read_bytes()


@pytest.mark.parametrize("dtype", supported(), ids=str)
def test_they_take_every_product_when_forced(dtype):
    gpu, rng = OfflineGpu(compiles=False), generator()
    backend = SimpleNamespace(device="cuda", kernels=catalogue.kernels(gpu))
    settings = Settings(kernels=(("cuda", portable.NAMES),))
    for case in (
        contraction(rng, dtype, "ik,kj->ij", (4096, 4096, 4096)),
        grouped(rng, dtype, [300, 8], [200], [300, 1], "packed", fill=1),
    ):
        choice = choose_kernel(backend, case.table, settings)
        assert choice.kernel in portable.NAMES and "tensor cores" not in choice.launch.detail
    assert gpu.codes and all(("PORTABLE", "1") in code.macros for code in gpu.codes)


@pytest.mark.parametrize(
    "cupy", [None, SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(is_hip=False)))]
)
def test_hip_says_which_cupy_it_needs(monkeypatch, cupy):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(tw.BackendUnavailableError, match="ROCm build"):
        open_backend(0)


@pytest.fixture
def forced(cuda):
    with tw.options(kernels={"cuda": portable.NAMES}):
        yield


def _open_on_nvidia(ordinal):
    from tilewise.compute.hip.device import HipBackend

    return HipBackend(ordinal, "hip_on_nvidia")


tw.compute.register("hip_on_nvidia", _open_on_nvidia)

# The topics on single tables already run every kernel of a back end, the portable ones among them.
TestForcedOnCuda = pytest.mark.usefixtures("forced")(
    tw.testing.suite("cuda", topics=["statements"])
)
TestHipClassOnNvidia = pytest.mark.usefixtures("cuda")(tw.testing.suite("hip_on_nvidia"))
