"""The command line: its streams, its messages and its exit statuses."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import ENERGIES, OPEN_SHELLS, SINGLETS, WATER, load, path_of, text_of
from tilewise import chem
from tilewise.cli import main

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and signals")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def start(*arguments, **streams):
    environment = os.environ | {"PYTHONPATH": str(Path(tw.__file__).parents[1]), "TERM": "xterm"}
    command = [sys.executable, "-m", "tilewise", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen(command, env=environment, text=True, **streams)


def test_json(run):
    status, out, err = run("ccsd", WATER, "--triples", "--json", "--threads", 1)
    found, expected = json.loads(out), ENERGIES["h2o_sto3g"]
    assert status == 0
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-8, rel=0)
    assert found["e_total"] == found["e_hf"] + found["e_ccsd"] + found["e_triples"]
    assert (found["converged"], found["excitations"], found["device"]) == (True, [], "cpu")
    assert found["occupied"] == [1, 2, 3, 4, 5]
    assert found["iterations"] > 0 and found["seconds_per_iteration"] > 0
    assert "Occupied orbitals: 1,2,3,4,5" in err and "(T) 100%" in err and "\x1b" not in err


def test_summary(run):
    status, out, _ = run("ccsd", path_of("neon"), "--frozen", 1, "--occupied", "5,1-4")
    rows = {line[:22].strip(): line[22:].strip() for line in out.splitlines()}
    assert status == 0
    assert rows["Occupied orbitals"] == "1,2,3,4,5 (1 frozen)"
    total = ENERGIES["neon"]["e_hf"] + ENERGIES["neon"]["e_ccsd"]
    assert float(rows["CCSD total energy"].split()[0]) == pytest.approx(total, abs=1e-8, rel=0)
    assert "(T)" not in out


def test_roots(run):
    status, out, _ = run("ccsd", path_of("h2"), "--roots", 2)
    assert status == 0
    assert f"Excitation 1 {SINGLETS['h2'][0]:.6f}"[:-1] in " ".join(out.split())
    assert "26.3660 eV  irrep 5" in out


def test_an_open_shell_with_its_orbitals_given(run):
    options = ["--frozen", 1, "--occupied", "1-5/1-3", "--json"]
    found = json.loads(run("ccsd", path_of("methylene_rohf"), *options)[1])
    assert found["occupied"] == [[1, 2, 3, 4, 5], [1, 2, 3]]
    assert found["e_ccsd"] == pytest.approx(OPEN_SHELLS["methylene_rohf"]["e_ccsd"], abs=1e-8)


def test_not_converged(run):
    status, out, err = run("ccsd", WATER, "--triples", "--max-iterations", 2)
    assert status == 1
    assert "NOT CONVERGED" in out and "did not converge" in err


def test_a_vanishing_gap(run, tmp_path):
    # The gap is 4e-6 hartree, so MP2's amplitudes are in the tens of thousands.
    path = tmp_path / "FCIDUMP"
    lines = ["&FCI NORB=2,NELEC=2/", "1 1 1 1 1", "1 2 2 2 2", "0.5 2 2 1 1", "0.5 2 1 2 1"]
    path.write_text("\n".join([*lines, "-1 1 1 0 0", "-0.499996 2 2 0 0", "0 0 0 0 0"]))
    status, out, _ = run("ccsd", path, "--occupied", 1, "--json")
    assert status == 0
    exact = np.linalg.eigvalsh([[-1, 0.5], [0.5, 8e-6]])[0]
    assert json.loads(out)["e_total"] == pytest.approx(exact, abs=1e-8)


def test_frozen_lists_natural_orbitals_and_control(run):
    control = ["--level-shift", 0.2, "--damping", 0.1, "--diis-size", 5]
    status, out, _ = run(
        "ccsd", WATER, "--frozen-orbitals", "1,7", "--natural-cutoff", 1e-9, *control
    )
    expected = chem.ccsd(load("h2o_sto3g"), frozen=[1, 7]).e_total
    assert status == 0 and "(orbitals 1,7 frozen)" in out and "Dropped orbitals" in out
    assert float(out.split()[-2]) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["ccsd"], "FILE"),
        (["ccsd", "absent"], "cannot read absent"),
        (["ccsd", __file__], "not an FCIDUMP file"),
        (["ccsd", WATER, "--frozen", "-1"], "from 0 up"),
        (["ccsd", WATER, "--frozen", "6"], "only 5 are occupied"),
        (["ccsd", WATER, "--threads", "0"], "from 1 up"),
        (["ccsd", WATER, "--occupied", "a,b"], "like 1,2,5"),
        (["ccsd", WATER, "--occupied", "5-1"], "like 1,2,5"),
        (["ccsd", WATER, "--occupied", "1,2"], "need 5 occupied"),
        (["ccsd", WATER, "--trip"], "unrecognized arguments"),
        (["ccsd", "absent", "--checkpoint", "no/cc.h5"], "there is no directory"),
        (["ccsd", WATER, "--device", "tpu"], "unknown device"),
        (["ccsd", WATER, "--device", "cuda:99"], "cuda"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("tilewise: error: ") and message in err and err.count("\n") == 1


def test_warnings_are_plain_lines(run, tmp_path):
    path = tmp_path / "FCIDUMP"
    path.write_text("\n".join(text_of(path_of("helium")).splitlines()[:-1]))
    status, _, err = run("ccsd", path)
    assert status == 0
    assert err.startswith(f"tilewise: warning: {path} has no core energy")


def test_version(run):
    assert run("--version") == (0, f"tilewise {tw.__version__}\n", "")


def test_info(run):
    with tw.options(threads=1):
        status, out, _ = run("info", "--json")
    facts = json.loads(out)
    cpu, cuda, *_ = facts["devices"]
    assert (status, facts["version"], facts["threads"]) == (0, tw.__version__, 1)
    assert (cpu["device"], cpu["usable"], cuda["device"]) == ("cpu", True, "cuda")
    assert cuda["usable"] or cuda["reason"]
    text = run("info")[1].lower()
    assert all(word in text for word in ("cpu: usable", "cuda:", "blas", "threads", "vector"))


@posix
def test_a_closed_pipe_ends_quietly():
    with start("ccsd", path_of("helium")) as process:
        process.stdout.close()
        assert "Error" not in process.stderr.read()
    assert process.returncode == 141


@posix
def test_results_survive_the_reader_of_the_progress():
    with start("ccsd", "/dev/stdin", "--json", stdin=subprocess.PIPE) as process:
        process.stderr.close()
        process.stdin.write(text_of(path_of("helium")))
        process.stdin.close()
        assert json.load(process.stdout)["converged"]
    assert process.returncode == 0


@pytest.mark.slow
@posix
def test_ctrl_c(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    # Opening a pipe waits for its reader, so the signal comes once the command is running.
    with start("ccsd", tmp_path / "pipe") as process, open(tmp_path / "pipe", "w"):
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "tilewise: interrupted\n")
    assert process.returncode == 130


@posix
def test_a_terminal_gets_live_progress_and_stdout_stays_clean():
    screen, terminal = os.openpty()
    shown = b""
    with start("ccsd", path_of("h2"), "--triples", "--json", stderr=terminal) as process:
        os.close(terminal)
        try:
            while piece := os.read(screen, 4096):
                shown += piece
        except OSError:  # Linux's way to say that the command has closed its end
            pass
        assert json.load(process.stdout)["converged"]
    os.close(screen)
    hide_cursor, show_cursor = b"\x1b[?25l", b"\x1b[?25h"
    assert b"Occupied orbitals: 1" in shown
    assert shown.index(hide_cursor) < shown.rindex(show_cursor)


def test_a_killed_run_resumes(run, tmp_path):
    options = [
        path_of("neon"),
        "--frozen",
        1,
        "--triples",
        "--json",
        "--checkpoint",
        tmp_path / "c",
    ]
    with start("ccsd", *options) as process:
        next(line for line in process.stderr if line.split()[0] == "2")
        process.kill()
    status, out, err = run("ccsd", *options)
    assert status == 0 and "Resuming after" in err and "MP2" not in err
    assert json.loads(out)["e_triples"] == pytest.approx(ENERGIES["neon"]["e_triples"], abs=1e-8)


def test_a_method_of_higher_order(capsys):
    assert main(["cc", str(WATER), "--method", "CCSDT(Q)", "--frozen", "2"]) == 0
    printed = dict(re.findall(r"^(.+?) +(-?[\d.]+) hartree", capsys.readouterr().out, re.MULTILINE))
    parts = ("Hartree-Fock energy", "CCSDT correlation", "(Q) correction")
    total = sum(float(printed[name]) for name in parts)
    assert float(printed["CCSDT(Q) total energy"]) == pytest.approx(total, abs=2e-10)
    assert float(printed["(Q) correction"]) < 0
    assert main(["cc", "absent", "--method", "ccsdx"]) == 2
    assert "no method 'ccsdx'" in capsys.readouterr().err
