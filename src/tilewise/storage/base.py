"""What an array holds when its values are not one plain tensor.

A kind of storage is a ``Packing``, which lowers statements, and a ``Storage``, which
shows the values to everything that is not a statement.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

from numpy.typing import NDArray

from tilewise.compute.scope import current
from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.program import Place
from tilewise.runtime.tensor import Packed, Tensor, Value, allocate_like, is_differentiated
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout, empty_layout, view_of
from tilewise.structure.permutations import Group
from tilewise.structure.rule import Rule
from tilewise.structure.views import Selected, View
from tilewise.tensors import convert
from tilewise.tensors.stores import sealed, through


class Storage(Packed):
    kind: ClassVar[str]  # in messages and in files, as "diagonal"
    since: ClassVar[int] = 1  # the earliest file format that can hold it
    is_immutable: ClassVar[bool] = False  # if so, an assignment replaces it and never changes it
    # If so, only statements and views touch its tensor, and ``tw.grad`` follows that instead.
    is_transparent: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        showing = set() if cls.is_transparent else {"expanded", "part", "viewed", "copied"}
        for name in showing & vars(cls).keys():
            setattr(cls, name, _seen_by_tapes(name, vars(cls)[name]))

    @property
    def group(self) -> Group:
        """Of the permutations of the axes that the values are known to be symmetric under."""
        return Group(len(self.structure.shape))

    @property
    def stored_tiles(self) -> int:
        return self.tensor.layout.stored_tiles

    @property
    def nbytes(self) -> int:
        return self.tensor.layout.elements * self.dtype.itemsize

    def outline(self) -> Layout | None:
        """A layout that shows which tiles are stored, if there is one at hand."""
        return None

    def expanded(self) -> Tensor:
        """All the values as a plain tensor, which nobody will write to."""
        raise NotImplementedError

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Storage | Tensor":
        """The same kind of storage around a copy of its tensor, perhaps cast or moved; a plain
        tensor if a cast leaves values that it cannot hold."""
        raise NotImplementedError

    def part(self, chosen: tuple[Sequence[int], ...]) -> "Storage | Tensor":
        """The tiles chosen along each axis, which nobody will write to."""
        whole = self.expanded()
        return whole.viewed(*view_of(whole.layout, chosen))

    def keeps(self, view: View) -> bool:
        """Whether ``viewed`` can be assigned to, or at least needs no expansion."""
        return False

    def viewed(self, view: View) -> "Storage | Tensor":
        if not isinstance(view, Selected):
            return sealed(through(self.expanded(), view))
        # The whole expansion may be far larger than the tiles that are asked for.
        tiles, within = view.narrowed(self.structure.tiling)
        return sealed(through(plain(self.part(tiles)), within))

    def replaced(self, view: View, part: "Storage | Tensor") -> "Storage | Tensor":
        """With new values under a view that it keeps."""
        raise NotImplementedError

    def to_numpy(self) -> NDArray[Any]:
        return convert.to_numpy(self.expanded())

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What a file must keep: facts fit for JSON, and plain tensors."""
        raise InvalidError(f"a {self.kind} array cannot be saved")

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Storage":
        """The inverse of ``saved``. A file may hold anything, so this checks what it gets."""
        raise InvalidError(f"a {cls.kind} array cannot be loaded")


def _seen_by_tapes(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """``tw.grad`` follows the values that a storage stands for, and not its tensor."""

    @wraps(method)
    def seen(self: Storage, *arguments: Any) -> Any:
        if self.variables and is_differentiated(self):
            return current().tape.shown(self, name, *arguments)
        return method(self, *arguments)

    return seen


def plain(value: Value) -> Tensor:
    """A tensor as it is, and any storage expanded."""
    if isinstance(value, Tensor):
        return value
    assert isinstance(value, Storage)
    return value.expanded()


def empty_beside_target(draft: Draft, tiling: Tiling, rule: Rule | None = None) -> Place:
    """A sparse tensor with no tiles, of the type and on the ranks of a special target."""
    layout = empty_layout(tiling, rule)
    return draft.act(
        "no tiles", lambda x: allocate_like(x.tensor, layout, x.dtype), draft.target_place
    )
