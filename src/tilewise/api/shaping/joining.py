"""Several arrays as one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from tilewise.api.shaping.arguments import axis_number, check_devices, require_array
from tilewise.api.shaping.axes import reshape
from tilewise.api.shaping.indexing import sliced
from tilewise.arrays.array import Array, holding
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, bounds_of, charges_of
from tilewise.tensors.assembly import Piece, assembled


@within_limits("concatenate")
def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """The arrays end to end along an axis, on which each keeps its tiles; for None, flattened.

    The result is sparse if any of them is, and the first such gives the other axes their tiles.
    """
    given = _listed(arrays, "concatenate")
    if axis is None:
        given, axis = [reshape(a, -1, copy=None) for a in given], 0
    check_devices(given)
    parts = [a._contents() for a in given]
    lead = next((part for part in parts if part.layout.sparse), parts[0])
    number = axis_number(axis, len(parts[0].layout.shape))
    _check_fit(parts, number)
    joined = _joined_axis([part.layout.tiling[number] for part in parts])
    tiling = (*lead.layout.tiling[:number], joined, *lead.layout.tiling[number + 1 :])
    ends = pairwise(accumulate((part.layout.shape[number] for part in parts), initial=0))
    whole = tuple(map(range, lead.layout.shape))
    boxes = ((*whole[:number], range(*span), *whole[number + 1 :]) for span in ends)
    return holding(assembled(tiling, list(map(Piece, boxes, parts)), lead.layout.rule))


def stack(arrays: Iterable[Array], axis: int = 0) -> Array:
    """Arrays of one shape along a new axis, on which each is a tile."""
    given = _listed(arrays, "stack")
    for position, a in enumerate(given):
        if a.shape != given[0].shape:
            raise InvalidError(
                f"array {position} has shape {a.shape}, but array 0 has {given[0].shape}"
            )
    number = axis_number(axis, given[0].ndim + 1)
    return concatenate([sliced(a, (slice(None),) * number + (None,)) for a in given], number)


def _listed(arrays: Iterable[Array], function: str) -> list[Array]:
    if not np.iterable(arrays) or not (given := [require_array(a, function) for a in arrays]):
        raise InvalidError(f"{function} takes a list of one or more arrays")
    return given


def _check_fit(parts: Sequence[Tensor], axis: int) -> None:
    first = parts[0].layout.shape
    for position, part in enumerate(parts):
        shape = part.layout.shape
        others = [(*s[:axis], *s[axis + 1 :]) for s in (shape, first)]
        if len(shape) != len(first) or others[0] != others[1]:
            raise InvalidError(
                f"array {position} has shape {shape} and array 0 has {first}, "
                f"but they may differ only along axis {axis}"
            )


def _joined_axis(axes: Sequence[Axis]) -> Axis:
    """Charges stay if all are of one group, and so does a space that only one of the axes names."""
    sizes = np.concatenate([np.diff(bounds_of(axis)) for axis in axes])
    group = axes[0].group if len({axis.group for axis in axes}) == 1 else None
    charges = np.concatenate([charges_of(axis) for axis in axes]) if group else None
    uses = Counter(name for axis in axes for name in axis.spaces)
    spaces = {
        name: range(before + run.start, before + run.stop)
        for axis, before in zip(axes, accumulate(map(len, axes), initial=0), strict=False)
        for name, run in axis.spaces.items()
        if uses[name] == 1
    }
    return Axis(sizes, spaces=spaces, charges=charges, group=group)
