"""Memory on a card. Making a CuPy array costs as much as a launch, so that is done on demand."""

from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer
from tilewise.compute.queues import whole_of


class DeviceBuffer(Buffer):
    __slots__ = ("_pointer",)

    def __init__(self, pointer: Any, address: int, nbytes: int) -> None:
        self._pointer = pointer  # CuPy's, into the allocation that it keeps alive
        self.address = address
        self.nbytes = nbytes

    @property
    def memory(self) -> Any:
        import cupy

        start = self._pointer + (self.address - self._pointer.ptr) if self.nbytes else None
        return cupy.ndarray((self.nbytes,), np.uint8, start)

    def part(self, start: int, nbytes: int) -> Buffer:
        part = _Part(self._pointer, self.address + start, nbytes)
        part.whole = whole_of(self)
        return part


class _Part(DeviceBuffer):
    __slots__ = ("whole",)
    whole: Buffer


class ManagedBuffer(DeviceBuffer):
    """Unified memory, which the host addresses too."""

    __slots__ = ()
