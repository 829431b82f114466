"""The time of each sweep of Hubbard DMRG on a device: ``python -m benchmarks.sweeps``."""

import argparse
import sys
import time
from itertools import islice
from pathlib import Path

import tilewise as tw


def main():
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from dmrg import dmrg

    from benchmarks.hubbard import hubbard_chain

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--bond", type=int, default=1500)
    parser.add_argument("--sweeps", type=int, default=6)
    arguments = parser.parse_args()
    tw.configure(device=arguments.device)
    sweeps = dmrg(*hubbard_chain(arguments.sites), arguments.bond, 1e-30, 0, 6)
    start = time.perf_counter()
    for energy, _, state in islice(sweeps, arguments.sweeps):
        tw.synchronize()
        bond, took = max(site.shape[0] for site in state), time.perf_counter() - start
        print(f"bond {bond}, energy {energy:.10f}, {took:.2f} s (target 1.5 s)", flush=True)
        start = time.perf_counter()


if __name__ == "__main__":
    main()
