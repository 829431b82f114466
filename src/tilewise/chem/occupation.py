"""Which of a Hamiltonian's orbitals its Hartree-Fock determinant occupies.

Files often group orbitals by irrep and do not say. The right choice is stationary: the
occupied-virtual block of its Fock matrix vanishes (Brillouin's theorem). Several guesses are
refined by exchanging one orbital at a time, and that test picks among all the choices met.
"""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices
from tilewise.errors import InvalidError

Occupation: TypeAlias = tuple[int, ...]  # ascending, counted from 0

# Bounds on the largest |f[i, a]|, in hartree, after a loosely and a normally converged SCF.
_LOOSE = 2e-3
_NORMAL = 1e-4
_SAME_ENERGY = 1e-7
_NEIGHBOURS = 8


@dataclass(frozen=True, eq=False)
class Determinant:
    """A closed-shell determinant, with its energy and its Fock matrix over all orbitals."""

    occupied: Indices
    virtual: Indices
    energy: float
    fock: Floats

    @property
    def numbers(self) -> tuple[int, ...]:
        """The occupied orbitals as files and users number them, from 1."""
        return tuple(int(i) + 1 for i in self.occupied)

    @property
    def gradient(self) -> float:
        """The largest |f[i, a]|."""
        return float(np.abs(self.fock[np.ix_(self.occupied, self.virtual)]).max(initial=0.0))

    @property
    def fills_from_below(self) -> bool:
        levels = self.fock.diagonal()
        return bool(levels[self.occupied].max() < levels[self.virtual].min(initial=np.inf))


def reference_determinant(hamiltonian: Hamiltonian, occupied: Iterable[int] | None) -> Determinant:
    """The determinant with the given orbitals, numbered from 1, or else the Hartree-Fock one."""
    if occupied is None:
        return _choose(_search(_MeanField(hamiltonian)), hamiltonian.orbital_energies)
    given = _checked(occupied, hamiltonian)
    determinant = _MeanField(hamiltonian).determinant(given)
    if determinant.gradient > _LOOSE:
        warnings.warn(
            "the given occupied orbitals are not a Hartree-Fock solution (the Fock matrix couples "
            f"them to the virtual ones by up to {determinant.gradient:.1e} hartree); "
            "e_hf is the energy of their determinant",
            stacklevel=3,
        )
    return determinant


def _checked(occupied: Iterable[int], hamiltonian: Hamiltonian) -> Occupation:
    try:
        numbers = sorted(operator.index(number) for number in occupied)
    except TypeError:
        raise InvalidError(f"occupied must list orbital numbers, not {occupied!r}") from None
    for position, number in enumerate(numbers):
        if not 1 <= number <= hamiltonian.orbitals:
            span = f"orbitals are numbered from 1 to {hamiltonian.orbitals}"
            raise InvalidError(f"occupied orbital {number} does not exist: {span}")
        if position and number == numbers[position - 1]:
            raise InvalidError(f"occupied orbital {number} is listed twice")
    if 2 * len(numbers) != hamiltonian.electrons:
        raise InvalidError(
            f"{hamiltonian.electrons} electrons need {hamiltonian.electrons // 2} occupied "
            f"orbitals, frozen ones included, not {len(numbers)}"
        )
    return tuple(number - 1 for number in numbers)


class _MeanField:
    """The Fock matrix as a function of the occupation: f = h + Σ_i g[i]."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        self.hamiltonian = hamiltonian
        self.h = hamiltonian.one_electron
        self.orbitals = np.arange(hamiltonian.orbitals)
        i, p, q = np.ix_(self.orbitals, self.orbitals, self.orbitals)
        self.g = 2 * hamiltonian.repulsion(i, i, p, q) - hamiltonian.repulsion(i, p, i, q)
        self.pair_energy = self.g.diagonal(axis1=1, axis2=2)  # 2 J[i, j] - K[i, j]
        self.known: dict[Occupation, Determinant] = {}

    def determinant(self, occupation: Occupation) -> Determinant:
        if occupation not in self.known:
            occupied = np.array(occupation)
            fock = self.h + self.g[occupied].sum(axis=0)
            energy = self.hamiltonian.core_energy + (self.h + fock).diagonal()[occupied].sum()
            virtual = np.delete(self.orbitals, occupied)
            self.known[occupation] = Determinant(occupied, virtual, float(energy), fock)
        return self.known[occupation]

    def lowest(self, levels: Floats) -> Determinant:
        order = np.argsort(levels, kind="stable")
        return self.determinant(tuple(sorted(order[: self.hamiltonian.electrons // 2].tolist())))

    def neighbours(self, start: Determinant) -> list[Determinant]:
        """The lowest determinants that differ from ``start`` by one orbital."""
        i, a = np.ix_(start.occupied, start.virtual)
        f, w = start.fock.diagonal(), self.pair_energy
        rise = 2 * (f[a] - f[i]) + w[i, i] + w[a, a] - 2 * w[i, a]
        best = np.argsort(rise, axis=None, kind="stable")[:_NEIGHBOURS]
        found = []
        for hole, particle in zip(*np.unravel_index(best, rise.shape), strict=True):
            occupied = [*np.delete(start.occupied, hole).tolist(), int(start.virtual[particle])]
            found.append(self.determinant(tuple(sorted(occupied))))
        return found

    def guesses(self) -> Iterator[Determinant]:
        yield self.lowest(self.orbitals.astype(float))
        if self.hamiltonian.orbital_energies is not None:
            yield self.lowest(self.hamiltonian.orbital_energies)
        yield self.lowest(self.h.diagonal())
        yield self.lowest(-self._fitted_occupations())

    def _fitted_occupations(self) -> Floats:
        """Canonical orbitals make f diagonal, which is a linear condition on the occupations."""
        p, q = np.tril_indices(len(self.h), -1)
        matrix = np.vstack([self.g[:, p, q].T, np.ones(len(self.h))])
        target = np.append(-self.h[p, q], self.hamiltonian.electrons // 2)
        return np.asarray(np.linalg.lstsq(matrix, target, rcond=1e-8)[0], float)


def _search(field: _MeanField) -> list[Determinant]:
    """Every determinant met on the way down from each guess; the file's order comes first."""
    measures: list[Callable[[Determinant], float]] = [lambda d: d.energy, lambda d: d.gradient]
    for current in field.guesses():
        for measure in measures:
            while (best := min([current, *field.neighbours(current)], key=measure)) is not current:
                current = best
    return list(field.known.values())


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
        stationary = prefer(lambda d: bool(np.abs(d.fock.diagonal() - energies).max() <= _LOOSE))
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
    levels = determinant.fock.diagonal()
    return len(levels) > 4 and bool((np.diff(levels) > -_NORMAL).all())


def _option(determinant: Determinant) -> str:
    return "--occupied " + ",".join(map(str, determinant.numbers))
