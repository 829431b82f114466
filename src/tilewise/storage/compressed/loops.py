"""Compiled passes over rising keys, which take a fifth of the time of sorting them."""

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.host_kernel import HostKernel
from tilewise.structure.rows import Ints


def merged(one: Ints, other: Ints) -> tuple[Ints, Ints, Ints]:
    """The union of two sets of keys, and the place in it of each key of both."""
    keys, places = np.empty((2, len(one) + len(other)), np.int64)
    given = map(np.ascontiguousarray, (one, other))
    count = _MERGE(*given, len(one), len(other), keys, places)
    return keys[:count].copy(), places[: len(one)], places[len(one) :]


def transposed(keys: Ints, rows: int, columns: int) -> tuple[Ints, Ints]:
    """The keys of a matrix's transpose, and where each of them came from."""
    turned, picks = np.empty_like(keys), np.empty_like(keys)
    counts = np.zeros(columns + 1, np.int64)
    _TRANSPOSE(np.ascontiguousarray(keys), len(keys), rows, columns, counts, turned, picks)
    return turned, picks


def _merge(
    a: NDArray[np.int64],
    b: NDArray[np.int64],
    m: int,
    n: int,
    keys: NDArray[np.int64],
    places: NDArray[np.int64],
) -> int:
    i = j = count = 0
    while i < m and j < n:
        x, y = a[i], b[j]
        keys[count], places[i], places[m + j] = min(x, y), count, count
        i, j, count = i + (x <= y), j + (y <= x), count + 1
    for rest in range(i, m):
        keys[count], places[rest], count = a[rest], count, count + 1
    for rest in range(j, n):
        keys[count], places[m + rest], count = b[rest], count, count + 1
    return count


def _transpose(
    keys: NDArray[np.int64],
    count: int,
    rows: int,
    columns: int,
    starts: NDArray[np.int64],
    turned: NDArray[np.int64],
    picks: NDArray[np.int64],
) -> None:
    for n in range(count):
        starts[keys[n] % columns + 1] += 1
    for column in range(columns):
        starts[column + 1] += starts[column]
    for n in range(count):
        row = keys[n] // columns
        column = keys[n] - row * columns
        place = starts[column]
        turned[place], picks[place], starts[column] = column * rows + row, n, place + 1


_MERGE, _TRANSPOSE = HostKernel(_merge), HostKernel(_transpose)
