"""An iteration of CCSDT beside PySCF's, on one thread: ``python -m benchmarks.higher_orders``.

Carbon monoxide in cc-pVDZ, with all electrons. Then CCSD from generated and from written equations.
"""

import time
import tracemalloc
from dataclasses import replace

import numpy as np
from pyscf import cc, gto, lib, scf

import tilewise as tw
from tilewise import chem

ATOMS = "C 0 0 0; O 0 0 1.128"


def iteration(hamiltonian, method, **options):
    """The result, and the CPU seconds of a warm iteration of its last stage."""
    marks = []
    result = chem.cc(
        hamiltonian, method, progress=lambda _: marks.append(time.process_time()), **options
    )
    return result, np.median(np.diff(marks)[-result.iterations :])


def peak_memory():
    """Of an iteration, in packed t3: the amplitudes, and all that is not kept for the next."""
    molecule = gto.M(atom=ATOMS, basis="aug-cc-pvdz", verbose=0)
    hamiltonian, marks = chem.from_pyscf(scf.RHF(molecule).run()), []

    def note(_):
        marks.append(tracemalloc.get_traced_memory())
        tracemalloc.reset_peak()

    pool = tw.compute.get_backend("cpu")
    pool.limit = 0  # or idle blocks would count
    pool.release()
    tracemalloc.start()
    result = chem.cc(hamiltonian, "ccsdt", tolerance=1e-3, progress=note)
    tracemalloc.stop()
    held, peaks = np.array(marks[-result.iterations - 1 :]).T
    t3 = result.higher_amplitudes[0]
    return (max(peaks[2:] - held[1:-1]) + t3.nbytes) / (8 * t3.size / 6)


def main():
    tw.configure(threads=1)
    lib.num_threads(1)
    molecule = gto.M(atom=ATOMS, basis="cc-pvdz", symmetry="C2v", verbose=0)
    field, marks = scf.RHF(molecule).run(conv_tol=1e-11), []
    peer = cc.RCCSDT(field).set(conv_tol=1e-9, callback=lambda _: marks.append(time.process_time()))
    peer.set_einsum_backend("pytblis")
    peer.kernel()
    theirs, labelled = np.median(np.diff(marks)), chem.from_pyscf(field)
    print(f"PySCF's CCSDT: {theirs:.3f} s", flush=True)
    for group, hamiltonian in (("C2v", labelled), ("C1", replace(labelled, irreps=None))):
        result, ours = iteration(hamiltonian, "ccsdt")
        assert abs(result.e_total - peer.e_tot) < 1e-7, result.e_total - peer.e_tot
        generated, written = (
            iteration(hamiltonian, x)[1] for x in (chem.wick.method("ccsd"), "ccsd")
        )
        print(f"{group}: CCSDT {ours:.3f} s, {theirs / ours:.1f}x as fast as PySCF's")
        print(f"{group}: generated CCSD takes {generated / written:.1f}x the time of the written")
    print(f"CCSDT in aug-cc-pVDZ peaks at {peak_memory():.1f} packed t3 beyond integrals and DIIS")


if __name__ == "__main__":
    main()
