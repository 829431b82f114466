"""An electronic Hamiltonian with real integrals over orthonormal orbitals, held on the host.

Among *spin orbitals*, p < n is orbital p with spin α, and n + p is the same with β.
"""

import hashlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise.comm.lookups import SpreadVector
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


@dataclass(frozen=True, eq=False, repr=False)
class Hamiltonian:
    """The integrals over n orbitals, in hartree.

    Args:
        electrons: Their number.
        one_electron: The symmetric matrix h[p, q]; for unrestricted orbitals, one for α and one for
            β.
        two_electron: With the pairs p ≥ q numbered row by row, and those of unrestricted β orbitals
            after those of α: either the packed lower triangle of the matrix (pq|rs), or the factors
            B[L, pq] of its density fitting, (pq|rs) = Σ B[L, pq] B[L, rs].
        core_energy: The constant term: nuclear repulsion, and any core that was folded into the
            integrals.
        orbital_energies: As the source gives them, if it does. They only help to find the occupied
            orbitals.
        spin: The number of α electrons less the number of β electrons.
        irreps: The orbitals' irreps in D2h or a subgroup, in Molpro's or PySCF's numbering; a row
            for each spin if they differ. They stay as the source gave them: a product is the XOR of
            PySCF's numbers modulo 10, or of Molpro's less one. ``ccsd`` checks them against the
            integrals.
        occupied: The reference determinant, as ``ccsd`` takes it, if the source knows it. An
            FCIDUMP file does not; ``Result.occupied`` then has what was found.
        dipole: The matrices of x, y and z, each shaped as ``one_electron``, for polarisabilities.
        crossed: Only for integrals with fourfold symmetry, as plane waves have: the triangle of
            (pq|sr), packed as that of (pq|rs) is, with p ≥ q and r ≥ s.
        spin_potential: A symmetric matrix that α electrons feel beside ``one_electron``, and β ones
            negated.
        coefficients: The orbitals over symmetrically orthogonalised atomic orbitals, [set, atomic,
            orbital]. They relate the orbitals of two geometries, or those of ranks that each ran an
            SCF.

    Examples:
        >>> from tilewise import chem
        >>> chem.Hamiltonian(2, np.array([[-1.9]]), np.array([1.0])).orbitals
        1
    """

    electrons: int
    one_electron: Floats
    two_electron: Floats
    core_energy: float = 0.0
    _: KW_ONLY
    orbital_energies: Floats | None = None
    spin: int = 0
    irreps: Sequence[int] | Sequence[Sequence[int]] | None = None
    occupied: Occupied | None = None
    dipole: Floats | None = None
    crossed: Floats | None = None
    spin_potential: Floats | None = None
    coefficients: Floats | None = None

    def __post_init__(self) -> None:
        for name in ("one_electron", "two_electron"):
            if not isinstance(value := getattr(self, name), np.ndarray | SpreadVector):
                raise InvalidError(f"{name} must be a NumPy array, not {type(value).__name__}")
        if self.one_electron.ndim < 2:
            raise InvalidError("one_electron must be a matrix, or one matrix for each spin")
        if not isinstance(self.core_energy, numbers.Real) or not math.isfinite(self.core_energy):
            raise InvalidError(f"core_energy must be a finite number, not {self.core_energy!r}")
        n, pairs = self.orbitals, orbital_sets(self) * pair_count(self.orbitals)
        matrix = (2, n, n) if self.unrestricted else (n, n)
        shapes = {
            "one_electron": matrix,
            "two_electron": (len(self.two_electron), pairs)
            if self.fitted
            else (pair_count(pairs),),
            "orbital_energies": (n,),
            "dipole": (3, *matrix),
            "crossed": (pair_count(pairs),),
            "spin_potential": (n, n),
            "coefficients": (orbital_sets(self), *np.shape(self.coefficients)[1:2], n),
        }
        if self.fitted and self.crossed is not None:
            raise InvalidError("density-fitted integrals have eightfold symmetry, and no crossed")
        for name, shape in shapes.items():
            # The command spreads integrals over its ranks, after the first has checked them.
            if (value := getattr(self, name)) is None or isinstance(value, SpreadVector):
                continue
            if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != float:
                raise InvalidError(f"{name} must be a float64 NumPy array of shape {shape}")
            if not np.isfinite(value.sum()):
                raise InvalidError(f"{name} holds a value that is not finite")
            # Every look-up in a strided array would first copy all of it.
            if value.ndim == 1 and not value.flags.contiguous:
                object.__setattr__(self, name, value.copy())
            if name in ("one_electron", "dipole", "spin_potential") and _asymmetry(value) > 1e-8:
                raise InvalidError(f"{name} must be symmetric in its last two axes")
        if self.irreps is not None:
            labels = np.array(self.irreps, object)
            if labels.shape not in ((n,), matrix[:-1]) or not all(map(_is_label, labels.flat)):
                raise InvalidError(f"irreps must give a whole number for each of {n} orbitals")
        if (
            not (_is_whole(self.electrons) and _is_whole(self.spin) and self.electrons > 0)
            or (self.electrons + self.spin) % 2
            or not all(0 <= count <= n for count in electrons_by_spin(self))
        ):
            state = f"state with spin={self.spin}" if self.spin else "closed shell"
            raise InvalidError(f"{self.electrons} electrons make no {state} in {n} orbitals")

    def __repr__(self) -> str:
        kinds = ", unrestricted" * self.unrestricted + ", density-fitted" * self.fitted
        sizes = f"{self.electrons} electrons in {self.orbitals} orbitals"
        return f"<tilewise.chem.Hamiltonian: {sizes}, spin={self.spin}{kinds}>"

    @property
    def orbitals(self) -> int:
        """The number of spatial orbitals."""
        return int(np.shape(self.one_electron)[-1])

    @property
    def unrestricted(self) -> bool:
        """Whether each spin has orbitals of its own."""
        return np.ndim(self.one_electron) == 3

    @property
    def fitted(self) -> bool:
        """Whether ``two_electron`` holds the factors of a density fitting."""
        return self.two_electron.ndim == 2

    def repulsion(self, p: ArrayLike, q: ArrayLike, r: ArrayLike, s: ArrayLike) -> Floats:
        """(pq|rs), in chemists' order, for arrays of spin orbitals that broadcast together.

        Those of spin α are 0 to n - 1, which is all that a closed shell needs, and those of β are
        n to 2n - 1. The integral is zero if p and q, or r and s, differ in spin.

        Args:
            p: The first electron's first orbital.
            q: Its second orbital.
            r: The other electron's first orbital.
            s: Its second orbital.
        """
        indices = [np.asarray(x) for x in (p, q, r, s)]
        for x in indices:
            if x.size and (x.dtype.kind not in "iu" or x.min() < 0 or x.max() >= 2 * self.orbitals):
                raise InvalidError(f"spin orbitals are integers from 0 to {2 * self.orbitals - 1}")
        try:
            np.broadcast(*indices)
        except ValueError as error:
            raise InvalidError(f"the spin orbitals do not broadcast together: {error}") from None
        return repulsion(self, *(x.astype(np.int64, copy=False) for x in indices))


def orbital_sets(hamiltonian: Hamiltonian) -> int:
    return 1 + hamiltonian.unrestricted


def electrons_by_spin(hamiltonian: Hamiltonian) -> tuple[int, int]:
    electrons, spin = hamiltonian.electrons, hamiltonian.spin
    return (electrons + spin) // 2, (electrons - spin) // 2


def pair_numbers(hamiltonian: Hamiltonian) -> Indices:
    """The number of each pair of spin orbitals; -1 where their spins differ."""
    return _pair_numbers(hamiltonian.orbitals, hamiltonian.unrestricted)


@lru_cache(maxsize=2)
def _pair_numbers(n: int, unrestricted: bool) -> Indices:
    table, p = np.full((2 * n, 2 * n), -1), np.arange(n)
    table[:n, :n] = pair_index(p[:, None], p)
    table[n:, n:] = table[:n, :n] + unrestricted * pair_count(n)
    return table


def repulsion(hamiltonian: Hamiltonian, p: Indices, q: Indices, r: Indices, s: Indices) -> Floats:
    """``Hamiltonian.repulsion``, for indices that need no check."""
    if hamiltonian.fitted:
        left, right = factors(hamiltonian, p, q), factors(hamiltonian, r, s)
        return np.asarray(np.einsum("l...,l...", left, right))
    pairs, packed = pair_numbers(hamiltonian), hamiltonian.two_electron
    pq, rs = pairs[p, q], pairs[r, s]
    places = pair_index(pq, rs)
    values = packed.take(places, mode="clip")
    if (crossed := hamiltonian.crossed) is not None:
        values = np.where((p - q) * (r - s) < 0, crossed.take(places, mode="clip"), values)
    if min(pq.min(initial=0), rs.min(initial=0)) >= 0:
        return values
    return values * ((pq >= 0) & (rs >= 0))


def factors(hamiltonian: Hamiltonian, p: Indices, q: Indices) -> Floats:
    """B[:, pq] of a density fitting, for arrays of spin orbitals."""
    pq = pair_numbers(hamiltonian)[p, q]
    return np.asarray(hamiltonian.two_electron[:, pq] * (pq >= 0))


def digest(*arrays: object) -> NDArray[np.uint8]:
    """The SHA-256 of their shapes and bits."""
    state = hashlib.sha256()
    for given in arrays:
        array = given if isinstance(given, SpreadVector) else np.ascontiguousarray(given)
        state.update(repr(array.shape).encode())
        for piece in array.pieces() if isinstance(array, SpreadVector) else [array]:
            state.update(piece.data)
    return np.frombuffer(state.digest(), np.uint8)


def _is_label(value: object) -> bool:
    return isinstance(value, numbers.Integral) and abs(int(value)) < 2**63


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _asymmetry(matrices: Floats) -> float:
    return float(np.abs(matrices - matrices.swapaxes(-1, -2)).max(initial=0.0))
