"""The optional part of a back end: the kernels behind ``tilewise.sparse``.

Patterns are worked out on the host, so these kernels only move and multiply values.
"""

from functools import cache
from typing import Protocol

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.sparse.vectors import Csr, Vector
from tilewise.errors import UnsupportedError
from tilewise.tables.elementwise import ReduceOp

__all__ = ["Csr", "SparseKernels", "Vector", "sparse_kernels"]


class SparseKernels(Protocol):
    """A back end's attribute ``sparse``. Results are fresh, and their bits repeat.

    No vector is empty, nor any result but the last method's. A vector with a ``width`` is a
    row-major matrix of that many columns. The last three methods never get 16-bit floats, and their
    arithmetic is that of the three primitives.
    """

    def gather(self, source: Vector, picks: Vector, width: int) -> Buffer:
        """``out[p] = source[picks[p]]``, row by row."""

    def scatter(self, source: Vector, places: Vector, size: int) -> Buffer:
        """``size`` zeros, but for ``out[places[p]] = source[p]``; the places are distinct."""

    def reduce(self, values: Vector, starts: Vector, op: ReduceOp, width: int) -> Buffer:
        """``out[s] = op over values[starts[s]:starts[s + 1]]``, row by row; no run is empty."""

    def multiply(self, matrix: Csr, dense: Vector, width: int) -> Buffer:
        """``matrix @ dense``, both of one type."""

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr | None:
        """``a @ b``; in all three, columns rise within a row. It may leave out zeros.

        None declines, and the product is then made of ``gather`` and ``reduce``.
        """


def sparse_kernels(backend: Backend) -> SparseKernels:
    """A back end's own; those that keep their memory on the host have SciPy's by default."""
    kernels: SparseKernels | None = getattr(backend, "sparse", None)
    if kernels is None and not backend.on_host:
        raise UnsupportedError(
            f"{backend.device} has no kernels for tilewise.sparse; "
            "use a tiled sparse array there, as from to_tiled()"
        )
    return kernels or _on_host()


@cache
def _on_host() -> SparseKernels:
    from tilewise.compute.sparse.host import ScipyKernels

    return ScipyKernels()
