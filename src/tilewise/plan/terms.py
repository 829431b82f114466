"""Finds the terms of a sum that are contractions, so that each goes straight into the target."""

from collections.abc import Callable
from typing import NamedTuple

from tilewise.ir.coefficient import Coefficient
from tilewise.ir.nodes import Masked, Node, Product, Scalar, Shape, combine, is_op


class Scaled(NamedTuple):
    alpha: Coefficient
    product: Product


def split_products(node: Node, shape: Shape, literal: bool) -> tuple[Node | None, list[Scaled]]:
    """``node = rest + Σ α·product``, where each product has all the indices of ``shape``."""
    products: list[Scaled] = []

    def take(part: Node, alpha: Coefficient) -> bool:
        if not isinstance(part, Product) or len(part.shape) != len(shape):
            return False
        # An integer α would need overflow rules of its own, for no gain that matters.
        folds = part.dtype.kind in "fc" and not literal
        if not folds and alpha != Coefficient(part.dtype):
            return False
        products.append(Scaled(alpha, part))
        return True

    return _without(node, Coefficient(node.dtype), take), products


def without_term(node: Node, is_wanted: Callable[[Node], bool]) -> tuple[Node | None, int]:
    """``node`` less the unscaled terms that are wanted, and how many those were."""
    terms = node.args if is_op(node, "add") else (node,)
    others = [term for term in terms if not is_wanted(term)]
    return combine("add", others) if others else None, len(terms) - len(others)


def scale_of(node: Node, alpha: Coefficient) -> tuple[Node, Coefficient] | None:
    """If ``node`` is a negated or scaled tensor: that tensor, and ``alpha`` times the scale."""
    if is_op(node, "neg"):
        return node.args[0], alpha._replace(negative=not alpha.negative)
    if not is_op(node, "mul"):
        return None
    tensors, factors = [], list(alpha.factors)
    for arg in node.args:
        divides = is_op(arg, "recip")
        scalar = arg.args[0] if divides else arg
        if isinstance(scalar, Scalar):
            factors += [f._replace(divides=divides) for f in scalar.coefficient.factors]
        else:
            tensors.append(arg)
    return (tensors[0], alpha._replace(factors=tuple(factors))) if len(tensors) == 1 else None


def _without(
    node: Node, alpha: Coefficient, take: Callable[[Node, Coefficient], bool]
) -> Node | None:
    """What is left of ``node`` once ``take`` has had its pick of the linear terms."""
    if take(node, alpha):
        return None
    if is_op(node, "add") or isinstance(node, Masked):
        # A product under a mask already has that mask among its regions.
        rest = [part for arg in node.args if (part := _without(arg, alpha, take)) is not None]
        return node.with_args(rest) if rest else None
    if scaled := scale_of(node, alpha):
        inner = _without(*scaled, take)
        if inner is None:
            return None
        return node.with_args([inner if arg is scaled[0] else arg for arg in node.args])
    return node
