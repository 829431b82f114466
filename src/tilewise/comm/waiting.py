"""Waits for MPI requests without starving other ranks, and keeps them moving during kernels."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

# A rank that has waited this long for another one's computing sleeps between its looks.
_PATIENCE, _CROWDED_PATIENCE = 0.02, 0.0003
# Its naps are a share of the wait so far, so that they add little to it and cost little.
_NAP_SHARE, _SHORTEST_NAP, _LONGEST_NAP = 0.05, 0.0002, 0.002
_PROGRESS_INTERVAL = 0.002
give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def wait(
    requests: list[Any], crowded: bool, moves_data: bool, chore: Callable[[], bool] = bool
) -> None:
    """MPI's own wait spins, and cannot be interrupted. Data may move only while it is polled.

    ``chore`` is called between the looks, and tells whether it found something to do.
    """
    start, patience = time.monotonic(), _CROWDED_PATIENCE if crowded else _PATIENCE
    while not MPI.Request.Testall(requests):
        if chore():
            start = time.monotonic()
        elif moves_data or (waited := time.monotonic() - start) < patience:
            give_way()
        else:
            time.sleep(min(max(_NAP_SHARE * waited, _SHORTEST_NAP), _LONGEST_NAP))


class Progress:
    """Polls MPI from a thread while large messages are under way.

    Most MPI libraries move a large message only inside a call, and a rank that is in a kernel
    makes none. This needs ``MPI_THREAD_MULTIPLE``, which mpi4py asks for by default.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._usable = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._users = 0
        self._wanted, self._polling = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        self._users += 1
        self._wanted.set()
        if self._usable and self._thread is None:
            self._thread = threading.Thread(target=self._poll, name="tilewise-mpi", daemon=True)
            self._thread.start()

    def end(self) -> None:
        self._users -= 1
        if not self._users:
            self.halt()

    def halt(self) -> None:
        """Once this returns, the thread makes no further call, so MPI may be finalised."""
        with self._polling:
            self._wanted.clear()

    def close(self) -> None:
        """End the thread."""
        with self._polling:
            self._usable = False
            self._wanted.set()

    def _poll(self) -> None:
        while self._wanted.wait() and self._usable:
            time.sleep(_PROGRESS_INTERVAL)
            with self._polling:
                if self._wanted.is_set() and self._usable:
                    # No message has this tag, so the call only turns MPI's engine.
                    self._comm.Iprobe(MPI.ANY_SOURCE, 1)
