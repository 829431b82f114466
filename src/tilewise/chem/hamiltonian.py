"""A molecule's electronic Hamiltonian over real orthonormal orbitals, held on the host.

Where a method takes *spin orbitals*, p < n is orbital p with spin α, and n + p is the same with β.
"""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
# Orbitals numbered from 1: the doubly occupied ones, or a list for α and a list for β.
Occupied: TypeAlias = Sequence[int] | Sequence[Sequence[int]]


def pair_count(n: int) -> int:
    """The number of pairs p ≥ q among n things."""
    return n * (n + 1) // 2


def pair_index(p: Indices, q: Indices) -> Indices:
    """The place of (p, q), in either order, in a lower triangle packed row by row."""
    # The larger of the two is the one with the row first; this keeps the products unbroadcast.
    return np.maximum((p * (p + 1) >> 1) + q, (q * (q + 1) >> 1) + p)


@dataclass(frozen=True, eq=False)
class Hamiltonian:
    """The integrals over n orbitals, in hartree.

    Attributes
    ----------
    electrons
        Their number.
    one_electron
        The symmetric matrix h[p, q]; for unrestricted orbitals, one for α and one for β.
    two_electron
        With the pairs p ≥ q numbered row by row, and those of unrestricted β orbitals after
        those of α: either the packed lower triangle of the matrix (pq|rs), or the factors
        B[L, pq] of its density fitting, (pq|rs) = Σ B[L, pq] B[L, rs].
    core_energy
        The constant term: nuclear repulsion, and any core that was folded into the integrals.
    orbital_energies
        As the source gives them, if it does. They only help to find the occupied orbitals.
    spin
        The number of α electrons less the number of β electrons.
    irreps
        The orbitals' irreps in D2h or a subgroup, in Molpro's or PySCF's numbering; a row for each
        spin if they differ. They are checked against the integrals before they are used.
    occupied
        The reference determinant, as ``ccsd`` takes it, if the source knows it.
    dipole
        The matrices of x, y and z, each shaped as ``one_electron``, for polarisabilities.
    """

    electrons: int
    one_electron: Floats = field(repr=False)
    two_electron: Floats = field(repr=False)
    core_energy: float = 0.0
    orbital_energies: Floats | None = field(default=None, repr=False)
    _: KW_ONLY
    spin: int = 0
    irreps: Sequence[int] | Sequence[Sequence[int]] | None = field(default=None, repr=False)
    occupied: Occupied | None = field(default=None, repr=False)
    dipole: Floats | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if np.ndim(self.one_electron) < 2:
            raise InvalidError("one_electron must be a matrix, or one matrix for each spin")
        n, pairs = self.orbitals, self.orbital_sets * pair_count(self.orbitals)
        matrix = (2, n, n) if self.unrestricted else (n, n)
        shapes = {
            "one_electron": matrix,
            "two_electron": (len(self.two_electron), pairs)
            if self.fitted
            else (pair_count(pairs),),
            **({} if self.orbital_energies is None else {"orbital_energies": (n,)}),
            **({} if self.dipole is None else {"dipole": (3, *matrix)}),
        }
        for name, shape in shapes.items():
            value = getattr(self, name)
            if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != float:
                raise InvalidError(f"{name} must be a float64 NumPy array of shape {shape}")
            if not np.isfinite(value.sum()):
                raise InvalidError(f"{name} holds a value that is not finite")
            if value.ndim > 1 and name != "two_electron" and _asymmetry(value) > 1e-8:
                raise InvalidError(f"{name} must be symmetric in its last two axes")
        if self.irreps is not None:
            labels = np.array(self.irreps, object)
            if labels.shape not in ((n,), matrix[:-1]) or not all(map(_is_whole, labels.flat)):
                raise InvalidError(f"irreps must give a whole number for each of {n} orbitals")
        if (
            not (_is_whole(self.electrons) and _is_whole(self.spin) and self.electrons > 0)
            or (self.electrons + self.spin) % 2
            or not all(0 <= count <= n for count in self.electrons_by_spin)
        ):
            state = f"state with spin={self.spin}" if self.spin else "closed shell"
            raise InvalidError(f"{self.electrons} electrons make no {state} in {n} orbitals")

    @property
    def orbitals(self) -> int:
        """The number of spatial orbitals."""
        return int(np.shape(self.one_electron)[-1])

    @property
    def unrestricted(self) -> bool:
        """Whether each spin has orbitals of its own."""
        return np.ndim(self.one_electron) == 3

    @property
    def orbital_sets(self) -> int:
        return 1 + self.unrestricted

    @property
    def fitted(self) -> bool:
        """Whether ``two_electron`` holds the factors of a density fitting."""
        return np.ndim(self.two_electron) == 2

    @property
    def electrons_by_spin(self) -> tuple[int, int]:
        return (self.electrons + self.spin) // 2, (self.electrons - self.spin) // 2

    def repulsion(self, p: Indices, q: Indices, r: Indices, s: Indices) -> Floats:
        """(pq|rs) for arrays of spin orbitals that broadcast together, counted from 0."""
        if self.fitted:
            return np.asarray(np.einsum("l...,l...", self.factors(p, q), self.factors(r, s)))
        pq, rs = self._pairs[p, q], self._pairs[r, s]
        if min(pq.min(initial=0), rs.min(initial=0)) >= 0:
            return self.two_electron.take(pair_index(pq, rs))
        return self.two_electron.take(pair_index(pq, rs), mode="clip") * ((pq >= 0) & (rs >= 0))

    def factors(self, p: Indices, q: Indices, functions: Indices | None = None) -> Floats:
        """B[:, pq] of a density fitting, or B[functions, pq], for arrays of spin orbitals."""
        pq = self._pairs[p, q]
        rows = slice(None) if functions is None else functions
        return np.asarray(self.two_electron[rows, pq] * (pq >= 0))

    def field_of(self, i: int) -> Floats:
        """What an electron in spin orbital i adds to the Fock matrices of α and of β."""
        n = self.orbitals
        spin_orbitals = np.arange(2 * n).reshape(2, n)
        own, like = np.asarray(i), spin_orbitals[i // n]
        p, q = spin_orbitals[: self.orbital_sets, :, None], spin_orbitals[: self.orbital_sets, None]
        if self.fitted:
            coulomb = (self.factors(own, own) @ self.two_electron)[self._pairs[p, q]]
            exchange = self.factors(own, like).T @ self.factors(own, like)
        else:
            coulomb = self.repulsion(own, own, p, q)
            exchange = self.repulsion(own, like[:, None], own, like)
        fields = np.broadcast_to(coulomb, (2, n, n)).copy()
        fields[i // n] -= exchange
        return fields

    @cached_property
    def _pairs(self) -> Indices:
        """The number of each pair of spin orbitals; -1 where their spins differ."""
        n = self.orbitals
        table, p = np.full((2 * n, 2 * n), -1), np.arange(n)
        table[:n, :n] = pair_index(p[:, None], p)
        table[n:, n:] = table[:n, :n] + self.unrestricted * pair_count(n)
        return table


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _asymmetry(matrices: Floats) -> float:
    return float(np.abs(matrices - matrices.swapaxes(-1, -2)).max(initial=0.0))
