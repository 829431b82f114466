"""Derivatives of equations that are written as sums of products.

EOM's Jacobian, the Λ equations, the density and the response functions are all derivatives of the
CCSD residual. Run on ``Symbol``s in place of arrays, its statements build a graph. The product rule
turns that into other graphs, and a ``Program`` runs a graph as ordinary tilewise statements.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import tilewise as tw


class Term(NamedTuple):
    weight: float
    factors: tuple[tuple["Node", str], ...]  # each with its indices


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor: a sum of terms, a self-adjoint linear map of one factor, or else an input."""

    indices: str = ""
    terms: tuple[Term, ...] = ()
    linear_map: Callable[[tw.Array], tw.Array] | None = None

    @property
    def operands(self) -> list["Node"]:
        return [node for term in self.terms for node, _ in term.factors]


@dataclass(frozen=True)
class _Sum:
    """Stands for an expression. Brackets are multiplied out."""

    terms: tuple[Term, ...]

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(self.terms + other.terms)

    def __sub__(self, other: "_Sum") -> "_Sum":
        return self + -other

    def __neg__(self) -> "_Sum":
        return -1 * self

    def __rmul__(self, weight: float) -> "_Sum":
        return _Sum((Term(weight, ()),)) * self

    def __mul__(self, other: "_Sum") -> "_Sum":
        pairs = ((x, y) for x in self.terms for y in other.terms)
        return _Sum(tuple(Term(x.weight * y.weight, x.factors + y.factors) for x, y in pairs))


class Symbol:
    """Stands for an array. In a statement, every index must appear exactly twice, left side
    included, and never twice on one operand."""

    def __init__(self, node: Node | None = None) -> None:
        self.node = node or Node()

    def __getitem__(self, indices: str) -> _Sum:
        return _Sum((Term(1.0, ((self.node, indices),)),))

    def __setitem__(self, indices: str, value: _Sum) -> None:
        self.node = Node(indices, value.terms)


def mapped(linear_map: Callable[[tw.Array], tw.Array], node: Node) -> Node:
    return Node("", (Term(1.0, ((node, ""),)),), linear_map)


def tangent(outputs: Sequence[Node], directions: Mapping[Node, Node]) -> list[Node]:
    """The outputs' derivatives as some inputs change along ``directions``."""
    changes = dict(directions)
    for node in _in_order(outputs):
        terms = tuple(
            Term(weight, (*factors[:k], (changes[operand], indices), *factors[k + 1 :]))
            for weight, factors in node.terms
            for k, (operand, indices) in enumerate(factors)
            if operand in changes
        )
        if terms:
            changes[node] = Node(node.indices, terms, node.linear_map)
    return [changes[node] for node in outputs]


def gradient(scalar: Node, inputs: Sequence[Node]) -> list[Node]:
    """The derivatives of a rank-0 node by the elements of some inputs."""
    order = _in_order([scalar])
    varying = _dependents(order, inputs)
    uses: dict[Node, list[tuple[str, Term]]] = {}
    found: dict[Node, Node] = {}
    for node in reversed([node for node in order if node in varying]):
        if node is not scalar:
            found[node] = _summed(uses[node])
        for weight, factors in node.terms:
            for k, (operand, indices) in enumerate(factors):
                if node.linear_map is not None:
                    names = found[node].indices
                    use = names, Term(1.0, ((mapped(node.linear_map, found[node]), names),))
                else:
                    outer = () if node is scalar else ((found[node], node.indices),)
                    use = indices, Term(weight, (*outer, *factors[:k], *factors[k + 1 :]))
                uses.setdefault(operand, []).append(use)
    return [found[node] for node in inputs]


def _summed(uses: Iterable[tuple[str, Term]]) -> Node:
    """One statement from terms that each name the result's indices in their own way."""
    terms, free = [], ""
    for names, (weight, factors) in uses:
        renaming = {name: f"x{k}" for k, name in enumerate(names.split(","))}
        # Lengthening the other names keeps them apart from these, in derivatives of any order.
        renamed = tuple(
            (node, ",".join(renaming.get(name, f"_{name}") for name in indices.split(",")))
            for node, indices in factors
        )
        terms.append(Term(weight, renamed))
        free = ",".join(renaming.values())
    return Node(free, tuple(terms))


class Program:
    """Some nodes as a function of ``arguments``. What does not depend on those is computed once."""

    def __init__(
        self, outputs: Sequence[Node], arguments: Sequence[Node], known: Mapping[Node, tw.Array]
    ) -> None:
        order = _in_order(outputs)
        varying = _dependents(order, arguments)
        self._outputs, self._arguments = outputs, arguments
        self._steps = [node for node in order if node in varying and node.terms]
        wanted = {*outputs, *(operand for node in self._steps for operand in node.operands)}
        fixed = [node for node in order if node not in varying and node.terms]
        self._known = _run(fixed, dict(known), wanted)

    def __call__(self, *arguments: tw.Array) -> list[tw.Array]:
        given = self._known | dict(zip(self._arguments, arguments, strict=True))
        values = _run(self._steps, given, set(self._outputs))
        return [values[node] for node in self._outputs]


def _run(steps: list[Node], values: dict[Node, tw.Array], kept: set[Node]) -> dict[Node, tw.Array]:
    last_use = {operand: node for node in steps for operand in node.operands}
    for node in steps:
        if node.linear_map is not None:
            values[node] = node.linear_map(values[node.operands[0]])
        else:
            values[node] = tw.Array()
            values[node][node.indices] = reduce(
                operator.add,
                (
                    reduce(operator.mul, (values[x][indices] for x, indices in factors)) * weight
                    for weight, factors in node.terms
                ),
            )
        for operand in set(node.operands) - kept:
            if last_use[operand] is node:
                del values[operand]
    return values


def _in_order(outputs: Iterable[Node]) -> list[Node]:
    """All that the outputs need, each node after its operands."""
    order: dict[Node, None] = {}
    pending = list(outputs)
    while pending:
        if missing := [node for node in pending[-1].operands if node not in order]:
            pending.append(missing[0])
        else:
            order[pending.pop()] = None
    return list(order)


def _dependents(order: list[Node], inputs: Iterable[Node]) -> set[Node]:
    found = set(inputs)
    for node in order:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found
