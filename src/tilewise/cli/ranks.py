"""A command under ``mpiexec``: all ranks compute, and the first one reads and speaks."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields

import tilewise as tw
from tilewise import chem
from tilewise.cli import streams
from tilewise.cli.launchers import launched_world
from tilewise.cli.sharing import held_once
from tilewise.comm import communicator_of

_LARGE = ("two_electron", "crossed")


@contextmanager
def spread_if_launched() -> Iterator[None]:
    """Spread new arrays over the ranks of an MPI launcher, if one started this process."""
    world = launched_world()
    comm = communicator_of(world)
    if comm is None:
        yield
        return
    streams.muted = comm.rank > 0
    try:
        with tw.options(comm=world), redirect_stdout(io.StringIO() if comm.rank else sys.stdout):
            yield
    except (tw.Error, MemoryError, OSError) as error:
        # The first rank learns of the error here, unless the ranks can no longer talk.
        try:
            comm.agree("the calculation", error=error)
        except Exception as passed:
            streams.muted &= passed is error
        raise
    except BaseException:
        streams.muted = False
        raise


def read_on_first_rank(path: str) -> chem.Hamiltonian:
    """Only the first rank gets standard input, and the other nodes may not see the file."""
    if (comm := communicator_of(tw.get_options()["comm"])) is None:
        return chem.read_fcidump(path)
    with comm.together("reading the input"):
        read = None if comm.rank else chem.read_fcidump(path)
    parts = {} if read is None else {part.name: getattr(read, part.name) for part in fields(read)}
    large = {name: parts.pop(name) for name in _LARGE if parts.get(name) is not None}
    # The first rank takes copies too: its small arrays are views that would keep the large alive.
    names, small = comm.gather((list(large), parts), "sharing the input")[0]
    small.update((name, held_once(comm, large.get(name))) for name in names)
    return chem.Hamiltonian(**small)
