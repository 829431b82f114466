"""An insulator's density matrix without diagonalisation, in time and memory linear in its size.

    python examples/purification.py                  # a tenfold range of sizes
    python examples/purification.py 1000 --exact

Trace-correcting purification (Niklasson, 2002): scale the Hamiltonian's spectrum into [0, 1], then
apply X² or 2X - X², whichever brings the trace nearer to the number of electrons. Occupied levels
flow to 1 and empty ones to 0. With a gap the result decays away from the diagonal, so a threshold
leaves a band of tiles whose width does not depend on the size.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scipy.linalg
import scipy.sparse

import tilewise as tw

HOPPING = (-1.0, -0.2, -0.1, -0.05)  # to the first, second… neighbour


def hamiltonian(sites):
    """A tight-binding chain of two kinds of atom, with some disorder. Half filled, it has a gap."""
    levels = 0.6 * (-1.0) ** np.arange(sites) + np.random.default_rng(0).uniform(-0.1, 0.1, sites)
    offsets = range(-len(HOPPING), len(HOPPING) + 1)
    bands = [*reversed(HOPPING), levels, *HOPPING]
    return scipy.sparse.diags_array(bands, offsets=offsets, shape=(sites, sites))


def purify(H, electrons, threshold=1e-8, max_iterations=100):
    """The projector on the lowest ``electrons`` levels, and the number of iterations."""
    sites = H.shape[0]
    one = tw.eye(sites, tiles=H.axes, sparse=True, device=H.device)
    bound = abs(H["i,j"]).sum("j").max()  # of the spectrum, by Gershgorin's circles
    X = tw.Array()
    X["i,j"] = (one["i,j"] - H["i,j"] / bound) / 2

    for iteration in range(1, max_iterations + 1):
        square = tw.Array()
        with tw.options(threshold=threshold):  # skips the pairs of tiles whose product is smaller
            square["i,j"] = X["i,k"] * X["k,j"]
        trace, trace_of_square = X["i,i"].sum(), square["i,i"].sum()
        # Σ x(1 - x) over the eigenvalues, which is zero for a projector.
        if abs(trace - trace_of_square) < 1e-12 * sites and abs(trace - electrons) < 0.5:
            return X, iteration
        if abs(trace_of_square - electrons) > abs(2 * trace - trace_of_square - electrons):
            square["i,j"] = 2 * X["i,j"] - square["i,j"]
        X = square.truncate(threshold)
    raise SystemExit(f"no convergence in {max_iterations} iterations: is there a gap?")


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(sites, tile, device):
    """Iterations, energy a site, seconds, and how far the process's memory grew."""
    tw.configure(device=device)
    purify(tw.asarray(hamiltonian(1000), tiles=tile), 500)  # loads the kernels
    start, before = time.perf_counter(), peak_megabytes()
    H = tw.asarray(hamiltonian(sites), tiles=tile)
    D, iterations = purify(H, sites // 2)
    energy = D["i,j"].dot(H["j,i"]) / sites
    return iterations, energy, time.perf_counter() - start, peak_megabytes() - before


def exact_energy(sites):
    matrix = hamiltonian(sites)
    bands = [np.pad(matrix.diagonal(-k), (0, k)) for k in range(len(HOPPING) + 1)]
    return scipy.linalg.eigvals_banded(bands, lower=True)[: sites // 2].sum() / sites


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sites", type=int, nargs="*", default=[10_000, 20_000, 50_000, 100_000])
    parser.add_argument("--tile", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--exact", action="store_true", help="compare with diagonalisation")
    args = parser.parse_args()
    if min(args.sites) < 10 or any(sites % 2 for sites in args.sites):
        parser.error("a chain has an even number of sites, and at least 10")

    print("   sites  iterations    energy/site  seconds  µs/site  host MB  kB/site")
    for sites in args.sites:
        # A process for each size, so that none inherits another's memory or plans.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            job = pool.submit(measure, sites, args.tile, args.device)
            iterations, energy, seconds, megabytes = job.result()
        print(
            f"{sites:8} {iterations:11} {energy:14.10f} {seconds:8.2f} {seconds / sites * 1e6:8.1f}"
            f" {megabytes:8.0f} {megabytes / sites * 1e3:8.1f}"
        )
        if args.exact:
            exact = exact_energy(sites)
            print(f"   exact {exact:26.10f}  difference {energy - exact:.1e}")


if __name__ == "__main__":
    main()
