"""The norm of a fermionic PEPS with Z2, site by site, beside symmray, on one thread.

Both libraries make the same calls of ``tensordot``. A smaller state beforehand loads the kernels.
"""

import argparse
import time
from itertools import product

from benchmarks.__main__ import give_peers_their_best, positive
from benchmarks.report import quantity, table

give_peers_their_best(threads=1)

import numpy as np  # noqa: E402
import symmray  # noqa: E402

import tilewise as tw  # noqa: E402


def graded(size):
    return tw.Axis((size - size // 2, size // 2), charges=(0, 1), group="Z2", fermionic=True)


def state(rows, columns, bond):
    """Each site's array, and the names of its legs. The first is the physical one."""
    for seed, (r, c) in enumerate(product(range(rows), range(columns))):
        legs = [(("site", r, c), 1)]
        legs += [(("down", r - 1, c), -1)] * (r > 0) + [(("right", r, c - 1), -1)] * (c > 0)
        legs += [(("down", r, c), 1)] * (r + 1 < rows) + [(("right", r, c), 1)] * (c + 1 < columns)
        names, arrows = zip(*legs, strict=True)
        axes = [graded(2), *[graded(bond)] * (len(legs) - 1)]
        yield tw.random(tiles=axes, rule=tw.Rule(arrows), seed=seed), list(names)


def in_symmray(array):
    maps = [np.repeat(axis.charges, axis.sizes).tolist() for axis in array.axes]
    duals = [sign < 0 for sign in array.rule.signs]
    return symmray.Z2FermionicArray.from_dense(array.to_numpy(), maps, duals)


def norm(library, sites):
    total = None
    for ket, names in sites:
        primed = [names[0], *((*name, "bra") for name in names[1:])]
        for array, own in ((ket.conj(), primed), (ket, names)):
            if total is None:
                total, legs = array, own
                continue
            shared = [name for name in legs if name in own]
            pairs = [legs.index(x) for x in shared], [own.index(x) for x in shared]
            total = library.tensordot(total, array, pairs)
            legs = [name for name in legs + own if name not in shared]
    return float(total)


def timed(library, sites):
    start = time.process_time()
    value = norm(library, sites)
    return time.process_time() - start, value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 4), ("columns", 3), ("bond", 4)):
        parser.add_argument(f"--{name}", type=positive, default=default)
    given = parser.parse_args()
    tw.configure(threads=1)
    norm(tw, list(state(2, 2, 3)))
    ours = list(state(given.rows, given.columns, given.bond))
    theirs, rows = [(in_symmray(array), names) for array, names in ours], []
    for label in ("first pass", "second pass"):
        (mine, value), (peer, expected) = timed(tw, ours), timed(symmray, theirs)
        assert np.isclose(value, expected, rtol=1e-9)
        rows.append([label, quantity(mine, "s"), quantity(peer, "s"), f"{peer / mine:.2f}"])
    print(table(["Norm", "tilewise", "symmray", "Ratio"], rows))


if __name__ == "__main__":
    main()
