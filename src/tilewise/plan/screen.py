"""Leaves out the work whose effect on the result is bounded by the threshold.

All bounds are on Frobenius norms and follow from ``‖x·y‖ ≤ ‖x‖‖y‖``, which holds for every product
of two tensors. A node's *gain* bounds the factor by which an error in it grows on the way to the
result. A NaN or an infinity spoils every bound that it enters, so it is never skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import accumulate
from math import inf, prod, sqrt
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.ir.nodes import Call, Masked, Node, Operand, Product, Scalar, Shape, Total, is_op
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.plan.lower import is_target
from tilewise.plan.norms import Floats, Norms, Relations
from tilewise.plan.statement import Bound
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import digest_of

# Covers the rounding in the norms and in the sums of bounds.
_SAFETY = 1 + 1e-9
# A product of more pairs of tiles than this is screened only where that saves a good share of it.
_FEW_PAIRS, _LEAST_SHARE, _SURE_SHARE = 4096, 0.25, 0.9
_WORK_OF_PLANNING = 4000  # the multiply-adds that take as long as planning one pair


class Screened(NamedTuple):
    statement: Bound
    survivors: tuple[bytes | None, ...]  # tells this outcome from others of the same statement
    error: float


class Screen:
    """Screens one statement again and again, and keeps all that the values do not change."""

    def __init__(self, statement: Bound) -> None:
        self.statement, self.relations = statement, Relations()
        self._last: tuple[object, dict[int, Floats], Screened] | None = None

    def __call__(
        self, threshold: float, scalars: Sequence[complex], tile_norms: Callable[[int], Norms]
    ) -> Screened:
        """``tile_norms`` gives the norms of an operand's tiles, by its number."""
        measured, seen, numbers = cache(tile_norms), {}, (threshold, *scalars)
        if (last := self._last) and last[0] == numbers:
            pairs = ((old, measured(number).values) for number, old in last[1].items())
            if all(old is new or np.array_equal(old, new) for old, new in pairs):
                return last[2]

        def norms(number: int) -> Norms:
            seen[number] = measured(number).values
            return measured(number)

        statement = self.statement
        screener = _Screener(statement, self.relations, threshold, scalars, norms)
        with np.errstate(all="ignore"):
            value = screener.term(statement.value, _spread(statement.value, statement.shape))
        survivors, error = tuple(screener.survivors), screener.error * _SAFETY
        outcome = Screened(replace(statement, value=value), survivors, error)
        self._last = numbers, seen, outcome
        return outcome


@dataclass
class _Screener:
    statement: Bound
    relations: Relations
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
        node, norms = unwound(self.bounded(node, gain, is_term=True))
        if isinstance(node, Product):
            return node
        small = norms.values * gain < self.threshold
        if (left := self._survivors(norms, small)) is None:
            return node
        self.error += gain * _norm(norms.values[small])
        return Masked(node.dtype, (node,), left.pattern)

    def bounded(
        self, node: Node, gain: float, is_term: bool = False
    ) -> Recursion[tuple[Node, Norms]]:
        """Screen the products within a node, and bound what is left of it."""
        relations = self.relations
        if isinstance(node, Operand):
            return node, self._operand_norms(node)
        if not _is_linear(node):
            constant = self._constant(node)
            return node, relations.level(node.pattern, inf if constant is None else constant)
        parts = yield list(map(self.bounded, node.args, self._gains(node, gain)))
        args, norms = zip(*parts, strict=True)
        node = node.with_args(args)
        if is_op(node, "add"):
            return node, relations.added(norms, node.shape)
        if isinstance(node, Total):
            pattern, values = norms[0]
            lengths = pattern.extents[:, pattern.columns(node.summed)].prod(axis=1)
            return node, relations.projected(Norms(pattern, values * np.sqrt(lengths)), node.shape)
        regions = [node.region] if isinstance(node, Masked) else getattr(node, "regions", ())
        joined = reduce(relations.multiplied, [*norms, *(relations.level(r, 1) for r in regions)])
        if not isinstance(node, Product):
            return node, joined
        small = joined.values * gain < self.threshold
        if len(small) > _FEW_PAIRS and not self._pays(joined.pattern, small, node.shape, is_term):
            small[:] = False
        if (left := self._survivors(joined, small)) is not None:
            self.error += gain * _norm(relations.projected(joined.take(small), node.shape).values)
            node, joined = replace(node, pairs=left.pattern), left
        return node, relations.projected(joined, node.shape)

    def _pays(self, pairs: Pattern, small: NDArray[np.bool_], shape: Shape, is_term: bool) -> bool:
        """Whether leaving pairs out is worth a plan of its own, whose blocks are less regular."""
        if not small.any():
            return False
        sizes = self.relations.volumes(pairs)
        saved, whole = sizes.sum(where=small), sizes.sum()
        planning = _WORK_OF_PLANNING * (len(small) - np.count_nonzero(small))
        if saved >= min(_LEAST_SHARE * whole + planning, _SURE_SHARE * whole):
            return True
        if not is_term:
            return False
        # Negligible tiles must not pile up in a result, or a loop would fill it in.
        tiles, needed = self.relations.projected(Norms(pairs, (~small).astype(float)), shape)
        sizes = self.relations.volumes(tiles)
        return bool(sizes.sum(where=needed == 0) >= _LEAST_SHARE * sizes.sum())

    def _survivors(self, norms: Norms, small: NDArray[np.bool_]) -> Norms | None:
        """None if all survive."""
        left = norms.take(~small) if small.any() else None
        self.survivors.append(left and digest_of([*left.pattern.cuts, left.pattern.coords]))
        return left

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
        return self.relations.labelled(self.tile_norms(operand.slot - 1), operand)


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
