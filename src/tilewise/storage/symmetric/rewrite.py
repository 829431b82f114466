"""Rewrites a graph over symmetric operands into one over views of their unique tiles.

An operand is the difference of two views, of the tiles that equal a unique one and of those that
are its negative. Only tiles that matter are in them: a result needs only its own unique tiles, and

    Σ_cd X[cd]·Y[cd] = Σ_{tiles c ≤ d} (X[cd] ± X[dc] where c < d)·Y[cd]    if Y[dc] = ±Y[cd].
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import comb, prod
from typing import NamedTuple

from tilewise.dtypes import is_half, kind_of
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Contract, Input, Mask, Node, cast, is_op, masked, signed_sum
from tilewise.ir.program import Place
from tilewise.structure.axis import Axis, Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, sparse_layout, with_blocks
from tilewise.structure.permutations import (
    Groups,
    Order,
    first_to_reach,
    images,
    rising_tiles,
    signed_orders,
)

# Folding reads a factor once for each permutation of the folded names.
_LONGEST_FOLD = 4
# Multiplications by each element of a factor from which folding it pays whatever its size.
_WORTH_A_PASS = 64
# Unique tiles are listed if they are few, or no more than so many for each stored one.
_FEW_TILES, _LISTED_PER_STORED = 2**16, 64


class Given(NamedTuple):
    layout: Layout  # of its unique tiles
    groups: Groups


class Chain(NamedTuple):
    """Only tiles of ``axis`` whose numbers do not fall along these indices matter."""

    indices: tuple[int, ...]
    axis: Axis
    sign: int


def is_worth_listing(groups: Sequence[tuple[Axis, int]], operands: Sequence[Given]) -> bool:
    """Whether to list all unique tiles of groups, each an axis and how often it stands. For a
    banded matrix, that would cost far more than the half of the work that it saves."""
    listed = prod(comb(len(axis) + count - 1, count) for axis, count in groups)
    stored = (operand.layout.stored_tiles for operand in operands)
    return listed <= _FEW_TILES or listed <= _LISTED_PER_STORED * sum(stored)


@dataclass
class Rewriter:
    draft: Draft
    operands: Sequence[Given]

    def visit(self, node: Node, chains: tuple[Chain, ...] = ()) -> Node:
        # A 16-bit float is widened before it is negated.
        if isinstance(node, Input) or (is_op(node, "cast") and _is_half_leaf(node.args[0])):
            leaf = node if isinstance(node, Input) else node.args[0]
            assert isinstance(leaf, Input)
            return signed_sum((s, cast(x, node.dtype)) for s, x in self._views(leaf, chains, True))
        if isinstance(node, Mask):
            ((_, guide),) = self._views(node.guide, chains, signed=False)
            return node.with_args([self.visit(node.args[0], chains), guide])
        folds: list[list[Chain]] = [[] for _ in node.args]
        for position, chain in self._folds(node) if isinstance(node, Contract) else ():
            folds[position].append(chain)
            chains = (*chains, chain)
        pairs = zip(node.args, folds, strict=True)
        return node.with_args([self._folded(arg, own, chains) for arg, own in pairs])

    def _folded(self, node: Node, folds: list[Chain], chains: tuple[Chain, ...]) -> Node:
        if not folds:
            return self.visit(node, chains)
        (indices, axis, exchange_sign), terms = folds[0], []
        tiles = rising_tiles(axis, tuple(range(len(indices))))
        for order, sign in signed_orders(len(indices), exchange_sign):
            exchanged = node.renamed({indices[n]: indices[to] for n, to in enumerate(order)})
            region = tiles.take(first_to_reach(tiles.coords, order))
            guide = self.draft.guide(sparse_layout((axis,) * len(indices), region), indices)
            terms.append((sign, masked(self._folded(exchanged, folds[1:], chains), guide)))
        return signed_sum(terms)

    def _folds(self, node: Contract) -> Iterator[tuple[int, Chain]]:
        """Groups of summed indices that one factor may permute, and the factor to fold for each."""
        cores = enumerate(map(_core, node.args))
        factors = [(n, x.labels, self.operands[x.slot]) for n, x in cores if isinstance(x, Input)]
        uses = Counter(index for arg in node.args for index in arg.free)
        still_open = {index for index in node.summed if uses[index] == 2}
        # The largest factor stays where it is.
        factors.sort(key=lambda factor: -prod(factor[2].layout.shape))
        for position, labels, (layout, groups) in factors:
            for axes, sign in groups:
                for other, other_labels, (other_layout, _) in factors:
                    shared = tuple(
                        i
                        for i in (labels[axis] for axis in axes)
                        if i in still_open and labels.count(i) == other_labels.count(i) == 1
                    )[:_LONGEST_FOLD]
                    axis, size = layout.tiling[axes[0]], prod(layout.shape)
                    pays = size >= min(
                        prod(other_layout.shape), _WORTH_A_PASS * axis.extent ** len(shared)
                    )
                    pays = pays and is_worth_listing([(axis, len(shared))], self.operands)
                    if other != position and len(shared) > 1 and len(axis) > 1 and pays:
                        still_open -= set(shared)
                        yield other, Chain(shared, axis, sign)

    def _views(self, leaf: Input, chains: Sequence[Chain], signed: bool) -> list[tuple[int, Input]]:
        """Plain leaves with their signs, whose sum is the operand in all tiles that matter."""
        layout, groups = self.operands[leaf.slot]
        own = list(_chains_of_axes(leaf.labels, layout.tiling, groups, chains))
        if all(group.axes in own for group in groups):
            return [(1, self.draft.moved(leaf, Place(leaf.slot, layout)) if groups else leaf)]
        blocks, signs = images(layout.blocks, layout.tiling, groups, own)
        kinds = {1: signs > 0, -1: signs < 0} if signed and (signs < 0).any() else {1: signs != 0}
        views = []
        for sign, rows in kinds.items():
            part = Blocks(blocks.pattern.take(rows), blocks.offsets[rows], blocks.strides[rows])
            views.append(
                (sign, self.draft.moved(leaf, Place(leaf.slot, with_blocks(layout, part))))
            )
        return views


def _is_half_leaf(node: Node) -> bool:
    return isinstance(node, Input) and is_half(node.dtype)


def _core(node: Node) -> Node:
    """Without the operations that take −x to minus their value for x."""
    while is_op(node, "neg") or is_op(node, "conj") or _is_odd_cast(node):
        node = node.args[0]
    return node


def _is_odd_cast(node: Node) -> bool:
    return is_op(node, "cast") and (kind_of(node.dtype) in "fc" or node.dtype.name == "int64")


def _chains_of_axes(
    labels: Sequence[int], tiling: Tiling, groups: Groups, chains: Sequence[Chain]
) -> Iterator[Order]:
    for group in groups:
        axis_of = {labels[axis]: axis for axis in group.axes}
        for chain in chains:
            axes = tuple(axis_of[index] for index in chain.indices if index in axis_of)
            if len(axes) > 1 and chain.axis.sizes == tiling[axes[0]].sizes:
                yield axes
