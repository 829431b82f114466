"""The pool of large blocks: reuse, bounds, and the lifetime of views."""

import mmap
import subprocess
import sys
from pathlib import Path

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


UNDER_A_LIMIT = """
import resource, numpy as np, psutil
from tilewise.compute.cpu.memory import PooledMemory

pool, facts = PooledMemory(limit=1 << 30), psutil.Process().memory_info()
used = facts.vms if {kind!r} == "AS" else facts.data
resource.setrlimit(resource.RLIMIT_{kind}, (used + (500 << 20),) * 2)
buffers = [pool.allocate(size << 20) for size in [50] * 7 + [1] * 80]
del buffers
np.empty(450 << 20, np.uint8)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("kind", ["AS", "DATA"])
def test_under_a_limit_numpy_gets_what_dropped_buffers_held(kind):
    subprocess.run([sys.executable, "-c", UNDER_A_LIMIT.format(kind=kind)], check=True)


@pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="the system takes no offers")
def test_the_system_may_take_idle_pages_and_no_others():
    def offered():
        text = Path("/proc/self/smaps_rollup").read_text()
        return int(text.partition("LazyFree:")[2].split()[0]) << 10

    if not Path("/proc/self/smaps_rollup").exists():
        pytest.skip("the system does not count offered pages")
    pool = PooledMemory(limit=100 * MIB)
    buffer, before = pool.allocate(41 * MIB), offered()
    buffer.memory[:], address = 1, buffer.address
    del buffer
    assert 38 * MIB <= offered() - before <= 40 * MIB
    again = pool.allocate(41 * MIB)
    again.memory[:] = 2
    assert again.address == address and (again.memory == 2).all()
