"""Binds a statement on plain tensors to their layouts, and settles what its result will be."""

from dataclasses import dataclass

from tilewise.ir.nodes import Node, Shape
from tilewise.ir.request import Request
from tilewise.passes.conserve import inferred_rule
from tilewise.passes.order import ordered
from tilewise.passes.regions import restrict
from tilewise.passes.tiling import inherited_tiling
from tilewise.structure.axis import Tiling
from tilewise.structure.rule import Rule


@dataclass(frozen=True, eq=False)
class Bound:
    """``target[shape] = value``, with the factors of every product in order."""

    request: Request
    value: Node  # of the target's type
    shape: Shape
    tiling: Tiling
    sparse: bool
    rule: Rule | None  # which the value is known to obey

    @property
    def names(self) -> tuple[str, ...]:
        return self.request.statement.names


def analyse(request: Request) -> Bound:
    free, value = request.statement.free, ordered(request.statement.value, request.operands)
    if request.target is None:
        sparse = value.sparse and bool(free)
        tiling = inherited_tiling(request, sparse)
    else:
        sparse, tiling = request.target.sparse, request.target.tiling
    shape = {index: axis.extent for index, axis in zip(free, tiling, strict=True)}
    rule = inferred_rule(request, tiling) if sparse else None
    return Bound(request, restrict(value), shape, tiling, sparse, rule)
