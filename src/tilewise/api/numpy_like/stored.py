"""The elements of a sparse array that are not zero, found without a dense copy."""

from typing import Any

import numpy as np

from tilewise.api.asarray import asarray
from tilewise.api.shaping.arguments import compressed
from tilewise.api.shaping.native import by_library, check_gathering
from tilewise.arrays.array import Array, holding, nested_of
from tilewise.structure.axis import default_tiling
from tilewise.structure.layout import dense_layout
from tilewise.tensors import convert
from tilewise.tensors.scatter import positions_in

# Stored elements whose positions are worked out at a time.
_CHUNK = 2**20


def stores_less(a: Array) -> bool:
    return a.sparse and a.ndim > 0 and not nested_of(a)


def entries(a: Array, name: str) -> tuple[Array, ...]:
    """The positions on each axis, and the values, of the stored elements that are not zero."""
    if own := compressed(a):  # tiles of single elements could be far larger
        *places, values = own.find()
        given = (*(x.astype(np.int64) for x in places), values)
        return tuple(asarray(x, device=a.device, copy=None) for x in given)
    source = a._contents()
    check_gathering(a, source.layout.elements * a.dtype.itemsize, name)
    packed = convert.redistributed(source, None)
    stored = holding(packed.viewed(dense_layout(default_tiling((packed.layout.elements,)))))

    def work(library: Any, values: Any) -> Any:
        is_kept, parts = values != 0, [library.empty((a.ndim, 0), np.int64)]
        for span, positions in positions_in(packed, _CHUNK, library):
            parts.append(library.stack([along[is_kept[span]] for along in positions]))
        places = library.concatenate(parts, 1)
        order = library.lexsort(library.ascontiguousarray(places[::-1]))
        return [*(along[order] for along in places), values[is_kept][order]]

    found: tuple[Array, ...] = by_library(name, work, stored)
    return found
