"""Tests that only make sense on several ranks. ``test_real_ranks.py`` starts them."""

import os
import platform
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI

import tilewise as tw
from support.expression_cases import tile_slices
from support.lazy_device import lazy_device
from tilewise.comm import communicator, communicator_of, lookups, messages
from tilewise.compute.backend import Buffer
from tilewise.compute.reference import ReferenceBackend
from tilewise.plan.distribute import lowering, panels
from tilewise.runtime import replicas
from tilewise.storage.compressed.entries import Entries
from tilewise.structure.cache import Cache

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
VALUES = np.random.default_rng(0).standard_normal((12, 10))


def last_rank(index):
    return SIZE - 1


def diagonals(index):
    return sum(index) % SIZE


DISTRIBUTIONS = ["blocked", "cyclic", "balanced", ("cyclic", (1, SIZE)), diagonals, last_rank]


def held_bytes(array):
    return array._contents().buffer.nbytes


def test_the_world():
    assert tw.world() == (RANK, SIZE)
    with tw.options(comm=None):
        assert tw.world() == (0, 1)
        assert tw.ones((4, 4), tiles=2).owner((0, 0)) is None


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("sparse", [False, True])
def test_each_tile_is_on_one_rank(tuned_device, distribution, sparse):
    values = np.triu(VALUES)
    a = tw.asarray(
        values,
        tiles=(3, (2, 0, 4, 4)),
        sparse=sparse,
        device=tuned_device,
        distribution=distribution,
    )
    mine = a.local_tiles()
    assert held_bytes(a) == sum(tile.nbytes for tile in mine.values())
    assert COMM.allreduce(held_bytes(a)) == a.nbytes
    for index, where in tile_slices(a.tiles):
        stored = values[where].any() or (values[where].size and not sparse)
        assert (a.owner(index) is not None) == bool(stored)
        assert (index in mine) == (a.owner(index) == RANK)
        if callable(distribution) and stored:
            assert a.owner(index) == distribution(index)
        if index in mine:
            np.testing.assert_array_equal(mine[index], values[where])
    np.testing.assert_array_equal(a.tile((1, 2)), values[3:6, 2:6])
    np.testing.assert_array_equal(a.to_numpy(), values)
    b = tw.einsum("ik,jk->ij", a, a)
    np.testing.assert_allclose(b.to_numpy(), values @ values.T)


def test_shares_are_even():
    band = scipy.sparse.diags_array([1.0] * 9, offsets=range(-4, 5), shape=(600, 600))
    for array in (tw.random((300, 200)), tw.asarray(band, tiles=4)):
        assert held_bytes(array) == pytest.approx(array.nbytes / SIZE, rel=0.02)
    np.testing.assert_array_equal(array.to_numpy(), band.toarray())


@pytest.mark.parametrize("distribution", ["blocked", "cyclic", "replicated"])
def test_random_numbers_depend_on_position_alone(distribution):
    for shape, tiles in [((7, 9, 5), (2, 4, 3)), ((3, 5000), (1, 1300)), ((), None)]:
        a = tw.random(shape, 3, tiles=tiles, distribution=distribution)
        np.testing.assert_array_equal(a.to_numpy(), np.random.default_rng(3).random(shape))
    spread = tw.random((6, 7), 1, "complex64", tiles=2, distribution=distribution)
    with tw.options(comm=None):
        alone = tw.random((6, 7), 1, "complex64")
    np.testing.assert_array_equal(spread.to_numpy(), alone.to_numpy())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_function_is_asked_only_for_this_ranks_tiles(sparse, monkeypatch):
    monkeypatch.setattr("tilewise.api.assemble.CHUNK", 20)
    asked = []

    def function(i, j):
        asked.append(i.size)
        return np.maximum(j - i, 0)

    a = tw.from_function(function, (12, 12), tiles=3, sparse=sparse)
    assert COMM.allreduce(sum(asked)) == 144 > sum(asked)
    np.testing.assert_array_equal(a.to_numpy(), np.fromfunction(function, (12, 12), dtype=int))
    assert a.stored_tiles == (10 if sparse else 16)


def test_an_array_from_each_ranks_tiles():
    a = tw.asarray(np.triu(VALUES), tiles=3, sparse=True, distribution="cyclic")
    for sparse in (True, False):
        b = tw.from_tiles(a.local_tiles(), a.shape, a.tiles, sparse=sparse, local=True)
        np.testing.assert_array_equal(b.to_numpy(), np.triu(VALUES))
    lone = tw.from_tiles({(1,): [1, 2]} if RANK == 1 else {}, (4,), 2, local=True)
    assert lone.to_numpy().tolist() == [0, 0, 1, 2] and lone.dtype == np.int64
    with pytest.raises(tw.InvalidError, match=r"tile \(0,\) is given by more than one rank"):
        tw.from_tiles({(0,): [1, 2]}, (4,), 2, local=True)
    with pytest.raises(tw.InvalidError, match="has shape"):
        tw.from_tiles({(0,): [1]} if RANK == 1 else {}, (4,), 2, local=True)


def test_redistribution_and_replicated_arrays(tuned_device):
    a = tw.asarray(VALUES, tiles=2, device=tuned_device)
    moved, whole = a.redistribute(diagonals), a.blocks[1:, :3].redistribute("replicated")
    assert moved.owner((2, 3)) == 5 % SIZE
    assert (moved["i,j"] - a["i,j"]).abs_max() == 0
    if RANK == 0:  # no other rank need take part
        assert whole["i,j"].sum() == pytest.approx(VALUES[2:, :6].sum())
    whole["i,j"] += a.blocks[1:, :]["i,k"] * a.blocks[:3, :]["j,k"]
    assert held_bytes(whole) == whole.nbytes
    np.testing.assert_allclose(whole.to_numpy(), VALUES[2:, :6] + VALUES[2:] @ VALUES[:6].T)
    result = tw.Array()
    result["i,j"] = 2 * moved["i,j"]
    assert result.owner((2, 3)) == 5 % SIZE


def test_all_ranks_get_the_same_bits_on_every_run(tuned_device):
    a = tw.random((200, 150), tiles=(30, 40), device=tuned_device, dtype="float32")
    outcomes = []
    for _ in range(2):
        product = tw.einsum("ki,kj->ij", a, a).to_numpy().tobytes()
        outcomes += COMM.allgather((a["i,j"].sum(), a["i,j"].norm(), product))
    assert len(set(outcomes)) == 1


def test_caches_that_differ_do_not_matter(monkeypatch):
    a, c = tw.asarray(VALUES, tiles=3), tw.zeros((12, 12), tiles=4)
    for turn in range(3):
        if turn % SIZE == RANK:
            monkeypatch.setattr("tilewise.runtime.ranks._shares", Cache(2**30, 2**30, 100))
        with tw.options(memory_limit=3000):
            c["i,j"] += a["i,k"] * a["j,k"]
    np.testing.assert_allclose(c.to_numpy(), 3 * VALUES @ VALUES.T)


def test_plans_that_were_sliced_differently_are_never_mixed(monkeypatch):
    a, c = tw.random((24, 24), tiles=4, device="reference"), tw.Array()
    for limit, threads in [(2**20, 1), (4500, 2), (4500, 2)]:
        monkeypatch.setattr("tilewise.runtime.ranks.allowance", lambda *_, n=limit: n * SIZE)
        with tw.options(threads=1 if RANK else threads):
            c["i,j"] = a["i,k"] * a["k,l"] * a["l,j"]
        np.testing.assert_allclose(c.to_numpy(), np.linalg.matrix_power(a.to_numpy(), 3))


def test_a_scalar_that_cannot_be_folded_is_seen_by_ranks_without_work():
    a = tw.asarray([[np.nan, 1.0], [1.0, 1.0]], distribution=last_rank)
    c = tw.Array()
    c["i,j"] = 0.0 * a["i,k"] * a["k,j"]
    np.testing.assert_array_equal(c.to_numpy(), [[np.nan, np.nan], [np.nan, 0]])


def test_views_of_one_array_on_both_sides():
    a = tw.asarray(VALUES[:10], tiles=2, distribution="cyclic")
    expected = VALUES[:10].T.copy()
    a["i,j"] = a["j,i"]
    a.blocks[:4, :]["i,j"] += a.blocks[1:, :]["i,j"]
    expected[:8] += expected[2:].copy()
    a.blocks[0, :]["i,j"] = a.blocks[4, :]["i,k"] * a.blocks[:, :]["k,j"]
    expected[:2] = expected[8:] @ expected
    np.testing.assert_allclose(a.to_numpy(), expected)


@pytest.mark.parametrize("kind", ["cpu", "lazy", "cuda"])
def test_panels_and_long_messages_in_pieces(kind, request, monkeypatch):
    device = lazy_device().device if kind == "lazy" else kind
    if kind == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setattr(communicator, "PIECE", 1000)
    monkeypatch.setattr(messages, "_WORTH_OVERLAP", 1)
    monkeypatch.setattr(panels, "_LEAST_BYTES", 1000)
    a = tw.random((96, 96), 5, tiles=12, device=device)
    with tw.options(memory_limit=60_000):
        plan = tw.explain("ik,kj->ij", a, a)
        c = tw.einsum("ik,kj->ij", a, a)
    assert "panels" in plan and 0 < plan.scratch <= 60_000
    assert plan.traffic > 0 and plan.flops == pytest.approx(2 * 96**3, rel=0.05)
    np.testing.assert_allclose(c.to_numpy(), a.to_numpy() @ a.to_numpy())


class Hidden(ReferenceBackend):
    """Memory that MPI must not be pointed at."""

    device, on_host = "hidden", False

    def allocate(self, nbytes):
        return Buffer(super().allocate(nbytes).memory, 2**60 + super().allocate(1).address, nbytes)


def test_a_device_that_mpi_cannot_address_is_staged():
    tw.compute.register("hidden", open_hidden)
    a = tw.asarray(VALUES, tiles=3, device="hidden")
    np.testing.assert_allclose(tw.einsum("ik,jk->ji", a, a).to_numpy(), VALUES @ VALUES.T)


def open_hidden(ordinal):
    return Hidden()


def test_ranks_that_go_different_ways_get_an_error():
    a, b = tw.asarray(VALUES, tiles=3), tw.asarray(-VALUES, tiles=3)
    c = a.copy()

    def assign(value):
        c["i,j"] = value

    ways = [
        (a["i,j"].sum, a["i,j"].max, r"rank 0 is at .*sum.* but rank 1 is at .*max"),
        (a["i,j"].sum, b["i,j"].sum, "different arrays, numbers or options"),
        (lambda: assign(2 * a["i,j"]), lambda: assign(3 * a["i,j"]), "different arrays, numbers"),
        (lambda: tw.zeros(8), lambda: tw.zeros(9), "making an array"),
        (lambda: tw.asarray(VALUES), lambda: tw.asarray(VALUES[::-1]), "give different values"),
        (a["i,j"].sum, a.truncate, "measuring tiles"),
        (lambda: tw.linalg.qr(a, mode="r"), lambda: tw.linalg.qr(a), "options in qr"),
    ]
    for first, others, message in ways * 2:  # with cold caches, and with warm ones
        with pytest.raises(tw.InvalidError, match=message):
            others() if RANK else first()
        assert a["i,j"].sum() == pytest.approx(VALUES.sum())
    np.testing.assert_array_equal(c.to_numpy(), VALUES)


def test_constructors_refuse_values_that_depend_on_the_rank():
    for make in (
        lambda: tw.random(8, seed=RANK),
        lambda: tw.eye(8, k=RANK),
        lambda: tw.full(8, RANK + 1),
        lambda: tw.from_tiles({(0,): [RANK, 0.5]}, (4,), 2),
    ):
        with pytest.raises(tw.InvalidError, match="different"):
            make()


def built(x):
    with tw.Builder(a := tw.zeros(x.shape, x.dtype, tiles=(20, 30))) as builder:
        builder[0, 0], builder[1, 0] = x[:20], x[20:]
    return a


def by_tiles(x):
    return tw.from_tiles({(n, 0): x[n : n + 1] for n in range(len(x))}, x.shape, (1, 30))


def assigned(x):
    a = tw.zeros(x.shape, x.dtype, tiles=10)
    a[:] = x
    return a


def beside(operand):
    return tw.einsum("ij,jk->ik", operand, tw.eye(30, tiles=10))


WAYS_IN = {
    "dense": lambda x: tw.asarray(x, tiles=10),
    "columns first": lambda x: tw.asarray(np.asfortranarray(x), tiles=10, sparse=True),
    "scipy": lambda x: tw.asarray(scipy.sparse.csr_array(x), tiles=10),
    "tiles": by_tiles,
    "nested": lambda x: tw.asarray(tw.nested({0: x}).to_numpy()[0]),
    "builder": built,
    "function": lambda x: tw.from_function(lambda i, j: x[i, j], x.shape, tiles=10),
    "sparse function": lambda x: tw.from_function(lambda *at: x[at], x.shape, tiles=2, sparse=True),
    "assignment": assigned,
    "numpy operand": lambda x: tw.zeros(x.shape, tiles=10) + x,
    "replicated": lambda x: beside(tw.asarray(x, distribution="replicated")),
    "view": lambda x: beside(tw.asarray(x.T, distribution="replicated").T),
    "redistributed": lambda x: tw.asarray(x, tiles=9, copy=False).redistribute("cyclic"),
    "compressed": lambda x: beside(tw.sparse.asarray(x)),
    "generated": lambda x: beside(tw.generated(lambda *box: x[box], x.shape)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_one_element_that_differs_is_found_and_rounding_is_allowed(way):
    x = np.random.default_rng(1).random((40, 30))
    with tw.options(device="reference"):
        rounded = WAYS_IN[way](x * (1 + 2e-16 * RANK)).to_numpy()
        np.testing.assert_allclose(rounded, x, rtol=1e-14)
        x[37, 28] += 1e-6 * (RANK == SIZE - 1)
        with pytest.raises(tw.InvalidError, match="different values"):
            WAYS_IN[way](x)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32", "complex128"])
def test_values_of_every_type_are_compared(dtype):
    x = np.array([0, 1, 1, 0]).astype(tw.zeros(1, dtype).dtype)
    if dtype == "int64":
        x += 2**62
    elif dtype != "bool":
        x[[0, 3]] = np.nan, np.inf
    # The same values, in another order in memory on each rank.
    np.testing.assert_array_equal(
        tw.asarray(x.repeat(RANK + 1)[:: RANK + 1]).to_numpy() != x, x != x
    )
    x[1] = x[1] - (RANK == 1) if dtype != "bool" else RANK != 1
    with pytest.raises(tw.InvalidError, match="ranks 0 and 1 give different values"):
        tw.asarray(x)


def test_a_constructor_takes_the_first_ranks_rounding():
    made = tw.asarray(VALUES * (1 + 1e-13 * RANK), tiles=3)
    np.testing.assert_array_equal(made.to_numpy(), VALUES)


def test_a_replicated_operand_is_compared_once_for_each_write(monkeypatch):
    spread, whole = tw.ones(6, tiles=1), tw.full(6, 1 + 1e-14 * RANK, distribution="replicated")
    view, passes, checksum = whole[:], [], replicas.checksum
    monkeypatch.setattr(replicas, "checksum", lambda x: passes.append(1) or checksum(x))
    for operand in (whole, view) * 3:
        assert spread["i"].dot(operand["i"]) == pytest.approx(6)
    assert 1 <= len(passes) <= 2
    writes = [
        lambda value: whole.__setitem__("i", value),
        lambda value: view.__setitem__(2, value),
        lambda value: np.from_dlpack(whole).__setitem__(2, value),
    ]
    for write in writes:
        write(1.0 + RANK)
        for operand in (whole, view):
            with pytest.raises(tw.InvalidError, match="different values for operand 2"):
                spread["i"] = spread["i"] * operand["i"]
        write(1.0)
        assert spread["i"].dot(whole["i"]) + spread["i"].dot(view["i"]) == pytest.approx(12)


def test_a_function_that_asks_for_the_rank_is_refused_unless_it_is_local():
    def imports(i):
        from mpi4py import MPI

        return i + MPI.COMM_WORLD.rank

    for function in (
        imports,
        lambda i: i + RANK,
        lambda i: i + MPI.COMM_WORLD.rank,
        lambda i: i + tw.world().rank,
        lambda i, n=RANK: i + n,
        lambda i: i + np.random.default_rng().random(),
        np.vectorize(lambda i: i + RANK),
        partial(np.add, RANK),
    ):
        with pytest.raises(tw.InvalidError, match="different values from the function"):
            tw.from_function(function, 6, tiles=1)
    owners = tw.from_function(lambda i: RANK, 6, tiles=1, distribution="cyclic", local=True)
    assert owners.tolist() == [n % SIZE for n in range(6)]
    assert tw.from_function(lambda i: i + 0 * RANK, 6, tiles=1).tolist() == list(range(6))


def test_ranks_build_a_replicated_array_together():
    a = tw.zeros(SIZE, tiles=1, distribution="replicated")
    with tw.Builder(a, local=True) as builder:
        builder[RANK] = RANK + 1.0
    assert a.tolist() == list(range(1, SIZE + 1))


def test_freed_communicators_are_freed_once_their_arrays_are_gone():
    before = len(communicator._opened)
    for _ in range(12):
        with tw.options(comm=(own := COMM.Dup()), device="reference"):
            a = tw.ones(6, tiles=1)
        own.Free()
        assert a["i"].sum() == 6
    assert len(communicator._opened) <= before + 3


def test_a_hopeless_limit_is_refused_after_few_steps(monkeypatch):
    a, products = tw.random((200, 200), tiles=20), []
    plan = lowering.spread_product
    monkeypatch.setattr(lowering, "spread_product", lambda *job: products.append(1) or plan(*job))
    with tw.options(memory_limit=500), pytest.raises(tw.TooLargeError, match="memory_limit"):
        tw.einsum("ik,kl,lj->ij", a, a, a)
    assert len(products) < 20


def test_a_failure_on_one_rank_is_raised_on_all(monkeypatch):
    with pytest.raises(ZeroDivisionError if RANK == 1 else tw.Error, match="by zero"):
        tw.from_function(lambda i: i + 1 // (RANK != 1), (12,), tiles=1)
    a, c = tw.asarray(VALUES, tiles=3), tw.ones((12, 12), tiles=3)
    c["i,j"] = a["i,k"] * a["j,k"]

    def refuse(nbytes):
        raise tw.TooLargeError("no room")

    with monkeypatch.context() as patch:
        if RANK == 1:
            patch.setattr(tw.compute.get_backend(c.device), "allocate", refuse)
        with pytest.raises(tw.TooLargeError, match="no room"):
            c["i,j"] = c["j,i"] + 1
    token = tw.compute.CancelToken()
    if RANK == 1:
        token.cancel()
    with tw.options(cancel=token), pytest.raises(tw.CancelledError):
        c["i,j"] = 0
    np.testing.assert_allclose(c.to_numpy(), VALUES @ VALUES.T)


def test_bad_distributions_are_refused():
    for distribution, message in [
        ("striped", "unknown distribution"),
        (("cyclic", (0, 1)), "unknown distribution"),
        (("cyclic", (SIZE, 2)), "process grid"),
        (("blocked", (1,)), "process grid"),
        (lambda index: SIZE, r"gives tile \(0, 0\) to rank"),
        (lambda index: 0.5, "must be an integer"),
        (lambda index: RANK, "different arrays"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            tw.ones((4, 4), tiles=2, distribution=distribution)
    with pytest.raises(tw.InvalidError, match="only its own tiles"):
        tw.asarray(VALUES, copy=False, distribution="cyclic")


def test_groups_of_ranks_work_apart():
    half, everywhere = COMM.Split(RANK % 2), tw.ones(6, tiles=1)
    with tw.options(comm=half):
        a = tw.full(6, RANK % 2 + 1.0, tiles=1)
    assert a["i"].sum() == 6 * (RANK % 2 + 1)
    if half.size > 1:
        with pytest.raises(tw.InvalidError, match="different communicators"):
            a["i"].dot(everywhere["i"])


@pytest.mark.parametrize("columns", [0, 1, 7])
def test_sparse_arrays_meet_spread_ones(tuned_device, columns):
    m, u = VALUES * (abs(VALUES) > 1.6), VALUES[:, :columns]
    S = tw.sparse.asarray(m, device=tuned_device)
    D, U = (tw.asarray(x, tiles=3, device=tuned_device) for x in (VALUES, u))
    product = S.T @ U
    assert held_bytes(product) <= 10 * 8 * -(-columns // SIZE)
    for result, expected in [
        (product, m.T @ u),
        (U.T @ S, u.T @ m),
        (S * D, m * VALUES),
        (tw.einsum("ij,ir,jr->ij", S, U, U[:10]), m * (u @ u[:10].T)),
        (S.redistribute("cyclic") @ D.T, m @ VALUES.T),
        (S.redistribute("replicated") @ D.T, m @ VALUES.T),
    ]:
        np.testing.assert_allclose(result.to_numpy(), expected, atol=1e-14)


def test_a_sparse_array_fetches_only_what_it_reads():
    D, C = tw.random((90, 60), tiles=10, device="reference"), tw.Array()
    S = tw.sparse.asarray(np.eye(90, 60), device="reference")
    with tw.options(memory_limit=int(0.9 * D.nbytes)):
        C["i,j"] = S["i,j"] * D["i,j"]
    with tw.options(memory_limit=5000), pytest.raises(tw.TooLargeError, match="slab"):
        C["i,j"] = S["i,j"] * D["i,j"]
    np.testing.assert_array_equal(C.to_numpy(), np.eye(90, 60) * D.to_numpy())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking a process with threads
def test_a_forked_child_is_not_a_rank():
    a = tw.ones(6, tiles=1, device="reference")
    if not (child := os.fork()):
        try:
            with pytest.raises(tw.InvalidError, match="forked from a rank"):
                a["i"].sum()
            with tw.options(comm=None):
                os._exit(int(tw.ones(7, device="reference")["i"].sum()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert a["i"].sum() == 6


@pytest.mark.parametrize("length", [1, 2, 50, 1001])
def test_each_rank_looks_up_what_it_likes_in_a_spread_vector(length, monkeypatch):
    monkeypatch.setattr(lookups, "_PIECE", 64)
    comm, whole = communicator_of(COMM), np.random.default_rng(0).random(length)
    vector = lookups.SpreadVector(comm, None if comm.rank else whole)
    assert sum(comm.gather(vector.nbytes)) == whole.nbytes
    rng = np.random.default_rng(comm.rank)
    with comm.together("looking up"):
        for shape in [(), (0,), (7, 40)] * comm.rank:
            places = rng.integers(-2, length + 2, shape)
            assert np.array_equal(vector.take(places, mode="clip"), whole.take(places, mode="clip"))
            span = slice(*rng.integers(0, length + 2, 2))
            assert np.array_equal(vector[span], whole[span])
        assert np.array_equal(np.concatenate(list(vector.pieces())), whole)


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    from tilewise.compute.scope import usable_cores

    cores, neighbours = usable_cores(), COMM.allgather(platform.node()).count(platform.node())
    with tw.options(comm=COMM.Dup()):
        assert 1 <= tw.get_options()["threads"] <= max(1, max(COMM.allgather(cores)) // neighbours)
    with tw.options(threads=3), tw.options(comm=COMM):
        assert tw.get_options()["threads"] == 3


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("columns", [(), (1,)])
def test_a_large_sparse_matrix_times_a_vector_is_divided_by_rows(format, columns, monkeypatch):
    matrix = scipy.sparse.random_array((3000, 2000), density=0.02, rng=0, format="csr")
    x = np.linspace(-1, 1, 2000).reshape(-1, *columns)
    S, v = tw.sparse.asarray(matrix, format), tw.asarray(x, tiles=100, distribution="blocked")
    counts, product = [], Entries.times_dense

    def counted(entries, *arguments):
        counts.append(len(entries.points))
        return product(entries, *arguments)

    monkeypatch.setattr(Entries, "times_dense", counted)
    np.testing.assert_allclose((S @ v).to_numpy(), matrix @ x, atol=1e-12)
    assert 0 < sum(counts) < 1.05 * matrix.nnz / tw.world().size
