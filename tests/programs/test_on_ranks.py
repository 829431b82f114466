"""The ranks agree once for a whole program, and still notice when they differ."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.ranks import run_marked

X, Y = np.random.default_rng(0).normal(size=(2, 12, 12)) / 4
spread = pytest.mark.skipif(tw.world().size == 1, reason="runs on the ranks that another starts")


def function(a, b, x):
    for _ in range(3):
        a = np.tanh(x * a @ b + b.T @ a) - a.T
    return a


@pytest.fixture
def arrays():
    with tw.options(device="reference"):
        return tw.asarray(X, tiles=3), tw.asarray(Y, tiles=3, distribution="cyclic")


@pytest.mark.on_ranks
@spread
def test_one_agreement_serves_all_statements(arrays, monkeypatch):
    fast, comm, subjects = tw.jit(function), arrays[0]._value.comm, []
    first, agree = fast(*arrays, 0.5), comm.agree
    with monkeypatch.context() as patch:
        patch.setattr(comm, "agree", lambda *given: subjects.append(given[0]) or agree(*given))
        second = fast(*arrays, 0.5)
    assert len(subjects) == 1
    assert_array_equal(first.to_numpy(), second.to_numpy())
    assert_allclose(first.to_numpy(), function(X, Y, 0.5), atol=1e-12)
    assert_allclose(fast(*arrays, 0.0).to_numpy(), function(X, Y, 0.0), atol=1e-12)


@pytest.mark.on_ranks
@spread
def test_ranks_that_differ_are_all_told(arrays):
    fast, rank = tw.jit(function), tw.world().rank
    fast(*arrays, 0.5)
    with pytest.raises(tw.Error, match="a program of"):
        fast(*arrays, 1.0 + rank)
    with tw.options(comm=None, device="reference"):
        whole = tw.asarray(Y)
    assert_allclose(fast(arrays[0], whole, 2.0).to_numpy(), function(X, Y, 2.0), atol=1e-12)
    whole += rank
    with pytest.raises(tw.Error, match="not spread"):
        fast(arrays[0], whole, 2.0)
    token = tw.compute.CancelToken()
    if rank:
        token.cancel()
    with tw.options(cancel=token), pytest.raises(tw.Error):
        fast(*arrays, 0.5)
    assert_allclose(fast(*arrays, 3.0).to_numpy(), function(X, Y, 3.0), atol=1e-12)


@pytest.mark.on_ranks
@spread
def test_a_rank_without_tiles_takes_part_in_steps_that_need_values():
    fast = tw.jit(lambda a: (2 * a).truncate(1.0))
    for size in (0.1, 3.0):
        a = np.pad(np.full((2, 2), size), (0, 2))
        found = fast(tw.asarray(a, tiles=2, sparse=True, device="reference"))
        assert_array_equal(found.to_numpy(), 2 * a * (size > 1))


@pytest.mark.on_ranks
@spread
def test_an_operand_is_sent_once_for_all_its_uses():
    def layers(a, b):
        for _ in range(6):
            a = np.tanh(a @ b)
        return a

    x, ranks = np.tile(X, (8, 1)), tw.world()
    A, B = (tw.asarray(values, tiles=4, device="reference") for values in (x, Y))
    fast = tw.jit(layers)
    assert_allclose(fast(A, B).to_numpy(), layers(x, Y), atol=1e-12)
    assert tw.explain("ik,kj", A, B).traffic >= Y.nbytes
    assert 0 < fast.explain(A, B).traffic <= Y.nbytes * (ranks.size - 1)


@pytest.mark.slow
def test_on_three_ranks():
    """With the random programs, since starting ranks is slow."""
    assert "skipped" not in run_marked(3, "tests/programs", device="reference")
