"""The tiles that a new result takes from its operands."""

from collections.abc import Iterable

from tilewise.ir.nodes import Input, Mask, Node
from tilewise.ir.request import Request
from tilewise.structure.axis import Axis, Tiling


def inherited_tiling(request: Request, sparse: bool) -> Tiling:
    """For a sparse result, masks and sparse operands come first, so that it follows their zeros."""
    value = request.statement.value
    leaves = list(value.inputs())
    if sparse:
        leaves = [*_guides(value), *leaves]
        leaves.sort(key=lambda leaf: not request.operands[leaf.slot].structure.sparse)
    return tiling_from(request, leaves)


def tiling_from(request: Request, leaves: Iterable[Input]) -> Tiling:
    """Each free index takes the axis of the first of these that has it."""
    axes: dict[int, Axis] = {}
    for leaf in leaves:
        axes = dict(zip(leaf.labels[::-1], _axes(request, leaf)[::-1], strict=True)) | axes
        if axes.keys() >= set(request.statement.free):
            break
    return tuple(axes[index] for index in request.statement.free)


def _axes(request: Request, leaf: Input) -> Tiling:
    return request.operands[leaf.slot].structure.tiling


def _guides(node: Node) -> Iterable[Input]:
    for arg in node.args:
        yield from _guides(arg)
    if isinstance(node, Mask):
        yield node.guide
