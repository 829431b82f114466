"""Takes a product of many factors in pairs, each of which is a statement.

The gradient of every factor then shares the same intermediates, and costs one more product.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewise.autodiff.adjoint import compacted
from tilewise.ir.nodes import Contract, Input, Mask, Node, contract, copy_as
from tilewise.ir.request import Spec
from tilewise.ir.statement import Statement
from tilewise.passes.order import ordered
from tilewise.passes.paths import cheapest_path
from tilewise.structure.layout import Layout


def in_pairs(statement: Statement, operands: Sequence[Spec]) -> list[tuple[Statement, list[int]]]:
    """Statements, and what each reads: the operands are followed by the earlier ones' results."""
    steps: list[tuple[Statement, list[int]]] = []

    def stored(node: Node) -> Input:
        value, slots = compacted(copy_as(node, node.dtype))
        steps.append((Statement(value, node.free, statement.names), slots))
        return Input(node.dtype, (), len(operands) + len(steps) - 1, node.free)

    def paired(node: Node) -> Node:
        if isinstance(node, Mask):  # which narrows the products within it
            return node
        factors = [x for x in node.args if x.free]
        is_simple = all(x.height <= 2 and len(x.args) <= 1 and x.free == x.carried for x in factors)
        if not (isinstance(node, Contract) and len(factors) > 2 and is_simple):
            return node.with_args(list(map(paired, node.args)))
        summed = list(node.summed)
        if any(
            all(index not in y.free for y in factors if y is not x)
            for x in factors
            for index in set(x.free) & set(summed)
        ):
            return node
        bound = [ordered(x, operands) for x in factors]
        if any(not len(x.pattern) for x in bound):  # any order is free, but not on the way back
            return node
        is_sparse = any(x.sparse for x in bound)
        for positions in (statement.path or cheapest_path(bound, summed))[:-1]:
            chosen = [factors[n] for n in positions]
            others = [x for n, x in enumerate(factors) if n not in positions]
            own, later = ({i for x in xs for i in x.free} for xs in (chosen, others))
            ending = [index for index in summed if index in own - later]
            # A sparse factor on the same indices would leave out most of this intermediate.
            if not ending or (is_sparse and any(own - {*ending} <= {*x.free} for x in others)):
                break
            summed = [index for index in summed if index not in ending]
            factors = [*others, stored(contract(chosen, ending))]
        return contract([*factors, *(x for x in node.args if not x.free)], summed)

    is_plain = all(isinstance(x.structure, Layout) for x in operands)
    value = paired(statement.value) if is_plain else statement.value
    if not steps:
        return [(statement, list(range(len(operands))))]
    value, slots = compacted(value)
    return [*steps, (replace(statement, value=value, path=()), slots)]
