"""Arrays that are sparse element by element: CSR, CSC, COO, BSR and vectors, on any device."""

from tilewise.api.sparse.array import SparseArray
from tilewise.api.sparse.construction import asarray
from tilewise.api.sparse.kernel_views import cuda_header

__all__ = ["SparseArray", "asarray", "cuda_header"]
