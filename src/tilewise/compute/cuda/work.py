"""The part of a user's stream on which its arrays and launches queue their work."""

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tilewise.errors import Error, InvalidError

if TYPE_CHECKING:
    from tilewise.compute.cuda.device import CudaBackend

# A stream waits for its work, and lets go of what that used, once it holds this many things.
_MOST_HELD = 4096


class QueuedWork:
    """A queue that keeps alive what its work uses."""

    def __init__(self, backend: "CudaBackend") -> None:
        from tilewise.compute.cuda.context import CudaQueue

        self._backend, self._queue = backend, CudaQueue.new(backend.context, independent=True)
        self.device, self.address = backend.device, int(self._queue.stream.ptr)
        self._held: set[object] = set()
        self._allocated = 0
        self._captured: set[object] | None = None
        weakref.finalize(self, _finish, self._queue, self._held).atexit = False
        backend.streams[self.address] = self

    def synchronize(self) -> None:
        """Wait for the queued work, and raise its errors."""
        self._refuse_capture("wait")
        self._queue.synchronize()
        self._held.clear()
        self._allocated = 0

    def _keep(self, used: object) -> None:
        if self._captured is not None:
            self._captured.add(used)
            return
        if len(self._held) >= _MOST_HELD:
            self.synchronize()
        self._held.add(used)

    def _follow_statements(self) -> None:
        self._queue.wait_for(self._backend.queue.record())

    def _refuse_capture(self, action: str) -> None:
        if self._captured is not None:
            raise InvalidError(f"a stream cannot {action} while it captures")


def _finish(queue: Any, held: set[object]) -> None:
    if held:
        with suppress(Error):  # a kernel's fault is raised by every later call too
            queue.synchronize()
        held.clear()
