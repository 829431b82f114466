"""Constructors that put tables in their simplest form: axes sorted and fused, boxes joined."""

from collections.abc import Iterable, Sequence

import numpy as np

from tilewise.dtypes import DType
from tilewise.tables.contract import Contraction, Dim
from tilewise.tables.elementwise import Ints, Map, Placement, ReduceOp, Reduction
from tilewise.tables.program import Program


def make_map(program: Program, extents: Ints, out: Placement, inputs: Sequence[Placement]) -> Map:
    """A map over boxes of any rank, with their axes in any order."""
    offsets, strides = _stack([out, *inputs])
    extents, strides = _simplify_axes(extents, strides, lead=0, least=1)
    if extents.shape[1] == 1 and len(extents) > 1:
        order = np.argsort(offsets[0], kind="stable")
        extents, offsets, strides, _ = _join_runs(
            extents[order], offsets[:, order], strides[:, order], np.zeros(len(order), np.int64)
        )
    out, *rest = _unstack(offsets, strides)
    return Map(program, extents, out, tuple(rest))


def make_reduction(
    op: ReduceOp,
    program: Program,
    extents: Ints,
    out: Placement,
    inputs: Sequence[Placement],
    kept: int,
) -> Reduction:
    """A reduction over all but the first ``kept`` axes, grouping boxes by output offset."""
    order = np.argsort(out.offsets, kind="stable")
    extents = extents[order]
    offsets, strides = _stack([place.take(order) for place in (out, *inputs)])
    # Reading dominates, so the input that moves along the most axes decides their order.
    lead = 1 + int(np.count_nonzero(strides[1:], axis=(1, 2)).argmax()) if inputs else 0
    outer = _simplify_axes(extents[:, :kept], strides[:, :, :kept], lead, least=0)
    inner = _simplify_axes(extents[:, kept:], strides[:, :, kept:], lead, least=1)
    kept = outer[0].shape[1]
    extents = np.concatenate([outer[0], inner[0]], axis=1)
    strides = np.concatenate([outer[1], inner[1]], axis=2)
    groups = np.cumsum(np.diff(offsets[0], prepend=offsets[0, 0]) != 0)
    if extents.shape[1] == 1:
        extents, offsets, strides, groups = _join_runs(extents, offsets, strides, groups)
    first = np.searchsorted(groups, np.arange(groups[-1] + 2))
    out, *rest = _unstack(offsets, strides)
    return Reduction(program, extents, out, tuple(rest), op, kept, first)


def make_contraction(
    dtype: DType,
    groups: Sequence[Iterable[Dim]],
    offsets: tuple[int, int, int] = (0, 0, 0),
    *,
    conj_a: bool = False,
    conj_b: bool = False,
    accumulate: bool = False,
    rounds: bool = False,
) -> Contraction:
    """A contraction from its batch, m, n and k indices, each group in any order."""
    batch, m, n, k = (
        _fuse_dims(sorted(dims, key=lambda dim: -abs(dim.a if summed else dim.c)))
        for dims, summed in zip(groups, (False, False, False, True), strict=True)
    )
    return Contraction(dtype, conj_a, conj_b, accumulate, batch, m, n, k, offsets, rounds)


def fuse_axes(extents: Ints, strides: Ints) -> Ints | None:
    """The stride of all axes taken as one, slowest first, or None if some box has no such stride.

    ``extents`` is (boxes, rank) and ``strides`` is (..., boxes, rank).
    """
    if not extents.shape[1]:
        return np.zeros(strides.shape[:-1], np.int64)
    size, fused = extents[:, -1], strides[..., -1]
    for axis in reversed(range(extents.shape[1] - 1)):
        if (wider := _fused(extents[:, axis], strides[..., axis], size, fused)) is None:
            return None
        size, fused = size * extents[:, axis], wider
    return fused


def _fused(outer: Ints, outer_stride: Ints, inner: Ints, inner_stride: Ints) -> Ints | None:
    """The stride of two axes taken as one, if every box has such a stride."""
    moves = inner > 1
    if np.count_nonzero((outer_stride != inner_stride * inner) & (moves & (outer > 1))):
        return None
    return np.where(moves, inner_stride, outer_stride * (outer > 1))


def _fuse_dims(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    fused: list[Dim] = []
    for dim in dims:
        if dim.extent == 1:
            continue
        if fused and fused[-1][1:] == tuple(stride * dim.extent for stride in dim[1:]):
            fused[-1] = dim._replace(extent=fused[-1].extent * dim.extent)
        else:
            fused.append(dim)
    return tuple(fused)


def _stack(places: Sequence[Placement]) -> tuple[Ints, Ints]:
    return np.array([p.offsets for p in places]), np.array([p.strides for p in places])


def _unstack(offsets: Ints, strides: Ints) -> list[Placement]:
    return [
        Placement(np.ascontiguousarray(offset), np.ascontiguousarray(stride))
        for offset, stride in zip(offsets, strides, strict=True)
    ]


def _simplify_axes(extents: Ints, strides: Ints, lead: int, least: int) -> tuple[Ints, Ints]:
    """Drop unit axes, sort the others by operand ``lead``, and fuse what every box allows."""
    weight, most = abs(strides[lead]).sum(axis=0).tolist(), extents.max(0, initial=0).tolist()
    axes = sorted((a for a, extent in enumerate(most) if extent > 1), key=lambda a: -weight[a])
    columns: list[tuple[Ints, Ints]] = []
    for axis in axes:
        extent, stride = extents[:, axis], strides[:, :, axis]
        if columns:
            outer_extent, outer_stride = columns[-1]
            fused = _fused(outer_extent, outer_stride, extent, stride)
            if fused is not None:
                columns[-1] = (outer_extent * extent, fused)
                continue
        columns.append((extent, stride))
    if not columns:
        return (
            np.ones((len(extents), least), np.int64),
            np.zeros((*strides.shape[:2], least), np.int64),
        )
    new_extents = np.empty((len(extents), len(columns)), np.int64)
    new_strides = np.empty((*strides.shape[:2], len(columns)), np.int64)
    for axis, column in enumerate(columns):
        new_extents[:, axis], new_strides[:, :, axis] = column
    # A stride along a unit extent is never used: borrowing that of a longer box keeps tables even.
    longest = new_strides[:, new_extents.argmax(axis=0), np.arange(len(columns))]
    return new_extents, np.where(new_extents == 1, longest[:, None, :], new_strides)


def _join_runs(
    extents: Ints, offsets: Ints, strides: Ints, groups: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Join rank-1 boxes of one group where each goes on, in every operand, from the one before."""
    length, step = extents[:, 0], strides[:, :, 0]
    goes_on = (offsets[:, 1:] == (offsets + length * step)[:, :-1]) & (step[:, 1:] == step[:, :-1])
    starts = np.flatnonzero(np.append(True, ~goes_on.all(axis=0) | (groups[1:] != groups[:-1])))
    joined = np.add.reduceat(length, starts)[:, None]
    return joined, offsets[:, starts], strides[:, starts], groups[starts]
