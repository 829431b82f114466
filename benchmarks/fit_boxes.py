"""Times many boxes of random contractions on a card, and prints the weights that fit them best.

    python -m benchmarks.fit_boxes [SHAPES]

The output is the table in ``tilewise/compute/cuda/contract/box_weights.py``.
"""

import sys
import textwrap
from itertools import islice
from math import prod

import numpy as np
from scipy.optimize import least_squares

from benchmarks.families import Shape, gate_shapes, random_shapes
from tilewise.compute.cuda.contract.box import plan_box, prepare_box, work_as_laid_out
from tilewise.compute.cuda.contract.box_cost import estimate
from tilewise.compute.cuda.contract.box_search import best_boxes
from tilewise.compute.cuda.contract.box_weights import WEIGHTS, Weights
from tilewise.compute.cuda.contract.route import CYCLES_PER_MICROSECOND
from tilewise.compute.selection import get_backend
from tilewise.dtypes import as_dtype, is_half
from tilewise.tables import Contraction, Dim
from tilewise.tables.build import make_contraction

TYPES = ("float64", "float32", "complex128", "complex64", "bfloat16")
_BOXES, _REPEATS = 22, 3


def table_of(shape: Shape, dtype: str) -> Contraction:
    terms, extents = shape.subscripts.replace("->", ",").split(","), shape.extents
    strides = [{i: prod(map(extents.get, t[n + 1 :])) for n, i in enumerate(t)} for t in terms]
    groups = {(1, 1, 1): [], (1, 0, 1): [], (0, 1, 1): [], (1, 1, 0): []}
    for index, extent in extents.items():
        dim = Dim(extent, *(each.get(index, 0) for each in strides))
        groups[tuple(index in term for term in terms)].append(dim)
    return make_contraction(as_dtype(dtype), [*groups.values()], rounds=is_half(as_dtype(dtype)))


def rounded(shape: Shape) -> Shape:
    """With longer extents in multiples of 8, as people often have them."""
    extents = {i: n if n < 8 else round(n / 8) * 8 for i, n in shape.extents.items()}
    return shape._replace(extents=extents)


def measure(gpu, table: Contraction, data) -> list[tuple]:
    """Microseconds of the most promising boxes, and of ever fewer of the others."""
    ranked = [box for box, _ in best_boxes(gpu.card, table, closer=60)]
    ranks = np.unique(np.geomspace(1, (len(ranked) + 1) // 2, _BOXES).astype(int)) - 1
    plans = filter(None, (plan_box(gpu.card, table, ranked[rank]) for rank in ranks))
    out, timings = gpu.allocate(data.nbytes), []
    for plan in plans:
        launch, marks = prepare_box(gpu, table, plan), []
        workspace = gpu.allocate(launch.workspace)
        for _ in range(1 + _REPEATS):
            launch.run(out, [data, data], [table.sum_dtype.type(1)], workspace)
            marks.append(gpu.mark())
        marks[-1].wait()
        timings.append((plan.box, 1e6 * marks[-1].seconds_since(marks[0]) / _REPEATS))
    return timings


def fit(card, cases: list[tuple[Contraction, list[tuple]]]) -> Weights:
    """Errors count most for the fastest boxes, and for what sets one apart from its rivals."""
    work = _joined([work_as_laid_out(card, t, box) for t, timings in cases for box, _ in timings])
    times = [np.array([time for _, time in timings]) for _, timings in cases]
    case = np.arange(len(cases)).repeat(list(map(len, times)))
    care = np.concatenate([(each.min() / each) ** 1.5 for each in times])
    cycles = np.concatenate(times) * CYCLES_PER_MICROSECOND
    start = np.log(WEIGHTS[cases[0][0].dtype.name])

    def residuals(logs):
        errors = np.log(estimate(work, Weights(*np.exp(logs))) / cycles)
        common = np.bincount(case, errors * care) / np.bincount(case, care)
        return np.concatenate([care * (errors - 0.55 * common[case]), 0.08 * (logs - start)])

    found = least_squares(residuals, start, loss="soft_l1", f_scale=0.08, max_nfev=30)
    return Weights(*np.exp(found.x))


def _joined(items):
    if isinstance(items[0], tuple):
        return type(items[0])(*map(_joined, zip(*items, strict=True)))
    return np.concatenate(items)


def entry(dtype: str, weights: Weights) -> str:
    numbers = ", ".join(f"{float(f'{weight:.3g}'):g}" for weight in weights) + ","
    lines = textwrap.indent(textwrap.fill(numbers, 92), " " * 8)
    return f'    "{dtype}": Weights(\n{lines}\n    ),'


def main(count: str = "120") -> None:
    gpu = get_backend("cuda")
    for seed, dtype in enumerate(TYPES):
        shapes = list(islice(random_shapes(seed, on_gpu=True), int(count)))
        shapes[::2] = map(rounded, shapes[::2])
        shapes += islice(gate_shapes(seed), int(count) // 4 * (dtype == "complex64"))
        noise = np.random.default_rng(seed).standard_normal(1_000_003).astype(as_dtype(dtype))
        data = gpu.upload(np.resize(noise, 2**28).view(np.uint8))
        tables = [table_of(shape, dtype) for shape in shapes]
        print(entry(dtype, fit(gpu.card, [(t, measure(gpu, t, data)) for t in tables])), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
