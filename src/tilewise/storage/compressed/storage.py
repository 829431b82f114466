"""What a sparse array holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.scope import current
from tilewise.compute.selection import get_backend
from tilewise.errors import InvalidError, within_limits
from tilewise.ir.program import Lowered, Program
from tilewise.ir.request import Request
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage
from tilewise.storage.compressed import slices, tiled
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.formats import Format
from tilewise.storage.compressed.lowering import Listed, Lowering
from tilewise.storage.compressed.points import Points, checked_shape
from tilewise.storage.compressed.prepared import Prepared, prepared, wants_statements
from tilewise.structure.axis import Axis, Tiling, as_shape
from tilewise.structure.layout import Layout, default_layout, full_layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import is_rising
from tilewise.structure.views import Broadcast, Selected, Transposed, View
from tilewise.tensors import convert
from tilewise.tensors.stores import sealed

# Programs that hold for particular numbers, of which so many are kept for one statement.
_KEPT = 16


@dataclass(frozen=True, eq=False)
class _Formatted(Listed):
    """It does not say which entries there are, so that one program serves any pattern."""

    extents: tuple[int, ...]
    format: Format
    order: tuple[int, ...]
    magnitude: int

    precedence = 30
    follows_values = True
    layout = default_layout((0,))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.extents

    @cached_property
    def tiling(self) -> Tiling:
        return tiled.tiling_for(self.extents)

    def cover(self) -> Layout:
        return full_layout(tuple(Axis([extent]) for extent in self.extents), sparse=False)

    def diagonal(self, vector: Tensor, ndim: int) -> "Compressed":
        return _nearest(self.format, slices.on_diagonal(tiled.from_tensor(vector), ndim))

    def lower(self, request: Request) -> Lowered:
        programs: dict[str | None, Program] = {}

        def for_numbers(numbers: Sequence[complex]) -> Program:
            # Numbers that are equal may differ in the sign of a zero.
            if program := programs.get(None) or programs.get(repr(numbers)):
                return program
            lowering = Lowering(request, numbers, _nearest)
            program = lowering.program()
            if len(programs) >= _KEPT:
                programs.clear()
            return programs.setdefault(
                repr(numbers) if lowering.terms.reads_numbers else None, program
            )

        return for_numbers


_formatted = lru_cache(maxsize=256)(_Formatted)  # quicker than being interned again


def _nearest(format: Format, entries: Entries) -> "Compressed":
    return Compressed.of(format.nearest(entries.shape), entries)


class Compressed(Storage):
    """Its entries' indices are the numbers of the axes."""

    kind = "compressed"
    is_immutable = True
    _prepared: tuple[Prepared | None, Prepared | None] = None, None  # the latest product each way

    def __init__(self, format: Format, entries: Entries) -> None:
        self.format, self.entries, self.shape = format, entries, entries.shape
        magnitude = len(entries.points).bit_length()
        super().__init__(_formatted(self.shape, format, entries.indices, magnitude), entries.values)

    @staticmethod
    def of(format: Format, entries: Entries) -> "Compressed":
        return Compressed(format, format.arranged(entries))

    @property
    def stored_tiles(self) -> int:
        return tiled.tile_places(self.by_rows.points, None)[0].stored_tiles

    @property
    def by_rows(self) -> Entries:
        return slices.by_rows(self.entries)

    def holding(self, entries: Entries) -> "Compressed":
        """Other entries, in this format if it suits them; blocks are not kept."""
        return _nearest(Format("csr") if self.format.blocksize else self.format, entries)

    def times(self, x: Tensor, is_transposed: bool) -> Tensor | None:
        """``self @ x``, or if it ``is_transposed`` ``x @ self``; None if that needs a statement."""
        if x.dtype != self.dtype or x.backend is not self.backend or x.spread is not None:
            return None
        ready, options = self._prepared[is_transposed], current()
        if ready is None or ready.options is not options or ready.factor is not x.layout:
            if wants_statements(options):
                return None
            if (ready := prepared(self.entries, x.layout, is_transposed, options)) is None:
                return None
            left, right = self._prepared
            self._prepared = (left, ready) if is_transposed else (ready, right)
        return Tensor(x.backend, ready.multiply(x.buffer), ready.result, x.dtype)

    def expanded(self) -> Tensor:
        with within_limits("storing a sparse array in tiles"):
            return tiled.as_tiles(self.by_rows)

    def to_numpy(self) -> NDArray[Any]:
        with within_limits("to_numpy"):
            points, values = self.entries.points, convert.to_numpy(self.entries.values)
            if prod(self.shape) * self.dtype.itemsize > np.iinfo(np.intp).max:
                raise MemoryError
            array = np.zeros(self.shape, self.dtype)
            array.reshape(-1)[points.keys_over(self.entries.axes(range(array.ndim)))] = values
            return array

    def find(self) -> tuple[NDArray[Any], ...]:
        points, axes, values = self.by_rows.pruned()
        return (*(np.array(points.coordinates(axis)) for axis in axes), convert.to_numpy(values))

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Compressed":
        return Compressed(
            self.format, self.entries._replace(values=dense.whole(copy(self.entries.values)))
        )

    def keeps(self, view: View) -> bool:
        return isinstance(view, Selected | Transposed | Broadcast)

    def viewed(self, view: View) -> Storage | Tensor:
        format = self.format
        if isinstance(view, Transposed):
            format = format.transposed() if view.order == (1, 0) else format
            return _nearest(format, slices.transposed(self.entries, view.order))
        if isinstance(view, Broadcast):
            return self.holding(slices.broadcast(self.entries, view.shape))
        if not isinstance(view, Selected):
            return super().viewed(view)
        if view.picks == tuple(map(range, self.shape)):
            return self
        entries = slices.selected(self.entries, view.picks)
        if not entries.indices:
            return sealed(tiled.as_dense(entries))
        return self.holding(entries)

    def replaced(self, view: View, part: Storage | Tensor) -> Storage:
        if isinstance(view, Broadcast):
            raise InvalidError("a broadcast array is read-only; write to a .copy() of it")
        assert isinstance(part, Compressed) and isinstance(view, Selected | Transposed)
        if isinstance(view, Transposed):
            back = tuple(map(view.order.index, range(len(view.order))))
            return Compressed.of(self.format, slices.transposed(part.entries, back))
        if view.picks == tuple(map(range, self.shape)):
            return part
        return Compressed.of(self.format, slices.replaced(self.by_rows, view.picks, part.by_rows))

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        entries = self.by_rows
        keys = convert.uploaded(get_backend("cpu"), entries.points.keys)
        facts = {
            "shape": self.shape,
            "format": self.format.name,
            "blocksize": self.format.blocksize,
        }
        return facts, {"keys": keys, "values": entries.values}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Compressed":
        if set(tensors) != {"keys", "values"}:
            raise InvalidError("a saved sparse array needs its keys and its values")
        shape = checked_shape(as_shape(facts.get("shape")))
        format = Format.of(facts.get("format"), facts.get("blocksize"), shape)
        keys, values = convert.to_numpy(tensors["keys"]), tensors["values"]
        is_vector = keys.dtype == np.int64 and keys.ndim == 1 and keys.shape == values.layout.shape
        if not is_vector or not is_rising(np.concatenate([[-1], keys, [prod(shape)]])):
            raise InvalidError(f"these keys are not the positions of values in shape {shape}")
        packed = convert.converted(dense.whole(values), sparse=False)
        return cls.of(format, Entries.of(Points(shape, keys), packed))
