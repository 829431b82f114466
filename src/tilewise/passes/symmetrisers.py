"""Lowers symmetrisers such as P(ij)P(ab) to signed sums of a value with its indices permuted."""

import itertools
from collections.abc import Iterator
from math import prod

from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Node, Symmetrised, signed_sum, summed_at
from tilewise.ir.program import Program
from tilewise.ir.request import Request
from tilewise.structure.permutations import signed_orders

# Among the kinds of storage. Nested arrays must become plain ones first.
PRECEDENCE = 80


def lower_symmetrisers(request: Request) -> Program:
    draft = Draft(request)
    return draft.finish(_expanded(request.statement.value, draft))


def exchanges(node: Symmetrised) -> Iterator[tuple[int, dict[int, int]]]:
    """The sign of each term, and the renaming of the argument's indices that gives it."""
    for orders in itertools.product(*(signed_orders(len(g), node.sign) for g in node.groups)):
        pairs = zip(node.groups, orders, strict=True)
        renaming = {
            group[n]: group[to] for group, (order, _) in pairs for n, to in enumerate(order)
        }
        yield prod(sign for _, sign in orders), renaming


def _expanded(node: Node, draft: Draft) -> Node:
    node = node.with_args([_expanded(arg, draft) for arg in node.args])
    if not isinstance(node, Symmetrised):
        return node
    value = node.args[0]
    if any(map(summed_at, value.walk())):
        # Once for all terms. What screening left out here could not be bounded in the whole.
        value = draft.read(draft.update(value, value.free), value.dtype, value.free)
    return signed_sum((sign, value.renamed(renaming)) for sign, renaming in exchanges(node))
