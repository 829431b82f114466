"""From a form to its typed graph. All types are settled here, before any storage is looked at."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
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
from tilewise.ir.functions import Nominal, probed_type, signature
from tilewise.ir.nodes import (
    Fold,
    Input,
    Known,
    Mask,
    Node,
    Scalar,
    Symmetrised,
    apply,
    call,
    cast,
    combine,
    contract,
    is_multilinear,
    masked,
    renamed_deal,
    widened,
)
from tilewise.ir.statement import Statement
from tilewise.notation.form import INNER, Form, Names, brackets_of, deal_of, without_inner
from tilewise.notation.pointer import pointing
from tilewise.notation.scope import Numbering, Scope


@lru_cache(maxsize=4096)
def typed_statement(
    form: Form,
    left: Names,
    operands: tuple[DType, ...],
    scalars: tuple[Nominal, ...],
    wanted: DType | None,
) -> Statement:
    """``left = form``, or a reduction. Input ``n`` is the form's operand ``n``, from the left."""
    numbering = Numbering(form, left)
    scope, typer = numbering.outermost(), _Typer(numbering, operands, scalars, wanted)
    if form.kind == "reduce":
        value = typer.reduction(form.parts[0], form.names[0], scope)
        return Statement(value, (), tuple(numbering.names), reduces=True)
    copies = form.kind == "astype"
    nominal, node = typer.visit(form.parts[0] if copies else form, scope)
    numbering.check_left()
    # A lone number takes on the target's type, where its kind allows.
    adopted = [wanted] if isinstance(node, Scalar) and wanted is not None else []
    nominal = promote([nominal, *adopted])
    dtype = nominal if wanted is None else wanted
    if not copies and not casts_same_kind(nominal, dtype):
        lost = "its imaginary part" if nominal.kind == "c" else "information"
        raise InvalidError(
            f"the result is {nominal}, and would lose {lost} as {dtype} (NumPy's same_kind rule); "
            "convert it with astype, or assign it to a new tw.Array()"
        )
    value = cast(_converted(node, arithmetic_type(nominal)), dtype)
    outer = left.index(INNER) if INNER in left else None
    free = tuple(numbering.free.values())
    while form.kind in ("cast", "astype"):
        form = form.parts[0]
    return Statement(value, free, tuple(numbering.names), outer, copies=copies, path=form.path)


class _Value(NamedTuple):
    nominal: Nominal  # the type that NumPy would give it; 16-bit floats are computed wider
    node: Node


class _Typer:
    def __init__(
        self,
        numbering: Numbering,
        operands: Sequence[DType],
        scalars: Sequence[Nominal],
        wanted: DType | None,
    ) -> None:
        self.numbering, self.operands, self.wanted = numbering, operands, wanted
        self.scalars = enumerate(scalars)

    def visit(self, form: Form, outer: Scope, conj: bool = False) -> _Value:
        """The value of a form. Conjugation is pushed down to the leaves, real ones too, since it
        also turns a conservation rule round."""
        (scope, summed), parts = outer.enter(form), form.parts
        match form.kind:
            case "operand":
                leaf = self._input(form, scope)
                node = _conjugated(widened(leaf), conj)
                return _Value(leaf.dtype, contract([node], summed))
            case "scalar":
                slot, nominal = next(self.scalars)
                dtype = arithmetic_type(promote([nominal]))
                return _Value(nominal, Scalar(dtype, (), Coefficient(dtype, (Factor(slot, conj),))))
            case "literal":
                nominal, node = self.visit(parts[0], scope, conj)
                assert isinstance(node, Scalar)
                return _Value(
                    nominal, Known(node.dtype, (), node.coefficient, float(form.names[0]))
                )
            case "keep" | "minus" | "inverse":
                return self.visit(parts[0], scope, conj)
            case "conj":
                return self.visit(parts[0], scope, not conj)
            case "neg":
                nominal, node = self.visit(parts[0], scope, conj)
                _refuse_boolean(nominal, "negated")
                return _Value(nominal, apply("neg", node))
            case "sum":
                return self._sum(parts, scope, conj)
            case "product" | "einsum":
                return self._product(form, scope, summed, conj)
            case "total":
                nominal, node = _for_summing(self.visit(parts[0], scope, conj))
                return _Value(nominal, contract([node], summed))
            case "prod" | "min" | "max":
                inner = self.visit(parts[0], scope)
                nominal, node = _for_summing(inner) if form.kind == "prod" else inner
                if form.kind != "prod" and node.dtype.kind == "c":
                    raise InvalidError(f"complex numbers have no {form.kind}; take their abs first")
                return _Value(
                    nominal, _conjugated(Fold(node.dtype, (node,), summed, form.kind), conj)
                )
            case "function":
                nominal, node = self._function(form, scope)
                return _Value(nominal, _conjugated(node, conj))
            case "cast":
                dtype = as_dtype(form.names[0])
                node = _rounded(self.visit(parts[0], scope).node, dtype)
                return _Value(dtype, _conjugated(node, conj))
            case "mask":
                nominal, node = self.visit(parts[0], scope, conj)
                return _Value(nominal, masked(node, self._input(parts[1], scope)))
            case "symmetrize" | "antisymmetrize":
                nominal, node = self.visit(parts[0], scope, conj)
                sign = 1 if form.kind == "symmetrize" else -1
                if sign < 0:
                    _refuse_boolean(nominal, "subtracted")
                deals = tuple(renamed_deal(deal_of(text), scope.number) for text in form.names)
                return _Value(nominal, Symmetrised(node.dtype, (node,), deals, sign))
        raise AssertionError(form.kind)

    def reduction(self, form: Form, name: str, scope: Scope) -> Node:
        """The reduction called ``name`` of the tensor over the form's free names."""
        parts = form.parts if form.kind == "dot" else (form,)
        sides = [self.visit(p, scope, name == "inner" and not n) for n, p in enumerate(parts)]
        if form.kind == "dot":
            self.numbering.check_sides(name, [side.node.free for side in sides])
        free, node = tuple(self.numbering.free.values()), sides[0].node
        if not free and name != "sum":
            raise InvalidError(
                f"{name} needs a free index, and this expression sums all of its own; "
                'use .sum() for its value, or hold names free with .keep("i,j")'
            )
        if name in ("sum", "dot", "inner"):
            dtype = arithmetic_type(sum_type(promote(side.nominal for side in sides)))
            widen = _converted if free else _with_wider_factors
            return contract([widen(side.node, dtype) for side in sides], free)
        if name in ("norm", "squared_norm", "largest"):
            node = cast(node, COMPLEX128 if node.dtype.kind == "c" else FLOAT64)
            if name != "largest":
                return contract([apply("abs2", node)], free)
        if name == "prod":
            node = _for_summing(sides[0]).node
            return Fold(node.dtype, (node,), free, "prod")
        if name in ("abs_min", "abs_max", "largest"):
            # In its own type, the magnitude of the most negative integer wraps round.
            unsigned = np.dtype(f"u{node.dtype.itemsize}") if node.dtype.kind == "i" else None
            node = apply("abs", node)
            node = node if unsigned is None else cast(node, unsigned)
            return Fold(node.dtype, (node,), free, "min" if name == "abs_min" else "largest")
        if node.dtype.kind == "c":
            raise InvalidError(f"complex numbers have no {name}; use abs_{name}")
        return Fold(node.dtype, (node,), free, "min" if name == "min" else "max")

    def _input(self, form: Form, scope: Scope) -> Input:
        labels, slot = (
            tuple(map(scope.number, without_inner(form.names))),
            len(self.numbering.labels),
        )
        self.numbering.labels.append(labels)
        return Input(self.operands[slot], (), slot, labels)

    def _sum(self, terms: Sequence[Form], scope: Scope, conj: bool) -> _Value:
        nominal, first = self.visit(terms[0], scope, conj)
        nodes = [first]
        for term in terms[1:]:
            part = self.visit(term, scope, conj)
            nominal = promote([nominal, part.nominal])
            dtype = arithmetic_type(nominal)
            if dtype != nodes[0].dtype:
                nodes = [_converted(combine("add", nodes), dtype)]
            nodes.append(_converted(part.node, dtype))
            if term.kind == "minus":
                _refuse_boolean(nominal, "subtracted")
                nodes[-1] = apply("neg", nodes[-1])
        return _Value(nominal, combine("add", nodes))

    def _product(self, form: Form, scope: Scope, summed: tuple[int, ...], conj: bool) -> _Value:
        """All factors are converted to the product's type first, so their order can change."""
        parts = [self.visit(part, scope, conj) for part in form.parts]
        if form.kind == "einsum":
            nominal = _einsum_type(promote(part.nominal for part in parts), self.wanted)
        else:
            nominal = _product_type(form, [part.nominal for part in parts])
        dtype, factors = arithmetic_type(nominal), []
        for own, (_, node) in zip(form.parts, parts, strict=True):
            # A trace is one of the product's sums.
            node = (_with_wider_factors if own.kind == "operand" else _converted)(node, dtype)
            factors.append(apply("recip", node) if own.kind == "inverse" else node)
        return _Value(nominal, contract(factors, summed))

    def _function(self, form: Form, scope: Scope) -> _Value:
        (name, *vanishing), first = form.names, len(self.numbering.labels)
        parts = [self.visit(part, scope) for part in form.parts]
        try:
            *types, result = signature(name, [part.nominal for part in parts])
        except InvalidError as error:
            own, whole = range(first, len(self.numbering.labels)), self.numbering
            raise pointing(str(error), whole.form, whole.left, lambda at, _: at in own) from None
        args = [_argument(part.node, dtype) for part, dtype in zip(parts, types, strict=True)]
        exponent = args[-1].value if isinstance(args[-1], Known) and name == "power" else 0
        if exponent < 0 and result.kind in "iu":
            raise InvalidError("integers cannot be raised to negative integer powers")
        tensors = tuple(n for n, part in enumerate(parts) if not isinstance(part.node, Scalar))
        vanishes = tensors and probed_type(types[0]) in vanishing
        return _Value(result, call(name, result, args, (tensors,) if vanishes else ()))


def _conjugated(node: Node, conj: bool) -> Node:
    return apply("conj", node) if conj else node


def _converted(node: Node, dtype: DType) -> Node:
    """A number is converted before the kernel gets it."""
    if isinstance(node, Scalar):
        return replace(node, dtype=dtype, coefficient=node.coefficient._replace(dtype=dtype))
    return cast(node, dtype)


def _with_wider_factors(node: Node, dtype: DType) -> Node:
    """Converted before it is multiplied and summed, and not after."""
    if node.dtype == dtype or not is_multilinear(node) or isinstance(node, Mask):
        return _converted(node, dtype)
    return replace(node, dtype=dtype, args=tuple(_with_wider_factors(x, dtype) for x in node.args))


def _for_summing(value: _Value) -> _Value:
    nominal = sum_type(promote([value.nominal]))
    return _Value(nominal, _converted(value.node, arithmetic_type(nominal)))


def _rounded(node: Node, dtype: DType) -> Node:
    """Converted to ``dtype``, and from there to the type in which that is computed."""
    return widened(cast(node, dtype))


def _argument(node: Node, dtype: DType) -> Node:
    if type(node) is Scalar and is_half(dtype):
        # Else no 16-bit float would equal 0.1.
        return _rounded(_converted(node, FLOAT64), dtype)
    return _converted(node, arithmetic_type(dtype))


def _einsum_type(own: DType, wanted: DType | None) -> DType:
    """As in NumPy, sums run in the type that is asked for, if that is wider."""
    if wanted is None or not casts_same_kind(own, wanted):
        return own
    wider = promote([own, wanted])
    return wider if casts_same_kind(wider, wanted) else wanted


def _product_type(form: Form, types: Sequence[Nominal]) -> DType:
    """That which NumPy reaches by multiplying in the order of the brackets."""
    waiting: list[Nominal] = []
    for part, own, count in zip(form.parts, types, brackets_of(form), strict=True):
        for step in range(count):
            own = _pair_type(waiting.pop(), own, divides=part.kind == "inverse" and not step)
        waiting.append(own)
    return promote(waiting)


def _pair_type(left: Nominal, right: Nominal, divides: bool) -> Nominal:
    if isinstance(left, WeakType) and isinstance(right, WeakType):
        kinds = (left, right, WeakType.FLOAT if divides else WeakType.BOOL)
        return max(kinds, key=list(WeakType).index)
    result = promote([left, right])
    return FLOAT64 if divides and kind_of(result) in "biu" else result


def _refuse_boolean(nominal: Nominal, verb: str) -> None:
    if promote([nominal]) == BOOL:
        raise InvalidError(f"booleans cannot be {verb}; convert them with astype first")
