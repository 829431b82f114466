"""Which kernel takes a contraction, what it costs in memory, and how BLAS is driven."""

import ctypes
import json
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import tilewise as tw
from tilewise.compute import selection
from tilewise.compute.backend import Launch, Settings, choose_kernel
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.contract import blas
from tilewise.compute.cpu.machine import AVX2, AVX512
from tilewise.compute.selection import get_backend
from tilewise.dtypes import TUNED
from tilewise.tables import Dim
from tilewise.tables.build import make_contraction
from tilewise.testing._cases import contraction, grouped
from tilewise.testing._check import check
from tilewise.testing._data import generator

needs_blas = pytest.mark.skipif(blas.find_blas() is None, reason="NumPy has no optimised BLAS")


@pytest.fixture
def avx2(monkeypatch):
    monkeypatch.setitem(selection._backends, "cpu", CpuBackend(AVX2))


def product(m, n, k, dtype="float64"):
    groups = [[], [Dim(m, k, 0, n)], [Dim(n, 0, 1, 1)], [Dim(k, 1, n, 0)]]
    return make_contraction(np.dtype(dtype), groups)


def choose(table, threads=1, first=()):
    return choose_kernel(get_backend("cpu"), table, Settings(threads, kernels=(("cpu", first),)))


@needs_blas
@pytest.mark.parametrize(
    ("table", "threads", "kernel", "reason"),
    [
        (product(600, 600, 600), 1, "blas", None),
        (product(4096, 4096, 4096), 16, "blas", None),
        (product(600, 600, 600), 16, "packing contract", "spinning"),
        (product(600, 40, 600), 1, "packing contract", "is under 512"),
        (product(600, 600, 600, "int32"), 1, "packing contract", "no routine for int32"),
        (product(600, 1, 600), 1, "sweeping contract", "is under 512"),
    ],
)
def test_blas_takes_only_what_it_is_best_at(avx2, table, threads, kernel, reason):
    choice = choose(table, threads)
    assert choice.kernel == kernel
    assert reason is None or reason in dict(choice.declined)["blas"]


@needs_blas
@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_blas_in_every_transposition(avx2, dtype, monkeypatch):
    monkeypatch.setattr(blas, "LEAST_EXTENT", 2)
    monkeypatch.setattr(blas, "LEAST_FLOPS", 0)
    rng, accepted = generator("blas", dtype), 0
    for a, b, c in np.ndindex(2, 2, 2):
        subscripts = f"b{('ik', 'ki')[a]},b{('kj', 'jk')[b]}->b{('ij', 'ji')[c]}"
        for flags in ({}, {"conj_a": False, "conj_b": False}):
            case = contraction(rng, dtype, subscripts, (2, 13, 10, 7), "padded", **flags)
            accepted += choose(case.table, first=("blas",)).kernel == "blas"
            check("cpu", case, rng)
    assert accepted >= 8


@needs_blas
def test_blas_runs_on_the_threads_asked_for_and_is_left_as_it_was(avx2, monkeypatch):
    controller, seen = blas.find_blas().controller, []
    if controller is None:
        pytest.skip("this BLAS has no thread count")
    spy = ctypes.CFUNCTYPE(None)(lambda: seen.append(controller.num_threads))
    monkeypatch.setattr(blas.Blas, "gemm", lambda *_: ctypes.cast(spy, ctypes.c_void_p).value)
    launch, buffer = choose(product(600, 600, 600)).launch, get_backend("cpu").allocate(0)
    with threadpool_limits(2):
        launch.run(buffer, (buffer, buffer), (np.float64(1),), buffer)
        assert (seen, controller.num_threads) == ([1], 2)


@needs_blas
def test_openblas_gives_way_to_the_packing_kernel_with_avx512():
    choice = choose_kernel(CpuBackend(AVX512), product(600, 600, 600), Settings())
    assert (choice.kernel == "blas") == (blas.find_blas().name != "openblas")


def test_without_a_known_blas_the_packing_kernel_serves(avx2, monkeypatch):
    monkeypatch.setattr(blas, "find_blas", lambda: None)
    choice = choose(product(600, 600, 600))
    assert choice.kernel == "packing contract"
    assert "no optimised BLAS" in dict(choice.declined)["blas"]


def test_small_work_stays_on_the_calling_thread():
    launch = choose(product(8, 8, 8), threads=16).launch
    assert launch.detail.endswith(", 1 thread")
    assert launch.workspace == 0


@pytest.mark.parametrize(
    "sizes",
    [(400, 400, 400), (24, 10**5, 24), (8, 8, 10**6), (1, 2000, 2000), (2000, 1, 2000)],
    ids=str,
)
def test_sixteen_threads_find_work_in_any_shape(sizes):
    assert choose(product(*sizes), threads=16).launch.detail.endswith("16 threads")


@pytest.mark.parametrize("dtype", ["float64", "int8", "float16"])
@pytest.mark.parametrize("style", ["permuted", "windows"])
def test_grouped_workspace_stays_under_its_allowance(dtype, style):
    rng = generator("workspace", dtype, style)
    for edges in ([1] * 30, [3, 70, 9, 100]):
        table = grouped(rng, dtype, edges, edges, edges, style).table
        assert choose(table).launch.workspace <= table.workspace_allowance


def test_tiles_that_need_no_packing_get_none_without_an_allowance():
    table = grouped(generator("allowance"), "float64", [96] * 2, [96] * 2, [96] * 2, "packed").table
    assert choose(table, first=("grouped contract",)).launch.workspace > 0
    launch = choose(
        replace(table, gathered=table.workspace_allowance), first=("grouped contract",)
    ).launch
    assert isinstance(launch, Launch)
    assert launch.workspace == 0


def test_description_is_fit_for_json():
    facts = json.loads(json.dumps(get_backend("cpu").describe()))
    assert facts["device"] == "cpu"
    assert facts["vector_bits"] in (128, 256, 512)
    assert {"processor", "blas", "blas_version", "blas_threads"} <= set(facts)


@pytest.mark.parametrize("subscripts", ["jdic,acbd->ibja", "dicj,bdca->ibja", "idjc,adbc->abij"])
def test_gathered_operands_are_not_copied_again(subscripts):
    edges, allowed = (3, 5, 9), np.indices((3,) * 4).sum(axis=0) % 3 == 0
    values = np.random.default_rng(0).integers(1, 4, (17,) * 4).astype(float)
    values *= allowed[np.ix_(*[np.repeat(range(3), edges)] * 4)]
    A = tw.asarray(values, tiles=[edges] * 4, sparse=True)
    C = tw.einsum(subscripts, A, A)
    assert np.array_equal(C.to_numpy(), np.einsum(subscripts, values, values, optimize=True))
    assert tw.explain(subscripts, A, A).scratch <= 1.03 * (2 * A.nbytes + C.nbytes)
