"""The terms of one statement, whose leaves are tensors and sparse entries, and their values."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewise.compute.backend import Backend
from tilewise.dtypes import DType, sum_type
from tilewise.notation.form import BINDING, Form
from tilewise.notation.scope import Term, operands
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.sparse.forms import cast, free, names_of, on_zeros, spelled_form, walk
from tilewise.storage.compressed import room, shares, tiled
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points

Leaf: TypeAlias = Tensor | Entries
_Operand = TypeVar("_Operand")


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
        return spelled_form(self._with_own_sums(term), operand, self.scalars)

    def _with_own_sums(self, term: Term) -> Term:
        """Implicit sums as explicit ones, which like them run in their own type whatever the
        target's is. An explicit sum widens integers, so those are narrowed again."""
        parts = tuple(map(self._with_own_sums, term.parts))
        if term.kind in BINDING or not term.summed:
            return term._replace(parts=parts)
        dtype = self.probe(term).dtype
        if (wide := sum_type(dtype)) != dtype and term.kind == "product":
            parts = tuple(cast(part, wide) for part in parts)
        total = Term("total", (term._replace(parts=parts, summed=()),), term.summed)
        return total if wide == dtype else cast(total, dtype)

    def probe(self, term: Term) -> Any:
        """The term's value, as a NumPy scalar, if every operand were a single zero."""
        form, types, scalars = spelled_form(
            term, lambda leaf: (self.leaves[leaf.slot].dtype, len(leaf.labels)), self.scalars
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
