"""Rewrites a graph over symmetric operands into one over plain tensors with fused indices.

Indices that a symmetry permutes become one index, which runs over a bundle's cells. An operand is
read where it lies if it has that bundle, and is rearranged first if not. A sum takes each cell as
often as it has images, and for a pair that only one factor is symmetric in,

    Σ_cd X[cd]·Y[cd] = ½ Σ_cd X[cd]·(Y[cd] ± Y[dc])    if X[dc] = ±X[cd].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import DType, kind_of
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import (
    Contract,
    Fold,
    Input,
    Mask,
    Node,
    apply,
    cast,
    combine,
    contract,
    is_op,
    masked,
    summed_at,
    widened,
)
from tilewise.ir.program import Place
from tilewise.ir.request import Structure, cover_of
from tilewise.runtime.tensor import Tensor, Value, tensor_of
from tilewise.storage.symmetric.moves import unpacked_view
from tilewise.storage.symmetric.proof import Prover
from tilewise.storage.symmetric.rearrange import Arranged, rearranged
from tilewise.storage.symmetric.slabs import in_slabs, slabs_for
from tilewise.structure.axis import Axis, Tiling, cuts_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.bundles import Arrangement, Bundle, Column
from tilewise.structure.layout import Layout, interned
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Group, Order, Signed, exchange
from tilewise.structure.rows import are_equal, sorted_union
from tilewise.structure.views import Broadcast, Selected
from tilewise.tensors.convert import retiled, uploaded
from tilewise.tensors.stores import sealed, through

# Multiplications by each element of a factor from which folding it pays whatever its size.
_WORTH_A_PASS = 64


class Fused(NamedTuple):
    label: int  # the index that stands for the others
    members: Order
    bundle: Bundle
    folded: Input | None = None  # the factor that lacks the symmetry of a summed pair


def can_fuse(node: Node, indices: Order, in_sum: bool = False) -> bool:
    """An operand with only some of them is spread over the rest, which would spoil a product."""
    if not set(indices) & set(node.free):
        return True
    if isinstance(node, Input):
        counts = [node.labels.count(index) for index in indices]
        return max(counts) == 1 and not (in_sum and 0 in counts)
    if isinstance(node, Mask) and set(indices) & set(node.guide.labels):
        return False
    return all(can_fuse(arg, indices, in_sum or bool(summed_at(node))) for arg in node.args)


@dataclass
class Fuser:
    draft: Draft
    arrangements: Sequence[Arrangement]  # of each operand
    prover: Prover
    has_finer_tiles: bool = False  # than its operands, which a result must not take
    _places: dict[object, Place] = field(default_factory=dict)

    def fused(self, members: Order, bundle: Bundle, folded: Input | None = None) -> Fused:
        name = "".join(self.draft.names[index] for index in members)
        return Fused(self.draft.new_index(name), members, bundle, folded)

    def visit(self, node: Node, active: tuple[Fused, ...] = ()) -> Node:
        if isinstance(node, Input):
            return self._leaf(node, [x for x in active if set(x.members) & set(node.labels)])
        if isinstance(node, Mask):
            guide, structure = node.guide, self._structure(node.guide)
            if not isinstance(structure, Layout):
                guide = self.draft.guide(cover_of(structure), guide.labels)
            return node.with_args([self.visit(node.args[0], active), guide])
        if not (isinstance(node, Contract) or (isinstance(node, Fold) and node.op != "prod")):
            return node.with_args([self.visit(arg, active) for arg in node.args])
        own = tuple(self._summed(node))
        args = [self.visit(arg, active + own) for arg in node.args]
        taken = {index for x in own for index in x.members}
        summed = (*(i for i in node.summed if i not in taken), *(x.label for x in own))
        if own and isinstance(node, Contract):
            return self._weighted(node, args, summed, own)
        return replace(node, args=tuple(args), summed=summed)

    def _weighted(self, node: Node, args: list[Node], summed: Order, own: Sequence[Fused]) -> Node:
        weights, beside = [], self.draft.places[next(node.inputs()).slot]
        for index, _, bundle, folded in own:
            layout, counts = _weights(bundle, self.draft.request.screened)
            counts = counts if folded is None else counts / bundle.group.size
            if len(counts) and (counts != 1).any():
                make = partial(_uploaded, layout, counts, node.dtype)
                place = self.draft.act("weights", make, beside)
                weights.append(self.draft.read(place, node.dtype, [index]))
        if weights and _is_one_pass(node):
            # The mask keeps the factors together, which the planner would else take in pairs.
            return contract([masked(combine("mul", [*args, *weights]), weights[0])], summed)
        return contract([*args, *weights], summed)

    def _summed(self, node: Contract | Fold) -> Iterator[Fused]:
        """The summed indices that an operand's symmetry lets fuse. The largest comes first."""
        still_open, in_sum = set(node.summed), not _is_one_pass(node)
        leaves = [leaf for leaf in node.inputs() if self.arrangements[leaf.slot].bundled]
        for leaf in sorted(leaves, key=lambda leaf: -prod(self._structure(leaf).shape)):
            for members, axes, group in self._subgroups(leaf, still_open):
                if not all(can_fuse(arg, members, in_sum) for arg in node.args):
                    continue
                # A proof may rename the summed indices, but not those that are fused already.
                rest = [i for i in node.summed if i in still_open and i not in members]
                body = contract(node.args, rest) if isinstance(node, Contract) else node.args[0]
                for points, own, folded in self._invariant(node, body, leaf, members, axes, group):
                    bundle = Bundle.of([axes[n] for n in points], own)
                    if bundle.is_complete:
                        still_open.difference_update(indices := tuple(members[n] for n in points))
                        yield self.fused(indices, bundle, folded)

    def _subgroups(self, leaf: Input, among: set[int]) -> Iterator[tuple[Order, Tiling, Group]]:
        labels = leaf.labels
        for axes, bundle in self.arrangements[leaf.slot].bundled:
            assert bundle is not None
            own = [n for n, axis in enumerate(axes) if labels[axis] in among]
            own = [n for n in own if labels.count(labels[axes[n]]) == 1]
            for points, factor in bundle.group.on(own).factors:
                at = [own[n] for n in points]
                yield tuple(labels[axes[n]] for n in at), tuple(bundle.axes[n] for n in at), factor

    def _invariant(
        self,
        node: Contract | Fold,
        body: Node,
        leaf: Input,
        members: Order,
        axes: Tiling,
        group: Group,
    ) -> Iterator[tuple[Order, Group, Input | None]]:
        """The parts of a factor's group under which the whole summand stays as it is."""
        common, loose = group, set(range(len(members)))
        if not self.prover.holds(body, members, group.unsigned()):
            found = self.prover.provable(body, members, axes).generators
            shared = [(x, group.sign_of(x)) for x, sign in found if sign > 0 and group.sign_of(x)]
            common = Group(len(members)).joined(*shared) or Group(len(members))
        ignores_zeros = isinstance(node, Contract) or node.op == "largest"
        for points, own in common.factors:
            loose.difference_update(points)
            indices = tuple(members[n] for n in points)
            is_kept = ignores_zeros and own.is_signed and self.prover.vanishes(body, indices, own)
            yield points, own if is_kept else own.unsigned(), None
        for points, own in group.on(rest := sorted(loose)).factors:
            for pair in _exchanges(own, [rest[n] for n in points]):
                if other := self._foldable(node, leaf, tuple(members[n] for n in pair)):
                    yield pair, group.on(pair), other

    def _foldable(self, node: Node, leaf: Input, pair: Order) -> Input | None:
        """The one other factor with these indices, if a pass over it pays and loses no digits."""
        cores = [_core(arg) for arg in node.args if set(pair) & set(arg.free)]
        if not isinstance(node, Contract) or len(cores) != 2 or leaf not in cores:
            return None
        other, shape = cores[cores[0] is leaf], self._structure(leaf).shape
        if not isinstance(other, Input) or other is leaf or not set(pair) <= set(other.labels):
            return None
        least = _WORTH_A_PASS * shape[leaf.labels.index(pair[0])] ** 2
        pays = prod(shape) >= min(prod(self._structure(other).shape), least)
        is_exact = other.dtype == node.dtype and kind_of(node.dtype) in "fc"
        return other if pays and is_exact and not _is_one_pass(node) else None

    def _leaf(self, leaf: Input, mine: Sequence[Fused]) -> Node:
        source, structure = self.arrangements[leaf.slot], self._structure(leaf)
        if not mine and isinstance(structure, Layout):
            return leaf
        labels, sign = _aligned(leaf.labels, source, [x for x in mine if x.folded is not leaf])
        tiling, columns, folds = dict(enumerate(source.tiling)), {}, []
        for index, members, bundle, folded in mine:
            labels += [member for member in members if member not in labels]
            columns[column := Column(tuple(map(labels.index, members)), bundle)] = index
            folds += [column] * (folded is leaf)
            for n, axis in zip(column.axes, bundle.axes, strict=True):
                if n not in tiling or not are_equal(cuts_of(axis), cuts_of(tiling[n])):
                    tiling[n] = axis
        target = Arrangement.of(tuple(tiling[n] for n in range(len(labels))), list(columns))
        layout = structure if isinstance(structure, Layout) else structure.layout
        if set(target.columns) == set(source.columns) and not folds:
            target, place = source, Place(leaf.slot, layout)
        elif not mine and (view := unpacked_view(layout, source)):
            place, self.has_finer_tiles = Place(leaf.slot, view), True
        elif (key := (leaf.slot, target, *folds)) in self._places:
            place = self._places[key]
        else:
            is_copy = not folds and len(labels) == len(leaf.labels)
            limit = self.draft.request.memory_limit if is_copy else None
            make: Callable[[Value], Value] = partial(_prepared, source, target, tuple(folds))
            if slabs := slabs_for(layout, source, target, leaf.dtype.itemsize, limit):
                make, self.has_finer_tiles = partial(in_slabs, slabs, source, target), True
            label = "repack" if source.bundled and mine else "pack" if mine else "unpack"
            place = self._places[key] = self.draft.act(label, make, Place(leaf.slot))
        own = [columns.get(column, labels[column.axes[0]]) for column in target.columns]
        read = self.draft.moved(leaf, place, own)
        return read if sign > 0 else cast(apply("neg", widened(read)), leaf.dtype)

    def _structure(self, leaf: Input) -> Structure:
        return self.draft.request.operands[leaf.slot].structure


def _aligned(given: Order, own: Arrangement, wanted: Sequence[Fused]) -> tuple[list[int], int]:
    """An operand's labels, permuted by its symmetry into the order of the bundles that it has."""
    labels, sign = list(given), 1
    for axes, bundle in own.bundled:
        held = [labels[axis] for axis in axes]
        for x in (x for x in wanted if x.bundle == bundle and set(x.members) == set(held)):
            if more := x.bundle.group.sign_of(tuple(map(held.index, x.members))):
                sign *= more
                for axis, member in zip(axes, x.members, strict=True):
                    labels[axis] = member
    return labels, sign


def _prepared(
    source: Arrangement, target: Arrangement, folds: tuple[Column, ...], value: Value
) -> Tensor:
    tensor, old, rank = tensor_of(value), len(source.tiling), len(target.tiling)
    if added := target.tiling[old:]:
        shape = tensor.layout.shape
        tensor = through(tensor, Selected((*map(range, shape), *(None for _ in added))))
        tensor = through(tensor, Broadcast((*shape, *(axis.extent for axis in added))))
        columns = (*source.columns, *(Column((axis,)) for axis in range(old, rank)))
        source = Arrangement(source.tiling + added, columns)
        if tensor.spread is None:  # with other tiles, all the repeats would be written out
            tensor = retiled(tensor, source.fused) or tensor
    values = Arranged(tensor, source)
    for fold in folds:
        values = rearranged(values, *_folding(values.arrangement, target, fold))
    return rearranged(values, target).tensor


@lru_cache(maxsize=256)
def _folding(
    own: Arrangement, target: Arrangement, fold: Column
) -> tuple[Arrangement, tuple[Signed, ...]]:
    (one, other), bundle, rank = *fold, len(target.tiling)
    assert bundle is not None
    kept = [column for column in own.bundled if not {one, other} & set(column.axes)]
    tiling = tuple(target.tiling[n] if n in fold.axes else x for n, x in enumerate(own.tiling))
    swap = exchange([one], [other], rank), bundle.group.exchange_sign
    return Arrangement.of(tiling, [*kept, fold]), ((tuple(range(rank)), 1), swap)


def _weights(bundle: Bundle, is_measured: bool) -> tuple[Layout, NDArray[Any]]:
    """How many images each element of the fused axis has, as a view of one number for each run.

    A run may end inside a tile. Screening measures each tile in one piece, so it needs finer ones.
    """
    _, weights, _, axis, starts = bundle.cells
    runs = np.flatnonzero(np.diff(weights, prepend=0))
    numbers = np.arange(len(runs))
    pattern = Pattern((0,), (np.append(starts[runs], starts[-1]),), numbers[:, None])
    if is_measured:
        axis = Axis(np.diff(sorted_union(pattern.cuts[0], cuts_of(axis))))
    return interned((axis,), True, Blocks(pattern, numbers, 0 * pattern.coords)), weights[runs]


def _uploaded(layout: Layout, values: NDArray[Any], dtype: DType, beside: Value) -> Tensor:
    return sealed(uploaded(beside.backend, values.astype(dtype)).viewed(layout))


def _exchanges(group: Group, names: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pairs of points that the group exchanges alone, none of which overlap."""
    waiting = list(range(group.degree))
    while waiting:
        one = waiting.pop(0)
        partners = (n for n in waiting if group.sign_of(exchange([one], [n], group.degree)))
        if (other := next(partners, None)) is not None:
            waiting.remove(other)
            yield names[one], names[other]


def _is_one_pass(node: Node) -> bool:
    """Whether one argument has all the indices, and every other all of them or only summed ones."""
    rank, summed = len(node.carried), set(summed_at(node))
    whole = [len(arg.free) == rank for arg in node.args]
    return all(whole) or (any(whole) and len(summed) == rank)


def _core(node: Node) -> Node:
    """Without the operations that take −x to minus their value for x."""
    while (
        is_op(node, "neg")
        or is_op(node, "conj")
        or (is_op(node, "cast") and node.dtype.kind in "fc")
    ):
        node = node.args[0]
    return node
