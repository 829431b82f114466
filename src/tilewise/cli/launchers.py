"""Whether a launcher started this process as one of several, and if so their communicator."""

import os
from typing import Any

from tilewise.errors import BackendUnavailableError

_ALONE = "TILEWISE_ALONE"
# The variables in which launchers give the number of tasks, and this one's number. The first that
# is set counts, since mpiexec may itself start its helpers through a batch system.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),  # Open MPI
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),  # MVAPICH
    ("PMI_SIZE", "PMI_RANK"),  # MPICH, Intel MPI, Microsoft MPI, srun --mpi=pmi2
    ("", "PMI_ID"),  # Hydra with -pmi-port
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),  # LSF's jsrun
    ("", "PALS_RANKID"),  # HPE's mpiexec
    ("", "ALPS_APP_PE"),  # Cray's aprun
    ("FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
    ("SLURM_STEP_NUM_TASKS", ""),  # any srun; SLURM_PROCID is set in a batch script too
    ("", "PMIX_RANK"),
)


def launched_world() -> Any:
    """MPI's world if it has several ranks, else None.

    One of several tasks that MPI cannot join is refused, or each would do the whole job. If the
    launcher does not tell their number, the first cannot know, and it alone goes on.
    """
    size, rank = _tasks()
    if (size is None and rank is None) or size == 1 or os.environ.get(_ALONE) == "1":
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = (
            f"mpi4py or MPI is missing ({error}); run `pip install mpi4py`, "
            "and `pip install mpich` if the machine has no MPI library"
        )
    else:
        if MPI.COMM_WORLD.size > 1:
            return MPI.COMM_WORLD
        cause = (
            "MPI sees only this one: the launcher belongs to another MPI library than mpi4py "
            "uses, or srun needs --mpi=pmi2 or --mpi=pmix"
        )
    if not size and not rank:
        return None
    raise BackendUnavailableError(
        f"{size or 'several'} tasks were started, but {cause}. If each task is to run a "
        f"calculation of its own, set {_ALONE}=1"
    )


def _tasks() -> tuple[int | None, int | None]:
    for names in _LAUNCHERS:
        texts = (os.environ.get(name, "") for name in names)
        size, rank = (int(text) if text.isdecimal() else None for text in texts)
        if (size, rank) != (None, None):
            return size, rank
    return None, None
