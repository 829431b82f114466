"""The two logic tasks on a GPU against the CPU, and ``tilewise map`` against ABC.

python -m benchmarks.logic tasks [--device cuda] [--shrink N]
python -m benchmarks.logic map CIRCUIT.aig ... --library CELLS.genlib
"""

import argparse
import contextlib
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewise as tw
from tilewise import logic
from tilewise.logic.mapping.matches import build_matches

GRAPHS = {"wide": (50, 20_000), "deep": (10_000, 32)}  # levels, and nodes in each
CELLS = {
    "!a": 1, "!(a*b)": 2, "!(a+b)": 2, "a*b": 3, "a+b": 3, "!(a*b*c)": 3, "!(a+b+c)": 3,
    "!(a*b*c*d)": 4, "!(a+b+c+d)": 4, "a^b": 5, "!(a^b)": 5, "!(a*b+c)": 3, "!((a+b)*c)": 3,
    "!(a*b+c*d)": 4, "!((a+b)*(c+d))": 4, "a*!c+b*c": 5, "!(a*b+c*d+e)": 5, "!(a*b+c*d+e*f)": 6,
}  # fmt: skip


def nearby_sources(rng, targets, width):
    """Nodes of the two levels before each target's, a few places from its own."""
    level, place = np.divmod(targets, width)
    level = np.maximum(level - rng.choice([1, 1, 1, 2], len(targets)), 0)
    return level * width + (place + rng.integers(-6, 7, len(targets))) % width


def cut_problem(rng, depth, width):
    text = "".join(
        f"GATE g{k} {area} O={formula}; PIN * UNKNOWN 1 999 {0.7 + 0.2 * area} 0 1 0\n"
        for k, (formula, area) in enumerate(CELLS.items())
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cells.genlib")).write_text(text)
        table = build_matches(logic.read_genlib(path).cells, depth + 1)
    sources = nearby_sources(rng, np.repeat(np.arange(width, (depth + 1) * width), 2), width)
    fanins = 2 * sources + rng.integers(0, 2, len(sources))
    return logic.CutProblem(np.arange(depth + 2) * width, fanins.reshape(-1, 2), *table)


def timing_problem(rng, depth, width):
    """Cells of one to three pins, with 7 x 7 tables, and two tags."""
    points = np.geomspace(0.01, 1.0, 7)
    plane = 0.02 + 0.2 * points[:, None] + 0.5 * np.sqrt(points)
    axes = [("transition", points), ("load", points)]
    tables = [logic.Table(plane * rng.uniform(0.5, 1.5), axes) for _ in range(400)]
    nodes = (depth + 1) * width
    targets = np.repeat(np.arange(width, nodes), rng.integers(1, 4, nodes - width))
    kinds = rng.choice([logic.POSITIVE, logic.NEGATIVE, logic.NON_UNATE], len(targets))
    numbers = 4 * rng.integers(0, 100, (len(targets), 1)) + np.arange(4)
    return logic.TimingProblem(
        np.arange(depth + 2) * width,
        targets,
        logic.Arcs(nearby_sources(rng, targets, width), kinds, numbers),
        tables,
        tags=2,
        loads=rng.uniform(0, 0.5, (nodes, 2)),
        arrivals=rng.random((width, 2, 2, 2)),
        transitions=0.1,
    )


def best_time(work, repeats):
    times = []
    for _ in range(1 + repeats):  # the first touches the memory
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def time_cuts(problem, device, repeats):
    with logic.open_cuts(problem, device) as cuts:
        seconds = best_time(cuts.run, repeats)
        return seconds, [cuts.read(name) for name in ("cut_leaves", "matches", "arrivals", "flows")]


def time_timing(problem, device, repeats):
    with logic.open_timing(problem, device) as timing:
        seconds = best_time(lambda: timing.run(full=True), repeats)
        return seconds, [timing.read(name) for name in ("arrivals", "transitions")]


def tasks(arguments):
    print(
        f"| Task | Graph | Nodes | Levels | cpu | {arguments.device} | Ratio |\n" + "|---" * 7 + "|"
    )
    rng = np.random.default_rng(0)
    for graph, (depth, width) in GRAPHS.items():
        if graph == "wide":
            width = max(width // arguments.shrink, 1)
        else:
            depth = max(depth // arguments.shrink, 1)
        for task, make, measure in (
            ("cut pass", cut_problem, time_cuts),
            ("timing", timing_problem, time_timing),
        ):
            problem = make(rng, depth, width)
            with tw.options(threads=arguments.threads):
                host, expected = measure(problem, "cpu", arguments.repeats)
            other, found = measure(problem, arguments.device, arguments.repeats)
            if not all(map(np.array_equal, expected, found)):
                sys.exit(f"{task} on the {graph} graph: the devices disagree")
            times = f"{1e3 * host:.1f} ms | {1e3 * other:.1f} ms | {host / other:.2f}"
            print(f"| {task} | {graph} | {depth * width:,} | {depth:,} | {times} |", flush=True)


def command(words, repeats=1):
    """Its output, and its least wall-clock and CPU seconds, from start to exit."""
    walls, cpus = [], []
    for _ in range(repeats):
        used, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        walls.append(time.perf_counter() - began)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(used[:2]))
    return output, f"{min(walls):.2f} s ({min(cpus):.2f})"


def abc_totals(output):
    return [float(re.search(rf"{name} =\s*([0-9.]+)", output)[1]) for name in ("area", "delay")]


def equivalence(abc, load, circuit, seconds):
    """A proof, or random simulation if that takes too long."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        words = [*abc, f'{load}; cec "{circuit}"']
        proof = subprocess.run(words, capture_output=True, text=True, timeout=seconds).stdout
        if "Networks are equivalent" in proof:
            return "proved"
        if "NOT EQUIVALENT" in proof:
            sys.exit(f"{circuit}: {proof}")
    output, _ = command([*abc, f'{load}; strash; miter "{circuit}"; sim -F 32 -W 32'])
    if "did not assert" not in output:
        sys.exit(f"{circuit}: {output}")
    return "simulated"


def mapping(arguments):
    columns = ["Circuit", "Area", "of ABC's", "Delay", "of ABC's", "Time (CPU)", "ABC", "Check"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    abc, library, ratios = [arguments.abc, "-q"], f'read_library "{arguments.library}"', []
    for circuit in arguments.circuits:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "ours.blif"), Path(folder, "theirs.blif")
            flags = ["--library", arguments.library, "--output", ours, "--json"]
            flags += ["--threads", str(arguments.threads)] if arguments.threads else []
            words = [sys.executable, "-m", "tilewise", "map", circuit, *flags]
            output, our_time = command(words, arguments.repeats)
            script = f'{library}; read "{circuit}"; map; print_stats; write_blif {theirs}'
            report, their_time = command([*abc, script], arguments.repeats)
            load = f"{library}; read {ours}"
            check, _ = command([*abc, f"{load}; print_stats"])
            verdict = equivalence(abc, load, circuit, arguments.seconds)
        result = json.loads(output)
        totals = np.array([result["area"], result["delay"]])
        # ABC sums in float32.
        if not np.allclose(totals, abc_totals(check), rtol=1e-3):
            sys.exit(f"ABC disagrees on {circuit}:\n{check}")
        ratios.append(abc_totals(check) / np.array(abc_totals(report)))
        quality = " | ".join(f"{x:.10g} | {r:.3f}" for x, r in zip(totals, ratios[-1], strict=True))
        row = [Path(circuit).stem, quality, our_time, their_time, verdict]
        print(f"| {' | '.join(row)} |", flush=True)
    print("| mean | | {:.3f} | | {:.3f} | | | |".format(*np.mean(ratios, axis=0)))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logic")
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("tasks"), commands.add_parser("map")
    for each, run in ((first, tasks), (second, mapping)):
        each.set_defaults(run=run)
        each.add_argument("--threads", type=int)
        each.add_argument("--repeats", type=int, default=3)
    first.add_argument("--device", default="cuda")
    first.add_argument("--shrink", type=int, default=1)
    second.add_argument("circuits", nargs="+")
    second.add_argument("--library", required=True)
    second.add_argument("--abc", default="berkeley-abc")
    second.add_argument("--seconds", type=int, default=60, help="for each proof")
    arguments = parser.parse_args(argv)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
