"""Slices and transposes of a sparse array, which read and write its entries of the moment."""

import weakref

from tilewise.arrays.array import Array
from tilewise.arrays.live import composed
from tilewise.sparse.array import SparseArray
from tilewise.sparse.statement import shape_of
from tilewise.storage.compressed import slices
from tilewise.storage.compressed.formats import Format
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.views import Selected, Transposed


class SparseView(SparseArray):
    """Its entries are picked when they are first needed after each change of the parent."""

    __slots__ = ("_known", "_parent", "_view")
    _parent: Array
    _view: Selected | Transposed

    def __init__(self, parent: Array, view: Selected | Transposed) -> None:
        # A loop such as ``rest = rest[1:]`` must not leave a chain that every use has to follow.
        both = composed(parent._view, view) if isinstance(parent, SparseView) else None
        if isinstance(parent, SparseView) and isinstance(both, Selected | Transposed):
            parent, view = parent._parent, both
        self._parent, self._view, self._tensor, self._screening_error = parent, view, None, 0.0
        self._known: tuple[weakref.ref[Compressed], Compressed] | None = None

    @property
    def _storage(self) -> Compressed:
        whole, known = self._whole(), self._known
        if known is None or known[0]() is not whole:
            known = self._known = weakref.ref(whole), self._part_of(whole)
        return known[1]

    @_storage.setter
    def _storage(self, part: Compressed) -> None:
        whole, view = self._whole(), self._view
        if isinstance(view, Transposed):
            back = tuple(map(view.order.index, range(len(view.order))))
            entries = slices.transposed(part.entries, back)
        else:
            entries = slices.replaced(whole.by_rows, view.picks, part.by_rows)
        Compressed.of(whole.format, entries).enter(self._parent)

    def _whole(self) -> Compressed:
        storage = self._parent._storage
        assert isinstance(storage, Compressed)
        return storage

    def _part_of(self, whole: Compressed) -> Compressed:
        format, view = whole.format, self._view
        if isinstance(view, Transposed):
            entries = slices.transposed(whole.entries, view.order)
            format = format.transposed() if view.order == (1, 0) else format
        else:
            entries = slices.selected(whole.entries, view.picks)
            format = Format("csr") if format.blocksize else format
        return Compressed.of(format.nearest(shape_of(entries)), entries)
