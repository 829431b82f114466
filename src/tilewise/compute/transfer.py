"""Copies between strided host arrays and packed device memory, through pinned buffers.

One thread cannot fill a pinned buffer as fast as the bus empties it. So several threads each take
chunks in turn, and each fills one buffer while the device copies its other one.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend, Buffer, HostBytes
from tilewise.compute.queues import Event, Queue, QueuedBackend, has_queues
from tilewise.compute.scope import current

# Threads contend for the interpreter and the driver at each chunk, so chunks are large.
CHUNK_BYTES = 8 << 20
# Below this, the driver's own pinned buffers are as quick.
LEAST_STAGED = 16 << 20
MOST_WORKERS = 8

_Copy: TypeAlias = tuple[Buffer, NDArray[Any]]
_Chunks: TypeAlias = Iterator[tuple[NDArray[Any], Buffer]]
_Worker: TypeAlias = Callable[[Queue, _Chunks, list[HostBytes]], None]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2 * MOST_WORKERS, "tilewise-copy")  # copies run both ways at once


def copied(buffer: Buffer, source: Backend, target: Backend) -> Buffer:
    """A copy on another back end."""
    if source.on_host:
        return target.upload(buffer.memory)
    if not (target.on_host and has_queues(source)):
        return target.upload(source.download(buffer))
    copy = target.allocate(buffer.nbytes)
    to_host(source, source.queue, copy.memory, buffer)
    return copy


def to_device(backend: QueuedBackend, queue: Queue, target: Buffer, source: NDArray[Any]) -> None:
    """Copy in C order, after the queue's work, and wait for that."""
    all_to_device(backend, queue, [(target, source)])


def all_to_device(backend: QueuedBackend, queue: Queue, copies: list[_Copy]) -> None:
    """Several copies, with no pause on the bus between them."""
    backend.follow_sharers([buffer for buffer, _ in copies])
    direct = [(buffer, np.ascontiguousarray(x)) for buffer, x in copies if not _stages(backend, x)]
    try:
        for target, source in direct:
            queue.copy_in(target, _bytes_of(source))
        if len(direct) < len(copies):
            _share(_send, backend, queue, [copy for copy in copies if _stages(backend, copy[1])])
    finally:
        if direct:
            queue.synchronize()


def to_host(backend: QueuedBackend, queue: Queue, target: NDArray[Any], source: Buffer) -> None:
    """As ``to_device``, the other way."""
    backend.follow_sharers([source])
    if _stages(backend, target):
        _share(_receive, backend, queue, [(source, target)])
        return
    packed = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    try:
        queue.copy_out(_bytes_of(packed), source)
    finally:
        queue.synchronize()
    if packed is not target:
        target[...] = packed


def _stages(backend: QueuedBackend, array: NDArray[Any]) -> bool:
    if array.nbytes < LEAST_STAGED:
        return False
    return not (array.flags.c_contiguous and backend.is_pinned(_bytes_of(array)))


def _share(worker: _Worker, backend: QueuedBackend, queue: Queue, copies: list[_Copy]) -> None:
    pending: deque[tuple[NDArray[Any], Buffer]] = deque()
    for buffer, array in copies:
        start = 0
        for part in _chunks(array.reshape(-1) if array.flags.c_contiguous else array):
            pending.append((part, buffer.part(start, part.nbytes)))
            start += part.nbytes

    def taken() -> _Chunks:
        while True:
            try:
                yield pending.popleft()
            except IndexError:
                return

    def work(stages: list[HostBytes]) -> None:
        try:
            worker(queue, taken(), stages)
        except BaseException:
            pending.clear()
            queue.synchronize()  # before the pinned buffers go to someone else
            raise

    count = min(current().threads, MOST_WORKERS, len(pending))
    stages = [[backend.pinned(CHUNK_BYTES) for _ in range(2)] for _ in range(count)]
    helpers = []
    try:
        with suppress(RuntimeError):  # an interpreter that is exiting starts no threads
            for own in stages[1:]:
                helpers.append(_pool().submit(work, own))
        work(stages[0])
    finally:
        pending.clear()
        for helper in helpers:
            helper.exception()
    for helper in helpers:
        helper.result()


def _send(queue: Queue, chunks: _Chunks, stages: list[HostBytes]) -> None:
    copies: deque[Event] = deque()
    for stage, (part, place) in zip(itertools.cycle(stages), chunks):
        if len(copies) == len(stages):
            copies.popleft().wait()
        np.copyto(_shaped(stage, part), part)
        queue.copy_in(place, stage[: part.nbytes])
        copies.append(queue.record())
    for copy in copies:
        copy.wait()


def _receive(queue: Queue, chunks: _Chunks, stages: list[HostBytes]) -> None:
    copies: deque[tuple[Event, NDArray[Any], HostBytes]] = deque()

    def unpack() -> None:
        copy, part, stage = copies.popleft()
        copy.wait()
        np.copyto(part, _shaped(stage, part))

    for stage, (part, place) in zip(itertools.cycle(stages), chunks):
        queue.copy_out(stage[: part.nbytes], place)
        copies.append((queue.record(), part, stage))
        if len(copies) == len(stages):
            unpack()
    while copies:
        unpack()


def _chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views of at most a chunk each, which follow each other in C order."""
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    if rows:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _chunks(row)


def _shaped(stage: HostBytes, like: NDArray[Any]) -> NDArray[Any]:
    return stage[: like.nbytes].view(like.dtype).reshape(like.shape)


def _bytes_of(array: NDArray[Any]) -> HostBytes:
    return array.reshape(-1).view(np.uint8)
