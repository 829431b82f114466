"""Arrays with symmetric or antisymmetric groups of axes, which store only their unique tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import sqrt
from typing import Any

import numpy as np

from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Input, Node, combine, copy_as, is_op, is_zero, masked, uncast, widened
from tilewise.ir.program import Lowered, Place, Program
from tilewise.ir.request import SAME, Packing, Request
from tilewise.ir.statement import Statement
from tilewise.notation.form import Form
from tilewise.passes.tiling import tiling_from
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Tensor, Value
from tilewise.storage.base import Storage, empty_beside_target
from tilewise.storage.symmetric.check import (
    asymmetry,
    check_sign,
    check_unique,
    mean,
    tolerance,
    unique_part,
)
from tilewise.storage.symmetric.proof import Prover, first_equal
from tilewise.storage.symmetric.rewrite import Chain, Given, Rewriter, is_worth_listing
from tilewise.structure.axis import Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, empty_layout, sparse_layout, view_of, with_blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.permutations import (
    Group,
    Groups,
    as_groups,
    images,
    permutation_count,
    unique_pattern,
)
from tilewise.structure.rule import Rule
from tilewise.tensors import convert
from tilewise.tensors.reductions import norm_of, reduce


@dataclass(frozen=True, eq=False)
class Unique(Packing):
    layout: Layout
    groups: Groups
    # Inherited symmetry gives way to values that lack it; declared symmetry refuses them.
    declared: bool

    precedence = 20

    @property
    def rule(self) -> Rule | None:
        return self.layout.rule

    @cached_property
    def signed_views(self) -> list[Layout]:
        """Of all the tiles that equal a unique one, and then of any that negate one."""
        blocks, signs = images(self.layout.blocks, self.tiling, self.groups, ())
        kinds = [signs > 0, signs < 0][: 1 + (signs < 0).any()]
        parts = (
            Blocks(blocks.pattern.take(n), blocks.offsets[n], blocks.strides[n]) for n in kinds
        )
        return [with_blocks(self.layout, part) for part in parts]

    def cover(self) -> Layout:
        tiles = images(self.layout.blocks, self.tiling, self.groups, ())[0].pattern
        return sparse_layout(self.tiling, tiles.project(tiles.indices)[0], self.rule)

    def lower(self, request: Request) -> Lowered:
        # ``a * X["i,j"] + b * X["j,i"]`` is symmetric only if the numbers are equal.
        for_equal = lru_cache(maxsize=8)(lambda scalars: _Lowering(request, scalars).program())
        return lambda numbers: for_equal(first_equal([(type(x), x) for x in numbers]))


class Symmetric(Storage):
    kind = "symmetric"
    structure: Unique

    def __init__(self, unique: Tensor, groups: Groups, declared: bool = True) -> None:
        super().__init__(Unique(unique.layout, groups, declared), unique)

    @property
    def groups(self) -> Groups:
        return self.structure.groups

    def outline(self) -> Layout:
        return self.tensor.layout

    def expanded(self) -> Tensor:
        return self.part(tuple(range(len(axis)) for axis in self.structure.tiling))

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        views = [self.tensor.viewed(*view_of(own, chosen)) for own in self.structure.signed_views]
        if len(views) == 1:
            return views[0]
        whole, like = convert.identity(len(chosen)), empty_layout(views[0].layout.tiling)
        difference = Form("sum", (whole, Form("minus", (whole,))))
        return evaluate(difference, whole.names, views, (), like, self.dtype)[0]

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage | Tensor:
        unique, groups = copy(self.tensor), self.groups
        if unique.dtype.kind == "b":
            # A value and its negative are both true.
            groups = tuple(Group(group.axes, 1) for group in groups)
        is_signed = any(group.sign < 0 for group in groups)
        if is_signed and unique.dtype != self.dtype and not _has_negatives(unique):
            return copy(self.expanded())
        return Symmetric(unique, groups, self.structure.declared)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        facts = {
            "symmetric": [axes for axes, sign in self.groups if sign > 0],
            "antisymmetric": [axes for axes, sign in self.groups if sign < 0],
            "declared": self.structure.declared,
        }
        return facts, {"unique": self.tensor}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Storage:
        unique = tensors["unique"]
        groups = as_groups(facts["symmetric"], facts["antisymmetric"], unique.layout.tiling)
        check_sign(unique.dtype, groups)
        check_unique(unique.layout, groups)
        return cls(unique, groups, bool(facts["declared"]))


def _has_negatives(values: Tensor) -> bool:
    """Whether the type holds the negative of each value."""
    if values.dtype.kind != "i" or 0 in values.layout.shape:
        return values.dtype.kind != "u"
    least = reduce("min", convert.identity(len(values.layout.shape)), [values])
    return bool(least > np.iinfo(values.dtype).min)


class _Lowering:
    def __init__(self, request: Request, scalars: Sequence[int]) -> None:
        self.request, self.draft, self.value = request, Draft(request), request.statement.value
        structures = [spec.structure for spec in request.operands]
        self.operands = [
            Given(x.layout, x.groups) if isinstance(x, Unique) else Given(spec.layout, ())
            for x, spec in zip(structures, request.operands, strict=True)
        ]
        self.prover = Prover(request, [given.groups for given in self.operands], scalars)
        self.rewriter = Rewriter(self.draft, self.operands)

    def program(self) -> Program:
        draft, own = self.draft, self.request.target
        if isinstance(own, Unique):
            return draft.program(self._into(own))
        if own is None and (groups := self.prover.provable(tiling := self._inherited_tiling())):
            return draft.program(self._proved(tiling, groups, None))
        return draft.finish(self.rewriter.visit(self.value))

    def _into(self, own: Unique) -> Place:
        draft = self.draft
        if is_zero(self.value) or self.prover.holds(own.groups):
            return self._proved(own.tiling, own.groups, own)
        blank = empty_beside_target(draft, own.tiling, own.rule)
        values = draft.assign(self.rewriter.visit(self.value), blank)
        if not own.declared:
            return values
        operands = [Place(register) for register in range(len(self.operands))]
        check = partial(_checked, self.request.statement, own.groups)
        return draft.act("check symmetry", check, values, *operands, takes_run=True)

    def _proved(self, tiling: Tiling, groups: Groups, own: Unique | None) -> Place:
        """Only the unique tiles are computed, unless listing them would cost more than it saves."""
        draft, free, value = self.draft, self.request.statement.free, self.value
        sizes = [(tiling[axes[0]], len(axes)) for axes, _ in groups]
        target: Place | Layout = empty_layout(tiling)
        if is_unique := is_zero(value) or is_worth_listing(sizes, self.operands):
            chains = (Chain(tuple(free[n] for n in x), tiling[x[0]], sign) for x, sign in groups)
            value = value if is_zero(value) else self._masked(value, tuple(chains), tiling, groups)
            target = Place(draft.target_place.register, own.layout) if own else target
        else:
            value = self.rewriter.visit(value)
            target = empty_beside_target(draft, tiling, own.rule) if own else target
        # What is left out of a unique tile is missing from each of its images too.
        result = draft.assign(value, target, sqrt(permutation_count([g.axes for g in groups])))
        if not is_unique:
            result = draft.act("unique tiles", partial(unique_part, groups=groups), result)
        pack = partial(Symmetric, groups=groups, declared=own is not None and own.declared)
        return draft.act("as symmetric", pack, result)

    def _masked(
        self, node: Node, chains: tuple[Chain, ...], tiling: Tiling, groups: Groups
    ) -> Node:
        """In the unique tiles. A first term that is the target stays apart, for an update."""
        if is_op(node, "cast") and is_op(node.args[0], "add"):
            return node.with_args([self._masked(node.args[0], chains, tiling, groups)])
        unique = sparse_layout(tiling, unique_pattern(tiling, groups))
        guide = self.draft.guide(unique, self.request.statement.free)
        value = self.rewriter.visit(node, chains)
        if is_op(node, "add") and self._is_target(uncast(node.args[0])):
            return combine("add", [value.args[0], masked(combine("add", value.args[1:]), guide)])
        return copy_as(masked(widened(value), guide), node.dtype)

    def _is_target(self, node: Node) -> bool:
        is_same = isinstance(node, Input) and self.request.operands[node.slot].alias == SAME
        return is_same and isinstance(node, Input) and node.labels == self.request.statement.free

    def _inherited_tiling(self) -> Tiling:
        leaves = sorted(self.value.inputs(), key=lambda leaf: not self.operands[leaf.slot].groups)
        return tiling_from(self.request, leaves)


def _checked(
    statement: Statement, groups: Groups, run: Running, values: Tensor, *operands: Value
) -> Symmetric:
    """Values whose symmetry could not be proved, for a target that was declared to have it."""
    is_pretended = run.options.rehearsal is not None and not run.options.rehearsal.is_live
    if not is_pretended and asymmetry(values, groups, norm_of(values)):
        # Terms that nearly cancel leave their own rounding behind, and screening its error, which
        # counts once as it stands and once exchanged.
        scale, root = 2 * run.error / (tolerance(values.dtype) or 1), uncast(statement.value)
        like = empty_layout(values.layout.tiling)
        for term in root.args if is_op(root, "add") else (root,):
            alone = Statement(copy_as(term, values.dtype), statement.free, statement.names)
            scale += norm_of(evaluate(alone, (), operands, run.numbers, like)[0])
        if failure := asymmetry(values, groups, scale):
            raise InvalidError(f"{failure}; the target was declared to be")
        # Tiles on the diagonal are stored whole, and must not keep what is left of either.
        whole, (form, scalars) = convert.identity(len(like.shape)), mean(len(like.shape), groups)
        given, values = (
            values,
            evaluate(form, whole.names, [values], scalars, convert.emptied(values))[0],
        )
        if run.error:
            run.error += reduce(
                "norm", Form("sum", (whole, Form("minus", (whole,)))), [given, values]
            )
    return Symmetric(unique_part(values, groups), groups)
