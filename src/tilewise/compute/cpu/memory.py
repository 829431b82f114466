"""Host memory that reuses large blocks, since the first touch of a fresh page costs a fault.

NumPy and others cannot ask for idle blocks back, so those are offered to the system, which takes
their pages if it runs short. Under a limit on address space even that is no help, so few are kept.
"""

import contextlib
import ctypes
import mmap
import sys
from functools import cache
from operator import attrgetter

import numpy as np

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.host import HostMemory, address_of, available_memory, total_memory
from tilewise.errors import TooLargeError

if sys.platform != "win32":
    import resource

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_LEAST_HUGE = 4 * _HUGE_PAGE
_FIRM_SHARE = 64  # idle blocks that nobody else can have take at most this part of the memory
_LITTLE = 16 << 20  # of idle memory, which is not worth a call of the system
_LEAST_POOLED = 128 << 10  # below this, malloc reuses memory by itself
_MOST_BLOCKS = 128
_SLACK = 1 << 20  # that a small block may have to spare, as fresh pages cost more than most work
_BETWEEN_LOOKS = 8 << 20  # fresh bytes, after which the system is asked again what it has left
_BYTE, _nbytes = np.dtype(np.uint8), attrgetter("nbytes")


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
        self._unchecked, self._space = 0, sys.maxsize
        self._firm = total_memory() // _FIRM_SHARE

    def allocate(self, nbytes: int) -> Buffer:
        if 0 <= nbytes < _LEAST_POOLED:
            memory = np.empty(nbytes + _ALIGNMENT, _BYTE)
            address = address_of(memory)
            start = -address % _ALIGNMENT
            return Buffer(memory[start : start + nbytes], address + start, nbytes)
        block = self._reuse(nbytes) or self._fresh(_with_room_to_grow(nbytes))
        view: HostBytes = np.asarray(_Lease(self, block, nbytes))
        return Buffer(view, block.address, nbytes)

    @property
    def idle_bytes(self) -> int:
        return sum(map(_nbytes, self._idle.copy()))

    def release(self) -> None:
        """Return every idle block to the system."""
        self._idle.clear()

    def take_back(self, block: Buffer) -> None:
        if (idle := self.idle_bytes + block.nbytes) <= min(_LITTLE, self.limit):
            self._idle.append(block)
            return
        most = min(self.limit, self._space // _FIRM_SHARE)
        if block.nbytes <= most:
            # Small pages are slower to write after an offer, so they are offered only when many.
            if block.nbytes >= _LEAST_HUGE or (
                idle > self._firm and self._small_bytes() > self._firm
            ):
                _offer(block)
            self._idle.append(block)
        while len(self._idle) > _MOST_BLOCKS or (idle > most and self.idle_bytes > most):
            del self._idle[:1]

    def _small_bytes(self) -> int:
        return sum([block.nbytes for block in self._idle.copy() if block.nbytes < _LEAST_HUGE])

    def _reuse(self, nbytes: int) -> Buffer | None:
        most = nbytes + max(nbytes // 4, min(2 * nbytes, _SLACK))
        # The newest block is the most likely to be in cache.
        for block in self._idle[::-1]:
            if nbytes <= block.nbytes <= most:
                with contextlib.suppress(ValueError):  # another thread was quicker
                    self._idle.remove(block)
                    return block
        return None

    def _fresh(self, nbytes: int) -> Buffer:
        self._unchecked, self._space = self._unchecked + nbytes, _address_space()
        if self._idle and self._unchecked >= _BETWEEN_LOOKS:
            self._unchecked = 0
            if available_memory() < 2 * nbytes + self.limit:
                self.release()
        # NumPy asks for huge pages from 4 MiB, which only whole aligned ones can get.
        alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else _ALIGNMENT
        try:
            block = super().allocate(nbytes + alignment)
        except TooLargeError:
            if not self._idle:
                raise TooLargeError(f"cannot allocate {nbytes:,} bytes of host memory") from None
            self.release()
            return self._fresh(nbytes)
        return block.part(-block.address % alignment, nbytes)


def _with_room_to_grow(nbytes: int) -> int:
    """So that a slightly larger array can have the block next. Pages cost nothing until touched."""
    return nbytes + -nbytes % (1 << nbytes.bit_length() - 3) if nbytes < _LEAST_HUGE else nbytes


def _address_space() -> int:
    """The process's limit on it, as from ``ulimit -v`` or ``-d``."""
    if sys.platform == "win32":
        return sys.maxsize
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return min(limits - {resource.RLIM_INFINITY}, default=sys.maxsize)


def _offer(block: Buffer) -> None:
    """Let the system take a block's whole pages, until they are next written. It may decline."""
    if hasattr(mmap, "MADV_FREE"):
        page = _HUGE_PAGE if block.nbytes >= _LEAST_HUGE else mmap.PAGESIZE
        skipped = -block.address % page
        length = ctypes.c_size_t((block.nbytes - skipped) // page * page)
        _libc().madvise(ctypes.c_void_p(block.address + skipped), length, mmap.MADV_FREE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
