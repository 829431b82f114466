"""Seeded tables of each kind, with oracles that work on the boxes as they were before simplifying.

Layouts come in four styles:

=============  ================================================================================
``packed``     row-major in the order given, with no gaps
``padded``     the same order, with gaps between rows and an offset
``permuted``   no gaps, but the axes in a random order
``wild``       random order, gaps, steps, reversed axes and, in inputs, zero strides
=============  ================================================================================
"""

from itertools import product
from math import prod, sqrt

import numpy as np

from compute_check import HALVES, Box, Case, Operand, pick
from tilewise.dtypes import arithmetic_type
from tilewise.tables import Dim, GroupedContraction, Matrices, Placement
from tilewise.tables.build import make_contraction, make_map, make_reduction

STYLES = ("packed", "padded", "permuted", "wild")
# Extents on both sides of the usual vector widths and register blocks.
EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 31, 32, 33, 48, 63, 64, 65)
REDUCERS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def random_extents(rng, rank, most, edges=EDGES):
    """``rank`` extents whose product is at most ``most``."""
    extents = []
    for left in range(rank, 0, -1):
        room = max(most / prod(extents) / 2 ** (left - 1), 1)
        extents.append(pick(rng, [edge for edge in edges if edge <= room]))
    return tuple(int(extent) for extent in rng.permutation(extents))


def lay_out(rng, dtype, shapes, style, *, output=False, alike=True):
    """Boxes one after another in a buffer; unless ``alike``, each has an arrangement of its own."""
    boxes, end = [], 0
    gaps = style in ("padded", "wild")
    arrangement = _arrangement(rng, len(shapes[0]), style, output)
    for shape in shapes:
        strides, span = [0] * len(shape), 1
        offset = end = end + (int(rng.integers(4)) if gaps else 0)
        for axis, step, gap in arrangement:
            strides[axis] = step * span
            offset += max(0, -step * span * (shape[axis] - 1))
            span = span * shape[axis] * abs(step) + gap if step else span
        boxes.append(Box(offset, tuple(shape), tuple(strides)))
        end += span
        if not alike:
            arrangement = _arrangement(rng, len(shape), style, output)
    return Operand(np.dtype(dtype), end, boxes)


def _arrangement(rng, rank, style, output):
    """Each axis, fastest first, with its step and the gap that follows it."""
    order = rng.permutation(rank) if style in ("permuted", "wild") else range(rank)[::-1]
    steps = (1, 1, 1, 1, -1, -1, 2, 1 if output else 0) if style == "wild" else (1,)
    gaps = {"padded": (0, 1, 2, 4), "wild": (0, 0, 0, 1, 3)}.get(style, (0,))
    # Steps and gaps multiply, so at a high rank only the fastest axes have them.
    return [
        (axis, pick(rng, steps), pick(rng, gaps)) if n < 4 else (axis, pick(rng, steps[:6]), 0)
        for n, axis in enumerate(order)
    ]


def windows(whole, cuts):
    """The boxes of a one-box operand between the given ``(start, extent)`` on each axis."""
    ((offset, _, strides),) = whole.boxes
    boxes = [
        Box(
            offset + sum(start * s for (start, _), s in zip(cut, strides, strict=True)),
            tuple(extent for _, extent in cut),
            strides,
        )
        for cut in cuts
    ]
    return Operand(whole.dtype, whole.size, boxes)


def spans(edges):
    """The ``(start, extent)`` of each tile on an axis."""
    return [(sum(edges[:n]), edge) for n, edge in enumerate(edges)]


def random_scalar(rng, dtype):
    """A scalar that is not zero and keeps sums of whole numbers exact."""
    choices = {
        "b": (True,),
        "u": (1, 3, 255),
        "i": (1, -1, 3),
        "f": (1, 1, -1, 0.5, -2),
        "c": (1, -1, 1j, 0.5 - 2j, 1 + 1j),
    }
    return dtype.type(pick(rng, choices[dtype.kind]))


def _wide(values):
    if values.dtype.kind in "biu":
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _flags(rng, dtype, given):
    conj_a, conj_b = (dtype.kind == "c" and bool(rng.random() < 0.4) for _ in "ab")
    return {"conj_a": conj_a, "conj_b": conj_b, "accumulate": bool(rng.random() < 0.5), **given}


def _sum_of_products(table, alpha, pairs, old):
    """``α Σ a @ b`` in double precision, plus the old values if the table accumulates."""
    a = _wide(np.concatenate([a for a, _ in pairs], axis=2))
    b = _wide(np.concatenate([b for _, b in pairs], axis=1))
    total = (a.conj() if table.conj_a else a) @ (b.conj() if table.conj_b else b)
    total = total if alpha == 1 else alpha * total
    old = old if table.accumulate else np.zeros_like(old)
    # Tensor cores truncate as they add 16-bit products.
    margin = 32 if table.dtype in HALVES else 8
    return total + old, lambda: margin * (abs(alpha) * (abs(a) @ abs(b)) + abs(old))


def contraction(rng, dtype, subscripts, extents, style="packed", *, alpha=None, **flags):
    """The contraction ``"ik,kj->ij"``, with extents given in the alphabetical order of indices."""
    dtype, terms = np.dtype(dtype), subscripts.replace("->", ",").split(",")
    sizes = dict(zip(sorted(set("".join(terms))), extents, strict=True))
    types = (dtype, dtype, arithmetic_type(dtype))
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
    offsets = tuple(operand.boxes[0].offset for operand in operands)
    table = make_contraction(dtype, dims, offsets, **_flags(rng, dtype, flags))
    alpha = random_scalar(rng, c.dtype) if alpha is None else c.dtype.type(alpha)

    def matrices(tensor, term, *parts):
        moved = tensor.transpose([term.index(index) for part in parts for index in part])
        return moved.reshape([prod(sizes[index] for index in part) for part in parts])

    def tensor(stack):
        labels = batch + m + n
        return stack.reshape([sizes[i] for i in labels]).transpose([*map(labels.index, terms[2])])

    def oracle(old, left, right):
        pair = matrices(left[0], terms[0], batch, m, k), matrices(right[0], terms[1], batch, k, n)
        before = matrices(old[0], terms[2], batch, m, n)
        total, magnitude = _sum_of_products(table, alpha, [pair], before)
        yield tensor(total), lambda: tensor(magnitude())

    return Case(table, c, (a, b), (alpha,), oracle, table.accumulate)


def random_contraction(rng, dtype, most, ranks=None):
    """Any number of indices in each group; ``most`` bounds the batch and each of m, n and k."""
    ranks = ranks or [pick(rng, (0, 0, 1, 2)), *(pick(rng, (0, 1, 1, 2, 2, 3)) for _ in "mnk")]
    letters = iter(sorted("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    batch, m, n, k = ([next(letters) for _ in range(rank)] for rank in ranks)
    extents = [e for r, size in zip(ranks, most, strict=True) for e in random_extents(rng, r, size)]
    order = rng.permutation if rng.random() < 0.7 else list
    a, b, c = ("".join(order(term)) for term in (batch + m + k, batch + k + n, batch + m + n))
    return contraction(rng, dtype, f"{a},{b}->{c}", extents, pick(rng, STYLES))


def grouped(rng, dtype, rows, depths, columns, style, *, batches=(1,), fill=0.6, **flags):
    """A product of block-sparse matrices with the given tile edges, some of its outputs masked.

    Besides the usual styles there are ``ragged``, where each tile has a wild layout of its own,
    and ``windows``, where tiles are parts of one dense array.
    """
    dtype = np.dtype(dtype)
    stored_a = rng.random((len(batches), len(rows), len(depths))) < fill
    stored_b = rng.random((len(batches), len(depths), len(columns))) < fill
    wanted = rng.random((len(batches), len(rows), len(columns))) < max(fill, 0.9)
    stored_a[0, 0, 0] = stored_b[0, 0, 0] = wanted[0, 0, 0] = True
    meets = stored_a[:, :, None, :] & stored_b.transpose(0, 2, 1)[:, None] & wanted[..., None]
    triples = np.argwhere(meets)  # batch, row, column, depth

    def stacks(axes, edges, dtype, output=False):
        tiles, of_pair = np.unique(triples[:, axes], axis=0, return_inverse=True)
        operand = _tiles(rng, dtype, tiles, edges, style, output)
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

    def oracle(old, left, right):
        for n, before in enumerate(old):
            pairs = [(left[pair_a[p]], right[pair_b[p]]) for p in range(first[n], first[n + 1])]
            yield _sum_of_products(table, alpha, pairs, before)

    return Case(table, c, (a, b), (alpha,), oracle, table.accumulate)


def _tiles(rng, dtype, tiles, edges, style, output):
    """Storage for the tiles at the given coordinates of a grid."""
    axes = [spans(list(axis)) for axis in edges]
    cuts = [[axis[n] for axis, n in zip(axes, tile, strict=True)] for tile in tiles]
    if style == "windows":
        shape = [sum(axis) for axis in edges]
        return windows(lay_out(rng, dtype, [shape], pick(rng, STYLES), output=output), cuts)
    shapes = [[extent for _, extent in cut] for cut in cuts]
    if style == "ragged":
        return lay_out(rng, dtype, shapes, "wild", output=output, alike=False)
    return lay_out(rng, dtype, shapes, style, output=output)


def tiled_operands(rng, formula, edges, styles, fill=1.0):
    """The output and the inputs of a formula, each holding the same tiles of a grid."""
    grid = np.array(list(product(*(range(len(axis)) for axis in edges))))
    stored = rng.random(len(grid)) < fill
    stored[rng.integers(len(grid))] = True
    types = (formula.dtype, *formula.inputs)
    return [
        _tiles(rng, dtype, grid[stored], edges, styles[n % len(styles)], n == 0)
        for n, dtype in enumerate(types)
    ]


def _placement(boxes):
    strides = np.array([box.strides for box in boxes], np.int64).reshape(len(boxes), -1)
    return Placement(np.array([box.offset for box in boxes], np.int64), strides)


def _extents(boxes):
    return np.array([box.extents for box in boxes], np.int64).reshape(len(boxes), -1)


def mapping(rng, formula, out, inputs, scalars=None):
    """``out = formula(inputs)`` on operands whose boxes have the same shapes."""
    scalars = scalars or tuple(random_scalar(rng, dtype) for dtype in formula.scalars)
    places = [_placement(operand.boxes) for operand in inputs]
    table = make_map(formula.program, _extents(out.boxes), _placement(out.boxes), places)

    def oracle(old, *boxes):
        for n in range(len(old)):
            value = formula.evaluate([operand[n] for operand in boxes], scalars)
            yield value, lambda value=value: 8 * abs(_wide(value))

    return Case(table, out, tuple(inputs), scalars, oracle)


def reduction(rng, op, formula, groups, styles):
    """A reduction of ``groups``: for each its kept extents, and the summed extents of each box."""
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

    def oracle(old, *boxes):
        rows = [[] for _ in groups]
        for box, (n, _) in enumerate(members):
            value = formula.evaluate([operand[box] for operand in boxes], scalars)
            rows[n].append(np.broadcast_to(value, shapes[box]).reshape(*groups[n][0], -1))
        for row in rows:
            terms = _wide(np.concatenate(row, axis=-1))
            total = REDUCERS[op].reduce(terms, -1, terms.dtype)
            yield total, lambda terms=terms, total=total: _spread(op, terms, total)

    return Case(table, out, tuple(inputs), scalars, oracle)


def _spread(op, terms, total):
    """The magnitude whose rounding bounds the error of a reduction."""
    if op == "sum":
        # Every term has a rounding error of its own, even one in which much has cancelled.
        return (8 + sqrt(terms.shape[-1])) * (1 + abs(terms)).sum(-1)
    return 8 * abs(total) * (terms.shape[-1] if op == "prod" else 1)
