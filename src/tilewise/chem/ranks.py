"""What the ranks of a calculation tell each other from the host. Every function is collective.

Unlike processors round differently, and an eigensolver then orients degenerate vectors differently.
So whatever goes through BLAS or LAPACK on the host is computed by the first rank, and sent.
"""

import platform
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

import tilewise as tw
from tilewise.comm import communicator_of
from tilewise.comm.desk import Floats
from tilewise.comm.lookups import SpreadVector

T = TypeVar("T")


def from_all_ranks(value: float) -> list[float]:
    """Each rank's value."""
    rank, size = tw.world()
    if size == 1:
        return [value]
    tiles = tw.from_tiles({(rank,): np.array([value], float)}, (size,), 1, local=True, device="cpu")
    return list(tiles.to_numpy())


def from_first_rank(compute: Callable[[], T]) -> T:
    """What ``compute`` returns or raises on the first rank, which alone calls it."""
    if tw.world().size == 1:
        return compute()
    outcome = None if tw.world().rank else _outcome(compute)
    value: T = _unwrapped(_communicator().bcast(outcome))
    return value


def spread_from_first_rank(
    compute: Callable[[], tuple[Floats, T]],
) -> tuple[Floats | SpreadVector, T]:
    """As ``from_first_rank``, but each rank gets only a share of the large array, made flat.

    The ranks may look up all of it while they build an array.
    """
    large: list[Floats] = []

    def keep() -> T:
        values, rest = compute()
        large.append(values.reshape(-1))
        return rest

    rest, comm = from_first_rank(keep), communicator_of(tw.get_options()["comm"])
    return large[0] if comm is None else SpreadVector(comm, large[0] if large else None), rest


def from_each_rank(compute: Callable[[], T]) -> list[T]:
    """What ``compute`` returns on each rank. If it raises on any, it does on all."""
    if tw.world().size == 1:
        return [compute()]
    outcome = _outcome(compute)
    return list(map(_unwrapped, _communicator().allgather(outcome)))


def require_same(values: Mapping[str, object]) -> None:
    """Refuse arguments that differ between ranks."""
    first, *others = from_each_rank(lambda: values)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other.get(name) != first[name]:
                raise tw.InvalidError(
                    f"{name} is {first[name]!r} on rank 0, but {other.get(name)!r} on rank {rank}; "
                    "all ranks work on one calculation, and must be given the same one"
                )


def ranks_on_a_node() -> int:
    """The most ranks that share one machine's memory."""
    return max(Counter(from_all_ranks(zlib.crc32(platform.node().encode()))).values())


def _communicator() -> Any:
    from mpi4py.util import pkl5  # which sends arrays of any size without copying them

    # A rank that has gone another way gets an error here, where MPI's own call would hang.
    from_all_ranks(0)
    return pkl5.Intracomm(tw.get_options()["comm"])


def _outcome(compute: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        with tw.options(comm=None):
            return compute(), None
    except Exception as error:
        return None, error


def _unwrapped(outcome: tuple[Any, Exception | None]) -> Any:
    value, error = outcome
    if error is not None:
        raise error
    return value
