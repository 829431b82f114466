"""Tells each contraction where it is needed: inside masks, and where sparse factors are."""

from collections.abc import Sequence
from dataclasses import replace

from tilewise.ir.nodes import Masked, Node, Operand, Product, is_op
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.structure.pattern import Pattern, intersection, union


def restrict(node: Node) -> Node:
    return unwound(_restricted(node, ()))


def _restricted(node: Node, regions: tuple[Pattern, ...]) -> Recursion[Node]:
    if not node.args:
        return node
    if isinstance(node, Masked):
        regions = (*regions, node.region)
    if isinstance(node, Product) and regions:
        regions = _shadows(regions, node)
        node = replace(node, regions=regions)
    multiplies = isinstance(node, Product) or is_op(node, "mul")
    if multiplies and any(arg.args for arg in node.args):
        stored = (arg.pattern for arg in node.args if isinstance(arg, Operand) and arg.sparse)
        regions = (*regions, *stored)
    return node.with_args((yield [_restricted(arg, regions) for arg in node.args]))


def _shadows(regions: Sequence[Pattern], node: Node) -> tuple[Pattern, ...]:
    shadows = (r.project(i for i in r.indices if i in node.shape)[0].coarsened() for r in regions)
    partial = [shadow for shadow in shadows if not shadow.is_full]
    # Those over the same indices become one, or a long chain would hand down one for each factor.
    alike: dict[frozenset[int], list[Pattern]] = {}
    for shadow in partial:
        alike.setdefault(frozenset(shadow.indices), []).append(shadow)
    return tuple(map(intersection, alike.values()))


def needed_parts(node: Node, slots: set[int]) -> dict[int, Pattern]:
    """The part of each of these operands, over its own indices, on which the value depends."""
    found: dict[int, list[Pattern]] = {}
    waiting: list[tuple[Node, tuple[Pattern, ...]]] = [(node, ())]
    while waiting:
        node, regions = waiting.pop()
        regions = _shadows(regions, node)
        if isinstance(node, Operand) and node.slot in slots:
            found.setdefault(node.slot, []).append(intersection([node.pattern, *regions]))
        if isinstance(node, Masked):
            regions = (*regions, node.region)
        if isinstance(node, Product) and node.pairs is not None:
            regions = (*regions, node.pairs)
        multiplies = isinstance(node, Product) or is_op(node, "mul")
        for arg in node.args:
            others = (x.pattern for x in node.args if multiplies and x is not arg and x.sparse)
            waiting.append((arg, (*regions, *others)))
    return {slot: union(parts, parts[0].shape) for slot, parts in found.items()}
