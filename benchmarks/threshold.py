"""An exchange build, K[m,n] = B[m,l,P] D[l,s] B[n,s,P], with a threshold and without.

The values decay with distance. Each figure is the time with over the time without, on one thread:
first for a density that stays the same, then for one that changes between calls.
"""

import time

import numpy as np

import tilewise as tw
from benchmarks.report import table

# Orbitals, the edge of a tile, and the rate of decay from one tile to the next.
CHAINS = [(96, 4, 0.3), (120, 6, 1.0), (240, 12, 0.5), (240, 24, 0.5)]
THRESHOLDS = [1e-14, 1e-8, 1e-4]


def chain(size, edge, decay):
    rng, site = np.random.default_rng(0), np.arange(size) // edge
    distance = abs(site[:, None] - site)
    overlap = np.exp(-decay * distance**2) * (decay * distance**2 < 25)
    reach = 1 + abs(site[:, None, None] - np.linspace(0, site.max(), 2 * size))
    factors = rng.normal(size=(size, size, 2 * size)) * overlap[:, :, None] / reach
    density = rng.normal(size=(size, size)) * np.exp(-3 * decay * distance)
    densities = [tw.asarray(density * 1.9**n, tiles=edge, sparse=True) for n in range(4)]
    return tw.asarray(factors, tiles=(edge, edge, 4 * edge), sparse=True), densities


def build(B, densities, threshold):
    times = []
    for D in densities:
        with tw.options(threshold=threshold, threads=1):
            start = time.process_time()
            K = (B["m,l,P"] * D["l,s"] * B["n,s,P"]).evaluate("m,n")
            times.append(time.process_time() - start)
    return min(times[1:]), K


def main():
    rows = []
    for size, edge, decay in CHAINS:
        B, densities = chain(size, edge, decay)
        plain, exact = build(B, densities, 0)
        rows.append([f"{size} orbitals, edge {edge}", f"{plain * 1e3:.0f} ms"])
        for threshold in THRESHOLDS:
            same, _ = build(B, densities[:1] * 4, threshold)
            changing, K = build(B, densities, threshold)
            assert tw.linalg.norm(K - exact) <= K.screening_error + 1e-12 * tw.linalg.norm(exact)
            rows[-1].append(f"{same / plain:.2f}; {changing / plain:.2f}")
    print(table(["Chain", "Without", *map(str, THRESHOLDS)], rows))


if __name__ == "__main__":
    main()
