"""Every kernel for reductions, on every back end, against NumPy."""

import numpy as np
import pytest

from compute_cases import EDGES, STYLES, random_extents, reduction
from compute_check import (
    BFLOAT16,
    HALVES,
    SUPPORTED,
    check,
    check_rounding,
    fractions,
    generator,
    pick,
    seeds,
    whole_numbers,
)
from compute_formulas import Formula, abs2, convert, copy, dot, fill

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
OTHERS = [("max", copy("float64")), ("min", copy("float32")), ("prod", copy("int64"))]
REDUCTIONS = [*(("sum", formula) for formula in SUMS), *OTHERS]

# For each group its kept extents, and the summed extents of each of its boxes.
LARGE = {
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


def units(rng, dtype, shape):
    """Factors whose product is exact in any order, and neither vanishes nor overflows."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.97
    if dtype.kind in "iu":
        return whole_numbers(rng, dtype, shape) | dtype.type(1)
    choices = [1, -1, 1j, -1j] if dtype.kind == "c" else [1, -1]
    scale = np.where(rng.random(shape) < 0.02, 2, 1)
    return (rng.choice(choices, shape) * scale).astype(dtype)


def one_signed(sign):
    """Values on one side of zero, where a wrong starting value shows."""

    def values(rng, dtype, shape):
        if dtype.kind != "f":
            return whole_numbers(rng, dtype, shape)
        return sign * (2 + fractions(rng, dtype, shape))

    return values


def check_reduction(device, rng, op, formula, groups, styles):
    case = reduction(rng, op, formula, groups, styles)
    values = {"sum": whole_numbers, "prod": units, "min": one_signed(1), "max": one_signed(-1)}
    check(device, case, rng, values[op])
    if op == "sum":
        check_rounding(device, case, rng)


def every_operation_and_type():
    """Integers share their code, so each takes two of the operations in turn."""
    for n, dtype in enumerate(t for t in SUPPORTED if t not in HALVES):
        ops = ["sum", "prod"] if dtype.kind == "c" else ["sum", "prod", "min", "max"]
        for op in ops[n // 2 % 2 :: 2] if dtype.kind in "iu" else ops:
            yield op, dtype


@pytest.mark.parametrize(("op", "dtype"), list(every_operation_and_type()), ids=str)
def test_every_operation_and_type(device, op, dtype):
    rng = generator("types", op, dtype)
    check_reduction(device, rng, op, copy(dtype), [((), [(133,)])], ["packed"])
    check_reduction(device, rng, op, copy(dtype), [((37,), [(5,), (18,)])], ["permuted"])


@pytest.mark.parametrize(("op", "formula"), REDUCTIONS, ids=str)
@pytest.mark.parametrize("seed", seeds(2))
def test_random(device, op, formula, seed):
    rng = generator("random", op, formula, seed)
    for kept in (0, 0, 1, 2, rng.integers(1, 4)):
        summed, most = rng.integers(1, 4), pick(rng, (1, 4))
        groups = [
            (
                random_extents(rng, kept, 70, EDGES),
                [random_extents(rng, summed, 300) for _ in range(rng.integers(1, most + 1))],
            )
            for _ in range(rng.integers(1, most + 1))
        ]
        styles = [pick(rng, STYLES) for _ in range(rng.integers(1, 4))]
        check_reduction(device, rng, op, formula, groups, styles)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(tuned_device, name, seed):
    rng = generator("large", name, seed)
    check_reduction(tuned_device, rng, "sum", pick(rng, SUMS), LARGE[name], ["packed"])
    check_reduction(tuned_device, rng, *pick(rng, REDUCTIONS), LARGE[name], [pick(rng, STYLES[1:])])


@pytest.mark.parametrize("extents", [(3, 40_001), (40_001, 3), (300, 301)], ids=str)
def test_sum_down_the_columns(device, extents):
    rng, formula = generator("columns", extents), copy("float64")
    while True:
        case = reduction(rng, "sum", formula, [(extents[:1], [extents[1:]])], ["permuted"])
        if case.inputs[0].boxes[0].strides[0] == 1:
            break
    check(device, case, rng)
    check_rounding(device, case, rng)


def test_every_short_length(device):
    rng = generator("lengths")
    for length in (*range(1, 20), 31, 32, 33, 63, 65, 255, 257, 1023, 1025, 4097):
        check(device, reduction(rng, "sum", dot("float64"), [((), [(length,)])], ["packed"]), rng)


@pytest.mark.parametrize("seed", seeds(2))
def test_high_rank(device, seed):
    rng = generator("rank", seed)
    groups = [((2, 1) * 6, [(2, 1) * 8 + (3,)])]
    check(device, reduction(rng, "sum", dot("float64"), groups, ["permuted"]), rng)


def test_program_without_inputs(device):
    rng = generator("constant")
    groups = [((3,), [(5, 7), (2, 2)]), ((4,), [(1, 1)])]
    check(device, reduction(rng, "sum", fill("float64"), groups, ["packed"]), rng)


@pytest.mark.parametrize("op", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 77, 70_003])
def test_one_extreme_value_is_found_wherever_it_lies(device, op, dtype, length):
    rng = generator("needle", op, dtype, length)
    case = reduction(rng, op, copy(dtype), [((6,), [(length,)])], ["packed"])

    def edit(_, boxes):
        needle = -9 if op == "min" else 9
        places = [0, -1, rng.integers(length)] * 2
        boxes[0][range(6), places] = [np.nan] * 3 + [needle, needle, needle * np.inf]

    check(device, case, rng, edit=edit)


@pytest.mark.parametrize(("op", "value"), [("min", np.inf), ("max", -np.inf)])
def test_infinity_alone_is_its_own_extreme(device, op, value):
    rng = generator("infinite", op)
    case = reduction(rng, op, copy("float64"), [((), [(45,)])], ["packed"])
    check(device, case, rng, lambda rng, dtype, shape: np.full(shape, value))


def test_largest_magnitude_of_complex_numbers(tuned_device):
    rng = generator("magnitude")
    case = reduction(rng, "max", Formula("abs", abs, ["complex128"]), [((3,), [(99,)])], ["wild"])
    check(tuned_device, case, rng, lambda *how: 1e200 * fractions(*how), exact=False)


def test_atomics_keep_exact_sums_exact(device):
    rng = generator("relaxed")
    for name in ("flat", "long rows"):
        case = reduction(rng, "sum", copy("float64"), LARGE[name], ["packed"])
        check(device, case, rng, deterministic=False)
