"""The first rank's integrals for every rank, with one copy in the whole job."""

import hashlib
import mmap
import os
import tempfile
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.ranks import from_each_rank
from tilewise.comm.lookups import SpreadVector

if TYPE_CHECKING:  # it imports mpi4py, which one process does without
    from tilewise.comm.communicator import Communicator

_SHARED_MEMORY = "/dev/shm"
_SUBJECT = "sharing the integrals"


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


def held_once(comm: "Communicator", values: Floats | None) -> Floats | SpreadVector:
    """Collective. In shared memory if all ranks are on one machine with room there; else spread."""
    with ExitStack() as stack:
        file = None
        if values is not None and comm.node.ranks == comm.size:
            file = _reserved(values.nbytes)
        # The name goes once all have mapped the file, so that no later kill leaves it behind.
        name = comm.gather(stack.enter_context(file).name if file else None, _SUBJECT)[0]
        # Ranks in containers may each have a shared memory of their own.
        if name is not None and all(comm.gather(os.path.exists(name), _SUBJECT)):
            with comm.together(_SUBJECT):
                held = _mapped(name)
            with comm.together(_SUBJECT):
                if values is not None:
                    held[:] = values
            return held
    return SpreadVector(comm, values)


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
