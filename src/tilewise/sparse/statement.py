"""Evaluates those parts of a statement that have sparse operands, from the leaves up.

A part that is zero wherever its sparse operands are becomes entries. Any other stays a term, so a
product can still evaluate it at its own entries alone. What is left goes to the tiled planner.
"""

from collections.abc import Sequence
from typing import Any

from tilewise.arrays.reductions import reduce
from tilewise.dtypes import DType, arithmetic_type, casts_same_kind, promote
from tilewise.errors import InvalidError
from tilewise.notation.form import Form, Names
from tilewise.notation.scope import Term, operands, resolve
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Tensor
from tilewise.sparse.forms import cast, free, names_of, on_zeros
from tilewise.sparse.terms import Leaf, Terms
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.folds import folded, measured
from tilewise.storage.compressed.products import multiply
from tilewise.storage.compressed.sampling import sampled
from tilewise.storage.compressed.shares import require_same_leaves
from tilewise.structure.blocks import UNUSED
from tilewise.tables.elementwise import ReduceOp
from tilewise.tensors import convert

_FOLDS: dict[str, ReduceOp] = {"total": "sum", "prod": "prod", "min": "min", "max": "max"}


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    if isinstance(leaf, Tensor):
        return leaf.layout.shape
    return leaf.points.extents(leaf.axes(range(len(leaf.indices))))


class Statement:
    """``left = form``, or a reduction. The indices of entries are the numbers of their axes."""

    def __init__(
        self,
        form: Form,
        left: Names,
        given: Sequence[Leaf],
        scalars: Sequence[Any],
        dtype: DType | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        """``dtype`` and ``shape`` are the target's, if it has them."""
        self.given, self.scalar_count, self._wanted = given, len(scalars), dtype
        types = [(leaf.dtype, len(shape_of(leaf))) for leaf in given]
        rank = None if shape is None else len(shape)
        # The tiled planner refuses what it would refuse of dense operands, and settles the type.
        self.dtype: DType = on_zeros(form, left, types, scalars, rank, dtype).dtype
        self._term, self.indices, self.names = resolve(form, left)
        for number, leaf in enumerate(given, 1):
            if leaf.backend is not given[0].backend:
                raise InvalidError(
                    f"operand {number} is on {leaf.backend.device}, but operand 1 is on "
                    f"{given[0].backend.device}; move one of them with to_device"
                )
        require_same_leaves(given)
        self.terms = Terms(given[0].backend, scalars, self._extents(shape), self.indices)

    def value(self) -> Term:
        """Entries over the left side's indices, or else a term for the tiled planner."""
        most = max(len(leaf.points) for leaf in self.given if isinstance(leaf, Entries))
        self.terms.expect_result(min(most, self.terms.size(self.indices)) * self.dtype.itemsize)
        term = self._simplified(self._term)
        if (entries := self.terms.entries(term)) is None:
            return term
        extents = {index: self.terms.extents[index] for index in self.indices}
        return self.terms.leaf(entries.extended(extents).typed(self.dtype))

    def finished(self, term: Term) -> Tensor | None:
        """The dense result, if a sparse step has left it just as it is wanted."""
        if term.kind != "operand" or (term.labels, term.summed) != (self.indices, ()):
            return None
        leaf = self.terms.leaves[term.slot]
        is_new = isinstance(leaf, Tensor) and all(leaf is not given for given in self.given)
        return leaf if isinstance(leaf, Tensor) and is_new and leaf.dtype == self.dtype else None

    def reduced(self, name: str) -> Any:
        term = self._term
        if name in ("dot", "inner"):
            first = Term("conj", term.parts[:1]) if name == "inner" else term.parts[0]
            factors = (cast(part, self.dtype) for part in (first, term.parts[1]))
            term = Term("product", tuple(factors), self.indices)
        elif name in ("sum", "prod"):
            if name == "sum" and not self.indices and term.kind == "product":
                term = term._replace(parts=tuple(self._widened(part) for part in term.parts))
            term = Term("total" if name == "sum" else "prod", (term,), self.indices)
        term = self._simplified(term)
        if not free(term):
            form, tensors, scalars = self.terms.spelled(term)
            return convert.to_numpy(evaluate(form, (), tensors, scalars)[0]).item()
        if found := self._filled(term):
            return measured(name, *found)
        form, tensors, scalars = self.terms.spelled(term)
        return reduce(name, Form("keep", (form,), names_of(free(term))), tensors, scalars)

    def _extents(self, shape: Sequence[int] | None) -> dict[int, int]:
        sides = [
            (f"operand {leaf.slot + 1}", leaf.labels, shape_of(self.given[leaf.slot]))
            for leaf in operands(self._term)
        ]
        sides += [] if shape is None else [("the target", self.indices, tuple(shape))]
        seen: dict[int, tuple[int, str]] = {}
        for side, labels, extents in sides:
            for index, extent in zip(labels, extents, strict=True):
                known, holder = seen.setdefault(index, (extent, side))
                if index != UNUSED and extent != known:
                    raise InvalidError(
                        f'index "{self.names[index]}" has extent {known} in {holder}, '
                        f"but {extent} in {side}"
                    )
        return {index: extent for index, (extent, _) in seen.items()}

    def _simplified(self, term: Term) -> Term:
        terms = self.terms
        if term.kind == "operand":
            return self._operand(term)
        if term.kind == "mask" and isinstance(mask := self.given[term.parts[1].slot], Entries):
            return self._masked(
                self._simplified(term.parts[0]), mask.labelled(term.parts[1].labels)
            )
        if term.kind == "total" and term.parts[0].kind == "product":
            inner = term.parts[0]._replace(parts=tuple(map(self._simplified, term.parts[0].parts)))
            # Only a sum in the product's own type can go inside it.
            if terms.probe(inner).dtype == terms.probe(term._replace(parts=(inner,))).dtype:
                return self._product(inner._replace(summed=inner.summed + term.summed))
            return self._fold(term._replace(parts=(self._product(inner),)))
        term = term._replace(parts=tuple(map(self._simplified, term.parts)))
        if term.kind in ("product", "einsum"):
            return self._product(term)
        return self._fold(term) if term.kind in _FOLDS else self._elementwise(term)

    def _operand(self, term: Term) -> Term:
        leaf = self.given[term.slot]
        if isinstance(leaf, Tensor):
            return self.terms.leaf(leaf, term.labels)._replace(summed=term.summed)
        entries = leaf.labelled(term.labels)
        if term.summed:
            entries = entries.typed(arithmetic_type(leaf.dtype)).summed(term.summed)
        return self.terms.leaf(entries)

    def _elementwise(self, term: Term) -> Term:
        if term.kind in ("minus", "inverse", "mask") or not self._is_of_entries(term):
            return term
        if self.terms.probe(term) != 0 or (pattern := self.terms.pattern(term)) is None:
            return term
        return self.terms.leaf(sampled(self.terms, term, *pattern))

    def _product(self, term: Term) -> Term:
        if not any(map(self.terms.entries, term.parts)):
            return self._elementwise(term)
        dtype = self.terms.probe(term).dtype
        if term.kind == "einsum" and self._wanted and casts_same_kind(dtype, self._wanted):
            wider = promote([dtype, self._wanted])
            dtype = wider if casts_same_kind(wider, self._wanted) else self._wanted
        return multiply(self.terms, term.parts, term.summed, arithmetic_type(dtype))

    def _fold(self, term: Term) -> Term:
        if not self._is_of_entries(term):
            return term
        dtype = arithmetic_type(self.terms.probe(term).dtype)
        if (found := self._filled(term.parts[0])) is None:
            return term
        entries, fill = found
        self.terms.note("fold of runs", entries)
        result = folded(entries.typed(dtype), dtype.type(fill), _FOLDS[term.kind], term.summed)
        return self.terms.leaf(result)

    def _masked(self, term: Term, mask: Entries) -> Term:
        """Indices that only the term has are broadcast, as a tiled mask's are."""
        if (entries := self.terms.entries(term)) and set(entries.indices) > set(mask.indices):
            hits = entries.points.joined(mask.points, entries.axes(mask.indices)).points
            return self.terms.leaf(
                sampled(self.terms, term, hits or entries.points, entries.indices)
            )
        mask = mask.extended({index: self.terms.extents[index] for index in free(term)})
        return self.terms.leaf(sampled(self.terms, term, mask.points, mask.indices))

    def _filled(self, term: Term) -> tuple[Entries, Any] | None:
        """An elementwise function of entries as entries, and its value everywhere else."""
        if (entries := self.terms.entries(term)) is not None:
            return entries, entries.dtype.type(0)
        pattern = self.terms.pattern(term)
        return pattern and (sampled(self.terms, term, *pattern), self.terms.probe(term))

    def _is_of_entries(self, term: Term) -> bool:
        leaves = list(operands(term))
        return bool(leaves) and all(map(self.terms.entries, leaves))

    def _widened(self, factor: Term) -> Term:
        return cast(factor, self.dtype) if self.dtype.kind in "iu" else factor
