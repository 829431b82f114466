"""Cells' tables and arcs' carries, and their flat forms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewise import InvalidError
from tilewise.logic.arrays import Floats, Ints, as_count, as_floats, at_most, require

VARIABLES = ("transition", "load", "related_load")
MAX_AXES, MAX_POINTS, MAX_ENTRIES = 3, 256, 1 << 30
# A header holds where the table's data begins, its number of axes, and each axis's number of
# points and variable. The data is the points of each axis in turn, and then the values.
HEADER_WORDS = 2 + 2 * MAX_AXES


@dataclass(frozen=True, eq=False)
class Table:
    """Delays or output transitions, interpolated and extrapolated linearly along each axis.

    Args:
        values: An array with a value at each point of the axes.
        axes: Up to three pairs of a variable and up to 256 ascending points. The variables are
            ``"transition"`` at the arc's source, ``"load"`` at its target, and ``"related_load"``
            at another node that the arc names.

    Examples:
        >>> delay = tw.logic.Table([0.1, 0.3], axes=[("load", [0.0, 1.0])])
    """

    values: ArrayLike
    axes: Sequence[tuple[str, ArrayLike]] = ()


@dataclass(frozen=True)
class Carry:
    """How an arc takes one tag's arrivals into another tag, as a latch does.

    Early data waits for the window, and data that misses it borrows no more than the window's end.

    Args:
        source: The tag at the arc's source.
        target: The tag at its target.
        shift: What is first added to the arrivals.
        opens: The start of the window within which they are then held.
        closes: The end of that window.

    Examples:
        >>> latch = tw.logic.Carry(source=0, target=1, shift=-1.0, opens=0.0, closes=0.5)
    """

    source: int
    target: int
    shift: float = 0.0
    opens: float = -math.inf
    closes: float = math.inf


class FlatTables(NamedTuple):
    headers: Ints
    data: Floats


class FlatCarries(NamedTuple):
    starts: Ints
    tags: Ints  # source and target
    times: Floats  # shift, opens and closes


def flatten_tables(tables: Sequence[Table]) -> FlatTables:
    headers = np.zeros((len(_listed(tables, "tables")), HEADER_WORDS), np.int32)
    parts, size = [np.zeros(0)], 0
    for number, table in enumerate(tables):
        axes, values = _check_table(table, f"tables[{number}]")
        axes = [(variable, points) for variable, points in axes if len(points) > 1]
        header = [size, len(axes), *(n for v, points in axes for n in (len(points), v))]
        headers[number, : len(header)] = header
        parts += [*(points for _, points in axes), values.ravel()]
        size += sum(len(points) for _, points in axes) + values.size
        at_most(size, MAX_ENTRIES, "entries of tables")
    return FlatTables(headers, np.concatenate(parts))


def narrowed(tables: FlatTables) -> Any:
    """The same with float32 data."""
    with np.errstate(over="ignore"):
        data = tables.data.astype(np.float32)
    for number, (start, axes, *words) in enumerate(tables.headers.tolist()):
        for points in words[: 2 * axes : 2]:
            if not (data[start + 1 : start + points] > data[start : start + points - 1]).all():
                raise InvalidError(f"tables[{number}] has points that float32 cannot tell apart")
            start += points
    return tables._replace(data=data)  # type: ignore[arg-type]


def flatten_carries(sets: Sequence[Sequence[Carry]], tags: int) -> FlatCarries:
    starts, pairs, times = [0], [], []
    for number, carries in enumerate(_listed(sets, "carries")):
        for position, carry in enumerate(_listed(carries, f"carries[{number}]")):
            name = f"carries[{number}][{position}]"
            if not isinstance(carry, Carry):
                raise InvalidError(f"{name} must be a Carry, not {type(carry).__name__}")
            ends = {"source": carry.source, "target": carry.target}
            pairs.append([as_count(ends[end], f"{name}.{end}", 0, tags - 1) for end in ends])
            shift, opens, closes = row = carry.shift, carry.opens, carry.closes
            if not all(isinstance(each, Real) for each in row) or not math.isfinite(shift):
                raise InvalidError(f"{name} needs numbers for its times, and a finite shift")
            if not opens <= closes or opens == math.inf or closes == -math.inf:
                raise InvalidError(f"{name} has an empty window, from {opens} to {closes}")
            times.append(row)
        starts.append(len(pairs))
    return FlatCarries(
        np.array(starts, np.int32), np.array(pairs, np.int32), np.array(times, np.float64) + 0.0
    )


def _listed(items: Any, name: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise InvalidError(f"{name} must be a list, not {type(items).__name__}")
    return items


def _check_table(table: Table, name: str) -> tuple[list[tuple[int, Floats]], Floats]:
    if not isinstance(table, Table):
        raise InvalidError(f"{name} must be a Table, not {type(table).__name__}")
    if len(_listed(table.axes, f"{name}.axes")) > MAX_AXES:
        raise InvalidError(f"{name} has {len(table.axes)} axes; the most is {MAX_AXES}")
    axes = [_check_axis(axis, f"{name}.axes[{k}]") for k, axis in enumerate(table.axes)]
    shape = tuple(len(points) for _, points in axes)
    values = as_floats(table.values, f"{name}.values", shape, finite=False)
    if not np.isfinite(values).all():
        raise InvalidError(f"{name}.values must be finite")
    return axes, values


def _check_axis(axis: Any, name: str) -> tuple[int, Floats]:
    if len(_listed(axis, name)) != 2 or not isinstance(axis[0], str) or axis[0] not in VARIABLES:
        raise InvalidError(f"{name} must be a pair: one of {', '.join(VARIABLES)}, and its points")
    points = as_floats(axis[1], f"{name}[1]", (None,))
    at_most(len(points), MAX_POINTS, f"points of {name}")
    if not len(points):
        raise InvalidError(f"{name} has no points")
    require(points[1:] > points[:-1], lambda k: f"{name} does not ascend at its point {k + 1}")
    return VARIABLES.index(axis[0]), points
