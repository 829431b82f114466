"""What is settled on the host before any block of integrals is made."""

from dataclasses import dataclass

import numpy as np

from tilewise.chem.determinant import Determinant
from tilewise.chem.hamiltonian import Floats, Hamiltonian
from tilewise.chem.orbitals import Space
from tilewise.chem.point_group import PointGroup


@dataclass(frozen=True, eq=False)
class Problem:
    hamiltonian: Hamiltonian
    reference: Determinant
    group: PointGroup
    spaces: tuple[Space, Space]  # occupied and virtual
    triples: bool
    roots: int
    density: bool
    frequencies: list[float]

    @property
    def orbitals(self) -> Floats:
        """As ``Result`` has them."""
        columns = np.hstack([space.coefficients for space in self.spaces])
        return columns[: self.hamiltonian.orbitals] if self.reference.closed else columns
