"""Binds a typed graph to its operands' layouts, and puts the factors of each product in order."""

from collections import Counter
from collections.abc import Collection, Sequence

from tilewise.ir.nodes import (
    Fold,
    Input,
    Mask,
    Masked,
    Node,
    Operand,
    Product,
    Total,
    apply,
    combine,
    is_op,
    is_product,
    summed_at,
)
from tilewise.ir.request import Spec
from tilewise.passes.folds import fold
from tilewise.passes.paths import cheapest_path


def ordered(node: Node, operands: Sequence[Spec]) -> Node:
    """The bound graph. Operands are numbered from 1 in it, since buffer 0 is the target."""
    node = _essence(node, operands)
    if isinstance(node, Input):
        spec = operands[node.slot]
        blocks, sparse = spec.layout.blocks.labelled(node.labels), spec.layout.sparse
        slot = 1 + node.slot
        return Operand(
            node.dtype, (), slot, blocks, sparse, node.labels, node.is_exact, spec.memory
        )
    if is_product(node):
        return _ordered_product(node, operands)
    args = [ordered(arg, operands) for arg in node.args]
    if isinstance(node, Mask):
        return Masked(node.dtype, (args[0],), args[1].pattern, args[1])
    if not isinstance(node, Fold):
        return node.with_args(args)
    if node.op == "largest":
        return Total(node.dtype, (args[0],), node.summed, "max")
    return fold(node.op, args[0], node.summed)


def _essence(node: Node, operands: Sequence[Spec]) -> Node:
    """Without a conjugation of real values, or a mask by a dense array."""
    while (is_op(node, "conj") and node.dtype.kind != "c") or (
        isinstance(node, Mask) and not operands[node.guide.slot].layout.sparse
    ):
        node = node.args[0]
    return node


def _ordered_product(node: Node, operands: Sequence[Spec]) -> Node:
    """Brackets and signs within a product do not bind its order."""
    factors, summed, negative, waiting = [], list[int](), False, [node]
    while waiting:
        node = _essence(waiting.pop(), operands)
        if is_product(node) or is_op(node, "neg"):
            summed += summed_at(node)
            negative ^= is_op(node, "neg")
            waiting += reversed(node.args)
        else:
            factors.append(ordered(node, operands))
    product = sum_of_product(factors, summed)
    return apply("neg", product) if negative else product


def sum_of_product(factors: Sequence[Node], summed: Collection[int]) -> Node:
    """``Σ_summed Π factors``, in the cheapest order found."""
    if not summed:
        return combine("mul", factors)
    summed = set(summed)
    tensors = [factor for factor in factors if factor.shape]
    constants = [factor for factor in factors if not factor.shape]
    uses = Counter(index for tensor in tensors for index in tensor.shape)
    tensors = [_total(t, [i for i in t.shape if i in summed and uses[i] == 1]) for t in tensors]
    for positions in cheapest_path(tensors, summed):
        node, *others = reversed([tensors.pop(n) for n in sorted(positions, reverse=True)])
        for other in others:
            uses.subtract(node.shape.keys() & other.shape.keys())
            node = _pair(node, other, [i for i in node.shape if i in summed and uses[i] == 1])
        tensors.append(node)
    return combine("mul", [*tensors, *constants])


def _total(node: Node, summed: Sequence[int]) -> Node:
    return Total(node.dtype, (node,), tuple(summed)) if summed else node


def _pair(left: Node, right: Node, summed: Sequence[int]) -> Node:
    own = left.shape.keys() ^ right.shape.keys()
    extents = left.shape | right.shape
    if summed and any(extents[index] > 1 for index in own):
        return Product(left.dtype, (left, right), tuple(summed))
    # With no row or column index there is no reuse, so a fused pass is as fast as anything.
    # A divisor goes last, where it truly divides and is never the part that is stored.
    return _total(combine("mul", [right, left] if is_op(left, "recip") else [left, right]), summed)
