"""``mpiexec -n P tilewise ccsd``: one answer, printed once, and a checkpoint for any P."""

import json
import re
import shutil

import pytest

from chem.molecules import ENERGIES, WATER, path_of
from support.ranks import launch
from tilewise.cli import main


def ccsd(ranks, *arguments):
    return launch(ranks, "-m", "tilewise", "ccsd", *arguments)


def assert_json(text, expected):
    found = json.loads(text)
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-8, rel=0)


@pytest.mark.slow
def test_a_checkpoint_passes_between_numbers_of_ranks(tmp_path, capsys):
    file = path_of("water_stretched")
    options = [file, "--frozen", 1, "--triples", "--json", "--checkpoint", tmp_path / "cc.h5"]
    stopped = ccsd(3, *options, "--max-iterations", 2)
    assert (stopped.returncode, json.loads(stopped.stdout)["converged"]) == (1, False)
    assert stopped.stderr.count("did not converge") == stopped.stderr.count("each of 3 ranks") == 1
    assert main(["ccsd", *map(str, options), "--max-iterations", "14"]) == 1
    assert "Resuming after 2 iterations" in capsys.readouterr().err
    done = ccsd(2, *options)
    assert done.returncode == 0 and done.stderr.count("Resuming after 16") == 1
    assert_json(done.stdout, ENERGIES["water_stretched"])


@pytest.mark.parametrize("arguments", [["absent"], [WATER, "--frozen", 9], ["--no-such-flag"]])
def test_bad_input_gets_one_line(arguments):
    done = ccsd(2, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("tilewise: error")) == (2, "", 1)
    assert "Traceback" not in done.stderr


ASTRAY = """
import os, sys
from mpi4py import MPI
from tilewise.cli import main
rank = MPI.COMM_WORLD.rank
os.chdir(os.path.join(sys.argv[1], str(rank)))
for words in (["same"], ["other"], [["same", "other"][rank]], ["same", "--frozen", str(rank)]):
    status = main(["ccsd", *words])
    rank or print("status", status)
"""


def test_ranks_must_have_the_same_arguments_and_input(tmp_path):
    for rank, other in enumerate(("h2", "helium")):
        (folder := tmp_path / str(rank)).mkdir()
        shutil.copy(path_of("h2"), folder / "same")
        shutil.copy(path_of(other), folder / "other")
    done = launch(2, "-c", ASTRAY, tmp_path)
    assert re.findall("status (.)", done.stdout) == ["0", "2", "2", "2"], done.stderr
    for cause in (
        "different files at other",
        "FILE is 'same' on rank 0",
        "--frozen is 0 on rank 0",
    ):
        assert done.stderr.count(cause) == 1


SHARING = """
import sys, tilewise as tw
from tilewise.chem import hamiltonian, memory, ranks as talk, read_fcidump
from tilewise.cli import main, ranks, sharing
path, whole = sys.argv[1], read_fcidump(sys.argv[1]).two_electron
with ranks.spread_if_launched():
    one_host = talk.ranks_on_a_node() == 2
    for sharing._SHARED_MEMORY, has_room in zip(sys.argv[2:4], [one_host, False]):
        read = ranks.read_on_first_rank(path)
        held = read.two_electron
        digests = talk.from_each_rank(lambda: bytes(hamiltonian.digest(held)))
        assert set(digests) == {bytes(hamiltonian.digest(whole))}
        assert memory._is_mapped(held) if has_room else held.nbytes <= whole.nbytes / 2 + 8
        assert read.one_electron.base is None or len(read.one_electron.base) < len(whole)
sys.exit(main(["ccsd", path, *sys.argv[4:]]))
"""


@pytest.mark.slow
def test_the_integrals_are_in_shared_memory_or_else_spread(tmp_path):
    flags = ["--frozen", 1, "--triples", "--json"]
    done = launch(2, "-c", SHARING, path_of("water_stretched"), tmp_path, tmp_path / "no", *flags)
    assert done.returncode == 0, done.stderr
    assert_json(done.stdout, ENERGIES["water_stretched"])
    assert not list(tmp_path.iterdir())


def test_the_launcher_of_another_mpi_is_refused():
    script = "import os; from mpi4py import MPI; os.environ['OMPI_COMM_WORLD_SIZE'] = '4'; "
    done = launch(1, "-c", script + "from tilewise.cli import main; exit(main())", "ccsd", WATER)
    assert done.returncode == 2 and "another MPI library" in done.stderr
