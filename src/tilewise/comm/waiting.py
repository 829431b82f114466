"""Waits for MPI requests without starving other ranks, and keeps them moving during kernels."""

import os
import threading
import time
from typing import Any

from mpi4py import MPI

# A rank that has waited this long for another one's computing sleeps between its looks.
_PATIENCE, _CROWDED_PATIENCE, _NAP = 0.02, 0.0003, 0.0002
_PROGRESS_INTERVAL = 0.002
give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def wait(requests: list[Any], crowded: bool, moves_data: bool = False) -> None:
    """MPI's own wait spins, and cannot be interrupted. Data may move only while it is polled."""
    naps_from = time.monotonic() + (_CROWDED_PATIENCE if crowded else _PATIENCE)
    while not MPI.Request.Testall(requests):
        if moves_data or time.monotonic() < naps_from:
            give_way()
        else:
            time.sleep(_NAP)


class Progress:
    """Polls MPI from a thread while large messages are under way.

    Most MPI libraries move a large message only inside a call, and a rank that is in a kernel
    makes none. This needs ``MPI_THREAD_MULTIPLE``, which mpi4py asks for by default.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._usable = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._users = 0
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        self._users += 1
        if self._usable and self._thread is None:
            self._stop.clear()
            self._thread = threading.Thread(target=self._poll, name="tilewise-mpi", daemon=True)
            self._thread.start()

    def end(self) -> None:
        self._users -= 1
        if not self._users:
            self.halt()

    def halt(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stop.set()
            thread.join()

    def _poll(self) -> None:
        while not self._stop.wait(_PROGRESS_INTERVAL):
            # No message has this tag, so the call only turns MPI's engine.
            self._comm.Iprobe(MPI.ANY_SOURCE, 1)
