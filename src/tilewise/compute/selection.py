"""From a device's name to its back end, which is opened and tested once, on first use."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeAlias, cast

from tilewise.compute import hip
from tilewise.compute.backend import Backend
from tilewise.compute.cards import FORKED, own_card
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.guard import Guarded
from tilewise.compute.once import Once
from tilewise.compute.reference import ReferenceBackend
from tilewise.compute.scope import current, overridden
from tilewise.compute.trial import prove
from tilewise.compute.warming import warm
from tilewise.errors import BackendUnavailableError, InvalidError, MissingExtraError

# Given a device's number, returns its back end or raises ``BackendUnavailableError``.
Opener: TypeAlias = Callable[[int], Backend]

ENTRY_POINTS = "tilewise.backends"
_KIND = re.compile(r"[a-z][a-z0-9_]*")
_NAME = re.compile(rf"({_KIND.pattern})(?::([0-9]{{1,4}}))?")


def _open_cuda(ordinal: int) -> Backend:
    from tilewise.compute.cuda.opening import open_backend

    return open_backend(ordinal)


_openers: dict[str, Opener] = {
    "cpu": lambda _: CpuBackend(),
    "reference": lambda _: ReferenceBackend(),
    "cuda": _open_cuda,
    "hip": hip.open_backend,
}
# These are the standard that the others are held to, and there is one of each.
_HOSTS = ("cpu", "reference")
_GPUS = ("cuda", "hip")
_backends: dict[str, Backend] = {}
_failures: dict[str, Exception] = {}
_locks: dict[str, threading.Lock] = {}
_warmed: Once[str, None] = Once()
_inherited: list[Backend] = []  # a child must not even free their memory


def _after_fork() -> None:
    _locks.clear()
    for name in [name for name in _backends if name.partition(":")[0] in _GPUS]:
        _inherited.append(_backends.pop(name))
        _failures[name] = BackendUnavailableError(f'device "{name}" is not usable: {FORKED}')


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def register(kind: str, opener: Opener) -> None:
    """Add a kind of device, so that ``device=kind`` and ``device=f"{kind}:{n}"`` can name it.

    An installed package does the same with an entry point in the group ``tilewise.backends``.

    Args:
        kind: A lower-case word.
        opener: A function from a device's number to its ``Backend``. It is called once, at the
            device's first use.

    Examples:
        >>> class Borrowing(tw.compute.HostMemory):
        ...     device, kernels = "borrowing", tw.compute.get_backend("reference").kernels
        ...
        ...     def describe(self):
        ...         return {}
        >>> tw.compute.register("borrowing", lambda number: Borrowing())
        >>> tw.ones(3, device="borrowing")["i"].sum()
        3.0
    """
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        raise InvalidError(f"a kind of device is a lower-case word, not {kind!r}")
    if not callable(opener):
        raise InvalidError(f"an opener is called with a device's number, and {opener!r} cannot be")
    if kind == "gpu" or _openers.setdefault(kind, opener) is not opener:
        raise InvalidError(f'the kind of device "{kind}" is taken')


def canonical_device(name: object) -> str:
    """Check a device's name without touching the device; number 0 is left out."""
    if match := _NAME.fullmatch(name) if isinstance(name, str) else None:
        kind, ordinal = match[1], int(match[2] or 0)
        if not ordinal and kind in (*_HOSTS, "gpu"):
            return kind
        if kind not in _HOSTS and (kind in _openers or kind in _installed()):
            return f"{kind}:{ordinal}" if ordinal else kind
    kinds = ", ".join(sorted({*_openers, *_installed(), "gpu"}))
    raise InvalidError(f'unknown device {name!r}; the kinds are {kinds}, as in "cuda" or "cuda:1"')


def get_backend(device: str) -> Backend:
    """Return the one back end of a device, or raise ``BackendUnavailableError``.

    Args:
        device: The device's name, such as ``"cpu"`` or ``"cuda:1"``.

    Examples:
        >>> tw.compute.get_backend("cpu").on_host
        True
    """
    if isinstance(device, str):
        device = own_card(device) if device in _GPUS else device
        if device in _backends:
            return _backends[device]
    name = canonical_device(device)
    if name == "gpu":
        return _first_gpu()
    with _locks.setdefault(name, threading.Lock()):
        if name not in _backends and name not in _failures:
            try:
                _backends[name] = _open(name)
            except Exception as error:
                _failures[name] = error
    if name in _backends:
        return _backends[name]
    failure = _failures[name]
    if isinstance(failure, BackendUnavailableError):
        raise type(failure)(str(failure)) from failure
    raise BackendUnavailableError(f'device "{name}" is not usable: {failure}') from failure


def prepare(device: str = "gpu") -> Future[Backend]:
    """Open and test a device in the background, and then compile its commonest kernels.

    That happens once. The device's first use waits for the test, and for the kernels that it needs.

    Args:
        device: The device's name. ``"gpu"`` means the first usable card.

    Returns:
        A future of the device's back end.

    Examples:
        >>> tw.compute.prepare("reference").result().device
        'reference'
    """
    name, settings, future = canonical_device(device), current().settings, Future[Backend]()

    def work() -> None:
        try:
            backend = get_backend(name)
            _warmed.get(backend.device, partial(warm, backend, settings))
            future.set_result(backend)
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=work, name="tilewise-prepare").start()
    return future


def synchronize() -> None:
    """Wait for the work that is queued on every device, and raise its errors.

    Examples:
        >>> tw.synchronize()
    """
    for backend in list(_backends.values()):
        backend.synchronize()


def _first_gpu() -> Backend:
    failures = []
    for kind in _GPUS:
        try:
            return get_backend(kind)
        except BackendUnavailableError as error:
            failures.append(error)
    # If installing an extra would help, that is the error to raise.
    cause = next((e for e in failures if isinstance(e, MissingExtraError)), failures[0])
    raise type(cause)(f"no GPU is usable. {'. '.join(map(str, failures))}") from cause


def _open(device: str) -> Backend:
    kind, _, ordinal = device.partition(":")
    backend = (_openers.get(kind) or _installed()[kind])(int(ordinal or 0))
    if backend.device != device:
        raise BackendUnavailableError(f'the back end of "{device}" calls itself {backend.device!r}')
    if kind in _HOSTS:
        return backend
    if kind != "cuda":  # which guards itself, with less work on each call
        backend = cast(Backend, Guarded(backend))
    with overridden({"memory": "device"}):
        prove(backend)
    return backend


@cache
def _installed() -> dict[str, Opener]:
    from importlib.metadata import entry_points

    return {entry.name: partial(_open_entry, entry) for entry in entry_points(group=ENTRY_POINTS)}


def _open_entry(entry: Any, ordinal: int) -> Backend:
    opener: Opener = entry.load()
    return opener(ordinal)
