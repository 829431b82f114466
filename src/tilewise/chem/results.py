"""The outcome of a calculation."""

from dataclasses import dataclass, field
from typing import Any

import tilewise as tw
from tilewise.chem.determinant import Numbers
from tilewise.chem.hamiltonian import Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class ExcitedState:
    """A root of EOM-CCSD, over ``Result.orbitals``.

    Attributes
    ----------
    energy
        Its energy less the ground state's, in hartree.
    irrep
        That of the excitation, in the numbering of the labels, if the point group was used.
    r1, r2
        The right vector, with a sum of squares of 1: [i, a] and [i, j, a, b]. An ionised state has
        [i] and [i, j, b], and an attached one [a] and [j, a, b]. Over spin orbitals, a closed
        shell has its orbitals twice: for α, and then for β.
    leading
        The largest elements, as (the orbitals left, the orbitals entered, amplitude). Each orbital
        has the number, from 1, of the Hamiltonian's that it most resembles; β's are negative.
    oscillator_strength
        In the length gauge, if the density was asked for and the Hamiltonian has its dipole.
    """

    energy: float
    irrep: int | None
    r1: tw.Array = field(repr=False)
    r2: tw.Array = field(repr=False)
    leading: tuple[tuple[tuple[int, ...], tuple[int, ...], float], ...]
    oscillator_strength: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of ``cc`` or ``ccsd``, in atomic units. What was not computed is None, or empty.

    Attributes
    ----------
    e_hf
        The energy of the reference determinant, with the core energy.
    method
        Its name, as ``"CCSD(T)"``.
    e_mp2, e_ccsd, e_cc
        Correlation energies: of MP2, of CCSD if it was solved on the way, and of the method whose
        amplitudes were solved for last.
    e_triples, e_correction
        (T); and the correction of any other method, such as (Q).
    e_fno
        MP2's estimate of what the dropped natural orbitals would add. ``e_total`` includes it.
    unconverged
        The stages that did not converge, whose figures are those of their last iteration. If the
        amplitudes' is among them, nothing else was computed.
    occupied
        The occupied orbitals, frozen ones included, numbered from 1; by spin in an open shell.
    frozen
        The number of frozen orbitals of each spin; or the orbitals, if they were listed.
    t1, t2, l1, l2
        The amplitudes of T and of Λ, [i, a] and [i, j, a, b], on ``device``.
    amplitudes
        Those of every rank that was solved for: ``(t1, t2, t3)`` for CCSDT.
    orbitals
        The amplitudes' orbitals, occupied and then virtual, as columns over the Hamiltonian's. In
        an open shell they are spin orbitals, over those of α and then of β.
    coefficients
        The same over orthogonalised atomic orbitals, if the Hamiltonian has its ``coefficients``.
    excitations, excitation_irreps
        The energies of the roots; and their irreps, if the point group was used.
    states
        An ``ExcitedState`` for each root.
    density
        The one-particle density over the Hamiltonian's orbitals; one for each spin if open.
    polarizabilities
        A 3×3 tensor for each frequency.
    """

    e_hf: float
    e_mp2: float
    e_ccsd: float | None
    e_cc: float
    method: str
    iterations: int
    seconds_per_iteration: float
    t1_diagnostic: float
    occupied: Numbers
    frozen: int | Numbers
    device: str
    amplitudes: tuple[tw.Array, ...] = field(repr=False)
    orbitals: Floats = field(repr=False)
    unconverged: tuple[str, ...] = ()
    coefficients: Floats | None = field(default=None, repr=False)
    e_triples: float | None = None
    e_correction: float | None = None
    e_fno: float | None = None
    excitations: tuple[float, ...] = ()
    excitation_irreps: tuple[int, ...] = ()
    states: tuple[ExcitedState, ...] = field(default=(), repr=False)
    l1: tw.Array | None = field(default=None, repr=False)
    l2: tw.Array | None = field(default=None, repr=False)
    density: Floats | None = field(default=None, repr=False)
    polarizabilities: Floats | None = field(default=None, repr=False)

    @property
    def t1(self) -> tw.Array:
        return self.amplitudes[0]

    @property
    def t2(self) -> tw.Array:
        return self.amplitudes[1]

    @property
    def converged(self) -> bool:
        """Whether every stage converged."""
        return not self.unconverged

    @property
    def e_total(self) -> float:
        """The total energy at the highest level that was computed."""
        corrections = self.e_triples, self.e_correction, self.e_fno
        return sum(filter(None, corrections), self.e_hf + self.e_cc)

    def to_dict(self) -> dict[str, Any]:
        """The fields of the command's JSON."""
        return {name: _with_lists(getattr(self, name)) for name in _JSON_FIELDS}


_JSON_FIELDS = (
    *("e_hf", "e_mp2", "e_ccsd", "e_triples", "e_total", "excitations", "excitation_irreps"),
    *("iterations", "converged", "seconds_per_iteration", "t1_diagnostic"),
    *("occupied", "frozen", "device", "e_fno", "method", "e_cc", "e_correction"),
)


def _with_lists(value: Any) -> Any:
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value
