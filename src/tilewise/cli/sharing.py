"""The first rank's integrals on every rank, with one copy in each machine's memory."""

import hashlib
import mmap
import os
import tempfile
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.ranks import from_each_rank

if TYPE_CHECKING:  # it imports mpi4py, which one process does without
    from tilewise.comm.communicator import Communicator

_SHARED_MEMORY = "/dev/shm"
_PIECE = 1 << 27  # elements in a message, since MPI counts in 32 bits


def require_same_file(path: str) -> None:
    """Collective. Only the first rank's file is read, so no rank may see a different one."""

    def identity() -> tuple[int, ...] | None:
        with suppress(OSError, ValueError):
            if os.path.isfile(path):
                status = os.stat(path)
                return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def contents() -> bytes | None:
        if identities[tw.world().rank] is None:
            return None
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    identities = from_each_rank(identity)
    if identities[0] is not None and len(set(identities) - {None}) > 1:
        first, *others = from_each_rank(contents)
        for rank, other in enumerate(others, 1):
            if other not in (None, first):
                raise tw.InvalidError(f"ranks 0 and {rank} see different files at {path}")


def shared_on_nodes(world: Any, comm: "Communicator", values: Floats | None) -> Floats:
    """Collective. On a machine without room in its shared memory, each rank gets its own copy."""
    from mpi4py import MPI

    count = world.bcast(None if values is None else len(values))
    with ExitStack() as stack:
        node = world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank)
        stack.callback(node.Free)
        file = _reserved(8 * count) if node.rank == 0 and node.size > 1 else None
        # The name goes once all have mapped the file, so that no later kill leaves it behind.
        name = node.bcast(file and stack.enter_context(file).name)
        if not all(node.allgather(name is not None and os.path.exists(name))):
            name = None  # ranks in containers may each have a shared memory of their own
        with comm.together("making room for the integrals"):
            if name is not None:
                held = _mapped(name)
            else:
                held = np.empty(count) if values is None else values
    if values is not None and held is not values:
        held[:] = values
    receives = name is None or file is not None
    receivers = world.Split(int(receives), world.rank)
    if receives:
        for start in range(0, count, _PIECE):
            receivers.Bcast(held[start : start + _PIECE])
    receivers.Free()
    world.Barrier()
    return held


def _reserved(nbytes: int) -> IO[bytes] | None:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(dir=_SHARED_MEMORY, prefix="tilewise-")
            )
            # Through a mapping, a lack of room would be a signal and not an error.
            os.posix_fallocate(file.fileno(), 0, nbytes)
            stack.pop_all()
    except OSError:
        return None
    return file


def _mapped(name: str) -> Floats:
    with open(name, "r+b") as file:
        return np.ndarray(os.path.getsize(name) // 8, float, mmap.mmap(file.fileno(), 0))
