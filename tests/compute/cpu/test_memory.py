"""The pool of large blocks: reuse, bounds, and the lifetime of views."""

import numpy as np
import pytest

from tilewise.compute.cpu import memory
from tilewise.compute.cpu.memory import PooledMemory
from tilewise.errors import TooLargeError

MIB = 1 << 20


@pytest.mark.parametrize("nbytes", [0, 1, 1000, MIB, 9 * MIB + 1])
def test_buffers_are_aligned_and_writable(nbytes):
    buffer = PooledMemory().allocate(nbytes)
    buffer.memory[:] = 7
    assert buffer.address % 64 == 0
    assert buffer.memory.nbytes == buffer.nbytes == nbytes
    assert not nbytes or buffer.memory.ctypes.data == buffer.address


def test_a_freed_block_is_reused_only_for_a_similar_size():
    pool = PooledMemory()
    address = pool.allocate(4 * MIB).address
    small, similar = pool.allocate(MIB), pool.allocate(4 * MIB - 4096)
    assert small.address != address == similar.address
    assert pool.idle_bytes == 0


@pytest.mark.parametrize(
    "view",
    [lambda b: b.part(64, 128).memory, lambda b: b.memory.view(np.float64)[5:].view(np.uint8)],
)
def test_a_view_keeps_its_block_out_of_the_pool(view):
    pool = PooledMemory()
    kept = view(pool.allocate(MIB))
    kept[:] = 1
    pool.allocate(MIB).memory[:] = 2
    assert (kept == 1).all()
    assert pool.idle_bytes == MIB
    del kept
    assert pool.idle_bytes == 2 * MIB


def test_the_pool_is_bounded():
    pool = PooledMemory(limit=3 * MIB)
    buffers = [pool.allocate(size * MIB) for size in (1, 1, 1, 1, 5)]
    buffers.clear()
    assert pool.idle_bytes == 3 * MIB


def test_idle_blocks_go_back_when_memory_is_short(monkeypatch):
    pool = PooledMemory()
    pool.allocate(MIB)
    monkeypatch.setattr(memory, "available_memory", lambda: 10 * MIB)
    buffer = pool.allocate(8 * MIB)
    assert (pool.idle_bytes, buffer.nbytes) == (0, 8 * MIB)


def test_an_impossible_size_is_refused():
    with pytest.raises(TooLargeError, match="cannot allocate 4,611,686,018,427,387,904 bytes"):
        PooledMemory().allocate(1 << 62)
