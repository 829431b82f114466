"""The tables that the compiled planner writes for a card, against NumPy and the general planner."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.block_statements import Case, environment, moved_to, refusal
from support.scale import SCALE
from tilewise.plan.steps import TARGET
from tilewise.runtime.tabled import Tabled
from tilewise.tables import GroupedContraction


@pytest.fixture
def plans(monkeypatch):
    """Those of the statements that run this way."""
    found, run = [], Tabled.run

    def noted(self, *arguments):
        found.append(self._plan)
        return run(self, *arguments)

    monkeypatch.setattr(Tabled, "run", noted)
    return found


def products(plans):
    tables = (step.table for plan in plans for step in plan.steps)
    return [table for table in tables if isinstance(table, GroupedContraction)]


@pytest.mark.parametrize("batch", range(2 * SCALE))
def test_random_statements_get_the_general_planners_layout(batch, queued_device, plans):
    with tw.options(device="reference", comm=None):
        for seed in range(60 * batch, 60 * batch + 60):
            case = Case(seed, kinds=["ruled", "ruled", "any"], terms=1)
            names, general = ",".join(case.left), case.expression
            ours = moved_to(queued_device, general)
            message = refusal(general, names)
            assert refusal(ours, names) == message, seed
            if message is not None:
                continue
            expected, result = general.evaluate(names), ours.evaluate(names)
            assert_array_equal(result.to_numpy(), case.expected, f"seed {seed}")
            assert result._contents().layout is expected._contents().layout, seed
            # A target that has the very tiles is written in place, in whatever order it lies.
            order = case.rng.permutation(result.ndim)
            target = tw.zeros_like(result.transpose(order)).transpose(np.argsort(order))
            target[names] = ours
            assert_array_equal(target.to_numpy(), case.expected, f"seed {seed}")
            target[names] = 3 * target[names] - ours
            assert_array_equal(target.to_numpy(), 2 * case.expected, f"seed {seed}")
    assert len(plans) > 20
    assert any(plan.in_place for plan in plans)
    assert products(plans)


@pytest.mark.parametrize("dtype", ["f8", "c16", "f4"])
@pytest.mark.parametrize("bond", [2, 12, 60])
def test_blocks_of_an_environment_in_every_order(bond, dtype, queued_device, plans):
    rng = np.random.default_rng(bond)
    for _ in range(3 * SCALE):
        product, names, expected = environment(rng, bond, dtype, queued_device)
        assert_array_equal(product.evaluate(names).to_numpy(), expected)
    assert len(products(plans)) == 6 * SCALE
    for table in products(plans):
        assert (np.diff(table.first) > 0).all()
        for stacks, used in (table.a, table.pair_a), (table.b, table.pair_b):
            assert set(used.tolist()) == set(range(len(stacks.offsets)))


@pytest.mark.parametrize("number", [0.0, -2.0, np.inf])
def test_a_product_beside_a_map_keeps_special_values(number, queued_device, plans):
    product, names, expected = environment(np.random.default_rng(2), 9, "f8", queued_device)
    result = product.evaluate(names)
    stored = tw.ones(tiles=result.axes, rule=result.rule, device=queued_device)
    stored[names] = number * stored[names] + product
    kept = tw.ones(tiles=result.axes, rule=result.rule, device="cpu").to_numpy() > 0
    assert_array_equal(stored.to_numpy(), np.where(kept, number, 0) + expected)
    assert len(products(plans)) == 4


def test_a_profile_shows_the_steps_that_explain_does(queued_device, plans):
    product, names, _ = environment(np.random.default_rng(0), 9, "f8", queued_device)
    plan = product.explain(names)
    with tw.profile() as profile:
        product.evaluate(names)
    (statement,) = profile.statements
    assert tuple(kernel.name for kernel in statement.kernels) == plan.kernels
    assert (statement.flops, statement.bytes) == (plan.flops, plan.bytes)
    assert len(products(plans[-1:])) == 2


def test_what_exceeds_the_memory_limit_is_sliced(queued_device, plans):
    product, names, expected = environment(np.random.default_rng(1), 30, "f8", queued_device)
    limit = product.explain(names).scratch // 3
    assert plans
    with tw.options(memory_limit=limit):
        assert product.explain(names).scratch <= limit
        assert_array_equal(product.evaluate(names).to_numpy(), expected)


def test_a_copy_of_a_factor_may_lie_in_the_result(queued_device, plans):
    axis, rule = tw.Axis([7, 9, 8, 6], charges=range(4), group="Z4"), tw.Rule((1, 1, -1, -1))
    wide = tw.Axis([13, 11, 12, 15], charges=range(4), group="Z4")
    A = tw.random(tiles=(axis,) * 4, rule=tw.Rule((1, -1, 1, -1)), seed=0, device=queued_device)
    B = tw.random(tiles=(axis, axis, wide, wide), rule=rule, seed=1, device=queued_device)
    result = tw.einsum("ijkl,jlab->aibk", A, B)
    expected = np.einsum("ijkl,jlab->aibk", A.to_numpy(), B.to_numpy(), optimize=True)
    assert_allclose(result.to_numpy(), expected, atol=1e-11)
    assert plans[-1].steps[0].out.slot == TARGET
