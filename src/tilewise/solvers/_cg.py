"""Preconditioned conjugate gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import tilewise as tw
from tilewise.arrays.calls import guarded
from tilewise.solvers._outcome import ConvergenceError, bound, check_callback, count
from tilewise.solvers._vector import Operator, V, Vector, as_function, combination, divided, finite


@dataclass(frozen=True)
class CGResult(Generic[V]):
    """What :func:`cg` found. ``residual_norm`` is ``‖b - A·x‖``, measured anew at the end."""

    x: V
    residual_norm: float
    iterations: int
    converged: bool


@guarded
def cg(
    operator: Operator[V],
    b: V,
    x0: V | None = None,
    *,
    diagonal: V | None = None,
    preconditioner: Operator[V] | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 1000,
    callback: Callable[[int, float], object] | None = None,
    strict: bool = True,
) -> CGResult[V]:
    """Solve ``A·x = b`` for a Hermitian positive definite ``A``, to ``‖b - A·x‖ ≤ tolerance·‖b‖``.

    Parameters
    ----------
    operator
        A function that returns ``A·x``, or ``A`` as an array with twice the indices of ``b``.
    diagonal, preconditioner
        The diagonal of ``A``, to divide by; or an operator near ``A⁻¹``, positive definite too.
    callback
        Gets the number of each iteration, and its estimate of the residual's norm.
    strict
        Whether not converging raises :class:`ConvergenceError`, or only sets ``converged``.
    """
    check_callback(callback)
    apply, right = as_function(operator, "the operator"), Vector.of(b, "b").copy()
    precondition = _preconditioner(diagonal, preconditioner, right)
    limit, scale = count(max_iterations, "max_iterations"), finite(right.norm, "b")
    goal = bound(tolerance, "tolerance") * scale
    start = None if x0 is None else Vector.of(x0, "x0", right)
    x = start.copy() if start and scale else combination([0.0], [right])
    residual = combination([1.0, -1.0], [right, apply(x)]) if start and scale else right
    norm, iteration = finite(residual.norm, "the first residual"), 0

    # The recurrence drifts from the true residual, so that is measured, and may restart the loop.
    while norm > goal and iteration < limit:
        # At unit size, no square of the residual leaves the range of floats.
        unit = norm
        for step in conjugate_steps(apply, precondition, combination([1 / norm], [residual])):
            _positive(step.curvature, "the operator")
            x = combination([1.0, step.length * unit], [x, step.direction])
            norm, iteration = unit * step.residual.norm, iteration + 1
            if callback is not None:
                callback(iteration, norm)
            if norm <= max(goal, unit * right.epsilon) or iteration == limit:
                break
        residual = combination([1.0, -1.0], [right, apply(x)])
        norm = finite(residual.norm, "the result of the operator")

    result: CGResult[V] = CGResult(x.unwrapped(), norm, iteration, norm <= goal)
    if strict and not result.converged:
        raise ConvergenceError(
            f"cg did not converge in {iteration} iterations: the residual is {norm / scale:.3g} "
            f"of b, and the tolerance {tolerance:.3g}",
            result,
        )
    return result


class Step(NamedTuple):
    direction: Vector
    curvature: float  # direction·A·direction; unless it is positive, no step may follow
    length: float
    residual: Vector


def conjugate_steps(
    apply: Callable[[Vector], Vector], precondition: Callable[[Vector], Vector], residual: Vector
) -> Iterator[Step]:
    """The recurrence, with one product for each step."""
    direction, previous = None, 1.0
    while True:
        z = precondition(residual)
        size = _positive(residual.inner(z), "the preconditioner")
        direction = combination([1, size / previous], [z, direction]) if direction else z
        product, previous = apply(direction), size
        curvature = finite(direction.inner(product), "the result of the operator").real
        length = size / curvature if curvature > 0 else 0.0
        residual = combination([1.0, -length], [residual, product])
        yield Step(direction, curvature, length, residual)


def _preconditioner(diagonal: Any, operator: Any, like: Vector) -> Callable[[Vector], Vector]:
    if diagonal is not None and operator is not None:
        raise tw.InvalidError("give a diagonal or a preconditioner, not both")
    if diagonal is not None:
        divisor = Vector.of(diagonal, "the diagonal", like)
        return lambda residual: divided(residual, divisor)
    if operator is None:
        return lambda residual: residual
    apply = as_function(operator, "the preconditioner")
    return lambda residual: apply(residual).copy()  # the user may write to that array again


def _positive(value: complex, what: str) -> float:
    if finite(value, f"the result of {what}").real <= 0:
        raise tw.InvalidError(
            f"{what} is not positive definite: x·Ax is {value.real:.3g} for one vector x"
        )
    return value.real
