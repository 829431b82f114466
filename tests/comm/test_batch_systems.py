"""Limits of control groups, and launchers, as their files and variables show them."""

import math
import os
import sys
from types import SimpleNamespace

import pytest

import tilewise as tw
from tilewise.cli.launchers import launched_world
from tilewise.compute import control_groups, host
from tilewise.compute.scope import usable_cores

pytestmark = pytest.mark.one_process("it starts or simulates ranks of its own")

MIB, UNLIMITED = 2**20, 9223372036854771712
SYSTEMS = {
    "slurm, version 2": (
        "0::/system.slice/job_7/step_0/user/task_0",
        {
            "system.slice/job_7/memory.max": 100 * MIB,
            "system.slice/job_7/memory.stat": f"anon {20 * MIB}\nfile 999\nshmem {10 * MIB}",
            "system.slice/job_7/step_0/memory.max": 200 * MIB,
            "system.slice/job_7/step_0/user/task_0/memory.max": "max",
            "system.slice/job_8/memory.max": MIB,
            "system.slice/cpu.max": "250000 100000",
            "system.slice/job_7/cpu.max": "max 100000",
        },
    ),
    "slurm, version 1": (
        "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n0::/",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 100 * MIB,
            "memory/slurm/job_7/memory.stat": f"rss 0\nshmem 5\ntotal_rss {30 * MIB}",
            "cpu/slurm/cpu.cfs_quota_us": -1,
            "cpu/slurm/cpu.cfs_period_us": 100000,
            "cpu/slurm/job_7/cpu.cfs_quota_us": 125000,
            "cpu/slurm/job_7/cpu.cfs_period_us": 50000,
        },
    ),
    "a container that sees its own group as the root": (
        "4:memory:/docker/abc\n3:cpu:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.stat": f"total_rss {30 * MIB}",
            "cpu/cpu.cfs_quota_us": 250000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
    "systemd": (
        "0::/user.slice/run: a b.scope",
        {
            "user.slice/run: a b.scope/memory.high": 100 * MIB,
            "user.slice/memory.max": 500 * MIB,
            "user.slice/memory.stat": f"anon {430 * MIB}",
            "cpu.max": "250000 100000",
        },
    ),
}


def mount(monkeypatch, folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{contents}\n")
    monkeypatch.setattr(control_groups, "_MOUNT", folder)
    monkeypatch.setattr(control_groups, "_MEMBERSHIP", folder / "membership")


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_group_sets_the_limits(system, tmp_path, monkeypatch):
    membership, files = SYSTEMS[system]
    mount(monkeypatch, tmp_path, {"membership": membership, **files})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (host.total_memory.__wrapped__(), host.available_memory()) == (100 * MIB, 70 * MIB)
    assert (usable_cores(), usable_cores(2, 2), usable_cores(8, 8)) == (3, 1, 1)


def test_without_control_groups_there_is_no_limit(tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, {})
    limits = control_groups.memory_limit, control_groups.memory_left, control_groups.core_limit
    assert {limit() for limit in limits} == {math.inf}


def started(monkeypatch, variables, ranks):
    """With an MPI that sees so many ranks, or with none."""
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))
    mpi4py = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=ranks)))
    monkeypatch.setitem(sys.modules, "mpi4py", ranks and mpi4py)
    return launched_world()


@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1",
        "PMI_ID=1 SLURM_STEP_NUM_TASKS=1",
        "PMI_SIZE=4 PMI_RANK=0",
        "MV2_COMM_WORLD_SIZE=4",
        "JSM_NAMESPACE_SIZE=4 PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=4",
        "FLUX_JOB_SIZE=4",
        "PMIX_RANK=3",
        "PALS_RANKID=1",
        "ALPS_APP_PE=2",
    ],
)
def test_tasks_are_joined_or_refused(variables, monkeypatch):
    assert started(monkeypatch, variables, 4).size == 4
    for ranks, cause in [(1, "another MPI"), (None, "mpi4py or MPI is missing")]:
        with pytest.raises(tw.BackendUnavailableError, match=cause):
            started(monkeypatch, variables, ranks)
    assert started(monkeypatch, f"{variables} TILEWISE_ALONE=1", 4) is None


@pytest.mark.parametrize(
    "variables", ["", "SLURM_NTASKS=8 SLURM_PROCID=0", "PMI_SIZE=1 SLURM_STEP_NUM_TASKS=2"]
)
def test_one_task_does_not_start_mpi(variables, monkeypatch):
    assert started(monkeypatch, variables, 4) is None


def test_the_first_of_an_unknown_number_asks_mpi(monkeypatch):
    assert started(monkeypatch, "PMI_ID=0", 4).size == 4
    assert started(monkeypatch, "PMI_ID=0", 1) is started(monkeypatch, "PMI_ID=0", None) is None
