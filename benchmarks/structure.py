"""Nested, diagonal and generated operands, each beside the plain way to the same result."""

import argparse
import time

import numpy as np

import tilewise as tw


def best(call, turns=4):
    seconds = []
    for _ in range(turns):
        start = time.perf_counter()
        call()
        tw.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def check(found, expected):
    if not abs(found - expected) <= 1e-10 * abs(expected):
        raise SystemExit(f"the results differ: {found} and {expected}")


def nested(library, orbitals, reach=6):
    """The coupling term of PNO-MP2, for pairs within ``reach`` that have 10 to 49 orbitals each."""
    rng = np.random.default_rng(0)
    near = [range(max(0, j - reach), min(orbitals, j + reach + 1)) for j in range(orbitals)]
    size, f = rng.integers(10, 50, (orbitals, orbitals)), rng.random((orbitals, orbitals))
    t = {(i, j): rng.random((size[i, j],) * 2) for j in range(orbitals) for i in near[j]}
    s = {(i, j, k): rng.random((size[i, j], size[k, j])) for i, j in t for k in near[j]}
    F, T, S, G = tw.asarray(f), tw.nested(t), tw.nested(s), tw.Array()
    t, s = ({key: library.asarray(x) for key, x in given.items()} for given in (t, s))
    g = {}

    def statement():
        G["i,j;a,b"] = F["i,k"] * S["i,j,k;a,c"] * T["k,j;c,d"] * S["i,j,k;b,d"]

    def loop():
        for i, j in t:
            g[i, j] = sum(f[i, k] * s[i, j, k] @ t[k, j] @ s[i, j, k].T for k in near[j])

    first, ours, theirs = best(statement, 1), best(statement), best(loop, 2)
    check(G["i,j;a,b"].sum(), float(sum(x.sum() for x in g.values())))
    print(
        f"nested, {len(s):,} triples: {ours:.4f} s ({first:.2f} s at first); "
        f"a {library.__name__} loop {theirs:.4f} s"
    )


def diagonal(n):
    D, B, C = tw.diagonal_array(np.arange(1.0, n + 1)), tw.random((n, n)), tw.Array()
    seconds, sums = [], []
    for factor in (D, tw.asarray(D, sparse=False)):
        seconds.append(best(lambda: C.__setitem__("i,j", factor["i,k"] * B["k,j"])))  # noqa: B023
        sums.append(C["i,j"].sum())
    check(*sums)
    print(f"diagonal, n = {n}: {seconds[0]:.5f} s; as a dense matrix {seconds[1]:.5f} s")


def generated(virtual, limit, occupied=16, auxiliary=256):
    """The ladder term, with the four-virtual integrals made from their density-fitting factors."""
    L = tw.random((virtual, virtual, auxiliary))
    t, R = tw.random((occupied, occupied, virtual, virtual)), tw.Array()

    def integrals(a, b, c, d):
        return tw.einsum("acP,bdP->abcd", L[a, c], L[b, d])

    V = tw.generated(integrals, (virtual,) * 4, tiles=8, whole=(2, 3))
    with tw.options(memory_limit=limit):
        seconds = best(lambda: R.__setitem__("i,j,a,b", V["a,b,c,d"] * t["i,j,c,d"]), 2)
    check(R["i,j,a,b"].sum(), (L["a,c,P"] * L["b,d,P"] * t["i,j,c,d"]).sum())
    flops = 2 * virtual**4 * (auxiliary + occupied**2)
    print(
        f"generated, {8e-9 * virtual**4:.1f} GB under a limit of {limit / 1e9:.2f} GB: "
        f"{seconds:.2f} s, {flops / seconds / 1e9:,.0f} GFLOP/s"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.structure", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--orbitals", type=int, default=40)
    parser.add_argument("--matrix", type=int, default=2048)
    parser.add_argument("--virtual", type=int, default=96)
    parser.add_argument("--limit", type=float, default=2e8)
    given = parser.parse_args()
    tw.configure(device=given.device, threads=given.threads)
    nested(np if given.device == "cpu" else __import__("cupy"), given.orbitals)
    diagonal(given.matrix)
    generated(given.virtual, given.limit)


if __name__ == "__main__":
    main()
