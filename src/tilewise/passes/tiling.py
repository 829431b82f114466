"""The tiles that a new result takes from its operands."""

from collections.abc import Iterable

from tilewise.ir.nodes import Input, Mask, Node
from tilewise.ir.request import Request
from tilewise.structure.axis import Tiling


def inherited_tiling(request: Request, sparse: bool) -> Tiling:
    return _tiling(request, axis_sources(request, sparse))


def axis_sources(request: Request, sparse: bool) -> list[tuple[int, int]]:
    """The operand and the axis that each of the result's axes is taken from.

    For a sparse result, masks and sparse operands come first, so that it follows their zeros.
    """
    value = request.statement.value
    leaves = list(value.inputs())
    if sparse:
        leaves = [*_guides(value), *leaves]
        leaves.sort(key=lambda leaf: not request.operands[leaf.slot].structure.sparse)
    return _sources(request, leaves)


def tiling_from(request: Request, leaves: Iterable[Input]) -> Tiling:
    """Each free index takes the axis of the first of these that has it."""
    return _tiling(request, _sources(request, leaves))


def _sources(request: Request, leaves: Iterable[Input]) -> list[tuple[int, int]]:
    places: dict[int, tuple[int, int]] = {}
    for leaf in leaves:
        for axis, label in enumerate(leaf.labels):
            places.setdefault(label, (leaf.slot, axis))
    return [places[index] for index in request.statement.free]


def _tiling(request: Request, sources: Iterable[tuple[int, int]]) -> Tiling:
    return tuple(request.operands[slot].structure.tiling[axis] for slot, axis in sources)


def _guides(node: Node) -> Iterable[Input]:
    for arg in node.args:
        yield from _guides(arg)
    if isinstance(node, Mask):
        yield node.guide
