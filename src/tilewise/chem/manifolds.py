"""Each kind of state as amplitudes of some charge, on which the Jacobian of CCSD acts.

Singlets are amplitudes like those of the ground state. Triplets and spin flips need spin orbitals,
even for a closed shell. An ionised state is an excitation into a *ghost*: one more virtual orbital,
with no energy and no integrals. An attached state is an excitation out of an occupied ghost
(Stanton and Gauss, 1999). The ghost has a charge of its own, so only the tiles that hold it once
are computed, and no kind needs equations of its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import tilewise as tw
from tilewise.chem import closed_shell, open_shell
from tilewise.chem.amplitudes import Amplitudes, Method, amplitudes_of
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem, single_labels
from tilewise.chem.sectors import BETA, WITH_SPIN, combined, counted, negated, pair_labels, sampled
from tilewise.errors import InvalidError

# Each kind, with what its states are called.
KINDS = {
    "singlet": "singlets",
    "triplet": "triplets",
    "ee": "excited states",
    "sf": "spin flips",
    "ip": "ionised states",
    "ea": "attached states",
}
# In β electrons: more than any flips of spin could make up for.
_GHOST = 8


def method_of(problem: Problem) -> Method:
    return closed_shell.METHOD if problem.closed else open_shell.METHOD


@dataclass(frozen=True, eq=False)
class Manifold:
    kind: str
    ground: Problem
    problem: Problem  # over the orbitals that the states need
    # The β electrons that a state has fewer than the ground state, with a ghost counted as many.
    changes: tuple[int, ...]

    @cached_property
    def sizes(self) -> dict[int, int]:
        """The number of states with each label."""
        (o, v), closed = self.problem.spaces, self.problem.closed
        singles = counted(single_labels(o, v))
        if closed:  # unordered pairs of singles
            doubles = combined(singles, singles)
            for label, count in singles.items():
                doubles[pair_labels(label, label)] += count
            doubles = {label: count // 2 for label, count in doubles.items()}
        else:
            holes, particles = (
                counted(pair_labels(*x[np.array(np.tril_indices(len(x), -1))]))
                for x in (o.labels, negated(v.labels))
            )
            doubles = combined(holes, particles)
        sizes = {x: singles.get(x, 0) + doubles.get(x, 0) for x in sorted({*singles, *doubles})}
        if self.kind == "triplet":  # one of each two mirror images; a moved pair is its own
            sizes = {x: (n - (x == 0) * len(o) * len(v) // 4) // 2 for x, n in sizes.items()}
        return {x: size for x, size in sizes.items() if size and x // BETA in self.changes}

    def embedded(self, t: Amplitudes) -> Amplitudes:
        """The ground state's amplitudes over these orbitals."""
        if self.problem is self.ground:
            return t
        (o, v), (rows, columns) = self.problem.spaces, t.t1.shape
        t1, t2 = (np.pad(x.to_numpy(), (0, 1)) for x in t)  # the ghost's are zero
        doubled = self.ground.closed and not self.problem.closed

        def singles(i: Indices, a: Indices) -> Floats:
            return t1[i % rows, a % columns] if doubled else t1[i, a]

        def doubles(i: Indices, j: Indices, a: Indices, b: Indices) -> Floats:
            if not doubled:
                return t2[i, j, a, b]
            pair, spin = (i % rows, j % rows), i // rows
            direct = t2[*pair, a % columns, b % columns] * (spin == a // columns)
            return np.asarray(direct - t2[*pair, b % columns, a % columns] * (spin == b // columns))

        return amplitudes_of(singles, doubles, o, v)

    def projected(self, x: Amplitudes) -> Amplitudes:
        """The part that is a state of this kind."""
        x = method_of(self.problem).projected(x)
        if self.kind != "triplet":
            return x
        (o, v), t1, t2 = self._mirrors, tw.Array(), tw.Array()
        t1["i,a"] = 0.5 * (x.t1["i,a"] - o["i,k"] * x.t1["k,c"] * v["c,a"])
        mirrored = x.t2["k,l,c,d"] * o["i,k"] * o["j,l"] * v["c,a"] * v["d,b"]
        t2["i,j,a,b"] = 0.5 * (x.t2["i,j,a,b"] - mirrored)
        return Amplitudes(t1, t2)

    def without_ghost(self, x: Amplitudes) -> tuple[tw.Array, tw.Array]:
        if self.kind == "ip":
            return x.t1[:, -1].copy(), x.t2[:, :, -1, :-1].copy()
        if self.kind == "ea":
            return x.t1[-1].copy(), x.t2[-1, :-1].copy()
        return x.t1, x.t2

    @cached_property
    def _mirrors(self) -> list[tw.Array]:
        """They exchange α and β among the occupied orbitals, and among the virtual ones."""

        def mirror(x: Space) -> tw.Array:
            return sampled(
                lambda p, q: 1.0 * (2 * abs(p - q) == len(x)), [x.axis] * 2, (1, 1), BETA
            )

        return list(map(mirror, self.problem.spaces))


def manifold_of(ground: Problem, kind: str, roots: int) -> Manifold:
    if kind in ("singlet", "triplet") and not ground.closed:
        raise InvalidError(
            f"{kind} excitations need a closed shell with restricted orbitals; for any other "
            "reference, ask for the states 'ee'"
        )
    (o, v), problem, spins = ground.spaces, ground, (0,) if ground.closed else (0, 1)
    changes: tuple[int, ...] = (0,)
    if kind == "ip":
        problem = replace(ground, spaces=(replace(o, group=WITH_SPIN), _with_ghost(v)))
        changes = tuple(spin - _GHOST for spin in spins)
    elif kind == "ea":
        problem = replace(ground, spaces=(_with_ghost(o), replace(v, group=WITH_SPIN)))
        changes = tuple(_GHOST - spin for spin in spins)
    elif kind != "singlet" and ground.closed:
        problem = replace(ground, spaces=(_with_beta(o), _with_beta(v)), closed=False)
    if kind == "sf":
        changes = tuple(2 * spin - 1 for spin in spins)
    manifold = Manifold(kind, ground, problem, changes)
    if not (o and v):
        raise InvalidError(f"cannot find {roots} roots without occupied and virtual orbitals")
    if roots > (states := sum(manifold.sizes.values())):
        found = f"singles and doubles give {states} {KINDS[kind]}"
        raise InvalidError(f"cannot find {roots} roots: {found}")
    return manifold


def _with_ghost(space: Space) -> Space:
    return replace(
        space,
        coefficients=np.pad(space.coefficients, ((0, 0), (0, 1))),
        energies=np.append(space.energies, 0),
        labels=np.append(space.labels, _GHOST * BETA),
        group=WITH_SPIN,
    )


def _with_beta(alpha: Space) -> Space:
    n = len(alpha.coefficients) // 2
    return Space(
        np.hstack([alpha.coefficients, np.roll(alpha.coefficients, n, axis=0)]),
        np.tile(alpha.energies, 2),
        np.append(alpha.labels, alpha.labels + BETA),
        np.append(alpha.source, alpha.source + n),
        np.append(alpha.source_labels, alpha.source_labels + BETA),
        WITH_SPIN,
    )
