"""Index names and the names of spaces never reach a kernel's source."""

import sys

import numpy as np

import tilewise as tw
from support.cuda_offline import OfflineGpu
from tilewise.compute.backend import Settings
from tilewise.compute.cpu.native import jit
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cuda import catalogue, portable
from tilewise.runtime import launches

MARK = "telltale"


def statements():
    i, j, k = (f"{MARK}_{name}" for name in ("asm", "__global__", "名"))
    axis = tw.Axis([2, 3], spaces={f'"; }} {MARK}(); //\n#define': 0})
    A = tw.ones((5, 5), tiles=(axis, axis))
    S = tw.asarray(np.eye(5), tiles=(axis, axis), sparse=True)
    for X in (A, S):
        tw.Array()[f"{i},{j}"] = X[f"{i},{k}"] * X[f"{k},{j}"]
    tw.Array()[i] = np.sqrt(A[f"{i},{j}"]).max(j) + 2


def forget_cpu_kernels(monkeypatch, directory):
    """So that each is written anew, whatever ran before."""
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(directory))
    monkeypatch.setattr(jit, "_addresses", {})
    planners = ("tilewise.compute.cpu.contract", "tilewise.compute.cpu.elementwise")
    for module in [each for name, each in sys.modules.items() if name.startswith(planners)]:
        for value in vars(module).values():
            if hasattr(value, "cache_clear") and value.__module__ == module.__name__:
                value.cache_clear()


def test_on_the_cpu_and_on_cards(monkeypatch, plain_options, tmp_path):
    tables, sources = [], []
    choose, text = launches.choose_kernel, Function.text

    def choosing(backend, table, settings):
        tables.append(table)
        return choose(backend, table, settings)

    def writing(function, name):
        sources.append(text(function, name))
        return sources[-1]

    monkeypatch.setattr(launches, "choose_kernel", choosing)
    monkeypatch.setattr(Function, "text", writing)
    forget_cpu_kernels(monkeypatch, tmp_path)
    statements()
    with tw.options(kernels={"cpu": ["small map"]}):  # the general planner's tables too
        statements()
    assert len({type(table) for table in tables}) == 4 and len(sources) >= 4

    gpu = OfflineGpu(compiles=False)
    for kernel in (*catalogue.kernels(gpu), *portable.kernels(gpu)):
        for table in tables:
            if isinstance(table, kernel.takes) and "cublas" not in kernel.name.lower():
                kernel.prepare(table, Settings())
    assert len(gpu.codes) >= 4
    sources += [code.source for code in gpu.codes]
    assert not [source for source in (*sources, *map(repr, tables)) if MARK in source]
