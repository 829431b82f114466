"""Ends the whole job when one rank fails or leaves; left to MPI, the others would wait for ever."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from types import TracebackType

import mpi4py
from mpi4py import MPI

# MPI_Abort may kill the launcher's pipes before it has passed on what is in them.
_TIME_TO_PRINT = 0.2


def abort() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    time.sleep(_TIME_TO_PRINT)
    MPI.COMM_WORLD.Abort(1)


@cache
def watch(leave: Callable[[], None]) -> None:
    """Abort on an uncaught exception, and call ``leave`` at the last moment at which MPI works."""
    earlier_hook, process, aborts = sys.excepthook, os.getpid(), False
    earlier_setter = getattr(MPI, "_set_abort_status", None)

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

    def set_abort_status(status: int) -> None:
        nonlocal aborts
        aborts = bool(status)
        assert earlier_setter is not None
        earlier_setter(status)

    def at_exit() -> None:
        # A rank that ends without MPI_Finalize ends the job, so it must not wait for the others.
        finalizes = mpi4py.rc.initialize if mpi4py.rc.finalize is None else mpi4py.rc.finalize
        if is_rank() and finalizes and not aborts:
            MPI.COMM_SELF.Delete_attr(key)

    # Through this, ``python -m mpi4py`` asks for an abort at exit. It has no getter.
    if earlier_setter is not None:
        vars(MPI)["_set_abort_status"] = set_abort_status
    sys.excepthook = hook
    # MPI_Finalize first deletes the attributes of COMM_SELF, in case the program calls it itself.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: leave())
    MPI.COMM_SELF.Set_attr(key, True)
    atexit.register(at_exit)
