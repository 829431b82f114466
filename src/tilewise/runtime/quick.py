"""Statements that the compiled planner takes, so that a new layout costs microseconds.

All that does not depend on sizes is settled once, in a template. Whether a statement comes this way
depends on its layouts alone, so its bits never depend on what ran before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.compute.scope import Options
from tilewise.dtypes import TUNED, DType
from tilewise.errors import Error
from tilewise.ir.nodes import Contract, Fold, Node, Symmetrised, is_multilinear
from tilewise.ir.request import Request, Spec
from tilewise.ir.statement import Statement
from tilewise.passes.conserve import inferred_rule
from tilewise.passes.legs import mismatch
from tilewise.passes.terms import Term, term_of_statement, term_recipe, term_rule
from tilewise.passes.tiling import axis_sources
from tilewise.plan.flat import flat_statement
from tilewise.plan.recipe import MOST_LEAVES, recipe_of
from tilewise.plan.statement import analyse
from tilewise.runtime.called import Quick
from tilewise.runtime.networks import is_network
from tilewise.runtime.runner import Runner
from tilewise.runtime.sketches import Sketch, rough_sketch, sketch_of, sketch_of_target
from tilewise.runtime.tensor import Value
from tilewise.structure.axis import Tiling, moduli_of, same_charges
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout, packed_from_table
from tilewise.structure.rule import Rule, rule_moduli
from tilewise.structure.signs import parity_changes
from tilewise.tables.recipe import Elementwise, Pair, Recipe

_MOST_ELEMENTS, _MOST_ON_CARDS = 1 << 20, 1 << 27  # of an operand
_TEMPLATE_BYTES, _LITTLE = 16 << 10, 1 << 20
_FLOPS_OF_A_SHORT_SUM = 32  # for each element of the result
_TERM_TYPES = frozenset(map(np.dtype, "fdFD"))


class Given(Protocol):
    """The arguments of a statement."""

    target: Value | None
    options: Options

    def backend(self) -> Backend: ...

    def specs(self) -> tuple[Spec, ...]: ...

    def request(self, specs: tuple[Spec, ...], like: Layout | None) -> Request:
        """For any layouts of the operands and of the target."""


class _Template:
    """A recipe on operands of given ranks, types and kinds, and for many factors sketches.

    It comes from a typed request, or from a fermionic term, which needs none.
    """

    def __init__(
        self, recipe: Recipe, backend: Any, request: Request | None, term: Term | None
    ) -> None:
        self.recipe, self.backend, self.request, self.term = recipe, backend, request, term
        self.dtype = recipe.steps[-1].dtype if request is None else request.statement.value.dtype
        if backend.on_host:
            self.planner = backend.planner_for(recipe)
        else:
            from tilewise.runtime.tabled import TablePlanner

            operands = len(term.labels) if term else len(request.operands) if request else 0
            self.planner = TablePlanner(recipe, operands)
        self.leaves = [leaf.operand for leaf in recipe.leaves]
        self.has_blocks = recipe.is_sparse or any(leaf.is_sparse for leaf in recipe.leaves)
        # The axes that must have equal tiles, as places among the operands and then the target.
        places: dict[int, list[tuple[int, int]]] = {}
        for leaf in recipe.leaves:
            for axis, index in enumerate(leaf.indices * (leaf.is_sparse and leaf.operand >= 0)):
                places.setdefault(index, []).append((leaf.operand, axis))
        self.alike = [(*own[0], *other) for own in places.values() for other in own[1:]]
        # A leg of extent 1 that is summed against no rule moves its charge into the total.
        self.summed = [own for index, own in places.items() if index >= recipe.rank]
        self.of_result = [(*own[0], -1, n) for n, own in places.items() if n < recipe.rank]
        if request is None:
            self.axes = [places[index][0] for index in range(len(places))]
        elif request.target is None:
            self.axes = axis_sources(request, recipe.is_sparse)
        products = sum([type(step) is Pair for step in recipe.steps])
        self.is_one_product = request is not None and products == 1
        # On a card, one pass over whole buffers is planned more quickly without tables.
        self.is_flat = bool(request and not backend.on_host and flat_statement(request.statement))
        self.term_rules: dict[object, tuple[bool, Rule | None]] = {}
        self.fits: dict[object, bool] = {}
        self.rules: dict[object, Rule | None] = {}

    @property
    def statement(self) -> Statement:
        if self.request is not None:
            return self.request.statement
        assert self.term is not None
        return self.term.statement(self.dtype)

    def runner(self, layouts: list[Any], options: Options, given: Given | None) -> Runner | None:
        """For the operands' layouts, and then the target's or None."""
        target, recipe = layouts[-1], self.recipe
        if self.is_flat and len({*layouts} - {None}) == 1:
            return None
        alike = self.alike + self.of_result if target and recipe.is_sparse else self.alike
        for one, first, other, second in alike:
            mine, theirs = layouts[one].tiling[first], layouts[other].tiling[second]
            if mine is not theirs and not same_charges(mine, theirs):
                return None
        is_known, rule = self._rule_of_term(layouts) if self.has_blocks else (True, None)
        if not is_known and not (given and self._legs_fit(layouts, given)):
            return None
        tables = [layouts[n].table for n in self.leaves]
        if given is None:
            if target is not None and target.rule != rule:
                return None
            tables += [parity_changes(layouts[slot].tiling[axis]) for slot, axis in self.axes]
        calls = self.planner.plan(tables, options.threads)
        if calls and not self._is_lean(calls, layouts, options):
            # Where arithmetic counts, the general planner merges a slice at a time.
            is_short = calls.flops < _FLOPS_OF_A_SHORT_SUM * calls.elements
            calls = self.planner.plan(tables, options.threads, merges=False) if is_short else None
        if calls is None or not self._is_lean(calls, layouts, options):
            return None
        if calls.table is None:
            assert target is not None
            return self._finished(calls, target, options)
        if target is None:
            tiling = tuple([layouts[slot].tiling[axis] for slot, axis in self.axes[: recipe.rank]])
        elif target.shape != _extents(calls.table):
            return None
        else:
            tiling = target.tiling
        if recipe.is_sparse and given and not is_known:
            rule = self._inferred_rule(layouts, tiling, given)
        if target is not None and target.rule is not None and target.rule != rule:
            return None
        layout = packed_from_table(tiling, recipe.is_sparse, calls.table, rule, calls.elements)
        return self._finished(calls, layout, options)

    def _finished(self, calls: Any, layout: Layout, options: Options) -> Runner | None:
        if self.backend.on_host:
            return Quick(self, calls, layout)
        tabled: Runner | None = self.planner.runner(calls, layout, self, options)
        return tabled

    def _rule_of_term(self, layouts: list[Any]) -> tuple[bool, Rule | None]:
        """Whether it is a term whose legs plainly fit; and if so, the result's rule."""
        first, last = layouts[0], layouts[-2:][0]
        if self.term is None or first.rule is None or last.rule is None:
            return False, None
        if (moduli := rule_moduli(first.rule, first.tiling)) != rule_moduli(last.rule, last.tiling):
            return False, None
        key = (first.rule._signature, last.rule._signature, moduli)
        if (known := self.term_rules.get(key)) is None:
            rules = [layout.rule for layout in layouts[:-1]]
            known = self.term_rules[key] = term_rule(self.term, rules, moduli)
        return known

    def _legs_fit(self, layouts: list[Any], given: Given) -> bool:
        """False also where that depends on their charges."""
        if (fits := self.fits.get(key := _kinds_of_rules(layouts))) is None:
            request = Request(self.statement, given.specs())
            fits = self.fits[key] = mismatch(request, by_arrows=True) is None
        return fits

    def _inferred_rule(self, layouts: list[Any], tiling: Tiling, given: Given) -> Rule | None:
        key = _kinds_of_rules(layouts)
        for own in self.summed:
            if len(own) != 2 or not (key[own[0][0]] and key[own[1][0]]):
                axes = [layouts[slot].tiling[axis] for slot, axis in own]
                key += tuple([axis.charges if axis.extent == 1 else None for axis in axes])
        if key not in self.rules:
            self.rules[key] = inferred_rule(Request(self.statement, given.specs()), tiling)
        return self.rules[key]

    def _is_lean(self, calls: Any, layouts: list[Any], options: Options) -> bool:
        """One product takes less scratch than its tensors hold, as the general planner's does."""
        if calls.scratch > (options.memory_limit or calls.scratch):
            return False
        if calls.scratch <= _LITTLE or not self.is_one_product:
            return True
        held = calls.elements + sum([layout.elements for layout in layouts if layout])
        return bool(calls.scratch < held * self.dtype.itemsize)


def _kinds_of_rules(layouts: list[Any]) -> tuple[object, ...]:
    return tuple([x and x.rule and (x.rule._signature, *map(moduli_of, x.tiling)) for x in layouts])


def _extents(table: bytes) -> tuple[int, ...]:
    words, extents, place = memoryview(table).cast("q"), [], 1
    for _ in range(words[0]):
        place += 1 + words[place + 1]
        extents.append(words[place])
    return tuple(extents)


class _Unsuited(NamedTuple):
    needs_sketches: bool


_templates: Cache[_Template | _Unsuited] = Cache(
    least_bytes=32 << 20, most_bytes=256 << 20, spared=64
)


def quick_runner(facts: list[Any], layouts: list[Any], given: Given) -> Runner | None:
    """``facts`` tell the statement from others, but for the structures of its operands and of its
    target, which is last and may be None."""
    target, kinds = layouts[-1], []
    if len(layouts) > MOST_LEAVES + 1:
        return None
    for layout in layouts[:-1]:
        if not _is_small(layout, _MOST_ELEMENTS) and not _is_small(layout, _most(given.backend())):
            return None
        kinds.append(~len(layout.shape) if layout.sparse else len(layout.shape))
    if target is not None:
        if (
            type(target) is not Layout
            or not target.is_small
            or (target.elements > _MOST_ELEMENTS and target.elements > _most(given.backend()))
            or 0 in target.shape
        ):
            return None
        kinds += (len(target.shape), target.sparse, target.elements > 0)
    # With neither operands nor a target, the options tell the device.
    key = (
        (*facts, *kinds) if len(layouts) > 1 or given.target else (*facts, *kinds, given.backend())
    )
    if (found := _templates.get(key)) is None:
        sketches = [rough_sketch(x) for x in layouts if x is not None]
        found = _template(given, sketches, target, is_rough=True)
        _templates.put(key, found, _TEMPLATE_BYTES)
    if type(found) is _Unsuited and found.needs_sketches:
        sketches = list(map(sketch_of, layouts[:-1]))
        sketches += [] if target is None else [sketch_of_target(target)]
        if (found := _templates.get(key := (*key, *sketches))) is None:
            found = _template(given, sketches, target, is_rough=False)
            _templates.put(key, found, _TEMPLATE_BYTES)
    return found.runner(layouts, given.options, given) if type(found) is _Template else None


def _template(
    given: Given, sketches: Sequence[Sketch], target: Layout | None, is_rough: bool
) -> _Template | _Unsuited:
    backend, specs, existing = given.backend(), given.specs(), given.target
    is_spread = any(spec.is_spread for spec in specs) or (existing and existing.spread)
    has_blocks = any(sketch.tiles is not None for sketch in sketches[: len(specs)])
    if is_spread or not _most(backend) or not (backend.on_host or has_blocks):
        return _Unsuited(False)
    with_target = existing is not None and target is not None and target.elements > 0
    stand_ins = [sketch.stand_in() for sketch in sketches]
    own = tuple(spec._replace(structure=x) for spec, x in zip(specs, stand_ins, strict=False))
    try:
        request = given.request(own, target and stand_ins[-1])
    except Error:  # the general route will raise it, about the real operands
        return _Unsuited(False)
    if is_network(request):
        return _Unsuited(False)
    if target is None and (term := _plain_product(request)):
        sparse = [spec.layout.sparse for spec in own]
        return _Template(term_recipe(term, own[0].dtype, sparse), backend, request, term)
    nodes = list(request.statement.value.walk())
    # What absent tiles do to a product or a least value is settled from the pattern.
    if any(
        isinstance(x, Symmetrised) or (has_blocks and isinstance(x, Fold) and x.op != "largest")
        for x in nodes
    ):
        return _Unsuited(False)
    if is_rough and any(isinstance(x, Contract) and _factors(x) > 2 for x in nodes):
        return _Unsuited(True)
    recipe = recipe_of(analyse(request), with_target)
    if recipe is None or not (backend.on_host or _suits_tables(recipe)):
        return _Unsuited(False)
    return _Template(recipe, backend, request, None)


def _suits_tables(recipe: Recipe) -> bool:
    """Whether it is one map, or products that the general planner would give no fewer passes.

    That one takes batches, folds numbers into products, and adds those to what needs no map.
    """
    *steps, last = recipe.steps
    pairs = [x for x in steps if isinstance(x, Pair) and x.dtype in TUNED and not x.groups[0]]
    if not steps or len(pairs) < len(steps) or not recipe.is_sparse:
        return not steps
    assert isinstance(last, Elementwise)
    others = [1 << n for n, tensor in enumerate(last.inputs) if tensor < len(recipe.leaves)]
    rest = last.formula(sum(others)) if len(others) == len(last.inputs) - 1 else None
    return pairs[-1].ends or (rest is not None and len(rest.program) > 1)


def _plain_product(request: Request) -> Term | None:
    """A contraction of two arrays that are both dense or both sparse, with no conversion."""
    if len(request.operands) != 2 or not (term := term_of_statement(request.statement)):
        return None
    a, b = request.operands
    is_alike = a.dtype == b.dtype == request.statement.value.dtype and a.dtype in _TERM_TYPES
    is_product = len(term.labels) == 2 and 0 < term.rank < len(term.names) and not term.negated
    return term if is_alike and is_product and a.layout.sparse == b.layout.sparse else None


def signed_runner(
    term: Term, layouts: list[Any], dtype: DType, backend: Backend, options: Options
) -> Runner | None:
    """For fermionic factors, whose signs cost no pass. Last comes the target's layout or None."""
    if not (most := _most(backend)) or dtype not in _TERM_TYPES:
        return None
    *factors, target = layouts
    for layout, labels in zip(layouts, (*term.labels, range(term.rank)), strict=True):
        if layout and not (_is_small(layout, most) and len(layout.shape) == len(labels)):
            return None
    if not all(x.is_graded for x in factors) or (target and target.sparse != (term.rank > 0)):
        return None
    rules = [layout.rule for layout in factors]
    key = (term, dtype, backend, target is None, *[rule.signs for rule in rules])
    if type(template := _templates.get(key)) is not _Template:
        recipe = term_recipe(term, dtype, [True] * len(rules), rules, target is not None)
        _templates.put(key, template := _Template(recipe, backend, None, term), _TEMPLATE_BYTES)
    return template.runner(layouts, options, None)


def _most(backend: Backend) -> int:
    """The elements of an operand up to which a back end's statements may come this way."""
    if not backend.on_host:
        return _MOST_ON_CARDS
    return _MOST_ELEMENTS if hasattr(type(backend), "planner_for") else 0


def _is_small(layout: Any, most: int) -> bool:
    return type(layout) is Layout and layout.is_small and 0 < layout.elements <= most


def _factors(node: Node) -> int:
    if is_multilinear(node):
        return sum(map(_factors, node.args))
    return int(bool(node.free))
