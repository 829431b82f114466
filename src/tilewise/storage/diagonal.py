"""Arrays that store only their diagonal. A product with one renames an index and sums nothing:
``Σ_k D[i,k]·B[k,j] = d[i]·B[i,j]``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import (
    Contract,
    Fold,
    Input,
    Mask,
    Node,
    is_op,
    is_zero,
    summed_at,
    vanishes_with,
)
from tilewise.ir.program import Place, Program
from tilewise.ir.request import Packing, Request
from tilewise.runtime.tensor import Tensor, Value, allocate_like
from tilewise.storage.base import Storage, empty_beside_target, plain
from tilewise.storage.compressed.lowering import Listed
from tilewise.structure.axis import Tiling, as_integer, as_shape
from tilewise.structure.blocks import UNUSED
from tilewise.structure.layout import Layout, empty_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import Rule
from tilewise.structure.storage_views import MainDiagonal
from tilewise.tensors.stores import conformed, overwrite, through

# Groups of indices that are equal wherever a value is not zero.
_Ties: TypeAlias = list[frozenset[int]]


@dataclass(frozen=True, eq=False)
class _Vector(Packing):
    layout: Layout
    ndim: int

    precedence = 40

    @property
    def tiling(self) -> Tiling:
        return self.layout.tiling * self.ndim

    @property
    def rule(self) -> Rule | None:
        return Rule((1, -1)) if self.ndim == 2 and self.layout.tiling[0].group else None

    def cover(self) -> Layout:
        own, axes = self.layout.tiles(), tuple(range(self.ndim))
        tiles = Pattern(axes, own.cuts * self.ndim, own.coords.repeat(self.ndim, 1))
        return sparse_layout(self.tiling, tiles, self.rule)

    def lower(self, request: Request) -> Program:
        draft, value, free = Draft(request), request.statement.value, request.statement.free
        own = request.target if isinstance(request.target, _Vector) else None
        stays = len(free) > 1 and any(tie >= set(free) for tie in _ties(value, draft))
        if (own or request.target is None) and (stays or is_zero(value)):
            along = _collapsed(value.renamed(dict.fromkeys(free[1:], free[0])), draft)
            into = own and Place(draft.target_place.register, own.layout)
            vector = draft.update(along, free[:1], into, float(request.screened))
            return draft.program(draft.act("as diagonal", partial(_packed, len(free)), vector))
        # As a sparse array's pattern does, the storage follows what is assigned.
        target = empty_beside_target(draft, own.tiling) if own else draft.target
        return draft.program(draft.assign(_collapsed(value, draft), target))


class Diagonal(Storage):
    kind = "diagonal"

    def __init__(self, vector: Tensor, ndim: int) -> None:
        super().__init__(_Vector(vector.layout, ndim), vector)
        self.ndim = ndim

    def outline(self) -> Layout:
        return self.structure.cover()

    def expanded(self) -> Tensor:
        nothing = allocate_like(self.tensor, empty_layout(self.structure.tiling), self.dtype)
        result = conformed(nothing, self.structure.cover())
        overwrite(through(result, MainDiagonal()), self.tensor)
        return result

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        return Diagonal(copy(self.tensor), self.ndim)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"ndim": self.ndim}, {"diagonal": self.tensor}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Storage:
        if "diagonal" not in tensors:
            raise InvalidError("the values of a diagonal array are missing")
        vector = tensors["diagonal"]
        return cls(vector, len(diagonal_shape(vector.layout.shape, facts.get("ndim", 0))))


def diagonal_shape(values: tuple[int, ...], ndim: Any) -> tuple[int, ...]:
    if as_integer(ndim, "ndim") < 2:
        raise InvalidError(f"a diagonal array has at least 2 axes, not {ndim}")
    if len(values) != 1:
        raise InvalidError(
            f"a diagonal is a vector, not an array of shape {values}; "
            "tw.diagonal reads that of a matrix"
        )
    return as_shape(values * min(ndim, 2**10))


def _packed(ndim: int, vector: Value) -> Diagonal:
    return Diagonal(plain(vector), ndim)


def _expanded(ndim: int, like: Listed | None, diagonal: Diagonal) -> Any:
    if like is not None:
        return like.diagonal(diagonal.tensor, ndim)
    return Diagonal(diagonal.tensor, ndim).expanded()


def _ties(node: Node, draft: Draft) -> _Ties:
    """Over the node's free indices and those that it sums itself."""
    if isinstance(node, Input):
        is_diagonal = isinstance(draft.structure(node), _Vector)
        return [frozenset(node.labels) - {UNUSED}] if is_diagonal else []
    args = node.args[:1] if isinstance(node, Mask) else node.args
    each = [[tie - set(summed_at(arg)) for tie in _ties(arg, draft)] for arg in args]
    ties: _Ties = []
    if is_op(node, "add"):
        ties = each[0]
        for others in each[1:]:
            ties = [tie & other for tie in ties for other in others if len(tie & other) > 1]
    elif vanishes_with(node):
        for tie in (tie for group in each for tie in group):
            linked = tie.union(*(other for other in ties if other & tie))
            ties = [linked, *(other for other in ties if not other & tie)]
    return ties


def _merges(ties: _Ties, summed: Iterable[int]) -> dict[int, int]:
    """A sum over an index that is tied to another has one term."""
    bound, merges = set(summed), {}
    for tie in ties:
        kept = min(tie - bound or tie, default=UNUSED)
        merges.update(dict.fromkeys((tie & bound) - {kept}, kept))
    return merges


def _collapsed(node: Node, draft: Draft) -> Node:
    """Without diagonal storage: an operand is its vector, or if it must be, its expansion."""
    if isinstance(node, Contract | Fold) and (merges := _merges(_ties(node, draft), node.summed)):
        return _collapsed(node.renamed(merges), draft)
    if isinstance(node, Mask) and isinstance(own := draft.structure(node.guide), _Vector):
        # A mask stands for whole tiles.
        guide = draft.guide(own.cover(), node.guide.labels)
        return node.with_args([_collapsed(node.args[0], draft), guide])
    if not isinstance(node, Input) or not isinstance(own := draft.structure(node), _Vector):
        return node.with_args([_collapsed(arg, draft) for arg in node.args])
    labels = tuple(dict.fromkeys(node.labels))
    if len(labels) == 1:
        return draft.moved(node, Place(node.slot, own.layout), labels)
    # Beside an array that stores single elements, tiles would be far larger than the result.
    structures = (draft.request.target, *(spec.structure for spec in draft.request.operands))
    listed = next((x for x in structures if isinstance(x, Listed)), None)
    tiles = draft.act("expand", partial(_expanded, len(labels), listed), Place(node.slot))
    return draft.moved(node, tiles, labels)
