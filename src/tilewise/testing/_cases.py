"""Seeded tables of each kind, with oracles that work on their boxes before any simplifying."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from math import prod, sqrt
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewise.dtypes import DType, arithmetic_type
from tilewise.tables import Contraction, Dim, GroupedContraction, Matrices, Placement
from tilewise.tables.build import make_contraction, make_map, make_reduction
from tilewise.tables.elementwise import Ints, ReduceOp
from tilewise.testing._check import Boxes, Case, Expected
from tilewise.testing._data import HALVES, Rng, Shape, Values, pick, random_scalar, widened
from tilewise.testing._formulas import Formula
from tilewise.testing._layouts import (
    STYLES,
    Box,
    Edges,
    Operand,
    lay_out,
    random_extents,
    store_tiles,
)

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

# A group of a reduction: its kept extents, and the summed extents of each of its boxes.
Group: TypeAlias = tuple[Shape, Sequence[Shape]]


def _flags(rng: Rng, dtype: DType, given: dict[str, bool]) -> dict[str, Any]:
    conj_a, conj_b = (dtype.kind == "c" and bool(rng.random() < 0.4) for _ in "ab")
    return {"conj_a": conj_a, "conj_b": conj_b, "accumulate": bool(rng.random() < 0.5), **given}


def _sum_of_products(
    table: Contraction | GroupedContraction,
    alpha: Any,
    pairs: Sequence[tuple[Values, Values]],
    old: Values,
) -> tuple[Values, Callable[[], Values]]:
    """``α Σ a @ b`` in double precision, plus the old values if the table accumulates."""
    a = widened(np.concatenate([a for a, _ in pairs], axis=2))
    b = widened(np.concatenate([b for _, b in pairs], axis=1))
    total = (a.conj() if table.conj_a else a) @ (b.conj() if table.conj_b else b)
    total = total if alpha == 1 else alpha * total
    old = old if table.accumulate else np.zeros_like(old)
    # Tensor cores truncate as they add 16-bit products.
    margin = 32 if table.dtype in HALVES else 8

    def magnitude() -> Values:
        # The roundings of a term that is broadcast along the sum do not cancel.
        distinct = set(zip(a.sum((0, 1)).tolist(), b.sum((0, 2)).tolist(), strict=True))
        repeats = a.shape[2] - len(distinct)
        bound: Values = (margin + repeats // 2) * (abs(alpha) * (abs(a) @ abs(b)) + abs(old))
        return bound

    return total + old, magnitude


def contraction(
    rng: Rng,
    dtype: DTypeLike,
    subscripts: str,
    extents: Shape,
    style: str = "packed",
    *,
    alpha: Any = None,
    **flags: bool,
) -> Case:
    """The contraction ``"ik,kj->ij"``, with extents given in the alphabetical order of indices."""
    dtype, terms = np.dtype(dtype), subscripts.replace("->", ",").split(",")
    sizes = dict(zip(sorted(set("".join(terms))), extents, strict=True))
    types = (dtype, dtype, dtype if flags.get("rounds") else arithmetic_type(dtype))
    a, b, c = operands = [
        lay_out(rng, types[n], [[sizes[index] for index in term]], style, output=n == 2)
        for n, term in enumerate(terms)
    ]
    strides = [
        dict(zip(t, o.boxes[0].strides, strict=True)) for t, o in zip(terms, operands, strict=True)
    ]
    batch, m, n, k = groups = [
        [index for index in sizes if tuple(index in term for term in terms) == membership]
        for membership in ((1, 1, 1), (1, 0, 1), (0, 1, 1), (1, 1, 0))
    ]
    dims = [[Dim(sizes[i], *(s.get(i, 0) for s in strides)) for i in group] for group in groups]
    offsets = a.boxes[0].offset, b.boxes[0].offset, c.boxes[0].offset
    table = make_contraction(dtype, dims, offsets, **_flags(rng, dtype, flags))
    alpha = random_scalar(rng, table.sum_dtype) if alpha is None else table.sum_dtype.type(alpha)

    def matrices(tensor: Values, term: str, *parts: list[str]) -> Values:
        moved = tensor.transpose([term.index(index) for part in parts for index in part])
        return moved.reshape([prod(sizes[index] for index in part) for part in parts])

    def tensor(stack: Values) -> Values:
        labels = batch + m + n
        return stack.reshape([sizes[i] for i in labels]).transpose([*map(labels.index, terms[2])])

    def oracle(old: Boxes, left: Boxes, right: Boxes) -> Expected:
        pair = matrices(left[0], terms[0], batch, m, k), matrices(right[0], terms[1], batch, k, n)
        before = matrices(old[0], terms[2], batch, m, n)
        total, magnitude = _sum_of_products(table, alpha, [pair], before)
        yield tensor(total), lambda: tensor(magnitude())

    return Case(table, c, (a, b), (alpha,), oracle, table.accumulate)


def random_contraction(rng: Rng, dtype: DTypeLike, most: Shape, ranks: Shape | None = None) -> Case:
    """Any number of indices in each group; ``most`` bounds the batch and each of m, n and k."""
    ranks = ranks or [pick(rng, (0, 0, 1, 2)), *(pick(rng, (0, 1, 1, 2, 2, 3)) for _ in "mnk")]
    letters = iter(sorted("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    batch, m, n, k = ([next(letters) for _ in range(rank)] for rank in ranks)
    extents = [e for r, size in zip(ranks, most, strict=True) for e in random_extents(rng, r, size)]
    order: Callable[[list[str]], Iterable[str]] = rng.permutation if rng.random() < 0.7 else list
    a, b, c = ("".join(order(term)) for term in (batch + m + k, batch + k + n, batch + m + n))
    return contraction(rng, dtype, f"{a},{b}->{c}", extents, pick(rng, STYLES))


def grouped(
    rng: Rng,
    dtype: DTypeLike,
    rows: Shape,
    depths: Shape,
    columns: Shape,
    style: str,
    *,
    batches: Shape = (1,),
    fill: float = 0.6,
    **flags: bool,
) -> Case:
    """A product of block-sparse matrices with the given tile edges, some of its outputs masked."""
    dtype = np.dtype(dtype)
    stored_a = rng.random((len(batches), len(rows), len(depths))) < fill
    stored_b = rng.random((len(batches), len(depths), len(columns))) < fill
    wanted = rng.random((len(batches), len(rows), len(columns))) < max(fill, 0.9)
    stored_a[0, 0, 0] = stored_b[0, 0, 0] = wanted[0, 0, 0] = True
    meets = stored_a[:, :, None, :] & stored_b.transpose(0, 2, 1)[:, None] & wanted[..., None]
    triples = np.argwhere(meets)  # batch, row, column, depth

    def stacks(
        axes: list[int], edges: Edges, dtype: DType, output: bool = False
    ) -> tuple[Operand, Matrices, Values]:
        tiles, of_pair = np.unique(triples[:, axes], axis=0, return_inverse=True)
        operand = store_tiles(rng, dtype, tiles, edges, style, output)
        offsets, extents, strides = (
            np.array(c, np.int64) for c in zip(*operand.boxes, strict=True)
        )
        if style == "ragged":
            strides[extents == 1] = rng.integers(-9, 10, np.count_nonzero(extents == 1))
        return operand, Matrices(offsets, extents, strides), of_pair.ravel().astype(np.int32)

    a, table_a, pair_a = stacks([0, 1, 3], (batches, rows, depths), dtype)
    b, table_b, pair_b = stacks([0, 3, 2], (batches, depths, columns), dtype)
    c, table_c, pair_c = stacks([0, 1, 2], (batches, rows, columns), arithmetic_type(dtype), True)
    first = np.searchsorted(pair_c, np.arange(len(c.boxes) + 1))
    table = GroupedContraction(
        dtype=dtype,
        **_flags(rng, dtype, flags),
        a=table_a,
        b=table_b,
        c=table_c,
        first=first,
        pair_a=pair_a,
        pair_b=pair_b,
    )
    alpha = random_scalar(rng, c.dtype)

    def oracle(old: Boxes, left: Boxes, right: Boxes) -> Expected:
        for n, before in enumerate(old):
            pairs = [(left[pair_a[p]], right[pair_b[p]]) for p in range(first[n], first[n + 1])]
            yield _sum_of_products(table, alpha, pairs, before)

    return Case(table, c, (a, b), (alpha,), oracle, table.accumulate)


def tiled_operands(
    rng: Rng, formula: Formula, edges: Edges, styles: Sequence[str], fill: float = 1.0
) -> list[Operand]:
    """The output and the inputs of a formula, each holding the same tiles of a grid."""
    grid = np.array(list(product(*(range(len(axis)) for axis in edges))))
    stored = rng.random(len(grid)) < fill
    stored[rng.integers(len(grid))] = True
    types = (formula.dtype, *formula.inputs)
    return [
        store_tiles(rng, dtype, grid[stored], edges, styles[n % len(styles)], n == 0)
        for n, dtype in enumerate(types)
    ]


def _placement(boxes: Sequence[Box]) -> Placement:
    strides = np.array([box.strides for box in boxes], np.int64).reshape(len(boxes), -1)
    return Placement(np.array([box.offset for box in boxes], np.int64), strides)


def _extents(boxes: Sequence[Box]) -> Ints:
    return np.array([box.extents for box in boxes], np.int64).reshape(len(boxes), -1)


def mapping(
    rng: Rng,
    formula: Formula,
    out: Operand,
    inputs: Sequence[Operand],
    scalars: tuple[Any, ...] = (),
) -> Case:
    """``out = formula(inputs)`` on operands whose boxes have the same shapes."""
    scalars = scalars or tuple(random_scalar(rng, dtype) for dtype in formula.scalars)
    places = [_placement(operand.boxes) for operand in inputs]
    table = make_map(formula.program, _extents(out.boxes), _placement(out.boxes), places)

    def oracle(old: Boxes, *boxes: Boxes) -> Expected:
        for n in range(len(old)):
            value = formula.evaluate([operand[n] for operand in boxes], scalars)
            yield value, partial(_magnitude, value)

    return Case(table, out, tuple(inputs), scalars, oracle)


def reduction(
    rng: Rng, op: ReduceOp, formula: Formula, groups: Sequence[Group], styles: Sequence[str]
) -> Case:
    """A reduction; the output has the first style, and the inputs take the others in turn."""
    members = [(n, summed) for n, (_, boxes) in enumerate(groups) for summed in boxes]
    members = [members[n] for n in rng.permutation(len(members))] if "wild" in styles else members
    shapes = [(*groups[n][0], *summed) for n, summed in members]
    out = lay_out(rng, formula.dtype, [kept for kept, _ in groups], styles[0], output=True)
    inputs = [
        lay_out(rng, dtype, shapes, styles[(1 + n) % len(styles)], alike=rng.random() < 0.8)
        for n, dtype in enumerate(formula.inputs)
    ]
    kept, rank = len(groups[0][0]), len(shapes[0])
    targets = [out.boxes[n] for n, _ in members]
    targets = [box._replace(strides=box.strides + (0,) * (rank - kept)) for box in targets]
    places = [_placement(operand.boxes) for operand in inputs]
    extents = np.array(shapes, np.int64)
    table = make_reduction(op, formula.program, extents, _placement(targets), places, kept)
    scalars = tuple(random_scalar(rng, dtype) for dtype in formula.scalars)

    def oracle(old: Boxes, *boxes: Boxes) -> Expected:
        rows: list[Boxes] = [[] for _ in groups]
        for box, (n, _) in enumerate(members):
            value = formula.evaluate([operand[box] for operand in boxes], scalars)
            rows[n].append(np.broadcast_to(value, shapes[box]).reshape(*groups[n][0], -1))
        for row in rows:
            terms = widened(np.concatenate(row, axis=-1))
            total = REDUCERS[op].reduce(terms, -1, terms.dtype)
            yield total, partial(_spread, op, terms, total)

    return Case(table, out, tuple(inputs), scalars, oracle)


def _magnitude(value: Values) -> Values:
    return 8 * abs(widened(value))


def _spread(op: ReduceOp, terms: Values, total: Values) -> Any:
    """The magnitude whose rounding bounds the error of a reduction."""
    if op == "sum":
        # Every term has a rounding error of its own, even one in which much has cancelled.
        return (8 + sqrt(terms.shape[-1])) * (1 + abs(terms)).sum(-1)
    return 8 * abs(total) * (terms.shape[-1] if op == "prod" else 1)
