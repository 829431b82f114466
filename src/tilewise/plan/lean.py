"""Keeps the scratch of one contraction under the size of its operands and result.

Tiles that are gathered into matrices, or converted to another type, can take more room than that.
"""

from tilewise.ir.request import SAME
from tilewise.plan.lower import lower
from tilewise.plan.slices import MAX_SLICES, Slicing, finer, slice_count
from tilewise.plan.statement import Bound
from tilewise.plan.steps import LARGE_BYTES, Plan
from tilewise.tables import Map, Reduction

_SHARE = 7 / 8  # the rest is for the kernels' workspace
_ROUNDS = 6


def lean_plan(statement: Bound) -> tuple[Slicing, Plan]:
    """The statement whole, or in a few slices if it is one contraction that needs them."""
    slicing: Slicing = {}
    plan = lower(statement, slicing)
    if plan.arena < LARGE_BYTES or not _is_one_contraction(statement, plan):
        return slicing, plan
    sizes = (spec.layout.elements * spec.dtype.itemsize for spec in statement.request.operands)
    result = plan.layout.elements * plan.dtype.itemsize
    is_read = any(spec.alias == SAME for spec in statement.request.operands)
    room = max(int(_SHARE * (sum(sizes) + result * (not is_read))), LARGE_BYTES - 1)
    for _ in range(_ROUNDS):
        if plan.arena <= room:
            break
        excess = -(-plan.arena // room)
        following = finer(statement, slicing, plan, [0] * len(plan.steps), excess)
        if following is None or slice_count(statement, following) > MAX_SLICES:
            break
        slicing, plan = following, lower(statement, following)
    return slicing, plan


def _is_one_contraction(statement: Bound, plan: Plan) -> bool:
    others = [step.table for step in plan.steps if not isinstance(step.table, Map)]
    factors = sum(spec.alias != SAME for spec in statement.request.operands)
    return factors <= 2 and len(others) == 1 and not isinstance(others[0], Reduction)
