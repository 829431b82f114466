"""The outcome of a calculation."""

from dataclasses import dataclass, field
from typing import Any

import tilewise as tw
from tilewise.chem.determinant import Numbers
from tilewise.chem.hamiltonian import Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class ExcitedState:
    """A root of EOM-CCSD, over ``Result.orbitals``.

    Attributes:
        energy: Its energy less the ground state's, in hartree.
        irrep: That of the excitation, in the numbering of the labels, if the point group was used.
        r1: The singles of the right vector, whose squares sum to 1 with those of ``r2``. They are
            indexed [i, a], or [i] for an ionised state and [a] for an attached one. Over spin
            orbitals, a closed shell has its orbitals twice: for α, and then for β.
        r2: Its doubles, indexed [i, j, a, b], or [i, j, b] for an ionised state and [j, a, b] for
            an attached one.
        leading: The largest elements, as (the orbitals left, the orbitals entered, amplitude). Each
            orbital has the number, from 1, of the Hamiltonian's that it most resembles; β's are
            negative.
        oscillator_strength: In the length gauge, if the density was asked for and the Hamiltonian
            has its dipole.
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

    Attributes:
        e_hf: The energy of the reference determinant, with the core energy.
        method: Its name, as ``"CCSD(T)"``.
        e_mp2: The correlation energy of MP2.
        e_ccsd: That of CCSD, if it was solved on the way.
        e_method: That of a method other than CCSD, without its correction.
        e_triples: The (T) correction.
        e_correction: The correction of any other method, such as (Q).
        iterations: How many iterations the amplitudes took.
        seconds_per_iteration: The time of one of them.
        t1_diagnostic: Above about 0.02, it suggests that one determinant is a poor reference.
        device: The device that holds the arrays.
        e_fno: MP2's estimate of what the dropped natural orbitals would add. ``e_total`` includes
            it.
        unconverged: The stages that did not converge, whose figures are those of their last
            iteration. If the amplitudes' is among them, nothing else was computed.
        occupied: The occupied orbitals, frozen ones included, numbered from 1; by spin in an open
            shell.
        frozen: The number of frozen orbitals of each spin; or the orbitals, if they were listed.
        t1: The singles amplitudes, indexed [i, a].
        t2: The doubles amplitudes, indexed [i, j, a, b].
        l1: The singles of Λ, indexed as ``t1`` is.
        l2: The doubles of Λ, indexed as ``t2`` is.
        higher_amplitudes: The triples and any amplitudes beyond them, if they were solved for.
        orbitals: The amplitudes' orbitals, occupied and then virtual, as columns over the
            Hamiltonian's. In an open shell they are spin orbitals, over those of α and then of β.
        coefficients: The same over orthogonalised atomic orbitals, if the Hamiltonian has its
            ``coefficients``.
        excitations: The energies of the roots.
        excitation_irreps: Their irreps, if the point group was used.
        states: An ``ExcitedState`` for each root.
        density: The one-particle density over the Hamiltonian's orbitals; one for each spin if
            open.
        polarizabilities: A 3×3 tensor for each frequency.
    """

    e_hf: float
    e_mp2: float
    e_ccsd: float | None
    iterations: int
    seconds_per_iteration: float
    t1_diagnostic: float
    occupied: Numbers
    frozen: int | Numbers
    device: str
    t1: tw.Array = field(repr=False)
    t2: tw.Array = field(repr=False)
    orbitals: Floats = field(repr=False)
    method: str = "CCSD"
    e_method: float | None = None
    higher_amplitudes: tuple[tw.Array, ...] = field(default=(), repr=False)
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
    def amplitudes(self) -> tuple[tw.Array, ...]:
        """Those of every rank that was solved for: ``(t1, t2, t3)`` for CCSDT."""
        return self.t1, self.t2, *self.higher_amplitudes

    @property
    def e_cc(self) -> float:
        """The correlation energy of the method whose amplitudes were solved for last."""
        return next(energy for energy in (self.e_method, self.e_ccsd) if energy is not None)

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
