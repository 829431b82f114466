"""The timing task against its definition, and its updates against full passes."""

from dataclasses import fields, replace

import numpy as np
import pytest

import tilewise as tw
from support.logic_cases import CancelsAfter, random_arcs, random_arrivals, timing_problem
from support.logic_oracles import timing_oracle
from support.scale import SCALE
from tilewise import logic
from tilewise.logic import EARLY, FALL, LATE, RISE, Arcs, Carry, Table, TimingProblem

OUTPUTS = ("arrivals", "transitions", "arrival_predecessors", "transition_predecessors")


def full_pass(problem, device="cpu", **options):
    with logic.open_timing(problem, device, **options) as timing:
        timing.run()
        return {name: timing.read(name) for name in OUTPUTS}


def assert_same_bits(timing, expected):
    for name in OUTPUTS:
        assert timing.read(name).tobytes() == expected[name].tobytes(), name


@pytest.mark.parametrize("tags", [1, 3])
@pytest.mark.parametrize("seed", range(SCALE))
def test_follows_the_definition(tuned_device, tags, seed):
    problem = timing_problem(np.random.default_rng([seed, tags]), [6, 9, 0, 12, 7, 10, 5], tags)
    found = full_pass(problem, tuned_device)
    for name, expected in timing_oracle(problem).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-12, atol=1e-14, err_msg=name)


def test_ties_go_to_the_first_arc_and_then_to_the_rising_edge(tuned_device):
    arcs = Arcs([1, 0, 1], logic.NON_UNATE, 0)
    found = full_pass(TimingProblem([0, 2, 3], [2, 2, 2], arcs, [Table(1.5)]), tuned_device)
    assert (found["arrivals"][2] == 1.5).all()
    assert (found["arrival_predecessors"][2] == [0, 0, RISE]).all()
    assert (found["transition_predecessors"][2] == [0, 0, RISE]).all()


def test_a_latch_holds_arrivals_to_its_window(tuned_device):
    arrivals = np.zeros((3, 3, 2, 2)) + np.array([[np.inf], [-np.inf]])
    arrivals[:, 0] = np.reshape([10.5, 11.5, 14.0], (3, 1, 1))
    latch = [Carry(0, 1, shift=-10.0, opens=1.0, closes=2.0)]
    arcs = Arcs([0, 1, 2], delays=0.25, carries=0)
    problem = TimingProblem([0, 3, 6], [3, 4, 5], arcs, [], [latch], tags=3, arrivals=arrivals)
    found = full_pass(problem, tuned_device)["arrivals"][3:, :, LATE, RISE]
    assert found.tolist() == [[-np.inf, time, -np.inf] for time in (1.25, 1.75, 2.25)]


SHAPES = {"wide": [9000] * 3, "deep": [5] * 2500, "mixed": [50, 9000, 3, 1, 1, 90, 2, 700, 700, 9]}


@pytest.mark.parametrize("shape", SHAPES)
def test_bits_depend_on_neither_device_nor_threads(tuned_device, shape):
    problem = timing_problem(np.random.default_rng(1), SHAPES[shape])
    with tw.options(threads=1):
        expected = full_pass(problem)
    for threads in (2, 5):
        with tw.options(threads=threads), logic.open_timing(problem, tuned_device) as timing:
            statistics = timing.run()
            assert_same_bits(timing, expected)
        assert statistics.recomputed == statistics.changed == sum(SHAPES[shape][1:])
        assert statistics.arcs == len(problem.targets)


def change_something(rng, problem, timing):
    """Change the handle and the problem alike. Returns the nodes that must be recomputed."""
    starts, nodes, arcs = problem.levels[1], problem.levels[-1], problem.arcs
    kind = rng.integers(3)
    if kind == 0:
        chosen = rng.choice(nodes, 2, replace=False)
        problem.loads[chosen] = rng.uniform(0, 1, (2, 2))
        timing.set_loads(chosen, problem.loads[chosen])
        return [*chosen[chosen >= starts], *problem.targets[np.isin(arcs.related, chosen)]]
    if kind == 1:
        chosen = rng.choice(len(problem.targets), 2, replace=False)
        counts = len(problem.tables), len(problem.carries)
        new = random_arcs(rng, problem.levels, problem.targets[chosen], *counts)
        for field in fields(new):
            getattr(arcs, field.name)[chosen] = getattr(new, field.name)
        timing.set_arcs(chosen, new)
        return list(problem.targets[chosen])
    chosen = rng.choice(starts, 1)
    problem.arrivals[chosen] = random_arrivals(rng, 1, problem.tags)
    problem.transitions[chosen] = rng.uniform(0, 1, (1, 2, 2))
    timing.set_starts(chosen, arrivals=problem.arrivals[chosen])
    timing.set_starts(chosen, transitions=problem.transitions[chosen])
    return list(problem.targets[np.isin(arcs.sources, chosen)])


@pytest.mark.parametrize("widths", [[12] * 40, SHAPES["mixed"]], ids=["narrow", "mixed"])
def test_updates_recompute_just_the_cone_that_changes(tuned_device, widths):
    rng = np.random.default_rng(2)
    problem = timing_problem(rng, widths)
    before = full_pass(problem)
    with logic.open_timing(problem, tuned_device) as timing:
        timing.run()
        for _ in range(12 * SCALE):
            touched = change_something(rng, problem, timing)
            statistics, after = timing.run(), full_pass(problem)
            assert_same_bits(timing, after)
            differs = (before["arrivals"] != after["arrivals"]).any(axis=(1, 2, 3))
            differs |= (before["transitions"] != after["transitions"]).any(axis=(1, 2))
            cone = {*touched, *problem.targets[differs[problem.arcs.sources]]}
            assert statistics.recomputed == len(cone)
            assert statistics.changed == differs[widths[0] :].sum()
            before = after
        assert timing.run().recomputed == 0
        again = timing.run(full=True)
        assert (again.recomputed, again.changed) == (sum(widths[1:]), 0)


def test_a_cancelled_update_is_made_up_for(tuned_device):
    problem = timing_problem(np.random.default_rng(7), [40] * 50)
    with logic.open_timing(problem, tuned_device) as timing:
        timing.run()
        problem.loads[45] = 2.0
        timing.set_loads([45], 2.0)
        with tw.options(cancel=CancelsAfter(1)), pytest.raises(tw.CancelledError):
            timing.run()
        timing.run()
        assert_same_bits(timing, full_pass(problem))


def test_paths_follow_the_predecessors(tuned_device):
    problem = timing_problem(np.random.default_rng(3), [8] * 12)
    found = full_pass(problem)
    with logic.open_timing(problem, tuned_device) as timing:
        timing.run()
        for node, tag, bound, edge in np.argwhere(np.isfinite(found["arrivals"]))[::23]:
            path = timing.path(node, edge, tag=tag, bound=bound)
            places = (path.nodes, path.tags, bound, path.edges)
            assert (path.nodes[-1], path.tags[-1], path.edges[-1]) == (node, tag, edge)
            assert path.nodes[0] < 8 and path.arcs[0] == -1
            np.testing.assert_array_equal(path.arrivals, found["arrivals"][places])
            steps = np.column_stack([path.arcs[1:], path.tags[:-1], path.edges[:-1]])
            np.testing.assert_array_equal(steps, found["arrival_predecessors"][places][1:])
            np.testing.assert_array_equal(problem.arcs.sources[path.arcs[1:]], path.nodes[:-1])
        node, tag = np.argwhere(np.isinf(found["arrivals"][:, :, EARLY, FALL]))[-1]
        with pytest.raises(tw.InvalidError, match="does not arrive"):
            timing.path(node, FALL, tag=tag, bound=EARLY)


@pytest.mark.parametrize("shape", ["wide", "deep"])
def test_float32_is_within_its_tolerance(cuda, shape):
    problem = timing_problem(np.random.default_rng(4), SHAPES[shape], tags=1)
    problem.arcs.carries[:] = -1
    exact, rough = full_pass(problem), full_pass(problem, cuda, precision="float32")
    for name in OUTPUTS[:2]:
        there = np.isfinite(exact[name])
        np.testing.assert_array_equal(rough[name][~there], exact[name][~there])
        errors = abs(rough[name][there] - exact[name][there])
        assert errors.any() and (errors <= np.maximum(1e-4, 2e-5 * abs(exact[name][there]))).all()


def test_float32_is_refused_on_the_cpu():
    with pytest.raises(tw.Error, match="no float32 implementation for cpu"):
        full_pass(timing_problem(np.random.default_rng(5), [2, 2]), precision="float32")


def test_overflow_is_an_error_that_a_change_can_mend(tuned_device):
    table = Table([0.0, 1e200], [("transition", [0.0, 1.0])])
    arcs = Arcs([0, 1, 2], logic.POSITIVE, 0)
    problem = TimingProblem(range(5), [1, 2, 3], arcs, [table], transitions=1.0)
    with logic.open_timing(problem, tuned_device) as timing:
        with pytest.raises(tw.InvalidError, match="node 2 overflow"):
            timing.run()
        with pytest.raises(tw.InvalidError, match="not up to date"):
            timing.read("arrivals")
        timing.set_starts([0], transitions=0.0)
        timing.run()
        assert not timing.read("arrivals").any()


def test_a_refused_change_changes_nothing(tuned_device):
    problem = timing_problem(np.random.default_rng(6), [4, 4, 4])
    with logic.open_timing(problem, tuned_device) as timing:
        timing.run()
        for call, message in [
            (lambda: timing.set_loads([5, 6, 5], 1.0), r"nodes\[2\] repeats 5"),
            (lambda: timing.set_loads([5], np.nan), "not finite"),
            (lambda: timing.set_starts([4], arrivals=1.0), "outside 0 to 3"),
            (lambda: timing.set_starts([0], arrivals=9.0, transitions=np.inf), "not finite"),
            (lambda: timing.set_arcs([0], Arcs([4])), "not of an earlier level"),
            (lambda: timing.path(12, RISE), "from 0 to 11"),
        ]:
            with pytest.raises(tw.InvalidError, match=message):
                call()
        assert_same_bits(timing, full_pass(problem))
        timing.set_loads([5], 2.0)
        with pytest.raises(tw.InvalidError, match="not up to date"):
            timing.read("arrivals")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [3, 2]}, r"targets\[1\] is less"),
        ({"targets": [1, 3]}, r"targets\[0\] is 1"),
        ({"targets": [2, 2]}, "no arc leads to node 3"),
        ({"arcs": Arcs([0, 3])}, r"sources\[1\] is node 3"),
        ({"arcs": Arcs([0, 2], kinds=[0, 4])}, r"kinds\[1\] is 4"),
        ({"arcs": Arcs([0, 2], kinds=[0, 1])}, r"tables\[1\] lacks"),
        ({"arcs": Arcs([0, 2], 1, tables=1)}, r"tables\[0\] is"),
        ({"arcs": Arcs([0, 2], carries=0)}, r"carries\[0\] is 0"),
        ({"arcs": Arcs([0, 2], delays=[0, np.inf])}, r"delays\[1\] is inf"),
        ({"tables": [Table([1, 2], [("related_load", [0, 1])])]}, r"related\[0\] names no node"),
        ({"tables": [Table([1, 2], [("load", [1, 1])])]}, "does not ascend at its point 1"),
        ({"tables": [Table([1, 2], [("slope", [0, 1])])]}, "one of transition, load"),
        ({"tables": [Table([1, 2, 3], [("load", [0, 1])])]}, r"shape \(2,\)"),
        ({"tables": [Table(np.nan)]}, "must be finite"),
        ({"tables": [Table(0, [("load", [0])] * 4)]}, "has 4 axes"),
        ({"carries": [[Carry(0, 1)]]}, r"carries\[0\]\[0\].target"),
        ({"carries": [[Carry(0, 0, opens=2, closes=1)]]}, "empty window"),
        ({"carries": [[Carry(0, 0, shift=np.nan)]]}, "finite shift"),
        ({"tags": 65}, "from 1 to 64"),
        ({"arrivals": np.inf}, r"arrivals\[0\] must be finite"),
        ({"loads": [1.0] * 4}, r"shape \(4, 2\)"),
    ],
)
def test_names_the_first_offender(change, message):
    problem = TimingProblem([0, 2, 3, 4], [2, 3], Arcs([0, 2], logic.POSITIVE, 0), [Table(1.0)])
    with pytest.raises(tw.InvalidError, match=message):
        logic.open_timing(replace(problem, **change), "cuda")
