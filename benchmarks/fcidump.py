"""Reading an FCIDUMP file beside PySCF: ``python -m benchmarks.fcidump [MEGABYTES]``.

Each reader runs in a process of its own, so its imports and its peak memory are its own.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_LINE_BYTES = 44
_READERS = {
    "tilewise": ("from tilewise.chem import read_fcidump", "read_fcidump(path).two_electron"),
    "PySCF": ("from pyscf.tools.fcidump import read", "read(path, verbose=False)['H2']"),
}
_SCRIPT = """
import resource, sys, time, zlib
{}
path, start = sys.argv[1], time.process_time()
values = {}
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, peak / 1024, values.nbytes / 2**20, zlib.crc32(values))
"""


def write(path, megabytes):
    n = round((8e6 * megabytes / _LINE_BYTES) ** 0.25 - 0.5)
    pairs = [f"{p + 1:5}{q + 1:5}" for p, q in zip(*np.tril_indices(n), strict=True)]
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(f" &FCI NORB={n},NELEC=2,MS2=0,\n &END\n")
        for count, pq in enumerate(pairs, 1):
            values = (rng.normal(size=count) * 10.0 ** rng.integers(-8, 1, count)).tolist()
            file.writelines(f"{x:23.16e}{pq}{rs}\n" for x, rs in zip(values, pairs, strict=False))
        file.writelines(f"{-1:23.16e}{pq}    0    0\n" for pq in [*pairs, "    0    0"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fcidump", description=__doc__)
    parser.add_argument("megabytes", nargs="?", type=float, default=500)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        path, found = Path(folder) / "FCIDUMP", {}
        write(path, megabytes)
        print(f"{path.stat().st_size / 1e6:.0f} MB")
        # The first run may compile the parser.
        for name in ("tilewise", "tilewise", "PySCF"):
            command = [sys.executable, "-c", _SCRIPT.format(*_READERS[name]), path]
            found[name] = seconds, peak, unique, _ = [
                *map(float, subprocess.check_output(command).split())
            ]
            print(f"{name}: {seconds:.2f} s, peak {peak:.0f} MiB for {unique:.0f} MiB of integrals")
    assert found["tilewise"][-1] == found["PySCF"][-1], "the integrals differ"
    print(f"{found['PySCF'][0] / found['tilewise'][0]:.1f}x PySCF, and the same bits")


if __name__ == "__main__":
    main()
