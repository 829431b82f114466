"""Launches as data: records of native calls, and the one native function that runs a list of them.

A record names its buffers by slot and offset, so it serves any buffers, and records of different
launches can be joined into one list.
"""

import ctypes
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tilewise.compute.backend import Buffer
from tilewise.compute.cancel import CancelToken
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.pool import Header, dispatch, the_pool
from tilewise.compute.cpu.native.values import POINTER

Place: TypeAlias = tuple[int, int]  # a slot, and a byte offset from that slot's address
Guard: TypeAlias = Callable[[], AbstractContextManager[None]]

# Slots from 0 are the addresses given to a run. Those of one launch have a fixed order.
ABSOLUTE, SCALARS, OUT, WORKSPACE, INPUTS = range(-2, 3)
# Python handles Ctrl-C only between native calls, so a long list returns to it about this often.
_NANOSECONDS_BETWEEN_CHECKS = 1e7


class Call(NamedTuple):
    """One run of one kernel on the thread pool."""

    kernel: int  # its address
    plan: bytes  # its constant table
    tasks: int
    threads: int
    places: tuple[Place, ...]  # of the scalars, the output, the workspace and each input
    nanoseconds: float  # roughly, on one thread
    keeps: object = None  # whatever the plan points to
    guard: Guard | None = None  # entered for the length of the call

    def moved(self, places: Sequence[Place]) -> "Call":
        """With its scalars, output, workspace and inputs at ``places``."""
        starts = ((ABSOLUTE, 0), *places)
        moved = [(starts[slot - ABSOLUTE], offset) for slot, offset in self.places]
        return self._replace(places=tuple([(slot, start + by) for (slot, start), by in moved]))


class Calls:
    """A list of calls. It can be the ``run`` of a launch.

    If it joins several launches, ``bounds`` holds each one's first call, and then their total.
    """

    __slots__ = ("_bounds", "_native", "_stretches", "_threads", "calls")

    def __init__(self, calls: Sequence[Call], bounds: Sequence[int] = ()) -> None:
        self.calls, self._native = calls, list_runner()
        self._bounds = bounds or (0, len(calls))
        self._threads = 1
        self._stretches: list[tuple[bytes, Guard | None]] | None = None  # a part may never run

    def __call__(
        self, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], workspace: Buffer
    ) -> None:
        addresses = [out.address, workspace.address]
        for each in inputs:
            addresses.append(each.address)
        self.run(addresses, b"".join(scalars))

    def run(
        self,
        addresses: Sequence[int],
        scalars: bytes,
        cancel: CancelToken | None = None,
        made: ctypes.c_int64 | None = None,
    ) -> None:
        """Make every call in order, given the address of each slot and the scalars' bytes.

        Native code adds 1 to ``made`` after each call, so no exception can leave it behind.
        """
        stretches = self._stretches or self._encode()
        if self._threads > 1 and self._threads > the_pool().threads:
            the_pool().grow(self._threads)
        slots = _packers[len(addresses)](*addresses)
        for records, guard in stretches:
            if cancel is not None:
                cancel.check()
            if guard is None:
                self._native(records, slots, scalars, made)
            else:
                with guard():
                    self._native(records, slots, scalars, made)

    def progress(self, made: ctypes.c_int64) -> tuple[int, int]:
        """How many launches a run had started, and how many it had finished, when it ended."""
        return bisect_left(self._bounds, made.value), bisect_right(self._bounds, made.value) - 1

    def _encode(self) -> list[tuple[bytes, Guard | None]]:
        """The records of each native call. A guarded call is alone in its own."""
        stretches: list[tuple[bytes, Guard | None]] = []
        records: list[bytes] = []
        calls, spent, most = self.calls, 0.0, 0
        for after, (kernel, plan, tasks, threads, places, time, _, guard) in enumerate(calls, 1):
            head = sum(places, (kernel, tasks, threads, len(places), len(plan)))
            records += (_packers[len(head)](*head), plan)
            spent, most = spent + time / threads, max(most, len(places))
            self._threads = max(self._threads, threads)
            if (
                after == len(calls)
                or guard
                or calls[after].guard
                or spent > _NANOSECONDS_BETWEEN_CHECKS
            ):
                start = _packers[3](the_pool().address, len(records) // 2, most)
                stretches.append((start + b"".join(records), guard))
                records, spent = [], 0.0
        self._stretches = stretches
        return stretches


class _List(NamedTuple):
    """The start of a list of records."""

    pool: Address
    records: Field
    most_places: Field


class _Record(NamedTuple):
    """Its places follow it, and then its plan."""

    kernel: Address
    tasks: Field
    threads: Field
    places: Field
    plan_bytes: Field


def decoded(words: Any) -> Iterator[Call]:
    """The calls in an array that starts with a list of records. Each keeps the array."""
    start = len(_List._fields)
    for _ in range(_List(*words[:start].tolist()).records):
        places = start + len(_Record._fields)
        kernel, tasks, threads, count, nbytes = words[start:places].tolist()
        start = (plan := places + 2 * count) + nbytes // 8
        pairs = tuple(map(tuple, words[places:plan].reshape(-1, 2).tolist()))
        yield Call(kernel, words[plan:start].tobytes(), tasks, threads, pairs, 0.0, words)


class _Packers(dict[int, Callable[..., bytes]]):
    """By their number of 64-bit words."""

    def __missing__(self, words: int) -> Callable[..., bytes]:
        return self.setdefault(words, struct.Struct(f"{words}q").pack)


_packers = _Packers()


def as_words(numbers: Sequence[int]) -> bytes:
    return _packers[len(numbers)](*numbers)


@cache
def list_runner() -> Callable[[bytes, bytes, bytes, ctypes.c_int64 | None], None]:
    parameters: list[Any] = [*[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_int64)]
    return ctypes.CFUNCTYPE(None, *parameters)(compiled(_run_list))


def _run_list() -> Function:
    f = Function(POINTER, POINTER, POINTER, POINTER)
    start, slots, scalars, made = f.args
    listed, first_place = f.read(_List, start), Header._fields.index("scalars")
    frame = f.emit(POINTER, f"alloca i64, {listed.most_places + first_place}")
    cursor = f.variable(start + 8 * len(_List._fields))
    with f.loop(0, listed.records):
        record, places = f.read(_Record, cursor), cursor + 8 * len(_Record._fields)
        with f.loop(0, record.places) as number:
            slot = places[number * 2]
            base = f.variable(slot.equals(SCALARS).select(scalars.convert("ptrtoint", "i64"), 0))
            with f.when(slot >= 0):
                base.set(slots[slot])
            frame[number + first_place] = base + places[number * 2 + 1]
        plan = places + record.places * 16
        for n, field in enumerate((record.kernel, listed.pool, plan, record.tasks, record.threads)):
            frame[n] = field
        dispatch(f, frame)
        with f.when(made.convert("ptrtoint", "i64") > 0):
            made[0] = made[0] + 1
        cursor.set(plan + record.plan_bytes)
    return f
