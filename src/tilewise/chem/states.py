"""Excited, ionised and attached states as users get them."""

import math
from functools import partial

import numpy as np

from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.hamiltonian import Indices
from tilewise.chem.integrals import Integrals, make_integrals
from tilewise.chem.linearised import Linearised
from tilewise.chem.manifolds import Manifold, method_of
from tilewise.chem.orbitals import Space
from tilewise.chem.properties import oscillator_strengths, solve_multipliers
from tilewise.chem.results import ExcitedState
from tilewise.chem.sectors import BETA
from tilewise.chem.stages import Stages

# An element leads if it is at least this share of the largest, and among so many.
_LEADING, _MOST_LEADING = 0.2, 8


def excited_states(
    manifold: Manifold,
    count: int,
    stages: Stages,
    t: Amplitudes,
    g: Integrals | None = None,
    z: Amplitudes | None = None,
) -> tuple[ExcitedState, ...]:
    """Given the ground state's multipliers z, with oscillator strengths.

    ``g`` is over the manifold's orbitals, if it exists already.
    """
    problem, group = manifold.problem, manifold.problem.group
    # An ionised state has at most one electron in a virtual orbital.
    g = g or make_integrals(problem, ladder=manifold.kind != "ip")
    cc = Linearised(method_of(problem), g, t := manifold.embedded(t))
    z = None if problem.hamiltonian.dipole is None else z
    bright = z is not None and manifold.kind in ("singlet", "ee")
    roots = stages.roots(cc, manifold, count, left=bright)
    forbidden = z is not None and manifold.kind in ("triplet", "sf")
    strengths: list[float | None] = [0.0 if forbidden else None] * len(roots)
    if z is not None and bright:
        if problem is not manifold.ground:
            z = solve_multipliers(cc, t, partial(stages.linear, g))
        strengths = oscillator_strengths(problem, cc, z, roots)
    states = []
    for root, strength in zip(roots, strengths, strict=True):
        r1, r2 = manifold.without_ghost(root.vector)
        leading = _leading(root.vector, *problem.spaces, problem.closed)
        scale = math.copysign(
            1 / math.hypot(*(x[",".join("pqrs"[: x.ndim])].norm() for x in (r1, r2))), leading[0][2]
        )
        states.append(
            ExcitedState(
                energy=root.energy,
                irrep=root.label % BETA + group.first if group.order > 1 else None,
                r1=scale * r1,
                r2=scale * r2,
                leading=tuple((left, entered, scale * value) for left, entered, value in leading),
                oscillator_strength=strength,
            )
        )
    return tuple(states)


def _leading(
    x: Amplitudes, o: Space, v: Space, closed: bool
) -> list[tuple[tuple[int, ...], tuple[int, ...], float]]:
    (holes, particles), arrays = map(_numbers, (o, v)), [part.to_numpy() for part in x]
    least = _LEADING * max(np.abs(array).max() for array in arrays)
    found = []
    for array in arrays:
        for at in np.argwhere(np.abs(array) >= least).tolist():
            i, a = at[: len(at) // 2], at[len(at) // 2 :]
            # The other elements repeat these.
            if (i[0], a[0]) <= (i[-1], a[-1]) and (closed or a[0] <= a[-1]):
                left, entered = (
                    tuple(filter(None, y)) for y in (holes[i].tolist(), particles[a].tolist())
                )
                found.append((left, entered, float(array[*at])))
    return sorted(found, key=lambda item: -abs(item[2]))[:_MOST_LEADING]


def _numbers(space: Space) -> Indices:
    """Of the Hamiltonian's nearest orbitals: negative for β, and 0 for a ghost."""
    spin, nearest = np.divmod(
        np.abs(space.coefficients).argmax(axis=0), len(space.coefficients) // 2
    )
    return np.asarray((1 - 2 * spin) * (nearest + 1) * space.coefficients.any(axis=0))
