"""Starts real ranks: for the expression suite, for what only ranks do, and to see jobs end."""

import textwrap

import pytest

import tilewise as tw
from support.ranks import launch, run_tests
from tilewise.compute import cards, selection
from tilewise.compute.host import total_memory

pytestmark = pytest.mark.one_process("it starts or simulates ranks of its own")

SUITE = [
    *(f"tests/arrays/test_{name}.py" for name in ("expressions", "sparsity", "types")),
    *(f"tests/api/test_{name}.py" for name in ("reductions", "blocks")),
]
RANDOM = "tests/arrays/test_random_expressions.py"
ONLY_ON_RANKS = "tests/comm/spread_cases.py"


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "distribution"), [(1, "blocked"), (3, ""), (4, "balanced")])
def test_the_expression_suite(ranks, distribution):
    options = {"TILEWISE_TEST_DISTRIBUTION": distribution, "TILEWISE_TEST_DEVICE": "reference"}
    run_tests(ranks, *SUITE, "-m", "not many_plans", "--device=reference", **options)


@pytest.mark.slow
def test_what_only_ranks_do():
    run_tests(3, ONLY_ON_RANKS, "--device=reference", TILEWISE_TEST_DEVICE="reference")


@pytest.mark.slow
def test_the_expression_suite_with_tuned_kernels_and_random_cases():
    """``test_rank_plans.py`` has more random cases, on up to seven ranks."""
    run_tests(2, *SUITE, RANDOM, "--device=cpu", "--cases=3", TILEWISE_TEST_DISTRIBUTION="cyclic")


def test_two_ranks_share_one_gpu(cuda):
    run_tests(2, *SUITE, RANDOM, ONLY_ON_RANKS, "--device=cuda", "--cases=3")


def job(ranks, body, *runner):
    head = "from mpi4py import MPI\nimport sys, tilewise as tw\n"
    head += "tw.configure(comm=MPI.COMM_WORLD, device='reference')\nrank = tw.world().rank\n"
    return launch(ranks, *runner, "-c", head + textwrap.dedent(body), timeout=120)


@pytest.mark.slow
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
