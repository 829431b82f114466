"""From a device's name to its back end, which is loaded on first use."""

import re
import threading

from tilewise.compute.backend import Backend
from tilewise.errors import BackendUnavailableError, InvalidError

_NAME = re.compile(r"(cpu|reference|gpu)|(cuda|hip)(?::([0-9]{1,4}))?")
_backends: dict[str, Backend] = {}
_lock = threading.RLock()


def canonical_device(name: object) -> str:
    """Check a device's name without touching the device; card 0 goes without its number."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise InvalidError(f'unknown device {name!r}; use "cpu", "cuda", "cuda:N", "hip" or "gpu"')
    kind, ordinal = match[1] or match[2], int(match[3] or 0)
    return f"{kind}:{ordinal}" if ordinal else kind


def get_backend(name: str) -> Backend:
    """The one back end of a device; raises ``BackendUnavailableError`` if it is not usable."""
    if isinstance(name, str) and name in _backends:
        return _backends[name]
    device = canonical_device(name)
    with _lock:
        if device not in _backends:
            _backends[device] = _open(device)
        return _backends[device]


def synchronize() -> None:
    """Wait for the work queued on every device, and raise its errors."""
    for backend in list(_backends.values()):
        backend.synchronize()


def _open(device: str) -> Backend:
    kind, _, ordinal = device.partition(":")
    if kind == "cpu":
        from tilewise.compute.cpu import CpuBackend

        return CpuBackend()
    if kind == "reference":
        from tilewise.compute.reference import ReferenceBackend

        return ReferenceBackend()
    if kind == "cuda":
        from tilewise.compute.cuda import open_backend

        return open_backend(int(ordinal or 0))
    if kind == "gpu":
        return get_backend("cuda")
    raise BackendUnavailableError(f"device {device!r} is not usable: tilewise has no HIP back end")
