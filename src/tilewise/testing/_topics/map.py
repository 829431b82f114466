"""Every kernel for maps, against NumPy."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pytest

from tilewise.dtypes import DType, kind_of
from tilewise.testing._cases import mapping, tiled_operands
from tilewise.testing._check import Case, check
from tilewise.testing._choice import Types, large
from tilewise.testing._data import (
    BFLOAT16,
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
from tilewise.testing._formulas import Formula, abs2, axpy, convert, copy, fill, zeros
from tilewise.testing._layouts import (
    EDGES,
    STYLES,
    TILE_STYLES,
    Box,
    Edges,
    Operand,
    lay_out,
    random_extents,
)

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
LARGE: dict[str, Shape] = {
    "flat": (400_003,),
    "square": (515, 509),
    "two columns": (70_001, 2),
    "three rows": (3, 50_021),
    "whole blocks": (64, 32, 128),
    "rank four": (21, 23, 19, 25),
    "short axes": (5, 6, 3, 7, 4, 2, 9, 5),
}


def whole(rng: Rng, formula: Formula, shape: Shape, styles: Sequence[str]) -> Case:
    out, *inputs = tiled_operands(rng, formula, [[extent] for extent in shape], styles)
    return mapping(rng, formula, out, inputs)


def telling_values(formula: Formula) -> Draw:
    """Values that are exact under the formula, and as far as possible all different."""

    def values(rng: Rng, dtype: DType, shape: Shape) -> Values:
        spread = len(formula.program) <= 2 and kind_of(dtype) in "fc"
        return (fractions if spread else whole_numbers)(rng, dtype, shape)

    return values


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
@pytest.mark.parametrize("seed", seeds(2))
def test_one_box(device: str, formula: Formula, seed: int) -> None:
    rng = generator("box", formula, seed)
    for rank in range(5):
        styles = [pick(rng, STYLES) for _ in range(rng.integers(1, 4))]
        case = whole(rng, formula, random_extents(rng, rank, 20_000), styles)
        check(device, case, rng, telling_values(formula))


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
@pytest.mark.parametrize("seed", seeds(2))
def test_ragged_boxes(device: str, formula: Formula, seed: int) -> None:
    rng = generator("ragged", formula, seed)
    for rank, sizes in ((1, EDGES), (2, EDGES), (int(rng.integers(3, 5)), EDGES[:7])):
        edges = [[pick(rng, sizes) for _ in range(rng.integers(1, 5))] for _ in range(rank)]
        styles = [pick(rng, TILE_STYLES) for _ in range(rng.integers(1, 4))]
        out, *inputs = tiled_operands(rng, formula, edges, styles, pick(rng, (0.5, 1)))
        check(device, mapping(rng, formula, out, inputs), rng, telling_values(formula))


@pytest.mark.parametrize("formula", [copy("float32"), axpy("float64")], ids=str)
def test_every_short_length(device: str, formula: Formula) -> None:
    rng = generator("lengths", formula)
    for length in (*range(1, 20), 31, 32, 33, 63, 65, 255, 257, 1023, 1025):
        check(device, whole(rng, formula, (length,), ["packed"]), rng, telling_values(formula))


@large
@pytest.mark.parametrize("shape", [(8, 16, 4, 32), (9, 5, 35, 17)], ids=str)
@pytest.mark.parametrize("formula", COPIES[2:], ids=str)
def test_every_permutation_of_four_axes(device: str, formula: Formula, shape: Shape) -> None:
    rng = generator("permutations", formula, shape)
    source = lay_out(rng, formula.dtype, [shape], "packed")
    for order in permutations(range(4)):
        offset, *columns = source.boxes[0]
        extents, strides = (tuple(column[axis] for axis in order) for column in columns)
        moved = Operand(source.dtype, source.size, [Box(offset, extents, strides)])
        out = lay_out(rng, formula.dtype, [extents], "packed", output=True)
        check(device, mapping(rng, formula, out, [moved]), rng, fractions)


@large
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("seed", seeds(1))
def test_large(device: str, types: Types, name: str, seed: int) -> None:
    rng = generator("large", name, seed)
    for styles in (["packed", "permuted"], ["permuted"], [pick(rng, STYLES), "wild"]):
        formula = types.pick(rng, COPIES if styles[0] == "packed" else FORMULAS)
        check(device, whole(rng, formula, LARGE[name], styles), rng, telling_values(formula))


@large
@pytest.mark.parametrize(
    "edges", [[[3, 4, 1, 8] * 8] * 2, [[1, 400, 2], [3, 390]]], ids=["many", "uneven"]
)
@pytest.mark.parametrize(
    "styles", [["packed"], ["windows", "packed"], ["packed", "permuted"]], ids=str
)
def test_large_lists_of_boxes(device: str, types: Types, edges: Edges, styles: list[str]) -> None:
    rng, formula = generator("lists", edges, styles), axpy(types.real)
    out, *inputs = tiled_operands(rng, formula, edges, styles, 0.9)
    check(device, mapping(rng, formula, out, inputs), rng)


@pytest.mark.parametrize("seed", seeds(3))
def test_high_rank(device: str, types: Types, seed: int) -> None:
    rng, formula = generator("rank", seed), types.pick(generator(seed), COPIES)
    shape = rng.permutation([2] * 14 + [3] + [1] * 17).tolist()
    case = whole(rng, formula, shape, ["permuted", pick(rng, ("permuted", "wild"))])
    check(device, case, rng, telling_values(formula))


@pytest.mark.parametrize(
    "edges", [[[37]], [[200_003]], [[130], [257]], [[5, 16], [9, 1, 33]]], ids=str
)
@pytest.mark.parametrize("styles", [["packed"], ["permuted"], ["wild"]], ids=str)
def test_in_place(device: str, types: Types, edges: Edges, styles: list[str]) -> None:
    """An element that is updated twice, as by overlapping vectors or blocks, comes out wrong."""
    rng = generator("in place", edges, styles)
    formula = types.pick(rng, (axpy(types.real), axpy("complex64")))
    out, _, x = tiled_operands(rng, formula, edges, styles)
    for inputs in ([out, x], [x, out], [out, out], [x, x]):
        check(device, mapping(rng, formula, out, inputs), rng)


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (7, 7, 40, 41)], ids=str)
def test_denominator_of_broadcast_vectors(device: str, types: Types, shape: Shape) -> None:
    rng = generator("denominator", shape)
    formula = Formula("ratio", lambda r, i, j, a, b: r / (i + j - a - b), [types.real] * 5)
    out, numerator, *_ = tiled_operands(rng, formula, [[e] for e in shape], ["packed"])
    box = out.boxes[0]
    vectors = [
        Operand(out.dtype, extent, [box._replace(strides=tuple(int(n == axis) for n in range(4)))])
        for axis, extent in enumerate(shape)
    ]
    check(device, mapping(rng, formula, out, [numerator, *vectors]), rng)


@pytest.mark.parametrize("formula", [axpy("float64")], ids=str)
def test_scalars_are_not_part_of_the_kernel(device: str, formula: Formula) -> None:
    rng = generator("scalars")
    out, *inputs = tiled_operands(rng, formula, [[50]], ["packed"])
    for value in (0, 1, -1, 2.0**-1040, 2.0**600, np.inf, np.nan):
        check(device, mapping(rng, formula, out, inputs, (np.float64(value),)), rng)
