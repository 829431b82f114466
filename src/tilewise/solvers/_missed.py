"""The search for a better root than those that have converged.

A small residual shows that a value is a root, and not that it is the lowest: the guesses may be
orthogonal to that, or a preconditioner may have led elsewhere. A random vector has a part along
every root. So one is followed, orthogonal to the roots found, until it shows a better root or is
seen to have had less of any such root than chance allows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tilewise.solvers._basis import deflated
from tilewise.solvers._linear import conjugate_steps
from tilewise.solvers._noise import noise, typical_element
from tilewise.solvers._preconditioners import Preconditioner, made_positive
from tilewise.solvers._search import iterations
from tilewise.solvers._subspace import Problem, Subspace
from tilewise.solvers._vector import Vector, combination, finite

# About the chance of missing a root that is barely better. It falls fast for those farther off.
_CHANCE = 1e-3
# Gaps of a diagonal count as at least this share of the value's scale.
_LEAST_GAP = 1e-3
# Powers of the operator serve while each shrinks the vector by this factor, against the last root.
_POWER_RATE = 0.9
_LEAST_ROOM = 24


def by_magnitude(value: complex) -> float:
    return -abs(value)


@dataclass
class Probe:
    """``budget`` is the number of iterations left, for all calls together."""

    problem: Problem
    guesses: Sequence[Vector]
    precondition: Preconditioner | None
    users_function: bool  # whether the preconditioner is one, and so may not be positive
    budget: int
    calls: int = 0

    def better(self, found: list[Vector], value: complex, slack: float) -> list[Vector] | None:
        """Vectors that lead to a root better than ``value``, by ``slack`` times the margin, outside
        the span of ``found``. The list is empty if there is none; None if the budget ran out."""
        accuracy, self.calls = self.problem.accuracy, self.calls + 1
        start = noise(self.guesses, 2 + self.calls).as_precise_as(found[0])
        start = combination([1 / start.norm], [start])
        product = self.problem.apply(start)
        mean = finite(start.inner(product), "the result of the operator")
        spread = combination([1.0, -mean], [product, start]).norm
        accuracy.observe(accuracy.epsilon, abs(mean), max(spread, abs(mean - value)))
        if accuracy.width <= accuracy.rounding:
            return []  # a multiple of the identity
        floor = max(
            _LEAST_GAP * accuracy.scale(value), math.sqrt(accuracy.epsilon) * accuracy.width
        )
        precondition = self.precondition
        if precondition and self.users_function:
            # Far below the roots it only scales, and projects on the space that it allows.
            start = precondition(start, value.real - math.e * accuracy.width, 0.0)
            start = start.as_precise_as(found[0])
            norm = finite(start.norm, "the result of the preconditioner")
            start = combination([1 / (norm or 1.0)], [start])
            precondition = made_positive(precondition, self.guesses, value.real - floor)
        negligible, start = _CHANCE * typical_element(start), deflated(start, found)
        if start.norm <= max(negligible, 16 * start.epsilon):
            return []
        bar = self.problem.order(value) - slack * accuracy.margin(value)
        search = self._by_inertia if self.problem.hermitian else self._by_next_root
        return search(found, start, bar, negligible, precondition, floor)

    def _by_inertia(
        self,
        found: list[Vector],
        start: Vector,
        bar: float,
        negligible: float,
        precondition: Preconditioner | None,
        floor: float,
    ) -> list[Vector] | None:
        """Conjugate gradients on ``A - bar``. While all curvatures are positive, the residual's
        part along a root under the bar only grows, with any positive definite preconditioner."""
        width = self.problem.accuracy.width

        def shifted(x: Vector) -> Vector:
            product = combination([1 / width, -bar / width], [self.problem.apply(x), x])
            return deflated(product, found)

        def eased(residual: Vector) -> Vector:
            if precondition is None:
                return residual
            z = precondition(residual, bar, floor)
            if not sizes:
                sizes.append(finite(z.norm, "the result of the preconditioner"))
            return deflated(combination([1 / sizes[0]], [z]), found)

        sizes: list[float] = []
        for step in islice(conjugate_steps(shifted, eased, start), self.budget):
            self.budget -= 1
            if step.curvature <= 0:
                return [step.direction]
            if step.residual.norm <= negligible:
                return []
        return None

    def _by_next_root(
        self,
        found: list[Vector],
        start: Vector,
        bar: float,
        negligible: float,
        precondition: Preconditioner | None,
        floor: float,
    ) -> list[Vector] | None:
        """Converge the best of the other roots, until its residual leaves no room for a part along
        one that is better than the bar."""
        problem = self.problem
        if problem.order is by_magnitude:
            if bar >= -problem.accuracy.rounding:
                bar = -problem.accuracy.rounding
            # The part along a larger root only grows. This spares telling apart a ring of smaller
            # roots, which takes long.
            while self.budget:
                self.budget, before = self.budget - 1, start.norm
                product = deflated(problem.apply(start), found)
                start = combination([1 / bar], [product])
                if start.norm <= negligible:
                    return []
                if not start.norm < _POWER_RATE * before:
                    break
        space, room = Subspace(problem, found), _LEAST_ROOM
        if not space.extend(start, "the result of the operator"):
            return []
        for progress in islice(iterations(problem, space, 1, room, precondition), self.budget):
            self.budget -= 1
            distance = problem.order(progress.values[0]) - bar
            if progress.converged and distance < 0:
                return space.spanning(progress.ritz.columns[:, : len(progress.values)])
            if progress.converged or progress.norms[0] <= negligible * distance:
                return []
        return None
