"""Settings: for the process, and for a block in one thread or task."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from inspect import Parameter, Signature
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilewise.comm import communicator_of
from tilewise.compute.backend import Buffer
from tilewise.compute.cancel import CancelToken
from tilewise.compute.queues import QueuedBackend
from tilewise.compute.scope import MAX_THREADS, overridden, set_for_process
from tilewise.compute.scope import current as current
from tilewise.compute.scope import usable_cores as usable_cores
from tilewise.compute.selection import canonical_device
from tilewise.errors import InvalidError, brief
from tilewise.structure.axis import as_integer
from tilewise.structure.distribution import as_distribution

MAX_STREAMS = 16


def configure(**settings: Any) -> None:
    """Set options for the whole process. It takes the keywords of ``options``.

    Examples:
        >>> tw.configure(threads=1)
        >>> tw.get_options()["threads"]
        1
    """
    set_for_process(_checked(settings))


def options(**settings: Any) -> AbstractContextManager[None]:
    """Set options for a ``with`` block, in the current thread or task.

    Args:
        device: Where new arrays live; by default ``"cpu"``.
        execution_space: ``"host"`` runs statements on device arrays through the CPU's kernels. A
            device, such as ``"cuda"``, streams statements on host arrays through it.
        memory: ``"unified"`` gives new arrays on a GPU memory that the host can address too.
        streams: The number of GPU streams on which independent statements overlap.
        threads: The number of CPU threads. None means the usable cores.
        threshold: Work is skipped if the bound on its Frobenius norm is under this.
        memory_limit: The bytes of scratch memory that a statement may use. It is sliced to fit.
            None means a quarter of the device's memory.
        deterministic: If false, kernels may use atomics where those are faster.
        tf32: If true, float32 products on a GPU may use TF32.
        kernels: For each kind of device, the names of the kernels to try first, as ``explain``
            shows them.
        cancel: Once it is cancelled, statements stop at their next step.
        comm: The mpi4py communicator over which new arrays are distributed. Its first use is
            collective.
        distribution: Which rank holds each tile of a new array, as in ``asarray``.

    Examples:
        >>> with tw.options(threshold=1e-8):
        ...     tw.get_options()["threshold"]
        1e-08
    """
    return _block(_checked(settings))


@contextmanager
def _block(values: dict[str, Any]) -> Iterator[None]:
    visitors: WeakKeyDictionary[Buffer, QueuedBackend] = WeakKeyDictionary()
    if values.get("execution_space") == "host" and current().execution_space != "host":
        values = {**values, "visitors": visitors}
    try:
        with overridden(values):
            yield
    finally:
        for buffer, backend in list(visitors.items()):
            backend.prefetch(buffer, to_host=False)


def get_options() -> dict[str, Any]:
    """Return the options in force in this thread or task, in a form that ``options`` takes.

    Examples:
        >>> tw.get_options()["device"]
        'cpu'
    """
    values = {name: getattr(current(), name) for name in _CHECKS}
    return {**values, "kernels": {kind: list(names) for kind, names in values["kernels"]}}


def as_threshold(value: Any) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
            return float(value)
    raise InvalidError(f"a threshold must be a float that is not negative, not {brief(value)}")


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


def _as_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidError(f"{name} takes True or False, not {value!r}")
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


def _as_comm(value: Any) -> Any:
    communicator_of(value)
    return value


def _as_space(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value == "host"):
        return value
    with suppress(InvalidError):
        if (device := canonical_device(value)) not in ("cpu", "reference"):
            return device
    raise InvalidError(f'execution_space is None, "host" or a GPU such as "cuda", not {value!r}')


def _as_memory(value: Any) -> str:
    if not isinstance(value, str) or value not in ("device", "unified"):
        raise InvalidError(f'memory is "device" or "unified", not {value!r}')
    return value


def _as_streams(value: Any) -> int:
    if not 1 <= (streams := as_integer(value, "streams")) <= MAX_STREAMS:
        raise InvalidError(f"streams must be from 1 to {MAX_STREAMS}, not {streams}")
    return streams


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "device": canonical_device,
    "execution_space": _as_space,
    "memory": _as_memory,
    "streams": _as_streams,
    "threads": _as_threads,
    "threshold": as_threshold,
    "memory_limit": _as_limit,
    "deterministic": partial(_as_switch, "deterministic"),
    "tf32": partial(_as_switch, "tf32"),
    "kernels": _as_kernels,
    "cancel": _as_token,
    "comm": _as_comm,
    "distribution": as_distribution,
}

# So that help() and editors name the options. One that is left out keeps its value.
_SIGNATURE = Signature([Parameter(name, Parameter.KEYWORD_ONLY, default=...) for name in _CHECKS])
options.__signature__ = configure.__signature__ = _SIGNATURE  # type: ignore[attr-defined]


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings:
        if name not in _CHECKS:
            raise InvalidError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
    values = {name: _CHECKS[name](value) for name, value in settings.items()}
    if "threads" in settings:
        values["threads_are_chosen"] = settings["threads"] is not None
    ranks = (
        communicator_of(values.get("comm", current().comm))
        if "threads" in settings or "comm" in settings
        else None
    )
    if ranks is not None and not values.get("threads_are_chosen", current().threads_are_chosen):
        values["threads"] = ranks.node.threads
    return values
