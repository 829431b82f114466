"""The terms of one statement, whose leaves are tensors and sparse entries, and their values."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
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
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.sparse import room, shares, tiled
from tilewise.sparse import values as dense
from tilewise.sparse.entries import Entries
from tilewise.sparse.points import Points
from tilewise.structure.blocks import UNUSED

Leaf: TypeAlias = Tensor | Entries
_Operand = TypeVar("_Operand")

ENTRY = -2  # the index that runs over the entries of a pattern


class Step(NamedTuple):
    """For ``explain``."""

    kernel: str
    indices: tuple[int, ...]
    entries: int
    flops: int


class Applied(NamedTuple):
    """A call of ``Entries.times_dense``, for a later statement to repeat."""

    entries: Entries
    factor: Tensor
    shared: Sequence[int]
    kept: Sequence[int]
    result: Tensor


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
    return tuple(BROADCAST if i == UNUSED else "p" if i == ENTRY else f"i{i}" for i in indices)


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
    def __init__(
        self, backend: Backend, scalars: Sequence[Any], extents: dict[int, int], left: Sequence[int]
    ) -> None:
        self.backend, self.scalars, self.extents = backend, list(scalars), extents
        self.left, self.result_bytes = set(left), 0
        self.leaves: list[Leaf] = []
        self.steps: list[Step] = []
        self.products: list[Applied] = []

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

    def expect_result(self, nbytes: int) -> None:
        """A step may well make the result, which ``memory_limit`` leaves out of account."""
        self.result_bytes = max(self.result_bytes, nbytes)
        room.expect_result(nbytes)

    def size(self, indices: Sequence[int]) -> int:
        return prod(self.extents[index] for index in indices)

    def spelled(self, term: Term) -> tuple[Form, list[Tensor], list[Any]]:
        """A form with every sum explicit, its operands and its scalars. Entries become tiles."""
        return self.spelled_with(term, self.tensor)

    def spelled_with(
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
        form, types, scalars = self.spelled_with(
            term, lambda leaf: (self.leaves[leaf.slot].dtype, len(leaf.labels))
        )
        return on_zeros(form, names_of(free(term)), types, scalars)

    def applied(
        self, entries: Entries, term: Term, shared: Sequence[int], kept: Sequence[int]
    ) -> Term:
        """``entries.times_dense`` of a term, in the entries' type."""
        others = [index for index in free(term) if index not in shared]
        indices = (*shared, *others)
        if self.left == {*kept, *others}:
            self.expect_result(self.size([*kept, *others]) * entries.dtype.itemsize)
        if self.size(others) > 1 and self.size(shared) and (spread := self.spread(term)):
            axis = indices.index(max(others, key=self.extents.__getitem__))
            factor = self.packed(term, indices, entries.dtype, (spread, axis))
            result = shares.times_slabs(entries, factor, axis, shared, kept)
        else:
            factor = self.packed(term, indices, entries.dtype)
            result = entries.times_dense(factor, shared, kept)
            self.products.append(Applied(entries, factor, shared, kept, result))
        self.note("sparse times dense", entries, 2 * self.size(others))
        return self.leaf(result, (*kept, *others))

    def packed(
        self,
        term: Term,
        indices: Sequence[int],
        dtype: DType,
        cut: tuple[Spread, int] | None = None,
    ) -> Tensor:
        """The value, dense and row-major over ``indices``; perhaps an operand itself.

        It is whole on each rank, unless it is ``cut`` along an axis into a slab for each.
        """
        form, tensors, scalars = self.spelled(term)
        is_bare = term.kind == "operand" and term.labels == tuple(indices)
        if is_bare and tensors[0].spread is None and dense.is_packed(tensors[0]):
            return dense.typed(tensors[0], dtype)
        shape = [self.extents[index] for index in indices]
        if cut is None:
            target = dense.blank(self.backend, shape, dtype, "a packed copy of a dense operand")
        else:
            target = shares.slabs(cut[0], self.backend, shape, cut[1], dtype)
        return evaluate(form, names_of(indices), tensors, scalars, target)[0]

    def spread(self, term: Term) -> Spread | None:
        leaves = (self.leaves[leaf.slot] for leaf in operands(term))
        return next((x.spread for x in leaves if isinstance(x, Tensor) and x.spread), None)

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

    def tensor(self, leaf: Term) -> Tensor:
        value = self.leaves[leaf.slot]
        if isinstance(value, Tensor):
            return value
        self.note("scatter into tiles", value, 0)
        return tiled.as_tiles(value)
