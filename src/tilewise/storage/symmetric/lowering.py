"""Lowers a statement on symmetric arrays: which symmetry its result has, and where it is put."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import sqrt

from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Node, cast, combine, copy_as, is_op, is_zero, masked, uncast, widened
from tilewise.ir.program import Lowered, Place, Program
from tilewise.ir.request import Request, Structure
from tilewise.ir.statement import Statement
from tilewise.notation.form import Form
from tilewise.passes.conserve import inferred_rule, result_rule
from tilewise.passes.tiling import inherited_tiling, tiling_from
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Tensor, Value
from tilewise.storage.base import empty_beside_target
from tilewise.storage.symmetric.check import NOT_WITH_FERMIONS, asymmetry, tolerance
from tilewise.storage.symmetric.fusing import Fused, Fuser, can_fuse
from tilewise.storage.symmetric.proof import Prover, first_equal
from tilewise.storage.symmetric.rearrange import Arranged, averaged, rearranged, relabelled
from tilewise.storage.symmetric.storage import (
    Symmetric,
    Unique,
    arranged,
    arrangement_of,
    group_of,
    packed,
)
from tilewise.structure.axis import Tiling
from tilewise.structure.bundles import Arrangement
from tilewise.structure.layout import Layout, empty_layout
from tilewise.structure.rule import Rule, is_graded
from tilewise.tensors import convert
from tilewise.tensors.reductions import norm_of, reduce


def lower(request: Request) -> Lowered:
    # ``a * X["i,j"] + b * X["j,i"]`` is symmetric only if the numbers are equal.
    for_equal = lru_cache(maxsize=8)(lambda scalars: _Lowering(request, scalars).program())
    return lambda numbers: for_equal(
        first_equal([(type(x), x) for x in numbers]) if numbers else ()
    )


Unique.lowering = lower


class _Lowering:
    def __init__(self, request: Request, scalars: Sequence[int]) -> None:
        self.request, self.draft = request, Draft(request, is_structural=True)
        self.value, self.free = request.statement.value, request.statement.free
        structures = [spec.structure for spec in request.operands]
        self.groups = list(map(group_of, structures))
        self.prover = Prover(request, self.groups, scalars)
        self.fuser = Fuser(self.draft, list(map(arrangement_of, structures)), self.prover)

    def program(self) -> Program:
        draft, own = self.draft, self.request.target
        if isinstance(own, Layout):
            return draft.program(self._plain(own.tiling, draft.target))
        if own is None:
            leaves = sorted(self.value.inputs(), key=lambda leaf: not self.groups[leaf.slot])
            return draft.program(self._inheriting(tiling_from(self.request, leaves)))
        assert isinstance(own, Unique)
        if any(x.fermionic for x in own.tiling) and is_graded(self._rule(own.tiling), own.tiling):
            if own.declared:
                raise InvalidError(f"{NOT_WITH_FERMIONS}; the target was declared with one")
            return draft.program(self._inheriting(own.tiling))
        if is_zero(self.value) or self.prover.holds(self.value, self.free, own.group):
            is_kept = own.arrangement.is_complete
            fresh = own.arrangement if is_kept else Arrangement.packing(own.tiling, own.group)
            return draft.program(self._symmetric(fresh, own.declared))
        values = self._inheriting(own.tiling)
        if own.declared:
            draft.is_structural = False
            check = partial(_checked, self.request.statement, own)
            operands = draft.places[: len(self.groups)]
            values = draft.act("check symmetry", check, values, *operands, takes_run=True)
        return draft.program(values)

    def _inheriting(self, tiling: Tiling) -> Place:
        has_fermions = any(axis.fermionic for axis in tiling)
        if not has_fermions and (group := self.prover.provable(self.value, self.free, tiling)):
            return self._symmetric(Arrangement.packing(tiling, group), declared=False)
        if (own := self.request.target) is None:
            return self._plain(inherited_tiling(self.request, True), None)
        return self._plain(tiling, empty_beside_target(self.draft, tiling, own.rule))

    def _plain(self, tiling: Tiling, target: Place | Structure | None) -> Place:
        value = self.fuser.visit(self.value)
        if target is None and self.fuser.has_finer_tiles and tiling:
            target = empty_layout(tiling)
        result = self.draft.assign(value, target)
        if (rule := self._rule(tiling)) is None:
            return result
        old = [target] if isinstance(target, Place) else []
        return self.draft.act("with its rule", partial(_ruled, tiling, rule), result, *old)

    def _symmetric(self, goal: Arrangement, declared: bool) -> Place:
        """A term that cannot take all the bundles is computed apart, and packed."""
        draft, own, value = self.draft, self.request.target, self.value
        fused = {
            axes: self.fuser.fused(tuple(self.free[n] for n in axes), bundle)
            for axes, bundle in goal.columns
            if bundle and goal.is_complete
        }
        core = value.args[0] if is_op(value, "cast") and is_op(value.args[0], "add") else value
        kinds: dict[tuple[Fused, ...], list[Node]] = {}
        for term in core.args if is_op(core, "add") else [core]:
            takes = tuple(x for x in fused.values() if can_fuse(term, x.members))
            kinds.setdefault(takes, []).append(term)
        # What is left out of a cell is missing from each of its images too.
        gain, every = sqrt(goal.images) * self.request.screened, tuple(fused.values())
        if len(kinds) == 1 and (every not in kinds or not fused):
            result = self._apart(value, next(iter(kinds)), goal, gain)
        else:
            labels = [fused[axes].label if x else self.free[axes[0]] for axes, x in goal.columns]
            terms = [self.fuser.visit(term, every) for term in kinds.pop(every, ())]
            for takes, others in kinds.items():
                place = self._apart(combine("add", others), takes, goal, gain)
                terms.append(draft.read(draft.act("values", _tensor, place), core.dtype, labels))
            target = self._beside(goal.fused)
            if isinstance(own, Unique) and own.arrangement == goal:
                target = Place(draft.target_place.register, own.layout)
            whole, copies = cast(combine("add", terms), value.dtype), draft.statement.copies
            result = draft.update(whole, labels, target, gain, copies=copies)
        former = empty_layout(own.tiling, own.rule) if own and own.rule else None
        finish = partial(_finished, goal, self._rule(goal.tiling), former, declared)
        return draft.act("as symmetric", finish, result)

    def _apart(self, node: Node, takes: Sequence[Fused], goal: Arrangement, gain: float) -> Place:
        """Along the axes of other bundles, only the boxes that hold their cells are computed."""
        draft, tiling, kept = self.draft, list(goal.tiling), []
        value, indices = self.fuser.visit(node, tuple(takes)), {x.members: x.label for x in takes}
        for column in goal.bundled:
            if (members := tuple(self.free[n] for n in column.axes)) in indices:
                kept.append(column)
            elif column.bundle and column.bundle.is_complete and not is_zero(node):
                region = column.bundle.region
                value = copy_as(masked(widened(value), draft.guide(region, members)), node.dtype)
                for n, axis in zip(column.axes, region.tiling, strict=True):
                    tiling[n] = axis
        own = Arrangement.of(tuple(tiling), kept)
        groups = (tuple(self.free[n] for n in axes) for axes, _ in own.columns)
        labels = [indices.get(members, members[0]) for members in groups]
        result = draft.update(value, labels, self._beside(own.fused), gain)
        return draft.act("pack", lambda x: rearranged(Arranged(x, own), goal), result)

    def _beside(self, tiling: Tiling) -> Place | Layout:
        exists = self.request.target_exists
        return empty_beside_target(self.draft, tiling) if exists else empty_layout(tiling)

    def _rule(self, tiling: Tiling) -> Rule | None:
        if not any(spec.structure.rule for spec in self.request.operands):
            return None
        specs = tuple(
            x._replace(structure=x.structure.outline) if isinstance(x.structure, Unique) else x
            for x in self.request.operands
        )
        return inferred_rule(self.request._replace(operands=specs), tiling)


def _tensor(values: Arranged) -> Tensor:
    return values.tensor


def _ruled(tiling: Tiling, rule: Rule, result: Tensor, old: Tensor | None = None) -> Tensor:
    is_settled = result is old or result.layout.rule or result.layout.tiling != tiling
    return result if is_settled else relabelled(result, tiling, rule)


def _finished(
    goal: Arrangement,
    inferred: Rule | None,
    former: Layout | None,
    declared: bool,
    result: Arranged | Tensor,
) -> Value:
    values = Arranged(result, goal) if isinstance(result, Tensor) else result
    new = Symmetric.of(values, inferred, declared)
    if former is None or former.rule == inferred or not isinstance(new, Symmetric):
        return new
    return Symmetric.of(arranged(new), _kept_rule(former, new.structure), declared)


@lru_cache(maxsize=64)
def _kept_rule(former: Layout, own: Unique) -> Rule | None:
    return result_rule(former, own.rule, own.outline.blocks.pattern)


def _checked(
    statement: Statement, own: Unique, run: Running, values: Value, *operands: Value
) -> Value:
    """Values whose symmetry could not be proved, for a target that was declared to have it."""
    is_pretended = run.options.rehearsal is not None and not run.options.rehearsal.is_live
    rule, group = values.structure.rule, own.group
    if is_pretended or not asymmetry(values, group.generators, norm_of(values)):
        return packed(arranged(values), group, rule, declared=True)
    # Terms that nearly cancel leave their own rounding behind, and screening its error, which
    # counts once as it stands and once permuted.
    scale, root = 2 * run.error / (tolerance(values.dtype) or 1), uncast(statement.value)
    for term in root.args if is_op(root, "add") else (root,):
        alone = Statement(copy_as(term, values.dtype), statement.free, statement.names)
        like = empty_layout(own.tiling)
        scale += norm_of(evaluate(alone, (), operands, run.numbers, like)[0])
    if failure := asymmetry(values, group.generators, scale):
        raise InvalidError(f"{failure}; the target was declared to be")
    result = Symmetric.of(averaged(arranged(values), group), rule, declared=True)
    if run.error:
        whole = convert.identity(len(own.tiling))
        run.error += reduce("norm", Form("sum", (whole, Form("minus", (whole,)))), [values, result])
    return result
