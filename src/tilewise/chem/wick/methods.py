"""Coupled-cluster methods as operators. No equation is written out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewise.chem.wick.operators import (
    MOST_RANK,
    Operator,
    commutator,
    deexcitation,
    excitation,
    operator,
    similarity,
)
from tilewise.errors import InvalidError

F, V = operator(1, "f"), operator(2, "v")
DRESSED_F, DRESSED_V = operator(1, "fdressed"), operator(2, "vdressed")

_LEVELS = "sdtqph"


@dataclass(frozen=True)
class Correction:
    """Σ <0|left|μ> <μ|right|0> / (difference of orbital energies), over the determinants of a rank.

    It is summed in slices, so no amplitudes of that rank are stored.

    Args:
        rank: The excitation rank of the determinants μ.
        left: The operator on the left of μ.
        right: The operator on the right of μ.

    Examples:
        >>> from tilewise.chem import wick
        >>> wick.Correction(2, wick.V, wick.V).rank  # the energy of MP2
        2
    """

    rank: int
    left: Operator
    right: Operator

    def __post_init__(self) -> None:
        excitation(self.rank)
        if not (isinstance(self.left, Operator) and isinstance(self.right, Operator)):
            raise InvalidError("a correction's left and right must be operators")


@dataclass(frozen=True, eq=False)
class Method:
    """What ``chem.cc`` runs, in terms of ``F``, ``V``, their dressed forms and amplitudes ``t``.

    Args:
        name: For progress and results.
        energy: Its expectation value is the correlation energy.
        residuals: For each rank of the amplitudes that are solved for, the operator whose
            projection on that rank must vanish. Its largest term must be the commutator with the
            Fock matrix.
        perturbative: For each further rank, the operator whose projection, over the differences of
            orbital energies, gives those amplitudes. They are made anew wherever an equation names
            them.
        correction: What is added to the energy at the end.

    Examples:
        >>> from tilewise.chem import wick
        >>> linear = wick.similarity(wick.F + wick.V, wick.excitation(2), order=1)
        >>> wick.Method("LCCD", energy=linear, residuals={2: linear}).name
        'LCCD'
    """

    name: str
    energy: Operator
    residuals: Mapping[int, Operator]
    perturbative: Mapping[int, Operator] = field(default_factory=dict)
    correction: Correction | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable()):
            raise InvalidError(f"a method's name is a line of text, not {self.name!r}")
        if not (
            isinstance(self.energy, Operator) and isinstance(self.correction, Correction | None)
        ):
            raise InvalidError("a method's energy is an operator, and its correction a Correction")
        for given in (self.residuals, self.perturbative):
            if not isinstance(given, Mapping) or not all(
                rank in range(1, MOST_RANK + 1) and isinstance(x, Operator)
                for rank, x in given.items()
            ):
                raise InvalidError(f"expected operators by rank, from 1 to {MOST_RANK}: {given!r}")
        if not self.residuals or set(self.residuals) & set(self.perturbative):
            raise InvalidError("a method needs residuals, and no rank of them may be perturbative")


def method(name: str) -> Method:
    """A method by its name, in either case.

    Args:
        name: ``"ccd"``, ``"ccsd"``, ``"ccsd(t)"``, ``"cc2"``, ``"cc3"``, ``"ccsdt"``,
            ``"ccsdt(q)"``, ``"ccsdtq"``, ``"ccsdtqp"`` or ``"ccsdtqph"``.

    Examples:
        >>> from tilewise.chem import wick
        >>> len(wick.project(wick.method("ccsdt").residuals[3], 3))
        19
    """
    key, t = name.lower() if isinstance(name, str) else "", {n: excitation(n) for n in range(1, 4)}
    if key == "ccd":
        dressed = similarity(F + V, t[2])
        return Method("CCD", dressed, {2: dressed})
    energy = similarity(F + V, t[1] + t[2])
    if key == "cc2":
        doubles = DRESSED_V + commutator(F, t[2])
        return Method("CC2", energy, _residuals(2) | {2: doubles})
    if key == "cc3":
        full = _residuals(3)
        return Method("CC3", energy, {1: full[1], 2: full[2]}, {3: commutator(DRESSED_V, t[2])})
    if key in ("ccsd(t)", "ccsdt(q)"):
        n, source = 3, commutator(V, t[2])
        if key == "ccsdt(q)":
            n, source = 4, commutator(V, t[3]) + commutator(source, t[2]) / 2
        bra = deexcitation(n - 2, "t") + deexcitation(n - 1, "t")
        return Method(
            key.upper(), energy, _residuals(n - 1), {}, Correction(n, bra * (F + V), source)
        )
    if key.startswith("ccsd") and _LEVELS.startswith(key[2:]):
        return Method(key.upper(), energy, _residuals(len(key) - 2))
    known = "ccd, ccsd, ccsd(t), cc2, cc3, ccsdt, ccsdt(q), ccsdtq, ccsdtqp and ccsdtqph"
    raise InvalidError(f"there is no method {name!r}; there are {known}")


def _residuals(order: int) -> dict[int, Operator]:
    cluster = sum(map(excitation, range(3, order + 1)), excitation(2))
    return dict.fromkeys(range(1, order + 1), similarity(DRESSED_F + DRESSED_V, cluster))
