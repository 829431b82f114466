"""The exponential of an operator, applied to a vector.

In a Krylov space, ``w(s) = V·exp(s·H)·e₁`` misses the equation ``w' = A·w`` by a known residual:
the last subdiagonal element times the last weight. Its size against ``w``, summed over the way, is
the estimate of the error. The modulus is summed, so that an oscillation cannot cancel.
"""

import cmath
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Complex, Real
from typing import Any, Generic, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.calls import guarded
from tilewise.errors import brief
from tilewise.solvers._arnoldi import arnoldi
from tilewise.solvers._outcome import ConvergenceError, check_callback, count, relative
from tilewise.solvers._ranks import decided
from tilewise.solvers._vector import Operator, V, Vector, as_function, combination, finite

_SAMPLES = 11  # of the residual, along one step
_SHORTER = 0.7  # a step that was too long is tried again at this share


@dataclass(frozen=True)
class Evolution(Generic[V]):
    """How far ``expm_multiply`` has come, as its callback is told.

    Attributes:
        x: The vector ``exp(t·A)·v``.
        t: The time that has been reached.
        error: An estimate of the relative error of ``x``.
        iterations: The number of products with ``A`` so far.

    Examples:
        >>> steps = []
        >>> x = tw.solvers.expm_multiply(tw.eye(2), tw.ones(2), t=0.5, callback=steps.append)
        >>> steps[-1].t
        0.5
    """

    x: V
    t: complex
    error: float
    iterations: int


@guarded
def expm_multiply(
    operator: Operator[V],
    v: V,
    t: complex = 1,
    *,
    tolerance: float = 1e-12,
    max_iterations: int = 10_000,
    max_subspace: int = 30,
    callback: Callable[[Evolution[V]], object] | None = None,
) -> V:
    """Return ``exp(t·A)·v`` for any operator ``A``, by a Krylov method.

    Args:
        operator: A function that returns ``A·x``, or ``A`` as an array with twice the axes of
            ``v``.
        v: An array or a tuple of arrays.
        t: A real or complex number.
        tolerance: The error allowed, relative to the result's norm. Rounding may set a higher one.
        max_iterations: The most products with ``A``. Falling short of ``t`` raises
            ``ConvergenceError``.
        max_subspace: The most vectors in the basis. If they do not reach ``t``, it takes several
            steps.
        callback: It gets an ``Evolution`` after each step.

    Examples:
        >>> H = tw.asarray([[0.0, 1.0], [1.0, 0.0]])
        >>> psi = tw.solvers.expm_multiply(H, tw.asarray([1.0, 0.0]), t=-np.log(2))
        >>> psi.to_numpy().round(6).tolist()
        [1.25, -0.75]
    """
    check_callback(callback)
    apply, x, t = as_function(operator, "the operator"), Vector.of(v, "v"), _time(t)
    limit, room = count(max_iterations, "max_iterations"), count(max_subspace, "max_subspace", 4)
    tolerance, x = relative(tolerance), x.as_precise_as(x)
    if not finite(x.norm, "v") or not t:
        return cast(V, combination([type(t)(1)], [x]).unwrapped())

    # The norm is kept apart as a logarithm, for it may leave the range of floats and come back.
    left, error, done, size = 1.0, 0.0, 0, math.log(x.norm)
    while left:
        step, basis = _next_step(apply, x, t, left, tolerance, min(room, limit - done))
        left, error, done = left - step.share, error + step.error, done + len(basis)
        size += step.growth
        if not left:
            x = result = _grown(step.weights, basis, size)
        else:
            x = combination(step.weights, basis)
            size += math.log(x.norm)
            if callback is None and done < limit:
                continue
            result = _grown([1 / x.norm], [x], size)
        reached: Evolution[V] = Evolution(result.unwrapped(), (1 - left) * t, error, done)
        if callback is not None:
            callback(reached)
        if left and done >= limit:
            raise ConvergenceError(
                f"expm_multiply did not converge in {done} iterations: it reached only "
                f"{1 - left:.3g} of t; raise max_iterations or the tolerance",
                reached,
            )
    return reached.x


class _Step(NamedTuple):
    """``exp(share·t·H)·e₁ = exp(growth)·weights``, and the weights have norm 1."""

    share: float
    weights: NDArray[Any]
    growth: float
    error: float


def _time(t: Any) -> complex:
    number = t.item() if isinstance(t, tw.Array | np.ndarray) and not t.ndim else t
    if not isinstance(number, Complex) or not cmath.isfinite(number):
        raise tw.InvalidError(f"t must be one finite number, not {brief(t)}")
    return float(number) if isinstance(number, Real) else complex(number)


def _grown(weights: Any, basis: list[Vector], size: float) -> Vector:
    if size >= min(math.log(np.finfo(part.dtype).max) for part in basis[0].parts):
        raise tw.InvalidError(
            f"exp(t·A)·v overflows: its norm is about 1e{size / math.log(10):.0f}"
        )
    return combination(math.exp(size) * np.asarray(weights), basis)


def _next_step(
    apply: Callable[[Vector], Vector],
    x: Vector,
    t: complex,
    left: float,
    tolerance: float,
    room: int,
) -> tuple[_Step, list[Vector]]:
    """All that is ``left`` of the way, or else as much as a full basis covers."""
    leading = 1.0  # the first term of the error's series, which tells when to look at the error
    for basis, matrix in arnoldi(apply, x, room):
        size, coupling = len(basis), float(matrix[-1, -1].real)
        leading *= abs(t) * left * coupling / size
        last = size == room or not coupling
        if last or leading <= 10 * max(tolerance, basis[0].epsilon) or size % 5 == 0:
            problem = matrix, t, left, tolerance, basis[0].epsilon, last
            if step := decided(basis[0].parts, _longest, *problem):
                return step, basis
    raise AssertionError("the last space always gives a step")


def _longest(
    matrix: NDArray[Any], t: complex, share: float, tolerance: float, epsilon: float, shorten: bool
) -> _Step | None:
    norm = abs(t) * float(np.linalg.norm(matrix, 1))
    if not math.isfinite(norm):
        raise tw.InvalidError("t times the operator overflows")
    # Under the last, a residual is no larger than the rounding of a product.
    rate = max(tolerance, epsilon * norm)
    while (
        step := _advance(t * matrix, share, norm)
    ).error > rate * share and share * norm > epsilon:
        if not shorten:
            return None
        share *= _SHORTER
    return step._replace(error=max(step.error, epsilon * (1 + share * norm)))


def _advance(matrix: NDArray[Any], share: float, norm: float) -> _Step:
    from scipy.linalg import expm

    square, coupling = matrix[:-1] * (share / _SAMPLES), abs(matrix[-1, -1])
    shift = 0.0
    if share * norm > 100 * _SAMPLES:  # or else the exponential stays well within the range
        shift = float(np.linalg.eigvals(square).real.max())
    propagator = expm(square - shift * np.eye(len(square)))
    weights, growth, residual = np.eye(len(square))[0], shift * _SAMPLES, 0.0
    for _ in range(_SAMPLES):
        weights = propagator @ weights
        length = math.hypot(*abs(weights).tolist())
        if not 0 < length < math.inf:
            return _Step(share, weights, 0.0, math.inf)
        weights, growth = weights / length, growth + math.log(length)
        residual += abs(weights[-1])
    return _Step(share, weights, growth, float(share * coupling * residual / _SAMPLES))
