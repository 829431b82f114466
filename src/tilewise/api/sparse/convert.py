"""Between sparse storage and SciPy's arrays."""

from typing import Any

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.dtypes import arithmetic_type
from tilewise.errors import InvalidError
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points, grouped, keys_of
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.rows import is_rising
from tilewise.tensors import convert, foreign


def from_scipy(matrix: Any, by_columns: bool, backend: Backend) -> Entries:
    """Duplicates are added in the matrix's own type, as SciPy adds them. Stored zeros stay."""
    import scipy.sparse

    try:
        if hasattr(matrix, "check_format"):
            # SciPy's conversions trust the indices, and its check may change them.
            matrix = matrix.copy()
            matrix.check_format(full_check=True)
            if (np.diff(matrix.indptr) < 0).any():
                raise ValueError("indptr must not fall")
        entries = matrix.tocoo()
        entries = scipy.sparse.coo_array((entries.data, entries.coords), entries.shape)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"this {type(matrix).__name__} is not well formed: {error}") from error
    indices = tuple(sorted(range(entries.ndim), reverse=by_columns))
    shape, values = [entries.shape[n] for n in indices], foreign.host_array(entries.data)
    keys = keys_of([entries.coords[n] for n in indices], shape, len(values))
    if is_rising(keys):
        points = Points(shape, keys)
    else:
        order = np.argsort(keys, kind="stable")
        points, runs = grouped(shape, keys[order])
        values = np.add.reduceat(values[order], runs.host[:-1], dtype=values.dtype.type)
    native = values.astype(values.dtype.type, copy=False)
    return Entries(points, indices, convert.uploaded(backend, native))


def to_scipy(storage: Compressed) -> Any:
    import scipy.sparse

    format, entries = storage.format, storage.entries
    data = convert.to_numpy(format.data(entries.typed(arithmetic_type(entries.dtype))))
    index = np.int32 if max(*storage.shape, len(entries.points)) < 2**31 else np.int64
    indices = [numbers.astype(index) for numbers in format.indices(entries)]
    parts = (data, tuple(indices)) if format.name == "coo" else (data, *indices[::-1])
    result = getattr(scipy.sparse, f"{format.name}_array")(parts, storage.shape)
    result.has_canonical_format = True
    return result
