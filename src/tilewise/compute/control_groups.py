"""The limits that Linux's control groups put on this process, in either version.

A container limits the root group that the process sees. Slurm and systemd limit the job's group,
which is some way above the process's own. Every group on that path binds.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = "/proc/self/cgroup", "/sys/fs/cgroup"
# Past memory.high a process is not killed, but all but stopped.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# In memory.stat, what cannot be dropped as cached files can: in version 1, and in version 2.
_HELD_1, _HELD_2 = ("total_rss", "total_shmem"), ("anon", "shmem")


def memory_limit() -> float:
    """In bytes; infinite if there is none."""
    return min(map(_memory_limit, _groups("memory")))


def memory_left() -> float:
    """The bytes that can still be taken before some group reaches its limit."""
    limits = {group: _memory_limit(group) for group in _groups("memory")}
    return min((n - _held(group) for group, n in limits.items() if n < math.inf), default=math.inf)


def core_limit() -> float:
    """The quota of processor time, in cores; infinite if there is none."""
    least = math.inf
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or [
            word for name in ("quota", "period") for word in _words(group / f"cpu.cfs_{name}_us")
        ]
        if len(words) == 2 and all(map(str.isdecimal, words)):  # "max" and -1 mean no quota
            least = min(least, int(words[0]) / int(words[1]))
    return least


def _groups(controller: str) -> Iterator[Path]:
    """The directories of this process's group and of its parents. Some may not be visible."""
    yield Path(_MOUNT)
    for line in _text(Path(_MEMBERSHIP)).splitlines():
        names, _, path = line.partition(":")[2].partition(":")
        # Version 2 has one tree, without a name; version 1 has one for each controller.
        if not names or controller in names.split(","):
            own, mount = PurePosixPath(path.lstrip("/")), Path(_MOUNT, names and controller)
            yield from (mount / group for group in (own, *own.parents))


def _memory_limit(group: Path) -> float:
    words = (word for name in _MEMORY_LIMITS for word in _words(group / name))
    return min((int(word) for word in words if word.isdecimal()), default=math.inf)


def _held(group: Path) -> int:
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counts.get(name, 0)) for name in (_HELD_1 if _HELD_1[0] in counts else _HELD_2))


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
