"""Page-locked host memory. Locking is slow, so blocks that are dropped are kept for reuse."""

import weakref
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from tilewise.compute.backend import HostBytes
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.context import CardContext
from tilewise.compute.host import total_memory
from tilewise.errors import AllocationError

# Usable from every card. Not write-combined, which would make the host's reads very slow.
_PORTABLE = 1
_LEAST_BLOCK = 4096
_MOST_IDLE = 1 << 30


class _Lease:
    """NumPy keeps this alive for as long as any view of the block."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


class PinnedMemory:
    """Blocks come back from any thread, even in mid-allocation, so each step is one list call."""

    def __init__(self, context: CardContext) -> None:
        self._context = context
        self._idle: list[tuple[int, int]] = []  # size and address, oldest first
        self._most_idle = min(_MOST_IDLE, total_memory() // 32)  # the system cannot take it back

    def allocate(self, nbytes: int) -> HostBytes:
        # Sizes are rounded up to one of eight in each doubling.
        step = max(_LEAST_BLOCK, 1 << max(nbytes.bit_length() - 4, 0))
        size = -(-max(nbytes, 1) // step) * step
        address = self._reuse(size) or self._fresh(size)
        lease = _Lease(address, nbytes)
        weakref.finalize(lease, self._take_back, size, address).atexit = False
        return np.asarray(lease)

    @staticmethod
    def holds(data: HostBytes) -> bool:
        owner: object = data
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, _Lease)

    def _reuse(self, size: int) -> int | None:
        for block in self._idle[::-1]:
            if block[0] == size:
                with suppress(ValueError):  # another thread was quicker
                    self._idle.remove(block)
                    return block[1]
        return None

    def _fresh(self, size: int) -> int:
        if size > total_memory():
            raise AllocationError(f"cannot pin {size:,} bytes: the host has {total_memory():,}")
        address = c_void_p()
        request = (byref(address), c_size_t(size), _PORTABLE)
        try:
            self._context.call("cuMemHostAlloc", *request, kind=AllocationError)
        except AllocationError as error:
            if not self._idle:
                raise AllocationError(f"cannot pin {size:,} bytes: {error}") from error
            self._trim(0)
            return self._fresh(size)
        return address.value or 0

    def _take_back(self, size: int, address: int) -> None:
        self._idle.insert(0 if size > self._most_idle else len(self._idle), (size, address))
        self._trim(self._most_idle)

    def _trim(self, most: int) -> None:
        with suppress(IndexError):
            while sum(size for size, _ in self._idle.copy()) > most:
                address = c_void_p(self._idle.pop(0)[1])
                self._context.run(driver.library().cuMemFreeHost, address)
