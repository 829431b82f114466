"""Writes factored sums as statements: their order in time, and the order of their axes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from string import ascii_lowercase
from typing import Any

from tilewise.dtypes import DType
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.coefficient import Factor as Number
from tilewise.ir.nodes import Input, Node, Scalar, apply, cast, combine, contract, copy_as
from tilewise.ir.program import ANY_RANKS, Place, Program, Step, Type, Update, reads
from tilewise.ir.request import Request
from tilewise.ir.statement import Statement
from tilewise.ir.verify import verify
from tilewise.passes.editing import next_register, request_of, type_at
from tilewise.passes.factoring.gather import Gathered, Leaf, gathered
from tilewise.passes.factoring.search import Definition, Problem, Term
from tilewise.passes.factoring.terms import Factor, Labels, inverse, labels_of, through
from tilewise.structure.layout import Layout, dense_layout, empty_layout

Solver = Callable[[Problem], tuple[list[Definition], list[Term | None]]]

# Tensors that one pass adds up.
_WIDEST_SUM = 8
_LARGEST_WEIGHT = 2.0**80


class _MisfitError(Exception):
    """The new statements would not give the tiles, or the range of numbers, that the old did."""


def factored_program(
    program: Program, solve: Solver, layout_of: Callable[[Request], Layout]
) -> Program:
    """``layout_of`` tells what a statement on plain tensors will give."""
    for takes_sparse in (True, False):
        registers = count(next_register(program))
        found = gathered(program, registers, takes_sparse)
        try:
            return _Writer(program, found, *solve(found.problem), registers, layout_of).program()
        except _MisfitError:
            continue
    return program


class _Writer:
    def __init__(
        self,
        program: Program,
        found: Gathered,
        definitions: Sequence[Definition],
        results: Sequence[Term | None],
        registers: "count[int]",
        layout_of: Callable[[Request], Layout],
    ) -> None:
        self.old, self.found, self.registers, self.layout_of = program, found, registers, layout_of
        self.results = dict(zip(found.roots, results, strict=True))
        self.definitions = dict(enumerate(definitions, len(found.leaves)))
        self.uses = Counter[int]()
        waiting = [term for term in results if term]
        while waiting:
            for tensor, _ in waiting.pop()[2]:
                self.uses[tensor] += 1
                if self.uses[tensor] == 1 and tensor in self.definitions:
                    waiting += self.definitions[tensor][1]
        self.types = dict(program.types)
        # Where each tensor lies, and which of its indices each axis there has.
        self.stored: dict[int, tuple[Leaf, Labels | None]] = {
            number: (leaf, None) for number, leaf in enumerate(found.leaves)
        }
        self.steps: list[Step] = []
        self.times: dict[Any, int] = {}  # of registers: the position in the old program
        self.ready: dict[int, int] = {}  # of tensors: the time from which they could be computed

    def program(self) -> Program:
        in_brackets = [register for register in self.results if register not in self.old.types]
        in_brackets.reverse()
        order = {register: number for number, register in enumerate(self.results)}
        for position, step in enumerate(self.old.steps):
            if step.result in self.results:
                while in_brackets and order[in_brackets[-1]] < order[step.result]:
                    self._root(in_brackets.pop())
                self._root(step.result)
            elif step.result not in self.found.merged:
                self.steps.append(step)
                self.times[step.result] = position
        steps = sorted(self.steps, key=lambda step: self.times[step.result])
        return replace(self.old, steps=tuple(steps), types=self.types)

    def _root(self, register: int) -> None:
        value, result = self.found.roots[register], self.results[register]
        order = tuple(range(len(value.free)))
        terms = [] if result is None else self._opened(result, len(order))
        self._sum(terms, order, value.dtype, value.start, register)

    def _opened(self, term: Term, rank: int) -> list[Term]:
        """What is read only here is computed straight into the sum."""
        weight, symbols, ((tensor, labels), *others) = term
        if others or tensor not in self.definitions or self.uses[tensor] > 1 or len(labels) != rank:
            return [term]
        return [
            opened
            for own, more, factors in self.definitions[tensor][1]
            for opened in self._opened(
                (weight * own, symbols + more, tuple((x, through(y, labels)) for x, y in factors)),
                rank,
            )
        ]

    def _sum(
        self, terms: list[Term], order: Labels, dtype: DType, start: int, register: int
    ) -> None:
        """A chain of statements that add to one array, each as soon as its operands are there."""
        rank, links = len(order), list[tuple[int, list[Term]]]()

        def is_product(term: Term) -> bool:
            return len(labels_of(term[2])) > rank

        timed = [(max(start, *(self._ready(x) for x, _ in term[2])), term) for term in terms]
        for time, term in sorted(timed, key=lambda pair: (pair[0], is_product(pair[1]))):
            last = links[-1][1] if links else []
            if last and len(last) < _WIDEST_SUM and not is_product(last[-1]):
                links[-1] = (time, [*last, term])
            else:
                links.append((time, [term]))
        if not links and register not in self.types:
            raise _MisfitError
        total: Place | None = None
        for number, (time, own) in enumerate(links or [(start, [])], 1):
            for term in own:
                for factor in term[2]:
                    self._compute(factor, term[2], order, dtype, time)
            result = register if number >= len(links) else next(self.registers)
            self._write(result, total, own, order, dtype, time, self.old.types.get(register))
            total = Place(result)

    def _ready(self, tensor: int) -> int:
        if tensor in self.stored:
            return self.times.get(self.stored[tensor][0].place.register, 0)
        if tensor not in self.ready:
            parts = (x for term in self.definitions[tensor][1] for x, _ in term[2])
            self.ready[tensor] = max(map(self._ready, parts), default=0)
        return self.ready[tensor]

    def _compute(
        self, factor: Factor, beside: Sequence[Factor], order: Labels, dtype: DType, time: int
    ) -> None:
        tensor, labels = factor
        if tensor in self.stored:
            return
        rank, terms = self.definitions[tensor]
        own = tuple(map(labels.index, self._order_for(factor, beside, order)))
        opened = [part for term in terms for part in self._opened(term, rank)]
        # A product packs its factors in any case, so it is better not to transpose what is added.
        added = [x for *_, factors in opened if len(factors) == 1 for x in factors]
        given = (x for number, x in added if number < len(self.found.leaves) and len(x) == rank)
        own = next(given, own)
        self._sum(opened, own, dtype, time, register := next(self.registers))
        self.stored[tensor] = (Leaf(Place(register), dtype), own)

    def _order_for(self, factor: Factor, beside: Sequence[Factor], order: Labels) -> Labels:
        """Its free indices lie as in the result, and its summed ones as in the other factor. So the
        product is one of matrices wherever the other two allow that."""
        labels = factor[1]
        if len(set(labels)) < len(labels):
            raise _MisfitError
        others = [self._read(x)[1] if x[0] in self.stored else x[1] for x in beside if x != factor]
        free = [label for label in order if label in labels]
        summed = [
            x for x in dict.fromkeys([*sum(others, ()), *labels]) if x in labels and x not in free
        ]
        batch = [label for label in free if any(label in other for other in others)]
        free = [label for label in free if label not in batch]
        return (
            (*batch, *summed, *free) if free and free[-1] == order[-1] else (*batch, *free, *summed)
        )

    def _read(self, factor: Factor) -> tuple[Leaf, Labels]:
        leaf, order = self.stored[factor[0]]
        return leaf, factor[1] if order is None else tuple(factor[1][axis] for axis in order)

    def _write(
        self,
        result: int,
        total: Place | None,
        terms: Sequence[Term],
        order: Labels,
        dtype: DType,
        time: int,
        wanted: Type | None,
    ) -> None:
        operands: list[Place] = []
        numbers: list[Any] = []
        back, fresh = inverse(order), count(len(order))

        def read(leaf: Leaf, labels: Labels) -> Node:
            operands.append(leaf.place)
            own = self.types[leaf.place.register].dtype  # type: ignore[index]
            node = cast(Input(own, (), len(operands) - 1, labels), dtype)
            return apply("conj", node) if leaf.conj else node

        def scalar(number: Any, conj: bool = False, divides: bool = False) -> Node:
            numbers.append(number)
            node = Scalar(dtype, (), Coefficient(dtype, (Number(len(numbers) - 1, conj),)))
            return apply("recip", node) if divides else node

        free = tuple(range(len(order)))
        nodes = [] if total is None else [read(Leaf(total, dtype), free)]
        for weight, symbols, factors in terms:
            if not 1 / _LARGEST_WEIGHT < abs(weight) < _LARGEST_WEIGHT:
                raise _MisfitError
            new = {x: back[x] if x < len(order) else next(fresh) for x in labels_of(factors)}
            parts = [
                read(leaf, tuple(new[x] for x in own)) for leaf, own in map(self._read, factors)
            ]
            parts += [scalar(*self.found.symbols[symbol]) for symbol in symbols]
            parts += (
                [] if weight in (1, -1) else [scalar(weight if weight.imag else float(weight.real))]
            )
            node = contract(parts, [x for x in new.values() if x >= len(order)])
            nodes.append(apply("neg", node) if weight == -1 else node)
        value = copy_as(combine("add", nodes), dtype) if nodes else scalar(0.0)
        names = tuple(ascii_lowercase[n] if n < 26 else f"i{n}" for n in range(next(fresh)))
        verify(statement := Statement(value, free, names))
        update = Update(result, tuple(operands), statement, None, 0, None, tuple(numbers))
        self.steps.append(self._typed(update, wanted))
        self.times[result] = max([time, *(self.times.get(r, 0) for r in reads(update))])

    def _typed(self, update: Update, wanted: Type | None) -> Update:
        """``wanted`` is the traced type of the sum of which this is a link."""
        found = [type_at(place, self.types) for place in update.operands]
        is_last = update.result in self.old.types
        if wanted is not None:
            layout = wanted.structure
            empty = empty_layout(layout.tiling, layout.rule)
            update = update._replace(target=empty if layout.sparse else dense_layout(layout.tiling))
        ranks = next((x.ranks for x in found if x.ranks), None)
        if ranks is not None or (wanted is not None and wanted.ranks is not None):
            return self._on_ranks(update, found, is_last)
        layout = self.layout_of(request_of(update, self.types, None))
        backend = (wanted or found[0]).backend
        own = Type(layout, update.statement.value.dtype, backend)
        if self.types.setdefault(update.result, own) != own:
            raise _MisfitError
        return update

    def _on_ranks(self, update: Update, found: list[Type], is_last: bool) -> Update:
        """Only the plan of the ranks knows where tiles go, so each run checks the last link."""
        if not found or any(x.structure.sparse for x in found):
            raise _MisfitError
        if not is_last:
            layout = self.layout_of(request_of(update, self.types, None))
            self.types[update.result] = Type(
                layout, update.statement.value.dtype, found[0].backend, ANY_RANKS
            )
        return update
