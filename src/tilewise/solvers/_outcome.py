"""How solvers check their settings, and report that they did not converge."""

import math
from numbers import Integral, Real
from typing import Any

from tilewise.errors import Error, InvalidError


class ConvergenceError(Error):
    """A solver stopped short of its tolerance.

    Attributes:
        result: What the solver had reached.

    Examples:
        >>> try:
        ...     tw.solvers.cg(tw.asarray(np.diag([1.0, 2.0])), tw.ones(2), max_iterations=1)
        ... except tw.solvers.ConvergenceError as error:
        ...     print(error.result.converged)
        False
    """

    code = "NOT_CONVERGED"

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise InvalidError(f"callback must be a function, not {type(callback).__name__}")


def bound(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InvalidError(f"{name} must be a finite number, not negative, not {value!r}")
    return float(value)


def relative(tolerance: Any) -> float:
    if bound(tolerance, "tolerance") >= 1:
        raise InvalidError(f"tolerance is relative, and so must be under 1, not {tolerance!r}")
    return float(tolerance)
