"""Plans for many ranks, built and run in one process."""

import numpy as np
import pytest
from benchmarks import ranks_model
from benchmarks.ranks import cases

import tilewise as tw
from comm.simulation import plans_of, run, statement_of, tables
from support.expression_cases import Generator, tile_slices
from support.scale import SCALE
from tilewise.plan.distribute import assign, exchange, lowering, meeting, panels, product
from tilewise.plan.distribute.transfer import Transfer, Wait
from tilewise.tables import Contraction, GroupedContraction

pytestmark = pytest.mark.one_process("it starts or simulates ranks of its own")

PRODUCTS = (Contraction, GroupedContraction)


@pytest.fixture(autouse=True)
def on_the_reference():
    with tw.options(device="reference"):
        yield


@pytest.fixture
def small_is_large(monkeypatch):
    """Tiny arrays get the new grids, panels and spread scratch of large ones."""
    monkeypatch.setattr(exchange, "_OWN_MESSAGE", 6)
    monkeypatch.setattr(assign, "_LATENCY", 0)
    monkeypatch.setattr(meeting, "_FEW_SEGMENTS", 4)
    monkeypatch.setattr(panels, "_LEAST_BYTES", 16)
    monkeypatch.setattr(panels, "_LEAST_DEPTH", 2)
    monkeypatch.setattr(lowering, "_LEAST_PART", 2)


def any_distribution(rng, size):
    salt = int(rng.integers(1000))
    choices = ["blocked", "cyclic", "balanced", "replicated", lambda i: hash((salt, *i)) % size]
    return choices[rng.integers(len(choices))]


def any_layered_grid(tensors, ranks):
    """In the place of ``assign``, which takes layers only on many ranks."""
    grids = [grid for grid in assign._grids(tensors, ranks.size) if grid.layers > 1]
    if not grids:
        return assign.assign(tensors, ranks)
    flops = [tensors.flops(role) for role in range(3)]
    return assign._afresh(tensors, grids[int(flops[0].sum()) // 2 % len(grids)], flops, ranks)


def simulate(rng, expression, left, threshold=0):
    size = int(rng.choice([2, 3, 4, 6, 7]))
    distributions = [any_distribution(rng, size) for _ in expression._arrays]
    statement = statement_of(expression, left, distributions, size, threshold)
    slicing = {int(rng.integers(4)): 2} if rng.random() < 0.2 else {}
    plans = plans_of(
        statement,
        size,
        slicing,
        distribution=any_distribution(rng, size),
        scratch_limit=int(rng.choice([400, 4000, 2**30])),
        flops_per_byte=float(rng.choice([0.01, 1, 32])),
    )
    return run(statement, plans, expression), plans[0].methods


@pytest.mark.parametrize("batch", range(2 * SCALE))
def test_random_expressions(small_is_large, batch):
    for n in range(20):
        generator = Generator([batch, n], [["float64"], ["complex128"]][n % 2], "reference")
        names = generator.new_names(generator.rng.integers(0, 4))
        case = generator.expression(names, generator.rng.integers(1, 3))
        result, _ = simulate(generator.rng, case.expression, names)
        np.testing.assert_allclose(result, case.over(names), atol=1e-11)


def tiled(rng, shape, sparse):
    tiles = [np.diff(np.unique([0, *rng.integers(0, n, 4), n])).tolist() for n in shape]
    values = rng.integers(1, 4, shape).astype(float)
    for _, where in tile_slices(tiles) if sparse else ():
        values[where] *= (rng.random() < 0.6) * 10.0 ** -rng.integers(3)
    return tw.asarray(values, tiles=tuple(tiles), sparse=sparse), values


@pytest.mark.slow
@pytest.mark.parametrize("layered", [False, True])
@pytest.mark.parametrize("batch", range(SCALE))
def test_random_products_by_every_method(small_is_large, batch, layered, monkeypatch):
    methods = []
    if layered:
        monkeypatch.setattr(product, "assign", any_layered_grid)
    for n in range(30):
        rng = np.random.default_rng([batch, n])
        subscripts = ["ik,kj->ij", "bik,bjk->jbi", "ijc,ac->aij", "ikl,lk->i", "icd,acd->ia"][n % 5]
        names = subscripts.replace("->", ",").split(",")
        extents = {name: int(rng.choice([2, 5, 9])) for name in sorted(set("".join(names)))}
        arrays = [tiled(rng, [extents[name] for name in own], rng.random() < 0.5) for own in names]
        (a, x), (b, y), (c, z) = arrays
        left, right, out = map(",".join, names)
        expression, expected = a[left] * b[right], np.einsum(subscripts, x, y)
        if rng.random() < 0.3:
            expression, expected = expression.mask(c[out]), expected * (z != 0)
        if rng.random() < 0.5:
            expression, expected = c[out] - 2 * expression, z - 2 * expected
        threshold = 0.3 * (rng.random() < 0.3)
        if threshold:
            alone = tw.Array()
            with tw.options(threshold=threshold):
                alone[out] = expression
            expected = alone.to_numpy()
        result, used = simulate(rng, expression, names[2], threshold)
        np.testing.assert_allclose(result, expected, atol=1e-10)
        methods += used
    # Any one batch may miss a method by chance; the first is known to reach all.
    wanted = ("2 layers", "3 layers, in") if layered else ("SUMMA", "stays in place", "panels")
    for words in wanted if batch == 0 else ():
        assert any(words in method for method in methods)


def modelled(subscripts, shapes, distributions, size):
    """Rank 0's method for dense arrays that are never allocated."""
    case = ranks_model.Case(subscripts, shapes, "")
    return ranks_model.model(case, size, [0], distributions)["method"]


@pytest.mark.parametrize(
    ("subscripts", "extents", "distributions", "method"),
    [
        ("ik,kj->ij", (8192, 8192, 8192), (None, None), "SUMMA, in"),
        ("ik,kj->ij", (512, 32768, 32768), (None, None), "the second factor stays in place"),
        ("ik,kj->ij", (32768, 256, 32768), (None, None), "the first factor stays in place"),
        (
            "ik,kj->ij",
            (2**17, 512, 512),
            (None, None),
            "the second factor is replicated",
        ),
        ("ik,kj->ij", (64, 64, 2**22), (None, None), "the sum is split"),
        ("bik,bkj->bij", (64, 2048, 2048, 2048), (None, None), "the batch is split, on a new"),
        ("bik,bkj->bij", (4, 8192, 8192, 8192), (None, None), "SUMMA"),
    ],
)
def test_the_method_follows_the_cost(subscripts, extents, distributions, method):
    shapes = dict(zip(sorted(set(subscripts) - set(",->")), extents, strict=True))
    assert modelled(subscripts, shapes, distributions, 16).startswith(method)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm", "ladder", "sparse"])
@pytest.mark.parametrize(("size", "step"), [(64, 9), (1024, 700)])
def test_traffic_and_balance_on_many_ranks(name, size, step):
    figures = ranks_model.model(cases((size / 16) ** 0.5)[name], size, range(0, size, step))
    assert figures["traffic"] < 2
    assert 0.8 < figures["least flops"] <= figures["most flops"] < 1.2
    assert figures["scratch"] < 2


def test_layers_halve_the_traffic_if_they_fit():
    case, share = cases(2)["gemm"], 3 * 8 * 20480**2 // 1024
    flat, four, many = (
        ranks_model.model(case, 1024, [0, 700], limit=n * share) for n in (3, 9, 100)
    )
    assert "layers" not in flat["method"] and flat["scratch"] <= 3
    assert "4 layers" in four["method"] and four["scratch"] <= 9
    assert many["traffic"] < 0.52 * flat["traffic"] and many["most flops"] < 1.01


def test_the_link_works_while_a_rank_multiplies_its_own_panels(small_is_large):
    a, b = (tw.random((64, 64), seed, tiles=32) for seed in range(2))
    statement = statement_of(a["i,k"] * b["k,j"], "ij", [None, None], 2)
    for plan in plans_of(statement, 2):
        assert isinstance(tables(plan, (*PRODUCTS, Transfer))[0], Transfer)
        assert isinstance(tables(plan, (*PRODUCTS, Wait))[0], PRODUCTS)


def test_only_tiles_that_are_needed_travel():
    block = np.ones((8, 8))
    a = tw.from_tiles({(0, 0): block, (0, 1): block, (1, 1): block}, (16, 24), 8)
    b = tw.from_tiles({(0, 0): block, (0, 1): block, (2, 0): block}, (24, 16), 8)
    expression = (a["i,k"] * b["k,j"]).mask(tw.from_tiles({(0, 0): block}, (16, 16), 8)["i,j"])
    statement = statement_of(expression, "ij", [lambda _: 0, lambda _: 1, "replicated"], 2)
    plans = plans_of(statement, 2)
    assert sum(table.sent for plan in plans for table in tables(plan, Transfer)) == block.nbytes


def test_aligned_work_sends_nothing():
    a, b = (tw.random((12, 12), seed, tiles=2) for seed in range(2))
    statement = statement_of(a["i,j"] * b["i,j"] - a["i,j"], "ij", ["cyclic"] * 3, 6)
    assert not any(tables(plan, Transfer) for plan in plans_of(statement, 6, distribution="cyclic"))


def test_panels_fit_the_limit_and_travel_during_the_product_before():
    a, b = (tw.random((256, 256), seed, tiles=32) for seed in range(2))
    expression, limit = a["i,k"] * b["k,j"], 200_000
    statement = statement_of(expression, "ij", [None, None], 4)
    plans = plans_of(statement, 4, scratch_limit=limit)
    assert max(plan.arena for plan in plans) <= limit
    np.testing.assert_allclose(run(statement, plans, expression), a.to_numpy() @ b.to_numpy())
    order = tables(plans[1], (*PRODUCTS, Transfer, Wait))
    waits = [wait for wait in order if isinstance(wait, Wait)]
    # The two factors' first panels have nothing to hide behind.
    assert len(waits) > 4
    for wait in waits[2:]:
        between = order[order.index(wait.transfer) : order.index(wait)]
        assert any(isinstance(table, PRODUCTS) for table in between)


def test_a_permutation_goes_in_rounds_under_the_limit():
    a, limit = tw.random((128, 128), tiles=16), 16_000
    statement = statement_of(a["j,i"], "ij", [None], 4)
    plans = plans_of(statement, 4, scratch_limit=limit)
    assert max(plan.arena for plan in plans) <= limit
    np.testing.assert_array_equal(run(statement, plans, a["j,i"]), a.to_numpy().T)
