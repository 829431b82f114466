"""Cuts a fermionic statement into steps whose products have at most two arrays with legs."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewise.ir.nodes import (
    Apply,
    Fold,
    Input,
    Node,
    apply,
    contract,
    copy_as,
    is_op,
    is_product,
    summed_at,
)
from tilewise.ir.statement import Statement
from tilewise.notation.form import Form
from tilewise.passes.network import Network, Path, searched_path

_SIZES = ("abs", "absolute", "abs2")


class Step(NamedTuple):
    statement: Statement
    reads: tuple[int, ...]  # the statement's operands come first, and then each step's result
    has_signs: bool = True


def with_conjugates_ordered(form: Form, parities: Sequence[int]) -> Form:
    """The conjugate of a product is that of its factors in reverse order; this adds the sign."""
    own = iter(parities)

    def visit(form: Form, conj: bool) -> tuple[Form, int]:
        if not form.parts:
            return form, next(own) if form.kind == "operand" else 0
        conj = conj != (form.kind == "conj") and form.kind not in ("function", "cast")
        parts, odd = zip(*(visit(part, conj) for part in form.parts), strict=True)
        form = form._replace(parts=parts)
        if form.kind not in ("product", "einsum"):
            return form, odd[0] if form.kind == "mask" else max(odd)
        return Form("neg", (form,)) if conj and sum(odd) % 4 > 1 else form, sum(odd) % 2

    return visit(form, False)[0]


def leaf_of(node: Node) -> tuple[Input, bool] | None:
    """The array, and whether it is conjugated, if the node is no more than that."""
    conj = False
    while is_op(node, "cast") or is_op(node, "conj"):
        node, conj = node.args[0], conj != is_op(node, "conj")
    return (node, conj) if isinstance(node, Input) else None


def drops_signs(node: Node) -> bool:
    """Whether its value is plain numbers, even if its arguments are fermionic."""
    is_size = isinstance(node, Apply) and getattr(node, "name", node.op) in _SIZES
    return is_size or isinstance(node, Fold) or node.dtype.kind == "b"


def flattened(product: Node) -> tuple[list[Node], list[int], bool]:
    """The factors, the summed indices, and whether the product is negated."""
    factors, summed, negated = list[Node](), list(summed_at(product)), False
    for factor in product.args:
        inner, flips = factor, False
        while is_op(inner, "neg"):
            inner, flips = inner.args[0], not flips
        more, own, minus = flattened(inner) if is_product(inner) else ([inner], [], False)
        factors, summed, negated = factors + more, summed + own, negated ^ flips ^ minus
    return factors, summed, negated


def parity_of(node: Node, parities: Mapping[int, int]) -> int | None:
    """Of its total charge, given those of the fermionic operands. None if it is not fermionic."""
    if drops_signs(node):
        return None
    if isinstance(node, Input):
        return parities.get(node.slot)
    own = [x for arg in node.args if (x := parity_of(arg, parities)) is not None]
    return None if not own else sum(own) % 2 if is_product(node) else own[0]


def steps_of(
    statement: Statement, count: int, parities: Mapping[int, int], extents: Mapping[int, int]
) -> list[Step]:
    """``count`` is the number of operands. The last step gives the statement's value."""
    cutter = _Cutter(statement, count, dict(parities), extents, statement.path)
    value = cutter.visit(statement.value)
    return [*cutter.steps, _step(replace(statement, value=value, path=()))]


def steps_of_inner(
    statement: Statement, count: int, parities: Mapping[int, int], extents: Mapping[int, int]
) -> list[Step]:
    """For a ``dot`` that stands for an inner product: its sides have signs, but it has none."""
    cutter, sides = _Cutter(statement, count, dict(parities), extents), list(statement.value.args)
    order = sides[0].free
    for n, side in enumerate(map(cutter.visit, sides)):
        is_ready = (leaf := leaf_of(side)) and not leaf[1] and leaf[0].labels == order
        sides[n] = side if is_ready else cutter.stored(side, order)
    value = statement.value.with_args([apply("conj", sides[0]), sides[1]])
    return [*cutter.steps, _step(replace(statement, value=value))._replace(has_signs=False)]


@dataclass
class _Cutter:
    statement: Statement
    count: int
    parities: dict[int, int]
    extents: Mapping[int, int]
    path: Path = ()
    steps: list[Step] = field(default_factory=list)

    def visit(self, node: Node) -> Node:
        if not is_product(node) or parity_of(node, self.parities) is None:
            args = list(map(self.visit, node.args))
            if is_op(node, "conj") and self._is_compound(args[0]):
                args = [self.stored(args[0])]
            return node.with_args(args)
        factors, summed, negated = flattened(node)
        path, self.path = self.path, ()  # which belongs to the outermost product
        factors = list(map(self.visit, factors))
        graded = [x for x in factors if parity_of(x, self.parities) is not None]
        if len(graded) > 1 or summed:
            factors = [self.stored(x) if self._is_compound(x) else x for x in factors]
        if path or len(graded) > 2:
            factors, turned = self._along(path, factors, node.free)
            summed = [i for i in summed if any(i in x.free for x in factors)]
            value, negated = self.visit(contract(factors, summed)), negated != turned
        else:
            value = contract(factors, summed)
        return apply("neg", value) if negated else value

    def _is_compound(self, node: Node) -> bool:
        return parity_of(node, self.parities) is not None and leaf_of(node) is None

    def stored(self, node: Node, order: tuple[int, ...] | None = None) -> Node:
        slot, order = self.count + len(self.steps), order or node.free
        self.steps.append(_step(Statement(copy_as(node, node.dtype), order, self.statement.names)))
        if (parity := parity_of(node, self.parities)) is not None:
            self.parities[slot] = parity
        return Input(node.dtype, (), slot, order)

    def _along(
        self, path: Path, factors: list[Node], free: tuple[int, ...]
    ) -> tuple[list[Node], bool]:
        """The factors of the last step, and whether the order of the steps changed the sign."""
        live, turned = dict(enumerate(factors)), False
        odd = {n: x for n in live if (x := parity_of(live[n], self.parities)) is not None}
        groups = [[n] for n in live]
        if not path:
            groups, path = self._searched(factors, odd, free)
        for positions in path[:-1]:
            own = sorted(n for at in sorted(positions)[::-1] for n in groups.pop(at) if n in live)
            legs = Counter(i for n in own if n in odd for i in next(live[n].inputs()).labels)
            others = {i for n in odd for i in live[n].free}.difference(legs)
            # A vector waits until it meets its leg, but must scale it before it is summed.
            vectors = {n: x.free[0] for n, x in live.items() if n not in odd and len(x.free) == 1}
            waiting = [n for n in own if vectors.get(n) in others]
            members = [n for n in own if n not in waiting]
            members += [n for n, i in vectors.items() if legs[i] > 1 and n not in own]
            groups.append([*members[:1], *waiting])
            # The members move to the place of the first, past the factors between them.
            passed = [n for n in odd if odd[n] and n not in members and members[:1] < [n]]
            turned ^= sum(n < m for m in members if odd.get(m) for n in passed) % 2 == 1
            kept = set(free).union(*(x.free for n, x in live.items() if n not in members))
            summed = dict.fromkeys(i for n in members for i in live[n].free if i not in kept)
            if summed or len(members) > 1:
                product = self.visit(contract([live.pop(n) for n in members], list(summed)))
                odd = {n: parity for n, parity in odd.items() if n in live}
                live[members[0]] = self.stored(product)
                if (parity := parity_of(product, self.parities)) is not None:
                    odd[members[0]] = parity
        return [live[n] for n in sorted(live)], turned

    def _searched(
        self, factors: list[Node], graded: Container[int], free: tuple[int, ...]
    ) -> tuple[list[list[int]], Path]:
        """A vector goes with an array whose leg it scales, and the path joins those groups."""
        vectors = [n for n, x in enumerate(factors) if n not in graded and len(x.free) <= 1]
        groups = [[n] for n in range(len(factors)) if n not in vectors]
        for n in vectors:
            hosts = (own for own in groups if set(factors[n].free) <= set(factors[own[0]].free))
            next(hosts, groups[-1]).append(n)
        terms = tuple(contract([factors[n] for n in group]).free for group in groups)
        extents = tuple((i, self.extents[i]) for i in dict.fromkeys(sum(terms, ())))
        return groups, searched_path(Network(terms, free, extents))


def _step(statement: Statement) -> Step:
    """With its operands numbered from zero."""
    slots: dict[int, int] = {}
    value = statement.value.with_inputs(
        lambda leaf: replace(leaf, slot=slots.setdefault(leaf.slot, len(slots)))
    )
    return Step(replace(statement, value=value), tuple(slots))
