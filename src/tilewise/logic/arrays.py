"""The types of the flat arrays, and checks that name the first item to fail them."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise import InvalidError, TooLargeError

Bytes: TypeAlias = NDArray[np.uint8]
Words: TypeAlias = NDArray[np.uint32]
Ints: TypeAlias = NDArray[np.int32]
Longs: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Shape: TypeAlias = tuple[int | None, ...]  # None stands for any extent

MAX_NODES = 1 << 25
NONE = 0xFFFFFFFF


def require(holds: NDArray[np.bool_], complaint: Callable[[int], str]) -> None:
    """Raise the complaint about the first row in which something does not hold."""
    if not holds.all():
        raise InvalidError(complaint(int(np.unravel_index(holds.argmin(), holds.shape)[0])))


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"{count} {what} are over the limit of {limit}")


def as_count(value: Any, name: str, least: int, most: int) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool) and not np.ndim(value)
    if not whole or not least <= value <= most:
        raise InvalidError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return operator.index(value)


def as_integers(
    values: ArrayLike, name: str, shape: Shape, least: int = 0, below: int = 1 << 32
) -> Longs:
    """A copy. A single number is repeated to fill the shape."""
    array = _shaped(values, name, shape, "iu", "integers")
    require(
        (array >= least) & (array < below),
        lambda row: f"{name}[{row}] is {array[row].tolist()}, outside {least} to {below - 1}",
    )
    return np.array(array, np.int64, order="C")


def as_words(values: ArrayLike, name: str, shape: Shape, least: int = 0) -> Words:
    return as_integers(values, name, shape, least).astype(np.uint32)


def as_floats(values: ArrayLike, name: str, shape: Shape, finite: bool = True) -> Floats:
    """A copy without negative zeros, so that numbers which compare equal have equal bits."""
    array = np.array(_shaped(values, name, shape, "iuf", "real numbers"), np.float64, order="C")
    if finite:
        require(np.isfinite(array), lambda row: f"{name}[{row}] is {array[row]}, not finite")
    array += 0.0
    return array


def as_levels(values: ArrayLike) -> Longs:
    """Level ``k`` is the nodes from ``levels[k]`` up to ``levels[k + 1]``."""
    levels = as_integers(values, "levels", (None,), below=1 << 63)
    if len(levels) < 2 or levels[0]:
        raise InvalidError("levels must begin with 0 and end with the number of nodes")
    require(
        np.diff(levels) >= 0,
        lambda k: f"levels[{k + 1}] is {levels[k + 1]}, less than the {levels[k]} before it",
    )
    at_most(int(levels[-1]), MAX_NODES, "nodes")
    return levels


def level_starts(levels: Longs) -> Longs:
    """For each node, the first node of its level."""
    return np.repeat(levels[:-1], np.diff(levels))


def _shaped(values: ArrayLike, name: str, shape: Shape, kinds: str, noun: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidError(f"{name} must be an array of {noun}: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        raise InvalidError(f"{name} must hold {noun}, not {array.dtype}")
    if array.shape == (0,) and shape and not shape[0]:
        return np.zeros([extent or 0 for extent in shape], np.int64)
    if not array.ndim and None not in shape:
        return np.broadcast_to(array, [extent or 0 for extent in shape])
    if array.ndim != len(shape) or any(
        wanted not in (None, extent) for wanted, extent in zip(shape, array.shape, strict=True)
    ):
        expected = str(shape).replace("None", "any")
        raise InvalidError(f"{name} must have the shape {expected}, not {array.shape}")
    return array
