"""The terms of one statement, whose leaves are tensors and sparse entries, and their values."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tilewise.arrays import convert
from tilewise.compute.backend import Backend
from tilewise.compute.scope import overridden
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType
from tilewise.notation.form import BINDING, BROADCAST, SCALAR, Form, Names
from tilewise.notation.scope import Term, operands
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Tensor, allocate
from tilewise.sparse import tiled
from tilewise.sparse import values as dense
from tilewise.sparse.entries import Entries
from tilewise.sparse.points import Points
from tilewise.structure.blocks import UNUSED

Leaf: TypeAlias = Tensor | Entries
_Operand = TypeVar("_Operand")

# Rows of dense operands that are gathered at a time, in bytes.
_GATHERED_ON_HOST, _GATHERED_ON_DEVICE = 8 << 20, 256 << 20
_ENTRY = -2  # the index that runs over the entries of a pattern


class Step(NamedTuple):
    """For ``explain``."""

    kernel: str
    indices: tuple[int, ...]
    entries: int
    flops: int


def free(term: Term) -> tuple[int, ...]:
    """The indices of a term's value."""
    inner = term.labels or [index for part in term.parts for index in free(part)]
    return tuple(i for i in dict.fromkeys(inner) if i != UNUSED and i not in term.summed)


def walk(term: Term) -> Iterator[Term]:
    yield term
    for part in term.parts:
        yield from walk(part)


def cast(term: Term, dtype: DType) -> Term:
    return Term("cast", (term,), names=(dtype.name,))


def names_of(indices: Sequence[int]) -> Names:
    return tuple(BROADCAST if i == UNUSED else "p" if i == _ENTRY else f"i{i}" for i in indices)


def on_zeros(
    form: Form,
    left: Names,
    operands: Sequence[tuple[DType, int]],
    scalars: Sequence[Any],
    rank: int | None = None,
    dtype: DType | None = None,
) -> Any:
    """A statement's one value, if operands of these types and ranks were single zeros.

    That shows its type, its faults and its value off the pattern. ``rank`` is the target's.
    """
    # Numbers that are equal may differ in type or in the sign of a zero.
    spelling = repr([(type(number), number) for number in scalars])
    return _on_zeros(form, left, tuple(operands), tuple(scalars), spelling, rank, dtype)


@lru_cache(maxsize=1024)
def _on_zeros(
    form: Form,
    left: Names,
    operands: tuple[tuple[DType, int], ...],
    scalars: tuple[Any, ...],
    spelling: str,
    rank: int | None,
    dtype: DType | None,
) -> Any:
    host = get_backend("reference")
    zeros = [dense.uploaded(host, np.zeros((1,) * axes, own)) for own, axes in operands]
    layout = None if rank is None else dense.packed_layout((1,) * rank)
    with overridden({"recorder": None, "execution_space": None, "memory_limit": None}):
        return convert.to_numpy(evaluate(form, left, zeros, scalars, layout, dtype)[0]).flat[0]


class Terms:
    def __init__(self, backend: Backend, scalars: Sequence[Any], extents: dict[int, int]) -> None:
        self.backend, self.scalars, self.extents = backend, list(scalars), extents
        self.leaves: list[Leaf] = []
        self.steps: list[Step] = []

    def leaf(self, value: Leaf, labels: Sequence[int] = ()) -> Term:
        if isinstance(value, Entries) and not value.indices:
            value = tiled.as_dense(value)
        self.leaves.append(value)
        indices = value.indices if isinstance(value, Entries) else tuple(labels)
        return Term("operand", labels=indices, slot=len(self.leaves) - 1)

    def number(self, value: Any) -> Term:
        self.scalars.append(value)
        return Term("scalar", slot=len(self.scalars) - 1)

    def entries(self, term: Term) -> Entries | None:
        leaf = self.leaves[term.slot] if term.kind == "operand" else None
        return leaf if isinstance(leaf, Entries) else None

    def note(self, kernel: str, entries: Entries, flops_each: int = 1) -> None:
        count = len(entries.points)
        self.steps.append(Step(kernel, entries.indices, count, flops_each * count))

    def size(self, indices: Sequence[int]) -> int:
        return prod(self.extents[index] for index in indices)

    def spelled(self, term: Term) -> tuple[Form, list[Tensor], list[Any]]:
        """A form with every sum explicit, its operands and its scalars. Entries become tiles."""
        return self._spelled(term, self._tensor)

    def _spelled(
        self, term: Term, operand: Callable[[Term], _Operand]
    ) -> tuple[Form, list[_Operand], list[Any]]:
        tensors, scalars = [], []

        def spell(term: Term) -> Form:
            if term.kind == "scalar":
                scalars.append(self.scalars[term.slot])
                return SCALAR
            if term.kind == "operand":
                tensors.append(operand(term))
            parts, summed = tuple(map(spell, term.parts)), names_of(term.summed)
            if term.kind in BINDING:
                return Form(term.kind, parts, summed)
            form = Form(term.kind, parts, names_of(term.labels) or term.names)
            if term.kind in ("sum", "function"):  # which could otherwise look ambiguous
                form = Form("keep", (form,), names_of(free(term)))
            return Form("einsum", (form,), summed) if summed else form

        form = spell(term)
        # It refers to itself, and would hold the arrays until the next collection.
        spell = None  # type: ignore[assignment]
        return form, tensors, scalars

    def probe(self, term: Term) -> Any:
        """The term's value, as a NumPy scalar, if every operand were a single zero."""
        form, types, scalars = self._spelled(
            term, lambda leaf: (self.leaves[leaf.slot].dtype, len(leaf.labels))
        )
        return on_zeros(form, names_of(free(term)), types, scalars)

    def packed(self, term: Term, indices: Sequence[int], dtype: DType | None = None) -> Tensor:
        """The value, dense and row-major over ``indices``; perhaps an operand itself."""
        form, tensors, scalars = self.spelled(term)
        given = list(map(dense.whole, tensors))
        if term.kind == "operand" and term.labels == tuple(indices) and dense.is_packed(given[0]):
            return given[0] if dtype is None else dense.typed(given[0], dtype)
        layout = dense.packed_layout(tuple(self.extents[index] for index in indices))
        return evaluate(form, names_of(indices), given, scalars, layout, dtype)[0]

    def pattern(self, term: Term) -> tuple[Points, tuple[int, ...]] | None:
        """Where an elementwise function of entries alone may differ from its probe."""
        found = [self.entries(leaf) for leaf in operands(term)]
        leaves = [leaf for leaf in found if leaf is not None]
        if not leaves or len(leaves) < len(found) or any(part.summed for part in walk(term)):
            return None
        first = max(leaves, key=lambda leaf: len(leaf.indices))
        extents = {index: self.extents[index] for index in (*first.indices, *free(term))}
        union = None
        for leaf in leaves:
            points, own = leaf.points, leaf.indices
            if new := tuple(index for index in extents if index not in own):
                points = points.extended(tuple(extents[index] for index in new)).points or points
            points = points.permuted(tuple(map((own + new).index, extents))).points or points
            union = points if union is None else union.union(points)
        assert union is not None
        return union, tuple(extents)

    def sampled(self, term: Term, points: Points, indices: Sequence[int]) -> Entries:
        """The term at these points alone: each operand is gathered, and then the term evaluated."""
        rows: dict[int, Callable[[slice], Tensor]] = {}
        widths = [1]

        def localised(term: Term) -> Term:
            if term.kind == "mask":
                term = self.leaf(self._evaluated(term), free(term))
            if term.kind != "operand":
                return term._replace(parts=tuple(map(localised, term.parts)))
            shared = [index for index in free(term) if index in indices]
            if not shared:
                return term
            others = tuple(i for i in free(term) if i not in shared)
            local = self.leaf(self.leaves[term.slot])._replace(labels=(_ENTRY, *others))
            rows[local.slot] = self._rows(term, points, indices, shared, others)
            widths.append(self.size(others) * self.leaves[term.slot].dtype.itemsize * bool(others))
            return local

        local, count = localised(term), len(points)
        localised = None  # type: ignore[assignment]  # likewise
        budget = _GATHERED_ON_HOST if self.backend.on_host else _GATHERED_ON_DEVICE
        step = max(count if sum(widths) == 1 else budget // sum(widths), 1)
        dtype = self.probe(term).dtype
        values = allocate(self.backend, dense.packed_layout((count,)), dtype)

        def within(window: slice, leaf: Term) -> Tensor:
            return rows[leaf.slot](window) if leaf.slot in rows else dense.whole(self._tensor(leaf))

        for start in range(0, count, step):
            window = slice(start, min(start + step, count))
            form, tensors, scalars = self._spelled(local, partial(within, window))
            evaluate(form, names_of([_ENTRY]), tensors, scalars, _window(values, window))
        result = Entries(points, tuple(indices), values)
        self.note("gather and map", result, len(rows))
        return result

    def _rows(
        self,
        leaf: Term,
        points: Points,
        indices: Sequence[int],
        shared: Sequence[int],
        others: Sequence[int],
    ) -> Callable[[slice], Tensor]:
        """What an operand holds for each of a window of points."""
        value = self.leaves[leaf.slot]
        if not others and not leaf.summed and (isinstance(value, Entries) or value.layout.sparse):
            if isinstance(value, Tensor):
                value = tiled.from_tensor(value).labelled(leaf.labels)
            found = value.at(points, indices)
            return lambda window: _window(found, window)
        source = self.packed(leaf, (*shared, *others))
        picks, row = (
            points.picks(tuple(map(indices.index, shared))),
            source.layout.shape[len(shared) :],
        )
        return lambda window: dense.gathered(source, picks, row, window)

    def _evaluated(self, term: Term) -> Tensor:
        form, tensors, scalars = self.spelled(term)
        return evaluate(form, names_of(free(term)), tensors, scalars)[0]

    def _tensor(self, leaf: Term) -> Tensor:
        value = self.leaves[leaf.slot]
        if isinstance(value, Tensor):
            return value
        self.note("scatter into tiles", value, 0)
        return tiled.as_tiles(value)


def _window(vector: Tensor, window: slice) -> Tensor:
    length = window.stop - window.start
    return vector.viewed(dense.packed_layout((length,)), window.start, length)
