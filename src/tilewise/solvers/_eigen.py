"""A few eigenvalues at one end of an operator's spectrum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.calls import guarded
from tilewise.solvers._accuracy import Accuracy
from tilewise.solvers._lanczos import lanczos
from tilewise.solvers._missed import Probe, by_magnitude
from tilewise.solvers._noise import noise
from tilewise.solvers._outcome import ConvergenceError, check_callback, count, relative
from tilewise.solvers._preconditioners import Preconditioner, from_arguments
from tilewise.solvers._search import iterations
from tilewise.solvers._subspace import Problem, Subspace
from tilewise.solvers._vector import Operator, V, Vector, as_function, finite

Callback: TypeAlias = Callable[[int, NDArray[Any], NDArray[np.float64]], object]

_ITERATIONS = 1000
_ORDERS: dict[str, Callable[[Any], Any]] = {
    "LM": by_magnitude,
    "LR": lambda value: -value.real,
    "SR": lambda value: value.real,
}


@dataclass(frozen=True)
class DavidsonResult(Generic[V]):
    """What ``davidson`` or ``eigs`` found.

    Attributes:
        values: The eigenvalues, the most wanted first.
        vectors: Their right eigenvectors, each of norm 1.
        residual_norms: ``‖A·x - value·x‖`` for each.
        iterations: The number of steps, without the search for missed roots.
        converged: Whether every root met the tolerance.

    Examples:
        >>> found = tw.solvers.davidson(tw.asarray(np.diag([1.0, 2.0])), tw.ones(2))
        >>> abs(found.vectors[0].to_numpy()).round(6).tolist()
        [1.0, 0.0]
    """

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
    max_iterations: int = _ITERATIONS,
    max_subspace: int | None = None,
    explore: bool = True,
    callback: Callback | None = None,
    strict: bool = True,
) -> DavidsonResult[V]:
    """Find the eigenvalues of least real part and their vectors, by Davidson's method.

    Args:
        operator: A function that returns ``A·x``, or ``A`` as an array with twice the axes of a
            guess.
        guesses: One vector, or a list of which at least ``roots`` are independent. A vector is an
            array or a tuple of arrays.
        roots: How many eigenvalues to find; by default as many as there are guesses.
        hermitian: Whether the operator is Hermitian.
        diagonal: The diagonal of ``A``, to precondition with.
        preconditioner: In place of ``diagonal``, a function of a residual and the real part of its
            value, which returns about ``(A - value)⁻¹·residual``.
        tolerance: A root has converged when ``‖A·x - value·x‖ ≤ tolerance·|value|``. The width of
            the spectrum stands in for ``|value|`` if it is smaller.
        max_iterations: The most steps, each with a product for every root that has not converged.
        max_subspace: The most vectors in the basis, each held with its product. By default it is
            ``16 + 8·roots``.
        explore: Whether to check, from a random vector with the rule and symmetry of the guesses,
            that no lower root was missed. Otherwise the roots are those that the guesses lead to.
        callback: It gets the number of each iteration, its values, and their residuals' norms.
        strict: Whether a failure to converge raises ``ConvergenceError``, or only sets
            ``converged``.

    Examples:
        >>> H = tw.asarray([[2.0, 1.0], [1.0, 2.0]])
        >>> tw.solvers.davidson(H, tw.ones(2)).values.round(6).tolist()
        [1.0]
    """
    starts, accuracy = _guesses(guesses), Accuracy(relative(tolerance))
    problem = Problem(as_function(operator, "the operator"), hermitian, _ORDERS["SR"], accuracy)
    wanted = len(starts) if roots is None else count(roots, "roots")
    precondition = from_arguments(diagonal, preconditioner, starts[0])
    run = _Run("davidson", problem, wanted, max_iterations, max_subspace, callback, precondition)
    return run.solve(starts, explore, strict, users_function=preconditioner is not None)


@guarded
def eigs(
    operator: Operator[V],
    guesses: list[V] | V,
    roots: int = 1,
    which: str = "LM",
    *,
    tolerance: float = 1e-10,
    max_iterations: int = _ITERATIONS,
    max_subspace: int | None = None,
    explore: bool = True,
    callback: Callback | None = None,
    strict: bool = True,
) -> DavidsonResult[V]:
    """Find the eigenvalues at one end of any operator's spectrum, and their right vectors.

    Args:
        operator: A function that returns ``A·x``, or ``A`` as an array with twice the axes of a
            guess.
        guesses: A vector, or a list of them. One is enough for any number of roots.
        roots: How many eigenvalues to find.
        which: ``"LM"`` for the largest magnitudes, ``"LR"`` for the largest real parts, or ``"SR"``
            for the smallest real parts.
        tolerance: The relative residual at which a root has converged, as in ``davidson``.
        max_iterations: The most steps, as in ``davidson``.
        max_subspace: The most vectors in the basis, as in ``davidson``.
        explore: Whether to check that no better root was missed, as in ``davidson``.
        callback: It gets the number of each iteration, its values, and their residuals' norms.
        strict: Whether a failure to converge raises ``ConvergenceError``, or only sets
            ``converged``.

    Examples:
        >>> T = tw.asarray([[1.0, 2.0], [0.0, -3.0]])
        >>> tw.solvers.eigs(T, tw.ones(2)).values.round(6).tolist()
        [-3.0]
    """
    if not isinstance(which, str) or which not in _ORDERS:
        raise tw.InvalidError(f'which is "LM", "LR" or "SR", not {which!r}')
    starts, accuracy = _guesses(guesses), Accuracy(relative(tolerance))
    problem = Problem(as_function(operator, "the operator"), False, _ORDERS[which], accuracy)
    run = _Run("eigs", problem, count(roots, "roots"), max_iterations, max_subspace, callback)
    return run.solve(starts, explore, strict, fills=True)


def _guesses(given: Any) -> list[Vector]:
    listed = given if isinstance(given, list) else [given]
    if not listed:
        raise tw.InvalidError("an eigensolver needs at least one guess")
    first = Vector.of(listed[0], "a guess")
    return [Vector.of(guess, "a guess", first) for guess in listed]


class _Run:
    """One call of an eigensolver: it converges, looks for a missed root, and if need be goes on."""

    def __init__(
        self,
        name: str,
        problem: Problem,
        wanted: int,
        max_iterations: int,
        max_subspace: int | None,
        callback: Callback | None,
        precondition: Preconditioner | None = None,
    ) -> None:
        check_callback(callback)
        self._name, self._problem, self._wanted = name, problem, wanted
        self._limit, self._room = count(max_iterations, "max_iterations"), 16 + 8 * wanted
        if max_subspace is not None:
            self._room = count(max_subspace, "max_subspace", 2 * (wanted + (not problem.hermitian)))
        self._callback, self._precondition, self._done = callback, precondition, 0

    def solve(
        self,
        guesses: list[Vector],
        explore: bool,
        strict: bool,
        users_function: bool = False,
        fills: bool = False,
    ) -> DavidsonResult[Any]:
        result, span = self._converged(guesses, fills)
        budget = max(self._limit, _ITERATIONS) if strict else self._limit
        probe = Probe(self._problem, guesses, self._precondition, users_function, budget)
        reason, slack = "", 1.0
        while explore and result.converged:
            last = result.values.tolist()[-1]
            better = probe.better(span, last, slack)
            if better == []:
                break
            if better is None or self._done == self._limit:
                result = replace(result, converged=False)
                reason = "its residuals are small, but there may be a better root than it has "
                reason += "found; explore=False accepts those that the guesses lead to"
                break
            before = sum(map(self._problem.order, result.values.tolist()))
            result, span = self._converged([*span, *better])
            gain = before - sum(map(self._problem.order, result.values.tolist()))
            if gain < slack * self._problem.accuracy.margin(last) / 2:
                slack *= 10  # an ill-conditioned root, met twice with different errors
        if strict and not result.converged:
            raise ConvergenceError(
                f"{self._name} did not converge in {result.iterations} iterations: "
                + (reason or self._shortfall(result)),
                result,
            )
        return result

    def _converged(
        self, starts: Sequence[Vector], fills: bool = False
    ) -> tuple[DavidsonResult[Any], list[Vector]]:
        """The roots that these vectors lead to, and an orthonormal basis of their span."""
        problem, wanted = self._problem, self._wanted
        plain = problem.hermitian and not self._precondition and len(starts) == wanted == 1
        if plain and finite(starts[0].norm, "a guess"):
            for estimate in lanczos(problem.apply, starts[0], self._room, problem.accuracy):
                goal = problem.accuracy.goal(estimate.value)
                if self._is_last([estimate.value], [estimate.residual], estimate.residual <= goal):
                    break
            (vector, norm), value = estimate.normalised(), estimate.value
            starts = [vector]
            if norm <= goal or self._done == self._limit:
                return self._result([value], starts, [norm], norm <= goal), starts
            del estimate  # and its basis

        space = self._first_space(starts, fills)
        for progress in iterations(problem, space, wanted, self._room, self._precondition):
            if self._is_last(progress.values, progress.norms, progress.converged):
                break
        # An iteration that could add nothing may still have shrunk the space.
        ritz = progress.ritz if len(progress.ritz.values) == len(space) else space.ritz()
        span = vectors = [space.vector(ritz.column(n)) for n in range(wanted)]
        if progress.converged and not problem.hermitian:
            span = space.spanning(ritz.columns[:, : len(progress.values)])
        return self._result(progress.values, vectors, progress.norms, progress.converged), span

    def _first_space(self, starts: Sequence[Vector], fills: bool) -> Subspace:
        space = Subspace(self._problem)
        for start in starts:
            space.extend(start, "a guess")
        while fills and 0 < len(space) < self._wanted:
            what = "the result of the operator"
            grown = space.extend(space.products[-1], what)
            if not grown and not space.extend(noise(starts, 1000 + len(space)), what):
                raise tw.InvalidError(
                    f"there are no {self._wanted} roots: vectors like the guesses span only "
                    f"{len(space)} dimensions"
                )
        if len(space) < self._wanted:
            raise tw.InvalidError(
                "a guess must not be zero or empty"
                if fills
                else f"{self._wanted} roots need as many independent guesses, but there are "
                f"{len(space)}"
            )
        return space

    def _is_last(self, values: Sequence[complex], norms: list[float], converged: bool) -> bool:
        """Count and report an iteration."""
        self._done += 1
        if self._callback is not None:
            self._callback(self._done, self._values(values), np.array(norms[: self._wanted]))
        return converged or self._done == self._limit

    def _values(self, values: Sequence[complex]) -> NDArray[Any]:
        array = np.array(values[: self._wanted])
        return array if array.imag.any() else array.real.copy()

    def _result(
        self, values: Sequence[complex], vectors: list[Vector], norms: list[float], converged: bool
    ) -> DavidsonResult[Any]:
        unwrapped, residuals = [v.unwrapped() for v in vectors], np.array(norms[: self._wanted])
        return DavidsonResult(self._values(values), unwrapped, residuals, self._done, converged)

    def _shortfall(self, result: DavidsonResult[Any]) -> str:
        goals = map(self._problem.accuracy.goal, result.values.tolist())
        norm, goal = max(zip(result.residual_norms, goals, strict=True), key=lambda x: x[0] - x[1])
        hint = "; if the operator is not Hermitian, say hermitian=False"
        return f"a residual is {norm:.3g}, where the tolerance allows {goal:.3g}" + (
            hint if self._problem.hermitian else ""
        )
