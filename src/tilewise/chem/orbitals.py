"""The correlated orbitals: semicanonical, and without the frozen core."""

import warnings
from dataclasses import dataclass

import numpy as np

from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.occupation import Determinant
from tilewise.errors import InvalidError

# Leaving out Fock elements below this changes MP2 and (T) by less than 1e-9 hartree.
NEGLIGIBLE_FOCK = 1e-8
_DEGENERATE = 1e-6


@dataclass(frozen=True, eq=False)
class Space:
    """The occupied or the virtual orbitals, chosen so that their block of f is diagonal."""

    source: Indices  # the Hamiltonian's orbitals that they are made of
    rotation: Floats | None  # their coefficients over those, in columns; None for the identity
    energies: Floats

    def __len__(self) -> int:
        return len(self.energies)

    def coefficients(self, orbitals: int) -> Floats:
        """Their coefficients over all of the Hamiltonian's orbitals, in columns."""
        matrix = np.eye(orbitals)[:, self.source]
        return matrix if self.rotation is None else matrix @ self.rotation


def correlated_spaces(reference: Determinant, frozen: int) -> tuple[Space, Space]:
    """The occupied orbitals less the ``frozen`` lowest in energy, and the virtual ones."""
    occupied = _freeze(_semicanonical(reference.fock, reference.occupied), frozen)
    virtual = _semicanonical(reference.fock, reference.virtual)
    if (np.abs(occupied.energies[:, None] - virtual.energies) < _DEGENERATE).any():
        raise InvalidError(
            "an occupied and a virtual orbital have the same energy, so MP2 and (T) diverge: "
            "this is not a closed shell"
        )
    return occupied, virtual


def _semicanonical(fock: Floats, source: Indices) -> Space:
    block = fock[np.ix_(source, source)]
    if np.abs(np.tril(block, -1)).max(initial=0.0) < NEGLIGIBLE_FOCK:
        return Space(source, None, block.diagonal().copy())
    energies, rotation = np.linalg.eigh(block)
    # Fix the signs, so that nearly canonical orbitals stay nearly as they were.
    largest = rotation[np.abs(rotation).argmax(axis=0), np.arange(len(source))]
    return Space(source, rotation * np.sign(largest), np.asarray(energies, float))


def _freeze(space: Space, count: int) -> Space:
    if count > len(space):
        raise InvalidError(f"cannot freeze {count} orbitals: only {len(space)} are occupied")
    order = np.argsort(space.energies, kind="stable")
    if 0 < count < len(space) and np.diff(space.energies[order])[count - 1] < _DEGENERATE:
        warnings.warn(
            f"freezing {count} orbitals splits a degenerate shell, so the energies may depend "
            "on how its orbitals are oriented",
            stacklevel=4,
        )
    active = np.sort(order[count:])
    if space.rotation is None:
        return Space(space.source[active], None, space.energies[active])
    return Space(space.source, space.rotation[:, active], space.energies[active])
