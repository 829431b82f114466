"""Copies over the bus, and a product of host arrays streamed through the card.

    python -m benchmarks.transfers float32:24576 float64:32768

Each product runs with a ``memory_limit`` of a quarter of its three arrays.
"""

import argparse
import time
from collections.abc import Callable

import cupy
import numpy as np

import tilewise as tw


def best(call: Callable[[], object], rounds: int = 2) -> float:
    times = []
    for _ in range(rounds):
        tw.synchronize()
        start = time.perf_counter()
        call()
        tw.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def copies(nbytes: int = 1 << 29) -> None:
    x = np.ones(nbytes, np.uint8)
    G, g = tw.asarray(x, device="cuda"), cupy.asarray(x)
    for name, ours, theirs in (
        ("to the card", lambda: tw.asarray(x, device="cuda"), lambda: g.set(x)),
        ("to the host", G.to_numpy, g.get),
    ):
        rates = [nbytes / best(call) / 1e9 for call in (ours, theirs)]
        print("{}: {:.1f} GB/s; CuPy {:.1f}".format(name, *rates), flush=True)


def product(dtype: str, n: int) -> None:
    def multiply(C: tw.Array, A: tw.Array, B: tw.Array) -> None:
        C["i,j"] = A["i,k"] * B["k,j"]

    rng = cupy.random.default_rng(0)
    there = [tw.asarray(rng.random((n, n), dtype), copy=False) for _ in range(3)]
    here = [array.to_device("cpu") for array in there]
    resident = best(lambda: multiply(*there))
    with tw.options(execution_space="cuda", memory_limit=3 * here[0].nbytes // 4):
        streamed = best(lambda: multiply(*here))
        print(tw.explain("ik,kj->ij", *here[1:]), flush=True)
    expected = there[0]["i,j"]
    error = (here[0].to_device("cuda")["i,j"] - expected).norm() / expected.norm()
    assert error < 1e3 * np.finfo(dtype).eps, error
    print(
        f"{dtype} {n}³: resident {resident:.3f} s, streamed {streamed:.3f} s, "
        f"{resident / streamed:.2f} of resident speed",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfers", description=__doc__)
    parser.add_argument("products", nargs="*", metavar="TYPE:EDGE")
    products = parser.parse_args().products
    copies()
    for case in products:
        name, _, edge = case.partition(":")
        product(name, int(edge))
