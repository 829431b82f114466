"""EOM-EE-CCSD singlets: the lowest eigenvalues of the Jacobian of the closed-shell residuals.

Every irrep is searched, until it has a root above the last one that is wanted. Within an irrep the
molecule may have more symmetry than its labels show, and Davidson's method stays with the kinds of
state that it starts from. So all states whose estimates come near are first followed roughly.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, divide_by_gaps
from tilewise.chem.determinant import Determinant
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.linearised import Linearised
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import sampled
from tilewise.errors import InvalidError
from tilewise.solvers import davidson

# In hartree: how far an estimate, and a rough root, may lie above the place of its true root.
_ESTIMATE_ERROR = 0.15
_ROUGH_ERROR = 0.01
_ROUGH_RESIDUAL = 5e-3
_NOISE = 1e-3


class Root(NamedTuple):
    energy: float
    irrep: int


@dataclass
class _Sector:
    irrep: int
    size: int  # the number of its states
    estimates: Floats  # rising
    guess: Callable[[int], Amplitudes]  # for the estimate of that number
    values: Floats = field(default_factory=lambda: np.empty(0))
    vectors: list[Amplitudes] = field(default_factory=list)


def followed_states(roots: int) -> int:
    """About the most states that the search follows in one irrep."""
    return 2 * roots + 5


def subspace_size(states: int) -> int:
    return 8 + 6 * states


def check_roots(roots: int, reference: Determinant, o: Space, v: Space) -> None:
    if roots and not reference.closed:
        raise InvalidError("singlet excitations need a closed shell with restricted orbitals")
    singles = len(o) * len(v)
    if roots > (states := singles + singles * (singles + 1) // 2):
        raise InvalidError(f"cannot find {roots} roots: singles and doubles give {states} singlets")


def lowest_singlets(
    cc: Linearised,
    spaces: tuple[Space, Space],
    roots: int,
    tolerance: float,
    max_iterations: int,
    report: Callable[[int, int, float, float], object],
) -> tuple[list[Root], bool]:
    """The roots, and whether they converged. ``report`` gets irrep, iteration, root, residual."""
    jacobian, project = cc.residuals_by(cc.amplitudes), cc.method.projected

    def solve(sector: _Sector, count: int, residual: float) -> bool:
        fresh = range(len(sector.vectors), min(count, len(sector.estimates)))
        found = davidson(
            lambda x: Amplitudes(*jacobian(*x)),
            [*sector.vectors, *map(sector.guess, fresh)],
            count,
            hermitian=False,
            # The offset keeps a root that equals a gap from dividing by zero.
            preconditioner=lambda r, value: project(divide_by_gaps(cc.g, r, value + 1e-8)),
            tolerance=residual,
            max_iterations=max_iterations,
            max_subspace=subspace_size(count),
            explore=False,  # the guesses carry noise of their own
            callback=lambda n, e, norms: report(sector.irrep, n, e[0].real, norms.max()),
            strict=False,
        )
        sector.values, sector.vectors = found.values, list(map(_real, found.vectors))
        return found.converged

    def last_wanted(values: list[Floats]) -> float:
        return float(np.sort(np.concatenate(values).real)[:roots][-1])

    sectors = _sectors(cc, *spaces)
    bound, converged = last_wanted([s.estimates for s in sectors]), True
    for s in sectors:
        below, near = (int((s.estimates <= bound + x).sum()) for x in (0, _ESTIMATE_ERROR))
        converged &= solve(s, min(near + 1, followed_states(below), s.size), _ROUGH_RESIDUAL)
    while True:
        bound = last_wanted([s.values for s in sectors]) + _ROUGH_ERROR
        short = [s for s in sectors if s.values[-1].real <= bound and len(s.values) < s.size]
        if not short or not converged:
            break
        converged = solve(short[0], min(len(short[0].values) + 2, short[0].size), _ROUGH_RESIDUAL)
    for s in sectors:
        if count := int((s.values.real <= bound).sum()):
            converged &= solve(s, count, tolerance)
        s.vectors = []

    found = sorted(((e, s.irrep) for s in sectors for e in s.values), key=lambda x: x[0].real)
    if any(abs(energy.imag) > tolerance for energy, _ in found[:roots]):
        warnings.warn(
            "some roots are complex, as near a crossing; their real parts are given", stacklevel=3
        )
    return [Root(float(energy.real), irrep) for energy, irrep in found[:roots]], converged


def _real(x: Amplitudes) -> Amplitudes:
    """A real vector; those from a conjugate pair span the same plane as the pair."""
    if x.t1.dtype.kind != "c":
        return x
    t1, t2 = tw.Array(), tw.Array()
    t1["i,a"], t2["i,j,a,b"] = np.real((1 + 1j) * x.t1["i,a"]), np.real((1 + 1j) * x.t2["i,j,a,b"])
    return Amplitudes(t1, t2)


def _sectors(cc: Linearised, o: Space, v: Space) -> list[_Sector]:
    """Estimates: configuration interaction among singles, and each double on its own."""
    exchange, coulomb = tw.Array(), tw.Array()
    exchange["i,a,j,b"], coulomb["i,a,j,b"] = cc.g.oovv["i,j,a,b"], cc.g.ovov["i,b,j,a"]
    count = len(o) * len(v)
    k, j = (x.to_numpy().reshape(count, count) for x in (exchange, coulomb))
    gaps = (v.energies - o.energies[:, None]).ravel()
    irreps = (o.labels[:, None] ^ v.labels).ravel()
    singles = np.diag(gaps) + 2 * k - j
    # Two holes repel, as do two particles, by about what each loses to the other's partner.
    halves = gaps + (k - j).diagonal()
    x, y = np.tril_indices(count)
    doubles, double_irreps = halves[x] + halves[y], irreps[x] ^ irreps[y]

    def sector(irrep: int) -> _Sector:
        members, pairs = np.flatnonzero(irreps == irrep), np.flatnonzero(double_irreps == irrep)
        values, vectors = np.linalg.eigh(singles[np.ix_(members, members)])
        estimates = np.append(values, doubles[pairs])
        order = np.argsort(estimates, kind="stable")

        def guess(number: int) -> Amplitudes:
            # Noise reaches the states that symmetry hides from every guess, and fills every tile.
            noise = np.random.default_rng(number).normal(size=count) * _NOISE / np.sqrt(count)
            first, second, single = noise.copy(), noise.copy(), noise.copy()
            if (state := order[number]) < len(members):
                single[members] += vectors[:, state]
            else:
                first[x[pairs[state - len(members)]]] = second[y[pairs[state - len(members)]]] = 1

            def t1(i: Indices, a: Indices) -> Floats:
                return np.asarray(single[i * len(v) + a])

            def t2(i: Indices, j: Indices, a: Indices, b: Indices) -> Floats:
                ia, jb = i * len(v) + a, j * len(v) + b
                return np.asarray(first[ia] * second[jb] + second[ia] * first[jb])

            return Amplitudes(
                sampled(t1, (o.axis, v.axis), (1, -1), irrep),
                sampled(t2, (o.axis, o.axis, v.axis, v.axis), (1, 1, -1, -1), irrep),
            )

        return _Sector(irrep, len(estimates), estimates[order], guess)

    return [sector(irrep) for irrep in np.union1d(irreps, double_irreps).tolist()]
