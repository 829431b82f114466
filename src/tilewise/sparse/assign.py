"""``S[key] = value``, at the cost of the entries and of the elements that the key picks."""

from math import prod
from typing import Any

import numpy as np

from tilewise.arrays import convert
from tilewise.arrays.array import Array
from tilewise.arrays.creation import zeros
from tilewise.arrays.numpy_like.indexing import BadIndexError, host_indices
from tilewise.arrays.shaping import reshape
from tilewise.dtypes import BOOL
from tilewise.errors import within_limits
from tilewise.runtime.options import options
from tilewise.sparse import values as dense
from tilewise.sparse.entries import Entries
from tilewise.sparse.indices import Indices
from tilewise.sparse.points import Points
from tilewise.sparse.storage import Compressed
from tilewise.structure.rows import Ints


@within_limits("assigning to a sparse array")
def assigned(own: Compressed, parts: tuple[Any, ...], value: Any) -> Compressed:
    """Zeros are not stored. Of several values for one element, the last stays."""
    places, old = _places(own.shape, parts), own.by_rows
    with options(comm=None):
        given = zeros(places.shape, own.dtype, device=own.backend.device)
        given[...] = value
        values = dense.concatenated(old.values, reshape(given, -1, copy=None)._contents())
    every = np.concatenate([old.points.keys, places.ravel()])
    keys, from_end = np.unique(every[::-1], return_index=True)
    picks = len(every) - 1 - from_end
    new = Entries.of(Points(own.shape, keys), dense.gathered(values, Indices(picks, len(every))))
    kept = (picks < len(old.points)) | convert.to_numpy(dense.typed(new.values, BOOL))
    return Compressed.of(own.format, new.where(kept))


def _places(shape: tuple[int, ...], parts: tuple[Any, ...]) -> Ints:
    """The row-major position of each element that NumPy's key picks."""
    key = tuple(host_indices(part) if isinstance(part, Array) else part for part in parts)
    places = np.zeros((), np.int64)
    for axis, numbers in enumerate(np.indices(shape, np.int64, sparse=True)):
        try:
            picked = np.broadcast_to(numbers, shape)[key]
        except (IndexError, TypeError, ValueError) as error:
            raise BadIndexError(f"{error}") from None
        places = places + picked * prod(shape[axis + 1 :])
    return np.asarray(places)
