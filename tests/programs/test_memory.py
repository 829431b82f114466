"""Under ``memory_limit``, large intermediates are computed in slices and never stored."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from support.equation_cases import random_equations
from support.scale import SCALE

RNG = np.random.default_rng(0)


def triples_energy(xp, t1, t2, vovv, ovoo, oovv, o, v, shift):
    """The (T) correction over spin orbitals, as the textbooks have it."""

    def permuted(x):
        x = x - xp.einsum("ijkabc->jikabc", x) - xp.einsum("ijkabc->kjiabc", x)
        return x - x.swapaxes(3, 4) - x.swapaxes(3, 5)

    connected = xp.einsum("jkae,eibc->ijkabc", t2, vovv) - xp.einsum("imbc,majk->ijkabc", t2, ovoo)
    connected, apart = permuted(connected), permuted(xp.einsum("ia,jkbc->ijkabc", t1, oovv))
    holes, particles = (x[:, None, None] + x[:, None] + x for x in (o, v))
    gaps = holes[..., None, None, None] - particles + shift
    return (connected * (connected + apart) / gaps).sum() / 36, abs(connected).max(axis=(3, 4, 5))


def triples_arrays(o, v):
    shapes = [(o, v), (o, o, v, v), (v, o, v, v), (o, v, o, o), (o, o, v, v)]
    return [*(RNG.normal(size=shape) for shape in shapes), -1 - RNG.random(o), 1 + RNG.random(v)]


@pytest.mark.one_process("programs are not sliced on ranks")
def test_the_triples_are_never_stored(device):
    arrays, fast = triples_arrays(5, 7), tw.jit(triples_energy)
    given, whole = [tw.asarray(x, device=device) for x in arrays], 8 * 35**3
    with tw.options(streams=1, execution_space=None):  # else the figures leave statements out
        unlimited = fast.explain(tw, *given, 0.1)
        with tw.options(memory_limit=whole // 2):
            limited = fast.explain(tw, *given, 0.1)
    with tw.options(memory_limit=whole // 2):
        found = fast(tw, *given, 0.1)
    assert limited.scratch <= whole // 2 < whole < unlimited.scratch
    assert limited.flops < 4 * unlimited.flops
    for ours, theirs in zip(found, triples_energy(np, *arrays, 0.1), strict=True):
        assert_allclose(ours.to_numpy(), theirs, rtol=1e-11)


@pytest.mark.one_process("programs are not sliced on ranks")
def test_an_intermediate_beyond_any_memory_has_a_program():
    def closest(x):
        distances = abs(x[:, None] - x)
        return tw.exp(-distances).sum(axis=1), (distances * distances).sum()

    found = tw.jit(closest).explain(tw.zeros(1 << 20))
    assert found.scratch < 1 << 38 and "slices" in found


def test_a_value_that_is_needed_twice_is_computed_twice():
    def centred(a, b):
        product = a[:, None] * b[::-1]
        return (product - product.mean()).max(axis=0)

    a, b = RNG.normal(size=(2, 101))
    with tw.options(memory_limit=8000):
        assert tw.jit(centred).explain(a, b).scratch <= 8000 + a.nbytes
        assert_allclose(tw.jit(centred)(a, b).to_numpy(), centred(a, b))


@pytest.mark.parametrize("batch", range(SCALE))
def test_random_equations_in_little_room(batch):
    for seed in range(4 * batch, 4 * batch + 4):
        check(seed)


def check(seed):
    function, kinds = random_equations(seed)
    arrays = [RNG.normal(size=[{"o": 4, "v": 5}[space] for space in kind]) for kind in kinds]
    expected = function(np.einsum, 0.3, *arrays)
    with tw.options(device="reference", memory_limit=6000):
        found = tw.jit(function)(tw.einsum, 0.3, *map(tw.asarray, arrays))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours.to_numpy(), theirs, atol=1e-11 * max(abs(theirs).max(), 1))
