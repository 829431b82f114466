"""What all views share: they hold no values, and follow their parent through any storage."""

from html import escape

from tilewise.arrays.array import Array, Held, holding
from tilewise.arrays.expression import Expression
from tilewise.dtypes import DType
from tilewise.errors import InvalidError, TooLargeError
from tilewise.ir.request import Structure
from tilewise.notation.form import Names
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage
from tilewise.storage.symmetric.storage import group_of
from tilewise.structure.layout import Layout, empty_layout
from tilewise.structure.permutations import Group
from tilewise.tensors import convert

MAX_DEPTH = 64


class Derived(Array):
    """A view that its parent's storage does not keep is *computed* whenever it is read, so its
    description avoids that."""

    __slots__ = ("_depth", "_parent")

    def __init__(self, parent: Array) -> None:
        self._parent, self._is_scalar = parent, False
        self._depth: int = parent._depth + 1 if isinstance(parent, Derived) else 1
        if self._depth > MAX_DEPTH:
            raise TooLargeError(f"views of views can nest {MAX_DEPTH} deep; copy this one first")

    def _layout_in(self, parent: Layout) -> Layout:
        raise NotImplementedError

    def _of(self, parent: Array) -> "Derived":
        """The same view of another array."""
        raise NotImplementedError

    def _part_of(self, whole: Held) -> Held:
        raise NotImplementedError

    def _is_kept_by(self, storage: Storage) -> bool:
        raise NotImplementedError

    def _whole_with(self, whole: Held, part: Held) -> Held | None:
        """The parent's value with new values here; None if they could be written into it."""
        raise NotImplementedError

    @property
    def _value(self) -> Held:  # type: ignore[override]
        return self._part_of(self._parent._held())

    @property
    def _storage(self) -> Storage | None:
        whole = self._parent._storage
        part = self._part_of(whole) if whole and self._is_kept_by(whole) else None
        return None if isinstance(part, Tensor) else part

    @property
    def _group(self) -> Group:
        root = self._computed_from()
        return (
            group_of(self._value.structure) if root is not None and root._group else super()._group
        )

    @property
    def _screening_error(self) -> float:  # type: ignore[override]
        return self._parent._screening_error

    @property
    def _structure(self) -> Structure:
        """If it is computed, with the view's tiles and rule, but perhaps not its pattern."""
        if self._computed_from() is None:
            return self._value.structure
        return self._layout_in(empty_layout(self._parent.axes, self._parent.rule))

    @property
    def sparse(self) -> bool:
        return super().sparse if self._computed_from() is None else self._parent.sparse

    @property
    def dtype(self) -> DType:
        return self._parent.dtype

    @property
    def device(self) -> str:
        return self._parent.device

    @property
    def _is_empty(self) -> bool:
        return False

    def __repr__(self) -> str:
        if (root := self._computed_from()) is None:
            return super().__repr__()
        return f"<tilewise.Array {self.shape}, a view of {root!r}>"

    def _repr_html_(self) -> str:
        if self._computed_from() is None:
            return str(super()._repr_html_())
        return f"<code>{escape(repr(self))}</code>"

    def _computed_from(self) -> Array | None:
        """The array whose special storage has to be expanded to read this."""
        parent = self._parent
        if isinstance(parent, Derived) and (root := parent._computed_from()) is not None:
            return root
        storage = parent._storage
        return parent if storage is not None and not self._is_kept_by(storage) else None

    def _evaluate(self, left: Names, right: Expression, dtype: DType | None = None) -> None:
        """A computed view changes a plain copy, and assigns all of that. The storage then refuses
        the values or gives way to them, as it does in any statement."""
        if (root := self._computed_from()) is None:
            return super()._evaluate(left, right)
        if root._storage is not None and root._storage.kind == "generated":
            raise InvalidError("a generated array cannot be assigned to")
        copy, names = (
            holding(convert.converted(root._contents())),
            convert.identity(root.ndim).names,
        )
        arrays = tuple(
            _moved(x, root, copy) if isinstance(x, Derived) else x for x in right._arrays
        )
        _moved(self, root, copy)._evaluate(left, Expression(right._form, arrays, right._scalars))
        with options(threshold=0):
            root._evaluate(names, copy._indexed(names))
        root._store(None, copy.screening_error)

    def _store(self, value: Held | None, screening_error: float) -> None:
        parent = self._parent
        parent._store(value and self._whole_with(parent._held(), value), screening_error)

    def _tear(self) -> None:
        self._parent._tear()


def _moved(array: Array, old: Array, new: Array) -> Array:
    """The same view of ``new``, if it is one of ``old``."""
    if array is old or not isinstance(array, Derived):
        return new if array is old else array
    parent = _moved(array._parent, old, new)
    return array if parent is array._parent else array._of(parent)
