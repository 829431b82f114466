"""Every kernel for reductions, against NumPy."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pytest

from tilewise.dtypes import DType
from tilewise.tables.elementwise import ReduceOp
from tilewise.testing._cases import Group, reduction
from tilewise.testing._check import Boxes, check, check_rounding
from tilewise.testing._choice import Types, large
from tilewise.testing._data import (
    BFLOAT16,
    HALVES,
    SUPPORTED,
    Draw,
    Rng,
    Shape,
    Values,
    fractions,
    generator,
    pick,
    seeds,
    whole_numbers,
)
from tilewise.testing._formulas import Formula, abs2, convert, copy, dot, fill
from tilewise.testing._layouts import EDGES, STYLES, random_extents

Task: TypeAlias = tuple[ReduceOp, Formula]

SUMS = [
    copy("float64"),
    copy("float32"),
    copy("int64"),
    dot("float64"),
    convert(BFLOAT16, "float32"),
    Formula("inner", lambda x, y: x.conj() * y, ["complex128"] * 2),
    Formula("norm", abs2, ["complex64"]),
    Formula("distance", lambda x, y, a: abs2(a * x - y), ["float32"] * 2, ["float32"]),
]
OTHERS: list[Task] = [("max", copy("float64")), ("min", copy("float32")), ("prod", copy("int64"))]
REDUCTIONS: list[Task] = [*(("sum", formula) for formula in SUMS), *OTHERS]

LARGE: dict[str, list[Group]] = {
    "flat": [((), [(500_009,)])],
    "rank three": [((), [(67, 65, 63)])],
    "long rows": [((3,), [(100_003,)])],
    "short rows": [((70_001,), [(3,)])],
    "square": [((515,), [(509,)])],
    "rank four": [((24, 17), [(33, 20)])],
    "many boxes in one group": [((), [(3, 5), (8, 8), (1, 2)] * 300)],
    "many groups": [((n % 5 + 1,), [(7,), (n % 9 + 1,)]) for n in range(400)],
    "uneven groups": [((2,), [(1,), (90_000,), (5,)]), ((300,), [(2,)]), ((1,), [(1,)])],
}


def units(rng: Rng, dtype: DType, shape: Shape) -> Any:
    """Factors whose product is exact in any order, and neither vanishes nor overflows."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.97
    if dtype.kind in "iu":
        return whole_numbers(rng, dtype, shape) | dtype.type(1)
    choices = [1, -1, 1j, -1j] if dtype.kind == "c" else [1, -1]
    scale = np.where(rng.random(shape) < 0.02, 2, 1)
    return (rng.choice(choices, shape) * scale).astype(dtype)


def one_signed(sign: int) -> Draw:
    """Values on one side of zero, where a wrong starting value shows."""

    def values(rng: Rng, dtype: DType, shape: Shape) -> Values:
        if dtype.kind != "f":
            return whole_numbers(rng, dtype, shape)
        return np.asarray(sign * (2 + fractions(rng, dtype, shape)))

    return values


def check_reduction(
    device: str,
    rng: Rng,
    op: ReduceOp,
    formula: Formula,
    groups: Sequence[Group],
    styles: Sequence[str],
) -> None:
    case = reduction(rng, op, formula, groups, styles)
    values: dict[str, Draw] = {
        "sum": whole_numbers,
        "prod": units,
        "min": one_signed(1),
        "max": one_signed(-1),
    }
    check(device, case, rng, values[op])
    if op == "sum":
        check_rounding(device, case, rng)


def describe(task: Task) -> str:
    return "{}-{}".format(*task)


def every_operation_and_type() -> Iterator[Task]:
    """Integers share their code, so each takes two of the operations in turn."""
    for n, dtype in enumerate(t for t in SUPPORTED if t not in HALVES):
        ops: list[ReduceOp] = (
            ["sum", "prod"] if dtype.kind == "c" else ["sum", "prod", "min", "max"]
        )
        for op in ops[n // 2 % 2 :: 2] if dtype.kind in "iu" else ops:
            yield op, copy(dtype)


@pytest.mark.parametrize("task", list(every_operation_and_type()), ids=describe)
def test_every_operation_and_type(device: str, task: Task) -> None:
    op, formula = task
    rng = generator("types", op, formula.dtype)
    check_reduction(device, rng, op, formula, [((), [(133,)])], ["packed"])
    check_reduction(device, rng, op, formula, [((37,), [(5,), (18,)])], ["permuted"])


@pytest.mark.parametrize("task", REDUCTIONS, ids=describe)
@pytest.mark.parametrize("seed", seeds(2))
def test_random(device: str, task: Task, seed: int) -> None:
    op, formula = task
    rng = generator("random", op, formula, seed)
    for kept in (0, 0, 1, 2, int(rng.integers(1, 4))):
        summed, most = int(rng.integers(1, 4)), pick(rng, (1, 4))
        groups = [
            (
                random_extents(rng, kept, 70, EDGES),
                [random_extents(rng, summed, 300) for _ in range(rng.integers(1, most + 1))],
            )
            for _ in range(rng.integers(1, most + 1))
        ]
        styles = [pick(rng, STYLES) for _ in range(rng.integers(1, 4))]
        check_reduction(device, rng, op, formula, groups, styles)


@large
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(device: str, types: Types, name: str, seed: int) -> None:
    rng = generator("large", name, seed)
    check_reduction(device, rng, "sum", types.pick(rng, SUMS), LARGE[name], ["packed"])
    check_reduction(device, rng, *types.pick(rng, REDUCTIONS), LARGE[name], [pick(rng, STYLES[1:])])


@pytest.mark.parametrize("extents", [(3, 40_001), (40_001, 3), (300, 301)], ids=str)
def test_sum_down_the_columns(device: str, types: Types, extents: Shape) -> None:
    rng, formula = generator("columns", extents), copy(types.real)
    while True:
        case = reduction(rng, "sum", formula, [(extents[:1], [extents[1:]])], ["permuted"])
        if case.inputs[0].boxes[0].strides[0] == 1:
            break
    check(device, case, rng)
    check_rounding(device, case, rng)


def test_every_short_length(device: str, types: Types) -> None:
    rng = generator("lengths")
    for length in (*range(1, 20), 31, 32, 33, 63, 65, 255, 257, 1023, 1025, 4097):
        check(device, reduction(rng, "sum", dot(types.real), [((), [(length,)])], ["packed"]), rng)


@pytest.mark.parametrize("seed", seeds(2))
def test_high_rank(device: str, types: Types, seed: int) -> None:
    rng = generator("rank", seed)
    groups = [((2, 1) * 6, [(2, 1) * 8 + (3,)])]
    check(device, reduction(rng, "sum", dot(types.real), groups, ["permuted"]), rng)


def test_program_without_inputs(device: str, types: Types) -> None:
    rng = generator("constant")
    groups = [((3,), [(5, 7), (2, 2)]), ((4,), [(1, 1)])]
    check(device, reduction(rng, "sum", fill(types.real), groups, ["packed"]), rng)


@pytest.mark.parametrize("op", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 77, 70_003])
def test_one_extreme_value_is_found_wherever_it_lies(
    device: str, op: ReduceOp, dtype: str, length: int
) -> None:
    rng = generator("needle", op, dtype, length)
    case = reduction(rng, op, copy(dtype), [((6,), [(length,)])], ["packed"])

    def edit(_: Boxes, boxes: Boxes) -> None:
        needle = -9 if op == "min" else 9
        places = [0, -1, int(rng.integers(length))] * 2
        boxes[0][range(6), places] = [np.nan] * 3 + [needle, needle, needle * np.inf]

    check(device, case, rng, edit=edit)


@pytest.mark.parametrize(("op", "value"), [("min", np.inf), ("max", -np.inf)])
def test_infinity_alone_is_its_own_extreme(
    device: str, types: Types, op: ReduceOp, value: float
) -> None:
    rng = generator("infinite", op)
    case = reduction(rng, op, copy(types.real), [((), [(45,)])], ["packed"])
    check(device, case, rng, lambda rng, dtype, shape: np.full(shape, value))


@large
@pytest.mark.parametrize("dtype", ["complex128"])
def test_largest_magnitude_of_complex_numbers(device: str, dtype: str) -> None:
    rng = generator("magnitude")
    case = reduction(rng, "max", Formula("abs", abs, [dtype]), [((3,), [(99,)])], ["wild"])
    check(device, case, rng, lambda *how: 1e200 * fractions(*how), exact=False)


def test_atomics_keep_exact_sums_exact(device: str, types: Types) -> None:
    rng = generator("relaxed")
    for name in ("flat", "long rows"):
        case = reduction(rng, "sum", copy(types.real), LARGE[name], ["packed"])
        check(device, case, rng, deterministic=False)
