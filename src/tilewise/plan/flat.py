"""Sums, copies and inner products of sparse arrays with one layout, as those of plain vectors.

Iterative solvers make many such statements on each new layout, and their blocks are of no concern.
So each is planned once, for vectors of one length, and only the length in its table changes.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilewise.ir.nodes import Contract, Input, Node, Scalar, is_op
from tilewise.ir.request import Request
from tilewise.ir.statement import Statement
from tilewise.plan.lower import lower
from tilewise.plan.statement import analyse
from tilewise.plan.steps import Plan
from tilewise.structure.axis import Axis
from tilewise.structure.layout import dense_layout
from tilewise.tables import Map, Reduction

_LENGTH = 1024  # of the vectors on which a statement is planned
_VECTOR = dense_layout((Axis([_LENGTH]),))


def flat_plan(request: Request) -> Plan | None:
    """One pass over whole buffers, if the result is a number or has the layout of all operands."""
    if not request.operands:
        return None
    layout, target = request.operands[0].layout, request.target_layout
    if not layout.sparse or any(spec.structure is not layout for spec in request.operands):
        return None
    if target is not None and target is not layout:
        fits = target.sparse and target.tiling == layout.tiling and target.rule is None
        if request.target_exists or not fits:
            return None
    statement = flat_statement(request.statement)
    # A view's blocks may lie end to end too, but in an order that no new array may have.
    if statement is None or len(layout.blocks.offsets) < 2 or not layout.is_canonical:
        return None
    operands = tuple(spec._replace(structure=_VECTOR) for spec in request.operands)
    plan = _on_vectors(
        request._replace(statement=statement, operands=operands, target=target and _VECTOR)
    )
    if plan.scratch or len(plan.steps) != 1:
        return None
    (step,) = plan.steps
    assert isinstance(step.table, Map | Reduction) and step.table.extents.tolist() == [[_LENGTH]]
    step = step._replace(table=replace(step.table, extents=np.array([[layout.elements]])))
    return replace(plan, steps=(step,), layout=layout if statement.free else plan.layout)


@lru_cache(maxsize=256)
def _on_vectors(request: Request) -> Plan:
    return lower(analyse(request), {})


@lru_cache(maxsize=1024)
def flat_statement(statement: Statement) -> Statement | None:
    """The same on one index, if every operand has all the indices in one order."""
    value, free = statement.value, statement.free
    labels = {leaf.labels for leaf in value.inputs()}
    if len(labels) != 1 or len(set(own := labels.pop())) < len(own) or min(own, default=-1) < 0:
        return None
    if free:
        terms, fits = [value], own == free
    else:
        terms = [arg.args[0] if is_op(arg, "abs2") else arg for arg in value.args]
        fits = isinstance(value, Contract) and set(value.summed) == set(own)
    # In a result with indices, conjugation would turn the rule round.
    if not fits or not all(_is_linear(term, may_conjugate=not free) for term in terms):
        return None
    value = value.with_inputs(lambda leaf: replace(leaf, labels=own[:1]))
    if isinstance(value, Contract):
        value = replace(value, summed=own[:1])
    return replace(statement, value=value, free=free[:1])


def _is_linear(node: Node, may_conjugate: bool) -> bool:
    """Whether it is a sum of multiples of operands, to which absent tiles make no difference."""
    parts = node.args
    if is_op(node, "mul"):
        parts = tuple(arg for arg in parts if not _is_number(arg))
        if len(parts) != 1:
            return False
    elif not any(is_op(node, op) for op in ("add", "neg", "cast", "conj")[: 3 + may_conjugate]):
        return isinstance(node, Input)
    return all(_is_linear(part, may_conjugate) for part in parts)


def _is_number(node: Node) -> bool:
    return isinstance(node.args[0] if is_op(node, "recip") else node, Scalar)
