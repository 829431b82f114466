"""What a rank shares with the others on its node."""

import os
from typing import Any, NamedTuple

from mpi4py import MPI

from tilewise.compute.scope import usable_cores


class Node(NamedTuple):
    place: int  # of this rank among those of the node
    ranks: int
    threads: int  # this rank's share of the cores
    crowded: bool  # whether more ranks may run on this rank's cores than there are cores


def survey(comm: Any) -> Node:
    local = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    try:
        has_affinity = hasattr(os, "sched_getaffinity")
        mine = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        rivals = sum(bool(mine & cores) for cores in local.allgather(mine))
        threads = usable_cores(rivals, local.size)
        return Node(local.rank, local.size, threads, rivals > len(mine))
    finally:
        local.Free()
