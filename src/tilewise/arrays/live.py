"""Arrays that hold no values: they read and write their parent's of the moment."""

import weakref

from tilewise.arrays.array import Array, Held, holding, nested_of
from tilewise.arrays.derived import Derived
from tilewise.ir.request import Structure
from tilewise.passes.conserve import result_rule
from tilewise.runtime.tensor import Tensor, allocate_like
from tilewise.storage.base import Storage, plain
from tilewise.structure.layout import Layout, Window, interned, sparse_layout
from tilewise.structure.views import Pick, Reshaped, Selected, Transposed, View, window_of
from tilewise.tensors.stores import overwrite, sealed, through


def view_on(array: Array, view: View) -> Array:
    if (storage := array._storage) is not None:
        if storage.kind == "generated":  # which nothing can change
            return holding(storage.viewed(view))
        if storage.kind == "nested":
            storage.viewed(view)  # refuses what is not an element
    # A loop such as ``rest = rest[1:]`` must not leave a chain that every use has to follow.
    is_view = isinstance(array, LiveView) and not nested_of(array._parent)
    if is_view and isinstance(array, LiveView) and (both := composed(array._view, view)):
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
    __slots__ = ("_known", "_view", "_window")

    def __init__(self, parent: Array, view: View) -> None:
        super().__init__(parent)
        self._view = view
        # Of storage that is never changed, the part is picked once.
        self._known: tuple[weakref.ref[Storage], Held] | None = None
        self._window: tuple[Layout, Window] | None = None  # for the parent's last layout

    @property
    def _structure(self) -> Structure:
        parent = self._parent
        if type(parent) is Array and type(whole := parent._value) is Tensor:
            return self._window_in(whole.layout).layout
        return super()._structure

    def _window_in(self, parent: Layout) -> Window:
        if (known := self._window) is None or known[0] is not parent:
            known = self._window = parent, window_of(parent, self._view)
        return known[1]

    def _layout_in(self, parent: Layout) -> Layout:
        return window_of(parent, self._view).layout

    def _of(self, parent: Array) -> Derived:
        return LiveView(parent, self._view)

    def _is_kept_by(self, storage: Storage) -> bool:
        return storage.keeps(self._view)

    def _part_of(self, whole: Held) -> Held:
        if isinstance(whole, Tensor):
            return through(whole, self._view, self._window_in(whole.layout))
        if self._known is not None and self._known[0]() is whole:
            return self._known[1]
        part = whole.viewed(self._view)
        if whole.keeps(self._view):
            self._known = (
                (weakref.ref(whole), part) if whole.is_immutable and not whole.variables else None
            )
            return part
        if not isinstance(part, Tensor) and part.group:
            return part
        # Cut from fewer tiles, it may have kept empty ones that the view does not have.
        own = (part := sealed(plain(part))).layout
        return part.viewed(interned(self.axes, own.sparse, own.blocks, own.rule))

    def _whole_with(self, whole: Held, part: Held) -> Held | None:
        if not isinstance(whole, Tensor):
            return whole.replaced(self._view, part)
        result, into = plain(part), whole
        if whole.layout.sparse:
            pattern = self._view.stored_after(whole.layout, result.layout)
            rule = result_rule(whole.layout, None, pattern)
            layout = sparse_layout(whole.layout.tiling, pattern, rule)
            if not layout.same_pattern(whole.layout):
                overwrite(into := allocate_like(whole, layout, whole.dtype), whole)
        overwrite(through(into, self._view), result)
        return None if into is whole else into
