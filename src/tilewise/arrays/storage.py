"""Arrays that are not stored as one plain tensor, and how their statements become plain ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.notation.form import Names
from tilewise.runtime.explain import Explanation
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout, view_of
from tilewise.structure.permutations import Groups
from tilewise.structure.rule import Rule
from tilewise.tensors import convert

if TYPE_CHECKING:
    from tilewise.arrays.array import Array
    from tilewise.arrays.expression import Expression
    from tilewise.structure.views import View


class Storage(ABC):
    """What an array holds in place of a tensor.

    Of the storages in a statement, the one of highest ``precedence`` gets it first. It hands on
    statements that are free of its own class, so that different kinds mix without knowing of each
    other. By default it does so by expanding itself.
    """

    kind: ClassVar[str]  # in messages and in files, as "diagonal"
    precedence: ClassVar[int]
    sparse = True
    groups: Groups = ()

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def backend(self) -> Backend: ...

    @property
    @abstractmethod
    def stored_tiles(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    def rule(self) -> Rule | None:
        return None

    @property
    def spread(self) -> Spread | None:
        return None

    def outline(self) -> Layout | None:
        """A layout that shows which tiles are stored, if there is one at hand."""
        return None

    @abstractmethod
    def expanded(self) -> Tensor:
        """All the values as a plain tensor, which nobody will write to."""

    @abstractmethod
    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage | Tensor:
        """The same kind of storage around copies of its tensors, perhaps cast or moved; a plain
        tensor if a cast leaves values that it cannot hold."""

    def enter(self, array: Array) -> None:
        """Become what an array holds."""
        array._storage = self

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        """The tiles chosen along each axis, as a plain tensor that nobody will write to."""
        whole = self.expanded()
        return whole.viewed(*view_of(whole.layout, chosen))

    def viewed(self, array: Array, view: View) -> Array | None:
        """A slice or another view of the array that holds this, if it is not one of its tiles."""
        return None

    def to_numpy(self) -> NDArray[Any]:
        return convert.to_numpy(self.expanded())

    def plain(self, expression: Expression, left: Names) -> Expression:
        """An equal expression without operands of this class; ``left`` is empty in a reduction."""
        from tilewise.arrays.array import holding

        return expression._substituted(
            lambda array, names: (
                holding(array._contents())._indexed(names)
                if type(array._storage) is type(self)
                else None
            )
        )

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        """``target[left] = right``; ``dtype`` is that of a target that is still empty."""
        if type(target._storage) is type(self):
            raise InvalidError(f"a {self.kind} array cannot be assigned to")
        target._evaluate(left, self.plain(right, left), dtype)

    def reduce(self, name: str, expression: Expression) -> Any:
        return self.plain(expression, ())._reduce(name)

    def explain(self, expression: Expression, left: Names) -> Explanation:
        return self.plain(expression, left).explain(",".join(left))

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What a file must keep: facts fit for JSON, and plain arrays."""
        raise InvalidError(f"a {self.kind} array cannot be saved")

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> Storage:
        """The inverse of :meth:`saved`. A file may hold anything, so this checks what it gets."""
        raise InvalidError(f"a {cls.kind} array cannot be loaded")


def is_nested(value: object) -> bool:
    storage = getattr(value, "_storage", None)
    return isinstance(storage, Storage) and storage.kind == "nested"


def leading(arrays: Iterable[Array]) -> Storage | None:
    """The storage that rewrites a statement on these arrays; None if all are plain."""
    storages = [array._storage for array in arrays if array._storage is not None]
    return max(storages, key=lambda storage: storage.precedence) if storages else None
