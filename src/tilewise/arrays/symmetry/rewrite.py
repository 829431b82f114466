"""Rewrites a form over symmetric operands into one over views of their unique tiles.

An operand is the difference of two views, of the tiles that equal a unique one and of those that
are its negative. Only tiles that matter are in them: a result needs only its own unique tiles, and

    Σ_cd X[cd]·Y[cd] = Σ_{tiles c ≤ d} (X[cd] ± X[dc] where c < d)·Y[cd]    if Y[dc] = ±Y[cd].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import comb, prod
from typing import NamedTuple

from tilewise.arrays.symmetry.names import held_within, leaf_count, renamed
from tilewise.notation.form import BINDING, BROADCAST, Form, Names, mentioned
from tilewise.structure.axis import Axis, Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, sparse_layout, with_blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import (
    Groups,
    Order,
    first_to_reach,
    images,
    rising_tiles,
    signed_orders,
    unique_pattern,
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
    foldable: bool  # whether adding its tiles up in its own type loses nothing


class Source(NamedTuple):
    """An operand of the new form: an old one through a layout, or with no slot a bare pattern."""

    slot: int | None
    layout: Layout


class Rewritten(NamedTuple):
    form: Form
    sources: tuple[Source, ...]


class _Chain(NamedTuple):
    """Only tiles of ``axis`` whose numbers do not fall along these names matter."""

    names: Names
    axis: Axis
    sign: int


def is_worth_listing(groups: Sequence[tuple[Axis, int]], operands: Sequence[Given]) -> bool:
    """Whether to list all unique tiles of groups, each an axis and how often it stands. For a
    banded matrix, that would cost far more than the half of the work that it saves."""
    listed = prod(comb(len(axis) + count - 1, count) for axis, count in groups)
    stored = (operand.layout.stored_tiles for operand in operands)
    return listed <= _FEW_TILES or listed <= _LISTED_PER_STORED * sum(stored)


def rewritten(
    form: Form,
    left: Names,
    operands: Sequence[Given],
    tiling: Tiling = (),
    groups: Groups = (),
    updates: bool = False,
) -> Rewritten:
    """The form for a result with these groups. With ``updates``, its first term is the target."""
    chains = tuple(
        _Chain(tuple(left[n] for n in axes), tiling[axes[0]], sign) for axes, sign in groups
    )
    rewriter = _Rewriter(operands)
    form = rewriter.visit(form, frozenset(left), chains)
    if groups:
        mask = rewriter.pattern(left, tiling, unique_pattern(tiling, groups))
        if updates:
            first, second, *others = form.parts
            second = Form("neg", second.parts) if second.kind == "minus" else second
            form = Form("sum", (first, Form("mask", (Form("sum", (second, *others)), mask))))
        else:
            form = Form("mask", (form, mask))
    return Rewritten(form, tuple(rewriter.sources))


@dataclass
class _Rewriter:
    operands: Sequence[Given]
    sources: list[Source] = field(default_factory=list)
    slot: int = 0  # of the next operand of the old form

    def visit(self, form: Form, held: frozenset[str], chains: tuple[_Chain, ...]) -> Form:
        if form.kind == "operand":
            return self._operand(form, chains, signed=True)
        if form.kind in BINDING:
            chains = tuple(chain for chain in chains if not set(chain.names) & set(form.names))
        inner = held_within(form, held)
        if form.kind == "mask":
            value = self.visit(form.parts[0], inner, chains)
            return form._replace(parts=(value, self._operand(form.parts[1], chains, signed=False)))
        folds: list[list[_Chain]] = [[] for _ in form.parts]
        if form.kind in ("product", "einsum"):
            summed = frozenset(form.names) if form.kind == "einsum" else inner - held
            for position, chain in self._folds(form.parts, summed):
                folds[position].append(chain)
                chains = (*chains, chain)
        parts = [
            self._folded(p, own, inner, chains) for p, own in zip(form.parts, folds, strict=True)
        ]
        return form._replace(parts=tuple(parts))

    def pattern(self, names: Names, tiling: Tiling, pattern: Pattern) -> Form:
        self.sources.append(Source(None, sparse_layout(tiling, pattern)))
        return Form("operand", (), names)

    def _folded(
        self, form: Form, folds: list[_Chain], held: frozenset[str], chains: tuple[_Chain, ...]
    ) -> Form:
        if not folds:
            return self.visit(form, held, chains)
        (names, axis, exchange_sign), slot = folds[0], self.slot
        tiles = rising_tiles(axis, tuple(range(len(names))))
        terms = []
        for order, sign in signed_orders(len(names), exchange_sign):
            self.slot = slot
            exchanged = renamed(form, {names[n]: names[to] for n, to in enumerate(order)})
            value = self._folded(exchanged, folds[1:], held, chains)
            region = tiles.take(first_to_reach(tiles.coords, order))
            term = Form("mask", (value, self.pattern(names, (axis,) * len(names), region)))
            terms.append(term if sign > 0 else Form("minus", (term,)))
        return Form("sum", tuple(terms))

    def _folds(self, parts: Sequence[Form], summed: frozenset[str]) -> Iterator[tuple[int, _Chain]]:
        """Groups of summed names that one factor may permute, and the factor to fold for each."""
        factors, slot = [], self.slot
        for position, part in enumerate(parts):
            core = part
            while core.kind in ("neg", "conj"):
                core = core.parts[0]
            if core.kind == "operand":
                factors.append((position, core.names, self.operands[slot]))
            slot += leaf_count(part, "operand")
        uses = [name for part in parts for name in mentioned(part)]
        open_names = {name for name in summed if uses.count(name) == 2} - {BROADCAST}
        # The largest factor stays where it is.
        factors.sort(key=lambda factor: -prod(factor[2].layout.shape))
        for position, names, (layout, groups, _) in factors:
            for axes, sign in groups:
                for other, other_names, (other_layout, _, foldable) in factors:
                    shared = tuple(
                        name
                        for name in (names[axis] for axis in axes)
                        if name in open_names and names.count(name) == other_names.count(name) == 1
                    )[:_LONGEST_FOLD]
                    axis, size = layout.tiling[axes[0]], prod(layout.shape)
                    pays = foldable and size >= min(
                        prod(other_layout.shape), _WORTH_A_PASS * axis.extent ** len(shared)
                    )
                    pays = pays and is_worth_listing([(axis, len(shared))], self.operands)
                    if other != position and len(shared) > 1 and len(axis) > 1 and pays:
                        open_names -= set(shared)
                        yield other, _Chain(shared, axis, sign)

    def _operand(self, form: Form, chains: Sequence[_Chain], signed: bool) -> Form:
        slot, (layout, groups, _) = self.slot, self.operands[self.slot]
        self.slot += 1
        own = list(_chains_of_axes(form.names, layout.tiling, groups, chains))
        if all(group.axes in own for group in groups):
            self.sources.append(Source(slot, layout))
            return form
        blocks, signs = images(layout.blocks, layout.tiling, groups, own)
        kinds = [signs > 0, signs < 0] if signed and (signs < 0).any() else [signs != 0]
        for rows in kinds:
            part = Blocks(blocks.pattern.take(rows), blocks.offsets[rows], blocks.strides[rows])
            self.sources.append(Source(slot, with_blocks(layout, part)))
        return Form("sum", (form, Form("minus", (form,)))) if len(kinds) > 1 else form


def _chains_of_axes(
    names: Names, tiling: Tiling, groups: Groups, chains: Sequence[_Chain]
) -> Iterator[Order]:
    for group in groups:
        axis_of = {names[axis]: axis for axis in group.axes}
        for chain in chains:
            axes = tuple(axis_of[name] for name in chain.names if name in axis_of)
            if len(axes) > 1 and chain.axis.sizes == tiling[axes[0]].sizes:
                yield axes
