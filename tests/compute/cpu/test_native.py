"""The compiler, its cache, the thread pool, and conversions that some processors do in software."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cpu.native import jit, numbers
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.values import I64
from tilewise.compute.selection import get_backend
from tilewise.dtypes import bfloat16
from tilewise.tables import Placement
from tilewise.tables.build import make_map
from tilewise.tables.program import copy_program

PRODUCT = """
import numpy as np, tilewise as tw
x = np.arange(40000.0).reshape(200, 200) % 7
def multiply():
    with tw.options(threads=4):
        assert (tw.einsum("ik,kj->ij", x, x).to_numpy() == x @ x).all()
multiply()
"""


def run_python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": str(Path(tw.__file__).parents[1]), **environment}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)


def test_allocating_does_not_load_the_compiler():
    run_python(
        "import sys; from tilewise.compute.cpu import CpuBackend; CpuBackend().allocate(1 << 20);"
        "assert not {'llvmlite', 'numba'} & set(sys.modules)"
    )


def test_a_second_process_compiles_nothing_unless_the_cache_is_damaged(tmp_path):
    no_compiler = "from tilewise.compute.cpu.native import jit; jit._compile = None\n"
    no_compiler += "jit.Function.text = None\n"
    run_python(PRODUCT, TILEWISE_CACHE_DIR=str(tmp_path))
    entries = list((tmp_path / "cpu").iterdir())
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    run_python(PRODUCT, TILEWISE_CACHE_DIR=str(tmp_path))
    run_python(no_compiler + PRODUCT, TILEWISE_CACHE_DIR=str(tmp_path))


def test_cached_kernels_find_the_c_library(tmp_path):
    code = (
        "import numpy as np, tilewise as tw; x = np.arange(1.0, 20); X = tw.asarray(x);"
        "assert np.allclose((np.exp(X) + np.log10(X)).to_numpy(), np.exp(x) + np.log10(x))"
    )
    for _ in range(2):
        run_python(code, TILEWISE_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_workers_of_its_own():
    run_python(
        PRODUCT
        + """
import os
from tilewise.compute.cpu.native.pool import the_pool
if not os.fork():
    before = the_pool().threads
    multiply()
    os._exit((before, the_pool().threads) != (1, 4))
assert os.wait()[1] == 0
multiply()
"""
    )


def test_workers_wake_after_sleeping():
    x = np.random.default_rng(0).integers(-9, 9, (300, 300)).astype(float)
    with tw.options(threads=3):
        for pause in (0, 0.02, 0, 0.001, 0.02):
            time.sleep(pause)
            np.testing.assert_array_equal(tw.einsum("ik,kj->ij", x, x).to_numpy(), x @ x)


def test_a_faulty_kernel_is_a_compile_error():
    def faulty():
        f = Function()
        f.emit(I64, "no such instruction")
        return f

    with pytest.raises(tw.CompileError, match="'faulty' did not compile"):
        jit.compiled(faulty)


def converted(values, target):
    backend, target = get_backend("cpu"), np.dtype(target)
    place = Placement(np.zeros(1, np.int64), np.ones((1, 1), np.int64))
    table = make_map(copy_program(values.dtype, target), np.array([[len(values)]]), place, [place])
    out, launch = (
        backend.allocate(len(values) * target.itemsize),
        choose_kernel(backend, table, Settings()).launch,
    )
    launch.run(out, [backend.upload(values.view(np.uint8))], (), backend.allocate(launch.workspace))
    return out.memory.view(target)


@pytest.mark.parametrize("in_software", [False, True])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_float16_and_every_tie_between_two(wide, in_software, monkeypatch):
    if in_software:
        monkeypatch.setattr(numbers, "_converts_halves", lambda: False)
        monkeypatch.setattr(jit, "_addresses", {})
        monkeypatch.setattr(jit, "_WRITERS", f"{jit._WRITERS} in software")
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(wide)
        np.testing.assert_array_equal(converted(halves, wide), exact)
        ties = np.append((exact[:-1] + exact[1:]) / 2, wide([65520, -65520, 1e30]))
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        np.testing.assert_array_equal(converted(values, np.float16), values.astype(np.float16))


@pytest.mark.parametrize("source", ["float64", "int32", "int64", "uint64"])
def test_bfloat16_is_rounded_once(source):
    top = {"float64": 50, "int32": 30, "int64": 62, "uint64": 63}[source]
    # Just beside a tie, where a rounding to float32 would land on it.
    ties = [(1 << top) + (odd << top - 8) for odd in (1, 3)]
    values = np.array(
        [ties[0] - 1, ties[0], ties[0] + 1, ties[1] - 1, ties[1], ties[1] + 1], source
    )
    expected = 2.0**top * (1 + np.array([0, 0, 1, 1, 2, 2]) / 128)
    np.testing.assert_array_equal(converted(values, bfloat16()).astype(float), expected)
    if source != "uint64":
        np.testing.assert_array_equal(converted(-values, bfloat16()).astype(float), -expected)


def test_a_long_float32_sum_keeps_its_accuracy():
    total = tw.full(1 << 24, 0.1, dtype="float32")["i"].sum()
    assert total == pytest.approx(float(np.float32(0.1)) * (1 << 24), rel=1e-5)
