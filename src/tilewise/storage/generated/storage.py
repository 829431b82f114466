"""The storage of a generated array: a layout with no buffer, and a way to make any box of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilewise.plan.norms import Norms
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage
from tilewise.storage.generated.lowering import Box, Slabbed, Source
from tilewise.structure.axis import Tiling, bounds_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, view_of
from tilewise.structure.pattern import Pattern
from tilewise.structure.views import Selected, Transposed, View
from tilewise.tensors import convert
from tilewise.tensors.stores import through

# Makes a box. Tiles outside the pattern, if there is one, may be left absent. What it gives may be
# the user's own memory, which the next call can overwrite.
Borrow: TypeAlias = Callable[[Box, Pattern | None], Tensor]


class Generated(Source):
    kind = "generated"
    is_immutable = True
    structure: Slabbed

    def __init__(
        self, structure: Slabbed, nothing: Tensor, borrow: Borrow, bounds: Norms | None = None
    ) -> None:
        """``nothing`` stores no tile, and has the array's type and place."""
        super().__init__(structure, nothing)
        self.borrow, self.bounds = borrow, bounds

    def outline(self) -> Layout:
        return self.structure.layout

    def expanded(self) -> Tensor:
        return self._own(tuple(map(range, self.structure.shape)), self.structure.tiling)

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        layout = self.structure.layout
        spans = [range(min(tiles), max(tiles) + 1) if tiles else range(0) for tiles in chosen]
        ends = (bounds_of(a)[[s.start, s.stop]] for a, s in zip(layout.tiling, spans, strict=True))
        tiling = view_of(layout, tuple(spans)).layout.tiling
        box = self._own(tuple(range(*pair) for pair in ends), tiling)
        within = (tuple(n - s.start for n in tiles) for tiles, s in zip(chosen, spans, strict=True))
        return box.viewed(*view_of(box.layout, tuple(within)))

    def keeps(self, view: View) -> bool:
        """Transposed or cut to a box, it is still generated."""
        if isinstance(view, Selected):
            return all(isinstance(pick, range) and pick.step == 1 for pick in view.picks)
        return isinstance(view, Transposed)

    def viewed(self, view: View) -> Storage | Tensor:
        if not self.keeps(view):
            return super().viewed(view)
        own, bounds = self.structure, self.bounds
        if isinstance(view, Transposed):
            whole = frozenset(n for n, axis in enumerate(view.order) if axis in own.whole)
            borrow = _transposed(self.borrow, view, own.shape)
        else:
            assert isinstance(view, Selected)
            whole, borrow = own.whole, _cropped(self.borrow, view.picks, own.shape)  # type: ignore[arg-type]
        structure = replace(own, layout=view.of(own.layout), whole=whole)
        return Generated(
            structure, self.tensor, borrow, bounds and _viewed(bounds, view, own.tiling)
        )

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        nothing = copy(self.tensor)
        # A cast may round a norm upwards.
        bounds = self.bounds if nothing.dtype == self.dtype else None
        structure = replace(self.structure, has_bounds=bounds is not None)
        return Generated(structure, nothing, lambda *asked: copy(self.borrow(*asked)), bounds)

    def _own(self, box: Box, tiling: Tiling) -> Tensor:
        return convert.converted(
            self.borrow(box, None), tiling=tiling, sparse=self.structure.sparse
        )


def _transposed(borrow: Borrow, view: Transposed, shape: tuple[int, ...]) -> Borrow:
    def transposed(box: Box, wanted: Pattern | None) -> Tensor:
        if wanted is not None:
            wanted = replace(wanted, indices=view.order).arranged(dict(enumerate(shape)))
        return through(
            borrow(tuple(box[view.order.index(n)] for n in range(len(box))), wanted), view
        )

    return transposed


def _cropped(borrow: Borrow, spans: Box, shape: tuple[int, ...]) -> Borrow:
    def cropped(box: Box, wanted: Pattern | None) -> Tensor:
        if wanted is not None:
            axes = zip(wanted.cuts, spans, shape, strict=True)
            cuts = tuple(np.union1d(own + span.start, (0, n)) for own, span, n in axes)
            wanted = Pattern(wanted.indices, cuts, wanted.coords + [s.start > 0 for s in spans])
        return borrow(tuple(s[r.start : r.stop] for s, r in zip(spans, box, strict=True)), wanted)

    return cropped


def _viewed(bounds: Norms, view: View, tiling: Tiling) -> Norms:
    """The bound on a tile holds for any part of it. With zero strides, offsets name the tiles."""
    rows = Blocks(bounds.pattern, np.arange(len(bounds.values)), 0 * bounds.pattern.coords)
    seen = view.of(Layout(tiling, True, rows)).blocks
    return Norms(seen.pattern, bounds.values[seen.offsets])
