"""The kernels of a plan's transfers, which any back end gains by being wrapped in ``Networked``."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from tilewise.comm.communicator import Communicator, pieces_of
from tilewise.comm.waiting import give_way, wait
from tilewise.compute.backend import Backend, Buffer, Kernel, Launch, Settings
from tilewise.compute.queues import has_queues
from tilewise.compute.transfer import to_device, to_host
from tilewise.plan.distribute.transfer import Transfer, Wait

# A transfer of fewer bytes ends too soon to be worth a thread.
_WORTH_OVERLAP = 1 << 20
_NETWORK_PIECE, _MOST_PIECES = 1 << 20, 64


class _UnderWay(NamedTuple):
    requests: list[Any]
    end: Callable[[], None]


class Networked:
    """A back end, and the ranks with which it exchanges bytes."""

    def __init__(self, backend: Backend, comm: Communicator) -> None:
        self.local, self.comm = backend, comm
        self._staged = not backend.on_host and not (
            backend.device.startswith("cuda") and is_cuda_aware()
        )
        self._under_way: dict[Transfer, _UnderWay] = {}
        starts: Any = Transfer
        ends: Any = Wait
        self.kernels = (
            *backend.kernels,
            Kernel("mpi start", starts, self._prepare_start),
            Kernel("mpi wait", ends, self._prepare_wait),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def _prepare_start(self, transfer: Transfer, settings: Settings) -> Launch:
        def run(inbox: Buffer, sources: Sequence[Buffer], *_: Any) -> None:
            with self._on_device():
                self._under_way[transfer] = self._start(transfer, inbox, sources)

        return Launch(run, "through pinned memory" if self._staged else "")

    def _prepare_wait(self, table: Wait, settings: Settings) -> Launch:
        def run(*_: Any) -> None:
            with self._on_device():
                self._under_way.pop(table.transfer).end()

        return Launch(run)

    def _start(self, transfer: Transfer, inbox: Buffer, sources: Sequence[Buffer]) -> _UnderWay:
        comm = self.comm
        self._drain()
        requests, arrivals = [], []
        # Sends go first. A receive lets the peer begin its data at once, and over TCP its answer to
        # our request to send would queue behind them, so that the two directions took turns.
        departures: dict[tuple[int, int, bool], Any] = {}
        for message in transfer.sends:
            peer, start, nbytes, packed = message
            if message[1:] not in departures:
                departures[message[1:]] = self._sendable(sources[packed].part(start, nbytes))
            requests += [comm.mpi.Isend(p, peer, 0) for p in self._pieces(departures[message[1:]])]
        for peer, start, nbytes, _ in transfer.receives:
            place = inbox.part(start, nbytes)
            arrivals.append((place, self._landing_place(place)))
            requests += [comm.mpi.Irecv(piece, peer, 0) for piece in self._pieces(arrivals[-1][1])]
        large = transfer.traffic >= _WORTH_OVERLAP
        threaded = large and not has_queues(self.local)
        if threaded:
            comm.progress.begin()

        def end() -> None:
            wait(requests, comm.node.crowded, large)
            departures.clear()
            if threaded:
                comm.progress.end()
            for place, data in arrivals if self._staged else ():
                self._unstage(place, data)

        return _UnderWay(requests, end)

    def _pieces(self, data: Any) -> list[Any]:
        """Between hosts, a long message would hold up the handshakes of those behind it."""
        if self.comm.node.ranks == self.comm.size:
            return pieces_of(data)
        return pieces_of(data, max(_NETWORK_PIECE, -(-len(data) // _MOST_PIECES)))

    def _drain(self) -> None:
        """Wait for queued kernels, which MPI knows nothing of; earlier messages move meanwhile."""
        if has_queues(self.local) and self._under_way:
            end = self.local.queue.record()
            earlier = [request for requests, _ in self._under_way.values() for request in requests]
            while not end.done() and not MPI.Request.Testall(earlier):
                give_way()
        self.local.synchronize()

    def _on_device(self) -> AbstractContextManager[None]:
        """An MPI that touches a card's memory needs that card to be the current one."""
        calls = getattr(self.local, "library_calls", None)
        return nullcontext() if self._staged or calls is None else calls()

    def _landing_place(self, buffer: Buffer) -> Any:
        if not self._staged:
            return _bytes_of(buffer)
        if has_queues(self.local):
            return self.local.pinned(buffer.nbytes)
        return np.empty(buffer.nbytes, np.uint8)

    def _sendable(self, buffer: Buffer) -> Any:
        if self._staged and not has_queues(self.local):
            return self.local.download(buffer)
        data = self._landing_place(buffer)
        if self._staged and has_queues(self.local):
            to_host(self.local, self.local.queue, data, buffer)
        return data

    def _unstage(self, buffer: Buffer, data: Any) -> None:
        if has_queues(self.local):
            to_device(self.local, self.local.queue, buffer, data)
        else:
            buffer.memory[:] = self.local.upload(data).memory


def _bytes_of(buffer: Buffer) -> Any:
    return MPI.buffer.fromaddress(buffer.address, buffer.nbytes)


@cache
def is_cuda_aware() -> bool:
    """Whether MPI says that it takes a card's addresses; ``TILEWISE_CUDA_AWARE_MPI`` overrides."""
    if (told := os.environ.get("TILEWISE_CUDA_AWARE_MPI")) in ("0", "1"):
        return told == "1"
    try:
        return bool(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support())
    except (AttributeError, OSError):
        return False
