"""A term at some points alone: each operand is gathered there, and then the term is evaluated."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from tilewise.ir.nodes import Input, Mask, Node, copy_as
from tilewise.ir.program import Place
from tilewise.ir.statement import Statement
from tilewise.plan.slices import MAX_SLICES
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import room, shares
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points
from tilewise.storage.compressed.terms import Dense, Sparse, Terms, note, spread_of

# Rows of dense operands that are gathered at a time, in bytes.
_GATHERED_ON_HOST, _GATHERED_ON_DEVICE = 8 << 20, 256 << 20
_COPIES = 3  # of them, at most, while they come from other ranks


class _Gatherer(NamedTuple):
    """What an operand holds for each of a window of points."""

    gather: Callable[[slice], Tensor]
    bytes_each: int
    has_rows: bool  # whether it has further indices


def sampled(
    terms: Terms, node: Node, points: Place, indices: tuple[int, ...], count: float, like: Sparse
) -> Sparse:
    """``points`` are over ``indices``; ``like`` is any entries, which give the device."""
    draft = terms.draft
    entry = draft.new_index("entry")

    def localised(node: Node) -> Node:
        """With one index, over the entries, in place of all those of the points."""
        if isinstance(node, Mask):
            masked = draft.act("count", _counted, draft.update(terms.tiled(node), node.free))
            node = draft.read(masked, node.dtype, node.free)
        if not isinstance(node, Input):
            return node.with_args(list(map(localised, node.args)))
        if not set(node.free) & set(indices):
            return terms.tiled(node)
        others = [index for index in node.free if index not in indices]
        return draft.read(
            _gatherer(terms, node, points, indices, others), node.dtype, (entry, *others)
        )

    statement, places = draft.part(copy_as(localised(node), node.dtype), (entry,))
    run = partial(_sample, statement, indices)
    place = draft.act("gather and map", run, like.place, points, *places, takes_run=True)
    return Sparse(place, indices, node.dtype, count)


def _gatherer(
    terms: Terms, leaf: Input, points: Place, indices: Sequence[int], others: Sequence[int]
) -> Place:
    sparse, layout = terms.entries(leaf), terms.layouts.get(leaf.slot)
    if not others and (sparse or (layout and layout.sparse)):
        source = (sparse or terms.listed(leaf)).place
        return terms.draft.act("look up", partial(_looked_up, indices), points, source)
    shared = [index for index in leaf.free if index in indices]
    if any(spec.is_spread for spec in terms.draft.request.operands):
        shared.sort(key=lambda index: -terms.extents[index])
    value, places = terms.dense(leaf, (*shared, *others), leaf.dtype)
    rows = partial(_rows, value, tuple(map(indices.index, shared)))
    return terms.draft.act("pack rows", rows, points, *places, takes_run=True)


def _counted(masked: Tensor) -> Tensor:
    return room.counted(masked, masked.layout.elements * masked.dtype.itemsize)


def _looked_up(indices: Sequence[int], points: Points, source: Entries) -> _Gatherer:
    gather = partial(dense.window_on, source.at(points, indices))
    return _Gatherer(gather, source.dtype.itemsize, has_rows=False)


def _rows(
    value: Dense, axes: tuple[int, ...], run: Running, points: Points, *tensors: Tensor
) -> _Gatherer:
    row, spread = value.shape[len(axes) :], spread_of(tensors)
    is_cut = spread is not None and len(points) < prod(value.shape[: len(axes)]) and all(row)
    source = value.packed(run, tensors, (spread, 0) if spread and is_cut else None)
    gather = shares.gathered_from_slabs if is_cut else dense.gathered
    nbytes = prod(row) * source.dtype.itemsize
    return _Gatherer(partial(gather, source, points.picks(axes), row), nbytes, bool(row))


def _sample(
    statement: Statement,
    indices: tuple[int, ...],
    run: Running,
    like: Entries,
    points: Points,
    *sources: Tensor | _Gatherer,
) -> Entries:
    count, gatherers = len(points), [x for x in sources if isinstance(x, _Gatherer)]
    values = dense.blank(like.backend, (count,), statement.value.dtype, "gather and map")
    step = _entries_at_a_time(gatherers, count, like.backend.on_host)
    for start in range(0, count, step):
        window = slice(start, min(start + step, count))
        tensors = [x.gather(window) if isinstance(x, _Gatherer) else x for x in sources]
        evaluate(statement, (), tensors, run.numbers, dense.window_on(values, window))
        del tensors  # before the next are gathered
    result = Entries(points, indices, values)
    note(run, "gather and map", statement.names, result, len(gatherers))
    return result


def _entries_at_a_time(gatherers: Sequence[_Gatherer], count: int, on_host: bool) -> int:
    row_bytes = sum(x.bytes_each for x in gatherers if x.has_rows)
    step = (
        (_GATHERED_ON_HOST if on_host else _GATHERED_ON_DEVICE) // row_bytes if row_bytes else count
    )
    if (left := room.bytes_left()) is not None:
        fitting = left // max(_COPIES * sum(x.bytes_each for x in gatherers), 1)
        step = min(step, max(fitting, count // MAX_SLICES))
    return max(step, 1)


def points_of(terms: Terms, sparse: Sparse) -> Place:
    return terms.draft.act("points", lambda entries: entries.points, sparse.place)
