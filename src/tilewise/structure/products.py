"""The pattern of a product.

It is worked out as that of a product of matrices whose rows, columns and inner positions are the
distinct segments of its m, n and k indices, each together with a segment of the batch indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.rows import Ints, check_boxes, shared_ids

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
