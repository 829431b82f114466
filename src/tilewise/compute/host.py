"""Host memory, for the back ends that compute in it."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.errors import TooLargeError

_ALIGNMENT = 64


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


@cache
def total_memory() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, OSError, ValueError):
        total = 8 << 30
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return total


class HostMemory:
    """The memory half of a back end whose buffers are NumPy arrays."""

    on_host = True

    @property
    def capacity(self) -> int:
        return total_memory()

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory, aligned to 64 bytes."""
        try:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError, OverflowError) as error:
            raise TooLargeError(f"cannot allocate {nbytes:,} bytes of host memory") from error
        address = address_of(memory)
        start = -address % _ALIGNMENT
        return Buffer(memory[start : start + nbytes], address + start, nbytes)

    def upload(self, data: HostBytes) -> Buffer:
        """A copy of contiguous bytes."""
        buffer = self.allocate(data.nbytes)
        buffer.memory[:] = data
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        """A copy of a buffer's bytes."""
        return np.array(buffer.memory)

    def synchronize(self) -> None:
        """Host kernels end before they return, so nothing is ever queued."""
