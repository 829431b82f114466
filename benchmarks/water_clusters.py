"""Density-fitted CCSD(T) on water clusters: ``python -m benchmarks.water_clusters 10 cc-pvdz``.

The core is frozen and there is no symmetry. Rates count the flops of the usual algorithms, with x
fitting functions: o²v⁴/2 + 8·o³v³ + x·v⁴/2 for an iteration, and 2·o³v³(o + v) for (T).
"""

import argparse
import itertools
import math
import time
from contextlib import suppress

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


class _Enough(Exception):
    pass


def measure(hamiltonian, frozen, device, tolerance=1e-8, seconds=math.inf):
    """Print the rates. (T) is stopped after ``seconds``, and its rate is that of the part done."""
    events, start = [], time.perf_counter()

    def note(event):
        events.append((time.perf_counter(), event))
        if isinstance(event, chem.TriplesSlices) and events[-1][0] - began() > seconds:
            raise _Enough

    def began():
        return next(when for when, event in events if isinstance(event, chem.TriplesSlices))

    settings = {"frozen": frozen, "device": device, "tolerance": tolerance, "progress": note}
    with suppress(_Enough):
        result = chem.ccsd(hamiltonian, triples=True, **settings)
        print(f"CCSD {result.e_ccsd:.9f}, (T) {result.e_triples:.9f}")
    (o, v), x = events[0][1].correlated, len(hamiltonian.two_electron)
    steps = [(when, event) for when, event in events if isinstance(event, chem.Iteration)]
    each, (end, last) = min(event.seconds for _, event in steps[1:]), events[-1]
    # The first slices also plan and compile, so a part is timed without them.
    parts = [(when, event) for when, event in events if isinstance(event, chem.TriplesSlices)]
    since, first = parts[last.done < last.total and len(parts) > 2]
    triples = (end - since) * last.total / (last.done - first.done)
    flops = (o * o + x) * v**4 / 2 + 8 * (o * v) ** 3, 2 * (o * v) ** 3 * (o + v)
    print(f"o {o}, v {v}, x {x}: {steps[0][0] - start:.1f} s until MP2")
    print(f"{len(steps) - 1} iterations of {each:.3f} s, {flops[0] / each / 1e12:.1f} TFLOP/s")
    print(f"(T) {triples:.1f} s, {flops[1] / triples / 1e12:.1f} TFLOP/s", end=", ")
    print(f"from {last.done} of {last.total} slices")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("basis")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="of the iterations")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which (T) stops")
    given = parser.parse_args()
    hamiltonian = chem.from_pyscf(cluster(given.count, given.basis).run(conv_tol=1e-9))
    measure(hamiltonian, given.count, given.device, given.tolerance, given.seconds)


if __name__ == "__main__":
    main()
