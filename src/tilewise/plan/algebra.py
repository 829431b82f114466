"""Gives a scoped statement its types, and builds the planner's tree from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.dtypes import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    DType,
    WeakType,
    arithmetic_type,
    as_dtype,
    casts_same_kind,
    is_half,
    kind_of,
    promote,
    sum_type,
)
from tilewise.errors import InvalidError
from tilewise.ir.coefficient import Coefficient, Factor
from tilewise.ir.functions import probed_type, signature
from tilewise.ir.nodes import (
    Known,
    Masked,
    Node,
    Operand,
    Scalar,
    Total,
    apply,
    cast,
    combine,
    one,
)
from tilewise.notation.pointer import pointing
from tilewise.notation.scope import Term, operands
from tilewise.passes.folds import call, fold
from tilewise.passes.order import sum_of_product
from tilewise.plan.request import Request
from tilewise.tables.elementwise import ReduceOp

_COMPARISONS: dict[str, ReduceOp] = {"min": "min", "max": "max", "abs_min": "min", "abs_max": "max"}


class Monomial(NamedTuple):
    """``±Σ_summed Π factors``, kept open so that an enclosing product can order all the factors."""

    nominal: DType | WeakType  # the type that NumPy would give it; 16-bit floats are computed wider
    factors: tuple[Node, ...]
    summed: tuple[int, ...] = ()
    negative: bool = False

    @property
    def dtype(self) -> DType:
        return self.factors[0].dtype

    def closed(self, dtype: DType | None = None) -> Node:
        """As one node, converted to ``dtype``."""
        node = sum_of_product(self.factors, self.summed)
        if dtype is not None and isinstance(node, Scalar) and not self.negative:
            return Scalar(dtype, (), node.coefficient._replace(dtype=dtype))
        node = apply("neg", node) if self.negative else node
        return node if dtype is None else cast(node, dtype)


@dataclass(frozen=True)
class Algebra:
    request: Request

    def monomial(self, term: Term, conj: bool = False) -> Monomial:
        """The value of a term; conjugation is pushed down to its leaves."""
        match term.kind:
            case "operand":
                operand = self.operand(term)
                node = cast(operand, arithmetic_type(operand.dtype))
                return Monomial(
                    operand.dtype, (apply("conj", node) if conj else node,), term.summed
                )
            case "scalar":
                nominal = self.request.scalars[term.slot]
                dtype = arithmetic_type(promote([nominal]))
                coefficient = Coefficient(dtype, (Factor(term.slot, conj),))
                return Monomial(nominal, (Scalar(dtype, (), coefficient),))
            case "conj":
                return self.monomial(term.parts[0], not conj)
            case "neg":
                inner = self.monomial(term.parts[0], conj)
                _refuse_boolean(inner.nominal, "negated")
                return inner._replace(negative=not inner.negative)
            case "sum":
                return self._sum(term.parts, conj)
            case "product":
                return self._product(term, conj)
            case "einsum":
                return self._einsum(term, conj)
            case "total":
                inner = _widened(self.monomial(term.parts[0], conj))
                return inner._replace(summed=inner.summed + term.summed)
            case "prod" | "min" | "max":
                inner = self.monomial(term.parts[0])
                inner = _widened(inner) if term.kind == "prod" else inner
                return _single(inner.nominal, fold(term.kind, inner.closed(), term.summed), conj)
            case "function":
                return _single(*self._function(term), conj)
            case "literal":
                return self.monomial(term.parts[0], conj)
            case "cast":
                dtype = as_dtype(term.names[0])
                return _single(dtype, _rounded(self.monomial(term.parts[0]).closed(), dtype), conj)
            case "mask":
                inner, mask = self.monomial(term.parts[0], conj), self.operand(term.parts[1])
                if not mask.sparse:
                    return inner
                masked = Masked(inner.dtype, (inner.closed(),), mask.pattern)
                return Monomial(inner.nominal, (masked,))
        raise AssertionError(term.kind)

    def operand(self, term: Term) -> Operand:
        layout, dtype, _ = self.request.operands[term.slot]
        blocks = layout.blocks.labelled(term.labels)
        return Operand(dtype, (), 1 + term.slot, blocks, layout.sparse, term.labels)

    def reduction(self, term: Term, name: str, free: tuple[int, ...]) -> Node:
        """The reduction called ``name`` of the tensor over ``free``, or over what it stores."""
        if term.kind == "dot":
            sides = [self.monomial(term.parts[0], name == "inner"), self.monomial(term.parts[1])]
            nominal = sum_type(promote(side.nominal for side in sides))
            return _multiply(nominal, sides, free).closed()
        inner = self.monomial(term)
        if name == "sum":
            inner = _widened(inner) if free else _widened_factors(inner)
            return inner._replace(summed=inner.summed + free).closed()
        if name in ("norm", "squared_norm", "largest"):
            node = inner.closed(COMPLEX128 if inner.dtype.kind == "c" else FLOAT64)
            if name == "largest":  # abs_max, but zero if there are no elements
                return Total(FLOAT64, (apply("abs", node),), free, "max")
            return Total(FLOAT64, (apply("abs2", node),), free)
        node = _widened(inner).closed() if name == "prod" else inner.closed()
        empty = prod(node.shape.values()) == 0
        if name == "prod":
            return one(node.dtype) if empty else Total(node.dtype, (node,), free, "prod")
        if name.startswith("abs"):
            # In its own type, the magnitude of the most negative integer wraps round.
            unsigned = np.dtype(f"u{node.dtype.itemsize}") if node.dtype.kind == "i" else None
            node = apply("abs", node)
            node = cast(node, node.dtype if unsigned is None else unsigned)
        if node.dtype.kind == "c":
            raise InvalidError(f"complex numbers have no {name}; use abs_{name}")
        if empty:
            raise InvalidError(f"an expression with no elements has no {name}")
        return Total(node.dtype, (node,), free, _COMPARISONS[name])

    def _sum(self, terms: Sequence[Term], conj: bool) -> Monomial:
        first = self.monomial(terms[0], conj)
        nominal, nodes = first.nominal, [first.closed()]
        for term in terms[1:]:
            subtracted = term.kind == "minus"
            part = self.monomial(term.parts[0] if subtracted else term, conj)
            nominal = promote([nominal, part.nominal])
            dtype = arithmetic_type(nominal)
            if dtype != nodes[0].dtype:
                nodes = [Monomial(nominal, (combine("add", nodes),)).closed(dtype)]
            if subtracted:
                _refuse_boolean(nominal, "subtracted")
            nodes.append(apply("neg", part.closed(dtype)) if subtracted else part.closed(dtype))
        return Monomial(nominal, (combine("add", nodes),))

    def _product(self, term: Term, conj: bool) -> Monomial:
        divides = [part.kind == "inverse" for part in term.parts]
        parts = [
            self.monomial(part.parts[0] if part.kind == "inverse" else part, conj)
            for part in term.parts
        ]
        first = parts[0].nominal
        nominal = promote([reduce(_next_type, zip(parts[1:], divides[1:], strict=True), first)])
        dtype = arithmetic_type(nominal)
        factors = [
            Monomial(nominal, (apply("recip", part.closed(dtype)),)) if is_divisor else part
            for part, is_divisor in zip(parts, divides, strict=True)
        ]
        return _multiply(nominal, factors, term.summed)

    def _function(self, term: Term) -> tuple[DType, Node]:
        name, *vanishing = term.names
        parts = [self.monomial(part) for part in term.parts]
        try:
            *types, result = signature(name, [part.nominal for part in parts])
        except InvalidError as error:
            slots = {leaf.slot for leaf in operands(term)}
            form, left = self.request.form, self.request.left
            raise pointing(str(error), form, left, lambda place, _: place in slots) from None
        args = list(map(_argument, term.parts, parts, types))
        exponent = args[-1].value if isinstance(args[-1], Known) and name == "power" else 0
        if exponent < 0 and result.kind in "iu":
            raise InvalidError("integers cannot be raised to negative integer powers")
        tensors = tuple(n for n, p in enumerate(term.parts) if p.kind not in ("scalar", "literal"))
        vanishes = tensors and probed_type(types[0]) in vanishing
        return result, call(name, result, args, (tensors,) if vanishes else ())

    def _einsum(self, term: Term, conj: bool) -> Monomial:
        parts = [self.monomial(part, conj) for part in term.parts]
        nominal, wanted = promote(part.nominal for part in parts), self.request.target_dtype
        if wanted is not None and casts_same_kind(nominal, wanted):
            wider = promote([nominal, wanted])
            nominal = wider if casts_same_kind(wider, wanted) else wanted
        return _multiply(nominal, parts, term.summed)


def _single(nominal: DType | WeakType, node: Node, conj: bool) -> Monomial:
    return Monomial(nominal, (apply("conj", node) if conj else node,))


def _rounded(node: Node, dtype: DType) -> Node:
    """Converted to ``dtype``, and from there to the type in which that is computed."""
    return cast(cast(node, dtype), arithmetic_type(dtype))


def _argument(term: Term, part: Monomial, dtype: DType) -> Node:
    if term.kind == "scalar" and is_half(dtype):
        # Else no 16-bit float would equal 0.1.
        return _rounded(part.closed(FLOAT64), dtype)
    node = part.closed(arithmetic_type(dtype))
    if term.kind == "literal" and isinstance(node, Scalar):
        return Known(node.dtype, (), node.coefficient, float(term.names[0]))
    return node


def _next_type(so_far: DType | WeakType, factor: tuple[Monomial, bool]) -> DType | WeakType:
    part, divides = factor
    if isinstance(so_far, WeakType) and isinstance(part.nominal, WeakType):
        # Python's own numbers stay so until they meet an array, as in 2 * (3 * x).
        kinds = (so_far, part.nominal, WeakType.FLOAT if divides else WeakType.BOOL)
        return max(kinds, key=list(WeakType).index)
    result = promote([so_far, part.nominal])
    return FLOAT64 if divides and kind_of(result) in "biu" else result


def _multiply(nominal: DType, parts: Sequence[Monomial], summed: tuple[int, ...]) -> Monomial:
    dtype, factors, negative = arithmetic_type(nominal), list[Node](), False
    for part in parts:
        if part.dtype == dtype:
            factors.extend(part.factors)
            summed, negative = summed + part.summed, negative != part.negative
        else:
            factors.append(part.closed(dtype))
    return Monomial(nominal, tuple(factors), summed, negative)


def _widened(part: Monomial) -> Monomial:
    return _multiply(sum_type(promote([part.nominal])), [part], ())


def _widened_factors(part: Monomial) -> Monomial:
    nominal = sum_type(promote([part.nominal]))
    factors = tuple(Monomial(nominal, (f,)).closed(arithmetic_type(nominal)) for f in part.factors)
    return part._replace(nominal=nominal, factors=factors)


def _refuse_boolean(nominal: DType | WeakType, verb: str) -> None:
    if promote([nominal]) == BOOL:
        raise InvalidError(f"booleans cannot be {verb}; convert them with astype first")
