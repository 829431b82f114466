"""The Λ equations, the one-particle density and polarisabilities, with the orbitals held fixed.

All are derivatives of the Lagrangian L(t, z, f): Λ makes ∂L/∂t vanish, the density is ∂L/∂f, and a
linear response function is a second derivative (Koch and Jørgensen, 1990).
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, divide_by_gaps
from tilewise.chem.determinant import Determinant
from tilewise.chem.excitations import Root
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.integrals import one_body_blocks
from tilewise.chem.linearised import Linearised
from tilewise.chem.point_group import FORBIDDEN
from tilewise.chem.problem import Problem

# Finds the root of some residuals, given the stage's name, a start and a shift of the gaps.
Solve: TypeAlias = Callable[
    [str, Callable[[Amplitudes], Amplitudes], Amplitudes, float], Amplitudes
]


def solve_multipliers(cc: Linearised, start: Amplitudes, solve: Solve) -> Amplitudes:
    slope = cc.slope_by_amplitudes()
    return solve("Lambda", lambda z: cc.method.projected(Amplitudes(*slope(*z))), start, 0.0)


def density(problem: Problem, cc: Linearised, z: Amplitudes) -> Floats:
    """Symmetrised, over the Hamiltonian's orbitals: summed over spins if closed, else by spin."""
    reference, (o, v) = problem.reference, problem.spaces
    blocks = cc.slope_by_fock(z)
    whole = sum(
        p.coefficients @ block.to_numpy() @ q.coefficients.T
        for block, (p, q) in zip(blocks, [(o, o), (o, v), (v, v)], strict=True)
    )
    whole = (whole + np.transpose(whole)) / 2
    n = reference.filled.shape[1]
    by_spin = whole[:n, :n] if reference.closed else np.stack([whole[:n, :n], whole[n:, n:]])
    return np.asarray(reference_density(reference) + by_spin)


def reference_density(reference: Determinant) -> Floats:
    by_spin = reference.filled[:, None] * np.eye(reference.filled.shape[1])
    return np.asarray(by_spin.sum(axis=0) if reference.closed else by_spin)


def polarizabilities(
    problem: Problem, cc: Linearised, z: Amplitudes, solve: Solve, frequencies: Sequence[float]
) -> Floats | None:
    """α[ω, x, y] = -∂²L along the responses to x at -ω and to y at ω, symmetrised."""
    dipole, spaces = problem.hamiltonian.dipole, problem.spaces
    if dipole is None or not frequencies:
        return None
    jacobian, drive, curvature = cc.jacobian(), cc.drive(), cc.curvature(z)

    def response(name: str, operator: Sequence[tw.Array], omega: float) -> list[tw.Array]:
        """(A - ω) t + ξ = 0, where ξ is what the operator adds to the residuals."""
        xi = Amplitudes(*drive(*operator))

        def residuals(t: Amplitudes) -> Amplitudes:
            return Amplitudes(*jacobian(*t)).plus(xi).plus(t, -omega)

        start = divide_by_gaps(cc.g, xi, omega)
        return [*solve(f"response {name}({omega:g})", residuals, start, omega), *operator]

    alpha = np.zeros((len(frequencies), 3, 3))
    # Irreps do not couple. An axis has parts in several if the molecule lies askew.
    for irrep in range(8 if spaces[0].group else 1):
        parts = _dipole_parts(problem, dipole, irrep)
        for tensor, omega in zip(alpha, frequencies, strict=True):
            solved = {
                (x, w): response("xyz"[x], parts[x], w) for x in parts for w in {omega, -omega}
            }
            for x in parts:
                change = curvature(*solved[x, -omega])
                for y in parts:
                    tensor[x, y] -= _dot(change, solved[y, omega])
    return (alpha + alpha.swapaxes(1, 2)) / 2


def oscillator_strengths(
    problem: Problem, cc: Linearised, z: Amplitudes, roots: Sequence[Root]
) -> list[float | None]:
    """⅔ ω Σ <0|μ|k> <k|μ|0>, between EOM's left and right states (Stanton and Bartlett, 1993)."""
    drive, curvature, strengths = cc.drive(), cc.curvature(z), list[float | None]()
    for omega, label, right, left in roots:
        if left is None or (dipole := problem.hamiltonian.dipole) is None:
            strengths.append(None)
            continue
        total, commutator = 0.0, curvature(*right, None, None, None)[2:]
        for operator in _dipole_parts(problem, dipole, label).values():
            xi, outer = Amplitudes(*drive(*operator)), tw.Array()
            # <Λ|μ̄ R|0> is the commutator, and R acting after μ̄; the reference's part of R is -z·R.
            outer["i,j,a,b"] = (2 if problem.closed else 4) * right.t1["i,a"] * xi.t1["j,b"]
            later = z.t2["i,j,a,b"].dot(outer["i,j,a,b"]) - z.dot(right) * z.dot(xi)
            total += (_dot(commutator, operator) + later) * left.dot(xi)
        strengths.append(float(2 / 3 * omega * total))
    return strengths


def _dot(xs: Sequence[tw.Array], ys: Sequence[tw.Array]) -> float:
    return float(sum(tw.vdot(x, y) for x, y in zip(xs, ys, strict=True)))


def _dipole_parts(problem: Problem, dipole: Floats, irrep: int) -> dict[int, Sequence[tw.Array]]:
    """The blocks of each axis that has a part in this irrep."""
    parts = {x: one_body_blocks(dipole[x], *problem.spaces, irrep) for x in range(3)}
    return {x: p for x, p in parts.items() if max(b["p,q"].norm() for b in p) > FORBIDDEN}
