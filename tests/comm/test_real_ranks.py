"""Starts real ranks: for the expression suite, for what only ranks do, and to see jobs end."""

import textwrap

import pytest

import tilewise as tw
from support.ranks import launch, run_tests
from tilewise.compute import cards, selection
from tilewise.compute.host import total_memory

SUITE = [
    *(f"tests/arrays/test_{name}.py" for name in ("expressions", "sparsity", "types")),
    *(f"tests/api/test_{name}.py" for name in ("reductions", "blocks")),
]
RANDOM = "tests/arrays/test_random_expressions.py"
ONLY_ON_RANKS = "tests/comm/spread_cases.py"
# Every rank plans for itself, so the cases with many plans run on two ranks alone.
MANY_PLANS = "random or long_sums or deepest or runaway or promote_as_in_numpy or each_type"


@pytest.mark.parametrize(
    ("ranks", "distribution", "left_out"),
    [(1, "blocked", "cpu"), (3, "", "cpu or sparse-"), (4, "balanced", "cpu or dense-")],
    ids=["1", "3", "4"],
)
def test_the_expression_suite(ranks, distribution, left_out):
    """Starting ranks is slow, so three of them also run the tests of what only ranks do."""
    chosen = f"not cuda and (spread_cases or not ({left_out} or {MANY_PLANS} or devices))"
    options = {"TILEWISE_TEST_DISTRIBUTION": distribution, "TILEWISE_TEST_DEVICE": "reference"}
    run_tests(ranks, *SUITE, *[ONLY_ON_RANKS] * (ranks == 3), "-k", chosen, **options)


def test_the_expression_suite_with_tuned_kernels_and_random_cases():
    """``test_rank_plans.py`` has more random cases, on up to seven ranks."""
    batch = "not random or views_read and cpu-1 or cpu-5"
    chosen = f"not (cuda or reference or promote_as_in_numpy) and ({batch})"
    run_tests(2, *SUITE, RANDOM, "-k", chosen, TILEWISE_TEST_DISTRIBUTION="cyclic")


def test_two_ranks_share_one_gpu(cuda):
    chosen = "cuda and (not random_expressions or cuda-0)"
    run_tests(2, *SUITE, RANDOM, ONLY_ON_RANKS, "-k", chosen)


def job(ranks, body, *runner):
    head = "from mpi4py import MPI\nimport sys, tilewise as tw\n"
    head += "tw.configure(comm=MPI.COMM_WORLD, device='reference')\nrank = tw.world().rank\n"
    return launch(ranks, *runner, "-c", head + textwrap.dedent(body), timeout=120)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / rank; MPI.COMM_WORLD.Barrier()", "ZeroDivisionError"),
        ("a = tw.ones(8, tiles=2); rank or a.to_numpy()", "is at the end of the program"),
        ("a = tw.ones(8, tiles=2); MPI.Finalize() if rank else a['i'].sum()", "end of the program"),
    ],
    ids=["exception", "exit", "finalize"],
)
def test_one_rank_ends_the_job(body, message):
    done = job(2, body)
    assert done.returncode != 0
    assert message in done.stderr


def test_an_exit_aborts_the_job_under_the_runner_of_mpi4py():
    done = job(2, "MPI.COMM_WORLD.Barrier() if rank else sys.exit(7)", "-m", "mpi4py")
    assert done.returncode == 7


@pytest.mark.skipif(total_memory() < 32 << 30, reason="needs 32 GiB of memory")
def test_a_message_of_over_two_gibibytes():
    done = job(
        2,
        """
        from tilewise.plan.distribute import lowering
        lowering._ROUND_BYTES, n = 2**40, 2**28 + 2**20
        tw.configure(device="cpu", memory_limit=2**35)
        a = tw.random(n, tiles=n, distribution=lambda index: 0)
        b = a.redistribute(lambda index: 1)
        assert tw.explain("i->i", a, out=b).traffic == 8 * n > 2**31
        assert a["i"].sum() == b["i"].sum() > 0.4 * n
        """,
    )
    assert done.returncode == 0, done.stderr


def test_one_process_needs_no_mpi():
    a = tw.asarray([[1, 0], [0, 0]], tiles=1, sparse=True, distribution="cyclic")
    assert tw.world() == (0, 1) and a.owner((0, 0)) is None
    tiles = a.redistribute("balanced").local_tiles()
    assert {index: tile.tolist() for index, tile in tiles.items()} == {(0, 0): [[1]]}
    assert tw.from_tiles(tiles, (2, 2), 1, local=True).to_numpy().tolist() == [[1, 0], [0, 0]]
    with pytest.raises(tw.InvalidError, match="mpi4py communicator"):
        tw.configure(comm="world")


def test_ranks_take_the_cards_in_turn(monkeypatch):
    opened = {name: object() for name in ("cuda", "cuda:1", "cuda:2")}
    monkeypatch.setattr(selection, "_backends", opened)
    monkeypatch.setattr(cards, "_card_count", lambda: 3)
    for place, name in [(0, "cuda"), (2, "cuda:2"), (3, "cuda"), (4, "cuda:1")]:
        monkeypatch.setattr(cards, "_place", None)
        cards.take_place(place)
        cards.take_place(1)
        assert selection.get_backend("cuda") is selection.get_backend("gpu") is opened[name]
        assert selection.get_backend("cuda:0") is opened["cuda"]
