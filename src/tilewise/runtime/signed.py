"""Small fermionic terms, on a back end that plans them natively, where a sign costs no pass.

As in ``runtime.quick``, whether a statement comes this way depends on its layouts alone.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewise.compute.backend import Backend, share_bytes
from tilewise.compute.scope import Options
from tilewise.dtypes import DType
from tilewise.ir.statement import Statement
from tilewise.passes.grading.terms import Term, signed_recipe
from tilewise.runtime.quick import MOST_ELEMENTS, Quick
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, same_charges
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout, packed_from_table
from tilewise.structure.rule import Rule, rule_moduli
from tilewise.structure.signs import parity_changes

_TYPES = frozenset(map(np.dtype, "fdFD"))

_runners: Cache[Quick | bool] = Cache(least_bytes=16 << 20, most_bytes=256 << 20, spared=128)


def run_term(term: Term, operands: Sequence[Any], target: Any, options: Options) -> Outcome | None:
    """None if the statement must take the general route."""
    is_recorded = options.tape is not None or options.trace is not None
    if is_recorded or options.kernels or options.threshold:
        return None
    dtype, backend = operands[0].dtype, operands[0].backend
    key = [term, dtype, backend, options.planning]
    for x in operands if target is None else (*operands, target):
        if type(x) is not Tensor or x.dtype != dtype or x.backend is not backend or x.spread:
            return None
        key.append(x.layout)
    if target is not None and any(share_bytes(x.buffer, target.buffer) for x in operands):
        return None
    if (runner := _runners.get(facts := tuple(key))) is None:
        layouts: list[Layout] = key[4:]  # type: ignore[assignment]
        runner = _runner(term, layouts, dtype, backend, options) or False
        _runners.put(facts, runner, getattr(runner, "nbytes", 0) + sum([x.nbytes for x in layouts]))
    return runner.run(target, operands, (), options) if isinstance(runner, Quick) else None


class _Template:
    """A term on operands with given arrows."""

    def __init__(
        self,
        term: Term,
        signs: tuple[tuple[int, ...], ...],
        dtype: DType,
        backend: Any,
        with_target: bool,
    ) -> None:
        self.term, self.dtype, self.backend = term, dtype, backend
        arrows = [[-x for x in own] if c else own for own, c in zip(signs, term.conj, strict=True)]
        self.recipe = signed_recipe(term, arrows, dtype, with_target)
        self.planner = self.recipe and backend.planner_for(self.recipe)
        found = dict(zip(sum(term.labels, ()), [x for own in arrows for x in own], strict=True))
        self.arrows = tuple([found[index] for index in range(term.rank)])

    @property
    def statement(self) -> Statement:
        return self.term.statement(self.dtype)


_template = lru_cache(maxsize=1024)(_Template)


def _runner(
    term: Term, layouts: Sequence[Layout], dtype: DType, backend: Backend, options: Options
) -> Quick | None:
    """The layouts are those of the factors, and then of the target if there is one."""
    is_native = hasattr(type(backend), "planner_for") and options.execution_space is None
    if not is_native or dtype not in _TYPES:
        return None
    if not all(0 < x.elements <= MOST_ELEMENTS and x.is_small for x in layouts):
        return None
    factors, axes, rules = layouts[: len(term.labels)], dict[int, Axis](), list[Rule]()
    for layout, labels in zip(factors, term.labels, strict=True):
        if layout.rule is None or not layout.is_graded or len(labels) != len(layout.tiling):
            return None
        rules.append(layout.rule)
        for index, axis in zip(labels, layout.tiling, strict=True):
            if (known := axes.setdefault(index, axis)) is not axis and not same_charges(
                known, axis
            ):
                return None
    moduli = rule_moduli(rules[0], factors[0].tiling)
    if rule_moduli(rules[-1], factors[-1].tiling) != moduli:
        return None
    target = layouts[-1] if len(layouts) > len(factors) else None
    template = _template(term, tuple([x.signs for x in rules]), dtype, backend, bool(target))
    ordered = [axes[index] for index in range(len(axes))]
    tiling = tuple(ordered[: term.rank])
    rule = _rule(template.arrows, tuple([x.total for x in rules]), term.conj, moduli)
    if not template.planner or (target and (target.tiling, target.rule) != (tiling, rule)):
        return None
    tables = [*[x.table for x in layouts], *map(parity_changes, ordered)]
    calls = template.planner.plan(tables, options.threads)
    if calls is None or calls.scratch > (options.memory_limit or calls.scratch):
        return None
    if target is not None:
        return Quick(template, calls, target, in_place=True) if calls.table is None else None
    layout = packed_from_table(tiling, term.rank > 0, calls.table, rule, calls.elements)
    return Quick(template, calls, layout, in_place=False)


@lru_cache(maxsize=1024)
def _rule(
    arrows: tuple[int, ...], totals: tuple[Any, ...], conj: tuple[bool, ...], moduli: Sequence[int]
) -> Rule | None:
    total = [0] * len(moduli)
    for own, is_turned in zip(totals, conj, strict=True):
        for n, part in enumerate(own if type(own) is tuple else (own,)):
            total[n] += -part if is_turned else part
    reduced = [x % order if order else x for x, order in zip(total, moduli, strict=True)]
    return Rule(arrows, reduced) if any(arrows) else None
