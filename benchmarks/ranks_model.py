"""Traffic and balance of the plans for many ranks, built in one process; nothing is run.

python -m benchmarks.ranks_model 64 1024
python -m benchmarks.ranks_model 1024 --scale 2 --memory-limit 32
"""

import argparse
import math
import time

import numpy as np

from benchmarks.ranks import Case, cases, stored_tiles
from tilewise.dtypes import FLOAT64
from tilewise.ir.request import Request, Spec
from tilewise.notation.einsum import einsum_form, split_arguments
from tilewise.notation.types import typed_statement
from tilewise.plan.distribute.assign import Ranks
from tilewise.plan.distribute.lowering import lower_share
from tilewise.plan.distribute.transfer import Transfer
from tilewise.plan.statement import analyse
from tilewise.structure.axis import cuts_of, make_tiling
from tilewise.structure.distribution import spread_layout, spread_tiling
from tilewise.structure.layout import Layout, dense_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.tables import Contraction, GroupedContraction


def layouts(case: Case, size: int, distributions) -> list[Layout]:
    """As the constructors would spread them."""
    found = []
    for seed, names in enumerate(case.subscripts.partition("->")[0].split(",")):
        shape = tuple(case.extents[name] for name in names)
        if case.edge is None:
            layout = dense_layout(spread_tiling(shape, size))
        else:
            tiling = make_tiling(case.edge, shape)
            tiles = Pattern((0, 1), tuple(map(cuts_of, tiling)), stored_tiles(case, shape, seed))
            layout = sparse_layout(tiling, tiles)
        how = distributions[seed]
        found.append(layout if how == "replicated" else spread_layout(layout, how, size))
    return found


def total_flops(case: Case) -> float:
    if case.edge is None:
        return 2.0 * math.prod(case.extents.values())
    i, j, k = (case.extents[name] for name in "ijk")
    columns, rows = stored_tiles(case, (i, k), 0)[:, 1], stored_tiles(case, (k, j), 1)[:, 0]
    return 2.0 * case.edge**3 * (np.bincount(columns, minlength=k) @ np.bincount(rows, minlength=k))


def model(
    case: Case, size: int, ranks, distributions=(None, None), limit=2**62
) -> dict[str, float | str]:
    """Figures of the worst of the given ranks."""
    factors = layouts(case, size, distributions)
    subscripts, _ = split_arguments([case.subscripts, *factors])
    form, left = einsum_form(subscripts, tuple(layout.shape for layout in factors))
    typed = typed_statement(form, left, (FLOAT64,) * len(factors), (), None)
    statement = analyse(Request(typed, tuple(Spec(layout, FLOAT64) for layout in factors)))
    rows, start = [], time.process_time()
    for rank in ranks:
        plan = lower_share(statement, {}, Ranks(rank, size, scratch_limit=limit))
        tables = [step.table for step in plan.steps]
        flops = sum(t.flops for t in tables if isinstance(t, Contraction | GroupedContraction))
        transfers = [table for table in tables if isinstance(table, Transfer)]
        sent, received = sum(t.sent for t in transfers), sum(t.received for t in transfers)
        rows.append((flops, max(sent, received), plan.arena))
    flops, traffic, scratch = np.array(rows, float).T
    # With the largest tensor at rest on a grid of any shape, a rank meets this much of the others.
    sizes = sorted(8.0 * layout.elements for layout in (*factors, plan.layout))
    bound = 2 * math.sqrt(sizes[0] * sizes[1] / size)
    mean = total_flops(case) / size
    return {
        "method": plan.methods[0],
        "traffic": traffic.max() / bound,
        "most flops": flops.max() / mean,
        "least flops": flops.min() / mean,
        "scratch": scratch.max() / (sum(sizes) / size),
        "seconds": (time.process_time() - start) / len(rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks_model", description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--sample", type=int, help="plan for only this many ranks of each size")
    parser.add_argument("--case", choices=cases(1), action="append")
    parser.add_argument("--scale", type=float, help="of a matrix's side, the same for all sizes")
    parser.add_argument("--memory-limit", type=int, default=2**40, help="of a rank, in MiB")
    arguments = parser.parse_args()
    print("| Case | Ranks | Method | Traffic / bound | Flops / mean | Scratch / share | Planning |")
    print("|---|---|---|---|---|---|---|")
    for size in arguments.sizes:
        ranks = np.random.default_rng(0).permutation(size)[: arguments.sample].tolist()
        # By default the arrays grow with the ranks, so that each holds what one of 16 does.
        for name, case in cases(arguments.scale or math.sqrt(size / 16)).items():
            if name in (arguments.case or [name]):
                m = model(case, size, ranks, limit=arguments.memory_limit << 20)
                print(
                    f"| {name} | {size} | {m['method']} | {m['traffic']:.2f} | "
                    f"{m['least flops']:.2f} to {m['most flops']:.2f} | {m['scratch']:.2f} | "
                    f"{m['seconds']:.2f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
