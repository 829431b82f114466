"""What a calculation reports: events while it runs, and its result."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tilewise as tw
from tilewise.chem.hamiltonian import Floats


@dataclass(frozen=True)
class Started:
    """The reference determinant is settled, and the integrals are about to be unpacked."""

    e_hf: float
    occupied: tuple[int, ...]
    frozen: int
    virtual: int
    device: str


@dataclass(frozen=True)
class Iteration:
    """A CCSD iteration has ended. Iteration 0 is MP2, which has no change and no step."""

    number: int
    energy: float  # the correlation part
    change: float | None
    step: float | None  # the norm of the update to the amplitudes
    seconds: float


@dataclass(frozen=True)
class TriplesSlices:
    """So many slices of (T) have ended."""

    done: int
    total: int


Event: TypeAlias = Started | Iteration | TriplesSlices


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of ``ccsd``, with energies in hartree.

    Attributes
    ----------
    e_hf
        The energy of the reference determinant, with the core energy.
    e_mp2, e_ccsd, e_triples
        Correlation parts. ``e_triples`` is None unless (T) was asked for and CCSD converged.
    converged
        If False, ``e_ccsd`` and the amplitudes are those of the last iteration.
    occupied
        The occupied orbitals, frozen ones included, numbered from 1 as in the file.
    t1, t2
        The amplitudes [i, a] and [i, j, a, b], on ``device``.
    orbitals
        The amplitudes' orbitals, occupied and then virtual, as columns over the Hamiltonian's.
    excitations
        Singlet excitation energies; a ground-state calculation has none.
    """

    e_hf: float
    e_mp2: float
    e_ccsd: float
    e_triples: float | None
    iterations: int
    converged: bool
    seconds_per_iteration: float
    occupied: tuple[int, ...]
    frozen: int
    device: str
    t1: tw.Array = field(repr=False)
    t2: tw.Array = field(repr=False)
    orbitals: Floats = field(repr=False)
    excitations: tuple[float, ...] = ()

    @property
    def e_total(self) -> float:
        """The total energy at the highest level that was computed."""
        return self.e_hf + self.e_ccsd + (self.e_triples or 0.0)

    def to_dict(self) -> dict[str, Any]:
        """The fields of the command's JSON."""
        return {
            "e_hf": self.e_hf,
            "e_mp2": self.e_mp2,
            "e_ccsd": self.e_ccsd,
            "e_triples": self.e_triples,
            "e_total": self.e_total,
            "excitations": list(self.excitations),
            "iterations": self.iterations,
            "converged": self.converged,
            "seconds_per_iteration": self.seconds_per_iteration,
            "occupied": list(self.occupied),
            "frozen": self.frozen,
            "device": self.device,
        }
