"""Runs tests on real MPI ranks. One launch runs many cases, since starting ranks is slow.

From a shell, ``python tests/on_ranks.py 3 tests/arrays/test_types.py --device cpu`` runs those
tests on three ranks with ``comm=MPI.COMM_WORLD``. ``TILEWISE_TEST_DISTRIBUTION`` and
``TILEWISE_TEST_DEVICE`` set the options of those names, and ``TILEWISE_TEST_MPIEXEC`` names the
launcher with its flags. Tests with the mark ``one_process`` are skipped.
"""

import os
import sys

import pytest

import tilewise as tw
from support.ranks import ROOT, launch

# The other folders test back ends and plans, or start ranks of their own.
_FOLDERS = [
    "api",
    "arrays",
    "autodiff",
    "comm",
    "linalg",
    "passes",
    "programs",
    "solvers",
    "sparse",
    "storage",
]


class _InStep:
    """Keeps the ranks at the same test, and gives them one temporary folder for it."""

    def __init__(self, comm):
        self.comm, self.failures = comm, []

    def pytest_collection_modifyitems(self, items):
        for item in items:
            if mark := item.get_closest_marker("one_process"):
                item.add_marker(pytest.mark.skip(f"not for ranks: {mark.args[0]}"))
            elif item.path.relative_to(ROOT / "tests").parts[0] not in _FOLDERS:
                item.add_marker(pytest.mark.skip("not for ranks: it is not about arrays"))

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
