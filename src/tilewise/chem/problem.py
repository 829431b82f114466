"""What is settled on the host before any block of integrals is made."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewise.chem.agreement import common_hamiltonian
from tilewise.chem.determinant import Determinant, Filling, as_mask
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, Occupied
from tilewise.chem.occupation import reference_determinant
from tilewise.chem.orbitals import Space, correlated_spaces
from tilewise.chem.point_group import PointGroup, point_group
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.sectors import combined, counted, negated, pair_labels

# With fewer elements, planning a program or a packed array takes longer than it would save.
_LARGE = 1 << 19


@dataclass(frozen=True, eq=False)
class Problem:
    """The same on all ranks, but for ``rotation``."""

    hamiltonian: Hamiltonian
    reference: Determinant
    group: PointGroup
    spaces: tuple[Space, Space]  # occupied and virtual
    frozen: int | Filling
    closed: bool  # whether the spaces hold spatial orbitals, and not spin orbitals
    # The Hamiltonian's orbitals over those that this rank was given, if they are others.
    rotation: Floats | None = None

    @property
    def orbitals(self) -> Floats:
        """The correlated orbitals, in columns over the Hamiltonian's."""
        columns = np.hstack([space.coefficients for space in self.spaces])
        return columns[: self.hamiltonian.orbitals] if self.closed else columns

    @property
    def own_orbitals(self) -> Floats:
        """As ``orbitals``, over those that this rank was given."""
        return self.orbitals if self.rotation is None else self.over(self.rotation)

    def elements(self, rank: int) -> int:
        """How many an array of the ground state's amplitudes stores, if it is not packed."""
        return reduce(combined, [counted(single_labels(*self.spaces))] * rank).get(0, 0)

    def is_large(self, rank: int, shares: int = 1) -> bool:
        """Whether equations for amplitudes up to this rank are worth optimising."""
        return self.elements(rank) >= _LARGE * shares

    def over(self, coefficients: Floats) -> Floats:
        """``orbitals`` over some basis, given each set of the Hamiltonian's over it."""
        sets = coefficients[:1] if self.closed else coefficients[[0, -1]]
        return np.vstack(list(sets @ np.stack(np.split(self.orbitals, len(sets)))))

    def own_matrix(self, matrix: Floats) -> Floats:
        """A matrix, or one for each spin, over the orbitals that this rank was given."""
        if (u := self.rotation) is None:
            return matrix
        return np.asarray(u @ matrix @ u.swapaxes(1, 2)).reshape(matrix.shape)


def single_labels(o: Space, v: Space) -> Indices:
    """[i, a]."""
    return pair_labels(o.labels[:, None], negated(v.labels))


def settled(given: Hamiltonian, occupied: Occupied | None, frozen: int | Occupied) -> Problem:
    """Collective."""
    hamiltonian, rotation = common_hamiltonian(given)

    def decide() -> tuple[Determinant, PointGroup, tuple[Space, Space], int | Filling]:
        core = frozen if isinstance(frozen, int) else as_mask(frozen, given.orbitals, "frozen")
        reference, group = reference_determinant(hamiltonian, occupied), point_group(hamiltonian)
        return reference, group, correlated_spaces(reference, group.irreps, core), core

    decided = from_first_rank(decide)
    return Problem(hamiltonian, *decided, decided[0].closed, rotation)
