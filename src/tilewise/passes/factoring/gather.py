"""Reads the statements of a traced program as polynomials in their operands.

A value is merged into the statements that read it where that repeats no work. So ``r += term``,
many times over, becomes one sum. Products of sums are never multiplied out.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import log2, prod
from typing import Any, NamedTuple

from tilewise.dtypes import DType, promote
from tilewise.ir.nodes import SHORT_TREE, Input, Known, Node, Scalar, is_op, is_product, summed_at
from tilewise.ir.program import Place, Program, Step, Update, reads
from tilewise.passes.editing import type_at
from tilewise.passes.factoring.search import Problem
from tilewise.passes.factoring.terms import Labels, Sum, add_term
from tilewise.structure.layout import Layout

# Longer products are left to the planner, which has a search for networks.
MOST_FACTORS = 6
# Constants beyond this range stay where they stand, since moving them could overflow.
_LARGEST_WEIGHT = 2.0**24
_TYPES = ("float32", "float64", "complex64", "complex128")


class Leaf(NamedTuple):
    """A tensor, as a statement of some type reads it."""

    place: Place
    dtype: DType
    conj: bool = False


class Symbol(NamedTuple):
    place: Place
    conj: bool
    divides: bool


class _Term(NamedTuple):
    weight: complex
    symbols: tuple[Symbol, ...]
    factors: tuple[tuple[Leaf, Labels], ...]


@dataclass
class Polynomial:
    free: Labels
    terms: list[_Term]
    shape: tuple[int, ...]
    dtype: DType
    start: int  # the position of the first step that has gone into it


@dataclass
class Gathered:
    problem: Problem
    leaves: list[Leaf]
    symbols: list[Symbol]
    # By register, for each of the problem's sums. Those from ``first_new`` up were in brackets.
    roots: dict[int, Polynomial]
    merged: set[int] = field(default_factory=set)


class _NotPolynomialError(Exception):
    pass


def gathered(program: Program, registers: "count[int]", takes_sparse: bool) -> Gathered:
    reader = _Reader(program.types, registers)
    for position, step in enumerate(program.steps):
        if _may_be_polynomial(step, program, takes_sparse):
            reader.read(step, position)  # type: ignore[arg-type]
    values = reader.values
    pinned = {r for step in program.steps if step.result not in values for r in reads(step)}
    _substitute_products(values, pinned)
    return _summed(values, pinned, program.types)


def _may_be_polynomial(step: Step, program: Program, takes_sparse: bool) -> bool:
    if not isinstance(step, Update) or step.result in program.checked:
        return False
    value, own = step.statement.value, program.types[step.result]
    if value.dtype.name not in _TYPES or value.height > SHORT_TREE:
        return False
    if isinstance(step.target, Place) and (
        step.target.layout or own.structure.sparse or not own.ranks
    ):
        return False
    found = [own, *(type_at(place, program.types) for place in step.operands)]
    return all(
        isinstance(x.structure, Layout)
        and 0 not in x.structure.shape
        and not (x.structure.sparse and not (takes_sparse and _is_even(x.structure)))
        for x in found
    )


def _is_even(layout: Layout) -> bool:
    """Whether its tiles are spread evenly enough for costs that are counted as if it were dense."""
    return layout.rule is not None or 2 * layout.elements >= prod(layout.shape)


class _Reader:
    def __init__(self, types: Mapping[int, Any], registers: "count[int]") -> None:
        self.values: dict[int, Polynomial] = {}
        self._types, self._registers = types, registers

    def read(self, update: Update, position: int) -> None:
        statement, own = update.statement, self._types[update.result]
        self._update, self._position, self._found = update, position, dict[int, Polynomial]()
        self._extents = {
            label: extent
            for leaf in statement.value.inputs()
            for label, extent in zip(leaf.labels, self._layout(leaf).shape, strict=True)
        }
        value = statement.value
        try:
            terms = self._sum(value, statement.free)
        except _NotPolynomialError:
            return
        self.values |= self._found
        shape = own.structure.shape
        self.values[update.result] = Polynomial(statement.free, terms, shape, value.dtype, position)

    def _sum(self, node: Node, free: Labels) -> list[_Term]:
        if isinstance(node, Scalar) and self._number(node)[:2] == (0, ()):
            return []  # as a sum that starts from 0 has it
        if set(node.free) != set(free):  # it is broadcast
            raise _NotPolynomialError
        if is_op(node, "add"):
            return [term for arg in node.args for term in self._sum(arg, free)]
        term = self._product(node, False)
        if not 0 < len(term.factors) <= MOST_FACTORS or not _is_moderate(term.weight):
            raise _NotPolynomialError
        return [term]

    def _product(self, node: Node, conj: bool) -> _Term:
        if isinstance(node, Scalar) or (is_op(node, "recip") and isinstance(node.args[0], Scalar)):
            return self._number(node)
        if is_op(node, "neg"):
            term = self._product(node.args[0], conj)
            return term._replace(weight=-term.weight)
        if is_product(node):
            parts = [self._product(arg, conj) for arg in node.args]
            self._check_sums(node)
            return _Term(
                prod(part.weight for part in parts),
                sum((part.symbols for part in parts), ()),
                sum((part.factors for part in parts), ()),
            )
        if is_op(node, "add"):
            terms, register = self._sum(node, node.free), next(self._registers)
            shape = tuple(self._extents[label] for label in node.free)
            self._found[register] = Polynomial(node.free, terms, shape, node.dtype, self._position)
            return _Term(1, (), ((Leaf(Place(register), node.dtype), node.free),))
        dtype = node.dtype
        while is_op(node, "conj") or is_op(node, "cast"):
            if promote([node.args[0].dtype, node.dtype]) != node.dtype:
                raise _NotPolynomialError
            conj, node = conj ^ is_op(node, "conj"), node.args[0]
        if not isinstance(node, Input) or min(node.labels, default=0) < 0:
            raise _NotPolynomialError
        # Conjugating real values still turns a rule round.
        conj &= node.dtype.kind == "c" or self._layout(node).sparse
        return _Term(1, (), ((Leaf(self._update.operands[node.slot], dtype, conj), node.labels),))

    def _check_sums(self, node: Node) -> None:
        """Factors that each have a sum of their own must not give it the same number."""
        summed = [label for part in node.walk() for label in summed_at(part)]
        if len(set(summed)) < len(summed):
            raise _NotPolynomialError

    def _number(self, node: Node) -> _Term:
        is_inverse = is_op(node, "recip")
        scalar = node.args[0] if is_inverse else node
        assert isinstance(scalar, Scalar)
        weight, symbols = -1 if scalar.coefficient.negative else 1, []
        for slot, conj, divides in scalar.coefficient.factors:
            number = self._update.numbers[slot]
            if isinstance(number, Place):
                symbols.append(Symbol(number, conj, divides != is_inverse))
                continue
            if not (_is_moderate(number) or (number == 0 and not (is_inverse or divides))):
                raise _NotPolynomialError
            number = number.conjugate() if conj else number
            weight = weight / number if divides != is_inverse else weight * number
        if isinstance(scalar, Known) and not weight:
            raise _NotPolynomialError
        return _Term(weight, tuple(symbols), ())

    def _layout(self, leaf: Input) -> Layout:
        layout: Layout = type_at(self._update.operands[leaf.slot], self._types).structure
        return layout


def _is_moderate(weight: complex) -> bool:
    return bool(1 / _LARGEST_WEIGHT <= max(abs(weight.real), abs(weight.imag)) <= _LARGEST_WEIGHT)


def _source(leaf: Leaf, values: Mapping[Any, Polynomial]) -> Polynomial | None:
    """The polynomial that a leaf reads whole and as it is."""
    found = values.get(leaf.place.register)
    is_whole = found and leaf.place.layout is None and not leaf.conj and leaf.dtype == found.dtype
    return found if is_whole else None


def _uses(values: Mapping[int, Polynomial]) -> Counter[Any]:
    terms = (term for value in values.values() for term in value.terms)
    return Counter(leaf.place.register for term in terms for leaf, _ in term.factors)


def _substitute_products(values: dict[int, Polynomial], pinned: set[int]) -> None:
    """A product that is read once, or a scaled copy, joins the products that read it."""
    uses, labels = _uses(values), count(1 << 20)
    copies: set[int] = set()
    for register, value in values.items():
        for number, term in enumerate(value.terms):
            weight, symbols, factors = term.weight, term.symbols, list[tuple[Leaf, Labels]]()
            for position, (leaf, own) in enumerate(term.factors):
                source, read = _source(leaf, values), leaf.place.register
                is_alone = uses[read] == 1 and read not in pinned
                if source and len(source.terms) == 1 and (is_alone or read in copies):
                    (inner,) = source.terms
                    size = len(factors) + len(inner.factors) + len(term.factors) - position - 1
                    if size <= MOST_FACTORS and _is_moderate(weight * inner.weight):
                        new = defaultdict(labels.__next__, zip(source.free, own, strict=True))
                        factors += [(x, tuple(map(new.__getitem__, y))) for x, y in inner.factors]
                        weight, symbols = weight * inner.weight, symbols + inner.symbols
                        if not is_alone:
                            uses.update(x.place.register for x, _ in inner.factors)
                        value.start = min(value.start, source.start)
                        continue
                factors.append((leaf, own))
            value.terms[number] = _Term(weight, symbols, tuple(factors))
        is_copy = len(value.terms) == 1 and _is_linear(value.terms[0], value.free)
        if is_copy and len(value.terms[0].symbols) <= MOST_FACTORS:
            copies.add(register)


def _is_linear(term: _Term, free: Labels) -> bool:
    return len(term.factors) == 1 and sorted(term.factors[0][1]) == sorted(free)


def _summed(values: dict[int, Polynomial], pinned: set[int], types: Mapping[int, Any]) -> Gathered:
    """From the last value back, each hands the operator with which it counts on to its terms."""
    numbers: dict[Hashable, int] = {}
    symbols: dict[Symbol, int] = {}
    pinned = set(pinned)
    # For each value and each sum that reads it as a term: its weights, by symbols and by indices.
    shares: dict[int, dict[int, dict[tuple[Labels, Labels], complex]]] = defaultdict(dict)
    sums: dict[int, Sum] = {}

    def add(root: int, weight: complex, own: Labels, factors: Sequence[Any], free: Labels) -> None:
        pinned.update(leaf.place.register for leaf, _ in factors)
        numbered = [(numbers.setdefault(leaf, len(numbers)), labels) for leaf, labels in factors]
        add_term(sums[root], weight, own, numbered, free)

    for register, value in reversed(values.items()):
        readers = shares.pop(register, {})
        weights = [weight for own in readers.values() for weight in own.values() if weight]
        is_tame = all(map(_is_moderate, weights)) and len(weights) <= 720
        if register in pinned or len(readers) > 1 or not is_tame:
            for root, share in readers.items():
                for (own, axes), weight in share.items():
                    labels = tuple(range(len(axes)))
                    add(root, weight, own, [(Leaf(Place(register), value.dtype), axes)], labels)
            sums[register] = {}
            readers = {register: {((), tuple(range(len(value.free)))): 1}}
        for root, share in readers.items():
            values[root].start = min(values[root].start, value.start)
            for term in value.terms:
                more = [symbols.setdefault(symbol, len(symbols)) for symbol in term.symbols]
                leaf, labels = term.factors[0]
                is_merged = _is_linear(term, value.free) and _source(leaf, values) is not None
                for (own, axes), weight in share.items():
                    own, weight = tuple(sorted([*own, *more])), weight * term.weight
                    if is_merged and len(own) <= MOST_FACTORS:
                        into = shares[leaf.place.register].setdefault(root, {})  # type: ignore[index]
                        key = own, tuple(axes[value.free.index(label)] for label in labels)
                        into[key] = into.get(key, 0) + weight
                    else:
                        free = tuple(value.free[axes.index(n)] for n in range(len(axes)))
                        add(root, weight, own, term.factors, free)
    leaves: list[Any] = list(numbers)
    shapes = [
        values[x.place.register].shape
        if x.place.register not in types
        else type_at(x.place, types).structure.shape
        for x in leaves
    ]
    roots = {register: values[register] for register in reversed(sums)}
    problem = Problem(
        [tuple(map(_rounded, shape)) for shape in shapes],
        [(len(value.free), sums[register]) for register, value in roots.items()],
    )
    return Gathered(problem, leaves, list(symbols), roots, values.keys() - roots.keys())


def _rounded(extent: int) -> float:
    """To half an octave, so that near extents share one search, whichever of them came first."""
    return float(round(2 ** (round(2 * log2(extent)) / 2)))
