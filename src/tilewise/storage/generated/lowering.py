"""Lowers a statement with generated operands to one plain statement for each slab.

A term that sums over a generated operand's index is evaluated first, into a tensor of its own. So
the target is written once, at the end, and a function that raises leaves it as it was.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tilewise.compute.scope import overridden
from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import (
    Fold,
    Input,
    Mask,
    Node,
    copy_as,
    is_multilinear,
    summed_at,
    vanishes_with,
)
from tilewise.ir.program import Place, Program
from tilewise.ir.request import Packing, Request, cover_of
from tilewise.passes.folds import merged
from tilewise.passes.regions import needed_parts
from tilewise.plan.norms import Norms
from tilewise.plan.screen import Screen
from tilewise.plan.statement import Bound, analyse
from tilewise.runtime.measure import tile_norms
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Tensor, Value, allocate_like
from tilewise.storage.base import Storage, plain
from tilewise.storage.generated.slabs import Use, Window, cut
from tilewise.structure.axis import Axis
from tilewise.structure.layout import Layout, dense_layout, packed_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import Rule
from tilewise.structure.views import Selected, window_of
from tilewise.tensors import convert
from tilewise.tensors.assembly import Piece, assembled
from tilewise.tensors.stores import through

Box: TypeAlias = tuple[range, ...]
_Wanted: TypeAlias = dict[Input, Pattern]  # over each operand's own axes


@dataclass(frozen=True, eq=False)
class Slabbed(Packing):
    layout: Layout  # of the tiles that can be other than zero
    whole: frozenset[int]  # the axes that slabs do not cut
    slab_bytes: int | None
    default_limit: int  # in place of ``memory_limit``; all ranks have agreed on it
    has_bounds: bool

    precedence = 60

    @property
    def sparse(self) -> bool:
        return self.layout.sparse

    @property
    def rule(self) -> Rule | None:
        return self.layout.rule

    def lower(self, request: Request) -> Program:
        if isinstance(request.target, Slabbed):
            raise InvalidError("a generated array cannot be assigned to")
        return _Lowering(request).program()


class Source(Storage):
    """What a program needs of generated storage."""

    borrow: Callable[[Box, Pattern | None], Tensor]
    bounds: Norms | None


class _Lowering:
    def __init__(self, request: Request) -> None:
        self.request, self.draft, self.extents = request, Draft(request), request.extents()
        leaves = dict.fromkeys(request.statement.value.inputs())
        self.packings = {
            x: own for x in leaves if isinstance(own := self.draft.structure(x), Slabbed)
        }
        is_screened = request.screened and any(x.has_bounds for x in self.packings.values())
        has_zeros = sum(spec.structure.sparse for spec in request.operands) and len(leaves) > 1
        self.wanted: _Wanted = {}
        if has_zeros or is_screened:
            bound = _bound(request, list(leaves))
            self.wanted = _needed(bound, list(leaves), self.packings)
        if is_screened:
            operands = (Place(leaf.slot) for leaf in leaves)
            choose = partial(_screened, bound, list(leaves), self.packings)
            self.wanted_at = self.draft.act("screen", choose, *operands, takes_run=True)
        else:
            self.wanted_at = self.draft.act("needed tiles", self.wanted.copy)

    def program(self) -> Program:
        draft, root, free = self.draft, self.request.statement.value, self.request.statement.free
        value = self._lowered(root)
        if not self._uses(value):
            return draft.finish(value)
        own = [index for index in free if index in value.free]
        result = self._evaluated(value, own)
        if draft.target is None:
            return draft.program(draft.places[result.slot])
        # The target's own values may be in it, so nothing more is left out.
        return draft.program(draft.assign(copy_as(result, root.dtype), draft.target, gain=0))

    def _lowered(self, node: Node) -> Node:
        """Such that each index of a generated operand is free, or reduced where slabs add up."""
        if isinstance(node, Mask) and node.guide in self.packings:
            guide = self.draft.guide(self.packings[node.guide].layout, node.guide.labels)
            node = node.with_args([node.args[0], guide])
        return node.with_args(
            [
                (self._lowered if is_multilinear(node) and is_multilinear(x) else self._term)(x)
                for x in node.args
            ]
        )

    def _term(self, node: Node) -> Node:
        """Such that each index of a generated operand is free."""
        node = self._lowered(node)
        indices = {label for leaf in self._uses(node) for label in leaf.labels}
        is_summed = any(indices.intersection(summed_at(part)) for part in node.walk())
        return self._evaluated(node, node.free) if is_summed else node

    def _evaluated(self, node: Node, free: Sequence[int]) -> Input:
        draft, uses, given = self.draft, self._uses(node), self.request.memory_limit
        limit = min(self.packings[leaf].default_limit for leaf in uses) if given is None else given
        slabs = cut(list(map(self._use, uses)), free, limit)
        op = "sum" if not isinstance(node, Fold) else "max" if node.op == "largest" else node.op
        boxes, parts, spare = [], [], max(slabs.spare_bytes, 1)
        windows = slabs.windows(free, list(map(self._use, self._factors(node))))
        for box, group in itertools.groupby(windows, partial(self._box, free)):
            total = None
            for window in group:
                term = node.with_inputs(partial(self._cropped, window, len(uses) == 1))
                if total is not None:
                    term = merged(op, [draft.read(total, node.dtype, free), term])
                total = draft.update(copy_as(term, node.dtype), free, total, memory_limit=spare)
            assert total is not None
            boxes.append(box)
            parts.append(total)
        if slabs.axes.keys() & free:
            axes = [slabs.axes.get(index) for index in free]
            parts = [draft.act("assemble", partial(_assembled, axes, boxes), *parts)]
        return draft.read(parts[0], node.dtype, free)

    def _cropped(self, window: Window, is_alone: bool, leaf: Input) -> Input:
        draft, box = self.draft, self._box(leaf.labels, window)
        if leaf in self.packings:
            make, source = partial(_slab, leaf, box, is_alone), Place(leaf.slot)
            return draft.moved(
                leaf, draft.act("generate", make, source, self.wanted_at, takes_run=True)
            )
        if not window.keys() & leaf.labels:
            return leaf
        crop = partial(_picked, Selected(box))
        return draft.moved(leaf, draft.act("crop", crop, draft.places[leaf.slot]))

    def _box(self, labels: Iterable[int], window: Window) -> Box:
        return tuple(window.get(label, range(self.extents.get(label, 1))) for label in labels)

    def _uses(self, node: Node) -> list[Input]:
        return [leaf for leaf in node.inputs() if leaf in self.packings]

    def _use(self, leaf: Input) -> Use:
        own, wanted = self.packings[leaf], self.wanted.get(leaf)
        layout = own.layout if wanted is None else sparse_layout(own.tiling, wanted)
        return Use(layout, leaf.labels, leaf.dtype.itemsize, own.whole, own.slab_bytes)

    def _factors(self, node: Node) -> list[Input]:
        """The generated operands whose absent tiles make the whole node zero."""
        if isinstance(node, Input):
            return self._uses(node)
        return [leaf for arg in node.args if vanishes_with(node) for leaf in self._factors(arg)]


def _bound(request: Request, leaves: Sequence[Input]) -> Bound:
    """The statement as if all its operands were plain, with one for each different leaf."""
    statement, extents, slots = (
        request.statement,
        request.extents(),
        {x: n for n, x in enumerate(leaves)},
    )
    value = statement.value.with_inputs(lambda leaf: replace(leaf, slot=slots[leaf]))
    specs = (request.operands[leaf.slot] for leaf in leaves)
    operands = tuple(spec._replace(structure=cover_of(spec.structure)) for spec in specs)
    like = dense_layout(tuple(Axis([extents[index]]) for index in statement.free))
    return analyse(Request(replace(statement, value=value), operands, like))


def _needed(bound: Bound, leaves: Sequence[Input], generated: Iterable[Input]) -> _Wanted:
    """Of those operands of which some tiles are not needed."""
    slots = {1 + leaves.index(x): x for x in generated if x.labels == x.free}
    wanted = {}
    for slot, part in needed_parts(bound.value, set(slots)).items():
        leaf, layout = slots[slot], bound.request.operands[slot - 1].layout
        if part.elements < layout.elements:
            own = part.arranged(dict(zip(leaf.labels, layout.shape, strict=True)))
            wanted[leaf] = sparse_layout(layout.tiling, own).blocks.pattern
    return wanted


def _screened(
    bound: Bound, leaves: Sequence[Input], generated: Iterable[Input], run: Running, *values: Value
) -> _Wanted:
    def norms(number: int) -> Norms:
        if not isinstance(value := values[number], Source):
            return tile_norms(plain(value))
        tiles = value.structure.layout.tiles()
        return value.bounds or Norms(tiles, np.full(len(tiles), np.inf))

    left = Screen(bound)(run.options.threshold, run.numbers, norms)
    run.error += left.error
    return _needed(left.statement, leaves, generated)


def _slab(
    leaf: Input, box: Box, is_alone: bool, run: Running, source: Source, wanted: _Wanted
) -> Tensor:
    if (rehearsal := run.options.rehearsal) is not None and not rehearsal.is_live:
        layout = source.structure.layout
        layout = sparse_layout(layout.tiling, wanted[leaf]) if leaf in wanted else layout
        own = packed_layout(window_of(layout, Selected(box)).layout)
        return allocate_like(source.tensor, own, source.dtype)
    # What the function's own statements left out would be in no bound.
    with overridden({"threshold": 0.0}):
        slab = source.borrow(box, wanted.get(leaf))
    return slab if is_alone else convert.converted(slab)


def _picked(view: Selected, value: Storage | Tensor) -> Value:
    return through(value, view) if isinstance(value, Tensor) else value.viewed(view)


def _assembled(axes: Sequence[Axis | None], boxes: Sequence[Box], *parts: Value) -> Tensor:
    pieces = [Piece(box, plain(part)) for box, part in zip(boxes, parts, strict=True)]
    first = pieces[0].tensor.layout
    tiling = tuple(
        own if axis is None else axis for axis, own in zip(axes, first.tiling, strict=True)
    )
    return assembled(tiling, pieces, first.rule)
