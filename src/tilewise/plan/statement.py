"""Binds a statement on plain tensors to their layouts, and settles what its result will be."""

from dataclasses import dataclass

from tilewise.ir.nodes import Known, Node, Shape
from tilewise.ir.request import Request
from tilewise.passes.conserve import inferred_rule, result_rule
from tilewise.passes.order import ordered
from tilewise.passes.regions import restrict
from tilewise.passes.tiling import inherited_tiling
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout, dense_layout, sparse_layout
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
    rounds_sums: bool = False  # whether the device's products can write 16-bit floats themselves

    @property
    def names(self) -> tuple[str, ...]:
        return self.request.statement.names

    @property
    def layout(self) -> Layout:
        """Of the result as a new array."""
        if not self.sparse:
            return dense_layout(self.tiling)
        pattern = self.value.pattern.arranged(self.shape)
        rule = result_rule(self.request.target_layout, self.rule, pattern)
        return sparse_layout(self.tiling, pattern, rule)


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


def result_layout(request: Request) -> Layout:
    """Of the result as a new array. Dense operands show it without any ordering."""
    target, nodes = request.target_layout, request.statement.value.walk()
    if target is not None and not target.sparse:
        return dense_layout(target.tiling)
    if target or any(x.layout.sparse for x in request.operands) or Known in map(type, nodes):
        return analyse(request).layout
    return dense_layout(inherited_tiling(request, False))
