"""Parallel efficiency and peak memory of one product over MPI ranks.

    mpiexec -n 16 python -m benchmarks.ranks gemm

The yardstick is every rank multiplying, at the same time, private arrays of the shape of its share.
"""

import argparse
import math
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tilewise as tw


class Case(NamedTuple):
    subscripts: str
    extents: dict[str, int]
    cut: str  # the two groups of indices along which the ranks' private products are smaller
    edge: int | None = None  # of a sparse case's tiles
    density: float = 1.0


def cases(scale: float) -> dict[str, Case]:
    def sized(extent: int, unit: int, power: float = 1.0) -> int:
        return unit * max(1, round(extent * scale**power / unit))

    n, s, o, v = sized(10240, 64), sized(32768, 1024), sized(32, 2, 0.5), sized(168, 8, 0.5)
    return {
        "gemm": Case("ik,kj->ij", dict.fromkeys("ijk", n), "i,j"),
        "ladder": Case("ijcd,abcd->ijab", {"i": o, "j": o, **dict.fromkeys("abcd", v)}, "ab,cd"),
        "sparse": Case("ik,kj->ij", dict.fromkeys("ijk", s), "i,j", 256, 0.15),
    }


def stored_tiles(case: Case, shape: tuple[int, ...], seed: int) -> np.ndarray:
    grid = [extent // case.edge for extent in shape]
    return np.argwhere(np.random.default_rng(seed).random(grid) < case.density)


def operands(case: Case) -> list[tw.Array]:
    arrays = []
    for seed, names in enumerate(case.subscripts.partition("->")[0].split(",")):
        shape = tuple(case.extents[name] for name in names)
        if case.edge is None:
            arrays.append(tw.random(shape, seed))
            continue
        blocks = np.random.default_rng(seed).random((7, case.edge, case.edge))
        tiles = {(i, j): blocks[(3 * i + j) % 7] for i, j in stored_tiles(case, shape, seed)}
        arrays.append(tw.from_tiles(tiles, shape, case.edge))
    return arrays


def share_of(case: Case, ranks: int) -> Case:
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    extents = dict(case.extents)
    for names, parts in zip(case.cut.split(","), (ranks // rows, rows), strict=True):
        extents[names[0]] //= parts
    return case._replace(extents=extents)


def check(case: Case, a: tw.Array, b: tw.Array, c: tw.Array) -> None:
    """The result times a random tensor, against the factors times it in turn."""
    left, right, out = (",".join(names) for names in case.subscripts.replace("->", ",").split(","))
    own = [name for name in right.split(",") if name in out]
    x = tw.random([case.extents[name] for name in own], 9)[",".join(own)]
    inner, expected, difference = tw.Array(), tw.Array(), tw.Array()
    summed = ",".join(name for name in right.split(",") if name not in own)
    rows = ",".join(name for name in out.split(",") if name not in own)
    inner[summed] = b[right] * x
    expected[rows] = a[left] * inner[summed]
    difference[rows] = c[out] * x - expected[rows]
    assert difference[rows].norm() < 1e-12 * expected[rows].norm(), "wrong result"


def slowest(comm, work: Callable[[], object]) -> float:
    comm.Barrier()
    start = time.perf_counter()
    work()
    tw.synchronize()
    return max(comm.allgather(time.perf_counter() - start))


def timed(comm, case: Case, repeats: int):
    a, b = operands(case)
    c = tw.Array()
    first, *times = (
        slowest(comm, lambda: tw.einsum(case.subscripts, a, b, out=c)) for _ in range(1 + repeats)
    )
    return (a, b, c), first, min(times)


def method_of(plan: str) -> str:
    return plan.partition("product: ")[2].partition("\n")[0]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    from mpi4py import MPI

    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("case", choices=cases(1))
    parser.add_argument("--scale", type=float, default=1.0, help="of a matrix's side")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    comm, case = MPI.COMM_WORLD, cases(arguments.scale)[arguments.case]
    tw.configure(comm=comm, threads=1, device=arguments.device)

    def say(text: str) -> None:
        if comm.rank == 0:
            print(text, flush=True)

    idle = max(comm.allgather(peak_bytes()))
    arrays, first, spread = timed(comm, case, arguments.repeats)
    peak, share = max(comm.allgather(peak_bytes())), sum(x.nbytes for x in arrays) / comm.size
    plan = tw.explain(case.subscripts, *arrays[:2], out=arrays[2])
    say(f"{arguments.case} {case.extents} on {comm.size} ranks; {method_of(plan)}")
    rate, traffic = plan.flops / spread / 1e9, plan.traffic / comm.size
    say(f"  spread: {spread:.3f} s (first call {first:.3f} s), {rate:.0f} GFLOP/s")
    sizes = {"peak": peak, "before any array": idle, "share": share, "traffic": traffic}
    say("  MiB a rank: " + ", ".join(f"{name} {n / 2**20:.0f}" for name, n in sizes.items()))
    check(case, *arrays)
    del arrays
    with tw.options(comm=None):
        private = share_of(case, comm.size)
        arrays, _, alone = timed(comm, private, arguments.repeats)
        flops = sum(comm.allgather(tw.explain(case.subscripts, *arrays[:2]).flops))
    say(f"  independent: {alone:.3f} s, {flops / alone / 1e9:.0f} GFLOP/s")
    say(f"  efficiency: {plan.flops / spread / (flops / alone):.2f} (target 0.75)")


if __name__ == "__main__":
    main()
