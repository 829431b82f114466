"""The optional part of a back end: the kernels behind ``tilewise.sparse``.

Patterns are worked out on the host, so these kernels only move and multiply values.
"""

from functools import cache
from typing import TYPE_CHECKING, Protocol

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.sparse.vectors import Csr, Vector
from tilewise.errors import UnsupportedError
from tilewise.tables.elementwise import ReduceOp

if TYPE_CHECKING:
    from tilewise.compute.sparse.host import HostKernels

__all__ = ["Csr", "SparseKernels", "Vector", "host_kernels", "on_host", "sparse_kernels"]


class SparseKernels(Protocol):
    """The protocol of a back end's optional attribute ``sparse``, which serves ``tw.sparse``.

    Results are new memory, and their bits repeat. No vector is empty, nor any result but that of
    ``multiply_sparse``. A vector with a ``width`` is a row-major matrix of that many columns.
    ``reduce`` and the products never get 16-bit floats, and their arithmetic is that of the tables.
    """

    def gather(self, source: Vector, picks: Vector, width: int) -> Buffer:
        """Return ``out[p] = source[picks[p]]``, row by row.

        Args:
            source: The rows to pick from.
            picks: The number of each row to copy.
            width: The length of a row.
        """

    def scatter(self, source: Vector, places: Vector, size: int) -> Buffer:
        """Return zeros, but for ``out[places[p]] = source[p]``.

        Args:
            source: The values.
            places: Their positions, which are distinct.
            size: The length of the result.
        """

    def reduce(self, values: Vector, starts: Vector, op: ReduceOp, width: int) -> Buffer:
        """Return ``out[s] = op over values[starts[s]:starts[s + 1]]``, row by row.

        Args:
            values: The rows to reduce.
            starts: The bounds of the runs of rows. No run is empty.
            op: ``"sum"``, ``"prod"``, ``"min"`` or ``"max"``.
            width: The length of a row.
        """

    def multiply(self, matrix: Csr, dense: Vector, width: int) -> Buffer:
        """Return ``matrix @ dense``.

        Args:
            matrix: The sparse factor.
            dense: The dense factor, of the same type.
            width: Its number of columns.
        """

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr | None:
        """Return ``a @ b``, perhaps without its zeros. In all three, columns rise within a row.

        Returning None declines, and the product is then made of ``gather`` and ``reduce``.

        Args:
            a: The left factor.
            b: The right factor.
        """


def sparse_kernels(backend: Backend) -> SparseKernels:
    """A back end's own; those that keep their memory on the host have the CPU's by default."""
    kernels: SparseKernels | None = getattr(backend, "sparse", None)
    if kernels is None and not backend.on_host:
        raise UnsupportedError(
            f"{backend.device} has no kernels for tilewise.sparse; "
            "use a tiled sparse array there, as from to_tiled()"
        )
    return kernels or on_host(backend)


def host_kernels(backend: Backend) -> "HostKernels | None":
    """If those are the back end's; they can do more than the protocol asks."""
    return on_host(backend) if backend.on_host and not getattr(backend, "sparse", None) else None


@cache
def on_host(backend: Backend) -> "HostKernels":
    """They are imported on first use, since that loads the compiler."""
    from tilewise.compute.sparse.host import HostKernels

    return HostKernels(backend.allocate)
