"""An iteration of CCSDT beside PySCF's, on one thread: ``python -m benchmarks.higher_orders``.

Carbon monoxide in cc-pVDZ, with all electrons. Then CCSD from generated and from written equations.
"""

import time
from dataclasses import replace

import numpy as np
from pyscf import cc, gto, lib, scf

import tilewise as tw
from tilewise import chem


def iteration(hamiltonian, method, **options):
    """The result, and the CPU seconds of a warm iteration of its last stage."""
    marks = []
    result = chem.cc(
        hamiltonian, method, progress=lambda _: marks.append(time.process_time()), **options
    )
    return result, np.median(np.diff(marks)[-result.iterations :])


def main():
    tw.configure(threads=1)
    lib.num_threads(1)
    molecule = gto.M(atom="C 0 0 0; O 0 0 1.128", basis="cc-pvdz", symmetry="C2v", verbose=0)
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


if __name__ == "__main__":
    main()
