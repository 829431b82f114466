"""The cut task against its definition, and against simulation."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from support.logic_cases import CELLS, WIDE_CELLS, CancelsAfter, cut_problem
from support.logic_oracles import CutOracle, every_assignment, simulate_gates
from support.scale import SCALE
from tilewise import logic

OUTPUTS = ("cut_sizes", "cut_leaves", "cut_truths", "matches", "operands", "arrivals", "flows")


def passes(rng, problem):
    """Some of the required times cannot be met."""
    depths = np.repeat(np.arange(len(problem.levels) - 1), np.diff(problem.levels))[:, None]
    shape = (len(depths), 2)
    yield "delay", {}
    for primary in ("area", "area", "delay"):
        required = np.where(rng.random(shape) < 0.2, logic.NONE, depths + rng.integers(0, 4, shape))
        yield primary, {"required": required, "references": rng.integers(8, 64, shape)}
    yield "area", {}


def bytes_after_passes(problem, device="cpu", threads=None):
    results = []
    with logic.open_cuts(problem, device) as cuts, tw.options(threads=threads):
        for primary, options in passes(np.random.default_rng(0), problem):
            cuts.run(primary, **options)
            results += [cuts.read(name).tobytes() for name in OUTPUTS]
    return results


@pytest.mark.parametrize(
    "options",
    [
        {"max_cuts": 1},
        {"max_cuts": 3, "max_leaves": 2},
        {"max_cuts": 8, "max_leaves": 4},
        {"max_cuts": 3, "inverter": None},
        {"max_cuts": 16},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(SCALE))
def test_passes_follow_the_definition(tuned_device, options, seed):
    rng = np.random.default_rng([seed, options["max_cuts"]])
    problem = cut_problem(rng, [7, 6, 0, 8, 9, 7, 8, 5, 6], CELLS + WIDE_CELLS, **options)
    oracle = CutOracle(problem)
    with logic.open_cuts(problem, tuned_device) as cuts:
        for primary, given in passes(rng, problem):
            cuts.run(primary, **given)
            for name, expected in oracle.run(primary, **given).items():
                np.testing.assert_array_equal(cuts.read(name), expected, f"{name}, {primary}")


def test_truth_tables_agree_with_simulation(tuned_device):
    problem = cut_problem(np.random.default_rng(1), [9] * 12, max_cuts=16)
    values = simulate_gates(every_assignment(9), problem.fanins)[::2]
    with logic.open_cuts(problem, tuned_device) as cuts:
        cuts.run()
        sizes, leaves, truths = (cuts.read(name) for name in OUTPUTS[:3])
    assert sizes.max() == 6
    for node, rank in zip(*np.nonzero(sizes), strict=True):
        cut = leaves[node, rank, : sizes[node, rank]]
        rows = sum(values[leaf].astype(np.uint64) << k for k, leaf in enumerate(cut))
        np.testing.assert_array_equal(truths[node, rank] >> rows & 1, values[node])


SHAPES = {"wide": [400] * 5, "deep": [8] * 300, "mixed": [50, 700, 3, 1, 1, 90, 2, 300, 300, 9]}


@pytest.mark.parametrize("shape", SHAPES)
def test_bytes_depend_on_neither_device_nor_threads(tuned_device, shape):
    problem = cut_problem(np.random.default_rng(2), SHAPES[shape], max_leaves=4)
    expected = bytes_after_passes(problem, threads=1)
    for threads in (2, 5):
        assert bytes_after_passes(problem, tuned_device, threads) == expected


def test_handles_work_from_several_threads_and_after_a_fork():
    problem = cut_problem(np.random.default_rng(3), [200] * 4, CELLS[:5])
    expected = bytes_after_passes(problem, threads=2)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(bytes_after_passes, [problem] * 3)) == [expected] * 3
    if "fork" in multiprocessing.get_all_start_methods():
        child = multiprocessing.get_context("fork").Process(
            target=lambda: exit(bytes_after_passes(problem, threads=2) != expected), daemon=True
        )
        child.start()
        child.join(60)
        assert child.exitcode == 0


def test_reads_rows_of_a_copy(tuned_device):
    problem = cut_problem(np.random.default_rng(4), [5, 9, 9], CELLS[:5])
    expected = CutOracle(problem).run("delay")
    with logic.open_cuts(problem, tuned_device) as cuts:
        problem.fanins[:] = problem.delays[:] = 10**9
        with pytest.raises(tw.InvalidError, match="run a pass"):
            cuts.read("arrivals")
        cuts.run()
        for name in OUTPUTS:
            cuts.read(name)[:] = 7
            np.testing.assert_array_equal(cuts.read(name, [20, 6, 20]), expected[name][[20, 6, 20]])
            assert len(cuts.read(name, [])) == 0
        for call, message in [
            (lambda: cuts.read("arrivals", [23]), r"nodes\[0\] is 23"),
            (lambda: cuts.read("times"), "no output is named"),
            (lambda: cuts.run("speed"), "primary cost"),
            (lambda: cuts.run(required=[1, 2]), "required must have the shape"),
            (lambda: cuts.run(references=0), r"references\[0\]"),
        ]:
            with pytest.raises(tw.InvalidError, match=message):
                call()
        np.testing.assert_array_equal(cuts.read("flows"), expected["flows"])
    with pytest.raises(tw.InvalidError, match="closed"):
        cuts.run()


@pytest.mark.parametrize("inputs", [0, 3])
def test_graph_without_gates_and_table_without_rows(tuned_device, inputs):
    with logic.open_cuts(logic.CutProblem([0, inputs], *[[]] * 7), tuned_device) as cuts:
        cuts.run()
        assert cuts.read("matches").tolist() == [[logic.INPUT, logic.NONE]] * inputs


def test_a_pass_stops_between_levels(tuned_device):
    problem = cut_problem(
        np.random.default_rng(5), [10] * 2500, CELLS[:5], max_cuts=3, max_leaves=2
    )
    with logic.open_cuts(problem, tuned_device) as cuts:
        cuts.run()
        expected = cuts.read("arrivals")
        with tw.options(cancel=CancelsAfter(2), threads=1), pytest.raises(tw.CancelledError):
            cuts.run("area")
        with pytest.raises(tw.InvalidError, match="not up to date"):
            cuts.read("arrivals")
        cuts.run()
        np.testing.assert_array_equal(cuts.read("arrivals"), expected)


def changed(array, place, value):
    array = np.array(array, np.int64)
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("levels", lambda x: x[1:], "must begin with 0"),
        ("levels", lambda x: changed(x, 2, 3), r"levels\[2\] is 3"),
        ("fanins", lambda x: x[1:], r"shape \(12, 2\)"),
        ("fanins", lambda x: x / 2, "must hold integers"),
        ("fanins", lambda x: [[1], [1, 2]], "must be an array"),
        ("fanins", lambda x: changed(x, ([7, 9], 1), 22), r"fanins\[7\], of node 11"),
        ("fanins", lambda x: changed(x, (3, 0), -1), r"fanins\[3\] is \[-1"),
        ("fanins", lambda x: changed(x, (3, 0), 2**32), r"fanins\[3\]"),
        ("functions", lambda x: changed(x, 9, 0), r"functions\[9\] is less"),
        ("functions", lambda x: changed(x, 0, 1), r"functions\[0\] must depend"),
        ("cells", lambda x: changed(x, 4, 5), r"cells\[4\] is 5"),
        ("wiring", lambda x: changed(x, 1, 0), r"wiring\[1\]"),
        ("wiring", lambda x: changed(x, 1, 0xE0), r"wiring\[1\]"),
        ("wiring", lambda x: changed(x, 1, 0x420), r"wiring\[1\]"),
        ("pins", lambda x: changed(x, 2, 7), r"pins\[2\] is 7"),
        ("areas", lambda x: x[1:], "areas must have the shape"),
        ("inverter", lambda _: 2, "has 2 pins"),
        ("inverter", lambda _: 5, "from 0 to 4"),
        ("max_cuts", lambda _: 0, "from 1 to 16"),
        ("max_cuts", lambda _: 17, "from 1 to 16"),
        ("max_cuts", lambda _: 2.0, "whole number"),
        ("max_leaves", lambda _: 7, "from 2 to 6"),
    ],
)
def test_names_the_first_offender(field, change, message):
    problem = cut_problem(np.random.default_rng(6), [4, 6, 6], CELLS[:5])
    with pytest.raises(tw.InvalidError, match=message):
        logic.open_cuts(replace(problem, **{field: change(getattr(problem, field))}), "cuda")


def test_limits():
    problem = cut_problem(np.random.default_rng(7), [4, 6, 6], CELLS[:5])
    with pytest.raises(tw.TooLargeError, match="1000000000 nodes"):
        logic.open_cuts(replace(problem, levels=[0, 10**9]))
    with pytest.raises(tw.TooLargeError, match="cell 3 has a delay"):
        logic.open_cuts(replace(problem, delays=changed(problem.delays, (3, 1), 2**31)))
