"""The HIP back end: the portable GPU kernels, run through CuPy's ROCm build."""

from tilewise.compute.backend import Backend
from tilewise.compute.cache import house_cupy_cache
from tilewise.errors import BackendUnavailableError

__all__ = ["open_backend"]


def open_backend(ordinal: int) -> Backend:
    """The back end of one AMD card; raises ``BackendUnavailableError``, saying what is missing."""
    advice = 'device "hip" is not usable: it needs CuPy\'s ROCm build'
    house_cupy_cache()
    try:
        import cupy
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(f"{advice} ({error})") from error
    if not cupy.cuda.runtime.is_hip:
        raise BackendUnavailableError(f"{advice}, and the installed one is for CUDA")
    from tilewise.compute.hip.device import HipBackend

    return HipBackend(ordinal)
