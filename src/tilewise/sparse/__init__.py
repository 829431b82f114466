"""Arrays that are sparse element by element: CSR, CSC, COO, BSR and vectors, on any device."""

from tilewise.sparse.array import SparseArray
from tilewise.sparse.construction import asarray
from tilewise.sparse.kernel_views import cuda_header

__all__ = ["SparseArray", "asarray", "cuda_header"]
