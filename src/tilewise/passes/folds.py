"""Reductions other than sums, as reductions of stored values with absent tiles accounted for."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tilewise.dtypes import BOOL
from tilewise.errors import InvalidError
from tilewise.ir.nodes import Masked, Node, Total, apply, call, cast, combine, zero
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import volumes
from tilewise.tables.elementwise import ReduceOp


def fold(op: ReduceOp, node: Node, summed: tuple[int, ...]) -> Node:
    """The product, least or greatest along some indices, with absent tiles taken as zeros."""
    dtype, length = node.dtype, prod(node.shape[index] for index in summed)
    if not length:
        if op != "prod":
            raise InvalidError(f"an axis with no elements has no {op}")
        return cast(call("equal", BOOL, [Total(dtype, (node,), summed), zero(dtype)]), dtype)
    whole, holed = _fibres(node, summed)
    if not len(holed):
        return Total(dtype, (node,), summed, op)
    inside = Masked(dtype, (node,), holed) if len(whole) else node
    if op == "prod":
        # The stored values' own product may overflow; only NaN and infinity outlast a zero.
        if dtype.kind in "fc":
            # Of the values themselves, x - x would be a rounding error where multiply-add is fused.
            sizes = apply("abs", inside)
            top = cast(Total(sizes.dtype, (sizes,), summed, "max"), dtype)
            rest = combine("add", [top, apply("neg", top)])
        else:
            rest = Total(dtype, (Masked(dtype, (node,), holed.take(np.arange(0))),), summed)
    else:
        rest = call(f"{op}imum", dtype, [Total(dtype, (inside,), summed, op), zero(dtype)])
    if not len(whole):
        return rest
    return combine("add", [Total(dtype, (Masked(dtype, (node,), whole),), summed, op), rest])


def merged(op: ReduceOp, parts: Sequence[Node]) -> Node:
    """A reduction from those of its slices."""
    if op in ("sum", "prod") or len(parts) == 1:
        return combine("mul" if op == "prod" else "add", parts)
    half = len(parts) // 2
    return call(f"{op}imum", parts[0].dtype, [merged(op, parts[:half]), merged(op, parts[half:])])


def _fibres(node: Node, summed: tuple[int, ...]) -> tuple[Pattern, Pattern]:
    """Over the other indices: where all along ``summed`` is stored, and where only some is."""
    pattern = node.pattern
    shadow, rows = pattern.project(index for index in node.shape if index not in summed)
    stored = np.zeros(len(shadow), np.int64)
    np.add.at(stored, rows, volumes(pattern.extents[:, pattern.columns(summed)]))
    is_whole = stored == prod(node.shape[index] for index in summed)
    return shadow.take(is_whole), shadow.take(~is_whole)
