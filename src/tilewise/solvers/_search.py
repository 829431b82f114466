"""Davidson's iteration. With no preconditioner, it is Arnoldi's with thick restarts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.solvers._preconditioners import Preconditioner
from tilewise.solvers._subspace import Problem, Ritz, Subspace

# No gap of a diagonal counts as smaller than this share of the residual, for the value that it is
# measured from is not known any better.
_LEAST_GAP = 0.1
_OBLIQUE = 16


class Progress(NamedTuple):
    """The wanted Ritz pairs, and one more if the last has a complex partner."""

    ritz: Ritz
    values: list[complex]
    norms: list[float]
    converged: bool


def iterations(
    problem: Problem, space: Subspace, wanted: int, room: int, precondition: Preconditioner | None
) -> Iterator[Progress]:
    """They go on until all roots have converged, or the space can grow no more."""
    accuracy = problem.accuracy
    while True:
        ritz = space.ritz()
        followed = int(ritz.partners[:wanted].max()) + 1
        values, partners = ritz.values[:followed].tolist(), ritz.partners[:followed].tolist()
        residuals = [space.residual(ritz, n) for n in range(followed)]
        norms = [math.hypot(*(residuals[m].norm for m in {n, p})) for n, p in enumerate(partners)]
        accuracy.observe(accuracy.epsilon, 0.0, max(norms))
        pending = [n for n in range(followed) if not norms[n] <= accuracy.goal(values[n])]
        yield Progress(ritz, values, norms, not pending)
        if pending and len(space) + len(pending) > room:
            kept = max(followed, min(room // 3, room - len(pending)))
            kept -= int(ritz.partners[kept - 1]) == kept  # a complex pair stays whole
            space.collapse(ritz.columns[:, :kept])
        size = len(space)
        for n in pending:
            # An exact preconditioner only gives the Ritz vector back.
            if not precondition or not space.extend(
                precondition(residuals[n], values[n].real, _LEAST_GAP * norms[n]),
                "the result of the preconditioner",
            ):
                space.extend(residuals[n], "the result of the operator")
        if len(space) == size:
            # What is left lies within the space: rounding, which oblique vectors magnify.
            floor = _OBLIQUE * accuracy.rounding
            if pending and accuracy.tolerance and all(norms[n] <= floor for n in pending):
                yield Progress(ritz, values, norms, True)
            return
