"""Checks of the arguments that the shaping functions share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.arrays.array import Array
from tilewise.errors import InvalidError
from tilewise.passes.legs import DROPPING_A_RULE
from tilewise.runtime.tensor import is_differentiated
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.axis import as_integer


class BadIndexError(InvalidError, IndexError):
    """An ``IndexError`` too, as NumPy raises."""


def require_array(value: Any, function: str) -> Array:
    if not isinstance(value, Array):
        raise InvalidError(
            f"{function} takes tilewise arrays, not {type(value).__name__}; see tw.asarray"
        )
    return value


def check_devices(arrays: Sequence[Array]) -> None:
    for position, array in enumerate(arrays[1:], 1):
        if array.device != arrays[0].device:
            raise InvalidError(
                f"array {position} is on {array.device}, but array 0 is on {arrays[0].device}; "
                "move one of them with to_device"
            )


def axis_number(axis: Any, ndim: int) -> int:
    """A negative number counts from the end."""
    number = as_integer(axis, "an axis")
    if not -ndim <= number < ndim:
        raise BadIndexError(f"axis {number} is out of range for an array of {ndim} axes")
    return number % ndim


def axis_numbers(axes: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, all different."""
    if type(axes) is int and -ndim <= axes < ndim:
        return (axes % ndim,)
    numbers = tuple(
        [
            axis if type(axis) is int and 0 <= axis < ndim else axis_number(axis, ndim)
            for axis in (axes if type(axes) is tuple or np.iterable(axes) else [axes])
        ]
    )
    if len(set(numbers)) < len(numbers):
        raise InvalidError(f"an axis stands twice in {numbers}")
    return numbers


def refuse_fermions(a: Array, what: str) -> None:
    if a._structure.is_graded:
        raise InvalidError(f"{what} has no meaning for a fermionic array; {DROPPING_A_RULE}")


def compressed(a: Array) -> Compressed | None:
    """The array's storage, if it holds single entries."""
    return own if isinstance(own := a._storage, Compressed) else None


def by_entries(a: Array) -> Compressed | None:
    """As ``compressed``, unless ``tw.grad`` follows the array and needs statements."""
    return own if (own := compressed(a)) and not is_differentiated(own) else None


def sortable_entries(a: Array) -> Compressed | None:
    """As ``compressed``, if the entries can be put in order without the zeros between them."""
    return own if (own := compressed(a)) and a.size and a.dtype.kind != "c" else None
