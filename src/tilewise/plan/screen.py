"""Leaves out the work whose effect on the result is bounded by the threshold.

All bounds are on Frobenius norms and follow from ``‖x·y‖ ≤ ‖x‖‖y‖``, which holds for every product
of two tensors. A node's *gain* bounds the factor by which an error in it grows on the way to the
result. A NaN or an infinity spoils every bound that it enters, so it is never skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from math import inf, prod, sqrt
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.ir.nodes import Call, Masked, Node, Operand, Product, Scalar, Shape, Total, is_op
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.plan.lower import is_target
from tilewise.plan.statement import Bound
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import Pattern, stacked
from tilewise.structure.rows import digest_of

Floats: TypeAlias = NDArray[np.float64]

# Covers the rounding in the norms and in the sums of bounds.
_SAFETY = 1 + 1e-9


class Norms(NamedTuple):
    """An upper bound on the norm of each box of a pattern."""

    pattern: Pattern
    values: Floats


class Screened(NamedTuple):
    statement: Bound
    survivors: tuple[bytes | None, ...]  # tells this outcome from others of the same statement
    error: float


def screen(
    statement: Bound,
    threshold: float,
    scalars: Sequence[complex],
    tile_norms: Callable[[int], Norms],
) -> Screened:
    """``tile_norms`` gives the norms of an operand's tiles, by its number."""
    screener = _Screener(statement, threshold, scalars, cache(tile_norms))
    with np.errstate(all="ignore"):
        value = screener.term(statement.value, _spread(statement.value, statement.shape))
    outcome = tuple(screener.survivors)
    return Screened(replace(statement, value=value), outcome, screener.error * _SAFETY)


@dataclass
class _Screener:
    statement: Bound
    threshold: float
    scalars: Sequence[complex]
    tile_norms: Callable[[int], Norms]
    survivors: list[bytes | None] = field(default_factory=list)
    error: float = 0.0
    bounds: dict[Node, float] = field(default_factory=dict)

    def term(self, node: Node, gain: float) -> Node:
        """Screen an additive term of the statement, down to dropping its own small boxes."""
        is_exact = isinstance(node, Operand) and node.is_exact
        if not _is_linear(node) or is_exact or is_target(self.statement, node):
            return node
        tensors = [arg for arg in node.args if self._constant(arg) is None]
        passes_on = len(tensors) == 1 and not isinstance(node, Total | Product)
        if is_op(node, "add") or passes_on:
            gains = self._gains(node, gain)
            return node.with_args(list(map(self.term, node.args, gains)))
        node, norms = unwound(self.bounded(node, gain))
        if isinstance(node, Product):
            return node
        small = self._small(norms, gain)
        self.error += gain * _norm(norms.values[small]) if small.any() else 0.0
        return Masked(node.dtype, (node,), norms.pattern.take(~small)) if small.any() else node

    def bounded(self, node: Node, gain: float) -> Recursion[tuple[Node, Norms]]:
        """Screen the products within a node, and bound what is left of it."""
        if isinstance(node, Operand):
            return node, self._operand_norms(node)
        if not _is_linear(node):
            constant = self._constant(node)
            values = np.full(len(node.pattern), inf if constant is None else constant)
            return node, Norms(node.pattern, values)
        parts = yield list(map(self.bounded, node.args, self._gains(node, gain)))
        args, norms = zip(*parts, strict=True)
        node = node.with_args(args)
        if is_op(node, "add"):
            return node, _add(norms, node.shape)
        if isinstance(node, Total):
            pattern, values = norms[0]
            lengths = pattern.extents[:, pattern.columns(node.summed)].prod(axis=1)
            return node, _project(Norms(pattern, values * np.sqrt(lengths)), node.shape)
        regions = [node.region] if isinstance(node, Masked) else getattr(node, "regions", ())
        joined = _multiply([*norms, *(Norms(r, np.ones(len(r))) for r in regions)])
        if not isinstance(node, Product):
            return node, joined
        small = self._small(joined, gain)
        if small.any():
            self.error += gain * _norm(_project(_take(joined, small), node.shape).values)
            joined = _take(joined, ~small)
            node = replace(node, pairs=joined.pattern)
        return node, _project(joined, node.shape)

    def _small(self, norms: Norms, gain: float) -> NDArray[np.bool_]:
        small = norms.values * gain < self.threshold
        left = norms.pattern.take(~small)
        self.survivors.append(digest_of([*left.cuts, left.coords]) if small.any() else None)
        return small

    def _gains(self, node: Node, gain: float) -> list[float]:
        if is_op(node, "add"):
            return [gain * _spread(arg, node.shape) for arg in node.args]
        if isinstance(node, Total):
            return [gain * _spread(node, node.args[0].shape)]
        if len(node.args) == 1:
            return [gain]
        bounds = [unwound(self._bound(arg)) for arg in node.args]
        before = accumulate(bounds[:-1], mul, initial=1.0)
        after = reversed([*accumulate(bounds[:0:-1], mul, initial=1.0)])
        return [gain * (left * right) for left, right in zip(before, after, strict=True)]

    def _bound(self, node: Node) -> Recursion[float]:
        """A bound on the norm of a whole node, whatever is left out of it."""
        if node in self.bounds:
            return self.bounds[node]
        if isinstance(node, Operand):
            bound = _norm(self._operand_norms(node).values)
        elif not _is_linear(node):
            bound = inf if (constant := self._constant(node)) is None else constant
        elif is_op(node, "add"):
            terms = yield list(map(self._bound, node.args))
            bound = sum(map(mul, terms, (_spread(arg, node.shape) for arg in node.args)))
        else:
            growth = _spread(node, node.args[0].shape) if isinstance(node, Total) else 1.0
            bound = growth * prod((yield list(map(self._bound, node.args))))
        self.bounds[node] = bound
        return bound

    def _constant(self, node: Node) -> float | None:
        """The magnitude of a scalar or of its reciprocal."""
        if isinstance(node, Scalar):
            return float(abs(node.coefficient.value(self.scalars)))
        if is_op(node, "recip") and isinstance(node.args[0], Scalar):
            return float(1 / np.float64(self._constant(node.args[0])))
        return None

    def _operand_norms(self, operand: Operand) -> Norms:
        tiles, values = self.tile_norms(operand.slot - 1)
        # With zero strides, an offset still names the tile after a diagonal has been taken.
        rows = Blocks(tiles, np.arange(len(tiles)), np.zeros_like(tiles.coords))
        rows = rows.labelled(operand.labels)
        return Norms(rows.pattern, values[rows.offsets])


def _is_linear(node: Node) -> bool:
    """Whether the bounds hold: not for quotients or functions, nor for the exact integers."""
    if isinstance(node, Scalar | Call) or (isinstance(node, Total) and node.op != "sum"):
        return False
    return node.dtype.kind not in "biu" and not is_op(node, "recip")


def _spread(node: Node, shape: Shape) -> float:
    """The factor by which a norm grows when ``node`` is broadcast to ``shape``."""
    return sqrt(prod(extent for index, extent in shape.items() if index not in node.shape))


def _norm(values: Floats) -> float:
    scale = float(values.max(initial=0.0))
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < inf else scale


def _take(norms: Norms, rows: NDArray[np.bool_]) -> Norms:
    return Norms(norms.pattern.take(rows), norms.values[rows])


def _project(norms: Norms, shape: Shape) -> Norms:
    pattern, rows = norms.pattern.project(shape)
    return Norms(pattern, np.bincount(rows, norms.values, len(pattern)).astype(float))


def _multiply(factors: Sequence[Norms]) -> Norms:
    pattern, values = factors[0]
    for factor in factors[1:]:
        pattern, left, right = pattern.join(factor.pattern)
        values = values[left] * factor.values[right]
    return Norms(pattern, values)


def _add(terms: Sequence[Norms], shape: Shape) -> Norms:
    boxes, sources = stacked([term.pattern for term in terms], shape)
    lengths, values, start = boxes.extents, [], 0
    for term, rows in zip(terms, sources, strict=True):
        new = boxes.columns(index for index in shape if index not in term.pattern.indices)
        values.append(term.values[rows] * np.sqrt(lengths[start : start + len(rows), new].prod(1)))
        start += len(rows)
    return _project(Norms(boxes, np.concatenate(values)), shape)
