"""``generated``: from the user's function to boxes of an array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.api.creation import Shape
from tilewise.api.declare import Declared, Symmetry
from tilewise.api.resident import as_resident, boxes_of, check_cast, visiting
from tilewise.api.shaping.arguments import axis_numbers, require_array
from tilewise.arrays.array import Array, holding
from tilewise.arrays.generated.storage import Box, Generated
from tilewise.dtypes import as_dtype
from tilewise.errors import InvalidError
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor, allocate, allocate_like
from tilewise.structure.axis import Axis, TileSpec, as_integer, as_shape, cuts_of, make_tiling
from tilewise.structure.layout import Layout, empty_layout, packed_layout, sparse_layout
from tilewise.structure.pattern import intersection
from tilewise.structure.rule import Rule
from tilewise.structure.storage_views import Within
from tilewise.structure.views import Selected, window_of
from tilewise.tensors import convert
from tilewise.tensors.local import home_for, together
from tilewise.tensors.scatter import backend_for
from tilewise.tensors.stores import through


def generated(
    function: Callable[..., Any],
    shape: Shape,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    pattern: Array | None = None,
    rule: Rule | None = None,
    whole: int | Sequence[int] = (),
    slab_bytes: int | None = None,
    per_tile: bool = False,
    local: bool = False,
    device: str | None = None,
) -> Array:
    """An operand that stores nothing: a statement computes it slab by slab, under ``memory_limit``.

    Parameters
    ----------
    function
        Gets a slice for each axis, always of whole tiles, and returns those elements as a NumPy,
        CuPy or tilewise array. It must give the same values whenever it is asked.
    pattern, rule
        Only the tiles that this array stores, and that this rule allows, can be other than zero.
    whole
        Axes that the function always gets in full.
    slab_bytes
        The most that a slab should take; by default 1 GiB. It never takes more than half of
        ``memory_limit``, unless a single tile does.
    per_tile
        Whether the function is asked for one tile at a time. That implies ``local``.
    local
        Whether each rank asks only for its own part of a slab. If not, all ask for all of it, so
        the function may itself run statements on spread arrays.
    """
    if not callable(function):
        raise InvalidError(f"generated takes a function, not {type(function).__name__}")
    extents = as_shape(shape)
    if pattern is not None and require_array(pattern, "pattern").shape != extents:
        raise InvalidError(f"the pattern has shape {pattern.shape}, but the array has {extents}")
    tiling = pattern.axes if tiles is None and pattern is not None else make_tiling(tiles, extents)
    layout = Declared.of(tiling, False, Symmetry(rule)).allowed
    if pattern is not None:
        stored = intersection([layout.blocks.pattern, pattern._contents().layout.blocks.pattern])
        layout = sparse_layout(tiling, stored, layout.rule)
    uncut = frozenset(axis_numbers(whole, len(extents)))
    if uncut and (per_tile or local):
        raise InvalidError("`whole` cannot go with per_tile or local, which cut every axis")
    if slab_bytes is not None and as_integer(slab_bytes, "slab_bytes") < 0:
        raise InvalidError(f"slab_bytes cannot be negative, as {slab_bytes} is")
    nothing = allocate(backend_for(device), empty_layout(tiling), as_dtype(dtype), home_for())
    source = _Source(function, layout, nothing, uncut, per_tile, local or per_tile)
    return holding(Generated(layout, nothing, source.borrow, uncut, slab_bytes))


@dataclass(frozen=True, eq=False)
class _Source:
    function: Callable[..., Any]
    layout: Layout
    nothing: Tensor
    whole: frozenset[int]
    per_tile: bool
    local: bool

    def borrow(self, box: Box) -> Tensor:
        spans = enumerate(zip(box, self.layout.tiling, strict=True))
        wide = tuple(range(a.extent) if n in self.whole else _snapped(r, a) for n, (r, a) in spans)
        layout = packed_layout(window_of(self.layout, Selected(wide if all(box) else box)).layout)
        if not layout.elements:
            return allocate_like(
                self.nothing, packed_layout(Selected(box).of(self.layout)), self.nothing.dtype
            )
        slab = (self._in_pieces if self.local else self._at_once)(wide, layout)
        inside = (
            range(r.start - w.start, r.stop - w.start) for r, w in zip(box, wide, strict=True)
        )
        return through(slab, Selected(tuple(inside)))

    def _at_once(self, box: Box, layout: Layout) -> Tensor:
        backend, dtype = self.nothing.backend, self.nothing.dtype
        with together(self.nothing.home, "generating a slab"):
            value = self.function(*(slice(span.start, span.stop) for span in box))
            if not isinstance(value, Array):
                with options(comm=None):
                    value = asarray(value, device=backend.device, copy=None)
            self._check(value, box)
        slab = value._contents()
        slab = slab if slab.backend is backend else convert.moved(slab, backend)
        cuts = zip(slab.layout.blocks.pattern.cuts, layout.tiling, strict=True)
        fits = all(len(own) <= 2 or np.isin(own, cuts_of(axis)).all() for own, axis in cuts)
        if slab.dtype != dtype or not fits:
            slab = convert.converted(slab, dtype, layout.tiling)
        return through(slab, Within(layout))

    def _in_pieces(self, box: Box, layout: Layout) -> Tensor:
        slab = allocate_like(self.nothing, layout, self.nothing.dtype)
        pieces = layout.tiles() if self.per_tile else slab.layout.blocks.pattern
        # Ranks make different calls, so arrays that the function makes must be its own.
        with visiting(slab, "generating a slab") as library, options(comm=None):
            for corner, view in boxes_of(slab, pieces):
                ends = zip(box, corner, view.shape, strict=True)
                piece = tuple(span[start : start + length] for span, start, length in ends)
                value = as_resident(
                    self.function(*(slice(r.start, r.stop) for r in piece)), library
                )
                self._check(value, piece)
                view[...] = value
        return slab

    def _check(self, value: Any, box: Box) -> None:
        if value.shape != tuple(map(len, box)):
            asked = ", ".join(f"{span.start}:{span.stop}" for span in box)
            raise InvalidError(f"the function gave shape {value.shape} for the elements [{asked}]")
        check_cast(as_dtype(value.dtype), self.nothing.dtype)


def _snapped(span: range, axis: Axis) -> range:
    """Widened to whole tiles."""
    cuts = cuts_of(axis)
    return range(
        cuts[cuts.searchsorted(span.start, "right") - 1], cuts[cuts.searchsorted(span.stop)]
    )
