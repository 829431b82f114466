"""A term at some points alone: each operand is gathered there, and then the term is evaluated."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewise.notation.scope import Term
from tilewise.plan.slices import MAX_SLICES
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Tensor
from tilewise.sparse.forms import ENTRY, free, names_of
from tilewise.sparse.terms import Terms
from tilewise.storage.compressed import room, shares, tiled
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points

# Rows of dense operands that are gathered at a time, in bytes.
_GATHERED_ON_HOST, _GATHERED_ON_DEVICE = 8 << 20, 256 << 20
_COPIES = 3  # of them, at most, while they come from other ranks


def sampled(terms: Terms, term: Term, points: Points, indices: Sequence[int]) -> Entries:
    sampling, count = _Sampling(terms, points, indices), len(points)
    local = sampling.localised(term)
    values = dense.blank(terms.backend, (count,), terms.probe(term).dtype, "gather and map")
    step = sampling.entries_at_a_time()
    for start in range(0, count, step):
        window = slice(start, min(start + step, count))
        form, tensors, scalars = terms.spelled_with(local, partial(sampling.operand, window))
        evaluate(form, names_of([ENTRY]), tensors, scalars, dense.window_on(values, window))
        del tensors  # before the next are gathered
    result = Entries(points, tuple(indices), values)
    terms.note("gather and map", result, len(sampling.gatherers))
    return result


class _Sampling:
    def __init__(self, terms: Terms, points: Points, indices: Sequence[int]) -> None:
        self.terms, self.points, self.indices = terms, points, indices
        self.gatherers: dict[int, Callable[[slice], Tensor]] = {}  # by the slot of their leaf
        # What is gathered for each entry: in all, and of operands that have further indices.
        self.bytes_each = self.row_bytes_each = 0

    def localised(self, term: Term) -> Term:
        """The term with one index, over the entries, in place of all those of the points."""
        terms = self.terms
        if term.kind == "mask":
            form, tensors, scalars = terms.spelled(term)
            masked = evaluate(form, names_of(free(term)), tensors, scalars)[0]
            room.counted(masked, masked.layout.elements * masked.dtype.itemsize)
            term = terms.leaf(masked, free(term))
        if term.kind != "operand":
            return term._replace(parts=tuple(map(self.localised, term.parts)))
        shared = [index for index in free(term) if index in self.indices]
        if not shared:
            return term
        value, others = terms.leaves[term.slot], [i for i in free(term) if i not in shared]
        local = terms.leaf(value)._replace(labels=(ENTRY, *others))
        self.gatherers[local.slot] = self._gatherer(term, shared, others)
        nbytes = terms.size(others) * value.dtype.itemsize
        self.bytes_each += nbytes
        self.row_bytes_each += nbytes if others else 0
        return local

    def entries_at_a_time(self) -> int:
        budget = _GATHERED_ON_HOST if self.terms.backend.on_host else _GATHERED_ON_DEVICE
        step = budget // self.row_bytes_each if self.row_bytes_each else len(self.points)
        if (left := room.bytes_left()) is not None:
            fitting = left // max(_COPIES * self.bytes_each, 1)
            step = min(step, max(fitting, len(self.points) // MAX_SLICES))
        return max(step, 1)

    def operand(self, window: slice, leaf: Term) -> Tensor:
        gather = self.gatherers.get(leaf.slot)
        return self.terms.tensor(leaf) if gather is None else gather(window)

    def _gatherer(
        self, leaf: Term, shared: Sequence[int], others: Sequence[int]
    ) -> Callable[[slice], Tensor]:
        """What an operand holds for each of a window of points."""
        terms, points, value = self.terms, self.points, self.terms.leaves[leaf.slot]
        if not others and not leaf.summed and (isinstance(value, Entries) or value.layout.sparse):
            if isinstance(value, Tensor):
                value = tiled.from_tensor(value).labelled(leaf.labels)
            return partial(dense.window_on, value.at(points, self.indices))
        row, cut = [terms.extents[index] for index in others], None
        if len(points) < terms.size(shared) and all(row) and (spread := terms.spread(leaf)):
            shared, cut = sorted(shared, key=lambda index: -terms.extents[index]), (spread, 0)
        dtype = terms.probe(leaf).dtype if leaf.summed else value.dtype
        source = terms.packed(leaf, (*shared, *others), dtype, cut)
        picks = points.picks(tuple(map(self.indices.index, shared)))
        return partial(shares.gathered_from_slabs if cut else dense.gathered, source, picks, row)
