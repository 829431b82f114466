"""A single determinant of a Hamiltonian's orbitals, with its energy and Fock matrices."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.hamiltonian import (
    Floats,
    Hamiltonian,
    Indices,
    Occupied,
    electrons_by_spin,
    factors,
    orbital_sets,
    pair_numbers,
    repulsion,
)
from tilewise.errors import InvalidError

Filling: TypeAlias = NDArray[np.bool_]  # [spin, orbital]: whether it is occupied
Numbers: TypeAlias = tuple[int, ...] | tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Determinant:
    filled: Filling
    energy: float
    fock: Floats  # [spin, p, q]
    restricted: bool

    @property
    def closed(self) -> bool:
        alike = np.array_equal(*self.filled) and bool(np.ptp(self.fock, axis=0).max() < 1e-9)
        return self.restricted and alike

    @property
    def numbers(self) -> Numbers:
        return numbered(self.filled, by_spin=not self.closed)

    @property
    def levels(self) -> Floats:
        return self.fock.diagonal(axis1=1, axis2=2)

    @cached_property
    def gradient(self) -> float:
        """The largest Fock element that vanishes in a Hartree-Fock solution."""
        moved = self.filled[:, :, None] & ~self.filled[:, None, :]
        coupling = self.fock * moved
        if self.restricted:  # a rotation moves both spins at once
            coupling = coupling.sum(axis=0) / np.maximum(moved.sum(axis=0), 1)
        return float(np.abs(coupling).max())

    @property
    def fills_from_below(self) -> bool:
        return all(
            levels[filled].max(initial=-np.inf) < levels[~filled].min(initial=np.inf)
            for levels, filled in zip(self.levels, self.filled, strict=True)
        )


class MeanField:
    """The Fock matrices as a function of the occupation: f = h + Σ_i g[i]."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        n = hamiltonian.orbitals
        self.hamiltonian = hamiltonian
        self.h = np.broadcast_to(hamiltonian.one_electron, (2, n, n))
        if hamiltonian.spin_potential is not None:
            self.h = self.h + np.multiply.outer([1, -1], hamiltonian.spin_potential)
        self.known: dict[bytes, Determinant] = {}
        self._fields: dict[int, Floats] = {}

    def g(self, i: int) -> Floats:
        """The field of spin orbital i."""
        if i >= self.hamiltonian.orbitals and not self.hamiltonian.unrestricted:
            return self.g(i - self.hamiltonian.orbitals)[::-1]
        self._prepare([i])
        return self._fields[i]

    def _prepare(self, orbitals: list[int]) -> None:
        """Together, they take one pass over fitted integrals."""
        distinct = orbital_sets(self.hamiltonian) * self.hamiltonian.orbitals
        if new := sorted({i % distinct for i in orbitals} - self._fields.keys()):
            self._fields.update(zip(new, _fields_of(self.hamiltonian, np.array(new)), strict=True))

    def determinant(self, filled: Filling) -> Determinant:
        if (key := filled.tobytes()) not in self.known:
            self._prepare(occupied := np.flatnonzero(filled).tolist())
            fock = self.h + sum(map(self.g, occupied))
            levels = (self.h + fock).diagonal(axis1=1, axis2=2)
            energy = float(self.hamiltonian.core_energy + levels[filled].sum() / 2)
            self.known[key] = Determinant(filled, energy, fock, not self.hamiltonian.unrestricted)
        return self.known[key]


def _fields_of(hamiltonian: Hamiltonian, orbitals: Indices) -> Iterator[Floats]:
    """What an electron in each of these spin orbitals adds to the Fock matrices of α and of β."""
    n, sets = hamiltonian.orbitals, orbital_sets(hamiltonian)
    spin_orbitals = np.arange(2 * n).reshape(2, n)
    p, q = spin_orbitals[:sets, :, None], spin_orbitals[:sets, None]
    if hamiltonian.fitted:
        packed = factors(hamiltonian, orbitals, orbitals).T @ hamiltonian.two_electron
    for number, i in enumerate(orbitals.tolist()):
        own, like = np.asarray(i), spin_orbitals[i // n]
        if hamiltonian.fitted:
            row = factors(hamiltonian, own, like)
            coulomb, exchange = packed[number][pair_numbers(hamiltonian)[p, q]], row.T @ row
        else:
            coulomb = repulsion(hamiltonian, own, own, p, q)
            exchange = repulsion(hamiltonian, like[:, None], own, own, like)
        fields = np.broadcast_to(coulomb, (2, n, n)).copy()
        fields[i // n] -= exchange
        yield fields


def as_mask(given: Occupied, orbitals: int, name: str) -> Filling:
    """Check a user's list of orbitals, or pair of lists."""
    try:
        lists: list[object] = list(given)
        by_spin = len(lists) == 2 and all(map(np.iterable, lists))
        rows = [list(map(operator.index, row)) for row in (lists if by_spin else [lists] * 2)]  # type: ignore[call-overload]
    except TypeError:
        raise InvalidError(f"{name} must list orbital numbers, not {given!r}") from None
    mask = np.zeros((2, orbitals), bool)
    for row, numbers in zip(mask, rows, strict=True):
        for number in numbers:
            if not 1 <= number <= orbitals:
                span = f"orbitals are numbered from 1 to {orbitals}"
                raise InvalidError(f"{name} orbital {number} does not exist: {span}")
            if row[number - 1]:
                raise InvalidError(f"{name} orbital {number} is listed twice")
            row[number - 1] = True
    return mask


def numbered(mask: Filling, by_spin: bool) -> Numbers:
    """The orbitals as files and users number them, from 1."""
    alpha, beta = (tuple((np.flatnonzero(row) + 1).tolist()) for row in mask)
    return (alpha, beta) if by_spin else alpha


def as_filling(occupied: Occupied, hamiltonian: Hamiltonian) -> Filling:
    filled = as_mask(occupied, hamiltonian.orbitals, "occupied")
    (alpha, beta), given = electrons_by_spin(hamiltonian), tuple(filled.sum(axis=1).tolist())
    if given != (alpha, beta):
        need = f"{alpha} occupied orbitals"
        if alpha != beta:
            need = f"{alpha} occupied alpha and {beta} beta orbitals in two lists, as in 1-5/1-4"
        found = f"{given[0]} and {given[1]}" if given[0] != given[1] else given[0]
        raise InvalidError(
            f"{hamiltonian.electrons} electrons need {need}, frozen ones included, not {found}"
        )
    return filled


def listed(numbers: Numbers) -> str:
    """As ``--occupied`` takes them."""
    if numbers and isinstance(numbers[0], tuple):
        return "/".join(",".join(map(str, row)) for row in numbers)
    return ",".join(map(str, numbers))
