"""The CUDA back end. Importing it needs neither CuPy nor a card."""

from tilewise.compute.backend import Backend
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.cuda.foreign import ordinal_of
from tilewise.errors import BackendUnavailableError, DeviceError

__all__ = ["open_backend", "ordinal_of"]


def open_backend(ordinal: int) -> Backend:
    """The back end of one card; raises ``BackendUnavailableError``, saying what is missing."""
    try:
        driver.library()
        from tilewise.compute.cuda.device import CudaBackend

        nvrtc.version()
        return CudaBackend(ordinal)
    except ImportError as error:
        extra = "cuda13" if driver.version() >= 13000 else "cuda12"
        raise BackendUnavailableError(
            f"CUDA is not usable: CuPy is missing or broken ({error}); "
            f"run `pip install 'tilewise[{extra}]'`"
        ) from error
    except (BackendUnavailableError, DeviceError) as error:
        raise BackendUnavailableError(f"CUDA is not usable: {error}") from error
