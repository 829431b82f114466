"""NumPy's surface on arrays that are spread over ranks."""

import numpy as np
import pytest

import tilewise as tw
from numpy_cases import CASES, check_case
from on_ranks import run_tests


def test_on_two_ranks():
    assert "2 passed" in run_tests(2, __file__, "-k", "spread")


@pytest.fixture
def ranks():
    if tw.get_options()["comm"] is None:
        pytest.skip("runs on the ranks that test_on_two_ranks starts")


def test_spread_arrays_give_numpys_results(ranks):
    for seed, case in enumerate(CASES[::3]):
        check_case(case, seed, "reference")


def test_spread_arrays_are_not_gathered_unasked(ranks):
    A = tw.random((8, 8), tiles=2, device="reference")
    for gather in (np.asarray, np.from_dlpack, lambda A: A[A > 0.5]):
        with pytest.raises(tw.InvalidError, match="to gather it"):
            gather(A)
    for result in (np.exp(A + np.arange(8)), A @ A.T, A.cumsum(0), np.triu(A), A.var(1)):
        assert 0 < len(result.local_tiles()) < result.stored_tiles
    assert np.asarray(A.sum()) == pytest.approx(A.to_numpy().sum())
