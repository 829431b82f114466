"""A card's memory: CuPy's pool, a pool of unified memory, and a pool of pinned host memory."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_size_t, c_void_p
from itertools import repeat
from typing import Any

import cupy
import numpy as np

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.buffer import DeviceBuffer, ManagedBuffer
from tilewise.compute.cuda.context import CardContext
from tilewise.compute.cuda.loans import Loans
from tilewise.compute.cuda.pinning import PinnedMemory
from tilewise.compute.queues import whole_of
from tilewise.compute.scope import current
from tilewise.errors import AllocationError, BackendFaultError, CopyError, Error

_HOST = -1  # CU_DEVICE_CPU
# The pool takes as long over a block as a launch does. So its smallest blocks are cut from slabs,
# which go back to it when their last block is dropped.
_SLOT_BYTES, _SLAB_BYTES = 512, 16 << 10
_allocate, _current_stream = cupy.cuda.alloc, cupy.cuda.get_current_stream


class CardMemory:
    on_host = False

    def __init__(self, context: CardContext) -> None:
        self.context, self.device = context, context.device
        self.capacity = context.run(driver.memory_info)[1]
        self.loans = Loans(context)
        self.reclaimers: list[Callable[[], None]] = [self.loans.settle]
        self._unified = cupy.cuda.MemoryPool(self._fresh_unified)
        self._migrates = driver.migrates_pages(context.ordinal)
        self._here = context.here
        self._slots: Iterator[tuple[Any, int]] = iter(())
        pinning = PinnedMemory(context)
        self.pinned, self.is_pinned = pinning.allocate, pinning.holds

    def allocate(self, nbytes: int) -> Buffer:
        if self.loans.returned:
            self.loans.settle()
        if current().memory == "unified":
            return self._allocate_unified(nbytes)
        # On a side stream, only that stream's own blocks can be dropped while they are in use.
        if 0 < nbytes <= _SLOT_BYTES and not self._here.stream:
            pointer, address = next(self._slots, None) or self._new_slab()
            return DeviceBuffer(pointer, address, nbytes)
        pointer = self.context.run(self._from, _allocate, nbytes)
        return DeviceBuffer(pointer, pointer.ptr, nbytes)

    def taken(self, array: Any, others: Sequence[Any]) -> Buffer | None:
        """The memory of a new CuPy array, unless ``others`` share it or it is of a wrong kind."""
        pointer, block = array.data, array.data.mem
        if pointer.ptr != block.ptr or block.size >= array.nbytes + _SLOT_BYTES:
            return None
        if current().memory == "unified" or any(x.data.mem is block for x in others):
            return None
        return DeviceBuffer(pointer, pointer.ptr, array.nbytes)

    def _new_slab(self) -> tuple[Any, int]:
        pointer = self.context.run(self._from, _allocate, _SLAB_BYTES)
        rest = range(pointer.ptr + _SLOT_BYTES, pointer.ptr + _SLAB_BYTES, _SLOT_BYTES)
        self._slots = zip(repeat(pointer), rest)
        return pointer, pointer.ptr

    def memory_info(self) -> tuple[int, int]:
        """Free bytes, counting those that the pools hold idle, and total bytes."""
        self.loans.settle()
        with self.context.entered():
            idle = cupy.get_default_memory_pool().free_bytes() + self._unified.free_bytes()
            return min(driver.memory_info()[0] + idle, self.capacity), self.capacity

    def host_view(self, buffer: Buffer) -> HostBytes | None:
        if not isinstance(whole_of(buffer), ManagedBuffer):
            return None
        return np.asarray(_OnHost(buffer)) if buffer.nbytes else np.empty(0, np.uint8)

    def prefetch(self, buffer: Buffer, to_host: bool) -> None:
        if buffer.nbytes and self._migrates:
            self.context.call(
                "cuMemPrefetchAsync",
                *(c_void_p(buffer.address), c_size_t(buffer.nbytes)),
                *(_HOST if to_host else self.context.ordinal, c_void_p(self.context.here.stream)),
                kind=CopyError,
            )

    def _allocate_unified(self, nbytes: int) -> Buffer:
        pointer = self.context.run(self._from, self._unified.malloc, nbytes)
        return ManagedBuffer(pointer, pointer.ptr, nbytes)

    def _fresh_unified(self, nbytes: int) -> Any:
        # CUDA would grant more than the card holds, and then thrash or hang.
        if nbytes > min(driver.memory_info()[0], self.capacity - self._unified.total_bytes()):
            raise MemoryError
        pointer = cupy.cuda.malloc_managed(nbytes)
        self.prefetch(ManagedBuffer(pointer, pointer.ptr, nbytes), to_host=False)
        return pointer

    def _from(self, pool: Callable[[int], Any], nbytes: int) -> Any:
        if _current_stream().ptr != self.context.here.stream:
            # A pool hands a freed block straight back to its stream, so that has to be ours.
            with cupy.cuda.Stream.null:
                return self._from(pool, nbytes)
        for is_last in (False, True) if nbytes <= self.capacity else ():
            try:
                return pool(nbytes)
            except MemoryError:
                pass
            except cupy.cuda.runtime.CUDARuntimeError as error:
                if error.status != driver.OUT_OF_MEMORY:
                    raise
            except Error:
                raise
            except Exception as error:  # from an allocator that the user gave CuPy
                raise BackendFaultError(f"allocating on {self.device} raised {error!r}") from error
            if not is_last:
                self._reclaim()
        raise self.exhausted(f"cannot allocate {nbytes:,} bytes")

    def exhausted(self, what: str) -> AllocationError:
        free, total = self.memory_info()
        return AllocationError(f"{what} on {self.device}: {free:,} of {total:,} are free")

    def _reclaim(self) -> None:
        gc.collect()
        for reclaim in self.reclaimers:
            reclaim()
        self._unified.free_all_blocks()
        cupy.get_default_memory_pool().free_all_blocks()
        if (pytorch := sys.modules.get("torch.cuda")) is not None:
            pytorch.empty_cache()


class _OnHost:
    """Shows unified memory to NumPy, which keeps this, and so the memory, alive."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.address, False),
            "shape": (buffer.nbytes,),
            "typestr": "|u1",
            "version": 3,
        }
