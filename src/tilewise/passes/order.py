"""Turns a summed product of any number of factors into a tree of pairwise steps."""

from collections import Counter
from collections.abc import Collection, Sequence

from tilewise.ir.nodes import Node, Product, Total, combine, is_op


def sum_of_product(factors: Sequence[Node], summed: Collection[int]) -> Node:
    """``Σ_summed Π factors``, in the cheapest order found."""
    if not summed:
        return combine("mul", factors)
    summed = set(summed)
    tensors = [factor for factor in factors if factor.shape]
    constants = [factor for factor in factors if not factor.shape]
    uses = Counter(index for tensor in tensors for index in tensor.shape)
    tensors = [_total(t, [i for i in t.shape if i in summed and uses[i] == 1]) for t in tensors]
    for positions in _path(tensors, summed):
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


def _path(tensors: Sequence[Node], summed: set[int]) -> Sequence[Sequence[int]]:
    """Steps in opt_einsum's form: the positions to take out, their product going on the end."""
    if len(tensors) <= 2:
        return [range(len(tensors))]
    from opt_einsum import paths

    extents = {index: max(n, 1) for tensor in tensors for index, n in tensor.shape.items()}
    # Indices stay integers: sets of strings iterate in another order in each process, and a tie
    # that is broken another way changes the result's bits.
    path: Sequence[Sequence[int]] = paths.auto(
        [frozenset(tensor.shape) for tensor in tensors], frozenset(extents) - summed, extents
    )
    return path
