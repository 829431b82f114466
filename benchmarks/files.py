"""Saving and loading arrays, against ``numpy.savez`` and ``numpy.load``.

python -m benchmarks.files
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewise as tw

CASES = {
    "100 arrays of 10 x 10": [(10, 10)] * 100,
    "100 arrays of 2 to 101 x 7": [(n, 7) for n in range(2, 102)],
    "one array of 32 MB": [(2000, 2000)],
}


def measure(shapes, folder: Path, repeats: int, clock) -> dict[str, float]:
    """The least seconds of each of the four calls, made in turns."""
    rng = np.random.default_rng(0)
    plain = {f"a{n}": rng.random(shape) for n, shape in enumerate(shapes)}
    ours = {name: tw.asarray(values) for name, values in plain.items()}

    def numpy_load():
        with np.load(folder / "a.npz") as file:
            return dict(file)

    calls = {
        "save": lambda: tw.save(folder / "a.h5", ours),
        "savez": lambda: np.savez(folder / "a.npz", **plain),
        "load": lambda: tw.load(folder / "a.h5"),
        "numpy load": numpy_load,
    }
    best = dict.fromkeys(calls, np.inf)
    for _ in range(repeats):
        for name, call in calls.items():
            start = clock()
            call()
            best[name] = min(best[name], clock() - start)
    for name, array in calls["load"]().items():
        np.testing.assert_array_equal(array.to_numpy(), plain[name])
    return best


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="leave out waiting for the disk")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print("| Case | Save, ms | Load, ms | Save / NumPy's | Load / NumPy's | Both / NumPy's |")
    print("|---|--:|--:|--:|--:|--:|")
    for case, shapes in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            save, savez, load, peer = measure(
                shapes, Path(folder), arguments.repeats, clock
            ).values()
        print(
            f"| {case} | {1e3 * save:.1f} | {1e3 * load:.1f} | {save / savez:.1f} | "
            f"{load / peer:.1f} | {(save + load) / (savez + peer):.1f} |"
        )


if __name__ == "__main__":
    main()
