"""The CUDA back end. Importing it needs neither CuPy nor a card."""

from importlib import import_module

from tilewise.compute.backend import Backend
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.cuda.foreign import ordinal_of
from tilewise.errors import BackendUnavailableError, DeviceError

__all__ = ["open_backend", "ordinal_of"]


def open_backend(ordinal: int) -> Backend:
    """The back end of one card; raises ``BackendUnavailableError``, saying what is missing."""
    try:
        driver.library()
        _require_cupy()
        nvrtc.version()
        from tilewise.compute.cuda.device import CudaBackend

        return CudaBackend(ordinal)
    except (BackendUnavailableError, DeviceError) as error:
        raise BackendUnavailableError(f"CUDA is not usable: {error}") from error


def _require_cupy() -> None:
    try:
        import_module("cupy")
    except ImportError as error:
        extra = "cuda13" if driver.version() >= 13000 else "cuda12"
        raise BackendUnavailableError(
            f"CuPy is missing or broken ({error}); run `pip install 'tilewise[{extra}]'`"
        ) from error
