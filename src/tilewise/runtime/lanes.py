"""Statements on several streams of one device, each ordered behind those that it depends on.

Hazards are found by address, so views and shared memory need nothing special. A statement's buffers
and kernels are held until it has ended, so memory in use is never handed out again. Work outside
these statements goes to the device's default queue, which is a barrier for all the others.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend, Buffer, share_bytes
from tilewise.compute.cancel import CancelToken
from tilewise.compute.once import Once
from tilewise.compute.queues import Event, QueuedBackend, has_queues
from tilewise.compute.scope import Options
from tilewise.errors import Error
from tilewise.runtime.executor import Executable
from tilewise.runtime.tensor import Tensor

# How far the host may run ahead: in statements, and in new results as a share of the memory.
_MOST_QUEUED = 32
_RESULTS_SHARE = 1 / 8


class _Queued(NamedTuple):
    lane: int
    end: Event
    written: Buffer
    read: list[Buffer]
    new_bytes: int
    executable: Executable  # owns the tables that its kernels read


class Lanes:
    def __init__(self, backend: QueuedBackend) -> None:
        self._backend = backend
        self._queued: list[_Queued] = []  # oldest first
        self._lock = threading.RLock()  # an allocation that fails drains, in mid-statement
        backend.reclaimers.append(self.drain)

    def run(
        self,
        count: int,
        executable: Executable,
        target: Tensor | None,
        operands: Sequence[Tensor],
        arguments: Sequence[Any],
        cancel: CancelToken | None,
    ) -> Tensor:
        read = [operand.buffer for operand in operands]
        written = [target.buffer] if target is not None and executable.in_place else []
        if any(map(self._backend.is_lent, read + written)):
            return executable.run(target, operands, arguments, cancel)
        with self._lock:
            self._retire(count)
            ahead = [
                earlier
                for earlier in self._queued
                if _meet([earlier.written], read + written) or _meet(written, earlier.read)
            ]
            lane = self._choose(count, ahead)
            queue = self._backend.side_queue(lane)
            for other, end in {earlier.lane: earlier.end for earlier in ahead}.items():
                if other != lane:
                    queue.wait_for(end)
            try:
                result = queue.run(executable.run, target, operands, arguments, cancel)
                new_bytes = 0 if written else result.buffer.nbytes
                end = queue.record()
                self._queued.append(_Queued(lane, end, result.buffer, read, new_bytes, executable))
            except BaseException:
                with suppress(Error):  # the steps that did start are in no record
                    queue.synchronize()
                raise
            return result

    def drain(self) -> None:
        """Wait for every statement, and let go of its memory."""
        with self._lock:
            while self._queued:
                self._queued[0].end.wait()
                del self._queued[0]

    def _retire(self, count: int) -> None:
        queued, room = self._queued, self._backend.capacity * _RESULTS_SHARE
        while queued:
            crowded = len(queued) >= count and sum(each.new_bytes for each in queued) > room
            if crowded or len(queued) >= _MOST_QUEUED:
                queued[0].end.wait()
            elif not queued[0].end.done():
                return
            del queued[0]

    def _choose(self, count: int, ahead: list[_Queued]) -> int:
        """A chain stays in its lane; other statements take the one that was used longest ago."""
        last = {earlier.lane: age for age, earlier in enumerate(self._queued)}
        for earlier in reversed(ahead):
            if earlier.lane < count and self._queued[last[earlier.lane]] is earlier:
                return earlier.lane
        return min(range(count), key=lambda lane: last.get(lane, -1))


def _meet(some: list[Buffer], others: list[Buffer]) -> bool:
    for one in some:
        for other in others:
            if share_bytes(one, other):
                return True
    return False


_lanes: Once[Backend, Lanes] = Once()


def run_in_lane(
    executable: Executable,
    target: Tensor | None,
    operands: Sequence[Tensor],
    arguments: Sequence[Any],
    options: Options,
) -> Tensor:
    """On one of several streams, if the options ask for them and the device has them."""
    if options.streams > 1 and (lanes := lanes_of(executable.backend)):
        return lanes.run(options.streams, executable, target, operands, arguments, options.cancel)
    return executable.run(target, operands, arguments, options.cancel)


def lanes_of(backend: Backend) -> Lanes | None:
    """None for a back end with a single stream."""
    return _lanes.get(backend, lambda: Lanes(backend)) if has_queues(backend) else None
