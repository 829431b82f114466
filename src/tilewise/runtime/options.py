"""Settings: for the process, and for a block in one thread or task."""

import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.compute.backend import Settings
from tilewise.compute.cancel import CancelToken
from tilewise.compute.selection import canonical_device
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_integer

MAX_THREADS = 1024


def usable_cores() -> int:
    """``OMP_NUM_THREADS`` if it is set, else the cores that affinity and a container allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores or 1
    return max(1, min(cores or 1, math.ceil(quota / period)))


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

    @cached_property
    def settings(self) -> Settings:
        return Settings(self.threads, self.deterministic, self.tf32, self.kernels)


class _Block:
    """The options that a ``with`` block overrides; the others follow the process's."""

    def __init__(self, overrides: dict[str, Any]) -> None:
        self.overrides = overrides
        self.resolved = (_process, replace(_process, **overrides))


_process = Options(usable_cores())
_block: ContextVar[_Block | None] = ContextVar("tilewise_options", default=None)


def current() -> Options:
    block = _block.get()
    if block is None:
        return _process
    if block.resolved[0] is not _process:
        block.resolved = _Block(block.overrides).resolved
    return block.resolved[1]


def configure(**settings: Any) -> None:
    """Set options for the whole process; see :func:`options` for their names."""
    global _process
    _process = replace(_process, **_checked(settings))


@contextmanager
def options(**settings: Any) -> Iterator[None]:
    """Set options for a ``with`` block, in the current thread or task.

    Parameters
    ----------
    device : str
        Where new arrays live.
    threads : int or None
        CPU threads; None means the usable cores.
    threshold : float
        Work whose Frobenius norm bound is under this is skipped.
    memory_limit : int or None
        Bytes of scratch that a statement may use; it is sliced to fit. None means a quarter of
        the device's memory.
    deterministic : bool
        If false, kernels may use atomics where those are faster.
    tf32 : bool
        If true, float32 products on a GPU may use TF32.
    kernels : mapping or None
        For each kind of device, the names of the kernels to try first, as ``explain`` shows them.
    cancel : tilewise.compute.CancelToken or None
        Once it is cancelled, statements stop at their next step.
    """
    outer = _block.get()
    token = _block.set(_Block({**(outer.overrides if outer else {}), **_checked(settings)}))
    try:
        yield
    finally:
        _block.reset(token)


def as_threshold(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidError(f"a threshold must be a number that is not negative, not {value!r}")
    return float(value)


def _as_threads(value: Any) -> int:
    threads = usable_cores() if value is None else as_integer(value, "threads")
    if not 1 <= threads <= MAX_THREADS:
        raise InvalidError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return threads


def _as_limit(value: Any) -> int | None:
    if value is None:
        return None
    # Sizes are often written as 8e9.
    whole = isinstance(value, float) and value.is_integer()
    limit = int(value) if whole else as_integer(value, "memory_limit")
    if limit < 1:
        raise InvalidError(f"memory_limit must be a positive number of bytes, not {limit}")
    return limit


def _as_switch(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidError(f"this option takes True or False, not {value!r}")
    return bool(value)


def _as_kernels(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    orders = {} if value is None else value
    if not isinstance(orders, Mapping) or not all(
        isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        for names in orders.values()
    ):
        raise InvalidError(
            f'kernels takes lists of names, as in {{"cpu": ["blas"]}}, not {value!r}'
        )
    for kind in orders:
        if canonical_device(kind) != kind or kind == "gpu" or ":" in kind:
            raise InvalidError(f'kernels are ordered for a kind of device, as "cuda", not {kind!r}')
    return tuple(sorted((kind, tuple(names)) for kind, names in orders.items()))


def _as_token(value: Any) -> CancelToken | None:
    if value is None or isinstance(value, CancelToken):
        return value
    raise InvalidError(f"cancel takes a tilewise.compute.CancelToken, not {value!r}")


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "device": canonical_device,
    "threads": _as_threads,
    "threshold": as_threshold,
    "memory_limit": _as_limit,
    "deterministic": _as_switch,
    "tf32": _as_switch,
    "kernels": _as_kernels,
    "cancel": _as_token,
}


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings:
        if name not in _CHECKS:
            raise InvalidError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](value) for name, value in settings.items()}
