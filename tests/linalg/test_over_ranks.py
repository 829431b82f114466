from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.ranks import run_marked
from tilewise.compute.cpu.spectral import kernels as spectral
from tilewise.linalg._truncation import Truncation

SPREAD = pytest.mark.skipif("tw.world().size == 1", reason="runs under mpiexec")


def block_diagonal(blocks):
    sizes = [len(block) for block in blocks]
    return tw.asarray(scipy.linalg.block_diag(*blocks), tiles=(sizes, sizes), sparse=True)


@pytest.mark.on_ranks
@SPREAD
def test_spread_sectors_are_shared_out_by_cost(monkeypatch):
    seen, eigh = [], spectral.eigh
    monkeypatch.setattr(spectral, "eigh", lambda a: seen.append(len(a)) or eigh(a))
    a = block_diagonal([np.ones((n, n)) for n in (2, 9, 3, 8, 4)])
    w, v = tw.linalg.eigh(a)
    assert seen == [[9], [8], [2, 3, 4]][tw.world().rank]
    np.testing.assert_allclose(w.to_numpy()[-5:], [2, 3, 4, 8, 9])
    assert len(v.local_tiles()) < v.stored_tiles


@pytest.mark.on_ranks
@SPREAD
def test_spread_ranks_all_raise_what_one_finds():
    with pytest.raises(tw.linalg.LinAlgError, match="not positive definite"):
        tw.linalg.cholesky(block_diagonal([np.eye(3), -np.eye(2), np.eye(1)]))
    assert tw.linalg.inv(block_diagonal([np.eye(3) / 2, np.eye(2)]))["i,i"].sum() == 8


@pytest.mark.on_ranks
@SPREAD
def test_spread_ranks_may_factorise_their_own_arrays():
    own = tw.asarray([[tw.world().rank + 1.0]], distribution="replicated")
    for _ in range(tw.world().rank):
        assert tw.linalg.eigh(own)[0].item() == tw.world().rank + 1


@pytest.mark.on_ranks
@SPREAD
def test_spread_ranks_follow_one_decision(monkeypatch):
    if tw.world().rank:  # as if its processor rounded the other way
        monkeypatch.setattr(Truncation, "largest", lambda *_: pytest.fail("it decided too"))
    a = block_diagonal([np.diag([3.0, 1.0]), np.diag([2.0, 4.0]), np.eye(1)])
    for array in (a, tw.asarray(a.to_numpy(), tiles=2)):
        found = tw.linalg.svd(array, max_discarded=0.1)
        assert found.s.to_numpy().tolist() == [4, 3, 2] and np.isclose(found.discarded, 2 / 31)


@pytest.mark.slow
def test_factorisations_and_solvers_on_three_ranks():
    files = [x for x in Path(__file__).parent.glob("test_*.py") if x.stem != "test_scalapack"]
    report = run_marked(3, *sorted(files), "tests/solvers", cases=2)
    assert "skipped" not in report
