"""Density-fitted CCSD(T) on water clusters: ``python -m benchmarks.water_clusters 10 cc-pvdz``.

The core is frozen and there is no symmetry. Rates count the flops of the usual algorithms, with x
fitting functions: o²v⁴/2 + 8·o³v³ + x·v⁴/2 for an iteration, and 2·o³v³(o + v) for (T).
"""

import argparse
import itertools
import time

import numpy as np
from pyscf import gto, scf
from scipy.spatial.transform import Rotation

from tilewise import chem

WATER = np.array([[0, 0, 0], [0.757, 0.586, 0], [-0.757, 0.586, 0]])


def cluster(count, basis):
    sites = sorted(itertools.product(range(3), repeat=3), key=max)[:count]
    atoms = [
        (element, position + 3.3 * np.array(site))
        for n, site in enumerate(sites)
        for element, position in zip(
            "OHH", Rotation.random(random_state=n).apply(WATER), strict=True
        )
    ]
    molecule = gto.M(atom=atoms, basis=basis, verbose=0, max_memory=64000)
    return scf.RHF(molecule).density_fit(f"{basis}-ri")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("basis")
    parser.add_argument("--device", default="cuda")
    arguments, marks = parser.parse_args(), []
    hamiltonian = chem.from_pyscf(cluster(arguments.count, arguments.basis).run(conv_tol=1e-9))
    result = chem.ccsd(
        hamiltonian,
        triples=True,
        frozen=arguments.count,
        device=arguments.device,
        progress=lambda event: (
            marks.append(time.perf_counter()) if isinstance(event, chem.Iteration) else None
        ),
    )
    each, triples = np.median(np.diff(marks)), time.perf_counter() - marks[-1]
    (o, v), x = result.t1.shape, len(hamiltonian.two_electron)
    flops = (o * o + x) * v**4 / 2 + 8 * (o * v) ** 3, 2 * (o * v) ** 3 * (o + v)
    print(f"o {o}, v {v}, x {x}: CCSD {result.e_ccsd:.9f}, (T) {result.e_triples:.9f}")
    print(f"{result.iterations} iterations of {each:.3f} s, {flops[0] / each / 1e12:.1f} TFLOP/s")
    print(f"(T) {triples:.1f} s, {flops[1] / triples / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
