"""What a back end adds to have several streams, overlapped copies and timing by events."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeGuard, TypeVar

from tilewise.compute.backend import Backend, Buffer, HostBytes

_Result = TypeVar("_Result")


class Event(Protocol):
    """A point in a queue."""

    def done(self) -> bool:
        """Whether the work ahead of it has ended."""

    def wait(self) -> None:
        """Block until it has, and raise its errors."""

    def seconds_since(self, earlier: Any) -> float:
        """The time between two timed events that are done."""


class Queue(Protocol):
    """Work that runs in order, after the calls that queue it have returned."""

    def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call ``work`` with the back end's launches going here.

        Memory that it allocates and drops is reused only behind the work in this queue.
        """

    def record(self, timed: bool = False) -> Event:
        """The end of what has been queued so far."""

    def wait_for(self, event: Any) -> None:
        """Hold back what is queued from now on until ``event`` is done."""

    def copy_in(self, target: Buffer, source: HostBytes) -> None:
        """Queue a copy, which may read the source at any time until it has ended."""

    def copy_out(self, target: HostBytes, source: Buffer) -> None:
        """Queue a copy."""

    def synchronize(self) -> None:
        """Wait for the work, and raise its errors."""


class QueuedBackend(Backend, Protocol):
    # Where work goes by default. It is a barrier: it waits for all that the side queues were given
    # before it, and all that they are given later waits for it.
    queue: Queue
    # Each is called when memory runs out, to wait for queued work and drop what it holds.
    reclaimers: list[Callable[[], None]]

    @property
    def stream(self) -> int:
        """Tells apart the queues to which the calling thread's work may be going."""

    def mark(self) -> Event:
        """A timed event in that queue."""

    def side_queue(self, number: int) -> Queue:
        """The same queue for the same number. Side queues do not wait for each other."""

    def pinned(self, nbytes: int) -> HostBytes:
        """Host memory that the device copies from and to without the host's help."""

    def is_pinned(self, data: HostBytes) -> bool:
        """Whether ``data`` lies in such memory."""

    def is_lent(self, buffer: Buffer) -> bool:
        """Whether another library sees this memory, and so expects work on the default queue."""

    def follow_sharers(self, buffers: Sequence[Buffer]) -> None:
        """Hold the default queue back behind the work of the libraries that see this memory."""

    def host_view(self, buffer: Buffer) -> HostBytes | None:
        """The same bytes at the same address, if they are in unified memory."""

    def prefetch(self, buffer: Buffer, to_host: bool) -> None:
        """Queue the move of a buffer in unified memory."""


def whole_of(buffer: Buffer) -> Buffer:
    """The buffer that this one is a window on, which such back ends keep track of; else itself."""
    return getattr(buffer, "whole", buffer)


def has_queues(backend: Backend) -> TypeGuard[QueuedBackend]:
    return hasattr(backend, "side_queue")
