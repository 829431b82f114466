"""Between sparse storage and SciPy's arrays."""

from typing import Any

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.compute.sparse.vectors import index_type
from tilewise.dtypes import arithmetic_type
from tilewise.errors import InvalidError
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points, grouped, keys_of
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.rows import is_rising
from tilewise.tensors import convert, foreign


def from_scipy(matrix: Any, by_columns: bool, backend: Backend) -> Entries:
    """Duplicates are added in the matrix's own type, as SciPy adds them. Stored zeros stay."""
    matrix = _checked(matrix, "csc" if by_columns else "csr")
    indices = tuple(sorted(range(matrix.ndim), reverse=by_columns))
    shape, values = [matrix.shape[n] for n in indices], foreign.host_array(matrix.data)
    if matrix.format != "coo":
        points = Points.in_rows(shape, len(shape) - 1, matrix.indptr, matrix.indices)
    elif is_rising(keys := keys_of([matrix.coords[n] for n in indices], shape, len(values))):
        points = Points(shape, keys)
    else:
        order = np.argsort(keys, kind="stable")
        points, runs = grouped(shape, keys[order])
        values = np.add.reduceat(values[order], runs.host[:-1], dtype=values.dtype.type)
    native = values.astype(values.dtype.type, copy=False)
    return Entries(points, indices, convert.uploaded(backend, native))


def _checked(matrix: Any, format: str) -> Any:
    """A copy, if it has this format with rising indices; else the matrix as COO."""
    import scipy.sparse

    try:
        if hasattr(matrix, "check_format"):
            # SciPy's conversions trust the indices, and its check may change them.
            matrix = matrix.copy()
            matrix.check_format(full_check=True)
            if (np.diff(matrix.indptr) < 0).any():
                raise ValueError("indptr must not fall")
            if matrix.format == format and matrix.has_canonical_format:
                return matrix
        entries = matrix.tocoo()
        return scipy.sparse.coo_array((entries.data, entries.coords), entries.shape)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"this {type(matrix).__name__} is not well formed: {error}") from error


def to_scipy(storage: Compressed) -> Any:
    import scipy.sparse

    format, entries = storage.format, storage.entries
    data = convert.to_numpy(format.data(entries.typed(arithmetic_type(entries.dtype))))
    index = index_type(max(*storage.shape, len(entries.points)))
    indices = [numbers.astype(index) for numbers in format.indices(entries)]
    parts = (data, tuple(indices)) if format.name == "coo" else (data, *indices[::-1])
    result = getattr(scipy.sparse, f"{format.name}_array")(parts, storage.shape)
    result.has_canonical_format = True
    return result
