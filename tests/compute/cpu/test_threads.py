"""The packing kernel on many threads: relays and shared packing leave the bits as they are."""

import numpy as np
import pytest

import tilewise as tw
from support.scale import SCALE
from tilewise.compute import selection
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.contract import scheme, tasks
from tilewise.compute.cpu.machine import AVX2, AVX512


@pytest.fixture(autouse=True, params=[AVX2, AVX512], ids=["AVX2", "AVX-512"])
def small_products_count_as_large(request, monkeypatch):
    machine = request.param._replace(level2=128 << 10)
    monkeypatch.setitem(selection._backends, "cpu", CpuBackend(machine))
    monkeypatch.setattr(tasks, "_LEAST_LEG", 1)
    monkeypatch.setattr(scheme, "_LEAST_HELD", 8)
    monkeypatch.setattr(scheme, "_NARROW", 100)
    with tw.options(kernels={"cpu": ["packing contract"]}):
        yield


def check(rng, subscripts, extents, dtype, threads):
    """Returns the plan on ``threads``."""
    terms = subscripts.replace("->", ",").split(",")
    a, b, c = (rng.normal(size=[extents[i] for i in term]) for term in terms)
    if dtype == "complex128":
        a, b, c = (x + 1j * rng.normal(size=x.shape) for x in (a, b, c))
    left, right, out = map(",".join, terms)
    expression = tw.asarray(a)[left].conj() * tw.asarray(b)[right]
    results = []
    for count in (1, threads, threads):
        with tw.options(threads=count):
            C = tw.asarray(c)
            C[out] += expression
            results.append(C.to_numpy())
    expected = c + np.einsum(subscripts, a.conj(), b, optimize=True)
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-11)
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    with tw.options(threads=threads):
        C[out] = expression
        np.testing.assert_allclose(C.to_numpy(), expected - c, rtol=0, atol=1e-11)
        return str(expression.explain(out))


@pytest.mark.parametrize(
    ("subscripts", "sizes", "notes"),
    [
        ("ik,jk->ij", (41, 1100, 403), "shared packing, relayed"),
        ("ik,jk->ji", (41, 1100, 403), "shared packing, relayed"),
        ("jk,ki->ij", (41, 1100, 403), "shared packing, relayed"),
        ("ik,kj->ij", (260, 1300, 250), "blocks, relayed"),
        ("ik,jk->ij", (20, 9000, 200), "split sum"),
    ],
)
def test_each_way_of_sharing_a_product(subscripts, sizes, notes):
    extents = dict(zip(dict.fromkeys(subscripts[:5].replace(",", "")), sizes, strict=True))
    assert notes in check(np.random.default_rng(0), subscripts, extents, "float64", 5)


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_random_orders_of_indices(seed):
    rng = np.random.default_rng(seed)
    most = {"i": 9, "j": 12, "a": 30, "b": 25, "c": 50, "d": 40}
    extents = {index: int(rng.integers(n // 3, n)) for index, n in most.items()}
    left, right, out = ("".join(rng.permutation(list(t))) for t in ("ijcd", "abcd", "ijab"))
    dtype = rng.choice(["float64", "float64", "complex128"])
    check(rng, f"{left},{right}->{out}", extents, dtype, int(rng.integers(2, 12)))
