"""The sweeping kernel, along every run that it could choose."""

from functools import partial

import numpy as np
import pytest

from tilewise.compute import selection
from tilewise.compute.backend import Kernel, Settings, choose_kernel
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.contract.sweep.lanes import prepare_lanes, ways
from tilewise.compute.cpu.machine import AVX2, AVX512, NEON
from tilewise.tables import Contraction
from tilewise.testing._cases import contraction
from tilewise.testing._check import check, check_sums
from tilewise.testing._data import generator, pick

MACHINES = [unit._replace(level2=4 << 10, level3=16 << 10) for unit in (AVX512, AVX2, NEON)]


def each_way(monkeypatch, machine, case):
    """Makes each way in turn the only kernel of the CPU."""
    for way in ways(machine, case.table):
        backend = CpuBackend(machine)
        backend.kernels = [Kernel("sweep", Contraction, partial(prepare, machine, way))]
        monkeypatch.setitem(selection._backends, "cpu", backend)
        yield way


def prepare(machine, way, table, settings):
    return prepare_lanes(machine, table, way._replace(cycles=1e9), settings.threads)


@pytest.mark.parametrize(
    ("subscripts", "extents", "roles"),
    [
        ("ik,k->i", (37, 301), {"k"}),
        ("ki,k->i", (301, 37), {"m"}),
        ("ki,k->i", (3, 7001), {"m"}),
        ("kji,k->ij", (5, 9, 70), {"m"}),
        ("ik,kj->ij", (67, 11, 45), {"m", "k"}),
        ("ikb,kjb->ijb", (13, 21, 3, 35), {"batch"}),
        ("ikb,jbk->bij", (3, 41, 2, 12), {"batch"}),
        ("hik,jkl->hjli", (20, 3, 9, 2, 22), {"m", "batch"}),
    ],
)
@pytest.mark.parametrize("machine", MACHINES[:2], ids=lambda machine: machine.unit)
def test_every_way_gives_the_product(monkeypatch, machine, subscripts, extents, roles):
    rng, seen = generator("ways", subscripts, extents), set()
    for accumulate in (False, True):
        case = contraction(rng, "float64", subscripts, extents, accumulate=accumulate)
        for way in each_way(monkeypatch, machine, case):
            check_sums("cpu", case, rng)
            seen.add(way.role)
    assert seen >= roles


@pytest.mark.parametrize("dtype", ["float32", "complex64", "complex128", "float16", "int8", "bool"])
def test_types_in_random_layouts(monkeypatch, dtype):
    rng, checked = generator("sweep", dtype), 0
    for _ in range(4):
        terms = ("".join(rng.permutation(list(term))) for term in ("bikl", "bjkl", "bij"))
        extents = rng.integers(2, (20, 60, 6, 30, 4)).tolist()
        style = pick(rng, ("packed", "packed", "padded"))
        case = contraction(rng, dtype, "{},{}->{}".format(*terms), extents, style)
        for _ in zip(range(2), each_way(monkeypatch, pick(rng, MACHINES), case), strict=False):
            check_sums("cpu", case, rng)
            checked += 1
    assert checked >= 4


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.unit)
def test_an_infinite_term_in_a_ragged_sum_counts_once(monkeypatch, machine):
    rng = generator("infinite")
    case = contraction(rng, "float64", "ik,k->i", (11, 11), accumulate=False)

    def edit(_, a, b):
        b[0][...] = 2
        np.fill_diagonal(a[0], np.inf)

    assert "k" in [way.role for way in ways(machine, case.table)]
    for _ in each_way(monkeypatch, machine, case):
        check("cpu", case, rng, edit=edit)


@pytest.mark.parametrize(
    ("subscripts", "extents", "kernel"),
    [
        ("ik,k->i", (700, 700), "sweeping contract"),
        ("ki,kj->ij", (1400, 3, 700), "sweeping contract"),
        ("ikb,kjb->ijb", (16, 300, 4, 200), "sweeping contract"),
        ("k,k->", (300_000,), "thin contract"),
        ("ik,kj->ij", (400, 400, 400), "packing contract"),
    ],
)
def test_it_takes_only_what_memory_bounds(subscripts, extents, kernel):
    table = contraction(generator("choice"), "float64", subscripts, extents).table
    choice = choose_kernel(CpuBackend(AVX512), table, Settings())
    assert choice.kernel == kernel
    assert choice.launch.workspace < table.traffic / 2
