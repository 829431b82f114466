"""Runs a product along a path, as one small statement for each step.

Steps that look alike then share a plan, and so do all slices, however many there are.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend
from tilewise.compute.scope import Options, overridden
from tilewise.ir.nodes import (
    Input,
    Node,
    combine,
    contract,
    copy_as,
    is_op,
    is_product,
    summed_at,
    uncast,
    zero,
)
from tilewise.ir.request import Request
from tilewise.ir.statement import Statement
from tilewise.passes.network import Network, Step, Widths, searched_path, sliced
from tilewise.passes.tiling import inherited_tiling
from tilewise.runtime.explain import Explanation
from tilewise.runtime.fit import allowance
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Tensor, allocate, check_room
from tilewise.structure.blocks import UNUSED
from tilewise.structure.layout import Layout, dense_layout
from tilewise.structure.views import Selected, window_of

# With fewer factors or sums than these, one plan for the whole product does better.
_MANY_FACTORS, _MANY_SUMS = 16, 8
_INTERMEDIATES = 0.75  # their share of the memory limit; the rest is for each step's own scratch
_STEP_BYTES = 2048


def is_network(request: Request) -> bool:
    """Whether the statement is one product, with a given path or of many dense factors."""
    statement = request.statement
    product = uncast(statement.value)
    factors, path = product.args, statement.path
    if path:
        fits = is_product(product) and len(factors) == 1 + sum(len(step) - 1 for step in path)
    else:
        is_large = len(factors) >= _MANY_FACTORS and len(summed_at(product)) >= _MANY_SUMS
        fits = is_large and is_product(product) and not request.screened and _is_dense(request)
    return (
        fits
        and not statement.reduces
        and set(product.free) == set(statement.free)
        and all(map(_is_leaf, factors))
    )


def _is_leaf(factor: Node) -> bool:
    while is_op(factor, "cast") or is_op(factor, "conj"):
        factor = factor.args[0]
    return isinstance(factor, Input)


def _is_dense(request: Request) -> bool:
    return all(
        isinstance(spec.structure, Layout) and not spec.structure.sparse and not spec.is_spread
        for spec in request.operands
    )


class _Call(NamedTuple):
    statement: Statement
    reads: tuple[int, ...]  # registers: first the factors, then the result of each call
    result: int


class AlongPath:
    def __init__(
        self, request: Request, backend: Backend, evaluate: Callable[..., Outcome]
    ) -> None:
        self.request, self.backend, self.evaluate = request, backend, evaluate
        statement, product = request.statement, uncast(request.statement.value)
        extents, room = _extents(request), allowance(backend, request.memory_limit)
        if is_dense := _is_dense(request):
            # Axes of one element could pile up in an intermediate, past any limit on its rank.
            units = {index for index, n in extents.items() if n == 1}.difference(statement.free)
            product = product.renamed(dict.fromkeys(units, UNUSED)) if units else product
        self.leaves = list(product.inputs())
        terms = tuple(leaf.free for leaf in self.leaves)
        self.network = network = Network(terms, statement.free, tuple(extents.items()))
        path, self.widths, self.peak = statement.path or searched_path(network), _WHOLE, 0
        if is_dense:
            if not request.target_exists:
                check_room(network.size(statement.free), statement.value.dtype, backend)
            elements = int(_INTERMEDIATES * room) // product.dtype.itemsize
            path, self.widths = sliced(network, path, elements, may_reorder=not statement.path)
        steps = network.steps(path)
        if is_dense:
            self.peak = network.peak(steps, self.widths) * product.dtype.itemsize
        # Under the default limit, small networks leave it alone and so share their steps' plans.
        is_tight = request.memory_limit is not None or self.peak > room >> 6
        self._limit = {"memory_limit": room - self.peak} if is_tight else None
        calls = self._calls(product, steps)
        varies = network.varying(steps, self.widths)[len(terms) :]
        self._last, calls = calls[-1], calls[:-1]
        self._once = [call for call, each in zip(calls, varies, strict=False) if not each]
        self._each = [call for call, each in zip(calls, varies, strict=False) if each]
        self.nbytes = _STEP_BYTES * len(steps)

    @property
    def is_whole(self) -> bool:
        """Whether it runs in one piece, and under the options that it is given."""
        return not self.widths and self._limit is None

    def _calls(self, product: Node, steps: Sequence[Step]) -> list[_Call]:
        statement, first = self.request.statement, len(product.args)
        # Indices that are summed soonest come first, so a step is mostly a plain matrix product.
        ends = {index: n for n, step in enumerate(steps) for index in step.carried}
        ends |= {index: len(steps) + n for n, index in enumerate(statement.free)}
        nodes, calls = list(product.args), list[_Call]()
        for result, step in enumerate(steps, first):
            is_last = len(calls) + 1 == len(steps)
            kept = statement.free if is_last else tuple(sorted(step.kept, key=ends.__getitem__))
            numbers = {index: n for n, index in enumerate(step.carried)}
            factors = [_renumbered(nodes[part], n, numbers) for n, part in enumerate(step.parts)]
            value = contract(factors, [numbers[i] for i in step.carried if i not in kept])
            if is_last and not self.widths:
                value = _with_casts(statement.value, value)
            names = [statement.names[i] for i in step.carried]
            if len(steps) >= _MANY_FACTORS:
                names = [ascii_letters[n] if n < 52 else f"i{n}" for n in range(len(names))]
            free = tuple(numbers[index] for index in kept)
            own = Statement(copy_as(value, value.dtype), free, tuple(names))
            calls.append(_Call(own, step.parts, result))
            nodes.append(Input(product.dtype, (), result, kept))
        return calls

    def run(
        self, target: Any, operands: Sequence[Any], numbers: Sequence[complex], options: Options
    ) -> Outcome:
        registers = {n: operands[leaf.slot] for n, leaf in enumerate(self.leaves)}
        into, first_part = target or self.request.target, len(parts := _parts(options))
        with nullcontext() if self._limit is None else overridden(self._limit):
            self._run(self._once, registers)
            if self.widths:
                outcome = self._in_slices(into, registers, options)
            else:
                given = [registers[n] for n in self._last.reads]
                outcome = self.evaluate(self._last.statement, (), given, (), into)
        for part in parts[first_part:]:
            part.scratch += self.peak
        return outcome

    def _run(self, calls: Iterable[_Call], registers: dict[int, Any]) -> None:
        for statement, reads, result in calls:
            given = [registers.pop(n) for n in reads]
            registers[result] = self.evaluate(statement, (), given)[0]

    def _in_slices(self, into: Any, shared: dict[int, Any], options: Options) -> Outcome:
        """The slices are added up apart from the target, which is written once, at the end."""
        statement, shape, widths = self.request.statement, self.network.shape, self.widths
        last, reads, _ = self._last
        dtype, layout = last.value.dtype, dense_layout(inherited_tiling(self.request, False))
        total = allocate(self.backend, layout, dtype)
        total = self.evaluate(replace(last, value=zero(dtype)), (), (), (), total)[0]
        adding = replace(
            last, value=combine("add", [Input(dtype, (), len(reads), last.free), last.value])
        )
        cut = {n: x.labels for n, x in enumerate(self.leaves) if widths.keys() & x.free}
        spans = [
            [range(shape[i])[n : n + w] for n in range(0, shape[i], w)] for i, w in widths.items()
        ]
        for choice in itertools.product(*spans):
            window, first_part = dict(zip(widths, choice, strict=True)), len(_parts(options))
            registers = shared | {n: _cut(shared[n], own, window) for n, own in cut.items()}
            self._run(self._each, registers)
            part = _cut(total, statement.free, window)
            self.evaluate(adding, (), [*map(registers.pop, reads), part], (), part)
            if options.rehearsal is not None:
                self._explain_slices(options.rehearsal.parts, first_part)
                break
        if into is None and statement.value.dtype == dtype:
            return total, 0.0
        value = _with_casts(statement.value, Input(dtype, (), 0, last.free))
        return self.evaluate(
            replace(last, value=copy_as(value, value.dtype)), (), [total], (), into
        )

    def _explain_slices(self, parts: list[Explanation], first: int) -> None:
        """The steps of one slice stand for all."""
        factor = prod(self.network.shape[index] / width for index, width in self.widths.items())
        for part in parts[first:]:
            part.flops, part.bytes = round(part.flops * factor), round(part.bytes * factor)
        names = ", ".join(self.request.statement.names[index] for index in self.widths)
        heading = Explanation(
            f"in each of {self.network.slices(self.widths):,} slices along {names}:"
        )
        heading.kernels, heading.flops, heading.bytes, heading.scratch = (), 0, 0, 0
        parts.insert(first, heading)


_WHOLE: Widths = {}


def _parts(options: Options) -> list[Explanation]:
    return [] if options.rehearsal is None else options.rehearsal.parts


def _extents(request: Request) -> dict[int, int]:
    return {index: n for index, n in request.extents().items() if index != UNUSED}


def _renumbered(factor: Node, slot: int, indices: dict[int, int]) -> Node:
    def own(leaf: Input) -> Input:
        labels = tuple(indices.get(label, label) for label in leaf.labels)
        return Input(leaf.dtype, (), slot, labels)

    return factor.with_inputs(own)


def _with_casts(root: Node, value: Node) -> Node:
    """``value`` under the conversions that the statement's product has."""
    return root.with_args([_with_casts(root.args[0], value)]) if is_op(root, "cast") else value


def _cut(tensor: Tensor, labels: Sequence[int], window: dict[int, range]) -> Tensor:
    if window.keys().isdisjoint(labels):
        return tensor
    picks = tuple(window.get(i, range(n)) for i, n in zip(labels, tensor.layout.shape, strict=True))
    return tensor.viewed(*window_of(tensor.layout, Selected(picks)))
