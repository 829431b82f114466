"""Cuts contractions into jobs. A part of C stays on the device while A and B pass by."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.samples import pair_product
from tilewise.compute.streaming.jobs import (
    MAX_PIECES,
    Job,
    Piece,
    Region,
    TooFineError,
    region,
    runs,
)
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, spread, volumes
from tilewise.tables import Contraction, Dim, GroupedContraction, Matrices, Placement
from tilewise.tables.build import make_contraction

_BATCH, _M, _N, _K = range(4)
_GROUPS = ((_BATCH, _M, _K), (_BATCH, _K, _N), (_BATCH, _M, _N))  # of A, B and C
_DEEP_ENOUGH = 1024  # for a product to run near its full speed
_ROUND_EDGE = 128

_Window = tuple[tuple[tuple[int, int], ...], ...]  # for each group and index: start and length


def dense_jobs(terms: Sequence[Contraction], budget: int) -> list[Job]:
    """The sum of products that have the same C, and one summed index each if they are several."""
    first = terms[0]
    edges = _edges(max(terms, key=lambda term: term.sizes[_K]), budget)
    outer = [_spans(dims, own) for dims, own in zip(_dims(first)[:_K], edges, strict=False)]
    inner = [(term, span) for term in terms for span in _spans(term.k, edges[_K])]
    if prod(map(len, outer)) * len(inner) > MAX_PIECES:
        raise TooFineError
    jobs = []
    for window in itertools.product(*outer):
        cut = [
            _dense_piece(term, (*window, span), first.accumulate or number > 0)
            for number, (term, span) in enumerate(inner)
        ]
        jobs.append(Job(cut[0][0], [piece for _, piece in cut], first.accumulate))
    return jobs


def _dims(table: Contraction) -> tuple[tuple[Dim, ...], ...]:
    return table.batch, table.m, table.n, table.k


def _edges(table: Contraction, budget: int) -> list[list[int]]:
    """The longest stretch of each index in a piece."""
    dims = _dims(table)
    edges = [[dim.extent for dim in group] for group in dims]

    def fits() -> bool:
        batch, m, n, k = map(prod, edges)
        read = batch * (m + n) * k * table.dtype.itemsize
        return read + batch * m * n * table.out_dtype.itemsize <= budget

    def shorten(group: int) -> None:
        slowest = next((number for number, edge in enumerate(edges[group]) if edge > 1), None)
        if slowest is None:
            raise TooFineError
        edges[group][slowest] = _shorter(edges[group][slowest], dims[group][slowest].extent)

    # Each cut of rows or columns sends an operand once more, so those come last.
    while not fits():
        batch, m, n, k = map(prod, edges)
        cuts_sum = k > min(max(m, n), _DEEP_ENOUGH)
        shorten(_BATCH if batch > 1 else _K if cuts_sum else _M if m >= n else _N)
    edges[_K] = [dim.extent for dim in table.k]  # the sum then gets all the room that is left
    while not fits():
        shorten(_K)
    return edges


def _shorter(edge: int, extent: int) -> int:
    """The next edge that cuts an index evenly."""
    count = -(-extent // edge)
    even = -(-extent // (count + 1 + count // 8))
    rounded = -(-even // _ROUND_EDGE) * _ROUND_EDGE
    return rounded if rounded < edge and even > 4 * _ROUND_EDGE else min(even, edge - 1)


def _spans(dims: Sequence[Dim], edges: Sequence[int]) -> list[tuple[tuple[int, int], ...]]:
    starts = [range(0, dim.extent, edge) for dim, edge in zip(dims, edges, strict=True)]
    if prod(map(len, starts)) > MAX_PIECES:
        raise TooFineError
    return list(itertools.product(*([(s, min(r.step, r.stop - s)) for s in r] for r in starts)))


def _dense_piece(table: Contraction, window: _Window, accumulate: bool) -> tuple[Region, Piece]:
    # A unit index in front gives even a product of scalars a box.
    groups = np.array([-1, *(g for g, dims in enumerate(_dims(table)) for _ in dims)])
    strides = np.array([(0, 0, 0), *(dim[1:] for dims in _dims(table) for dim in dims)])
    starts, lengths = np.array([(0, 1), *itertools.chain(*window)]).T
    regions, steps = [], np.zeros_like(strides)
    for slot, dtype in enumerate((table.dtype, table.dtype, table.out_dtype)):
        own = np.isin(groups, (-1, *_GROUPS[slot]))
        offset = table.offsets[slot] + int(starts[own] @ strides[own, slot])
        here = Placement(np.array([offset]), strides[None, own, slot])
        part, there = region(dtype, lengths[None, own], here)
        regions.append(part)
        steps[own, slot] = there.strides[0]
    rows = np.column_stack([lengths, steps])
    dims = [[Dim(*row) for row in rows[groups == group].tolist()] for group in range(4)]
    piece = make_contraction(
        table.dtype, dims, conj_a=table.conj_a, conj_b=table.conj_b, accumulate=accumulate
    )
    return regions[2], Piece(piece, (regions[0], regions[1]))


def grouped_jobs(table: GroupedContraction, budget: int) -> list[Job]:
    """Halves the outputs, by rows or by columns, until each part fits with all that it reads."""
    a, b = (volumes(side.extents) * table.dtype.itemsize for side in (table.a, table.b))
    c = volumes(table.c.extents) * table.out_dtype.itemsize
    if a.sum() + b.sum() + c.sum() > budget * MAX_PIECES:
        raise TooFineError
    columns = _columns(table)

    def size(outputs: Ints) -> int:
        pairs = _pairs_of(table, outputs)
        read = a[np.unique(table.pair_a[pairs])].sum() + b[np.unique(table.pair_b[pairs])].sum()
        return int(read + c[outputs].sum())

    def cut(outputs: Ints) -> Iterator[Job]:
        if size(outputs) <= budget:
            out, piece = _grouped_piece(table, outputs, _pairs_of(table, outputs), table.accumulate)
            yield Job(out, [piece], table.accumulate)
        elif len(outputs) > 1:
            by_column = outputs[np.argsort(columns[outputs], kind="stable")]
            ways = [np.array_split(order, 2) for order in (outputs, by_column)]
            for half in min(ways, key=lambda halves: sum(map(size, halves))):
                yield from cut(np.sort(half))
        else:
            pairs = _pairs_of(table, outputs)
            sizes = a[table.pair_a[pairs]] + b[table.pair_b[pairs]]
            yield from _long_sum(table, outputs, pairs, sizes, budget, int(c[outputs[0]]))

    jobs = list(itertools.islice(cut(np.arange(len(c))), MAX_PIECES + 1))
    if sum(len(job.pieces) for job in jobs) > MAX_PIECES:
        raise TooFineError
    return jobs


def _long_sum(
    table: GroupedContraction, output: Ints, pairs: Ints, sizes: Ints, budget: int, written: int
) -> list[Job]:
    if written + sizes.max() > budget:
        return dense_jobs([pair_product(table, output[0], pair) for pair in pairs], budget)
    cut = [
        _grouped_piece(table, output, pairs[run], table.accumulate or run.start > 0)
        for run in runs(sizes, budget - written)
    ]
    return [Job(cut[0][0], [piece for _, piece in cut], table.accumulate)]


def _columns(table: GroupedContraction) -> Ints:
    """A label for each output, the same for those that are linked by tiles of B."""
    from scipy.sparse import coo_array, csgraph

    outputs = len(table.first) - 1
    links = (np.repeat(np.arange(outputs), np.diff(table.first)), table.pair_b + np.int64(outputs))
    shape = (outputs + len(table.b.offsets),) * 2
    graph = coo_array((np.ones(len(table.pair_b), bool), links), shape)
    labels: Ints = csgraph.connected_components(graph, directed=False)[1]
    return labels[:outputs]


def _pairs_of(table: GroupedContraction, outputs: Ints) -> Ints:
    return spread(table.first[outputs], table.first[outputs + 1] - table.first[outputs])[1]


def _grouped_piece(
    table: GroupedContraction, outputs: Ints, pairs: Ints, accumulate: bool
) -> tuple[Region, Piece]:
    used_a, pair_a = np.unique(table.pair_a[pairs], return_inverse=True)
    used_b, pair_b = np.unique(table.pair_b[pairs], return_inverse=True)
    a, there_a = _stacks(table.dtype, table.a, used_a)
    b, there_b = _stacks(table.dtype, table.b, used_b)
    c, there_c = _stacks(table.out_dtype, table.c, outputs)
    piece = replace(
        table,
        a=there_a,
        b=there_b,
        c=there_c,
        first=np.append(np.searchsorted(pairs, table.first[outputs]), len(pairs)),
        pair_a=pair_a.astype(np.int32),
        pair_b=pair_b.astype(np.int32),
        accumulate=accumulate,
        gathered=0,
        spans=(None, None),
    )
    return c, Piece(piece, (a, b))


def _stacks(dtype: DType, side: Matrices, used: NDArray[Any]) -> tuple[Region, Matrices]:
    extents = side.extents[used]
    part, there = region(dtype, extents, Placement(side.offsets[used], side.strides[used]))
    return part, Matrices(there.offsets, extents, there.strides)
