"""Strong scaling of CCSD(T) over one-thread ranks, without the point group.

    python -m benchmarks.scaling benzene cc-pvdz 1 2 4 8 16

With --modelled it needs no core for each rank. A stretch between two agreements of the ranks then
counts as the most processor time that any rank spent in it outside waits. That leaves out the
network, and adds the cache misses of ranks that take turns on a core. Run it twice, or the ranks
also compile their kernels.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewise as tw
from tilewise import chem

STAGES = ("Set-up", "First iteration", "Later iteration", "(T)", "Whole")


class Stretches:
    """This rank's processor time outside waits, cut at each agreement."""

    def __init__(self):
        from tilewise.comm import communicator, messages

        self.ends, self._waited = [], 0.0
        wait, agree = communicator.wait, communicator.Communicator.agree

        def timed_wait(*arguments):
            start = time.thread_time()
            wait(*arguments)
            self._waited += time.thread_time() - start

        def marked_agree(*arguments, **keywords):
            self.mark()
            return agree(*arguments, **keywords)

        communicator.wait = messages.wait = timed_wait
        communicator.Communicator.agree = marked_agree

    def mark(self):
        self.ends.append(time.thread_time() - self._waited)
        return len(self.ends) - 1


def run_as_rank(folder, modelled):
    from mpi4py import MPI

    world, stretches = MPI.COMM_WORLD, Stretches()
    tw.configure(comm=world, threads=1)
    fields = pickle.loads((folder / "fields").read_bytes())
    hamiltonian = chem.Hamiltonian(**fields, two_electron=np.load(folder / "g.npy", mmap_mode="r"))
    marks = []

    def mark(event=None):
        if event is None or isinstance(event, chem.Iteration):
            marks.append((stretches.mark(), time.perf_counter()))

    mark()
    result = chem.ccsd(hamiltonian, triples=True, progress=mark)
    mark()
    numbers, clock = map(np.array, zip(*marks, strict=True))
    if modelled:
        slowest = np.diff(world.allgather(stretches.ends)).max(axis=0)
        clock = np.append(0, slowest.cumsum())[numbers]
    set_up, first, *later, triples = np.diff(clock)
    seconds = set_up, first, np.median(later), triples, clock[-1] - clock[0]
    if world.rank == 0:
        (folder / "times").write_bytes(pickle.dumps((result.e_total, np.array(seconds))))


def write_integrals(molecule, basis, folder):
    from pyscf import gto, scf

    from benchmarks.coupled_cluster import MOLECULES

    field = scf.RHF(gto.M(atom=MOLECULES[molecule], basis=basis, verbose=0)).run(conv_tol=1e-11)
    fields = vars(replace(chem.from_pyscf(field), irreps=None))
    np.save(folder / "g.npy", fields.pop("two_electron"))
    (folder / "fields").write_bytes(pickle.dumps(fields))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("molecule", help="one of benchmarks.coupled_cluster's")
    parser.add_argument("basis")
    parser.add_argument("sizes", type=int, nargs="+", help="efficiency is against the first")
    parser.add_argument("--modelled", action="store_true")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return run_as_rank(arguments.as_rank, arguments.modelled)
    print("Seconds, and in brackets the efficiency (target 0.75).\n")
    print("| Ranks |", " | ".join(STAGES), "|\n|--:|" + "--:|" * len(STAGES))
    with tempfile.TemporaryDirectory() as name:
        write_integrals(arguments.molecule, arguments.basis, folder := Path(name))
        rank = [sys.executable, "-m", "benchmarks.scaling", *sys.argv[1:], "--as-rank", name]
        first = None
        for size in arguments.sizes:
            subprocess.run(["mpiexec", "-n", str(size), *rank], check=True)
            energy, seconds = pickle.loads((folder / "times").read_bytes())
            first = first or (energy, seconds * size)
            assert abs(energy - first[0]) < 1e-8, (energy, first[0])
            cells = map("{:.2f} ({:.2f})".format, seconds, first[1] / size / seconds)
            print(f"| {size} |", " | ".join(cells), "|", flush=True)
    return None


if __name__ == "__main__":
    main()
