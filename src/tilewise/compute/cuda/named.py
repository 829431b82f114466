"""What can be asked of a card by its name."""

from math import prod
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.compute.selection import canonical_device, get_backend
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_shape

if TYPE_CHECKING:
    from tilewise.compute.cuda.device import CudaBackend


def card_named(device: str) -> "CudaBackend":
    name = canonical_device(device)
    name = get_backend(name).device if name == "gpu" else name
    if name.partition(":")[0] != "cuda":
        raise InvalidError(f'this needs a CUDA device, as "cuda" or "cuda:1", not "{name}"')
    return cast("CudaBackend", get_backend(name))


def describe(device: str = "cuda") -> dict[str, Any]:
    """Return a card's name, capability and sizes and its software's versions, fit for JSON.

    Args:
        device: The card, such as ``"cuda"`` or ``"cuda:1"``.

    Examples:
        >>> facts = tw.compute.cuda.describe()
    """
    return card_named(device).describe()


def mem_info(device: str = "cuda") -> tuple[int, int]:
    """Return a card's free and total bytes. What the pools hold idle counts as free.

    Args:
        device: The card, such as ``"cuda"`` or ``"cuda:1"``.

    Examples:
        >>> free, total = tw.compute.cuda.mem_info()
    """
    return card_named(device).memory_info()


def pinned(shape: Any, dtype: DTypeLike = np.float64, *, device: str = "cuda") -> NDArray[Any]:
    """Return an uninitialised NumPy array in page-locked memory, which a card copies directly.

    The memory is cached as usual, so the host reads it at full speed.

    Args:
        shape: The extent of each axis.
        dtype: A type of numbers or of records.
        device: The card, such as ``"cuda"`` or ``"cuda:1"``.

    Examples:
        >>> tw.compute.cuda.pinned((2, 3)).shape
        (2, 3)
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
