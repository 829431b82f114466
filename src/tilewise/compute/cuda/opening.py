"""Opening a card, or saying what is missing."""

from importlib import import_module

from tilewise.compute.backend import Backend
from tilewise.compute.cache import house_cupy_cache
from tilewise.compute.cuda import driver, nvrtc
from tilewise.errors import BackendUnavailableError, DeviceError, MissingExtraError


def open_backend(ordinal: int) -> Backend:
    """The back end of one card; raises ``BackendUnavailableError``, saying what is missing."""
    try:
        driver.library()
        _require_cupy(ordinal)
        if float(nvrtc.version()) >= 13 and driver.needs_cuda_12(ordinal):
            raise BackendUnavailableError(
                "CUDA 13 is installed, which is too new for this card or its driver; run "
                "`pip uninstall cupy-cuda13x nvidia-cuda-nvrtc` and "
                "`pip install 'cupy-cuda12x[ctk]>=14'`"
            )
        from tilewise.compute.cuda.device import CudaBackend

        return CudaBackend(ordinal)
    except (BackendUnavailableError, DeviceError) as error:
        kind = type(error) if isinstance(error, MissingExtraError) else BackendUnavailableError
        raise kind(f"CUDA is not usable: {error}") from error


def _require_cupy(ordinal: int) -> None:
    house_cupy_cache()
    try:
        import_module("cupy")
    except (ImportError, OSError) as error:
        package = "cupy-cuda12x" if driver.needs_cuda_12(ordinal) else "cupy-cuda13x"
        raise MissingExtraError(
            f"CuPy is missing or broken ({error}); run `pip install '{package}[ctk]>=14'`"
        ) from error
