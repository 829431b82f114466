"""A gradient's time against its function's: ``python -m benchmarks.gradients``."""

import argparse
import time

import tilewise as tw


def layers(x, a, b):
    return tw.tanh(tw.tanh(x @ a) @ b)["i,j"].squared_norm()


def network(left, psi, w, right):
    image = left["a,p,b"] * psi["b,s,d"] * w["p,t,s,q"] * right["c,q,d"]
    return image.evaluate("a,t,c")["a,t,c"].dot(psi["a,t,c"])


def pair_of_sites(a, b):
    return (a["i,s,k"] * b["k,t,j"]).evaluate("i,s,t,j")["i,s,t,j"].squared_norm()


def truncated(a):
    u, s, vh = tw.linalg.svd(a, max_rank=len(a) // 4)
    return tw.sum(((u * s) @ vh) ** 3)


def cases(n):
    def random(*shape):
        return tw.random(shape, seed=len(shape)) / shape[0]

    bond = tw.Axis([n // 4] * 9, charges=range(-4, 5))
    site, rule = tw.Axis([1, 1], charges=[0, 1]), tw.Rule((1, 1, -1))
    yield "Two layers with tanh", layers, [random(2 * n, 2 * n) for _ in range(3)]
    shapes = (n, 5, n), (n, 2, n), (5, 2, 2, 5), (n, 5, n)
    yield "A network of four factors", network, [random(*shape) for shape in shapes]
    yield "Charged sites", pair_of_sites, [tw.random(tiles=(bond, site, bond), rule=rule)] * 2
    yield "A truncated SVD", truncated, [random(n, n)]


def seconds(function, arrays):
    times = []
    for _ in range(8):
        start = time.perf_counter()
        function(*arrays)
        tw.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 384])
    arguments = parser.parse_args()
    tw.configure(threads=1, device=arguments.device)
    print("| Function | n | Its time, ms | Gradient by all arguments ÷ that | Both under jit |")
    print("|---|---|---|---|---|")
    for n in arguments.sizes:
        for name, function, arrays in cases(n):
            gradient = tw.value_and_grad(function, range(len(arrays)))
            plain, both, fast, fast_both = (
                seconds(x, arrays) for x in (function, gradient, tw.jit(function), tw.jit(gradient))
            )
            ratios = f"{both / plain:.1f} | {fast_both / fast:.1f}"
            print(f"| {name} | {n} | {1e3 * plain:.2f} | {ratios} |")
    print("The target is at most 4.")


if __name__ == "__main__":
    main()
