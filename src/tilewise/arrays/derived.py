"""What all views share: they hold no values, and follow their parent through any storage."""

from collections.abc import Callable
from html import escape
from typing import Any

from tilewise.arrays.array import Array, holding
from tilewise.arrays.storage import is_nested
from tilewise.dtypes import DType
from tilewise.errors import InvalidError, TooLargeError
from tilewise.notation.form import Form, Names
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis
from tilewise.structure.layout import Layout, empty_layout
from tilewise.structure.rule import Rule
from tilewise.tensors import convert

MAX_DEPTH = 64


class Derived(Array):
    """A view of special storage has to compute its tensor, so its description avoids that."""

    __slots__ = ("_depth", "_parent")

    def __init__(self, parent: Array) -> None:
        self._parent, self._storage, self._screening_error = parent, None, 0.0
        self._depth: int = parent._depth + 1 if isinstance(parent, Derived) else 1
        if self._depth > MAX_DEPTH:
            raise TooLargeError(f"views of views can nest {MAX_DEPTH} deep; copy this one first")

    def _layout_in(self, parent: Layout) -> Layout:
        raise NotImplementedError

    def _of(self, parent: Array) -> "Derived":
        """The same view of another array."""
        raise NotImplementedError

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._outline().tiling

    @property
    def rule(self) -> Rule | None:
        return self._outline().rule

    @property
    def sparse(self) -> bool:
        return self._parent.sparse if self._is_computed else self._contents().layout.sparse

    @property
    def shape(self) -> tuple[int, ...]:
        return self._outline().shape

    @property
    def dtype(self) -> DType:
        return self._parent.dtype

    @property
    def device(self) -> str:
        return self._parent.device

    def __repr__(self) -> str:
        if not self._is_computed:
            return super().__repr__()
        return f"<tilewise.Array {self.shape}, a view of {self._root()!r}>"

    def _repr_html_(self) -> str:
        return f"<code>{escape(repr(self))}</code>" if self._is_computed else super()._repr_html_()

    def _outline(self) -> Layout:
        """With the view's tiles and rule, but perhaps not its pattern."""
        if not self._is_computed:
            return self._contents().layout
        parent = self._parent
        if isinstance(parent, Derived):
            return self._layout_in(parent._outline())
        return self._layout_in(empty_layout(parent.axes, parent.rule))

    @property
    def _is_empty(self) -> bool:
        return False

    @property
    def _is_computed(self) -> bool:
        # A tile of a nested array is one of its elements, which lies in memory as it is.
        root = self._root()
        return root._storage is not None and not is_nested(root)

    def _root(self) -> Array:
        return self._parent._root() if isinstance(self._parent, Derived) else self._parent

    def _rooted(self, root: Array) -> "Derived":
        return self._of(self._parent._rooted(root) if isinstance(self._parent, Derived) else root)

    def _assign(
        self,
        form: Form,
        left: Names,
        operands: list[Tensor],
        scalars: tuple[Any, ...] = (),
        dtype: DType | None = None,
    ) -> None:
        if not self._is_computed:
            return super()._assign(form, left, operands, scalars, dtype)
        root = self._root()
        edit(root, lambda plain: self._rooted(plain)._assign(form, left, operands, scalars, dtype))
        self._screening_error = root._screening_error

    def _written(self, screening_error: float) -> None:
        self._screening_error = screening_error
        self._parent._written(screening_error)


def edit(array: Array, change: Callable[[Array], object]) -> None:
    """Change part of an array with special storage: change a plain copy, and assign all of that.

    The storage then refuses the values or gives way to them, as it does in any statement.
    """
    assert array._storage is not None
    if array._storage.kind == "generated":
        raise InvalidError("a generated array cannot be assigned to")
    plain, names = holding(convert.converted(array._contents())), convert.identity(array.ndim).names
    change(plain)
    with options(threshold=0):
        array._evaluate(names, plain._indexed(names))
    array._screening_error += plain.screening_error
