"""Host memory, for the back ends that compute in it."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute import control_groups
from tilewise.compute.backend import Buffer, HostBytes
from tilewise.errors import TooLargeError

_ALIGNMENT = 64
_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def address_of(array: NDArray[Any]) -> int:
    """As ``PyArray_DATA`` of NumPy's C interface reads it; its Python attributes are far slower."""
    return _word_at(id(array) + _HEADER_BYTES).value


@cache
def total_memory() -> int:
    """The machine's memory in bytes, or the limit of the container or batch job if that is less."""
    import psutil

    return int(min(psutil.virtual_memory().total, control_groups.memory_limit()))


def available_memory() -> int:
    """The part of that which could still be taken."""
    import psutil

    return int(min(psutil.virtual_memory().available, control_groups.memory_left()))


class HostMemory:
    """The memory half of a ``Backend`` whose buffers are NumPy arrays.

    A subclass adds only ``device``, ``describe`` and ``kernels``.

    Attributes:
        on_host: It is always true.

    Examples:
        >>> tw.compute.HostMemory().allocate(16).address % 64
        0
    """

    on_host = True

    @property
    def capacity(self) -> int:
        """The machine's memory in bytes, or the limit of its container if that is less."""
        return total_memory()

    def allocate(self, nbytes: int) -> Buffer:
        """Return uninitialised memory that is aligned to 64 bytes.

        Args:
            nbytes: The number of bytes.
        """
        try:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError, OverflowError) as error:
            raise TooLargeError(f"cannot allocate {nbytes:,} bytes of host memory") from error
        address = address_of(memory)
        start = -address % _ALIGNMENT
        return Buffer(memory[start : start + nbytes], address + start, nbytes)

    def upload(self, data: HostBytes) -> Buffer:
        """Return a new buffer with a copy of some bytes.

        Args:
            data: A flat ``uint8`` array.
        """
        buffer = self.allocate(data.nbytes)
        buffer.memory[:] = data
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        """Return a copy of a buffer's bytes.

        Args:
            buffer: The bytes to copy.
        """
        return np.array(buffer.memory)

    def synchronize(self) -> None:
        """Host kernels end before they return, so nothing is ever queued."""
