"""Ends the whole job when one rank fails or leaves; left to MPI, the others would wait for ever."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType

from mpi4py import MPI

# MPI_Abort may kill the launcher's pipes before it has passed on what is in them.
_TIME_TO_PRINT = 0.2


def abort() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    time.sleep(_TIME_TO_PRINT)
    MPI.COMM_WORLD.Abort(1)


def watch(leave: Callable[[], None]) -> None:
    """Abort on an uncaught exception, and call ``leave`` at the last moment at which MPI works."""
    earlier_hook, process = sys.excepthook, os.getpid()

    def is_rank() -> bool:
        return os.getpid() == process and not MPI.Is_finalized()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if is_rank():
                error.add_note(f"(on rank {MPI.COMM_WORLD.rank})")
            earlier_hook(kind, error, trace)
        finally:
            if is_rank():
                abort()

    def at_exit() -> None:
        if is_rank():
            MPI.COMM_SELF.Delete_attr(key)

    sys.excepthook = hook
    # MPI_Finalize first deletes the attributes of COMM_SELF, in case the program calls it itself.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: leave())
    MPI.COMM_SELF.Set_attr(key, True)
    atexit.register(at_exit)
