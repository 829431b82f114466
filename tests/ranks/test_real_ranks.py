"""Starts real ranks: for the expression suite, for what only ranks do, and to see jobs end."""

import textwrap

import pytest

import tilewise as tw
from on_ranks import launch, run_tests
from tilewise.compute import cards, selection
from tilewise.compute.host import total_memory

SUITE = [
    f"tests/arrays/test_{name}.py"
    for name in ("expressions", "reductions", "sparsity", "blocks", "types")
]
RANDOM = "tests/arrays/test_random_expressions.py"


@pytest.mark.parametrize(
    ("ranks", "distribution"), [(1, "blocked"), (2, "balanced"), (3, "cyclic"), (4, "blocked")]
)
def test_the_expression_suite(ranks, distribution):
    """Each number of ranks takes another batch of the random cases, with other types."""
    batches = f"(not random or cpu-{ranks - 1}) and not promote_as_in_numpy"
    chosen = f"not cuda and not reference and {batches}"
    run_tests(ranks, *SUITE, RANDOM, "-k", chosen, TILEWISE_TEST_DISTRIBUTION=distribution)


def test_what_only_ranks_do():
    run_tests(3, "tests/ranks/spread_cases.py", "-k", "not cuda")


def test_two_ranks_share_one_gpu(cuda):
    chosen = "cuda and (not random_expressions or cuda-0)"
    run_tests(2, *SUITE, RANDOM, "tests/ranks/spread_cases.py", "-k", chosen)


def job(ranks, body):
    head = "from mpi4py import MPI\nimport sys, tilewise as tw\n"
    head += "tw.configure(comm=MPI.COMM_WORLD, device='reference')\nrank = tw.world().rank\n"
    return launch(ranks, "-c", head + textwrap.dedent(body), timeout=120)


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
