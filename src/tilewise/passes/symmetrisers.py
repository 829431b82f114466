"""Lowers symmetrisers such as P(ij)P(ab) to signed sums of a value with its indices permuted."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from math import factorial, prod

from tilewise.errors import TooLargeError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Deal, Node, Symmetrised, signed_sum, summed_at
from tilewise.ir.program import Program
from tilewise.ir.request import Request
from tilewise.structure.permutations import parity

# Among the kinds of storage. Nested arrays must become plain ones first.
PRECEDENCE = 80
MAX_TERMS = 5040

# Supplied by the storage of symmetric arrays, which needs far fewer terms where it can serve.
into_packed: Callable[[Request], Program | None]


def lower_symmetrisers(request: Request) -> Program:
    if (program := into_packed(request)) is not None:  # noqa: F821
        return program
    draft = Draft(request)

    def visit(node: Node) -> Node:
        node = node.with_args(list(map(visit, node.args)))
        return written_out(node, draft) if isinstance(node, Symmetrised) else node

    return draft.finish(visit(request.statement.value))


def written_out(node: Symmetrised, draft: Draft) -> Node:
    value, terms = node.args[0], dealings(node.deals, node.sign)
    if any(map(summed_at, value.walk())):
        # Once for all terms. What screening left out here could not be bounded in the whole.
        value = draft.read(draft.update(value, value.free), value.dtype, value.free)
    return signed_sum((sign, value.renamed(renaming)) for sign, renaming in terms)


def term_count(deals: Sequence[Deal]) -> int:
    ways = prod(factorial(sum(map(len, deal))) for deal in deals)
    return ways // prod(factorial(len(hand)) for deal in deals for hand in deal)


def dealings(deals: Sequence[Deal], sign: int) -> Iterator[tuple[int, dict[int, int]]]:
    """The sign of each term, and the renaming of the argument's indices that gives it."""
    if term_count(deals) > MAX_TERMS:
        raise TooLargeError(f"this symmetriser would need more than {MAX_TERMS:,} terms at once")
    slots = [sum(deal, ()) for deal in deals]
    ways = (_shuffles(range(len(own)), [*map(len, x)]) for own, x in zip(slots, deals, strict=True))
    for orders in itertools.product(*ways):
        renaming: dict[int, int] = {}
        for units, order in zip(slots, orders, strict=True):
            renaming.update(zip(sum(units, ()), (i for n in order for i in units[n]), strict=True))
        yield prod(map(parity, orders)) if sign < 0 else 1, renaming


def _shuffles(cards: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each way to deal them into hands of these sizes, each hand in order."""
    for hand in itertools.combinations(cards, sizes[0]):
        rest = [card for card in cards if card not in hand]
        yield from (hand + more for more in (_shuffles(rest, sizes[1:]) if rest else [()]))
