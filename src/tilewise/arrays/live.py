"""Arrays that hold no values: they read and write their parent's of the moment."""

from tilewise.arrays.array import Array, sealed
from tilewise.arrays.derived import Derived
from tilewise.passes.conserve import result_rule
from tilewise.runtime.tensor import Tensor, allocate_like
from tilewise.structure.layout import Layout, interned, sparse_layout
from tilewise.structure.views import Pick, Reshaped, Selected, Transposed, View, window_of
from tilewise.tensors.stores import overwrite, through


def view_on(array: Array, view: View) -> Array:
    special = None if array._storage is None else array._storage.viewed(array, view)
    if special is not None:
        return special
    # A loop such as ``rest = rest[1:]`` must not leave a chain that every use has to follow.
    if isinstance(array, LiveView) and (both := composed(array._view, view)):
        return LiveView(array._parent, both)
    return LiveView(array, view)


def composed(first: View, then: View) -> View | None:
    if isinstance(first, Transposed) and isinstance(then, Transposed):
        return Transposed(tuple(first.order[axis] for axis in then.order))
    if isinstance(first, Reshaped) and isinstance(then, Reshaped):
        return then
    if not isinstance(first, Selected) or not isinstance(then, Selected):
        return None
    picks: list[Pick] = []
    earlier = list(first.picks)
    for pick in then.picks:
        while earlier and isinstance(earlier[0], int):
            picks.append(earlier.pop(0))
        span = None if pick is None else earlier.pop(0)
        if isinstance(span, range) and isinstance(pick, range):
            ends = (span.start + span.step * n for n in (pick.start, pick.stop))
            picks.append(range(*ends, span.step * pick.step))  # type: ignore[call-overload]
        elif isinstance(span, range) and isinstance(pick, int):
            picks.append(span[pick])
        elif span is None and pick in (None, range(1)):
            picks.append(None)
        elif span is not None or pick != 0:
            return None
    return Selected((*picks, *earlier))


class LiveView(Derived):
    __slots__ = ("_view",)

    def __init__(self, parent: Array, view: View) -> None:
        super().__init__(parent)
        self._view = view

    def _layout_in(self, parent: Layout) -> Layout:
        return window_of(parent, self._view).layout

    def _of(self, parent: Array) -> Derived:
        return LiveView(parent, self._view)

    @property
    def _tensor(self) -> Tensor:  # type: ignore[override]
        storage = self._parent._storage
        if storage is not None and isinstance(self._view, Selected):
            # The whole expansion may be far larger than the tiles that are asked for.
            tiles, within = self._view.narrowed(storage.tiling)
            part = through(sealed(storage.part(tiles)), within)
            # Cut from fewer tiles, it may have kept empty ones that the view does not have.
            own = part.layout
            return part.viewed(interned(self.axes, own.sparse, own.blocks, own.rule))
        return through(self._parent._contents(), self._view)

    def _replace(self, result: Tensor, screening_error: float) -> None:
        parent = self._parent._contents()
        if parent.layout.sparse:
            pattern = self._view.stored_after(parent.layout, result.layout)
            rule = result_rule(parent.layout, None, pattern)
            layout = sparse_layout(parent.layout.tiling, pattern, rule)
            if not layout.same_pattern(parent.layout):
                changed = allocate_like(parent, layout, parent.dtype)
                overwrite(changed, parent)
                overwrite(through(changed, self._view), result)
                self._parent._replace(changed, screening_error)
                self._screening_error = screening_error
                return
        overwrite(self._tensor, result)
        self._written(screening_error)
