"""Turns what another library raises in a back end's memory calls into one of tilewise's errors."""

from collections.abc import Callable
from typing import Any

from tilewise.compute.backend import Backend, fault
from tilewise.errors import AllocationError, Error

_GUARDED = ("allocate", "upload", "download", "synchronize", "describe")


class Guarded:
    """A back end, with all its members."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.device, self.on_host = backend.device, backend.on_host
        for name in _GUARDED:
            setattr(self, name, _guarded(backend, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _guarded(backend: Backend, name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return getattr(backend, name)(*arguments, **keywords)
        except Error:
            raise
        except MemoryError as error:
            raise AllocationError(f"{name} on {backend.device} found no memory: {error}") from error
        except Exception as error:
            raise fault(backend, name, error) from error

    return call
