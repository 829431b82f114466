"""Host memory, for the back ends that compute in it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.errors import TooLargeError

_ALIGNMENT = 64


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class HostMemory:
    """The memory half of a back end whose buffers are NumPy arrays."""

    on_host = True

    def allocate(self, nbytes: int) -> Buffer:
        try:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError, OverflowError) as error:
            raise TooLargeError(f"cannot allocate {nbytes:,} bytes of host memory") from error
        address = address_of(memory)
        start = -address % _ALIGNMENT
        return Buffer(memory[start : start + nbytes], address + start, nbytes)

    def upload(self, data: HostBytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        buffer.memory[:] = data
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        return np.array(buffer.memory)

    def synchronize(self) -> None:
        """Host kernels end before they return, so nothing is ever queued."""
