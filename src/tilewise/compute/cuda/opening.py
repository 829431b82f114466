"""Opening a card, and what can be asked of one by its name."""

from importlib import import_module
from math import prod
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.compute.backend import Backend
from tilewise.compute.cache import house_cupy_cache
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.selection import canonical_device, get_backend
from tilewise.errors import BackendUnavailableError, DeviceError, InvalidError, MissingExtraError
from tilewise.structure.axis import as_shape

if TYPE_CHECKING:
    from tilewise.compute.cuda.device import CudaBackend


def open_backend(ordinal: int) -> Backend:
    """The back end of one card; raises ``BackendUnavailableError``, saying what is missing."""
    try:
        driver.library()
        _require_cupy(ordinal)
        if float(nvrtc.version()) >= 13 and driver.needs_cuda_12(ordinal):
            raise BackendUnavailableError(
                "CUDA 13 is installed, which is too new for this card or its driver; run "
                "`pip uninstall cupy-cuda13x nvidia-cuda-nvrtc` and "
                "`pip install 'tilewise[cuda12]'`"
            )
        from tilewise.compute.cuda.device import CudaBackend

        return CudaBackend(ordinal)
    except (BackendUnavailableError, DeviceError) as error:
        kind = type(error) if isinstance(error, MissingExtraError) else BackendUnavailableError
        raise kind(f"CUDA is not usable: {error}") from error


def card_named(device: str) -> "CudaBackend":
    name = canonical_device(device)
    name = get_backend(name).device if name == "gpu" else name
    if name.partition(":")[0] != "cuda":
        raise InvalidError(f'this needs a CUDA device, as "cuda" or "cuda:1", not "{name}"')
    return cast("CudaBackend", get_backend(name))


def describe(device: str = "cuda") -> dict[str, Any]:
    """Facts about a card and its software, fit for JSON."""
    return card_named(device).describe()


def mem_info(device: str = "cuda") -> tuple[int, int]:
    """A card's free and total bytes. What the pools hold idle counts as free."""
    return card_named(device).memory_info()


def pinned(shape: Any, dtype: DTypeLike = np.float64, *, device: str = "cuda") -> NDArray[Any]:
    """An uninitialised NumPy array in page-locked memory, which the card copies directly.

    The memory is cached as usual, so the host reads it at full speed.
    """
    extents, element = as_shape(shape), plain_dtype(dtype)
    memory = card_named(device).pinned(prod(extents) * element.itemsize)
    return memory.view(element).reshape(extents)


def plain_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A type whose bytes mean the same on a card: a number, or a record of numbers."""
    try:
        element = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{dtype!r} is not a type: {error}") from error
    if element.hasobject or element.shape or not element.isnative or not element.itemsize:
        raise InvalidError(f"a card cannot hold elements of type {element}")
    return element


def _require_cupy(ordinal: int) -> None:
    house_cupy_cache()
    try:
        import_module("cupy")
    except (ImportError, OSError) as error:
        extra = "cuda12" if driver.needs_cuda_12(ordinal) else "cuda13"
        raise MissingExtraError(
            f"CuPy is missing or broken ({error}); run `pip install 'tilewise[{extra}]'`"
        ) from error
