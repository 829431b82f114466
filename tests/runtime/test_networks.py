"""Products of many factors: their order, given paths, and slices."""

import itertools
import os
import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest

import tilewise as tw
from support.scale import SCALE


def network(seed, factors, dtype=float):
    """Bonds of 1 to 4 with loops, and some indices that are open, shared by many, or diagonal."""
    rng = np.random.default_rng(seed)
    terms = [[] for _ in range(factors)]
    for index in range(2 * factors):
        for holder in rng.integers(0, factors, rng.choice([1, 2, 2, 2, 3])):
            terms[holder] += [index] * (len(terms[holder]) < 5)
    used = sorted({index for term in terms for index in term})
    output = rng.permutation(used)[: rng.integers(4)].tolist()
    extents = rng.choice([1, 2, 3, 3, 4], 2 * factors)
    arrays = [rng.integers(1, 4, extents[term]).astype(dtype) for term in terms]
    if dtype is complex:
        arrays = [array * np.exp(1j * rng.random(array.shape)) for array in arrays]
    return [*itertools.chain(*zip(arrays, terms, strict=True)), output]


def random_path(rng, factors):
    path = []
    while factors > 1:
        path.append(rng.permutation(factors)[: rng.choice([1, 2, 2, 3])].tolist())
        factors -= len(path[-1]) - 1
    return path


def lattice(side, bond):
    """Whole numbers, so that every order gives the same sum, modulo 2⁶⁴."""
    rng, terms = np.random.default_rng(0), {(i, j): [] for i in range(side) for j in range(side)}
    pairs = [(a, b) for a in terms for b in ((a[0] + 1, a[1]), (a[0], a[1] + 1)) if b in terms]
    for index, pair in enumerate(pairs):
        for site in pair:
            terms[site].append(index)
    return [x for t in terms.values() for x in (rng.integers(0, 3, [bond] * len(t)), t)] + [[]]


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_random_networks(device, seed):
    arguments = network(seed, [9, 17, 22][seed % 3], [float, complex][seed % 2])
    expected = opt_einsum.contract(*arguments, optimize="greedy")
    with tw.options(device=device):
        np.testing.assert_allclose(tw.einsum(*arguments).to_numpy(), expected, 1e-11)


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_any_path_gives_the_value_in_any_type(seed):
    arguments, rng = network(seed, 5, np.int8), np.random.default_rng(seed)
    expected = np.einsum(*arguments, dtype=np.int64)
    settings = {"optimize": random_path(rng, 5), "dtype": np.int64}
    assert tw.einsum(*arguments, **settings).to_numpy().tolist() == expected.tolist()
    for casting in ("same_kind", "unsafe"):
        out = tw.zeros(expected.shape, "float32")
        tw.einsum(*arguments, **settings, out=out, casting=casting)
        np.testing.assert_allclose(out.to_numpy(), expected, 1e-6)


def test_a_path_is_followed_in_each_spelling_and_on_any_storage():
    x = np.random.default_rng(0).random((40, 40))
    x, v = x + x.T, tw.ones(40)
    tree = cotengra.ContractionTree.from_path(
        ["ij", "jk", "k"], "i", dict.fromkeys("ijk", 40), path=[(0, 1), (0, 1)]
    )
    kinds = [{}, {"tiles": 8, "sparse": True}, {"tiles": 8, "symmetric": [(0, 1)]}]
    for kind, path in zip(
        kinds, [tree, tree.get_path(), ["einsum_path", (1, 0), (0, 1)]], strict=True
    ):
        operands = "ij,jk,k->i", tw.asarray(x, **kind), tw.asarray(2 * x), v
        with tw.profile() as profile:
            result = tw.einsum(*operands, optimize=path)
        np.testing.assert_allclose(result.to_numpy(), 2 * (x @ x).sum(1))
        (statement,) = profile.statements
        assert statement.flops == tw.explain(*operands, optimize=path).flops > 2 * 40**3
        for free in (True, False, "greedy", ("optimal", 10**9), [(1, 2), (0, 1)]):
            assert tw.explain(*operands, optimize=free).flops < 40**3


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ([(0, 1)], "leaves 2 operands"),
        (["einsum_path"], "leaves 3 operands"),
        ([(0, 1), (0, 2)], "step 2 .* from 0 to 1"),
        ([(1, 1), (0, 1)], "step 1"),
        ([(0, -1), (0, 1)], "step 1"),
        ([0, 1], "step 1"),
        ([(0, 1.0)], "step 1"),
        (3.5, "optimize is"),
    ],
)
def test_a_bad_path_is_named(path, message):
    with pytest.raises(tw.InvalidError, match=message):
        tw.einsum("i,i,i", *[tw.ones(2)] * 3, optimize=path)


def test_a_lattice_is_sliced_to_the_limit_with_little_more_work():
    arguments = lattice(7, 4)
    whole, expected = tw.explain(*arguments), opt_einsum.contract(*arguments, optimize="greedy")
    with tw.options(memory_limit=whole.scratch // 4), tw.profile() as profile:
        plan, found = tw.explain(*arguments), tw.einsum(*arguments).item()
    assert found == expected and "slices along" in plan and plan.scratch <= whole.scratch // 4
    assert profile.statements[0].flops == plan.flops < 3 * whole.flops
    with tw.options(memory_limit=2**7), pytest.raises(tw.TooLargeError, match="memory_limit"):
        tw.einsum(*lattice(5, 8))


@pytest.mark.parametrize("subscripts", ["ij,jk,kl->il", "ij,jk,ki->", "ij,jk,ik->ki"])
def test_a_given_path_is_cut_into_wide_and_uneven_slices(device, subscripts):
    rng, path = np.random.default_rng(0), [(0, 1), (0, 1)]
    values = [rng.random(shape) for shape in ((601, 3), (3, 601), (601, 601))]
    a, b, c = (tw.asarray(x[::-1].copy(), device=device)[::-1] for x in values)
    expected, out = (
        np.einsum(subscripts, *values, optimize=True),
        c if subscripts[-1] != ">" else None,
    )
    with tw.options(memory_limit=2_000_000):
        plan = tw.explain(subscripts, a, b, c, optimize=path)
        found = tw.einsum(subscripts, a, b, c, optimize=path, out=out)
    assert "each of 2 slices" in plan and plan.scratch <= 2_000_000
    np.testing.assert_allclose(found.to_numpy(), expected)


def test_a_circuit_gets_an_order_near_that_of_a_longer_search():
    grid, wire, new = np.arange(25).reshape(5, 5), list(range(25)), 25
    layers = [(g[:, o:-1:2].flat, g[:, o + 1 :: 2].flat) for o in (0, 1) for g in (grid, grid.T)]
    terms = [[q] for q in wire]
    for a, b in [pair for layer in layers for pair in zip(*layer, strict=True)] * 3:
        terms.append([new, new + 1, wire[a], wire[b]])
        wire[a], wire[b], new = new, new + 1, new + 2
    terms += [[q] for q in wire]
    with tw.options(device="reference"):
        plan = tw.explain(*[x for term in terms for x in (np.ones((2,) * len(term)), term)], [])
    assert plan.flops < 1e10  # hundreds of trials reach 2.4e9, and one greedy pass 6e11


@pytest.mark.slow
def test_every_process_finds_the_same_order_and_slices():
    program = (
        "import runpy, tilewise as tw; tw.configure(device='reference', memory_limit=2**24);"
        f"print(tw.explain(*runpy.run_path({__file__!r})['lattice'](10, 4)))"
    )
    paths = os.pathsep.join(sys.path)
    one, other = (
        subprocess.check_output(
            [sys.executable, "-c", program],
            env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": paths},
        )
        for seed in "12"
    )
    assert one == other and b"slices along" in one


def test_bonds_of_one_or_no_elements():
    *pairs, _ = lattice(40, 1)
    pairs[::2] = [np.full(x.shape, 1.001) for x in pairs[::2]]
    assert tw.einsum(*pairs, []).item() == pytest.approx(1.001**1600)
    chain = [x for n in range(20) for x in (np.ones((2 * (n != 5), 2 * (n != 4))), [n, n + 1])]
    assert tw.einsum(*chain, [0, 20]).to_numpy().tolist() == [[0, 0], [0, 0]]
