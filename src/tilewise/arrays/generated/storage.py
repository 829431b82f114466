"""The storage of a generated array: a layout with no buffer, and a way to make any box of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewise.arrays.array import Array, holding, sealed
from tilewise.arrays.expression import Expression
from tilewise.arrays.storage import Storage
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.notation.form import Names
from tilewise.runtime.explain import Explanation
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.structure.axis import Tiling, bounds_of
from tilewise.structure.distribution import spread_layout
from tilewise.structure.layout import Layout, packed_layout, view_of
from tilewise.structure.rule import Rule
from tilewise.structure.views import Selected, Transposed, View
from tilewise.tensors import convert
from tilewise.tensors.stores import through

Box: TypeAlias = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Generated(Storage):
    layout: Layout
    nothing: Tensor  # stores no tile, and has the array's type and place
    # What this gives may be the user's own memory, which the next call can overwrite.
    borrow: Callable[[Box], Tensor]
    whole: frozenset[int]  # the axes that slabs do not cut
    slab_bytes: int | None

    kind = "generated"
    precedence = 60
    stored_tiles = 0
    nbytes = 0

    @property
    def tiling(self) -> Tiling:
        return self.layout.tiling

    @property
    def dtype(self) -> DType:
        return self.nothing.dtype

    @property
    def backend(self) -> Backend:
        return self.nothing.backend

    @property
    def sparse(self) -> bool:  # type: ignore[override]
        return self.layout.sparse

    @property
    def rule(self) -> Rule | None:
        return self.layout.rule

    @property
    def spread(self) -> Spread | None:
        return self.nothing.spread

    def outline(self) -> Layout:
        return self.layout

    def expanded(self) -> Tensor:
        return self._own(tuple(map(range, self.layout.shape)))

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        spans = [range(min(tiles), max(tiles) + 1) if tiles else range(0) for tiles in chosen]
        ends = (bounds_of(a)[[s.start, s.stop]] for a, s in zip(self.tiling, spans, strict=True))
        tiling = view_of(self.layout, tuple(spans)).layout.tiling
        box = self._own(tuple(range(*pair) for pair in ends), tiling)
        within = (tuple(n - s.start for n in tiles) for tiles, s in zip(chosen, spans, strict=True))
        return box.viewed(*view_of(box.layout, tuple(within)))

    def viewed(self, array: Array, view: View) -> Array | None:
        """Transposed or cut to a box, it is still generated; other views are made at once."""
        if isinstance(view, Transposed):
            axes = range(len(view.order))
            return self._derived(
                view,
                lambda box: through(
                    self.borrow(tuple(box[view.order.index(n)] for n in axes)), view
                ),
                frozenset(n for n in axes if view.order[n] in self.whole),
            )
        if not isinstance(view, Selected):
            return holding(sealed(through(self.expanded(), view)))
        spans = [pick for pick in view.picks if isinstance(pick, range) and pick.step == 1]
        if len(spans) < len(view.picks):
            tiles, within = view.narrowed(self.tiling)
            return holding(sealed(through(self.part(tiles), within)))
        return self._derived(
            view,
            lambda box: self.borrow(
                tuple(s[r.start : r.stop] for s, r in zip(spans, box, strict=True))
            ),
            self.whole,
        )

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        return replace(self, nothing=copy(self.nothing), borrow=lambda box: copy(self.borrow(box)))

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        from tilewise.arrays.generated.statements import assign

        if isinstance(target._storage, Generated):
            raise InvalidError("a generated array cannot be assigned to")
        assign(target, left, right, dtype)

    def reduce(self, name: str, expression: Expression) -> Any:
        from tilewise.arrays.generated.statements import reduce

        return reduce(name, expression)

    def explain(self, expression: Expression, left: Names) -> Explanation:
        """The plan as if every tile were stored. Nothing is generated for it."""

        def hollow(array: Array, names: Names) -> Expression | None:
            own = generated_of(array)
            if own is None:
                return None
            layout, home = packed_layout(own.layout), own.nothing.home
            if home is not None:
                layout = spread_layout(layout, home.distribution, home.comm.size)
            return holding(own.nothing.viewed(layout))._indexed(names)

        return expression._substituted(hollow).explain(",".join(left))

    def _own(self, box: Box, tiling: Tiling | None = None) -> Tensor:
        tiling = self.tiling if tiling is None else tiling
        return convert.converted(self.borrow(box), tiling=tiling, sparse=self.sparse)

    def _derived(self, view: View, borrow: Callable[[Box], Tensor], whole: frozenset[int]) -> Array:
        return holding(replace(self, layout=view.of(self.layout), borrow=borrow, whole=whole))


def generated_of(array: Array) -> Generated | None:
    return array._storage if isinstance(array._storage, Generated) else None
