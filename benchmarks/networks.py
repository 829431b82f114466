"""Whole tensor-network programs beside TeNPy and NumPy, in process time on one thread.

Every run has a process of its own, so no plan is cached; kernels come from the disk. Imports are
not timed. The contestants take turns, and their results must agree.
"""

import argparse
import gc
import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.__main__ import give_peers_their_best, positive
from benchmarks.report import quantity, table


class Program(NamedTuple):
    title: str
    target: float
    tolerance: float  # of the results, as a share of the largest
    module: str
    size: tuple
    dry_size: tuple
    # For each contestant, ours first: its function, and the arguments before and after the size.
    contestants: dict[str, tuple[str, tuple, tuple]]


def _beside_tenpy(name, *more, combines=True):
    combined = {"TeNPy, combined legs": (f"tenpy_{name}", (), (*more, True))} if combines else {}
    return {"tilewise": (f"our_{name}", (), more), "TeNPy": (f"tenpy_{name}", (), more), **combined}


def _beside_numpy(name):
    return {"tilewise": (name, ("tilewise",), ()), "NumPy": (name, ("numpy",), ())}


# fmt: off
PROGRAMS = {
    "heisenberg": Program(
        "Heisenberg DMRG, {} sites, bond {}, {} sweeps", 2, 1e-8,
        "chains", (64, 256, 8), (4, 4, 4), _beside_tenpy("dmrg", False),
    ),
    "hubbard": Program(
        "Hubbard DMRG, {} sites, bond {}, {} sweeps", 2, 1e-6,
        "chains", (16, 256, 6), (4, 16, 6), _beside_tenpy("dmrg", True),
    ),
    "tebd": Program(
        "TEBD, {} sites, bond {}, {} steps", 2, 1e-6,
        "chains", (32, 128, 40), (4, 4, 2), _beside_tenpy("tebd", combines=False),
    ),
    "tdvp": Program(
        "First step of one-site TDVP, {} sites, bond {}", 1.5, 1e-8,
        "chains", (32, 64), (4, 4), _beside_tenpy("tdvp", combines=False),
    ),
    "ctmrg": Program(
        "Dense CTMRG, bond {}, {} steps", 0.8, 1e-9,
        "small_programs", (32, 200), (4, 4), _beside_numpy("ctmrg"),
    ),
    "ccd": Program(
        "CCD on water in STO-3G, {} iterations", 0.8, 1e-7,
        "small_programs", (12, 0), (3, 0),
        {"tilewise": ("our_ccd", (), ()), "NumPy": ("numpy_ccd", (), ())},
    ),
    "circuit": Program(
        "Circuit of {}×{} qubits and {} cycles, first call", 1.5, 1e-9,
        "small_programs", (4, 5, 4), (2, 2, 1), _beside_numpy("circuit"),
    ),
}
# fmt: on
PROGRAMS["ccd-warm"] = PROGRAMS["ccd"]._replace(
    title="CCD on water in STO-3G, {} iterations after the first {}", size=(8, 8), dry_size=(2, 1)
)
for name in ("ctmrg", "ccd", "ccd-warm"):
    plain = PROGRAMS[name]
    with_jit = {**plain.contestants, "tilewise": (*plain.contestants["tilewise"][:2], (True,))}
    PROGRAMS[f"{name}-jit"] = plain._replace(
        title=f"{plain.title}, with tw.jit", target=2, contestants=with_jit
    )


def prepared(program: Program, contestant: str, dry: bool = False):
    """The call to be timed, once the libraries have loaded all that they load lazily."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import tilewise as tw

    tw.configure(threads=1)
    tw.solvers.expm_multiply(tw.eye(3), tw.linalg.svd(tw.ones((3, 3))).s)
    name, before, after = program.contestants[contestant]
    prepare = getattr(importlib.import_module(f"benchmarks.{program.module}"), name)
    return prepare(*before, *(program.dry_size if dry else program.size), *after)


def _timed(*which):
    run = prepared(*which)
    gc.collect()  # or what the imports left would bring on a full collection
    start = time.process_time()
    result = run()
    return time.process_time() - start, result()


def _measure(program: Program, repeats: int, dry: bool) -> tuple[list[str], bool]:
    import numpy as np

    best, results = dict.fromkeys(program.contestants, float("inf")), {}
    for name in [*best] * repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, results[name] = process.submit(_timed, program, name, dry).result()
        best[name] = min(best[name], seconds)
    ours, expected = best.pop("tilewise"), np.asarray(results.pop("tilewise"))
    difference = max(abs(x - expected).max() for x in results.values()) / abs(expected).max()
    peer, agrees = min(best, key=best.get), difference <= program.tolerance
    title = program.title.format(*(program.dry_size if dry else program.size))
    times = quantity(ours, "s"), f"{peer} {quantity(best[peer], 's')}", f"{best[peer] / ours:.2f}"
    verdict = f"{difference:.0e}" + ("" if agrees else ", **wrong**")
    print(f"{title}: {', '.join(times)}, {verdict}", file=sys.stderr, flush=True)
    return [title, *times, f"{program.target:g}", verdict], agrees


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    parser.add_argument("programs", nargs="+", choices=[*PROGRAMS, "all"])
    parser.add_argument("--repeats", type=positive, default=2, help="the first may compile kernels")
    parser.add_argument("--dry", action="store_true", help="tiny sizes, whose ratios mean nothing")
    arguments = parser.parse_args()
    give_peers_their_best(threads=1)
    chosen = PROGRAMS if "all" in arguments.programs else arguments.programs
    rows = [_measure(PROGRAMS[name], arguments.repeats, arguments.dry) for name in chosen]
    header = ["Program", "tilewise", "Best peer", "Peer ÷ ours", "Target", "Results differ by"]
    print(table(header, [row for row, _ in rows]))
    return int(not all(agrees for _, agrees in rows))


if __name__ == "__main__":
    sys.exit(main())
