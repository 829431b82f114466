"""What only several hosts show. Run it as ``python tests/hosts.py pytest`` with this file."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from chem.molecules import ENERGIES, path_of
from support.ranks import launch, launcher

HOSTS = os.environ.get("TILEWISE_TEST_HOSTS", "").split()
pytestmark = pytest.mark.skipif(len(HOSTS) < 2, reason="needs the hosts of tests/hosts.py")
HEAD = """
import os, socket, sys, numpy as np, tilewise as tw
from mpi4py import MPI
tw.configure(comm=(world := MPI.COMM_WORLD))
"""


def job(ranks, body, *arguments):
    return launch(ranks, "-c", HEAD + body, *arguments)


def test_the_hosts_share_no_memory_and_no_kernel_cache():
    body = """
from tilewise.comm import communicator_of
devices = [os.stat(path).st_dev for path in ("/dev/shm", os.environ["TILEWISE_CACHE_DIR"])]
own = socket.gethostname(), communicator_of(world).node.ranks, *devices
for facts in world.gather(own) or ():
    print(*facts)
"""
    done = job(2 * len(HOSTS), body)
    names, neighbours, memories, caches = zip(
        *map(str.split, done.stdout.splitlines()), strict=True
    )
    assert sorted(names) == sorted(2 * HOSTS) and set(neighbours) == {"2"}
    assert len(set(memories)) == len(set(caches)) == len(HOSTS)


def test_a_file_that_only_one_host_sees_is_refused():
    body = """
for call in (lambda: tw.save(sys.argv[1], tw.ones(8, tiles=2)), lambda: tw.load(sys.argv[1])):
    try:
        call()
    except tw.InvalidError as error:
        world.rank or print(error)
    assert not any(".tilewise-" in name for name in os.listdir("/dev/shm"))
    with tw.options(comm=None):
        world.rank or tw.save(sys.argv[1], tw.ones(8))
"""
    done = job(2, body, "/dev/shm/private.h5")
    assert done.returncode == 0, done.stderr
    saving, loading = done.stdout.splitlines()
    assert "a file system that they share" in saving and "on rank 1" in loading


def test_a_product_in_layers():
    body = """
from comm.test_rank_plans import any_layered_grid, product
product.assign = any_layered_grid
for n in (700, 701, 703):
    a, b = tw.random((n, 900), 1), tw.random((900, 801), 2)
    assert "layers" in tw.explain("ik,kj->ij", a, b)
    assert np.allclose(tw.einsum("ik,kj->ij", a, b).to_numpy(), a.to_numpy() @ b.to_numpy())
"""
    done = job(4, body)
    assert done.returncode == 0, done.stderr


def test_a_job_ends_when_one_host_dies_and_resumes_from_its_checkpoint(tmp_path):
    checkpoint, log = tmp_path / "cc.h5", tmp_path / "log"
    flags = [path_of("water_stretched"), "--frozen", "1", "--triples", "--json"]
    arguments = ["-m", "tilewise", "ccsd", *map(str, [*flags, "--checkpoint", checkpoint])]
    with log.open("w") as output:
        command = [*launcher(), "-n", str(len(HOSTS) + 1), sys.executable, *arguments]
        run = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    while not checkpoint.exists():
        assert run.poll() is None, log.read_text()
        time.sleep(0.01)
    ranks = {rank: p for p in run.children(recursive=True) if (rank := _rank_of(p)) is not None}
    assert len(ranks) == len(HOSTS) + 1
    # The launcher's helper dies with the rank, so nothing on that host reports the death.
    for process in (ranks[1].parent(), ranks[1]):
        process.kill()
    run.wait(120)  # the status is the launcher's affair, and Open MPI 5 gives 0
    assert "converged" not in log.read_text(), "the job ended before the host did"
    assert not psutil.wait_procs(list(ranks.values()), 30)[1], "ranks outlived the job"

    done = launch(len(HOSTS), *arguments)
    assert done.returncode == 0 and done.stderr.count("Resuming after") == 1, done.stderr
    found, expected = json.loads(done.stdout), ENERGIES["water_stretched"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-8, rel=0)


def _rank_of(process):
    variables = process.environ()
    number = variables.get("PMI_RANK") or variables.get("OMPI_COMM_WORLD_RANK")
    return None if number is None else int(number)
