"""Davidson's method for the lowest eigenvalues of an operator, Hermitian or not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.calls import guarded
from tilewise.solvers._lanczos import lanczos
from tilewise.solvers._outcome import ConvergenceError, bound, check_callback, count
from tilewise.solvers._subspace import Ritz, Subspace
from tilewise.solvers._vector import Operator, V, Vector, as_function, divided, finite


@dataclass(frozen=True)
class DavidsonResult(Generic[V]):
    """What :func:`davidson` found: values by rising real part, and right vectors of norm 1."""

    values: NDArray[Any]
    vectors: list[V]
    residual_norms: NDArray[np.float64]
    iterations: int
    converged: bool


@guarded
def davidson(
    operator: Operator[V],
    guesses: list[V] | V,
    roots: int | None = None,
    *,
    hermitian: bool = True,
    diagonal: V | None = None,
    preconditioner: Callable[[V, float], V] | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 100,
    max_subspace: int | None = None,
    callback: Callable[[int, NDArray[Any], NDArray[np.float64]], object] | None = None,
    strict: bool = True,
) -> DavidsonResult[V]:
    """The ``roots`` eigenvalues of least real part, each to ``‖A·x - value·x‖ ≤ tolerance``.

    Parameters
    ----------
    operator
        A function that returns ``A·x``, or ``A`` as an array with twice the indices of a guess.
    guesses
        A list of vectors, at least ``roots`` of them independent; or one vector.
    roots
        By default, as many as there are guesses.
    diagonal, preconditioner
        The diagonal of ``A``; or a function of a residual and the real part of its value, which
        returns about ``(A - value)⁻¹·residual``.
    max_subspace
        The most vectors in the basis, each held with its product. By default ``16 + 8·roots``.
    callback
        Gets the number of each iteration, its values, and the norms of their residuals.
    strict
        Whether not converging raises :class:`ConvergenceError`, or only sets ``converged``.
    """
    check_callback(callback)
    starts = _guesses(guesses)
    wanted = len(starts) if roots is None else count(roots, "roots")
    goal, limit = bound(tolerance, "tolerance"), count(max_iterations, "max_iterations")
    room = 16 + 8 * wanted
    if max_subspace is not None:
        room = count(max_subspace, "max_subspace", 2 * (wanted + (not hermitian)))
    precondition = _preconditioner(diagonal, preconditioner, starts[0])
    apply, done = as_function(operator, "the operator"), 0

    plain = hermitian and not precondition and len(starts) == wanted == 1
    if plain and finite(starts[0].norm, "a guess"):
        for done, estimate in enumerate(lanczos(apply, starts[0], room), 1):
            if callback is not None:
                callback(done, np.array([estimate.value]), np.array([estimate.residual]))
            if estimate.residual <= goal or done == limit:
                break
        vector, norm = estimate.normalised()
        if norm <= goal or done == limit:
            value, norms = np.array([estimate.value]), np.array([norm])
            found = DavidsonResult(value, [vector.unwrapped()], norms, done, norm <= goal)
            return _checked(found, goal, hermitian) if strict else found
        starts = [vector]
        del estimate  # and its basis

    space = Subspace(apply, hermitian)
    for start in starts:
        space.extend(start, "a guess")
    if len(space) < wanted:
        raise tw.InvalidError(
            f"{wanted} roots need as many independent guesses, but there are {len(space)}"
        )

    for iteration in range(done + 1, limit + 1):
        ritz = space.ritz(goal / 10)
        followed = int(ritz.partners[:wanted].max()) + 1  # a complex pair stays whole
        residuals = [space.residual(ritz, n) for n in range(followed)]
        norms = np.array([residual.norm for residual in residuals])
        partners = ritz.partners[:followed]
        norms = np.where(partners == np.arange(followed), norms, np.hypot(norms, norms[partners]))
        if callback is not None:
            callback(iteration, _values(ritz, wanted), norms[:wanted].copy())
        pending = np.flatnonzero(~(norms <= goal)).tolist()
        if not pending or iteration == limit:
            break
        values = ritz.values.real.tolist()
        if len(space) + len(pending) > room:
            space.collapse(ritz.columns[:, : max(followed, min(room // 3, room - len(pending)))])
            ritz = space.ritz(goal / 10)
        size = len(space)
        for n in pending:
            # An exact preconditioner only gives the Ritz vector back.
            if not precondition or not space.extend(
                precondition(residuals[n], values[n]), "the result of the preconditioner"
            ):
                space.extend(residuals[n], "the result of the operator")
        if len(space) == size:
            break

    vectors = [space.vector(_column(ritz, n)).unwrapped() for n in range(wanted)]
    result = DavidsonResult(_values(ritz, wanted), vectors, norms[:wanted], iteration, not pending)
    return _checked(result, goal, hermitian) if strict else result


def _checked(result: DavidsonResult[V], goal: float, hermitian: bool) -> DavidsonResult[V]:
    if not result.converged:
        hint = "; if the operator is not Hermitian, say hermitian=False" if hermitian else ""
        raise ConvergenceError(
            f"davidson did not converge in {result.iterations} iterations: the largest residual "
            f"is {result.residual_norms.max():.3g}, and the tolerance {goal:.3g}{hint}",
            result,
        )
    return result


def _guesses(given: Any) -> Sequence[Vector]:
    listed = given if isinstance(given, list) else [given]
    if not listed:
        raise tw.InvalidError("davidson needs at least one guess")
    first = Vector.of(listed[0], "a guess")
    return [Vector.of(guess, "a guess", first) for guess in listed]


def _preconditioner(
    diagonal: Any, function: Any, like: Vector
) -> Callable[[Vector, float], Vector] | None:
    if diagonal is None:
        if function is not None and not callable(function):
            raise tw.InvalidError("the preconditioner must be a function of a residual and a value")
        return None if function is None else as_function(function, "the preconditioner")
    if function is not None:
        raise tw.InvalidError("give a diagonal or a preconditioner, not both")
    divisor, floor = Vector.of(diagonal, "the diagonal", like), math.sqrt(like.epsilon)
    return lambda residual, value: divided(residual, divisor, value, floor * (abs(value) or 1.0))


def _values(ritz: Ritz, wanted: int) -> NDArray[Any]:
    values = ritz.values[:wanted]
    return np.array(values if values.imag.any() else values.real)


def _column(ritz: Ritz, n: int) -> NDArray[Any]:
    """The weights of the basis in a Ritz vector, which for one of a pair are complex."""
    first, second = sorted((n, int(ritz.partners[n])))
    if first == second:
        return ritz.columns[:, n]
    return np.asarray(ritz.columns[:, [first, second]] @ [1, 1j if n == first else -1j])
