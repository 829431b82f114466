"""A rearranged operand that would not fit ``memory_limit``, as an array generated slab by slab."""

from functools import partial
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.runtime.tensor import Tensor, Value, tensor_of
from tilewise.storage.generated.lowering import Box, Slabbed
from tilewise.storage.generated.storage import Generated
from tilewise.storage.symmetric.moves import moved_tiles
from tilewise.storage.symmetric.rearrange import Arranged, rearranged
from tilewise.structure.axis import Axis, sub_axis
from tilewise.structure.bundles import Arrangement
from tilewise.structure.layout import Layout, sparse_layout
from tilewise.structure.rows import spread
from tilewise.structure.views import Selected, window_of
from tilewise.tensors.convert import emptied

# A copy may take this share of the limit, since its stages and the result need room too.
_SHARE = 4
# Smaller copies are made whole, and an axis is cut into about so many pieces at most.
LEAST_CUT_BYTES, _PIECES = 2**18, 32


def slabs_for(
    layout: Layout, source: Arrangement, target: Arrangement, itemsize: int, limit: int | None
) -> Slabbed | None:
    """None if the whole copy fits, or has no plain axis to be cut along."""
    whole = frozenset(n for n, column in enumerate(target.columns) if column.bundle)
    if limit is None or len(whole) == len(target.columns):
        return None
    stored = moved_tiles(layout, source, target)[1]
    if stored.elements * itemsize <= max(limit // _SHARE, LEAST_CUT_BYTES):
        return None
    tiling = tuple(axis if n in whole else _finer(axis) for n, axis in enumerate(stored.tiling))
    least = itemsize * prod(x.extent if n in whole else max(x.sizes) for n, x in enumerate(tiling))
    if least > limit:
        raise TooLargeError(
            f"the smallest slab of a symmetric operand takes {least:,} bytes, but memory_limit is "
            f"{limit:,}; raise that limit"
        )
    return Slabbed(
        sparse_layout(tiling, stored.blocks.pattern), whole, limit // _SHARE, limit, False
    )


def in_slabs(slabs: Slabbed, source: Arrangement, target: Arrangement, value: Value) -> Generated:
    values = Arranged(tensor_of(value), source)
    return Generated(slabs, emptied(values.tensor), partial(_slab, slabs.layout, values, target))


def _slab(layout: Layout, values: Arranged, target: Arrangement, box: Box, _: object) -> Tensor:
    tiling, corner = list(target.tiling), [0] * len(target.tiling)
    axes = window_of(layout, Selected(box)).layout.tiling
    for ((n, *_), bundle), span, axis in zip(target.columns, box, axes, strict=True):
        if bundle is None:
            tiling[n], corner[n] = axis, span.start
    return rearranged(values, target._replace(tiling=tuple(tiling)), corner=tuple(corner)).tensor


def _finer(axis: Axis) -> Axis:
    sizes, edge = np.array(axis.sizes), -(-axis.extent // _PIECES)
    tiles, steps = spread(0 * sizes, -(-sizes // edge))
    return sub_axis(axis, tiles, np.minimum(edge, sizes[tiles] - edge * steps))
