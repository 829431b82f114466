"""Linear systems, by conjugate gradients or by GMRES."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import mul
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.calls import guarded
from tilewise.solvers._arnoldi import arnoldi
from tilewise.solvers._outcome import ConvergenceError, bound, check_callback, count
from tilewise.solvers._ranks import decided
from tilewise.solvers._vector import Operator, V, Vector, as_function, combination, divided, finite


@dataclass(frozen=True)
class CGResult(Generic[V]):
    """What ``cg`` found.

    Attributes:
        x: The solution, in the form of ``b``.
        residual_norm: ``‖b - A·x‖``, measured anew at the end.
        iterations: The number of steps.
        converged: Whether the tolerance was met.

    Examples:
        >>> found = tw.solvers.cg(tw.eye(2), tw.ones(2))
        >>> found.converged, found.iterations
        (True, 1)
    """

    x: V
    residual_norm: float
    iterations: int
    converged: bool


class GMRESResult(CGResult[V]):
    """What ``gmres`` found, with the attributes of a ``CGResult``.

    Examples:
        >>> tw.solvers.gmres(tw.eye(2), tw.ones(2)).converged
        True
    """


_Result = TypeVar("_Result", bound=CGResult[Any])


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
    """Solve ``A·x = b`` by conjugate gradients, for a Hermitian positive definite ``A``.

    Args:
        operator: A function that returns ``A·x``, or ``A`` as an array with twice the axes of
            ``b``.
        b: The right-hand side, as an array or a tuple of arrays.
        x0: The first guess; by default zero.
        diagonal: The diagonal of ``A``, to precondition with.
        preconditioner: A positive definite operator near ``A⁻¹``, in place of ``diagonal``.
        tolerance: The solver stops once ``‖b - A·x‖ ≤ tolerance·‖b‖``.
        max_iterations: The most steps, each with one product.
        callback: It gets the number of each iteration, and the estimate of the residual's norm.
        strict: Whether a failure to converge raises ``ConvergenceError``, or only sets
            ``converged``.

    Examples:
        >>> A = tw.asarray([[2.0, 1.0], [1.0, 2.0]])
        >>> tw.solvers.cg(A, tw.asarray([3.0, 0.0])).x.to_numpy().round(6).tolist()
        [2.0, -1.0]
    """
    run = _Run(operator, b, x0, diagonal, preconditioner, tolerance, max_iterations, callback)
    while run.goes_on:
        # At unit size, no square of the residual leaves the range of floats.
        x, unit = run.x, run.norm
        start = combination([1 / unit], [run.residual])
        for step in conjugate_steps(run.apply, run.precondition, start):
            _positive(step.curvature, "the operator")
            x = combination([1.0, step.length * unit], [x, step.direction])
            if run.is_last(unit * step.residual.norm):
                break
        run.measure(x)
    return run.result(CGResult, "cg", strict)


@guarded
def gmres(
    operator: Operator[V],
    b: V,
    x0: V | None = None,
    *,
    diagonal: V | None = None,
    preconditioner: Operator[V] | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 1000,
    restart: int = 50,
    callback: Callable[[int, float], object] | None = None,
    strict: bool = True,
) -> GMRESResult[V]:
    """Solve ``A·x = b`` by restarted GMRES, for any operator ``A``.

    Args:
        operator: A function that returns ``A·x``, or ``A`` as an array with twice the axes of
            ``b``.
        b: The right-hand side, as an array or a tuple of arrays.
        x0: The first guess; by default zero.
        diagonal: The diagonal of ``A``, to precondition with.
        preconditioner: Any linear operator near ``A⁻¹``, in place of ``diagonal``.
        tolerance: The solver stops once ``‖b - A·x‖ ≤ tolerance·‖b‖``.
        max_iterations: The most steps over all restarts, each with one product.
        restart: The most vectors in the basis.
        callback: It gets the number of each iteration, and the estimate of the residual's norm.
        strict: Whether a failure to converge raises ``ConvergenceError``, or only sets
            ``converged``.

    Examples:
        >>> A = tw.asarray([[0.0, 1.0], [-2.0, 0.0]])
        >>> tw.solvers.gmres(A, tw.ones(2)).x.to_numpy().round(6).tolist()
        [-0.5, 1.0]
    """
    room = count(restart, "restart")
    run = _Run(operator, b, x0, diagonal, preconditioner, tolerance, max_iterations, callback)
    before = math.inf
    # A cycle that gained nothing would only be repeated.
    while run.goes_on and run.norm < before:
        before = run.norm
        # The least residual lies along the left null vector of the matrix, which starts with 1.
        null = [1.0]
        for space in arnoldi(lambda x: run.apply(run.precondition(x)), run.residual, room):
            *column, coupling = space.matrix[:, -1].tolist()
            null.append(-sum(map(mul, null, column)) / coupling if coupling else math.inf)
            if run.is_last(before / math.hypot(*map(abs, null))):
                break
        weights = decided(space.basis[0].parts, _least_squares, space.matrix)
        step = run.precondition(combination(weights, space.basis))
        del space
        run.measure(combination([1.0, before], [run.x, step]))
    hint = "; a larger restart or a preconditioner may help, unless the operator is singular"
    return run.result(GMRESResult, "gmres", strict, hint)


def _least_squares(matrix: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.linalg.lstsq(matrix, np.eye(len(matrix))[0], np.finfo(float).eps)[0])


class _Run:
    """A recurrence drifts from the true residual, so that is measured, and may restart it."""

    def __init__(
        self,
        operator: Any,
        b: Any,
        x0: Any,
        diagonal: Any,
        preconditioner: Any,
        tolerance: float,
        max_iterations: int,
        callback: Callable[[int, float], object] | None,
    ) -> None:
        check_callback(callback)
        self.apply, self._b = as_function(operator, "the operator"), Vector.of(b, "b").copy()
        self.precondition = _preconditioner(diagonal, preconditioner, self._b)
        self._limit, self._done, self._reported = count(max_iterations, "max_iterations"), 0, 0
        self._tolerance, self._callback = bound(tolerance, "tolerance"), callback
        self._goal = self._tolerance * finite(self._b.norm, "b")
        start = None if x0 is None else Vector.of(x0, "x0", self._b)
        if start and self._b.norm:
            self.measure(start.copy(), "the first residual")
        else:
            self.x, self.residual, self.norm = combination([0.0], [self._b]), self._b, self._b.norm

    @property
    def goes_on(self) -> bool:
        return self.norm > self._goal and self._done < self._limit

    def measure(self, x: Vector, what: str = "the result of the operator") -> None:
        self.x, self.residual = x, combination([1.0, -1.0], [self._b, self.apply(x)])
        self.norm = finite(self.residual.norm, what)
        self._report(self.norm)

    def is_last(self, estimate: float) -> bool:
        """Count an iteration, and say whether the residual should now be measured and reported."""
        self._done += 1
        if estimate <= max(self._goal, self.norm * self._b.epsilon) or self._done == self._limit:
            return True
        self._report(estimate)
        return False

    def _report(self, norm: float) -> None:
        if self._callback is not None and self._reported < self._done:
            self._callback(self._done, norm)
        self._reported = self._done

    def result(self, kind: type[_Result], name: str, strict: bool, hint: str = "") -> _Result:
        result = kind(self.x.unwrapped(), self.norm, self._done, self.norm <= self._goal)
        if strict and not result.converged:
            raise ConvergenceError(
                f"{name} did not converge in {self._done} iterations: the residual is "
                f"{self.norm / self._b.norm:.3g} of b, and the tolerance {self._tolerance:.3g}"
                + hint,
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
