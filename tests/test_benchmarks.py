"""A dry run of the benchmarks: every kind of case runs, and a wrong result is caught."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("matplotlib")), reason="needs the bench extra"
)

# Spoils one element of one contraction, then runs the benchmarks as usual.
SPOILED = """
import sys
import tilewise as tw
from benchmarks.__main__ import main

def spoiled(subscripts, *operands, einsum=tw.einsum, **options):
    result = einsum(subscripts, *operands, **options)
    if subscripts != "dac,bcd->ba":
        return result
    values = result.to_numpy()
    values[3, 5] += 1e-6
    return tw.asarray(values)

tw.einsum = spoiled
sys.exit(main())
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.slow
def test_a_wrong_result_fails_its_own_case_and_no_other(tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    tables = ["gemm", "ladder", "tccg", "sparse", "permutation", "vector", "overhead", "planning"]
    tables += ["csr", "random", "matvec", "matmul", "gates", "indexing", "namespace"]
    options = ["--shrink=512", "--threads=1", "--repeats=1", "--dtype=float64", "--json", saved]
    options += ["--count=2"]
    cases = "--cases=^(?!TCCG|Perm|NumPy)|TCCG: ab-|Perm.*: dcba|NumPy.*sort"
    run = python("-c", SPOILED, *tables, *options, cases)
    assert run.returncode == 1, run.stderr

    rows = json.loads(saved.read_text())["rows"]
    assert {row["table"] for row in rows} == set(tables)
    (failed,) = (row for row in rows if row["failures"])
    assert failed["name"] == "ab-cad-dcb"
    assert "wrong result" in failed["failures"]["tilewise"]
    assert all(row["costs"]["tilewise"] > 0 for row in rows if row is not failed)

    assert "**failed**" in run.stdout
    assert python("-m", "benchmarks.report", saved).stdout == run.stdout
    assert python("-m", "benchmarks.chart", saved, "-o", chart).returncode == 0
    assert "TCCG contractions" in chart.read_text()


@pytest.mark.slow
def test_the_benchmark_of_gradients_runs():
    run = python("-m", "benchmarks.gradients", "--sizes", "8")
    assert run.returncode == 0 and "A truncated SVD" in run.stdout, run.stderr


@pytest.mark.slow
def test_jitted_programs_agree_with_plain_ones():
    run = python("-m", "benchmarks.programs", "--dry")
    assert run.returncode == 0 and "CCSD" in run.stdout, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("tenpy"), reason="needs the bench extra")
def test_tensor_networks_agree_with_their_peers():
    networks = "networks", "tebd", "--dry", "--repeats=1"
    for command in networks, ("doors", "--count=1", "--cases=tensordot|svd"):
        run = python("-m", f"benchmarks.{command[0]}", *command[1:])
        assert run.returncode == 0, run.stdout + run.stderr
