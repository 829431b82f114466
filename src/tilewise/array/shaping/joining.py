"""Several arrays as one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from tilewise.array.array import Array, holding
from tilewise.array.shaping.arguments import as_array, axis_number
from tilewise.array.shaping.axes import reshape
from tilewise.array.shaping.indexing import sliced
from tilewise.array.shaping.stores import blank, overwrite, through
from tilewise.dtypes import promote
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, Tiling, bounds_of, charges_of, cuts_of
from tilewise.structure.layout import dense_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import obeying
from tilewise.structure.views import Selected


@within_limits("concatenate")
def concatenate(arrays: Iterable[Array], axis: int | None = 0) -> Array:
    """The arrays end to end along an axis, on which each keeps its tiles; for None, flattened.

    The result is sparse if any of them is, and the first such gives the other axes their tiles.
    """
    given = _listed(arrays, "concatenate")
    if axis is None:
        given, axis = [reshape(a, -1, copy=None) for a in given], 0
    parts = [a._contents() for a in given]
    lead = next((part for part in parts if part.layout.sparse), parts[0])
    number = axis_number(axis, len(parts[0].layout.shape))
    _check_fit(parts, number)
    joined = _joined_axis([part.layout.tiling[number] for part in parts])
    tiling = (*lead.layout.tiling[:number], joined, *lead.layout.tiling[number + 1 :])
    if lead.layout.sparse:
        pattern, rule = _joined_pattern(parts, tiling, number), lead.layout.rule
        suits = rule is not None and (joined.group or not rule.signs[number])
        holds = rule and suits and obeying(rule, tiling, pattern)[1].all()
        layout = sparse_layout(tiling, pattern, rule if holds else None)
    else:
        layout = dense_layout(tiling)
    result = blank(lead, layout, promote({part.dtype for part in parts}))
    _fill(result, parts, number)
    return holding(result)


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
    if not np.iterable(arrays) or not (given := [as_array(a, function) for a in arrays]):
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
        if part.backend is not parts[0].backend:
            raise InvalidError(
                f"array {position} is on {part.backend.device}, but array 0 is on "
                f"{parts[0].backend.device}; move one of them with to_device"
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


def _joined_pattern(parts: Sequence[Tensor], tiling: Tiling, axis: int) -> Pattern:
    cuts, rows, before = tuple(map(cuts_of, tiling)), [], 0
    for part in parts:
        own = cuts_of(part.layout.tiling[axis])
        tiles = part.layout.blocks.pattern.regrid({**dict(enumerate(cuts)), axis: own})[0]
        rows.append(tiles.coords + before * (np.arange(len(cuts)) == axis))
        before += len(own) - 1
    axes = tuple(range(len(cuts)))
    return Pattern(axes, cuts, np.concatenate(rows)).project(axes)[0]


def _fill(target: Tensor, parts: Sequence[Tensor], axis: int) -> None:
    """By halves, so that no part's view is cut from all the blocks of a sparse result."""
    if len(parts) == 1:
        overwrite(target, parts[0])
        return
    picks, middle = list(map(range, target.layout.shape)), len(parts) // 2
    border = sum(part.layout.shape[axis] for part in parts[:middle])
    for span, half in (
        (picks[axis][:border], parts[:middle]),
        (picks[axis][border:], parts[middle:]),
    ):
        _fill(through(target, Selected((*picks[:axis], span, *picks[axis + 1 :]))), half, axis)
