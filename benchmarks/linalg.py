"""tw.linalg beside its peers and its targets. Every result is checked.

`cold` times new shapes on one thread, `truncation` what a truncation saves, and `sectors` the SVD
of block-diagonal matrices on a device. `ranks` is for mpiexec, and times one rank too.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks.__main__ import give_peers_their_best, positive

if __name__ == "__main__":
    give_peers_their_best(threads=1)

import numpy as np
import scipy.linalg

import tilewise as tw

Line = tuple[str, ...]
rng = np.random.default_rng(0)


def seconds(call: Callable, repeats: int = 3) -> float:
    """The best of some calls that follow a first one."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        tw.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def in_turns(calls: Sequence[Callable], cases: Sequence[Sequence]) -> list[float]:
    """The median time of each call, over its own operand of each case. Turns have ten cases."""
    times = [[] for _ in calls]
    for first in range(0, len(cases), 10):
        for n, call in enumerate(calls):
            start = time.thread_time()
            for case in cases[first : first + 10]:
                call(case[n])
            times[n].append((time.thread_time() - start) / 10)
    return list(map(statistics.median, times))


def cold(arguments: argparse.Namespace) -> Iterator[Line]:
    from tenpy.linalg import charges, np_conserved, truncation

    def charged(site: np.ndarray, bonds: np.ndarray) -> tuple:
        """Two sites of a matrix product state, with new sizes of the tiles of its bonds."""
        weights = np.exp(-(bonds**2).sum(axis=1) / 8)
        sizes = 1 + rng.multinomial(32 - len(bonds), weights / weights.sum(), 2)
        left, right = (tw.Axis(each, charges=bonds) for each in sizes)
        axes, signs = (left, *[tw.Axis([1] * len(site), charges=site)] * 2, right), (1, 1, 1, -1)
        a = tw.random([axis.extent for axis in axes], tiles=axes, rule=tw.Rule(signs))
        group = charges.ChargeInfo([1] * site.shape[1])
        legs = [
            charges.LegCharge.from_qind(group, np.cumsum([0, *axis.sizes]), own, sign)
            for axis, own, sign in zip(axes, (bonds, site, site, bonds), signs, strict=True)
        ]
        return a, np_conserved.Array.from_ndarray(a.to_numpy(), legs)

    def tenpys(theta: np_conserved.Array) -> tuple:
        matrix = theta.combine_legs([[0, 1], [2, 3]], qconj=[1, -1])
        u, s, vh, _, norm = truncation.svd_theta(matrix, {"chi_max": 32})
        return u.split_legs(0), s * norm, vh.split_legs(1)

    yield "New shapes", "tilewise, µs", "Peer, µs", "Peer ÷ ours", "Target"
    shapes = np.unique(rng.integers(2, 33, (500, 2)), axis=0)
    dense = [(tw.asarray(x), x) for x in map(rng.standard_normal, rng.permutation(shapes)[:300])]
    ours = partial(tw.linalg.qr, mode="economic")
    rows = {"qr, extents 2 to 32; NumPy": (in_turns([ours, np.linalg.qr], dense), 0.33)}
    assert np.allclose(ours(dense[0][0])[1].to_numpy(), np.linalg.qr(dense[0][1])[1])
    electrons = np.array([(n, s) for n in range(-2, 3) for s in range(-2, 3) if (n + s) % 2 == 0])
    models = {
        "U(1)": (np.array([[1], [-1]]), np.arange(-4, 5, 2)[:, None]),
        "U(1)×U(1)": (np.array([[-1, 0], [0, 1], [0, -1], [1, 0]]), electrons),
    }
    ours = partial(tw.linalg.svd, rows=(0, 1), max_rank=32)
    for name, model in models.items():
        cases = [charged(*model) for _ in range(100)]
        rows[f"truncated svd, {name}, bond 32; TeNPy"] = in_turns([ours, tenpys], cases), 2
        found, expected = ours(cases[0][0]).s.to_numpy(), tenpys(cases[0][1])[1]
        assert np.allclose(np.sort(found), np.sort(expected))
    for name, ((own, peers), target) in rows.items():
        yield name, f"{own * 1e6:.0f}", f"{peers * 1e6:.0f}", f"{peers / own:.2f}", str(target)


def with_spectrum(values: np.ndarray) -> np.ndarray:
    u, v = (np.linalg.qr(rng.standard_normal((len(values),) * 2))[0] for _ in range(2))
    return u * values @ v.T


def truncation(arguments: argparse.Namespace) -> Iterator[Line]:
    values = 0.95 ** np.arange(1200)
    x = with_spectrum(values)
    a, h = (tw.asarray(m, device=arguments.device) for m in (x, x + x.T))
    sketch = partial(tw.linalg.svd, a, max_rank=60, method="randomized")
    subset = partial(tw.linalg.eigh, h, subset_by_index=(0, 59))
    assert np.allclose(sketch().s.to_numpy(), values[:60], rtol=1e-3)
    assert np.allclose(subset()[0].to_numpy(), np.linalg.eigvalsh(x + x.T)[:60])
    yield "60 of 1,200 values", "All, ms", "These, ms", "Gain", "Target"
    for name, whole, part, target in (
        ("randomised svd", partial(tw.linalg.svd, a, max_rank=60), sketch, "8"),
        ("a subset of eigh", partial(tw.linalg.eigh, h), subset, "over 1"),
    ):
        slow, quick = (seconds(call, 2) for call in (whole, part))
        yield name, f"{slow * 1e3:.0f}", f"{quick * 1e3:.0f}", f"{slow / quick:.1f}", target


def sectors(arguments: argparse.Namespace) -> Iterator[Line]:
    yield "Sectors", "Values", "svd, ms", "Target on a card", "Error", "qr, ms", "eigh, ms"
    for sizes, target in (
        ([8, 30, 60, 60, 30, 8] * 4, 5),
        ([40, 200, 500, 700, 500, 200, 40], 50),
        ([2000], 90),
    ):
        axis = tw.Axis(sizes, charges=range(len(sizes)))
        place = partial(tw.asarray, tiles=axis, rule=tw.Rule((1, -1)), device=arguments.device)
        for kind in ("random", "down to 1e-16"):
            if kind == "random":
                blocks = [rng.random((n, n)) for n in sizes]
            else:
                blocks = [with_spectrum(np.geomspace(1, 1e-16, n)) for n in sizes]
            x = scipy.linalg.block_diag(*blocks)
            a, h = place(x), place(x + x.T)
            u, s, vh = (factor.to_numpy() for factor in tw.linalg.svd(a))
            errors = (
                (u * s @ vh - x) / s.max(),
                u.T @ u - np.eye(len(s)),
                vh @ vh.T - np.eye(len(s)),
            )
            error = max(abs(each).max() for each in errors)
            assert error < 1e-13
            calls = partial(tw.linalg.svd, a), partial(tw.linalg.qr, a), partial(tw.linalg.eigh, h)
            svd, *others = (f"{seconds(call) * 1e3:.1f}" for call in calls)
            yield (
                f"{len(sizes)} up to {max(sizes)}",
                kind,
                svd,
                str(target),
                f"{error:.0e}",
                *others,
            )


def ranks(arguments: argparse.Namespace) -> Iterator[Line]:
    from mpi4py import MPI

    tw.configure(comm=MPI.COMM_WORLD)
    n, world = arguments.size, tw.world()
    x = tw.random((n, n), seed=1)
    a, probe = x + x.T + n * tw.eye(n), tw.random(n, seed=2)
    applied = {
        "eigh": lambda w, v: v @ (w * (probe @ v)),
        "svd": lambda u, s, vh: u @ (s * (vh @ probe)),
        "qr": lambda q, r: q @ (r @ probe),
        "cholesky": lambda u: (u @ probe) @ u,
        "inv": lambda inverse: a @ (a @ (inverse @ probe)),
    }

    def timed(name: str, operand: tw.Array) -> tuple:
        start = time.perf_counter()
        return getattr(tw.linalg, name)(operand), time.perf_counter() - start

    yield f"{n:,} rows", f"{world.size} ranks, s", "One rank, s", "Gain"
    for name in arguments.functions:
        timed(name, tw.eye(64))  # which compiles the kernels
        found, shared = timed(name, a)
        image = applied[name](*found) if isinstance(found, tuple) else applied[name](found)
        assert tw.linalg.norm(image - a @ probe) < 1e-11 * tw.linalg.norm(image)
        alone = float("nan")
        if not arguments.no_single:
            whole = a.to_numpy()
            with tw.options(comm=None):
                alone = timed(name, tw.asarray(whole))[1] if world.rank == 0 else alone
        yield name, f"{shared:.2f}", f"{alone:.2f}", f"{alone / shared:.1f}"


def main() -> int:
    tables = {table.__name__: table for table in (cold, truncation, sectors, ranks)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linalg", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="+", choices=tables)
    add("--device", default="cpu", help="of truncation and sectors")
    add("--size", type=positive, default=8192, help="the rows of the matrix of ranks")
    functions = ["eigh", "svd", "qr", "cholesky", "inv"]
    add("--functions", nargs="+", choices=functions, default=["eigh"], help="of ranks")
    add("--no-single", action="store_true", help="leave out the time of one rank")
    arguments = parser.parse_args()
    tw.configure(threads=1)
    for name in arguments.tables:
        for number, line in enumerate(tables[name](arguments)):
            if tw.world().rank == 0:
                rule = "\n" + "|---" * len(line) + "|"
                print(
                    "\n" * (not number), "| ", " | ".join(line), " |", rule * (not number), sep=""
                )
                sys.stdout.flush()
    return 0


if __name__ == "__main__":
    sys.exit(main())
