import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.ranks import run_tests
from tilewise.linalg._host import Host
from tilewise.linalg._truncation import Truncation

SPREAD = pytest.mark.skipif("tw.world().size == 1", reason="runs under mpiexec")


def block_diagonal(blocks):
    sizes = [len(block) for block in blocks]
    return tw.asarray(scipy.linalg.block_diag(*blocks), tiles=(sizes, sizes), sparse=True)


@SPREAD
def test_spread_sectors_are_shared_out_by_cost(monkeypatch):
    seen, eigh = [], Host._eigh
    monkeypatch.setattr(Host, "_eigh", lambda *given: seen.append(len(given[1])) or eigh(*given))
    a = block_diagonal([np.ones((n, n)) for n in (2, 9, 3, 8, 4)])
    w, v = tw.linalg.eigh(a)
    assert seen == [[9], [8], [2, 3, 4]][tw.world().rank]
    np.testing.assert_allclose(w.to_numpy()[-5:], [2, 3, 4, 8, 9])
    assert len(v.local_tiles()) < v.stored_tiles


@SPREAD
def test_spread_ranks_all_raise_what_one_finds():
    with pytest.raises(tw.linalg.LinAlgError, match="not positive definite"):
        tw.linalg.cholesky(block_diagonal([np.eye(3), -np.eye(2), np.eye(1)]))
    assert tw.linalg.inv(block_diagonal([np.eye(3) / 2, np.eye(2)]))["i,i"].sum() == 8


@SPREAD
def test_spread_ranks_may_factorise_their_own_arrays():
    own = tw.asarray([[tw.world().rank + 1.0]], distribution="replicated")
    for _ in range(tw.world().rank):
        assert tw.linalg.eigh(own)[0].item() == tw.world().rank + 1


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
    chosen = {
        "test_svd_and_qr": [
            "svd_agrees_with_scipy[cpu-None-{}]",
            "qr_agrees_with_scipy[cpu-full-{}]",
        ],
        "test_eigh": ["eigh_agrees_with_scipy[cpu-1-{}]"],
        "test_systems": ["solve_agrees_with_scipy[cpu-settings0-{}]"],
        "test_any_rank": ["lstsq_agrees_with_scipy[cpu-deficient-{}]"],
        "test_square_matrices": [
            "determinants_agree_with_numpy[cpu-{}]",
            "eig_agrees_with_scipy[cpu-{}]",
        ],
    }
    cases = [
        f"tests/linalg/{file}.py::test_{case.format(seed)}"
        for file, cases in chosen.items()
        for case in cases
        for seed in (4, 5)
    ]
    spread = [f"{__file__}::{name}" for name in globals() if name.startswith("test_spread")]
    report = run_tests(
        3,
        *spread,
        *cases,
        "tests/linalg/test_batches.py::test_each_element_gets_its_own_result[cpu-stack-lstsq]",
        "tests/linalg/test_batches.py::test_each_element_gets_its_own_result[cpu-nest-svd]",
        "tests/solvers/test_kinds_of_array.py",
        "-k",
        "not (cuda or misuse or any_size)",
    )
    assert "skipped" not in report
