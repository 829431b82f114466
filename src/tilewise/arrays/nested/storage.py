"""The storage of a nested array, and views of its elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.nested.shapes import Shapes, regridded
from tilewise.arrays.storage import Storage
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import Names
from tilewise.runtime.explain import Explanation
from tilewise.runtime.tensor import Spread, Tensor, held_boxes
from tilewise.structure.axis import MAX_EXTENT, Tiling, bounds_of
from tilewise.structure.storage_views import AsDense
from tilewise.structure.views import Selected, View
from tilewise.tensors import convert
from tilewise.tensors.stores import conformed, through


@dataclass(frozen=True, eq=False)
class Nested(Storage):
    tensor: Tensor  # stores one tile for each element that is not empty, and no other
    shapes: Shapes

    kind = "nested"
    precedence = 90

    @property
    def tiling(self) -> Tiling:
        return self.tensor.layout.tiling[: self.shapes.outer]

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def backend(self) -> Backend:
        return self.tensor.backend

    @property
    def stored_tiles(self) -> int:
        return self.shapes.pattern.elements

    @property
    def nbytes(self) -> int:
        return self.tensor.layout.elements * self.dtype.itemsize

    @property
    def spread(self) -> Spread | None:
        return self.tensor.spread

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

    def viewed(self, array: Array, view: View) -> Array | None:
        picks = view.picks if isinstance(view, Selected) else (None,)
        position = tuple(pick for pick in picks if isinstance(pick, int))
        if len(position) < len(picks):
            self.expanded()
        self.element(position)
        return _Element(array, position)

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

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        from tilewise.arrays.nested.statements import assign_nested

        assign_nested(target, left, right, dtype)

    def reduce(self, name: str, expression: Expression) -> Any:
        from tilewise.arrays.nested.statements import reduce

        return reduce(name, expression)

    def explain(self, expression: Expression, left: Names) -> Explanation:
        from tilewise.arrays.nested.statements import explain

        return explain(expression, left)

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        layout = regridded(self.tensor.layout, self.shapes.layout().tiling[self.shapes.outer :])
        table = asarray(self.shapes.table(), device="cpu")
        return {"outer": self.shapes.outer}, {
            "values": holding(self.tensor.viewed(layout)),
            "shapes": table,
        }

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> Storage:
        fault = InvalidError("the shapes of a nested array's elements do not fit its values")
        outer = facts.get("outer")
        if not {"values", "shapes"} <= arrays.keys() or type(outer) is not int:
            raise fault
        values, table = arrays["values"], arrays["shapes"].to_numpy()
        if (
            table.dtype != np.int64
            or table.shape[1:] != (values.ndim,)
            or not 0 <= outer <= values.ndim
        ):
            raise fault
        shape = values.shape[:outer]
        if (table < 0).any() or (table[:, :outer] >= shape).any() or (table > MAX_EXTENT).any():
            raise fault
        shapes = Shapes.listed(table, shape)
        layout, tensor = shapes.layout(), values._contents()
        if len(np.unique(table[:, :outer], axis=0)) < len(table) or layout.shape != values.shape:
            raise fault
        return Nested(conformed(tensor, layout), shapes)


def nested_of(array: Array) -> Nested | None:
    return array._storage if isinstance(array._storage, Nested) else None


class _Element(Array):
    """A view that reads and writes its parent's element of the moment."""

    __slots__ = ("_parent", "_position")

    def __init__(self, parent: Array, position: tuple[int, ...]) -> None:
        self._parent, self._position, self._screening_error = parent, position, 0.0
        self._storage = None

    @property
    def _tensor(self) -> Tensor:  # type: ignore[override]
        own = nested_of(self._parent)
        assert own is not None
        return own.element(self._position)
