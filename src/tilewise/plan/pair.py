"""The pairs of blocks behind each block of a product, taken as one of block matrices."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import TooLargeError
from tilewise.structure.rows import Ints, find_keys, offsets_of, spread

MAX_PAIRS = 2**31 - 1
# Candidate pairs sorted at a time: small enough to stay in cache, large enough to hide Python.
_PANEL = 2**15


class Entries(NamedTuple):
    """The blocks of a matrix."""

    rows: Ints
    columns: Ints


class Pairs(NamedTuple):
    first: Ints
    a: NDArray[np.int32]
    b: NDArray[np.int32]


def list_pairs(a: Entries, b: Entries, c: Entries) -> Pairs:
    """For each block of ``c``, the blocks of ``a`` and ``b`` that meet there, by inner position.

    The blocks of each are sorted by row and then column.
    """
    width = int(max(b.columns.max(), c.columns.max())) + 1
    b_starts = np.searchsorted(b.rows, a.columns)
    partners = np.searchsorted(b.rows, a.columns, side="right") - b_starts
    work = offsets_of(partners)
    if work[-1] > MAX_PAIRS:
        raise TooLargeError(
            f"this product has {work[-1]:,} pairs of tiles, and the limit is {MAX_PAIRS:,}; "
            "use larger tiles"
        )
    bounds = [0, len(a.rows)]
    if work[-1] > _PANEL:
        row_starts = np.flatnonzero(np.diff(a.rows, prepend=-1))
        _, opens_panel = np.unique(work[row_starts] // _PANEL, return_index=True)
        bounds[:1] = row_starts[opens_panel].tolist()

    a_keys, c_keys = a.rows * width, c.rows * width + c.columns
    counts = np.zeros(len(c.rows), np.int64)
    pair_a, pair_b = [], []
    for start, stop in pairwise(bounds):
        low, high = np.searchsorted(c.rows, [a.rows[start], a.rows[stop - 1] + 1])
        in_a, in_b = spread(b_starts[start:stop], partners[start:stop])
        keys = (a_keys[start:stop] - a_keys[start])[in_a] + b.columns[in_b]
        # Candidates outside the result fall in bin 0. NumPy sorts 16-bit numbers in linear time.
        bins = find_keys(c_keys[low:high] - a_keys[start], keys) + 1
        sizes = np.bincount(bins, minlength=high - low + 1)
        order = np.argsort(bins.astype(np.min_scalar_type(high - low)), kind="stable")[sizes[0] :]
        counts[low:high] = sizes[1:]
        pair_a.append((start + in_a[order]).astype(np.int32))
        pair_b.append(in_b[order].astype(np.int32))
    return Pairs(offsets_of(counts), np.concatenate(pair_a), np.concatenate(pair_b))
