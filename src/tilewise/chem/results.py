"""The outcome of a calculation."""

from dataclasses import dataclass, field
from typing import Any

import tilewise as tw
from tilewise.chem.determinant import Numbers
from tilewise.chem.hamiltonian import Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of ``ccsd``, in atomic units. What was not computed is None, or empty.

    Attributes
    ----------
    e_hf
        The energy of the reference determinant, with the core energy.
    e_mp2, e_ccsd, e_triples
        Correlation parts.
    e_fno
        MP2's estimate of what the dropped natural orbitals would add. ``e_total`` includes it.
    unconverged
        The stages that did not converge, whose figures are those of their last iteration. If CCSD
        is among them, nothing else was computed.
    occupied
        The occupied orbitals, frozen ones included, numbered from 1; by spin in an open shell.
    frozen
        The number of frozen orbitals of each spin; or the orbitals, if they were listed.
    t1, t2, l1, l2
        The amplitudes of T and of Λ, [i, a] and [i, j, a, b], on ``device``.
    orbitals
        The amplitudes' orbitals, occupied and then virtual, as columns over the Hamiltonian's. In
        an open shell they are spin orbitals, over those of α and then of β.
    coefficients
        The same over orthogonalised atomic orbitals, if the Hamiltonian has its ``coefficients``.
    excitations, excitation_irreps
        The lowest singlet excitation energies; and their irreps, if the point group was used.
    density
        The one-particle density over the Hamiltonian's orbitals; one for each spin if open.
    polarizabilities
        A 3×3 tensor for each frequency.
    """

    e_hf: float
    e_mp2: float
    e_ccsd: float
    iterations: int
    seconds_per_iteration: float
    t1_diagnostic: float
    occupied: Numbers
    frozen: int | Numbers
    device: str
    t1: tw.Array = field(repr=False)
    t2: tw.Array = field(repr=False)
    orbitals: Floats = field(repr=False)
    unconverged: tuple[str, ...] = ()
    coefficients: Floats | None = field(default=None, repr=False)
    e_triples: float | None = None
    e_fno: float | None = None
    excitations: tuple[float, ...] = ()
    excitation_irreps: tuple[int, ...] = ()
    l1: tw.Array | None = field(default=None, repr=False)
    l2: tw.Array | None = field(default=None, repr=False)
    density: Floats | None = field(default=None, repr=False)
    polarizabilities: Floats | None = field(default=None, repr=False)

    @property
    def converged(self) -> bool:
        """Whether every stage converged."""
        return not self.unconverged

    @property
    def e_total(self) -> float:
        """The total energy at the highest level that was computed."""
        return self.e_hf + self.e_ccsd + (self.e_triples or 0.0) + (self.e_fno or 0.0)

    def to_dict(self) -> dict[str, Any]:
        """The fields of the command's JSON."""
        return {name: _with_lists(getattr(self, name)) for name in _JSON_FIELDS}


_JSON_FIELDS = (
    *("e_hf", "e_mp2", "e_ccsd", "e_triples", "e_total", "excitations", "excitation_irreps"),
    *("iterations", "converged", "seconds_per_iteration", "t1_diagnostic"),
    *("occupied", "frozen", "device", "e_fno"),
)


def _with_lists(value: Any) -> Any:
    return list(map(_with_lists, value)) if isinstance(value, tuple) else value
