"""Which of a Hamiltonian's orbitals its Hartree-Fock determinant occupies.

Files often group orbitals by irrep and do not say. The right choice is stationary: the
occupied-virtual block of its Fock matrix vanishes (Brillouin's theorem). Several guesses are
refined by exchanging one orbital at a time, and that test picks among all the choices met.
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


def reference_determinant(hamiltonian: Hamiltonian, occupied: Occupied | None) -> Determinant:
    """The determinant with the given orbitals, numbered from 1, or else the Hartree-Fock one."""
    if occupied is None:
        occupied = hamiltonian.occupied
    if occupied is None:
        return _choose(_Search(hamiltonian).candidates(), hamiltonian.orbital_energies)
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


def _choose(candidates: list[Determinant], energies: Floats | None) -> Determinant:
    def prefer(test: Callable[[Determinant], bool]) -> list[Determinant]:
        return [d for d in stationary if test(d)] or stationary

    listed_first = candidates[0]
    candidates = sorted(candidates, key=lambda d: d.energy)
    stationary = [d for d in candidates if d.gradient <= _LOOSE]
    if not stationary:
        lowest = candidates[0]
        raise InvalidError(
            "cannot tell which orbitals are occupied: no choice tried is a Hartree-Fock solution, "
            "so these are other orbitals or the integrals are damaged. The lowest determinant "
            f"({lowest.energy:.8f} hartree) has Fock elements up to {lowest.gradient:.1e} between "
            f"occupied and virtual orbitals; to use it anyway, pass {_option(lowest)}"
        )

    # In a small basis, symmetry alone can make several determinants stationary.
    if energies is not None:
        stationary = prefer(lambda d: bool(abs(d.levels.mean(axis=0) - energies).max() <= _LOOSE))
    stationary = prefer(lambda d: d.fills_from_below)
    if listed_first in stationary and _in_order_of_energy(listed_first):
        return listed_first
    bound = max(_NORMAL, 10 * min(d.gradient for d in stationary))
    best, *others = prefer(lambda d: d.gradient <= bound)
    rivals = [d for d in others if d is listed_first or d.energy - best.energy < _SAME_ENERGY]
    if rivals:
        choices = " or ".join(f"{_option(d)} ({d.energy:.8f} hartree)" for d in [best, *rivals[:3]])
        raise InvalidError(
            "the occupied orbitals are ambiguous: several choices are Hartree-Fock solutions; "
            f"pass {choices}"
        )
    return best


def _in_order_of_energy(determinant: Determinant) -> bool:
    """Whether the orbitals ascend in this determinant's field, and are too many for luck."""
    levels = determinant.levels
    if determinant.restricted:
        levels = levels.mean(axis=0)
    return levels.shape[-1] > 4 and bool((np.diff(levels) > -_NORMAL).all())


def _option(determinant: Determinant) -> str:
    return f"--occupied {listed(determinant.numbers)}"
