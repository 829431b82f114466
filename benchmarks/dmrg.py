"""examples/dmrg.py beside TeNPy's two-site DMRG, in process time on one thread.

Both start from the Néel state and make the same sweeps with the same truncation, and in both a
local problem gets the same number of products with the Hamiltonian. They take turns sweep by sweep.
"""

import argparse
import logging
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.__main__ import give_peers_their_best, positive

CUTOFF = 1e-24  # of the discarded weight; so small that the bond dimension is the limit


def ours(sites: int, bond: int, products: int) -> Iterator[tuple[float, int]]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dmrg.py"))
    for energy, _, state in example["dmrg"](sites, bond, CUTOFF, tolerance=0, steps=products):
        yield energy, max(tensor.shape[2] for tensor in state)


def tenpy(sites: int, bond: int, products: int, combine: bool) -> Iterator[tuple[float, int]]:
    from tenpy import MPS, SpinChain, TwoSiteDMRGEngine

    chain = SpinChain({"L": sites, "S": 0.5, "conserve": "Sz", "bc_MPS": "finite"})
    neel = [("up", "down")[n % 2] for n in range(sites)]
    state = MPS.from_product_state(chain.lat.mps_sites(), neel, unit_cell_width=sites)
    settings = {
        "combine": combine,
        "diag_method": "lanczos",
        "lanczos_params": {"N_min": products, "N_max": products},
        "trunc_params": {"chi_max": bond, "trunc_cut": CUTOFF**0.5, "svd_min": None},
    }
    engine = TwoSiteDMRGEngine(state, chain, settings)
    while True:
        engine.sweep()
        yield engine.update_stats["E_total"][-1], max(state.chi)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dmrg", description=__doc__)
    parser.add_argument("--sites", type=positive, default=64)
    parser.add_argument("--bond", type=positive, default=256)
    parser.add_argument("--sweeps", type=positive, default=8)
    parser.add_argument("--products", type=positive, default=6, help="for each local problem")
    arguments = parser.parse_args()
    give_peers_their_best(threads=1)
    logging.disable(logging.WARNING)
    import tenpy as _  # noqa: F401  (neither import is timed)

    import tilewise.linalg
    import tilewise.solvers  # noqa: F401

    problem = arguments.sites, arguments.bond, arguments.products
    runs = {
        "tilewise": ours(*problem),
        "TeNPy": tenpy(*problem, combine=False),
        "TeNPy, combined legs": tenpy(*problem, combine=True),
    }
    totals, energies = dict.fromkeys(runs, 0.0), {}
    print("| Sweep | " + " | ".join(f"{name}: seconds, bond, energy" for name in runs) + " |")
    print("|---" * (1 + len(runs)) + "|")
    for sweep in range(1, arguments.sweeps + 1):
        cells = []
        for name, run in runs.items():
            start = time.process_time()
            energies[name], bond = next(run)
            totals[name] += (seconds := time.process_time() - start)
            cells.append(f"{seconds:.2f}, {bond}, {energies[name]:.12f}")
        print(f"| {sweep} | " + " | ".join(cells) + " |", flush=True)
    print("| All | " + " | ".join(f"{seconds:.2f}" for seconds in totals.values()) + " |")
    own = totals.pop("tilewise")
    print(
        f"\nThe faster TeNPy takes {min(totals.values()) / own:.2f} times as long; the target is 1."
    )
    if max(energies.values()) - min(energies.values()) > 1e-9 * arguments.sites:
        print("The energies differ: make more sweeps.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
