"""CCSD and (T) beside PySCF: ``python -m benchmarks.coupled_cluster benzene cc-pvdz``.

Both start from one converged RHF and correlate all electrons. PySCF's CCSD ignores the point group,
so it runs once; its (T) uses the group, so it runs with and without. tilewise runs twice for each
device and symmetry: the first run also plans and compiles.
"""

import argparse
import math
import resource
import statistics
import time
from dataclasses import replace

import numpy as np
from pyscf import cc, gto, lib, scf

import tilewise as tw
from tilewise import chem

MOLECULES = {
    "benzene": [
        (element, (radius * math.cos(k * math.pi / 3), radius * math.sin(k * math.pi / 3), 0.0))
        for element, radius in (("C", 1.396), ("H", 2.479))
        for k in range(6)
    ],
    "ethene": [("C", (0, 0, z)) for z in (0.6695, -0.6695)]
    + [("H", (0, y, z)) for y in (0.9289, -0.9289) for z in (1.2321, -1.2321)],
}


def say(text):
    print(text, flush=True)


def run_tilewise(hamiltonian, device, clock):
    """The result, and the seconds of the set-up, an iteration, (T) and the whole."""
    marks = [(clock(), None)]
    result = chem.ccsd(
        hamiltonian, triples=True, device=device, progress=lambda e: marks.append((clock(), e))
    )
    ends = [when for when, event in marks if isinstance(event, chem.Iteration)]
    whole, iteration = marks[-1][0] - marks[0][0], float(np.diff(ends)[1:].mean())
    estimate = next(event.memory for _, event in marks if isinstance(event, chem.Started))
    return result, estimate, (ends[0] - marks[0][0], iteration, marks[-1][0] - ends[-1], whole)


def run_pyscf(field, result, iterations, symmetries, clock):
    """Its seconds for the set-up, an iteration, and (T) by symmetry.

    It iterates only a few times, and so gets tilewise's amplitudes to check and to use for (T).
    """
    solver, start = cc.CCSD(field), clock()
    integrals = solver.ao2mo()
    set_up, ends = clock() - start, []
    o, u = solver.nocc, result.orbitals
    co, cv = u[:o, :o], u[o:, o:]
    t1 = co @ result.t1.to_numpy() @ cv.T
    t2 = np.einsum("ijab,Ii,Jj,Aa,Bb->IJAB", result.t2.to_numpy(), co, co, cv, cv, optimize=True)
    solver.set(max_cycle=iterations, conv_tol=0, callback=lambda _: ends.append(clock()))
    solver.kernel(t1, np.ascontiguousarray(t2), integrals)
    assert abs(solver.e_corr - result.e_ccsd) < 1e-8, (solver.e_corr, result.e_ccsd)
    triples = {}
    for symmetric in symmetries:
        field.mol.symmetry, start = symmetric and "D2h", clock()
        energy = solver.ccsd_t(eris=integrals)
        triples[symmetric] = clock() - start
        assert abs(energy - result.e_triples) < 1e-8, (energy, result.e_triples)
    return set_up, statistics.median(np.diff(ends)), triples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("molecule", choices=MOLECULES)
    add("basis")
    add("--devices", nargs="+", default=["cpu"])
    add("--symmetry", nargs="+", choices=["D2h", "C1"], default=["D2h", "C1"])
    add("--threads", type=int, default=tw.get_options()["threads"])
    add("--runs", type=int, default=2, help="of tilewise, for each device and symmetry")
    add("--peer-iterations", type=int, default=4, help="0 leaves PySCF out")
    add("--peer-d2h", action="store_true", help="give PySCF's (T) the group in every comparison")
    add("--density-fit", action="store_true")
    arguments = parser.parse_args()
    tw.configure(threads=arguments.threads)
    lib.num_threads(arguments.threads)
    # One thread's time is not disturbed by other programs.
    clock = time.process_time if arguments.threads == 1 else time.perf_counter

    atoms, start = MOLECULES[arguments.molecule], clock()
    molecule = gto.M(atom=atoms, basis=arguments.basis, symmetry="D2h", verbose=0, max_memory=64000)
    field = scf.RHF(molecule).density_fit() if arguments.density_fit else scf.RHF(molecule)
    field.run(conv_tol=1e-11)
    middle = clock()
    labelled = chem.from_pyscf(field)
    shared = clock() - middle
    say(f"{molecule.nao} orbitals: RHF {middle - start:.2f} s, from_pyscf {shared:.2f} s")

    times = {}
    for device in arguments.devices:
        for group in arguments.symmetry:
            hamiltonian = labelled if group == "D2h" else replace(labelled, irreps=None)
            for run in range(arguments.runs):
                result, estimate, times[device, group] = run_tilewise(hamiltonian, device, clock)
                set_up, iteration, triples, whole = times[device, group]
                say(
                    f"{device} {group} run {run + 1}: set-up {set_up:.2f} s, {result.iterations} "
                    f"iterations of {iteration:.4f} s, (T) {triples:.3f} s, whole "
                    f"{shared + whole:.2f} s; CCSD {result.e_ccsd:.9f}, (T) {result.e_triples:.9f};"
                    f" memory estimated {estimate / 2**30:.2f} GiB"
                )
    say(f"peak on the host {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")

    if arguments.peer_iterations:
        symmetric = {group: group == "D2h" or arguments.peer_d2h for group in arguments.symmetry}
        set_up, iteration, triples = run_pyscf(
            field, result, arguments.peer_iterations, set(symmetric.values()), clock
        )
        say(f"PySCF: set-up {set_up:.2f} s, an iteration {iteration:.3f} s")
        for (device, group), (_, own_iteration, own_triples, _) in times.items():
            peer = triples[symmetric[group]]
            whole = set_up + result.iterations * iteration + peer
            say(
                f"{device} {group}: an iteration {iteration / own_iteration:.1f}x, (T) "
                f"{peer / own_triples:.1f}x of {peer:.2f} s; PySCF's whole run {whole:.1f} s"
            )


if __name__ == "__main__":
    main()
