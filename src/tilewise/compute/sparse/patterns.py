"""Merges and transposes patterns, which are rising keys on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.direct import launcher
from tilewise.compute.cpu.sparse.keys import merge, transpose
from tilewise.compute.host import address_of
from tilewise.compute.selection import get_backend
from tilewise.compute.sparse.vectors import index_type
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints

_KEY = np.dtype(np.int64)


def merged(one: Ints, other: Ints) -> tuple[Ints, NDArray[Any], NDArray[Any]]:
    """The union of two sets of keys, and the place in it of each key of both."""
    one, other, most = np.ascontiguousarray(one), np.ascontiguousarray(other), len(one) + len(other)
    index = index_type(most)
    keys, first, second = _blank(most, _KEY), _blank(len(one), index), _blank(len(other), index)
    launcher(1, merge, index)(*_words(one, first), *_words(other, second), *_words(keys, keys))
    count = max([int(places[-1]) + 1 for places in (first, second) if len(places)], default=0)
    return keys[:count] if 4 * count > 3 * most else keys[:count].copy(), first, second


def transposed(keys: Ints, rows: int, columns: int) -> tuple[Ints, NDArray[Any]]:
    """The keys of a matrix's transpose, and where each of them came from."""
    keys, index = np.ascontiguousarray(keys), index_type(len(keys))
    turned, picks = _blank(len(keys), _KEY), _blank(len(keys), index)
    starts = np.zeros(columns + 1, index)
    run = launcher(1, transpose, index)
    run(*_words(keys, keys), *_words(turned, picks), rows, columns, address_of(starts))
    return turned, picks


def _words(keys: Ints, places: NDArray[Any]) -> tuple[int, int, int]:
    return address_of(keys), len(keys), address_of(places)


def _blank(count: int, dtype: DType) -> NDArray[Any]:
    """From the CPU's pool, since fresh pages would cost more than these passes."""
    array: NDArray[Any] = get_backend("cpu").allocate(count * dtype.itemsize).memory.view(dtype)
    return array
