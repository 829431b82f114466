"""Which of a Hamiltonian's orbitals its Hartree-Fock determinant occupies.

Files often group orbitals by irrep and do not say. The right choice is stationary: the
occupied-virtual block of its Fock matrix vanishes (Brillouin's theorem). Several guesses are
refined by exchanging one orbital at a time, and that test picks among all the choices met.
One that is not the lowest must also show that the orbitals were made for it.
"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np

from tilewise.chem.determinant import Determinant, MeanField, as_filling, listed
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Occupied, electrons_by_spin, orbital_sets
from tilewise.errors import InvalidError

# Bounds on the largest |f[i, a]|, in hartree, after a loosely and a normally converged SCF.
_LOOSE = 2e-3
_NORMAL = 1e-4
_SAME_ENERGY = 1e-7
_NEIGHBOURS = 8
# An element of h counts as cancelled if the Fock matrix's is this many times smaller.
_CANCELLED = 100
# In radians: the singles make up for a rotation of the occupied orbitals this large.
_SLIGHT_TURN = 0.5


def reference_determinant(hamiltonian: Hamiltonian, occupied: Occupied | None) -> Determinant:
    """The determinant with the given orbitals, numbered from 1, or else the Hartree-Fock one."""
    if occupied is None:
        occupied = hamiltonian.occupied
    if occupied is None:
        return _choose(_Search(hamiltonian).candidates(), hamiltonian)
    determinant = MeanField(hamiltonian).determinant(as_filling(occupied, hamiltonian))
    if determinant.gradient > _LOOSE:
        warnings.warn(
            "the given occupied orbitals are not a Hartree-Fock solution (the Fock matrix couples "
            f"them to the virtual ones by up to {determinant.gradient:.1e} hartree); "
            "e_hf is the energy of their determinant",
            stacklevel=3,
        )
    return determinant


class _Search(MeanField):
    def __init__(self, hamiltonian: Hamiltonian) -> None:
        super().__init__(hamiltonian)
        n = hamiltonian.orbitals
        # J - K between two electrons: [spin, orbital, spin, orbital].
        diagonals = [self.g(i).diagonal(axis1=1, axis2=2) for i in range(2 * n)]
        self.pair_energy = np.reshape(diagonals, (2, n, 2, n))
        # The spins that an exchange of two orbitals moves.
        self.moves = [[0], [1]] if hamiltonian.unrestricted else [[0, 1]]

    def candidates(self) -> list[Determinant]:
        """Every determinant met on the way down from each guess; the file's order comes first."""
        measures: list[Callable[[Determinant], float]] = [lambda d: d.energy, lambda d: d.gradient]
        for current in self._guesses():
            for measure in measures:
                while (best := min(current, *self._near(current), key=measure)) is not current:
                    current = best
        return list(self.known.values())

    def _guesses(self) -> Iterator[Determinant]:
        yield self._lowest(np.arange(self.hamiltonian.orbitals, dtype=float))
        if self.hamiltonian.orbital_energies is not None:
            yield self._lowest(self.hamiltonian.orbital_energies)
        yield self._lowest(self.h.diagonal(axis1=1, axis2=2))
        yield self._lowest(-self._fitted_occupations())

    def _lowest(self, levels: Floats) -> Determinant:
        places = np.argsort(np.argsort(levels, kind="stable"))
        return self.determinant(places < np.array(electrons_by_spin(self.hamiltonian))[:, None])

    def _near(self, start: Determinant) -> list[Determinant]:
        """``start``, and the lowest determinants in which two orbitals have exchanged roles."""
        found = [start]
        p, q = np.triu_indices(self.hamiltonian.orbitals, 1)
        for spins in self.moves:
            gain = np.zeros((2, len(p)))  # of p, which q loses
            gain[spins] = (start.filled[:, q].astype(float) - start.filled[:, p])[spins]
            w = self.pair_energy
            curvature = w[:, p, :, p] + w[:, q, :, q] - w[:, p, :, q] - w[:, q, :, p]
            rise = (gain * (start.levels[:, p] - start.levels[:, q])).sum(axis=0)
            rise += np.einsum("sx,xst,tx->x", gain, curvature, gain) / 2
            changed = np.flatnonzero(gain.any(axis=0))
            for x in changed[np.argsort(rise[changed], kind="stable")[:_NEIGHBOURS]]:
                filled = start.filled.copy()
                filled[np.ix_(spins, [p[x], q[x]])] = start.filled[np.ix_(spins, [q[x], p[x]])]
                found.append(self.determinant(filled))
        return found

    def _fitted_occupations(self) -> Floats:
        """Canonical orbitals make f diagonal, which is a linear condition on the occupations."""
        n, sets = self.hamiltonian.orbitals, orbital_sets(self.hamiltonian)
        p, q = np.tril_indices(n, -1)

        def off_diagonal(matrices: Floats) -> Floats:
            return np.concatenate([matrices[:, p, q][spins].mean(axis=0) for spins in self.moves])

        columns = np.array([off_diagonal(self.g(i)) for i in range(sets * n)])
        matrix = np.vstack([columns.T, np.ones(sets * n)])
        target = np.append(-off_diagonal(self.h), self.hamiltonian.electrons)
        return np.asarray(np.linalg.lstsq(matrix, target, rcond=1e-8)[0], float).reshape(sets, n)


def _choose(candidates: list[Determinant], hamiltonian: Hamiltonian) -> Determinant:
    def prefer(test: Callable[[Determinant], bool]) -> list[Determinant]:
        return [d for d in stationary if test(d)] or stationary

    def has_the_energies(d: Determinant) -> bool:
        given = hamiltonian.orbital_energies
        return given is not None and bool(abs(d.levels.mean(axis=0) - given).max() <= _LOOSE)

    def made_the_orbitals(d: Determinant) -> bool:
        return has_the_energies(d) or (d.fills_from_below and _is_no_accident(d, hamiltonian))

    listed_first = candidates[0]
    lowest, *_ = candidates = sorted(candidates, key=lambda d: d.energy)
    # In a small basis, symmetry alone makes excited determinants stationary, over any orbitals.
    stationary = [
        d
        for d in candidates
        if d.gradient <= _LOOSE
        and (d.energy < lowest.energy + _SAME_ENERGY or made_the_orbitals(d))
    ]
    if not stationary:
        raise InvalidError(_no_solution(lowest))

    stationary = prefer(has_the_energies)
    stationary = prefer(lambda d: d.fills_from_below)
    if listed_first in stationary and _in_order_of_energy(listed_first):
        return listed_first
    bound = max(_NORMAL, 10 * min(d.gradient for d in stationary))
    best, *others = prefer(lambda d: d.gradient <= bound)
    if rivals := [d for d in others if d is listed_first or d.energy - best.energy < _SAME_ENERGY]:
        choices = " or ".join(f"{_option(d)} ({d.energy:.8f} hartree)" for d in [best, *rivals[:3]])
        raise InvalidError(
            "the occupied orbitals are ambiguous: several choices are Hartree-Fock solutions; "
            f"pass {choices}"
        )
    return best


def _is_no_accident(determinant: Determinant, hamiltonian: Hamiltonian) -> bool:
    """Whether the repulsion cancels some h[i, a], which only an SCF would have brought about."""
    filled = determinant.filled
    cancelled = hamiltonian.one_electron * (filled[:, :, None] & ~filled[:, None, :])
    return bool(np.abs(cancelled).max() > _CANCELLED * max(determinant.gradient, _NORMAL))


def _no_solution(lowest: Determinant) -> str:
    cause = (
        "cannot tell which orbitals are occupied: these are not Hartree-Fock orbitals, or the "
        "integrals are damaged. "
        f"The lowest determinant ({lowest.energy:.8f} hartree) has Fock "
        f"elements up to {lowest.gradient:.1e} between occupied and virtual orbitals"
    )
    if _turn(lowest) < _SLIGHT_TURN:
        return f"{cause}; to use it anyway, pass {_option(lowest)}"
    return (
        f"{cause}, and is no start for coupled cluster. Run an SCF on the integrals first, as "
        "chem.from_pyscf(pyscf.tools.fcidump.to_scf(path).run()) does"
    )


def _turn(determinant: Determinant) -> float:
    """About the largest angle between its occupied orbitals and Hartree-Fock's."""
    angles = [0.0]
    for fock, filled in zip(determinant.fock, determinant.filled, strict=True):
        (below, o), (above, v) = (np.linalg.eigh(fock[np.ix_(x, x)]) for x in (filled, ~filled))
        if (gaps := above - below[:, None]).size:
            coupling = o.T @ fock[np.ix_(filled, ~filled)] @ v
            angles.append(float(np.linalg.norm(coupling / gaps, 2)) if gaps.min() > 0 else np.inf)
    return max(angles)


def _in_order_of_energy(determinant: Determinant) -> bool:
    """Whether the orbitals ascend in this determinant's field, and are too many for luck."""
    levels = determinant.levels
    if determinant.restricted:
        levels = levels.mean(axis=0)
    return levels.shape[-1] > 4 and bool((np.diff(levels) > -_NORMAL).all())


def _option(determinant: Determinant) -> str:
    return f"--occupied {listed(determinant.numbers)}"
