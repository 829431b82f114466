"""NumPy's surface on arrays that are spread over ranks."""

import numpy as np
import pytest

import tilewise as tw
from support.numpy_cases import CASES, check_case
from support.ranks import run_marked


@pytest.mark.slow
def test_on_two_ranks():
    assert "3 passed" in run_marked(2, __file__)


@pytest.fixture
def ranks():
    if tw.get_options()["comm"] is None:
        pytest.skip("runs on the ranks that test_on_two_ranks starts")


@pytest.mark.on_ranks
def test_spread_arrays_give_numpys_results(ranks):
    for seed, case in enumerate(CASES[::3]):
        check_case(case, seed, "reference")


@pytest.mark.on_ranks
def test_spread_arrays_are_not_gathered_unasked(ranks):
    A = tw.random((8, 8), tiles=2, device="reference")
    for gather in (np.asarray, np.from_dlpack):
        with pytest.raises(tw.InvalidError, match="to gather it"):
            gather(A)
    for result in (np.exp(A + np.arange(8)), A @ A.T, A.cumsum(0), np.triu(A), A.var(1)):
        assert 0 < len(result.local_tiles()) < result.stored_tiles
    assert np.asarray(A.sum()) == pytest.approx(A.to_numpy().sum())


@pytest.mark.on_ranks
def test_what_must_gather_a_spread_array_keeps_to_the_limit(ranks):
    A = tw.random((64, 64), seed=0, tiles=16, device="reference")
    a = A.to_numpy()
    for line in (lambda x: np.sort(x, 0), lambda x: np.roll(x, 5, 1), lambda x: np.pad(x, 3)):
        assert np.array_equal(line(A).to_numpy(), line(a))
        assert 0 < len(line(A).local_tiles()) < line(A).stored_tiles
    for line in (lambda x: x[x > 0.99], lambda x: x[np.argsort(x[0])], np.argwhere, np.unique):
        assert np.array_equal(line(A).to_numpy(), line(a))
    with tw.options(memory_limit=A.nbytes // 2):
        for gather in (np.sort, np.nonzero, np.fft.fft, np.median):
            with pytest.raises(tw.TooLargeError, match="must gather this array on every rank"):
                gather(A)
    with pytest.raises(tw.InvalidError, match="read-only"):
        A.ravel()[0] = 1
