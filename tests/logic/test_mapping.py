"""Mapped circuits against exhaustive simulation, and against the best that any cover can do."""

import itertools
import os
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

import tilewise as tw
from support.logic_cases import (
    CELLS,
    WIDE_CELLS,
    ascii_aiger,
    binary_aiger,
    random_circuit,
    random_library,
)
from support.logic_oracles import simulate_aiger, simulate_blif
from support.scale import SCALE
from tilewise import logic


def only(*names):
    return [cell for cell in CELLS if cell[0] in names]


@pytest.fixture
def mapped(tmp_path):
    """Maps a circuit, checks the BLIF and the report, and returns the report and the ports."""

    def run(circuit, cells=CELLS, symbols="", seed=0, symmetric=False, **options):
        text, facts = random_library(np.random.default_rng(seed), cells, symmetric)
        (tmp_path / "c.aig").write_bytes(binary_aiger(*circuit, symbols))
        (tmp_path / "l.genlib").write_text(text)
        read = logic.read_aiger(tmp_path / "c.aig"), logic.read_genlib(tmp_path / "l.genlib")
        mapping = logic.map_circuit(*read, **options)
        mapping.write_blif(tmp_path / "out.blif")
        blif = (tmp_path / "out.blif").read_text(encoding="utf-8")
        ports, values, area, delay = simulate_blif(blif, facts)
        assert values == simulate_aiger(*circuit)
        assert (mapping.area, mapping.cells) == (area, blif.count("\n.gate "))
        assert mapping.delay == pytest.approx(delay)
        for before, step in itertools.pairwise(mapping.critical_path):
            (line,) = (line for line in blif.splitlines() if line.endswith(f" O={step.net}"))
            assert line.startswith(f".gate {step.cell} ") and f"={before.net} " in line
        return mapping, ports

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells",
    [CELLS, CELLS + WIDE_CELLS, only("inv", "nor2", "one"), only("inv", "andnot", "mux", "zero")],
    ids=["usual", "wide", "nor", "lopsided"],
)
def test_random_circuits_keep_their_function(mapped, cells):
    for seed in range(8 * SCALE):
        rng = np.random.default_rng(seed)
        circuit = random_circuit(rng, rng.integers(1, 9), rng.integers(0, 200), rng.integers(1, 30))
        mapped(circuit, cells, seed=seed, max_cuts=[None, 1, 3][seed % 3])


def random_machine(seed):
    """A random circuit whose last inputs and outputs are latches, as binary AIGER."""
    rng = np.random.default_rng(seed)
    inputs, latches, outputs = rng.integers(1, 5, 3).tolist()
    circuit = random_circuit(rng, inputs + latches, rng.integers(0, 80), outputs + latches)
    starts = rng.integers(0, 3, latches).tolist()
    _, *lines, gates = binary_aiger(*circuit).split(b"\n", outputs + latches + 1)
    header = f"aig {circuit[0] + len(circuit[1])} {inputs} {latches} {outputs} {len(circuit[1])}"
    rows = [
        b"%s %d" % (line, start if start < 2 else 2 * (inputs + 1 + k))
        for k, (line, start) in enumerate(zip(lines[outputs:], starts, strict=True))
    ]
    return circuit, starts, b"\n".join([header.encode(), *rows, *lines[:outputs], gates])


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_the_logic_between_latches_keeps_its_function(tmp_path, seed):
    circuit, starts, data = random_machine(seed)
    library, facts = random_library(np.random.default_rng(seed))
    mapping = map_texts(tmp_path, data, library)
    mapping.write_blif(tmp_path / "out.blif")
    first, *lines = (tmp_path / "out.blif").read_text().splitlines()
    latches = [line.split()[1:] for line in lines if line.startswith(".latch")]
    assert [int(start) for *_, start in latches] == starts and mapping.latches == len(starts)
    following, present, _ = map(" ".join, zip(*latches, strict=True))
    ports = [*lines[:2], f".inputs {present}", f".outputs {following}"]
    _, values, area, delay = simulate_blif(
        "\n".join([first, *ports, *lines[2 + len(starts) :]]), facts
    )
    assert values == simulate_aiger(*circuit)
    assert (mapping.area, mapping.delay) == pytest.approx((area, delay))


@pytest.mark.skipif(not shutil.which("berkeley-abc"), reason="ABC is not installed")
@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_abc_proves_a_sequential_circuit_equivalent(tmp_path, seed):
    data, library = random_machine(seed)[2], random_library(np.random.default_rng(seed))[0]
    (tmp_path / "c.aig").write_bytes(data)
    map_texts(tmp_path, data, library).write_blif(tmp_path / "out.blif")
    command = ["berkeley-abc", "-q", "read_library l.genlib; read out.blif; cec c.aig"]
    assert "Networks are equivalent" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_a_library_may_do_without_an_inverter(mapped):
    cells = only("and2", "andnot", "nor2", "nand2", "aoi21", "mux", "zero", "one")
    refused = 0
    for seed in range(8 * SCALE):
        rng = np.random.default_rng(seed)
        pairs = (
            2 * rng.choice(range(1, n), 2, False) + rng.integers(0, 2, 2) for n in range(9, 99)
        )
        gates = [sorted(pair.tolist(), reverse=True) for pair in pairs]
        try:
            mapped((8, gates, list(range(150, 198, 2))), cells, seed=seed, max_cuts=2)
        except tw.InvalidError as error:  # as for the OR of two inputs
            assert "cannot cover" in str(error) and "an inverter" in str(error)
            refused += 1
    assert refused <= 8 * SCALE // 10


def least_tree_delay(inputs, gates, output, facts):
    """Tries every cell, order and polarity on every cut of a tree."""

    def cuts(literal):
        """Each cut's leaves, and the literal's value as a function of theirs."""
        node, flip = divmod(literal, 2)
        yield [node], lambda values: values[node] ^ flip
        if node > inputs:
            for (a, f), (b, g) in itertools.product(*map(cuts, gates[node - inputs - 1])):
                if len(a + b) <= 4:
                    yield a + b, lambda values, f=f, g=g: f(values) & g(values) ^ flip

    @cache
    def direct(literal):
        times = [0.0 if literal % 2 == 0 and literal // 2 <= inputs else np.inf]
        for leaves, value in list(cuts(literal))[1:]:
            rows = itertools.product((0, 1), repeat=len(leaves))
            rows = [dict(zip(leaves, row, strict=True)) for row in rows]
            for _, function, pins in (x for x in facts.values() if len(x[2]) == len(leaves)):
                for order, flips in itertools.product(itertools.permutations(leaves), rows):
                    got = (function(*(row[x] ^ flips[x] for x in order)) for row in rows)
                    if all(map(lambda a, row, value=value: a == value(row), got, rows)):
                        wired = zip(order, pins.values(), strict=True)
                        times.append(max(best(2 * x + flips[x]) + pin[1] for x, pin in wired))
        return min(times)

    def best(literal):
        return min(direct(literal), direct(literal ^ 1) + facts["inv"][2]["a"][1])

    return best(output)


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_trees_get_the_least_delay_there_is(mapped, seed):
    rng, inputs, gates = np.random.default_rng(seed), 12, []
    unread = list(range(1, inputs + 1))
    while len(unread) > 1:
        pair = [2 * unread.pop(rng.integers(len(unread))) + int(rng.integers(2)) for _ in "ab"]
        gates.append(sorted(pair, reverse=True))
        unread.append(inputs + len(gates))
    mapping, _ = mapped((inputs, gates, [2 * unread[0]]), seed=seed, symmetric=True, max_cuts=16)
    _, facts = random_library(np.random.default_rng(seed), symmetric=True)
    assert mapping.delay == pytest.approx(least_tree_delay(inputs, gates, 2 * unread[0], facts))


def map_texts(folder, circuit, library, **options):
    (folder / "c.aag").write_bytes(circuit)
    (folder / "l.genlib").write_text(library)
    read = logic.read_aiger(folder / "c.aag"), logic.read_genlib(folder / "l.genlib")
    return logic.map_circuit(*read, **options)


FAST_AND_SMALL = """
GATE fast 9 O=a*b; PIN * NONINV 1 999 1 0 1 0
GATE small 2 O=a*b; PIN * NONINV 1 999 3 0 3 0
"""


@pytest.mark.parametrize("more", ["", "GATE never 1e12 O=a*b; PIN * NONINV 1 999 1e12 0 1e12 0"])
def test_area_is_recovered_only_off_the_critical_path(tmp_path, more):
    chain = [(4, 2), (16, 6), (18, 8), (20, 10)]
    circuit = ascii_aiger(7, [*chain, (14, 12)], [22, 24])
    mapping = map_texts(tmp_path, circuit, FAST_AND_SMALL + more)
    assert (mapping.area, mapping.delay, mapping.cells) == (4 * 9 + 2, 4, 5)
    assert [step.cell for step in mapping.critical_path] == [None, *["fast"] * 4]


def test_a_long_chain_is_no_harder_than_a_short_one(tmp_path):
    gates = [(2 * node, 2 + 2 * (node % 2)) for node in range(3, 30_003)]
    mapping = map_texts(tmp_path, binary_aiger(3, gates, [60_006]), FAST_AND_SMALL, max_cuts=1)
    assert mapping.delay == mapping.cells == len(mapping.critical_path) - 1 <= 30_000


@pytest.mark.parametrize("cells", [CELLS, CELLS + WIDE_CELLS], ids=["usual", "wide"])
def test_the_file_depends_on_neither_device_nor_threads(tmp_path, tuned_device, cells):
    rng, files = np.random.default_rng(1), []
    gates = [rng.integers(2, 2 * node, 2) for node in range(301, 4301)]
    circuit, (library, _) = (
        ascii_aiger(300, gates, range(7000, 8600, 3)),
        random_library(rng, cells),
    )
    for device, threads in (("cpu", 1), (tuned_device, 3)):
        with tw.options(threads=threads):
            mapping = map_texts(tmp_path, circuit, library, device=device)
        mapping.write_blif(tmp_path / "out.blif")
        files.append(((tmp_path / "out.blif").read_bytes(), mapping.critical_path))
    assert files[0] == files[1]


@pytest.mark.parametrize("cells", [CELLS, only("inv", "nand2", "zero")], ids=["usual", "spare"])
@pytest.mark.parametrize(
    "circuit",
    [
        (0, [], []),
        (2, [(4, 2)], []),
        (0, [], [0, 1, 1]),
        (2, [], [2, 2, 3, 3, 4]),
        (2, [(4, 2), (4, 2)], [6, 7, 8, 9, 6]),
        (1, [(2, 2), (3, 2), (2, 1), (2, 0)], [4, 6, 7, 8, 10]),
        (2, [(4, 2), (6, 3), (9, 4)], [8, 9, 10]),
    ],
    ids=["empty", "no outputs", "constants", "wires", "repeats", "trivial", "hidden constant"],
)
def test_outputs_that_need_no_logic(mapped, circuit, cells):
    mapped(circuit, cells)


def test_names_are_kept_or_made_as_abc_makes_them(mapped):
    symbols = "i0 a[0]\ni2 n0\ni3 größe%s\no0 n_1\no1 a[0]\n"
    mapping, ports = mapped((11, [(4, 3), (24, 8)], [27, 2, 24]), symbols=symbols)
    assert ports[0][:5] == ["a[0]", "pi01", "n0", "größe%s", "pi04"]
    assert ports[1] == ["n_1", "a[0]", "po2"]
    assert mapping.critical_path[-1].net in ports[1]


def test_names_stay_text(mapped):
    names = ["a b", "a_b", "x#y", ".end", "p=q", "tail\\", "same", "same", "pi9"]
    symbols = "".join(f"i{k} {name}\n" for k, name in enumerate(names))
    symbols += "o0 same\no1 y\r.gate zero O=y\no2 a_b\no3 a_b\n"
    with pytest.warns(UserWarning, match="9 of the circuit's names"):
        _, (inputs, outputs) = mapped((10, [(4, 2), (22, 13)], [24, 23, 4, 4]), symbols=symbols)
    assert inputs[1:7] == ["a_b", "x_y", "_end", "p_q", "tail_", "same"] and inputs[8] == "pi9"
    assert outputs[1:3] == ["y_.gate_zero_O_y", "a_b"]


@pytest.mark.parametrize(
    ("cells", "outputs", "message"),
    [
        (only("and2", "buf"), [6, 7], "'po1'; it lacks an inverter$"),
        (only("inv", "xor2"), [6], "lacks a two-input AND"),
        (only("inv", "nand2"), [6, 1], "output 1 is constant.*CONST1"),
        (only("and2"), [2], "neither a buffer nor an inverter"),
    ],
)
def test_a_library_that_cannot_cover_the_circuit(mapped, cells, outputs, message):
    with pytest.raises(tw.InvalidError, match=f"cannot cover the circuit.*{message}"):
        mapped((2, [(4, 2)], outputs), cells)


def test_a_failed_write_leaves_the_old_file(mapped, tmp_path, monkeypatch):
    mapping, _ = mapped((2, [(4, 2)], [6]))
    (tmp_path / "out.blif").write_text("precious")
    before = sorted(tmp_path.iterdir())

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(tw.InvalidError, match=r"cannot write .*No space left"):
        mapping.write_blif(tmp_path / "out.blif")
    assert (tmp_path / "out.blif").read_text() == "precious"
    assert sorted(tmp_path.iterdir()) == before
