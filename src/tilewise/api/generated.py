"""``generated``: from the user's function to boxes of an array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray, on_host
from tilewise.api.creation import Shape, shape_from
from tilewise.api.declare import Declared, Symmetry
from tilewise.api.resident import as_resident, boxes_of, check_cast, visiting
from tilewise.api.shaping.arguments import axis_numbers, require_array
from tilewise.arrays.array import Array, holding
from tilewise.arrays.traced import open_tapes
from tilewise.dtypes import as_dtype
from tilewise.errors import InvalidError
from tilewise.plan.norms import Norms
from tilewise.runtime.fit import allowance
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor, allocate, allocate_like
from tilewise.storage.generated.lowering import Box, Slabbed
from tilewise.storage.generated.storage import Generated
from tilewise.structure.axis import Axis, TileSpec, as_integer, cuts_of, make_tiling
from tilewise.structure.layout import (
    Layout,
    empty_layout,
    packed_layout,
    sparse_layout,
    tile_numbers,
)
from tilewise.structure.pattern import Pattern, intersection
from tilewise.structure.rule import Rule
from tilewise.structure.storage_views import Within
from tilewise.structure.views import Selected, window_of
from tilewise.tensors import convert
from tilewise.tensors.local import agreed, from_everyone, home_for, together
from tilewise.tensors.scatter import backend_for
from tilewise.tensors.stores import overwrite, through


def generated(
    function: Callable[..., Any],
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    pattern: Array | None = None,
    rule: Rule | None = None,
    bounds: Any = None,
    whole: int | Sequence[int] = (),
    slab_bytes: int | None = None,
    per_tile: bool = False,
    local: bool = False,
    device: str | None = None,
) -> Array:
    """Make an operand that stores nothing, and that each statement computes slab by slab.

    Args:
        function: It gets a slice of whole tiles for each axis, and returns those elements as a
            NumPy, CuPy or tilewise array. It must give the same values whenever it is asked.
        shape: The extent of each axis. It may be left out if ``tiles`` has an ``Axis`` for each.
        dtype: The type of the elements; by default float64.
        tiles: The tile sizes, as in ``asarray``.
        pattern: An array of the same shape. Only the tiles that it stores can be nonzero.
        rule: A conservation rule. Only the tiles that it allows can be nonzero.
        bounds: An array with an upper bound on the Frobenius norm of each tile. Under a threshold,
            tiles that matter too little are then never asked for.
        whole: The axes that the function always gets in full.
        slab_bytes: The most that a slab should take; by default 1 GiB. A slab never takes more than
            half of ``memory_limit``, unless a single tile does.
        per_tile: Whether the function is asked for one tile at a time. That implies ``local``.
        local: Whether each rank asks only for its own part of a slab. Otherwise all ranks ask for
            all of it, so the function may itself run statements on distributed arrays.
        device: Where the slabs are used; by default the ``device`` option decides.

    Examples:
        >>> x = np.arange(4.0)
        >>> G = tw.generated(lambda rows, columns: np.outer(x[rows], x[columns]), (4, 4), tiles=2)
        >>> (G["i,j"] * tw.ones(4)["j"]).evaluate("i").tolist()
        [0.0, 6.0, 12.0, 18.0]
    """
    if not callable(function):
        raise InvalidError(f"generated takes a function, not {type(function).__name__}")
    extents = shape_from(shape, tiles)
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
    backend, home = backend_for(device), home_for()
    nothing = allocate(backend, empty_layout(tiling), as_dtype(dtype), home)
    source = _Source(
        partial(_called, function), layout, nothing, uncut, per_tile, local or per_tile
    )
    sharers = home.comm.node.ranks if home is not None and backend.on_host else 1
    limit = min(from_everyone(home, allowance(backend, None) // sharers))
    norms = None if bounds is None else _norms(bounds, layout, nothing)
    packing = Slabbed(layout, uncut, slab_bytes, limit, norms is not None)
    return holding(Generated(packing, nothing, source.borrow, norms))


def _norms(bounds: Any, layout: Layout, nothing: Tensor) -> Norms:
    tiles, grid = layout.tiles(), tuple(map(len, layout.tiling))
    numbers = tuple(tile_numbers(tiles, layout.tiling).T)
    with together(nothing.home, "reading the bounds"):
        given = on_host(bounds)
        if given.shape != grid:
            raise InvalidError(f"the bounds need shape {grid}, one a tile, not {given.shape}")
        if given.dtype.kind == "c" or not (given >= 0).all():
            raise InvalidError("the bounds must be real numbers that are not negative")
    values = np.array(given[numbers], np.float64, ndmin=1)
    return Norms(tiles, agreed(nothing.home, values)[0])


@dataclass(frozen=True, eq=False)
class _Source:
    function: Callable[..., Any]
    layout: Layout
    nothing: Tensor
    whole: frozenset[int]
    per_tile: bool
    local: bool

    def borrow(self, box: Box, wanted: Pattern | None) -> Tensor:
        spans = enumerate(zip(box, self.layout.tiling, strict=True))
        wide = tuple(range(a.extent) if n in self.whole else _snapped(r, a) for n, (r, a) in spans)
        own = self.layout if wanted is None else self._narrowed(wanted)
        layout = packed_layout(window_of(own, Selected(wide if all(box) else box)).layout)
        if not layout.elements:
            return allocate_like(
                self.nothing, packed_layout(Selected(box).of(own)), self.nothing.dtype
            )
        if self.local:
            slab = self._in_pieces(wide, layout)
        elif wanted is not None and 2 * layout.elements <= prod(map(len, wide)):
            slab = self._in_boxes(wide, layout)
        else:
            slab = self._at_once(wide, layout)
        inside = (
            range(r.start - w.start, r.stop - w.start) for r, w in zip(box, wide, strict=True)
        )
        return through(slab, Selected(tuple(inside)))

    def _narrowed(self, wanted: Pattern) -> Layout:
        shadow = wanted.project(n for n in wanted.indices if n not in self.whole)[0]
        stored = intersection([self.layout.blocks.pattern, shadow])
        return sparse_layout(self.layout.tiling, stored.arranged(wanted.shape), self.layout.rule)

    def _in_boxes(self, box: Box, layout: Layout) -> Tensor:
        """One call for each box of the tiles that are needed, where those are few."""
        slab, needed = (
            allocate_like(self.nothing, layout, self.nothing.dtype),
            layout.blocks.pattern,
        )
        needed = needed.project(n for n in needed.indices if n not in self.whole)[0]
        needed = needed.arranged(dict(enumerate(layout.shape))).coarsened()
        for starts, extents in zip(needed.starts.tolist(), needed.extents.tolist(), strict=True):
            within = tuple(
                range(start, start + n) for start, n in zip(starts, extents, strict=True)
            )
            view = through(slab, Selected(within))
            asked = tuple(span[r.start : r.stop] for span, r in zip(box, within, strict=True))
            overwrite(view, self._at_once(asked, packed_layout(view.layout)))
        return slab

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


def _called(function: Callable[..., Any], *box: slice) -> Any:
    """A statement calls it where ``tw.grad`` does not look."""
    for tape in open_tapes[:1]:
        return tape.unseen(function, *box)
    return function(*box)
