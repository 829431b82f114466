"""The correlated orbitals: semicanonical, sorted by spin and irrep, and without the frozen core."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.determinant import Determinant, Filling
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.sectors import BETA, SPATIAL, WITH_SPIN, from_matrix, shared_axis
from tilewise.errors import InvalidError

# Leaving out Fock elements below this changes MP2 and (T) by less than 1e-9 hartree.
NEGLIGIBLE_FOCK = 1e-8
_DEGENERATE = 1e-6
# Tiles are what ranks share out; one process stores neighbours with equal charges as one block.
_EDGE = 32


@dataclass(frozen=True, eq=False)
class Space:
    """The occupied or the virtual orbitals, chosen so that their block of f is diagonal.

    A closed shell has only its α orbitals here.
    """

    coefficients: Floats  # over the Hamiltonian's spin orbitals, in columns
    energies: Floats
    labels: Indices  # sorted
    source: Indices  # the Hamiltonian's spin orbitals that they are made of
    source_labels: Indices  # sorted
    group: str | None  # of the labels as charges; None makes all arrays dense

    def __len__(self) -> int:
        return len(self.energies)

    @cached_property
    def axis(self) -> tw.Axis:
        return shared_axis(self.labels, _EDGE, self.group)

    @cached_property
    def source_axis(self) -> tw.Axis:
        return shared_axis(self.source_labels, _EDGE, self.group)

    @cached_property
    def rotation(self) -> tw.Array | None:
        """The coefficients over ``source``, unless they are the identity."""
        matrix = self.coefficients[self.source]
        if np.array_equal(matrix, np.eye(len(self))):
            return None
        return from_matrix(matrix, self.source_axis, self.axis)


def rotated(block: tw.Array, *spaces: Space) -> tw.Array:
    """Take the last axes of a block from the sources of these spaces to their own orbitals."""
    names = "pqrs"[: block.ndim]
    indices = ",".join(names)
    for name, space in zip(names[-len(spaces) :], spaces, strict=True):
        if space.rotation is not None:
            old, block = block, tw.Array()
            block[indices] = old[indices.replace(name, "x")] * space.rotation[f"x,{name}"]
    return block


class _Orbitals(NamedTuple):
    coefficients: Floats
    energies: Floats
    labels: Indices

    def take(self, chosen: Indices) -> "_Orbitals":
        return _Orbitals(*(part[..., chosen] for part in self))  # type: ignore[arg-type]

    @staticmethod
    def joined(parts: list["_Orbitals"]) -> "_Orbitals":
        return _Orbitals(*map(np.hstack, zip(*parts, strict=True)))


def both_spins(matrices: Floats) -> Floats:
    """One matrix over spin orbitals, from one for each spin or one for both."""
    n = matrices.shape[-1]
    whole = np.zeros((2 * n, 2 * n))
    whole[:n, :n], whole[n:, n:] = np.broadcast_to(matrices, (2, n, n))
    return whole


def correlated_spaces(
    reference: Determinant, irreps: Indices, frozen: int | Filling
) -> tuple[Space, Space]:
    """The occupied and the virtual orbitals, less those marked or so many of each spin's lowest."""
    count, active = (
        (frozen, np.ones_like(reference.filled)) if isinstance(frozen, int) else (0, ~frozen)
    )
    if reference.closed and not np.array_equal(*active):
        raise InvalidError("a closed shell must freeze the same orbitals for both spins")
    n, fock = reference.filled.shape[1], both_spins(reference.fock)
    labels = irreps + np.repeat([0, BETA], n)
    given = _Orbitals(np.eye(2 * n), fock.diagonal(), labels)
    # A restricted core is the same for both spins: doubly occupied, and lowest in their mean field.
    core_fock = both_spins(reference.fock.mean(axis=0)) if reference.restricted else fock
    occupied, virtual = [], []
    for spin, filled in enumerate(reference.filled[: 1 if reference.closed else 2]):
        inner = reference.filled.all(axis=0) if reference.restricted else filled
        shell, outer, empty = (
            given.take(spin * n + np.flatnonzero(chosen & active[spin]))
            for chosen in (inner, filled & ~inner, ~filled)
        )
        if count:
            shell = _without_core(_canonical(core_fock, shell), count)
        occupied.append(_canonical(fock, _Orbitals.joined([shell, outer])))
        virtual.append(_canonical(fock, empty))
        if (np.abs(occupied[-1].energies[:, None] - virtual[-1].energies) < _DEGENERATE).any():
            raise InvalidError(
                "an occupied and a virtual orbital have the same energy, so MP2 and (T) diverge: "
                "no single determinant describes this state"
            )
    group = WITH_SPIN if not reference.closed else SPATIAL if irreps.any() else None
    return _space(occupied, labels, group), _space(virtual, labels, group)


def most_occupied(reference: Determinant, v: Space, density: Floats, cutoff: float) -> Space:
    """The part of a space in which a density over its orbitals is at least ``cutoff``."""
    parts = []
    for label in np.unique(v.labels):
        members = v.labels == label
        occupations, vectors = np.linalg.eigh(density[np.ix_(members, members)])
        kept = occupations >= cutoff
        columns = v.coefficients[:, members] @ vectors[:, kept]
        parts.append(_Orbitals(columns, occupations[kept], np.full(kept.sum(), label)))
    labels = np.zeros(len(v.coefficients), np.int64)
    labels[v.source] = v.source_labels
    return _space(
        [_canonical(both_spins(reference.fock), _Orbitals.joined(parts))], labels, v.group
    )


def _canonical(fock: Floats, orbitals: _Orbitals) -> _Orbitals:
    """Diagonalise f within each label, except where it is as good as diagonal."""
    coefficients = orbitals.coefficients.copy()
    for label in np.unique(orbitals.labels):
        members = orbitals.labels == label
        block = coefficients[:, members].T @ fock @ coefficients[:, members]
        if np.abs(np.tril(block, -1)).max() >= NEGLIGIBLE_FOCK:
            rotation = np.linalg.eigh(block)[1]
            # Fix the signs, so that nearly canonical orbitals stay nearly as they were.
            largest = rotation[np.abs(rotation).argmax(axis=0), np.arange(len(block))]
            coefficients[:, members] = coefficients[:, members] @ (rotation * np.sign(largest))
    return _Orbitals(
        coefficients, (fock @ coefficients * coefficients).sum(axis=0), orbitals.labels
    )


def _without_core(shell: _Orbitals, count: int) -> _Orbitals:
    if count > len(shell.labels):
        raise InvalidError(f"cannot freeze {count} orbitals: only {len(shell.labels)} are occupied")
    order = np.argsort(shell.energies, kind="stable")
    if count < len(order) and np.diff(shell.energies[order])[count - 1] < _DEGENERATE:
        warnings.warn(
            f"freezing {count} orbitals splits a degenerate shell, so the energies may depend "
            "on how its orbitals are oriented",
            stacklevel=4,
        )
    return shell.take(order[count:])


def _space(parts: list[_Orbitals], labels: Indices, group: str | None) -> Space:
    orbitals = _Orbitals.joined(parts)
    places = np.abs(orbitals.coefficients).argmax(axis=0)
    orbitals = orbitals.take(np.lexsort((places, orbitals.labels)))
    source = np.flatnonzero(orbitals.coefficients.any(axis=1))
    source = source[np.argsort(labels[source], kind="stable")]
    return Space(*orbitals, source, labels[source], group)
