"""Lowers those parts of a statement that have sparse operands to sparse steps, from the leaves up.

A part that is zero wherever its sparse operands are becomes entries. Any other stays a graph, so a
product can still evaluate it at its own entries alone. What is left goes to the tiled planner.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from tilewise.ir.nodes import (
    Contract,
    Fold,
    Input,
    Mask,
    Node,
    Summing,
    contract,
    copy_as,
    is_op,
    is_product,
    summed_at,
    uncast,
    zero,
)
from tilewise.ir.program import Place, Program
from tilewise.ir.request import Packing, Request
from tilewise.runtime.fit import allowance
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import empty_beside_target, plain
from tilewise.storage.compressed import room, tiled
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.folds import folded
from tilewise.storage.compressed.formats import Format
from tilewise.storage.compressed.points import Points
from tilewise.storage.compressed.products import multiply
from tilewise.storage.compressed.sampling import points_of, sampled
from tilewise.storage.compressed.shares import require_same_leaves
from tilewise.storage.compressed.terms import Sparse, Terms
from tilewise.structure.blocks import UNUSED
from tilewise.structure.layout import Layout


class Listed(Packing):
    """What a lowering reads of compressed storage."""

    format: Format
    order: tuple[int, ...]  # of the axes in the keys
    magnitude: int  # the number of entries has so many bits

    def diagonal(self, vector: Tensor, ndim: int) -> Any:
        """A diagonal array in storage of this kind."""
        raise NotImplementedError


class Lowering:
    def __init__(
        self, request: Request, numbers: Sequence[complex], pack: Callable[[Format, Entries], Any]
    ) -> None:
        self.request, self.terms, self.pack = request, Terms(request, numbers), pack
        self.draft = self.terms.draft
        self._leaves: dict[Input, Input] = {}

    def program(self) -> Program:
        draft, terms, request = self.draft, self.terms, self.request
        statement, target = request.statement, request.target
        if any(spec.is_spread for spec in request.operands):
            draft.act("compare ranks", _require_same, *map(Place, range(len(request.operands))))
        value = self._simplified(statement.value)
        structures = [target, *(spec.structure for spec in request.operands)]
        format = next(own.format for own in structures if isinstance(own, Listed))
        if (sparse := terms.entries(value)) and (target is None or isinstance(target, Listed)):
            place = terms.extended(sparse, statement.free).place
            result = draft.act("as sparse", partial(self._packed, format), place)
        elif isinstance(target, Listed):
            tiles = draft.assign(self._root(value), empty_beside_target(draft, target.tiling))
            result = draft.act(
                "as sparse", lambda x: self.pack(format, tiled.from_tensor(x)), tiles
            )
        elif target is None and self._is_finished(value):
            result = draft.places[value.slot]  # type: ignore[attr-defined]
        else:
            result = draft.assign(self._root(value), draft.target)
        most, itemsize = terms.size(statement.free), statement.value.dtype.itemsize
        return draft.program(
            result, partial(_room, request.memory_limit, terms.result_bytes, most, itemsize)
        )

    def _packed(self, format: Format, entries: Entries) -> Any:
        axes = tuple(map(self.request.statement.free.index, entries.indices))
        return self.pack(format, Entries(entries.points, axes, entries.values))

    def _root(self, value: Node) -> Node:
        return copy_as(self.terms.tiled(value), value.dtype)

    def _is_finished(self, value: Node) -> bool:
        """Whether a sparse step has left the dense result just as it is wanted."""
        if not isinstance(value, Input) or value.labels != self.request.statement.free:
            return False
        return value.slot not in self.terms.layouts

    def _simplified(self, node: Node) -> Node:
        terms = self.terms
        if isinstance(node, Input):
            if node not in self._leaves:
                self._leaves[node] = self._operand(node)
            return self._leaves[node]
        if is_product(node):
            return self._product(node)
        node = node.with_args(
            [self._term(arg) if is_op(node, "add") else self._simplified(arg) for arg in node.args]
        )
        if isinstance(node, Mask) and (guide := terms.entries(node.guide)):
            return self._masked(node.args[0], guide)
        if isinstance(node, Fold):
            return self._fold(node)
        if node.args and (sparse := terms.entries(node.args[0])):
            if is_op(node, "conj") and node.dtype.kind != "c":
                return node.args[0]
            if is_op(node, "cast"):
                is_exact = isinstance(leaf := node.args[0], Input) and leaf.is_exact
                return terms.leaf(terms.typed(sparse, node.dtype), is_exact)
        return node if isinstance(node, Mask) or is_op(node, "recip") else self._elementwise(node)

    def _term(self, node: Node) -> Node:
        """A term's sign waits for the pass that adds it."""
        if is_op(node, "neg"):
            return node.with_args([self._term(node.args[0])])
        term, terms = self._simplified(node), self.terms
        # Tiles that hold a few scattered entries each would be far larger than the entries.
        layout = terms.layouts.get(leaf.slot) if isinstance(leaf := uncast(term), Input) else None
        if layout and layout.sparse and leaf.free and not isinstance(self.request.target, Layout):
            assert isinstance(leaf, Input)
            return terms.leaf(terms.typed(terms.listed(leaf), term.dtype), leaf.is_exact)
        return term

    def _operand(self, leaf: Input) -> Input:
        draft, own, labels = self.draft, self.draft.structure(leaf), leaf.labels
        if isinstance(own, Listed):
            place = draft.act("entries", lambda x: x.entries.labelled(labels), Place(leaf.slot))
            indices = tuple(dict.fromkeys(labels[n] for n in own.order if labels[n] != UNUSED))
            sparse = Sparse(place, indices, leaf.dtype, 2**own.magnitude * 0.75)
            return self.terms.leaf(sparse, leaf.is_exact)
        assert own is not None
        if isinstance(own, Packing):
            leaf, own = draft.moved(leaf, draft.act("expand", plain, Place(leaf.slot))), own.cover()
        self.terms.layouts[leaf.slot] = own
        return leaf

    def _elementwise(self, node: Node) -> Node:
        terms = self.terms
        if not terms.is_elementwise(node) or terms.at_zero(node) != 0:
            return node
        return terms.leaf(self._sampled(node), any(leaf.is_exact for leaf in node.inputs()))

    def _sampled(self, node: Node) -> Sparse:
        """An elementwise function of entries, wherever it may differ from its value at zero."""
        terms, like = self.terms, self.terms.entries(next(node.inputs()))
        assert like is not None
        return terms.entries(node) or sampled(terms, node, *terms.union(node), like)

    def _product(self, node: Node) -> Node:
        if number := self._over_values(node):
            return number
        factors, summed, waiting = [], list[int](), [node]
        while waiting:
            if is_product(part := waiting.pop()):
                summed += summed_at(part)
                waiting += reversed(part.args)
            else:
                factors.append(self._simplified(part))
        if any(map(self.terms.entries, factors)):
            return multiply(self.terms, factors, summed, node.dtype)
        product = contract(factors)
        if not summed:
            return self._elementwise(product)
        return self._fold(Contract(node.dtype, (product,), tuple(summed)))

    def _over_values(self, node: Node) -> Node | None:
        """The sum of a function of one operand that keeps zeros, taken over its values."""
        if node.free or len(leaves := set(node.inputs())) != 1 or not summed_at(node):
            return None
        inner, terms = contract(node.args), self.terms
        sparse = terms.entries(leaf := self._simplified(leaves.pop()))
        if not sparse or not terms.is_elementwise(inner := inner.with_inputs(lambda _: leaf)):
            return None
        if any(isinstance(part, Mask) for part in inner.walk()) or terms.at_zero(inner) != 0:
            return None
        entry = (self.draft.new_index("entry"),)
        values = self.draft.act("values", lambda entries: entries.values, sparse.place)
        vector = self.draft.read(values, leaf.dtype, entry)
        return contract([inner.with_inputs(lambda _: vector)], entry)

    def _fold(self, node: Summing) -> Node:
        terms, (arg,) = self.terms, node.args
        if not terms.is_elementwise(arg) or any(isinstance(part, Mask) for part in arg.walk()):
            return node
        op = node.op if isinstance(node, Fold) else "sum"
        if op == "largest" and not terms.size(node.summed):
            return zero(node.dtype)
        sparse, fill = self._sampled(arg), terms.at_zero(arg)
        fold = partial(folded, fill=fill, op="max" if op == "largest" else op, over=node.summed)
        kept = [index for index in sparse.indices if index not in node.summed]
        count = sparse.size if fill == 0 else terms.size(kept)
        return terms.leaf(terms.step("fold of runs", fold, [sparse], kept, count))

    def _masked(self, node: Node, mask: Sparse) -> Node:
        """Indices that only the node has are broadcast, as a tiled mask's are."""
        terms = self.terms
        if (own := terms.entries(node)) and set(own.indices) > set(mask.indices):
            points = self.draft.act("common points", _hits, own.place, mask.place)
            return terms.leaf(sampled(terms, node, points, own.indices, own.size, own))
        mask = terms.extended(mask, node.free)
        return terms.leaf(
            sampled(terms, node, points_of(terms, mask), mask.indices, mask.size, mask)
        )


def _hits(entries: Entries, mask: Entries) -> Points:
    return entries.points.joined(mask.points, entries.axes(mask.indices)).points or entries.points


def _require_same(*operands: Any) -> None:
    require_same_leaves([getattr(x, "entries", None) or getattr(x, "tensor", x) for x in operands])


def _room(
    limit: int | None, result_bytes: int, most: int, itemsize: int, operands: Sequence[Any]
) -> AbstractContextManager[None]:
    """A step may well make the result, which ``memory_limit`` leaves out of account."""
    if not operands:
        return nullcontext()
    counts = [x.entries.points.count for x in operands if isinstance(x.structure, Listed)]
    limit = allowance(operands[0].backend, limit)
    return room.Room(limit, max(result_bytes, min(max(counts, default=0), most) * itemsize))
