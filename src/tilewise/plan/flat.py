"""Sums, copies and inner products of sparse arrays with one layout, as those of plain vectors.

Iterative solvers make many such statements on each new layout, and their blocks are of no concern.
So each is planned once, for vectors of one length, and only the length in its table changes.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilewise.notation.form import SCALAR, Form, Names
from tilewise.plan.lower import lower
from tilewise.plan.request import Request
from tilewise.plan.statement import analyse
from tilewise.plan.steps import Plan
from tilewise.structure.axis import Axis
from tilewise.structure.layout import dense_layout
from tilewise.tables import Map, Reduction

_LENGTH = 1024  # of the vectors on which a statement is planned
_VECTOR, _NAME = dense_layout((Axis([_LENGTH]),)), ("n",)
# To these, absent tiles make no difference.
_REDUCTIONS = ("sum", "dot", "inner", "norm", "squared_norm")
_NUMBERS = (SCALAR, Form("inverse", (SCALAR,)))


def flat_plan(request: Request) -> Plan | None:
    """One pass over whole buffers, if the result is a number or has the layout of all operands."""
    if not request.operands:
        return None
    layout, target = request.operands[0][0], request.target
    if not layout.sparse or any(other is not layout for other, _, _ in request.operands):
        return None
    if target is not None and target is not layout:
        fits = target.sparse and target.tiling == layout.tiling and target.rule is None
        if request.target_exists or not fits:
            return None
    form = _flat_statement(request.form, request.left, len(layout.shape))
    # A view's blocks may lie end to end too, but in an order that no new array may have.
    if form is None or len(layout.blocks.offsets) < 2 or not layout.is_canonical:
        return None
    plan = _on_vectors(
        request._replace(
            form=form,
            left=request.left and _NAME,
            operands=tuple((_VECTOR, dtype, alias) for _, dtype, alias in request.operands),
            target=target and _VECTOR,
        )
    )
    if plan.scratch or len(plan.steps) != 1:
        return None
    (step,) = plan.steps
    assert isinstance(step.table, Map | Reduction) and step.table.extents.tolist() == [[_LENGTH]]
    step = step._replace(table=replace(step.table, extents=np.array([[layout.elements]])))
    return replace(plan, steps=(step,), layout=layout if request.left else plan.layout)


@lru_cache(maxsize=256)
def _on_vectors(request: Request) -> Plan:
    return lower(analyse(request), {})


@lru_cache(maxsize=1024)
def _flat_statement(form: Form, left: Names, rank: int) -> Form | None:
    names, reduces = left, form.kind == "reduce"
    if reduces:
        first = form
        while first.parts:
            first = next((part for part in first.parts if part not in _NUMBERS), SCALAR)
        names = first.names
    if not len(set(names)) == len(names) == rank or not all(map(str.isidentifier, names)):
        return None
    if not reduces:
        return _linear(form, names)
    part = _linear(form.parts[0], names) if form.names[0] in _REDUCTIONS else None
    return part and Form("reduce", (part,), form.names)


def _linear(form: Form, names: Names) -> Form | None:
    """A sum of multiples of operands with these names, or a dot of two, on one index."""
    if form.kind == "operand":
        return Form("operand", (), _NAME) if form.names == names else None
    scaled = form.kind == "product"
    if scaled and sum(part not in _NUMBERS for part in form.parts) != 1:
        return None
    if not scaled and form.kind not in ("sum", "minus", "neg", "astype", "dot"):
        return None
    parts = [part if scaled and part in _NUMBERS else _linear(part, names) for part in form.parts]
    return Form(form.kind, tuple(filter(None, parts)), form.names) if all(parts) else None
