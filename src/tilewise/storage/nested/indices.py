"""Which indices of a statement are inner, and the extents that occur along each."""

from collections.abc import Sequence

import numpy as np

from tilewise.errors import InvalidError
from tilewise.ir.nodes import Symmetrised
from tilewise.ir.request import Request
from tilewise.storage.nested.shapes import Shapes
from tilewise.structure.axis import Axis


def inner_axes(
    request: Request, operands: Sequence[Shapes | None], target: Shapes | None
) -> tuple[dict[int, int], dict[int, Axis]]:
    """The extent of each index that has only one, and the axis of each inner index.

    Only an index that is inner wherever it stands may have several extents.
    """
    statement, extents = request.statement, request.extents()
    split = len(statement.free) if statement.outer is None else statement.outer
    outer, left_inner = set(statement.free[:split]), statement.free[split:]
    occurring: dict[int, set[int]] = {index: set() for index in left_inner}
    for leaf in statement.value.inputs():
        if shapes := operands[leaf.slot]:
            outer.update(leaf.labels[: shapes.outer])
            for axis, index in enumerate(leaf.labels[shapes.outer :]):
                occurring.setdefault(index, set()).update(shapes.extents(axis).tolist())
    for axis, index in enumerate(left_inner):
        if target and index not in statement.value.free:
            occurring[index].update(target.extents(axis).tolist())
    for node in statement.value.walk():
        for group in node.groups if isinstance(node, Symmetrised) else ():
            common = set[int]().union(*(occurring.get(index, ()) for index in group))
            occurring.update({index: set(common) for index in group if common})
    for index, found in occurring.items():
        if index in extents or index in outer:
            found.add(extents.setdefault(index, min(found, default=0)))
            if len(found) > 1:
                raise InvalidError(
                    f'index "{statement.names[index]}" is not inner everywhere, so it needs one '
                    f"extent, but has {min(found)} and {max(found)}"
                )
    inner = [index for index in occurring if index in left_inner or index not in outer]
    return extents, {index: Axis(np.array(sorted(occurring[index]) or [0])) for index in inner}
