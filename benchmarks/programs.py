"""Whole functions with and without ``tw.jit``: ``python -m benchmarks.programs``.

The generated equations are written as generators print them: one ``einsum`` for each term, and one
more for each permutation of its result.
"""

import argparse
import time
from functools import cache
from itertools import permutations, product
from math import factorial

import numpy as np

import tilewise as tw
from tilewise.chem import wick
from tilewise.structure.permutations import parity

LETTERS = {"o": "ijklmnop", "v": "abcdefgh"}


def antisymmetrised(x, groups):
    for group in groups:
        images = []
        for order in permutations(group):
            axes = [dict(zip(group, order, strict=True)).get(n, n) for n in range(x.ndim)]
            images.append(parity(order) * x.transpose(axes))
        x = sum(images) / factorial(len(group))
    return np.ascontiguousarray(x)


def random_arrays(o, v, rank):
    """Amplitudes up to a rank, and the blocks of a Hamiltonian over spin orbitals."""
    rng, spans = np.random.default_rng(0), {"o": slice(o), "v": slice(o, None)}
    arrays = {
        f"t{n}": antisymmetrised(rng.normal(size=(o,) * n + (v,) * n), [range(n), range(n, 2 * n)])
        for n in range(1, rank + 1)
    }
    f, g = rng.normal(size=(o + v,) * 2), rng.normal(size=(o + v,) * 4)
    whole = {"f": f + f.T, "v": antisymmetrised(g + g.transpose(2, 3, 0, 1), [(0, 1), (2, 3)])}
    for name, x in whole.items():
        for spaces in product("ov", repeat=x.ndim):
            arrays[f"{name}_{''.join(spaces)}"] = x[tuple(map(spans.get, spaces))].copy()
    return arrays


@cache
def printed(rank):
    """Each residual's terms: a weight, subscripts, arrays, and signed orders of the result."""
    cluster = sum((wick.excitation(n) for n in range(2, rank + 1)), wick.excitation(1))
    dressed, sample = wick.similarity(wick.F + wick.V, cluster), random_arrays(3, 3, rank)
    residuals = []
    for n in range(1, rank + 1):
        free, terms = LETTERS["o"][:n] + LETTERS["v"][:n], []
        for weight, factors in wick.project(dressed, n)._terms:
            letters = {
                f"{space}{m + n * (space == 'v')}": LETTERS[space][m]
                for space in "ov"
                for m in range(n)
            }
            for index in (index for factor in factors for index in factor.indices):
                letters.setdefault(
                    index, next(x for x in LETTERS[index[0]] if x not in letters.values())
                )
            text = ",".join("".join(map(letters.get, x.indices)) for x in factors) + f"->{free}"
            names = [factor.name for factor in factors]
            orders = distinct_orders(np.einsum(text, *map(sample.get, names), optimize=True), free)
            terms.append((float(weight) * factorial(n) ** 2 / len(orders), text, names, orders))
        residuals.append((free, terms))
    return residuals


def distinct_orders(term, free):
    half, images, orders = len(free) // 2, [], []
    for holes, particles in product(permutations(free[:half]), permutations(free[half:])):
        order, sign = "".join(holes + particles), parity(holes) * parity(particles)
        image = sign * np.einsum(f"{free}->{order}", term)
        if not any(np.allclose(image, earlier) for earlier in images):
            images.append(image)
            orders.append((sign, order))
    return orders


def generated(arrays, equations, einsum=tw.einsum):
    results = []
    for free, terms in printed(equations):
        total = 0
        for weight, text, names, orders in terms:
            term = weight * einsum(text, *(arrays[name] for name in names), optimize=True)
            total += term
            for sign, order in orders[1:]:
                total += sign * einsum(f"{free}->{order}", term)
        results.append(total)
    return results


def by_hand(x):
    """CCSD after Stanton, Gauss, Watts and Bartlett, without the intermediate W[a,b,e,f]."""
    t1, t2, fov = x["t1"], x["t2"], x["f_ov"]
    ooov, oovv, ovov, ovvv = (x[f"v_{spaces}"] for spaces in ("ooov", "oovv", "ovov", "ovvv"))
    tau, X, Y, Q, Fov, Foo, Fvv, ring, W, Z, r1, quarter, r2 = (tw.Array() for _ in range(13))
    tau["i,j,a,b"] = t2["i,j,a,b"] + t1["i,a"] * t1["j,b"] - t1["i,b"] * t1["j,a"]
    X["m,b,e,j"] = ovvv["m,b,e,f"] * t1["j,f"]
    Y["i,j,m,b"] = tau["i,j,e,f"] * ovvv["m,b,e,f"]
    Q["m,n,j,e"] = ooov["m,n,j,e"] + oovv["m,n,f,e"] * t1["j,f"]
    Fov["m,e"] = fov["m,e"] + oovv["m,n,e,f"] * t1["n,f"]
    Foo["m,i"] = (
        x["f_oo"]["m,i"]
        + Fov["m,e"] * t1["i,e"]
        + ooov["m,n,i,e"] * t1["n,e"]
        + 0.5 * oovv["m,n,e,f"] * t2["i,n,e,f"]
    )
    Fvv["a,e"] = x["f_vv"]["a,e"] - X["m,a,e,m"] - 0.5 * t2["m,n,a,f"] * oovv["m,n,e,f"]
    r1["i,a"] = (
        fov["i,a"]
        + x["f_vv"]["a,e"] * t1["i,e"]
        - Foo["m,i"] * t1["m,a"]
        + Fov["m,e"] * t2["i,m,a,e"]
        - ovov["n,a,i,f"] * t1["n,f"]
        - 0.5 * Y["i,m,m,a"]
        - 0.5 * t2["m,n,a,e"] * Q["m,n,i,e"]
    )
    Fvv["a,e"] -= t1["m,a"] * Fov["m,e"]
    ring["j,b,m,e"] = (
        X["m,b,e,j"]
        - ovov["m,b,j,e"]
        + Q["m,n,j,e"] * t1["n,b"]
        + 0.5 * t2["j,n,b,f"] * oovv["m,n,e,f"]
    )
    W["m,n,i,j"] = (
        x["v_oooo"]["m,n,i,j"]
        + 2 * ooov["m,n,i,e"] * t1["j,e"]
        + 0.5 * oovv["m,n,e,f"] * tau["i,j,e,f"]
    )
    Z["i,j,m,b"] = 0.5 * ooov["i,j,m,b"] + 0.25 * Y["i,j,m,b"] - ovov["m,b,j,e"] * t1["i,e"]
    quarter["i,j,a,b"] = (
        0.25 * oovv["i,j,a,b"]
        + 0.125 * x["v_vvvv"]["a,b,e,f"] * tau["i,j,e,f"]
        + 0.125 * W["m,n,i,j"] * tau["m,n,a,b"]
        + t2["i,m,a,e"] * ring["j,b,m,e"]
        + 0.5 * t2["i,j,a,e"] * Fvv["b,e"]
        - 0.5 * t2["i,m,a,b"] * Foo["m,j"]
        - 0.5 * ovvv["j,e,a,b"] * t1["i,e"]
        - Z["i,j,m,b"] * t1["m,a"]
    )
    r2["i,j,a,b"] = quarter["i,j,a,b"].antisymmetrize("i,j", "a,b")
    return [r1, r2]


def sixty(x, matrices, einsum, tanh):
    """Nothing here can be shared or factored, so all that can be saved is the cost of the calls."""
    for n in range(20):
        y = einsum(("ia,ajk->ijk", "ja,iak->ijk", "ka,ija->ijk")[n % 3], matrices[n % 4], x)
        z = einsum("iab,abk->ik", x, y)
        x = tanh(einsum("ia,ajk->kji", z, y))
    return [x]


def seconds(call, device, least=0.3):
    """The best of some rounds: CPU time on the host, and the clock's on a card."""
    clock, best, spent, calls = (
        time.process_time if device == "cpu" else time.perf_counter,
        1e9,
        0,
        1,
    )
    for _ in range(3):
        call()
    while spent < least:
        tw.synchronize()
        start = clock()
        for _ in range(calls):
            call()
        tw.synchronize()
        took = clock() - start
        best, spent, calls = (
            min(best, took / calls),
            spent + took,
            max(calls, int(0.01 * calls / max(took, 1e-6))),
        )
    return best


def agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        theirs = theirs.to_numpy() if isinstance(theirs, tw.Array) else theirs
        np.testing.assert_allclose(ours.to_numpy(), theirs, atol=1e-10 * abs(theirs).max())


def flops_of(call):
    with tw.profile() as profile:
        call()
    return sum(statement.flops for statement in profile.statements)


def ccsdt(o, v, device):
    host, fast = random_arrays(o, v, 3), tw.jit(generated, static_argnames="equations")
    x, terms = (
        {name: tw.asarray(a) for name, a in host.items()},
        sum(len(own) for _, own in printed(3)),
    )
    start = time.process_time()
    found = fast(x, 3)
    first = time.process_time() - start
    agree(found, generated(host, 3, np.einsum))
    plain, ours = (seconds(call, device) for call in (lambda: generated(x, 3), lambda: fast(x, 3)))
    share = fast.explain(x, 3).flops / flops_of(lambda: generated(x, 3))
    print(
        f"CCSDT, {terms} terms, o={o} v={v}: {1e3 * ours:.2f} ms, {plain / ours:.1f}x the speed "
        f"(target 4x) and {share:.2f} of the flops (target 0.5); first call {first:.1f} s"
    )


def ccsd(o, v, device):
    x = {name: tw.asarray(a) for name, a in random_arrays(o, v, 2).items()}
    fast, fast_by_hand = tw.jit(generated, static_argnames="equations"), tw.jit(by_hand)
    agree(fast(x, 2), by_hand(x))
    calls = (lambda: fast(x, 2), lambda: by_hand(x), lambda: fast_by_hand(x))
    ours, plain, jitted = (seconds(call, device) for call in calls)
    print(
        f"CCSD, o={o} v={v}: {1e3 * ours:.2f} ms, {ours / plain:.2f}x the hand-factored time "
        f"(target 1.2x), {ours / jitted:.2f}x if those are jitted too, and "
        f"{fast.explain(x, 2).flops / flops_of(lambda: by_hand(x)):.2f}x their flops"
    )


def small(device):
    rng, fast = np.random.default_rng(0), tw.jit(sixty)
    x, matrices = rng.normal(size=(6, 6, 6)) / 6, list(rng.normal(size=(4, 6, 6)) / 2.5)
    X, M = tw.asarray(x), list(map(tw.asarray, matrices))
    agree(fast(X, M, tw.einsum, tw.tanh), sixty(x, matrices, np.einsum, np.tanh))
    theirs = seconds(lambda: sixty(x, matrices, np.einsum, np.tanh), "cpu")
    plain = seconds(lambda: sixty(X, M, tw.einsum, tw.tanh), device)
    ours = seconds(lambda: fast(X, M, tw.einsum, tw.tanh), device)
    kernels = len(fast.explain(X, M, tw.einsum, tw.tanh).kernels)
    print(
        f"Sixty products on 6x6x6: {1e6 * ours:.1f} µs, {theirs / ours:.1f}x numpy.einsum (target "
        f"3x on the CPU) and {plain / ours:.1f}x without jit; {1e6 * ours / kernels:.2f} µs "
        f"for each of {kernels} kernels (target 2.5 on a GPU)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dry", action="store_true", help="tiny sizes, whose ratios mean nothing")
    arguments = parser.parse_args()
    tw.configure(threads=1, device=(device := arguments.device))
    small(device)
    for sizes in [(3, 4)] if arguments.dry else [(6, 12), (10, 38), (20, 40)]:
        ccsd(*sizes, device)
    if not arguments.dry:
        ccsdt(6, 12, device)


if __name__ == "__main__":
    main()
