"""The ladder term with antisymmetric pairs, beside the same term on whole tensors."""

import argparse
import time

import tilewise as tw

TILES = 8
PAIRS = [(0, 1), (2, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.symmetry", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--occupied", type=int, default=16)
    parser.add_argument("--virtual", type=int, default=80)
    given = parser.parse_args()
    tw.configure(device=given.device, threads=given.threads)

    o, v = given.occupied, given.virtual
    t, V = (
        tw.random(shape, seed, tiles=[-(-n // TILES) for n in shape], antisymmetric=PAIRS)
        for seed, shape in enumerate([(o, o, v, v), (v, v, v, v)])
    )
    cases = [(t, V, tw.Array()), (*(tw.asarray(x, sparse=False) for x in (t, V)), tw.Array())]
    seconds = [float("inf")] * 2
    for _ in range(5):
        for n, (amplitudes, integrals, R) in enumerate(cases):
            start = time.perf_counter()
            R["i,j,a,b"] = amplitudes["i,j,c,d"] * integrals["a,b,c,d"]
            tw.synchronize()
            seconds[n] = min(seconds[n], time.perf_counter() - start)

    unique, whole = (case[2]["i,j,a,b"] for case in cases)
    if not (unique - whole).norm() <= 1e-12 * whole.norm():
        raise SystemExit("the results differ")
    memory = [sum(array.nbytes for array in case) for case in cases]
    print(f"{o} occupied, {v} virtual, {TILES} tiles an axis, on {given.device}")
    print(f"memory: {memory[0] / memory[1]:.3f} of the whole tensors' (target 0.4)")
    print(f"time: {seconds[0] / seconds[1]:.3f} of their {seconds[1]:.4f} s (target 0.35)")


if __name__ == "__main__":
    main()
