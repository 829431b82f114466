"""Which blocks of a product meet: the result's pattern, and the pairs behind each of its blocks.

Both work on the product as one of matrices whose rows, columns and inner positions are the distinct
segments of its m, n and k indices, each together with a segment of the batch indices.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import TooLargeError
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.rows import Ints, check_boxes, find_keys, offsets_of, shared_ids, spread

MAX_PAIRS = 2**31 - 1
# Candidate pairs sorted at a time: small enough to stay in cache, large enough to hide Python.
_PANEL = 2**15
# Listing at most this many pairs is quicker than setting up a product of sparse matrices.
_FEW_PAIRS = 2**14


class Groups(NamedTuple):
    """The indices of a product by role."""

    batch: tuple[int, ...]
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]

    @staticmethod
    def of(left: Sequence[int], right: Sequence[int], summed: Sequence[int]) -> "Groups":
        return Groups(
            tuple(i for i in left if i in right and i not in summed),
            tuple(i for i in left if i not in right),
            tuple(i for i in right if i not in left),
            tuple(i for i in left if i in summed),
        )


class Entries(NamedTuple):
    """The blocks of a matrix."""

    rows: Ints
    columns: Ints


class Pairs(NamedTuple):
    first: Ints
    a: NDArray[np.int32]
    b: NDArray[np.int32]


def number_segments(
    patterns: Sequence[Pattern], indices: tuple[int, ...]
) -> tuple[Pattern, list[Ints]]:
    """The distinct segments of ``indices`` in patterns on one grid, and each box's among them."""
    cuts = tuple(patterns[0].cuts[column] for column in patterns[0].columns(indices))
    tables = [pattern.coords[:, pattern.columns(indices)] for pattern in patterns]
    coords, ids = shared_ids(tables, [len(c) - 1 for c in cuts])
    return Pattern(indices, cuts, coords), ids


def product_pattern(left: Pattern, right: Pattern, summed: Sequence[int]) -> Pattern:
    """Where the product may differ from zero, found without listing its pairs."""
    groups = Groups.of(left.indices, right.indices, summed)
    free = groups.batch + groups.m + groups.n
    if min(len(left), len(right)) <= 1 or len(left) * len(right) <= _FEW_PAIRS:
        return left.join(right)[0].project(free)[0]
    from scipy.sparse import csr_array

    cuts = common_cuts([left, right])
    left, right = left.regrid(cuts)[0], right.regrid(cuts)[0]
    rows, (a_row,) = number_segments([left], groups.batch + groups.m)
    columns, (b_column,) = number_segments([right], groups.n)
    inner, (a_inner, b_inner) = number_segments([left, right], groups.batch + groups.k)
    widest = np.zeros(len(rows), np.int64)  # each row of C has at least so many blocks
    np.maximum.at(widest, a_row, np.bincount(b_inner, minlength=len(inner))[a_inner])
    check_boxes(widest)
    a_t = csr_array((np.ones(len(left), bool), (a_inner, a_row)), (len(inner), len(rows)))
    b_t = csr_array((np.ones(len(right), bool), (b_column, b_inner)), (len(columns), len(inner)))
    # Transposing is a counting sort, so this gives rows in order, which later steps are quick on.
    c = (b_t @ a_t).T.tocsr()
    heads = np.repeat(rows.coords, np.diff(c.indptr), axis=0)
    coords = np.concatenate([heads, columns.coords.take(c.indices, axis=0)], axis=1)
    return Pattern(free, rows.cuts + columns.cuts, coords)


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
