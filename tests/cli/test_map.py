"""``tilewise map``: its reports, its refusals, and what it loads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewise as tw
from support.logic_cases import ascii_aiger
from tilewise.cli import main

LIBRARY = """
GATE inv 1 O=!a; PIN * INV 1 999 0.9 0 0.9 0
GATE nand 2.5 O=!(a*b); PIN * INV 1 999 1.0 0 1.2 0
"""
MAP = ["map", "and.aag", "--library", "cells.genlib"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("and.aag").write_bytes(ascii_aiger(2, [(4, 2)], [6], "i0 x\ni1 y\no0 z\n"))
    Path("cells.genlib").write_text(LIBRARY)


def test_json_and_blif(capsys):
    assert main([*MAP, "--output", "out.blif", "--threads", "2", "--json"]) == 0
    out, err = capsys.readouterr()
    found = json.loads(out)
    assert (found["area"], found["delay"], found["cells"], err) == (3.5, 2.1, 2, "")
    assert found["seconds"] > 0
    assert found["critical_path"][-1] == {"net": "z", "cell": "inv", "edge": "rise", "arrival": 2.1}
    assert Path("out.blif").read_text() == (
        ".model and\n.inputs x y\n.outputs z\n.gate nand a=x b=y O=n0\n.gate inv a=n0 O=z\n.end\n"
    )


def test_a_sequential_circuit_keeps_its_latches(capsys):
    Path("and.aag").write_text("aag 3 1 1 1 1\n2\n4 7 1\n4\n6 2 4\ni0 x\nl0 q\no0 q\n")
    assert main([*MAP, "--output", "out.blif"]) == 0
    assert "Latches 1" in capsys.readouterr().out.splitlines()
    assert Path("out.blif").read_text().splitlines()[1:-1] == [
        *(".inputs x", ".outputs q", ".latch q_in q 1", ".gate nand a=x b=q O=q_in")
    ]


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name")
@pytest.mark.parametrize("content", [None, "no circuit", "aig 0 0 0 99999999 0"])
def test_a_files_name_stays_plain_text(capsys, content):
    name = "a\x1b[2J\n\u202e.aag"
    if content:
        Path(name).write_text(content)
    assert main(["map", name, *MAP[2:]]) == 2
    message = capsys.readouterr().err
    assert r"a\x1b[2J\n\u202e.aag" in message and message[:-1].isprintable()


def test_summary_of_a_long_path_with_a_name_in_latin_1(capsys):
    gates = [(2 * node + 1, 2 * (node - 40)) for node in range(41, 81)]
    Path("and.aag").write_bytes(ascii_aiger(41, gates, [163]) + b"o0 gr\xf6\n")
    assert main([*MAP, "--output", "out.blif"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == ["Area   101", "Delay  44.9", "Cells  41"] and "12 more" in lines[20]
    assert b"O=gr\xf6\n" in Path("out.blif").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MAP[:2], "required: --library"),
        (["map", "absent.aig", *MAP[2:]], "cannot read absent.aig: No such file"),
        (["map", "cells.genlib", *MAP[2:]], "cells.genlib: line 2: expected an AIGER header"),
        ([*MAP[:3], "and.aag"], "and.aag: line 1: expected GATE"),
        ([*MAP, "--device", "tpu"], "unknown device 'tpu'"),
        ([*MAP, "--device", "cuda:99"], "not usable"),
        ([*MAP, "--threads", "0"], "from 1 up"),
        ([*MAP, "--output", "no/out.blif"], "there is no directory"),
        ([*MAP, "--output", "."], "it is a directory"),
        ([*MAP, "--output", "./and.aag"], "would overwrite the input"),
    ],
)
def test_refusals(capsys, arguments, message):
    Path("out.blif").write_text("precious")
    assert main([*arguments[:2], "--output", "out.blif", *arguments[2:]]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("tilewise: error: ") and err.count("\n") == 1
    assert message in err and Path("out.blif").read_text() == "precious"


def test_a_warm_start_loads_neither_numba_nor_a_gpu_binding():
    assert main(MAP) == 0
    script = f"""
import sys, tilewise.cli
assert "tilewise.logic" not in sys.modules
assert tilewise.cli.main({MAP}) == 0
assert not {{"numba", "cupy", "scipy"}} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(tw.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
