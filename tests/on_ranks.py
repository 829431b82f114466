"""Runs tests on real MPI ranks. One launch runs many cases, since starting ranks is slow.

From a shell, ``python tests/on_ranks.py 3 tests/arrays/test_expressions.py -k cpu`` runs those
tests on three ranks with ``comm=MPI.COMM_WORLD``. ``TILEWISE_TEST_DISTRIBUTION`` and
``TILEWISE_TEST_DEVICE`` set the options of those names, and ``TILEWISE_TEST_MPIEXEC`` names the
launcher with its flags. ``one_process.py`` lists the tests that are skipped.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewise as tw
from one_process import reason_to_stay_alone

ROOT = Path(__file__).parents[1]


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
    done = launch(ranks, __file__, "rank", *pytest_arguments, **keywords)
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-4000:]
    return done.stdout


class _InStep:
    """Keeps the ranks at the same test, and gives them one temporary folder for it."""

    def __init__(self, comm):
        self.comm, self.failures = comm, []

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if reason := reason_to_stay_alone(item.nodeid):
                item.add_marker(pytest.mark.skip(f"not for ranks: {reason}"))

    def pytest_runtest_logreport(self, report):
        if report.failed and self.comm.rank:
            print(f"rank {self.comm.rank}: {report.nodeid}\n{report.longrepr}", file=sys.stderr)
        if report.when == "teardown":
            self._meet(report.nodeid)

    @pytest.fixture
    def tmp_path(self, tmp_path_factory):
        own = None if self.comm.rank else tmp_path_factory.mktemp("shared")
        return self.comm.gather(own, "making a folder")[0]

    def _meet(self, test):
        # A rank that failed early meets the others' next statement here, which fails them too.
        for _ in range(1000):
            try:
                return self.comm.agree(f"the end of {test}")
            except tw.Error:
                continue
        raise RuntimeError(f"the ranks did not come together after {test}")


def _run_as_rank(arguments):
    from mpi4py import MPI

    from tilewise.comm import communicator_of

    tw.configure(
        comm=MPI.COMM_WORLD,
        distribution=os.environ.get("TILEWISE_TEST_DISTRIBUTION") or None,
        device=os.environ.get("TILEWISE_TEST_DEVICE") or "cpu",
    )
    comm = communicator_of(MPI.COMM_WORLD)
    if MPI.COMM_WORLD.rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    flags = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    return pytest.main([*flags, *arguments], plugins=[_InStep(comm)] if comm else [])


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        sys.exit(_run_as_rank(sys.argv[2:]))
    sys.exit(launch(int(sys.argv[1]), __file__, "rank", *sys.argv[2:], capture=False).returncode)
