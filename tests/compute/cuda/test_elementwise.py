"""Maps and reductions large enough to leave the one variant that small tables share."""

from functools import reduce
from itertools import permutations
from operator import add

import numpy as np
import pytest

from tilewise.testing._cases import mapping, reduction
from tilewise.testing._check import check, check_rounding
from tilewise.testing._data import generator, pick, seeds
from tilewise.testing._formulas import Formula, axpy, convert, copy, dot
from tilewise.testing._layouts import Box, Operand, lay_out, random_extents

THREE_ORDERS = Formula("three orders", lambda x, y, z: x + y * z, ["float64"] * 3)


def ordered(dtype, shapes, order):
    """Packed boxes whose axes lie in memory in ``order``, slowest first."""
    boxes, end = [], 0
    for shape in shapes:
        strides, span = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], span = span, span * shape[axis]
        boxes.append(Box(end, tuple(shape), tuple(strides)))
        end += span
    return Operand(np.dtype(dtype), end, boxes)


def check_orders(device, formula, shapes, *orders):
    rng = generator(formula, shapes, orders)
    out = ordered(formula.dtype, shapes, range(len(shapes[0])))
    inputs = [ordered(t, shapes, order) for t, order in zip(formula.inputs, orders, strict=True)]
    check(device, mapping(rng, formula, out, inputs), rng)


@pytest.mark.parametrize("shape", [(16, 12, 20, 24), (13, 17, 11, 19), (3, 2, 2001, 5)], ids=str)
def test_every_order_of_four_axes(cuda, shape):
    for order in permutations(range(4)):
        check_orders(cuda, copy("float64"), [shape], order)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex128"])
@pytest.mark.parametrize(
    "shape", [(208, 176), (211, 176), (208, 173), (4, 9008), (9008, 4)], ids=str
)
def test_transposition_with_and_without_packs(cuda, dtype, shape):
    check_orders(cuda, copy(dtype), [shape], (1, 0))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rows_that_start_inside_a_sector(cuda, dtype):
    for rows in (5, 31, 95, 127, 481):
        check_orders(cuda, copy(dtype), [(3, 12_001 // rows, rows)], (0, 2, 1))
    check_orders(cuda, copy(dtype), [(37, 3, 481)], (2, 1, 0))
    check_orders(cuda, copy(dtype), [(150, 95), (300, 61), (2000, 1), (99, 127)], (1, 0))
    check_orders(cuda, axpy("float64"), [(431, 95)], (0, 1), (1, 0))


def test_transposition_that_converts(cuda):
    check_orders(cuda, convert("float16", "float32"), [(208, 176)], (1, 0))


@pytest.mark.parametrize("shape", [(32, 40, 48), (37, 29, 43)], ids=str)
def test_inputs_contiguous_along_different_axes(cuda, shape):
    check_orders(cuda, THREE_ORDERS, [shape], (0, 1, 2), (2, 0, 1), (1, 2, 0))
    check_orders(cuda, THREE_ORDERS, [(7, *shape[1:], 9)], (3, 2, 1, 0), (0, 3, 2, 1), (0, 1, 3, 2))


def test_large_and_small_boxes_together(cuda):
    shapes = [(128, 96), (3, 5), (64, 64), (1, 1), (70, 300), (2, 900)] * 2
    check_orders(cuda, axpy("float64"), shapes, (0, 1), (1, 0))
    check_orders(cuda, copy("float32"), [(64, 128), (8, 4), (256, 64)] * 2, (1, 0))
    check_orders(
        cuda,
        THREE_ORDERS,
        [(30, 31, 32), (2, 3, 4), (24, 9, 40)],
        *[(2, 0, 1), (1, 2, 0), (0, 1, 2)],
    )


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_more_inputs_than_parameters_or_shared_memory_hold(cuda, order):
    formula = Formula("many", lambda *xs: reduce(add, xs), ["int16"] * 130)
    check_orders(cuda, formula, [(181, 191)], *[order] * 130)


def test_many_axes_of_two(cuda):
    rng = generator("qubits")
    for _ in range(3):
        check_orders(cuda, copy("complex64"), [(2,) * 17], tuple(rng.permutation(17)))


def test_rank_64(cuda):
    rng = generator("rank 64")
    shapes = [tuple(2 if axis % 4 == box else 1 for axis in range(64)) for box in range(4)]
    check_orders(cuda, copy("float64"), shapes, tuple(rng.permutation(64)))


@pytest.mark.parametrize("seed", seeds(6))
def test_random_maps(cuda, seed):
    rng = generator("maps", seed)
    formula = pick(rng, [copy("float32"), axpy("float64"), THREE_ORDERS])
    for _ in range(4):
        rank = rng.integers(2, 6)
        edges = (2, 3, 4, 8, 12, 17, 32, 40, 65, 128, 300)
        shapes = [random_extents(rng, rank, 200_000, edges) for _ in range(pick(rng, (1, 1, 5)))]
        out = lay_out(rng, formula.dtype, shapes, pick(rng, ("packed", "wild")), output=True)
        inputs = [lay_out(rng, t, shapes, pick(rng, ("permuted", "wild"))) for t in formula.inputs]
        check(cuda, mapping(rng, formula, out, inputs), rng)


REDUCTIONS = {
    "full": [((), [(96, 40, 24)])],
    "full over tiles": [((), [(96, 64), (128, 80), (3, 4), (64, 300)])],
    "a norm for each tile": [((), [(96, 64), (64, 64)]), ((), [(128, 200)]), ((), [(4, 4)])],
    "few rows": [((4,), [(40_000,)])],
    "square": [((256,), [(320,)])],
    "rank four": [((8, 12), [(36, 40)])],
    "rows of tiles": [((64,), [(4000,), (8,), (64,)]), ((32,), [(128,)]), ((4,), [(20_000,)])],
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("formula", [copy("float32"), dot("float64")], ids=str)
def test_reductions_in_packs_and_parts(cuda, name, formula):
    rng = generator("reductions", name, formula)
    for styles in (["packed"], *[["packed", "permuted", "packed"]] * 3):
        case = reduction(rng, "sum", formula, REDUCTIONS[name], styles)
        check(cuda, case, rng)
    check_rounding(cuda, case, rng)
