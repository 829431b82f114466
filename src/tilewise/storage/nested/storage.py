"""The storage of a nested array, and views of its elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.selection import get_backend
from tilewise.errors import InvalidError, within_limits
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Fold, Input, Node, copy_as, summed_at, widened
from tilewise.ir.program import Place, Program
from tilewise.ir.request import Packing, Request
from tilewise.runtime.tensor import Tensor, Value, held_boxes
from tilewise.storage.base import Storage, plain
from tilewise.storage.nested.indices import inner_axes
from tilewise.storage.nested.inference import Inference
from tilewise.storage.nested.shapes import Shapes, regridded
from tilewise.structure.axis import MAX_EXTENT, Axis, Tiling, bounds_of, default_tiling
from tilewise.structure.layout import Layout, empty_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.storage_views import AsDense, Stored
from tilewise.structure.views import Selected, View
from tilewise.tensors import convert
from tilewise.tensors.stores import conformed, through


@dataclass(frozen=True, eq=False)
class Elements(Packing):
    layout: Layout  # with one tile for each element that is not empty, and no other
    shapes: Shapes | None  # None for a result that is yet to get them

    precedence = 90

    @property
    def tiling(self) -> Tiling:
        return self.layout.tiling[: self.shapes.outer] if self.shapes else ()

    @property
    def inner_rank(self) -> int | None:
        return self.shapes.inner if self.shapes else None

    def lower(self, request: Request) -> Program:
        return _Lowering(request).program()


# As the target of a statement, it asks for a new nested array.
NEW_NESTED = Elements(empty_layout(()), None)


class Nested(Storage):
    kind, is_transparent = "nested", True

    def __init__(self, tensor: Tensor, shapes: Shapes) -> None:
        super().__init__(Elements(tensor.layout, shapes), tensor)
        self.shapes = shapes

    @property
    def variables(self) -> dict[int, Any] | None:  # type: ignore[override]
        return (self.tensor.base or self.tensor).variables

    @property
    def stored_tiles(self) -> int:
        return self.shapes.pattern.elements

    def expanded(self) -> Tensor:
        raise InvalidError(
            'this needs a plain array, not a nested one; index a nested array as in T["i,j;a,b"], '
            "or take an element, as in T[0, 1]"
        )

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        return Nested(copy(self.tensor), self.shapes)

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        if any(len(tiles) != 1 for tiles in chosen):
            return self.expanded()
        return self.element(tuple(tiles[0] for tiles in chosen))

    def keeps(self, view: View) -> bool:
        return True

    def viewed(self, view: View) -> Tensor:
        picks = view.picks if isinstance(view, Selected) else (None,)
        position = tuple(pick for pick in picks if isinstance(pick, int))
        return self.element(position) if len(position) == len(picks) else self.expanded()

    def replaced(self, view: View, part: Storage | Tensor) -> Storage:
        convert.write(self.viewed(view), plain(part))
        return self

    def element(self, position: tuple[int, ...]) -> Tensor:
        shape = self.shapes.at(position)
        if shape is None:
            raise InvalidError(f"this nested array has no element at {position}")
        axes = self.tensor.layout.tiling[len(position) :]
        starts = [
            int(bounds_of(a)[a.sizes.index(n)]) if n else 0
            for a, n in zip(axes, shape, strict=True)
        ]
        spans = (range(start, start + n) for start, n in zip(starts, shape, strict=True))
        return through(through(self.tensor, Selected((*position, *spans))), AsDense())

    @within_limits("to_numpy")
    def to_numpy(self) -> NDArray[Any]:
        """An array of objects: NumPy arrays, and None where there is no element."""
        result, outer = np.full(self.shapes.shape, None, object), self.shapes.outer
        for row in self.shapes.table().tolist():
            if 0 in row[outer:]:
                result[tuple(row[:outer])] = np.zeros(row[outer:], self.dtype)
        whole = convert.redistributed(self.tensor, None)
        for corner, tile in held_boxes(whole, whole.layout.blocks.locate(whole.layout.tiles())):
            result[corner[:outer]] = tile[(0,) * outer + (...,)]
        return result

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        layout = regridded(self.tensor.layout, self.shapes.layout().tiling[self.shapes.outer :])
        table = convert.uploaded(get_backend("cpu"), self.shapes.table())
        return {"outer": self.shapes.outer}, {"values": self.tensor.viewed(layout), "shapes": table}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Storage:
        fault = InvalidError("the shapes of a nested array's elements do not fit its values")
        outer = facts.get("outer")
        if not {"values", "shapes"} <= tensors.keys() or type(outer) is not int:
            raise fault
        values, table = tensors["values"], convert.to_numpy(tensors["shapes"])
        whole = values.layout.shape
        if table.dtype != np.int64 or table.shape[1:] != (len(whole),):
            raise fault
        if not 0 <= outer <= len(whole) or (table < 0).any() or (table > MAX_EXTENT).any():
            raise fault
        if (table[:, :outer] >= whole[:outer]).any():
            raise fault
        shapes = Shapes.listed(table, whole[:outer])
        layout = shapes.layout()
        if len(np.unique(table[:, :outer], axis=0)) < len(table) or layout.shape != whole:
            raise fault
        return Nested(conformed(values, layout), shapes)


def _shapes_of(structure: object) -> Shapes | None:
    return structure.shapes if isinstance(structure, Elements) else None


class _Lowering:
    def __init__(self, request: Request) -> None:
        self.request, self.draft = request, Draft(request)
        self.shapes = [_shapes_of(spec.structure) for spec in request.operands]
        self.old = _shapes_of(request.target)
        self.extents, self.inner = inner_axes(request, self.shapes, self.old)
        self.inference = Inference(self.draft, self.shapes, self.extents, self.inner)

    def program(self) -> Program:
        draft, statement = self.draft, self.request.statement
        root = statement.value
        is_ragged = statement.reduces and self.inner.keys() & summed_at(root)
        if is_ragged and isinstance(root, Fold) and root.op != "largest":
            return draft.program(self._folded(root))
        value, found = self.inference.visit(root)
        if statement.outer is not None:
            return draft.program(self._elements(value, found, statement.free, self.old))
        result = draft.assign(value.with_inputs(self._flat), draft.target)
        if draft.target is None and not statement.reduces:
            result = draft.act("retile", partial(_retiled, self._plain_tiling()), result)
        return draft.program(result)

    def _folded(self, root: Fold) -> Place:
        """The tiles of other extents are not elements, so they must not count as zeros."""
        draft, free = self.draft, sorted(root.summed, key=self.inner.__contains__)
        elements = self._elements(*self.inference.visit(root.args[0]), free, None)
        stored = draft.act("stored values", lambda x: through(x.tensor, Stored()), elements)
        each = (draft.new_index("element"),)
        return draft.assign(
            Fold(root.dtype, (draft.read(stored, root.dtype, each),), each, root.op), None
        )

    def _elements(
        self, value: Node, found: Pattern, free: Sequence[int], old: Shapes | None
    ) -> Place:
        draft, inner = self.draft, [index for index in free if index in self.inner]
        outer = [index for index in free if index not in inner]
        if lacking := [index for index in inner if index not in value.free]:
            # The right side is broadcast to the target's own extents.
            assert old is not None
            own = old.pattern.project(map(free.index, (*outer, *lacking)))[0]
            found = found.join(replace(own, indices=(*outer, *lacking)))[0]
            value = copy_as(self.inference.masked(widened(value), found), value.dtype)
        shapes = Shapes.of(found.arranged(self.inference.shape(free)), len(outer))
        axes = tuple(self.inner[index] for index in inner)
        layout = shapes.layout(axes)
        target: Place | Layout = layout
        pack, given = partial(_packed, shapes, layout), []
        if old == shapes and isinstance(self.request.target, Elements):
            given = [draft.target_place]
            target = Place(given[0].register, regridded(self.request.target.layout, axes))
        gain = float(self.request.screened)
        return draft.act(
            "as nested",
            pack,
            draft.update(value.with_inputs(self._flat), free, target, gain),
            *given,
        )

    def _flat(self, leaf: Input) -> Input:
        """A nested operand as its tensor, on the statement's inner axes."""
        own = self.draft.structure(leaf)
        if not isinstance(own, Elements):
            return leaf
        labels = leaf.labels[len(own.tiling) :]
        axes = tuple(self.inner.get(i) or Axis([self.extents[i]]) for i in labels)
        return self.draft.moved(leaf, Place(leaf.slot, regridded(own.layout, axes)))

    def _plain_tiling(self) -> Tiling:
        """A plain operand's tiles where there are some, since the nested ones' have edge 1."""
        statement = self.request.statement
        usual = default_tiling(tuple(self.extents[index] for index in statement.free), True)
        axes = dict(zip(statement.free, usual, strict=True))
        for leaf in reversed(list(statement.value.inputs())):
            if isinstance(layout := self.draft.structure(leaf), Layout):
                axes.update(zip(leaf.labels, layout.tiling, strict=True))
        return tuple(axes[index] for index in statement.free)


def _packed(shapes: Shapes, layout: Layout, result: Tensor, old: Nested | None = None) -> Nested:
    if old is not None and (result.base or result) is (old.tensor.base or old.tensor):
        return old
    return Nested(conformed(result, layout), shapes)


def _retiled(tiling: Tiling, result: Value) -> Tensor:
    tensor = plain(result)
    sparse = not tensor.layout.blocks.pattern.is_full and bool(tiling)
    return convert.converted(tensor, tiling=tiling, sparse=sparse)
