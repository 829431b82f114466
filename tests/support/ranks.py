"""Starts real MPI ranks from a test. One launch runs many cases, since starting ranks is slow."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewise as tw

ROOT = Path(__file__).parents[2]


def launcher():
    if tw.world().size > 1:
        pytest.skip("ranks cannot start ranks")
    if told := os.environ.get("TILEWISE_TEST_MPIEXEC"):
        return shlex.split(told)
    beside = shutil.which("mpiexec", path=Path(sys.executable).parent)
    found = beside or shutil.which("mpiexec")
    if found is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("mpi4py or mpiexec is not installed")
    return [found]


def launch(ranks, *arguments, timeout=300, capture=True, **environment):
    """``mpiexec -n ranks python arguments…``, with its output as text."""
    paths = [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    environment = {
        # Open MPI refuses root, and more ranks than cores, unless it is told.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "MPIEXEC_TIMEOUT": str(timeout),
        **environment,
    }
    command = [*launcher(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        env=environment,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=capture,
        text=True,
        timeout=timeout + 10,
    )


def run_tests(ranks, *pytest_arguments, **keywords):
    """Fail unless pytest, given these arguments, passes on every rank."""
    done = launch(ranks, ROOT / "tests/on_ranks.py", "rank", *pytest_arguments, **keywords)
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-4000:]
    return done.stdout


def run_marked(ranks, *paths, device="cpu", cases=None, **keywords):
    """The tests under these paths that have the mark ``on_ranks``."""
    options = ["-m", "on_ranks", f"--device={device}", *[f"--cases={cases}"] * bool(cases)]
    return run_tests(ranks, *paths, *options, **keywords)
