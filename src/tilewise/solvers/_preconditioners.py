"""Approximations to ``(A - value)⁻¹`` for the eigensolvers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import tilewise as tw
from tilewise.solvers._noise import noise
from tilewise.solvers._vector import Vector, as_function, combination, divided, mapped

# Takes a residual, the real part of its value, and the least gap that it should divide by.
Preconditioner: TypeAlias = Callable[[Vector, float, float], Vector]


def from_arguments(diagonal: Any, function: Any, like: Vector) -> Preconditioner | None:
    if diagonal is not None and function is not None:
        raise tw.InvalidError("give a diagonal or a preconditioner, not both")
    if diagonal is not None:
        return _from_diagonal(Vector.of(diagonal, "the diagonal", like))
    if function is None:
        return None
    if not callable(function):
        raise tw.InvalidError("the preconditioner must be a function of a residual and a value")
    apply = as_function(function, "the preconditioner")
    return lambda residual, value, _: apply(residual, value)


def made_positive(
    given: Preconditioner, like: Sequence[Vector], value: float
) -> Preconditioner | None:
    """The absolute value of a user's function, if it multiplies element by element.

    Nothing shows whether another kind of function is positive definite.
    """
    a, b = noise(like, 1), noise(like, 2)
    one = mapped(lambda x, y: abs(x) * abs(y), given(a, value, 0.0), b)
    other = mapped(lambda x, y: abs(x) * abs(y), given(b, value, 0.0), a)
    if not combination([1, -1], [one, other]).norm < 100 * one.epsilon * one.norm:
        return None
    return lambda residual, value, floor: mapped(
        lambda x, y: np.sign(x) * abs(y), residual, given(residual, value - floor, 0.0)
    )


def _from_diagonal(diagonal: Vector) -> Preconditioner:
    """All gaps count as positive. With their signs, the search would be drawn to the root that is
    nearest to its value, wherever in the spectrum that lies."""

    def precondition(residual: Vector, value: float, floor: float) -> Vector:
        if all(part.dtype.kind != "c" for part in diagonal.parts):
            return mapped(lambda x, d: x / (abs(d - value) + floor), residual, diagonal)
        gaps = mapped(lambda d: abs(np.real(d) - value) + floor + 1j * np.imag(d), diagonal)
        return divided(residual, gaps)

    return precondition
