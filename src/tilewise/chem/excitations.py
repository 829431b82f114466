"""EOM-CCSD: the lowest eigenvalues of the Jacobian of the residuals, among states of one kind.

Each irrep and spin is a sector, which is searched until it has a root above the last one that is
wanted. Rough roots, from configuration interaction among singles, first show how many each will
give. They may lack double excitations, and states that hidden symmetry keeps from the guesses. So
the exact search also follows a random vector, which has a part of every state.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeAlias, cast

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, amplitudes_of
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.integrals import Integrals
from tilewise.chem.linearised import Linearised
from tilewise.chem.manifolds import Manifold
from tilewise.chem.problem import single_labels
from tilewise.chem.ranks import from_first_rank
from tilewise.solvers import ConvergenceError, DavidsonResult, davidson

_ROUGH_RESIDUAL = 5e-3

_Operator: TypeAlias = Callable[..., Sequence[tw.Array]]


class Root(NamedTuple):
    energy: float
    label: int
    vector: Amplitudes
    left: Amplitudes | None  # its product with the right vectors is 1 for this root, and else 0


@dataclass
class _Sector:
    label: int
    size: int  # the number of its states
    estimates: Floats  # rising
    singles: Floats  # [estimate, i, a]
    values: Floats = field(default_factory=lambda: np.empty(0))
    vectors: list[Amplitudes] = field(default_factory=list)
    exact: bool = False
    lefts: list[Amplitudes] = field(default_factory=list)


def subspace_size(states: int) -> int:
    return 12 + 6 * states


def lowest_roots(
    cc: Linearised,
    manifold: Manifold,
    roots: int,
    left: bool,
    tolerance: float,
    max_iterations: int,
    report: Callable[[int, int, float, float], object],
) -> tuple[list[Root], bool]:
    """The roots, and whether they converged. ``report`` gets label, iteration, root, residual."""
    jacobian, sectors = cc.jacobian(), _sectors(cc.g, manifold, roots)
    (o, v), estimates = manifold.problem.spaces, np.sort(np.hstack([s.estimates for s in sectors]))
    # The solver's tolerance is relative, and a root may be zero. So all are lifted to about 1.
    lift = 1 - float(estimates[0])
    gaps = v.energies - o.energies[:, None]

    def diagonal_of(sector: _Sector) -> Amplitudes:
        return amplitudes_of(
            lambda i, a: gaps[i, a] + lift,
            lambda i, j, a, b: gaps[i, a] + gaps[j, b] + lift,
            *(o, v, sector.label),
        )

    def search(
        sector: _Sector,
        operator: _Operator,
        guesses: list[Amplitudes],
        count: int,
        residual: float,
        explore: bool = False,
    ) -> DavidsonResult[Amplitudes]:
        known, diagonal = [*sector.values.real, *sector.estimates[:count]], diagonal_of(sector)
        ceiling = float(max(known, default=estimates[-1])) + lift + 0.5
        try:
            return davidson(
                partial(_lifted, operator, manifold.projected, diagonal, lift, ceiling),
                guesses,
                count,
                hermitian=False,
                diagonal=diagonal,
                tolerance=residual,
                max_iterations=max_iterations,
                max_subspace=subspace_size(count),
                explore=explore,
                callback=lambda n, e, norms: report(sector.label, n, e[0].real - lift, norms.max()),
            )
        except ConvergenceError as error:  # without strict, the random vector would share the limit
            return cast(DavidsonResult[Amplitudes], error.result)

    def solve(sector: _Sector, count: int, exact: bool) -> bool:
        count, diagonal = min(count, sector.size), diagonal_of(sector)
        fresh = [_guess(manifold, sector, diagonal, n) for n in range(len(sector.vectors), count)]
        residual = tolerance if exact else _ROUGH_RESIDUAL
        found = search(sector, jacobian, sector.vectors + fresh, count, residual, explore=exact)
        sector.values, sector.exact = found.values - lift, exact
        sector.vectors = list(map(_real, found.vectors))
        return found.converged

    def solve_left(sector: _Sector, transposed: _Operator) -> bool:
        found = search(sector, transposed, sector.vectors, len(sector.vectors), tolerance)
        sector.lefts = _duals(list(map(_real, found.vectors)), sector.vectors)
        return found.converged and np.allclose(
            found.values - lift, sector.values, 0, _ROUGH_RESIDUAL
        )

    def last_wanted() -> float:
        values = np.sort(np.hstack([s.values.real for s in sectors]))
        return float(values[roots - 1]) if len(values) >= roots else np.inf

    def is_short(s: _Sector) -> bool:
        return len(s.values) < min(s.size, roots) and s.values[-1].real < last_wanted()

    converged = True
    for s in sectors:
        solve(s, min(int((s.estimates <= estimates[:roots][-1]).sum()) + 1, roots), False)
    while converged:
        if short := [s for s in sectors if is_short(s)]:
            solve(short[0], min(len(short[0].values) + 1, roots), False)
        elif rough := [s for s in sectors if not s.exact]:
            needed = int((rough[0].values.real < last_wanted()).sum()) + 1
            converged = solve(rough[0], min(needed, len(rough[0].values)), True)
        else:
            break

    if left and converged:
        transposed = cc.transposed_jacobian()
        for s in sectors:
            converged &= s.values[0].real > last_wanted() or solve_left(s, transposed)

    found = [
        (e, s.label, x, y) for s in sectors for e, x, y in zip_longest(s.values, s.vectors, s.lefts)
    ]
    found = sorted(found, key=lambda root: root[0].real)[:roots]
    if any(abs(root[0].imag) > tolerance for root in found):
        warnings.warn(
            "some roots are complex, as near a crossing; their real parts are given", stacklevel=3
        )
    return [Root(float(e.real), label, x, y) for e, label, x, y in found], converged


def _lifted(
    jacobian: _Operator,
    projected: Callable[[Amplitudes], Amplitudes],
    diagonal: Amplitudes,
    lift: float,
    ceiling: float,
    x: Amplitudes,
) -> Amplitudes:
    """(A + lift) x. What is no state, as a random vector has, counts as above the ceiling."""
    state, y = projected(x), Amplitudes(tw.Array(), tw.Array())
    parts = zip(("i,a", "i,j,a,b"), y, jacobian(*state), state, x, diagonal, strict=True)
    for at, out, image, inside, whole, gaps in parts:
        outside = (whole[at] - inside[at]) * np.maximum(gaps[at], ceiling)
        out[at] = image[at] + lift * inside[at] + outside
    return y


def _duals(lefts: list[Amplitudes], rights: list[Amplitudes]) -> list[Amplitudes]:
    """Left vectors of degenerate roots come mixed at random, and must be matched with the right."""
    overlaps = np.array([[x.dot(y) for y in rights] for x in lefts])
    duals = []
    for weights in from_first_rank(lambda: np.linalg.pinv(overlaps)).tolist():
        duals.append(lefts[0].plus(lefts[0], -1))
        for weight, x in zip(weights, lefts, strict=True):
            duals[-1] = duals[-1].plus(x, weight)
    return duals


def _real(x: Amplitudes) -> Amplitudes:
    """A real vector; those from a conjugate pair span the same plane as the pair."""
    if x.t1.dtype.kind != "c":
        return x
    t1, t2 = tw.Array(), tw.Array()
    t1["i,a"], t2["i,j,a,b"] = np.real((1 + 1j) * x.t1["i,a"]), np.real((1 + 1j) * x.t2["i,j,a,b"])
    return Amplitudes(t1, t2)


def _guess(manifold: Manifold, sector: _Sector, diagonal: Amplitudes, number: int) -> Amplitudes:
    """A single excitation while they last; then random doubles, the lower ones weighing more."""
    if number < len(sector.singles):
        singles, spaces = sector.singles[number], manifold.problem.spaces
        return amplitudes_of(
            lambda i, a: singles[i, a], lambda *_: np.zeros(()), *spaces, sector.label
        )
    gaps, t2 = diagonal.t2, tw.Array()
    noise = tw.random.uniform(-1, 1, gaps.shape, seed=number, tiles=gaps.axes, rule=gaps.rule)
    t2["i,j,a,b"] = noise["i,j,a,b"] / (1 + gaps["i,j,a,b"] ** 2)
    return manifold.projected(Amplitudes(0 * diagonal.t1, t2))


def _sectors(g: Integrals, manifold: Manifold, roots: int) -> list[_Sector]:
    """Estimates come from configuration interaction among singles."""
    (o, v), interaction = manifold.problem.spaces, tw.Array()
    interaction["i,a,j,b"] = -g.ovov["i,b,j,a"]
    if manifold.problem.closed:
        interaction["i,a,j,b"] += 2 * g.ovvo["i,b,a,j"]
    gaps, labels = (v.energies - o.energies[:, None]).ravel(), single_labels(o, v).ravel()
    matrix = interaction.to_numpy().reshape(len(gaps), len(gaps))

    def sector(label: int, size: int) -> _Sector:
        members = np.flatnonzero(labels == label)
        block = matrix[np.ix_(members, members)] + np.diag(gaps[members])
        if manifold.kind == "triplet":  # the first half are α's, and β's have the other sign
            half = len(members) // 2
            values, alpha = np.linalg.eigh(block[:half, :half] - block[:half, half:])
            vectors = np.vstack([alpha, -alpha])
        else:
            values, vectors = np.linalg.eigh(block)
        singles = np.zeros((len(values[:roots]), len(gaps)))
        singles[:, members] = vectors.T[:roots]
        return _Sector(label, size, values, singles.reshape(-1, len(o), len(v)))

    return from_first_rank(lambda: [sector(*item) for item in manifold.sizes.items()])
