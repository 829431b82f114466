"""Rearranged sums of products keep their values, and lose the work that they should."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from support.equation_cases import random_equations
from support.scale import SCALE
from tilewise.programs import optimise

RNG = np.random.default_rng(0)


def random_array(kind, seed, device):
    """Dense for an even seed, and else under a rule. Every third seed mixes in complex ones."""
    sizes = {"o": [1, 1], "v": [2, 1] if seed % 4 else [1, 1]}
    axes = [tw.Axis(sizes[space], charges=[0, 1], group="Z2") for space in kind]
    dtype = complex if seed % 3 == 0 and RNG.random() < 0.5 else float
    rule = tw.Rule([1] * len(kind)) if seed % 2 and kind else None
    shape, own = [axis.extent for axis in axes], int(RNG.integers(1000))
    return tw.random.normal(size=shape, seed=own, dtype=dtype, tiles=axes, rule=rule, device=device)


@pytest.mark.on_ranks
@pytest.mark.parametrize("batch", range(SCALE))
def test_random_equations(device, batch):
    count = 12 if device == "reference" and tw.world().size == 1 else 2
    for seed in range(batch * count, (batch + 1) * count):
        check(seed, device)


def check(seed, device):
    function, kinds = random_equations(seed)
    fast, arrays = tw.jit(function), [random_array(kind, seed, device) for kind in kinds]
    expected = function(np.einsum, -0.7, *(x.to_numpy() for x in arrays))
    for found, wanted in zip(fast(tw.einsum, -0.7, *arrays), expected, strict=True):
        size = max(abs(x).max() for x in expected)
        assert_allclose(found.to_numpy(), wanted, atol=1e-11 * (1 + size), err_msg=f"seed {seed}")


N = 32
A, B, C, X = (tw.asarray(x) for x in RNG.normal(size=(4, N, N)))


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
@pytest.mark.parametrize(
    ("products", "function"),
    [
        (1, lambda a, b, c, x: a @ x + 2 * b @ x - (x.T @ c.T).T.copy()),
        (1, lambda a, b, c, x: a @ x + b @ x + a @ c + b @ c),
        (2, lambda a, b, c, x: a @ b @ x + a @ c @ x + a @ x),
        (3, lambda a, b, c, x: (tw.einsum("ij,jk,kl", a, b, c), tw.einsum("ij,jk,kl", x, b, c))),
        (1, lambda a, b, c, x: tw.einsum("ik,kj->ij", a, x) - tw.einsum("jk,ki->ij", a, x)),
        (0, lambda a, b, c, x: a @ b @ c @ x[0]),
    ],
)
def test_matrix_products_that_remain(products, function):
    fast = tw.jit(function)
    assert round(fast.explain(A, B, C, X).flops / (2 * N**3)) == products
    assert_allclose(np.array(fast(A, B, C, X)), np.array(function(A, B, C, X)), atol=1e-10)


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
def test_a_permutation_operator_is_applied_once_to_all_its_terms():
    def function(a, b, c, x):
        total = tw.zeros((N, N))
        for left, right in [(a, b), (c, x), (b, c)]:
            term = left @ right
            total += term - tw.einsum("ij->ji", term)
        return total

    fast = tw.jit(function)
    assert len(fast.explain(A, B, C, X).kernels) == 4
    assert_allclose(fast(A, B, C, X).to_numpy(), function(A, B, C, X).to_numpy(), atol=1e-10)


def test_extreme_and_zero_constants_stay_where_they_stand():
    def function(a, b):
        return (1e-200 * a) @ (1e-200 * b), 0 * (a / 0.0) @ b + a

    large = tw.asarray(1e200 * np.eye(3))
    product, undefined = tw.jit(function)(large, large)
    assert_allclose(product.to_numpy(), np.eye(3))
    assert np.isnan(undefined.to_numpy()).all()


def test_a_long_accumulation_keeps_few_arrays_alive():
    def function(a, b):
        total = a @ b
        for n in range(1, 40):
            total += tw.sin(a * n) @ tw.cos(b / n)
        return total

    assert tw.jit(function).explain(A, B).scratch < 8 * A.nbytes


def test_near_extents_and_later_runs_reuse_the_search(monkeypatch, tmp_path):
    def function(*arrays):
        return sum(a @ b @ arrays[0] for a in arrays for b in arrays)

    searches, search = [], optimise.factored
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(optimise, "factored", lambda x: searches.append(x) or search(x))
    for n in (10, 11, 12):
        arrays = RNG.normal(size=(5, n, n))
        assert_allclose(tw.jit(function)(*arrays).to_numpy(), function(*arrays), atol=1e-10)
    assert len(searches) == 1
