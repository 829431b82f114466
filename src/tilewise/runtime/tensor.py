"""The contents of an array: a layout, a type, and one buffer on one device."""

from tilewise.compute.backend import Backend, Buffer
from tilewise.dtypes import DType
from tilewise.plan.screen import Norms
from tilewise.structure.layout import Layout


class Tensor:
    __slots__ = ("backend", "buffer", "dtype", "layout", "norms", "read_only", "shared")

    def __init__(
        self,
        backend: Backend,
        buffer: Buffer,
        layout: Layout,
        dtype: DType,
        shared: bool = False,
        read_only: bool = False,
    ) -> None:
        self.backend = backend
        self.buffer = buffer
        self.layout = layout
        self.dtype = dtype
        # Others see shared memory: results must be written into it, and its norms cannot be kept.
        self.shared = shared
        self.read_only = read_only
        self.norms: Norms | None = None

    def viewed(self, layout: Layout, start: int = 0, length: int | None = None) -> "Tensor":
        """The same memory under another layout, whose offsets count from element ``start``.

        A ``length`` in elements tells overlap detection how far the view reaches.
        """
        size, buffer = self.dtype.itemsize, self.buffer
        if start or length is not None:
            nbytes = buffer.nbytes - start * size if length is None else length * size
            buffer = buffer.part(start * size, nbytes)
        return Tensor(self.backend, buffer, layout, self.dtype, True, self.read_only)


def allocate(backend: Backend, layout: Layout, dtype: DType) -> Tensor:
    """An uninitialised tensor; the layout must be a packed one."""
    return Tensor(backend, backend.allocate(layout.elements * dtype.itemsize), layout, dtype)
