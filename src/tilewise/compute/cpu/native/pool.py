"""Native worker threads, which spin briefly between kernels and then sleep.

A kernel is ``kernel(frame, counter, thread)``, and draws task numbers from the counter until none
is left. The caller runs it too, and waits only for those workers that joined in time. While the
pool is busy with one caller's kernel, other callers run theirs alone.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.host import has_feature
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.values import I32, I64, POINTER, VOID, Operand, Type, Value
from tilewise.compute.host import address_of

MAX_THREADS = 512
_SPINS = 1 << 14  # some hundreds of microseconds, which bridges the gap between two statements
_NAP_MICROSECONDS = 20
_SLOT = 128  # bytes; words that different threads write stay on different cache lines
_IDLE, _OFFERED, _WORKING, _ASLEEP = range(4)


class Header(NamedTuple):
    """The start of a frame. The addresses of the inputs follow it."""

    kernel: Address
    pool: Address
    plan: Address
    tasks: Field
    threads: Field
    scalars: Address
    out: Address
    workspace: Address


class _Shared(NamedTuple):
    """The pool's first slot. The second is the task counter, and each worker has one after that."""

    busy: Field
    frame: Address
    workers: Field
    # CPython's own locks are portable, and need no interpreter state.
    acquire: Address
    release: Address
    held_lock: Address


class _Worker(NamedTuple):
    state: Field
    lock: Address
    pool: Address
    thread: Field


@contextmanager
def each_task(f: Function, counter: Value, tasks: Value) -> Iterator[Value]:
    def draw() -> Value:
        return f.emit(I64, f"atomicrmw add {counter}, i64 1 monotonic")

    task = f.variable(draw())
    with f.while_(lambda: task < tasks):
        yield task.get()
        task.set(draw())


def _read(word: Value) -> Value:
    return word.code.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _exchange(word: Value, new: int) -> Value:
    return word.code.emit(I64, f"atomicrmw xchg {word}, i64 {new} acq_rel")


def _replace(word: Value, old: int, new: int) -> Value:
    """Whether the word held ``old``, in which case it now holds ``new``."""
    pair = word.code.emit(
        Type("{i64, i1}"), f"cmpxchg {word}, i64 {old}, i64 {new} acq_rel acquire"
    )
    return word.code.emit(Type("i1"), f"extractvalue {pair}, 1")


def _pause(f: Function) -> None:
    if has_feature("sse2"):
        f.intrinsic("x86.sse2.pause", VOID)


def _wait(f: Function, shared: _Shared, lock: Value, microseconds: Operand) -> None:
    f.call(shared.acquire, lock, microseconds, f.constant(0, I32), returns=I32)


def wait_while(f: Function, pool: Value, word: Value, holds: Callable[[Value], Value]) -> None:
    """Wait for another thread to change a word."""
    spins = f.variable(0)
    with f.while_(lambda: holds(_read(word))):
        _pause(f)
        spins.add(1)
        with f.when(spins > _SPINS):  # that thread may be waiting for this very core
            shared = f.read(_Shared, pool)
            _wait(f, shared, shared.held_lock, _NAP_MICROSECONDS)


def announce(word: Value, new: Value) -> None:
    """Change a word, so that a thread that sees it also sees all that this one has written."""
    word.code.emit(VOID, f"store atomic {new}, {word} release, align 8")


def _dismiss(f: Function, pool: Value, slot: Value) -> None:
    """Withdraw the offer to a worker, or wait for it if it has begun."""
    _replace(slot, _OFFERED, _IDLE)
    wait_while(f, pool, slot, lambda state: state.equals(_WORKING))


def dispatch(f: Function, frame: Value) -> None:
    """Emit one run of a frame's kernel, on as many of its threads as are free."""
    header = f.read(Header, frame)
    pool, parallel = header.pool, f.variable(header.threads > 1)
    with f.when(parallel):
        parallel.set(_replace(pool, 0, 1))
    for shared_out in f.either(parallel):
        if not shared_out:
            counter = f.stack(8)
            counter[0] = 0
            f.call(header.kernel, frame, counter, 0)
            continue
        shared = f.read(_Shared, pool)
        threads = header.threads.min(shared.workers + 1)
        pool[_Shared._fields.index("frame")] = frame
        (pool + _SLOT)[0] = 0
        with f.loop(1, threads) as thread:
            slot = pool + (thread + 1) * _SLOT
            with f.when(_exchange(slot, _OFFERED).equals(_ASLEEP)):
                f.call(shared.release, f.read(_Worker, slot).lock)
        f.call(header.kernel, frame, pool + _SLOT, 0)
        with f.loop(1, threads) as thread:
            _dismiss(f, pool, pool + (thread + 1) * _SLOT)
        _exchange(pool, 0)


def _work() -> Function:
    f = Function(POINTER)
    (slot,) = f.args
    worker, spins = f.read(_Worker, slot), f.variable(0)
    with f.until(lambda: f.constant(0, Type("i1"))):
        _pause(f)
        spins.add(1)
        with f.when(_read(slot).equals(_OFFERED)):
            spins.set(0)
            with f.when(_replace(slot, _OFFERED, _WORKING)):
                frame = f.read(_Shared, worker.pool).frame
                f.call(f.read(Header, frame).kernel, frame, worker.pool + _SLOT, worker.thread)
                _exchange(slot, _IDLE)
        with f.when(spins > _SPINS), f.when(_replace(slot, _IDLE, _ASLEEP)):
            _wait(f, f.read(_Shared, worker.pool), worker.lock, -1)
            spins.set(0)
    return f


def _python_function(name: str, returns: type | None, *parameters: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


class Pool:
    def __init__(self) -> None:
        # Never freed, since workers outlive the interpreter's objects.
        nbytes, size = (MAX_THREADS + 2) * _SLOT, ctypes.c_size_t
        memory = _python_function("PyMem_RawMalloc", ctypes.c_void_p, size)(nbytes + _SLOT)
        words = (ctypes.c_int64 * (nbytes // 8)).from_address(memory + -memory % _SLOT)
        self._slots = np.ctypeslib.as_array(words).reshape(MAX_THREADS + 2, -1)
        self.address = address_of(self._slots)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads = 1
        self._growing = threading.Lock()
        acquire, release = (
            ctypes.cast(ctypes.pythonapi[f"PyThread_{name}"], ctypes.c_void_p).value
            for name in ("acquire_lock_timed", "release_lock")
        )
        shared = _Shared(0, 0, 0, acquire, release, _held_lock())
        self._slots[:] = 0
        self._slots[0, : len(shared)] = shared

    def grow(self, threads: int) -> None:
        """Start workers until there are this many threads; if the system refuses, fewer work."""
        pointer = ctypes.c_void_p
        start = _python_function("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        with self._growing:
            workers = _Shared._fields.index("workers")
            for thread in range(int(self._slots[0, workers]) + 1, threads):
                worker, slot = _Worker(_IDLE, _held_lock(), self.address, thread), thread + 1
                self._slots[slot, : len(worker)] = worker
                if start(compiled(_work), self.address + slot * _SLOT) == -1:
                    break
                self._slots[0, workers] = thread
            self.threads = max(self.threads, threads)


@cache
def the_pool() -> Pool:
    return Pool()
