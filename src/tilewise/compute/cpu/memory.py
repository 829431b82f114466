"""Host memory that reuses large blocks, since the first touch of a fresh page costs a fault."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.host import HostMemory, available_memory, total_memory
from tilewise.errors import TooLargeError

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_LEAST_POOLED = 128 << 10  # below this, malloc reuses memory by itself
_MOST_BLOCKS = 128
_BETWEEN_LOOKS = 8 << 20  # fresh bytes, after which the system is asked again what it has left
_BYTE = np.dtype(np.uint8)
_addressof = ctypes.addressof
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class _Lease:
    """The owner of a pooled block: NumPy keeps it alive for as long as any view of it."""

    __slots__ = ("__array_interface__", "block", "pool")

    def __init__(self, pool: "PooledMemory", block: Buffer, nbytes: int) -> None:
        self.pool, self.block = pool, block
        data = (block.address, False)
        self.__array_interface__ = {
            "data": data,
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self.pool.take_back(self.block)


class PooledMemory(HostMemory):
    """Blocks come back from any thread, even in mid-allocation, so each step is one list call."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = min(total_memory() // 8, 8 << 30) if limit is None else limit
        self._idle: list[Buffer] = []  # oldest first
        self._unchecked = 0

    def allocate(self, nbytes: int) -> Buffer:
        if 0 <= nbytes < _LEAST_POOLED:
            memory = np.empty(nbytes + _ALIGNMENT, _BYTE)
            address = _addressof(_first_byte(memory))
            start = -address % _ALIGNMENT
            return Buffer(memory[start : start + nbytes], address + start, nbytes)
        block = self._reuse(nbytes) or self._fresh(nbytes)
        view: HostBytes = np.asarray(_Lease(self, block, nbytes))
        return Buffer(view, block.address, nbytes)

    @property
    def idle_bytes(self) -> int:
        return sum([block.nbytes for block in self._idle.copy()])

    def release(self) -> None:
        """Return every idle block to the system."""
        self._idle.clear()

    def take_back(self, block: Buffer) -> None:
        if block.nbytes > self.limit:
            return
        self._idle.append(block)
        while len(self._idle) > _MOST_BLOCKS or self.idle_bytes > self.limit:
            del self._idle[:1]

    def _reuse(self, nbytes: int) -> Buffer | None:
        # The newest block is the most likely to be in cache.
        for block in self._idle[::-1]:
            if nbytes <= block.nbytes <= nbytes + nbytes // 4:
                with contextlib.suppress(ValueError):  # another thread was quicker
                    self._idle.remove(block)
                    return block
        return None

    def _fresh(self, nbytes: int) -> Buffer:
        self._unchecked += nbytes
        if self._idle and self._unchecked >= _BETWEEN_LOOKS:
            self._unchecked = 0
            if available_memory() < 2 * nbytes + self.limit:
                self.release()
        # NumPy asks for huge pages for large arrays, which only whole aligned ones can get.
        alignment = _HUGE_PAGE if nbytes >= 4 * _HUGE_PAGE else _ALIGNMENT
        try:
            block = super().allocate(nbytes + alignment)
        except TooLargeError:
            if not self._idle:
                raise TooLargeError(f"cannot allocate {nbytes:,} bytes of host memory") from None
            self.release()
            return self._fresh(nbytes)
        return block.part(-block.address % alignment, nbytes)
