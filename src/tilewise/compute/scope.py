"""The options in force: the process's, under those of the blocks open in this thread or task."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from tilewise.compute.backend import Buffer, Settings
from tilewise.compute.cancel import CancelToken
from tilewise.compute.control_groups import core_limit
from tilewise.structure.lazy import cached_property

MAX_THREADS = 1024


def usable_cores(rivals: int = 1, neighbours: int = 1) -> int:
    """``OMP_NUM_THREADS`` if it is set, else the cores that affinity and a quota allow.

    ``rivals`` processes share those of the affinity, and ``neighbours`` those of the quota.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = (cores or 1) // rivals
    if (quota := core_limit()) < math.inf:
        cores = min(cores, math.ceil(quota) // neighbours)
    return max(1, cores)


@lru_cache(maxsize=4096)
def _token(*_: object) -> object:
    return object()


@dataclass(frozen=True)
class Options:
    threads: int
    device: str = "cpu"
    threshold: float = 0.0
    memory_limit: int | None = None
    deterministic: bool = True
    tf32: bool = False
    kernels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    cancel: CancelToken | None = None
    execution_space: str | None = None
    memory: str = "device"
    streams: int = 1
    comm: Any = None  # mpi4py's
    distribution: Any = None
    threads_are_chosen: bool = False  # by the user; if not, they follow the communicator
    # Not for users to set: the open profile, the explanation that is being written, and the
    # unified buffers that a host scope has moved.
    recorder: Any = None
    rehearsal: Any = None
    visitors: "WeakKeyDictionary[Buffer, Any] | None" = None
    # The trace that ``tw.jit`` is writing, and whether steps run only to show it their structure.
    trace: Any = None
    is_probe: bool = False
    transcript: Any = None  # of a program whose native calls are to be chained
    # The innermost tape of ``tw.grad``, and whether a tile that is zero has a derivative to carry.
    tape: Any = None
    keeps_zero_tiles: bool = False
    # If false, fermionic arrays count as their elements, with no signs.
    graded: bool = True

    @cached_property
    def planning(self) -> object:
        """Stands in a key for the options that a plan depends on; its hash costs nothing."""
        space = (self.execution_space, self.device)
        return _token(self.settings, self.memory_limit, space, self.rehearsal is None)

    @cached_property
    def settings(self) -> Settings:
        return Settings(self.threads, self.deterministic, self.tf32, self.kernels)


class _Block:
    """The options that a ``with`` block overrides; the others follow the process's."""

    def __init__(self, overrides: dict[str, Any], process: Options, options: Options) -> None:
        self.overrides, self.resolved = overrides, (process, options)


# A tape or a trace changes these for each statement, and no plan depends on them.
_UNPLANNED = frozenset(
    ["graded", "is_probe", "keeps_zero_tiles", "tape", "threshold", "trace", "transcript"]
)


def _changed(options: Options, values: dict[str, Any]) -> Options:
    if not values.keys() <= _UNPLANNED:
        return replace(options, **values)
    _ = options.planning  # so that the copy has it too
    copy = object.__new__(Options)
    object.__setattr__(copy, "__dict__", vars(options) | values)
    return copy


_process = Options(usable_cores())
_block: ContextVar[_Block | None] = ContextVar("tilewise_options", default=None)


def current() -> Options:
    block = _block.get()
    if block is None:
        return _process
    if block.resolved[0] is not (process := _process):
        block.resolved = process, replace(process, **block.overrides)
    return block.resolved[1]


def set_for_process(values: dict[str, Any]) -> None:
    global _process
    _process = replace(_process, **values)


@contextmanager
def overridden(values: dict[str, Any]) -> Iterator[None]:
    """A block with other values, which the caller has checked."""
    outer, process = _block.get(), _process
    overrides = {**outer.overrides, **values} if outer else values.copy()
    token = _block.set(_Block(overrides, process, _changed(current(), values)))
    try:
        yield
    finally:
        _block.reset(token)
