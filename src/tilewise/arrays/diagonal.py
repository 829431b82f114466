"""Arrays that store only their diagonal. A product with one renames an index and sums nothing:
``Σ_k D[i,k]·B[k,j] = d[i]·B[i,j]``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.storage import Storage
from tilewise.arrays.trees import IGNORE_ZEROS, LINEAR, Tree, parse
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.notation.form import Names
from tilewise.runtime.tensor import Spread, Tensor, allocate_like
from tilewise.structure.axis import Tiling, as_integer, as_shape, default_tiling, make_tiling
from tilewise.structure.blocks import UNUSED
from tilewise.structure.layout import Layout, empty_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import Rule
from tilewise.structure.storage_views import MainDiagonal
from tilewise.tensors import convert
from tilewise.tensors.stores import conformed, overwrite, through

# Groups of indices that are equal wherever a value is not zero.
_Ties: TypeAlias = list[frozenset[int]]


def diagonal_array(
    values: Any,
    ndim: int = 2,
    dtype: DTypeLike | None = None,
    *,
    tiles: Any = None,
    device: str | None = None,
) -> Array:
    """The array with ``values[i]`` at ``[i, i, …]`` and zero elsewhere; it stores only the values.

    ``tiles`` is an edge, a list of sizes or an :class:`Axis`, and holds for every axis.
    """
    if as_integer(ndim, "ndim") < 2:
        raise InvalidError(f"a diagonal array has at least 2 axes, not {ndim}")
    vector = asarray(values, dtype, device=device, copy=None)
    if vector.ndim != 1:
        raise InvalidError(
            f"a diagonal is a vector, not an array of shape {vector.shape}; "
            "tw.diagonal reads that of a matrix"
        )
    shape = as_shape(vector.shape * min(ndim, 2**10))
    if tiles is None:
        # The library's tiles for a vector are far too long to be squared.
        is_chosen = vector.axes not in (default_tiling(vector.shape, s) for s in (False, True))
        tiles = vector.axes[0] if is_chosen else default_tiling(shape, True)[0]
    tiling = make_tiling([tiles], vector.shape)
    return holding(
        Diagonal(holding(convert.converted(vector._contents(), tiling=tiling)), len(shape))
    )


@dataclass(frozen=True, eq=False)
class Diagonal(Storage):
    vector: Array
    ndim: int

    kind = "diagonal"
    precedence = 40

    @property
    def tiling(self) -> Tiling:
        return self.vector.axes * self.ndim

    @property
    def dtype(self) -> DType:
        return self.vector.dtype

    @property
    def backend(self) -> Backend:
        return self.vector._contents().backend

    @property
    def stored_tiles(self) -> int:
        return self.vector.stored_tiles

    @property
    def nbytes(self) -> int:
        return self.vector.nbytes

    @property
    def rule(self) -> Rule | None:
        return Rule((1, -1)) if self.ndim == 2 and self.vector.axes[0].group else None

    @property
    def spread(self) -> Spread | None:
        return self.vector._contents().spread

    def outline(self) -> Layout:
        own = self.vector._contents().layout.tiles()
        tiles = Pattern(
            tuple(range(self.ndim)), own.cuts * self.ndim, own.coords.repeat(self.ndim, 1)
        )
        return sparse_layout(self.tiling, tiles, self.rule)

    def expanded(self) -> Tensor:
        vector = self.vector._contents()
        nothing = allocate_like(vector, empty_layout(self.tiling), vector.dtype)
        result = conformed(nothing, self.outline())
        overwrite(through(result, MainDiagonal()), vector)
        return result

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        return Diagonal(self.vector._copied(copy), self.ndim)

    def plain(self, expression: Expression, left: Names) -> Expression:
        parsed = parse(expression, left)
        parsed.checked_extents(None)
        return parsed.expression(_collapsed(parsed.tree))

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        parsed, own = parse(right, left), _diagonal_of(target)
        parsed.checked_extents(target)
        tree, free = parsed.tree, parsed.free
        stays_diagonal = len(free) > 1 and any(tie >= set(free) for tie in _ties(tree))
        if (own or target._is_empty) and (stays_diagonal or _is_zero(tree)):
            vector = own.vector if own else Array()
            along = parsed.expression(_collapsed(tree.renamed(dict.fromkeys(free[1:], free[0]))))
            vector._evaluate(left[:1], along, dtype)
            target._storage = Diagonal(vector, len(free))
            target._screening_error = vector.screening_error
        elif own:
            # As a sparse array's pattern does, the storage follows what is assigned.
            result = holding(
                allocate_like(own.vector._contents(), empty_layout(own.tiling), own.dtype)
            )
            result._evaluate(left, parsed.expression(_collapsed(tree)))
            target._storage = None
            target._replace(result._contents(), result.screening_error)
        else:
            target._evaluate(left, parsed.expression(_collapsed(tree)), dtype)

    def reduce(self, name: str, expression: Expression) -> Any:
        parsed = parse(expression, reduction=name)
        parsed.checked_extents(None)
        tree = parsed.tree
        if name in IGNORE_ZEROS:
            ties = [tie - set(tree.summed) for tie in _ties(tree)]
            tree = tree.renamed(_merges(ties, parsed.free))
        widens = name == "sum" and not tree.free
        return parsed.expression(_collapsed(tree, widens))._reduce(name)

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"ndim": self.ndim}, {"diagonal": self.vector}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> Storage:
        if "diagonal" not in arrays:
            raise InvalidError("the values of a diagonal array are missing")
        storage = diagonal_array(arrays["diagonal"], facts.get("ndim", 0))._storage
        assert storage is not None
        return storage


def _diagonal_of(array: Array) -> Diagonal | None:
    return array._storage if isinstance(array._storage, Diagonal) else None


def _is_zero(tree: Tree) -> bool:
    return bool(tree.kind == "scalar" and tree.value == 0)


def _ties(tree: Tree) -> _Ties:
    """Over the tree's free indices and those that it sums itself."""
    if tree.kind == "operand":
        return [frozenset(tree.labels) - {UNUSED}] if _diagonal_of(tree.value) else []
    parts = tree.parts[:1] if tree.kind == "mask" else tree.parts
    each = [[tie - set(part.summed) for tie in _ties(part)] for part in parts]
    ties: _Ties = []
    if tree.kind == "sum":
        ties = each[0]
        for others in each[1:]:
            ties = [tie & other for tie in ties for other in others if len(tie & other) > 1]
    elif tree.kind in (*LINEAR, "minus", "cast", "dot"):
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


def _collapsed(tree: Tree, widens: bool = False) -> Tree:
    """Without diagonal storage: an operand is its vector, or if it must be, its expansion.

    ``widens`` tells that the whole is a sum that adds integers in 64 bits.
    """
    if tree.summed:
        tree = tree.renamed(_merges(_ties(tree), tree.summed))
    if tree.kind == "mask" and _diagonal_of(tree.parts[1].value):
        # A mask stands for whole tiles.
        tiles = tree.parts[1].with_arrays(lambda leaf: holding(leaf.value._contents()))
        return tree.with_parts([_collapsed(tree.parts[0]), tiles])
    own = _diagonal_of(tree.value) if tree.kind == "operand" else None
    if own is None:
        return tree.with_parts(_collapsed(part, widens) for part in tree.parts)
    labels = tuple(dict.fromkeys(tree.labels))
    array = (
        own.vector if len(labels) == 1 else holding(Diagonal(own.vector, len(labels)).expanded())
    )
    leaf = replace(tree, labels=labels, value=array)
    # A trace keeps its type, which the sum over a vector would not.
    is_widened = leaf.summed and own.dtype.kind in "biu" and not widens
    return Tree("cast", (leaf,), value=(own.dtype.name,)) if is_widened else leaf
