"""Private: the ranks of an MPI job. mpi4py is imported only once a communicator has been given."""

import sys
from typing import TYPE_CHECKING, Any

from tilewise.errors import InvalidError

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator


def communicator_of(comm: Any) -> "Communicator | None":
    """Our side of an mpi4py communicator; None for no communicator, or one of a single rank.

    The first call with each communicator is collective.
    """
    if comm is None:
        return None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InvalidError(f"comm takes an mpi4py communicator, as MPI.COMM_WORLD, not {comm!r}")
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise InvalidError("comm needs MPI to be initialised, and not yet finalised")
    from tilewise.comm.communicator import attached

    return attached(comm)
