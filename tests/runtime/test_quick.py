"""The native planner of small statements, against NumPy and against the general planner."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.block_statements import Case, environment, moved_to, refusal
from support.lazy_device import lazy_device
from support.scale import SCALE
from tilewise.compute import selection
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.machine import AVX2, AVX512
from tilewise.compute.cpu.quick.encoding import Encoder

# Naming a kernel asks for the planner that chooses among kernels.
GENERAL = {"kernels": {"cpu": ["small map"]}}


def is_quick(expression, names):
    return "planned natively" in expression.explain(names)


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_random_statements_get_the_layout_that_the_general_planner_gives(batch, plain_options):
    taken = charged = 0
    with tw.options(device="cpu", comm=None):
        for seed in range(40 * batch, 40 * batch + 40):
            case = Case(seed)
            names, results, general = (
                ",".join(case.left),
                [],
                moved_to("reference", case.expression),
            )
            message = refusal(general, names)
            assert refusal(case.expression, names) == message, seed
            if message is not None:
                assert "the product obeys no rule" in message, seed
                continue
            if is_quick(case.expression, names):
                taken += 1
                charged += sum(x.rule is not None for x in case.expression._arrays) > 1
            old = case.array(case.left)
            for device, moved in ("cpu", case.expression), ("reference", general):
                target = old.to_device(device)
                target[names] += moved
                results.append([moved.evaluate(names), target])
            for ours, theirs, value in zip(
                *results, (case.expected, case.expected + old.to_numpy()), strict=True
            ):
                assert_array_equal(ours.to_numpy(), value, f"seed {seed}")
                assert ours._contents().layout is theirs._contents().layout, seed
            if names:
                assert_allclose(
                    case.expression.keep(names).norm(),
                    np.linalg.norm(case.expected.astype("c16")),
                    1e-12,
                )
    assert taken > 10  # the others have no elements, or too many
    assert charged > 1


@pytest.mark.parametrize("batch", range(SCALE))
def test_masks_of_elementwise_values_are_as_the_general_planner_has_them(batch, plain_options):
    taken = 0
    with tw.options(device="cpu", comm=None):
        for seed in range(12 * batch, 12 * batch + 12):
            case = Case(seed)
            case.dtype, case.kind = "f8", "any"
            x, y = case.array("ijl")["i,j,l"], case.array("lji")["l,j,i"]
            case.kind = case.rng.choice(["ruled", "tiles"])
            whole, part = case.array("jil")["j,i,l"], case.array("il")["i,l"]
            for masked in (x + y).mask(whole), x.mask(part) - y, (x + 1).mask(whole).mask(part):
                general = moved_to("reference", masked)
                taken += is_quick(masked, "i,j,l")
                ours, theirs = masked.evaluate("i,j,l"), general.evaluate("i,j,l")
                assert_array_equal(ours.to_numpy(), theirs.to_numpy(), f"seed {seed}")
                assert ours._contents().layout is theirs._contents().layout, seed
                assert masked.squared_norm() == (theirs.to_numpy() ** 2).sum(), seed
                sums = masked.sum("j").evaluate("l,i").to_numpy()
                assert_array_equal(sums, theirs.to_numpy().sum(1).T, f"seed {seed}")
    assert taken > 12


def test_both_planners_refuse_a_wrong_arrow_after_a_right_one(plain_options):
    axis = tw.Axis([2, 1, 2], charges=[-1, 0, 1])
    A, B = (
        tw.ones((5, 5, 5), tiles=axis, rule=tw.Rule(signs), device="cpu")
        for signs in ((1, 1, -1), (1, 1, 1))
    )
    assert is_quick(A["i,k,n"] * A["j,n,k"], "i,j")
    wrong = A["i,k,n"] * B["j,n,k"]
    assert "the wrong arrow" in refusal(wrong, "i,j")
    assert refusal(wrong, "i,j") == refusal(moved_to("reference", wrong), "i,j")


def sites(bond, seed):
    rng, spin = np.random.default_rng(seed), tw.Axis([1, 1], charges=[-1, 1])
    bonds = [
        tw.Axis(rng.integers(bond // 2, bond, n), charges=range(1 - n, n, 2)) for n in (5, 6, 5)
    ]
    for left, right in itertools.pairwise(bonds):
        shape, axes = (left.extent, 2, right.extent), (left, spin, right)
        yield tw.random(shape, seed, tiles=axes, rule=tw.Rule((1, 1, -1)), device="cpu")


def test_the_bits_do_not_depend_on_threads(plain_options):
    A, B = sites(120, 0)
    D = tw.random((150, 140), device="cpu", distribution="replicated")
    for product, names in (A["a,s,b"] * B["b,t,c"], "t,a,s,c"), (D["i,k"] * D["j,k"], "i,j"):
        assert is_quick(product, names)
        results = []
        for threads in (1, 2, 7):
            with tw.options(threads=threads):
                results.append(product.evaluate(names).to_numpy())
        with tw.options(**GENERAL):
            assert not is_quick(product, names)
            assert_allclose(results[0], product.evaluate(names).to_numpy(), 1e-12)
        assert all(np.array_equal(results[0], other) for other in results)


def test_threads_plan_side_by_side(plain_options):
    def difference(seed):
        A, B = sites(6, seed)
        return abs(
            tw.tensordot(A, B, 1).to_numpy() - np.tensordot(A.to_numpy(), B.to_numpy(), 1)
        ).max()

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(difference, range(60))) < 1e-13


def test_an_absent_tile_meets_no_infinity(plain_options):
    S = tw.asarray(
        np.kron([[1, 0, 1], [0, 1, 0], [1, 0, 1]], np.ones((2, 2))),
        tiles=2,
        sparse=True,
        device="cpu",
    )
    x = np.ones((6, 6))
    x[2] = np.inf
    product = S["i,k"] * tw.asarray(x, tiles=2, device="cpu")["k,j"]
    assert is_quick(product, "i,j")
    assert_array_equal(product.evaluate("i,j").to_numpy()[:, 0], [4, 4, np.inf, np.inf, 4, 4])


def test_a_profile_shows_the_steps_that_explain_does(plain_options):
    A, B = sites(6, 1)
    product = 2 * A["a,s,b"] * B["b,t,c"]
    plan = product.explain("a,s,t,c")
    with tw.profile() as profile:
        result = product.evaluate("a,s,t,c")
    (statement,) = profile.statements
    assert tuple(kernel.name for kernel in statement.kernels) == plan.kernels
    assert (statement.flops, statement.bytes) == (plan.flops, plan.bytes)
    assert_array_equal(result.to_numpy(), product.evaluate("a,s,t,c").to_numpy())


@pytest.mark.parametrize("machine", [AVX512, AVX2], ids=lambda machine: machine.unit)
@pytest.mark.parametrize(("edge", "tiles"), [(3, 14), (25, 5), (128, 2), (340, 2)])
def test_block_matrices_in_every_orientation(edge, tiles, machine, plain_options, monkeypatch):
    """With sums that take several passes, rows that are packed, and views that run backwards."""
    monkeypatch.setitem(selection._backends, "cpu", CpuBackend(machine))
    rng, n = np.random.default_rng(edge), edge * tiles
    stored = np.eye(tiles) + (rng.random((tiles, tiles)) < 0.3 * (edge < 100)) > 0
    x = np.kron(stored, np.ones((edge, edge))) * rng.normal(size=(n, n))
    A, y = tw.asarray(x, tiles=edge, sparse=True, device="cpu"), rng.normal(size=(n, 64))
    D = tw.asarray(y, device="cpu")
    factors = (A, x), (A.T, x.T), (D, y), (D[::-1], y[::-1]), (D[:, ::-3], y[:, ::-3])
    for (B, b), names in itertools.product([*factors, (D[:, :1], y[:, :1])], ["i,j", "j,i"]):
        product, results = A["i,k"] * B["k,j"], []
        for threads in 1, 3:
            with tw.options(threads=threads):
                results.append(product.evaluate(names).to_numpy())
        assert_allclose(results[0], x @ b if names == "i,j" else (x @ b).T, atol=1e-11)
        assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["f8", "c16", "f4", "i8"])
@pytest.mark.parametrize("bond", [2, 12, 40])
def test_blocks_of_an_environment_in_every_order(bond, dtype, plain_options):
    """Blocks that are matrices are read where they lie, and others are gathered or listed."""
    rng = np.random.default_rng(bond)
    for _ in range(4 * SCALE):
        product, names, expected = environment(rng, bond, dtype, "cpu")
        assert is_quick(product, names)
        for threads in 1, 3:
            with tw.options(threads=threads):
                assert_array_equal(product.evaluate(names).to_numpy(), expected)


@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_a_statement_may_interrupt_the_planning_of_another(device, plain_options, monkeypatch):
    """As one in a signal's handler or a finaliser can."""
    device = lazy_device().device if device == "lazy" else device
    outer, inner = (environment(np.random.default_rng(n), 7 + n, "f8", device) for n in (3, 4))
    planned, waiting = Encoder._planned, [inner]

    def interrupted(*arguments):
        head = planned(*arguments)
        if waiting:
            product, names, expected = waiting.pop()
            assert_array_equal(product.evaluate(names).to_numpy(), expected)
        return head

    monkeypatch.setattr(Encoder, "_planned", interrupted)
    product, names, expected = outer
    assert_array_equal(product.evaluate(names).to_numpy(), expected)
    assert not waiting
