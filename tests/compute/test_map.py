"""Every kernel for maps, on every back end, against NumPy."""

import operator
from functools import reduce
from itertools import permutations, product

import ml_dtypes
import numpy as np
import pytest

from compute_cases import EDGES, STYLES, lay_out, mapping, random_extents, tiled_operands
from compute_check import (
    BFLOAT16,
    HALVES,
    SUPPORTED,
    Box,
    Operand,
    check,
    fractions,
    generator,
    pick,
    seeds,
    whole_numbers,
)
from compute_formulas import Formula, abs2, axpy, convert, copy, fill, zero_like, zeros
from tilewise.dtypes import TUNED, arithmetic_type, kind_of, real_type

TILE_STYLES = (*STYLES, "ragged", "windows")
# One type of each size; a copy has no other reason to tell types apart.
COPIES = [copy(t) for t in ("int8", "bfloat16", "float32", "float64", "complex128")]
FORMULAS = [
    *COPIES,
    axpy("float64"),
    axpy("complex64"),
    zeros("float64"),
    fill("complex128"),
    convert("float32", "float64"),
    convert("float32", BFLOAT16),
    Formula("scale", lambda x, a: a * x, ["float32"], ["float32"]),
    Formula("conj", lambda x: x.conj(), ["complex128"]),
    Formula("fused", lambda x, y, z, a, b: a * x + b * y - z, ["float64"] * 3, ["float64"] * 2),
    Formula(
        "mixed",
        lambda x, y, z: x.astype("float64") * y.astype("float64") + abs2(z).astype("float64"),
        ["float16", "bool", "complex64"],
    ),
]
LARGE = {
    "flat": (400_003,),
    "square": (515, 509),
    "two columns": (70_001, 2),
    "three rows": (3, 50_021),
    "whole blocks": (64, 32, 128),
    "rank four": (21, 23, 19, 25),
    "short axes": (5, 6, 3, 7, 4, 2, 9, 5),
}


def whole(rng, formula, shape, styles):
    out, *inputs = tiled_operands(rng, formula, [[extent] for extent in shape], styles)
    return mapping(rng, formula, out, inputs)


def telling_values(formula):
    """Values that are exact under the formula, and as far as possible all different."""

    def values(rng, dtype, shape):
        spread = len(formula.program) <= 2 and kind_of(dtype) in "fc"
        return (fractions if spread else whole_numbers)(rng, dtype, shape)

    return values


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
@pytest.mark.parametrize("seed", seeds(2))
def test_one_box(device, formula, seed):
    rng = generator("box", formula, seed)
    for rank in range(5):
        styles = [pick(rng, STYLES) for _ in range(rng.integers(1, 4))]
        case = whole(rng, formula, random_extents(rng, rank, 20_000), styles)
        check(device, case, rng, telling_values(formula))


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
@pytest.mark.parametrize("seed", seeds(2))
def test_ragged_boxes(device, formula, seed):
    rng = generator("ragged", formula, seed)
    for rank, sizes in ((1, EDGES), (2, EDGES), (rng.integers(3, 5), EDGES[:7])):
        edges = [[pick(rng, sizes) for _ in range(rng.integers(1, 5))] for _ in range(rank)]
        styles = [pick(rng, TILE_STYLES) for _ in range(rng.integers(1, 4))]
        out, *inputs = tiled_operands(rng, formula, edges, styles, pick(rng, (0.5, 1)))
        check(device, mapping(rng, formula, out, inputs), rng, telling_values(formula))


@pytest.mark.parametrize("formula", [copy("float32"), axpy("float64")], ids=str)
def test_every_short_length(device, formula):
    rng = generator("lengths", formula)
    for length in (*range(1, 20), 31, 32, 33, 63, 65, 255, 257, 1023, 1025):
        check(device, whole(rng, formula, (length,), ["packed"]), rng, telling_values(formula))


@pytest.mark.parametrize("shape", [(8, 16, 4, 32), (9, 5, 35, 17)], ids=str)
@pytest.mark.parametrize("formula", COPIES[2:], ids=str)
def test_every_permutation_of_four_axes(tuned_device, formula, shape):
    rng = generator("permutations", formula, shape)
    source = lay_out(rng, formula.dtype, [shape], "packed")
    for order in permutations(range(4)):
        offset, *columns = source.boxes[0]
        extents, strides = ([column[axis] for axis in order] for column in columns)
        moved = Operand(source.dtype, source.size, [Box(offset, extents, strides)])
        out = lay_out(rng, formula.dtype, [extents], "packed", output=True)
        check(tuned_device, mapping(rng, formula, out, [moved]), rng, fractions)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(tuned_device, name, seed):
    rng = generator("large", name, seed)
    for styles in (["packed", "permuted"], ["permuted"], [pick(rng, STYLES), "wild"]):
        formula = pick(rng, COPIES if styles[0] == "packed" else FORMULAS)
        check(tuned_device, whole(rng, formula, LARGE[name], styles), rng, telling_values(formula))


@pytest.mark.parametrize(
    "edges", [[[3, 4, 1, 8] * 8] * 2, [[1, 400, 2], [3, 390]]], ids=["many", "uneven"]
)
@pytest.mark.parametrize(
    "styles", [["packed"], ["windows", "packed"], ["packed", "permuted"]], ids=str
)
def test_large_lists_of_boxes(tuned_device, edges, styles):
    rng, formula = generator("lists", edges, styles), axpy("float64")
    out, *inputs = tiled_operands(rng, formula, edges, styles, 0.9)
    check(tuned_device, mapping(rng, formula, out, inputs), rng)


@pytest.mark.parametrize("seed", seeds(3))
def test_high_rank(device, seed):
    rng, formula = generator("rank", seed), pick(generator(seed), COPIES)
    shape = rng.permutation([2] * 14 + [3] + [1] * 17).tolist()
    case = whole(rng, formula, shape, ["permuted", pick(rng, ("permuted", "wild"))])
    check(device, case, rng, telling_values(formula))


@pytest.mark.parametrize(
    "edges", [[[37]], [[200_003]], [[130], [257]], [[5, 16], [9, 1, 33]]], ids=str
)
@pytest.mark.parametrize("styles", [["packed"], ["permuted"], ["wild"]], ids=str)
def test_in_place(device, edges, styles):
    """An element that is updated twice, as by overlapping vectors or blocks, comes out wrong."""
    rng = generator("in place", edges, styles)
    formula = pick(rng, (axpy("float64"), axpy("complex64")))
    out, _, x = tiled_operands(rng, formula, edges, styles)
    for inputs in ([out, x], [x, out], [out, out], [x, x]):
        check(device, mapping(rng, formula, out, inputs), rng)


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (7, 7, 40, 41)], ids=str)
def test_denominator_of_broadcast_vectors(device, shape):
    rng = generator("denominator", shape)
    formula = Formula("ratio", lambda r, i, j, a, b: r / (i + j - a - b), ["float64"] * 5)
    out, numerator, *_ = tiled_operands(rng, formula, [[e] for e in shape], ["packed"])
    box = out.boxes[0]
    vectors = [
        Operand(out.dtype, extent, [box._replace(strides=tuple(int(n == axis) for n in range(4)))])
        for axis, extent in enumerate(shape)
    ]
    check(device, mapping(rng, formula, out, [numerator, *vectors]), rng)


def test_scalars_are_not_part_of_the_kernel(device):
    rng, formula = generator("scalars"), axpy("float64")
    out, *inputs = tiled_operands(rng, formula, [[50]], ["packed"])
    for value in (0, 1, -1, 2.0**-1040, 2.0**600, np.inf, np.nan):
        check(device, mapping(rng, formula, out, inputs, (np.float64(value),)), rng)


def extremes(dtype):
    """The values of a type at which arithmetic and conversions tend to go wrong."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 100, high // 3, high - 1, high, low, low + 1, low // 5], dtype)
    if dtype.kind == "c":
        info = np.finfo(dtype)
        huge, tiny = float(info.max) / 16, float(info.tiny) * 16
        values = [0, 1, 2j, -0.7 + 0.3j, 3 - 4j, huge * (1 + 1j), tiny * (3 - 4j), np.nan]
        return np.array(values, dtype)
    info = ml_dtypes.finfo(dtype)
    limits = [info.max, -info.max, info.tiny, info.smallest_subnormal, np.inf, -np.inf, np.nan]
    # Halfway between neighbours in float16 and in bfloat16, where rounding goes to the even one.
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 65520, 3 * 2.0**-25]
    with np.errstate(over="ignore"):
        return np.array([0, 1, -1, 0.1, -2.5, 3.5, 100.9, *map(float, limits), *ties]).astype(dtype)


def one_term_at_a_time(device, formula, terms, idle, **how):
    """Check a sum of terms, which costs one compilation, on data where only one is ever active.

    ``terms`` holds, for each, the values of its inputs. Elsewhere an input has its ``idle`` value.
    """
    rng, length = generator(formula), sum(len(term[0]) for term in terms)
    out, *inputs = tiled_operands(rng, formula, [[length]], ["packed"])

    def edit(_, *boxes):
        start, slots = 0, iter(zip(boxes, idle, strict=True))
        for term in terms:
            for values, ((box,), rest) in zip(term, slots, strict=False):
                box[:] = rest
                box[start : start + len(values)] = values
            start += len(term[0])

    check(device, mapping(rng, formula, out, inputs), rng, edit=edit, **how)


@pytest.mark.parametrize("dtype", [t for t in SUPPORTED if t not in HALVES], ids=str)
def test_every_operation_on_extreme_values(device, dtype):
    unary = [lambda x: x + zero_like(x)]
    binary = [operator.add, operator.mul]
    if dtype.kind != "b":
        unary += [operator.neg, lambda x: abs(x).astype(dtype), lambda x: abs2(x).astype(dtype)]
        binary += [operator.sub]
    if dtype.kind == "c":
        unary += [lambda x: x.conj()]
    if dtype in TUNED:
        binary += [operator.truediv]

    def total(*inputs):
        rest = iter(inputs)
        parts = [f(next(rest)) for f in unary] + [f(next(rest), next(rest)) for f in binary]
        return reduce(operator.add, parts)

    values = extremes(dtype)
    pairs = np.array(list(product(values, values)), dtype).T
    terms = [[values]] * len(unary) + [pairs] * len(binary)
    idle = [0] * (len(unary) + 2 * len(binary) - 1) + [int(dtype in TUNED)]
    formula = Formula("operations", total, [dtype] * len(idle))
    one_term_at_a_time(device, formula, terms, idle, exact=False)


def convertible(source, target):
    """Extreme values, less those whose conversion to an integer C leaves undefined."""
    values = extremes(source)
    if kind_of(source) in "fc" and target.kind in "iu":
        real = values.astype(np.complex128).real
        return values[(real >= float(np.iinfo(target).min)) & (real < float(np.iinfo(target).max))]
    return values


@pytest.mark.parametrize("target", SUPPORTED, ids=str)
def test_conversion_from_every_type(device, target):
    def total(*inputs):
        parts = [x.astype(target).astype(arithmetic_type(target)) for x in inputs]
        return reduce(operator.add, parts).astype(target)

    formula = Formula(f"to-{target}", total, SUPPORTED)
    terms = [[convertible(source, target)] for source in SUPPORTED]
    one_term_at_a_time(device, formula, terms, [0] * len(SUPPORTED))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value_widens_exactly(device, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    one_term_at_a_time(device, convert(dtype, "float32"), [[every]], [0])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_magnitude_of_an_infinite_complex_number(device, dtype):
    parts = np.array([np.inf, -np.inf, np.nan, 0, 1], real_type(np.dtype(dtype)))
    values = np.array(list(product(parts, parts))).view(dtype).ravel()
    one_term_at_a_time(device, Formula("abs", abs, [dtype]), [[values]], [0], exact=False)
