"""A molecule's electronic Hamiltonian over real orthonormal orbitals, held on the host."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]


def pair_count(n: int) -> int:
    """The number of pairs p ≥ q among n things."""
    return n * (n + 1) // 2


def pair_index(p: Indices, q: Indices) -> Indices:
    """The place of (p, q), in either order, in a lower triangle packed row by row."""
    # The larger of the two is the one with the row first; this keeps the products unbroadcast.
    return np.maximum((p * (p + 1) >> 1) + q, (q * (q + 1) >> 1) + p)


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    """The integrals of a closed-shell system, in hartree.

    Attributes
    ----------
    electrons
        Their number, which is even.
    one_electron
        The symmetric matrix h[p, q].
    two_electron
        The unique integrals (pq|rs) with p ≥ q, r ≥ s and pq ≥ rs, as one packed triangle.
    core_energy
        The constant term: nuclear repulsion, and any core that was folded into the integrals.
    orbital_energies
        As the source gives them, if it does. They only help to find the occupied orbitals.
    """

    electrons: int
    one_electron: Floats = field(repr=False)
    two_electron: Floats = field(repr=False)
    core_energy: float = 0.0
    orbital_energies: Floats | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        n = self.orbitals
        shapes = {"one_electron": (n, n), "two_electron": (pair_count(pair_count(n)),)}
        if self.orbital_energies is not None:
            shapes["orbital_energies"] = (n,)
        for name, shape in shapes.items():
            value = getattr(self, name)
            if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != float:
                raise InvalidError(f"{name} must be a float64 NumPy array of shape {shape}")
            if not np.isfinite(value.sum()):
                raise InvalidError(f"{name} holds a value that is not finite")
        if self.electrons % 2 or not 0 < self.electrons <= 2 * n:
            raise InvalidError(f"{self.electrons} electrons make no closed shell in {n} orbitals")

    @property
    def orbitals(self) -> int:
        """The number of spatial orbitals."""
        return len(self.one_electron)

    def repulsion(self, p: Indices, q: Indices, r: Indices, s: Indices) -> Floats:
        """The integrals (pq|rs) for arrays of orbitals that broadcast together, counted from 0."""
        return self.two_electron.take(pair_index(pair_index(p, q), pair_index(r, s)))
