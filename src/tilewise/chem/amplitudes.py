"""Singles and doubles, and the form that equations for them take."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tilewise as tw
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.integrals import Integrals
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import sampled

# Makes an empty array; or, when the equations are being differentiated, a symbol for one.
New: TypeAlias = Callable[[], tw.Array]


class Amplitudes(NamedTuple):
    """Singles [i, a] and doubles [i, j, a, b], where i goes to a and j to b."""

    t1: tw.Array
    t2: tw.Array

    def norm(self) -> float:
        return math.hypot(self.t1["i,a"].norm(), self.t2["i,j,a,b"].norm())

    def dot(self, other: "Amplitudes") -> float:
        doubles = self.t2["i,j,a,b"].dot(other.t2["i,j,a,b"])
        return float(self.t1["i,a"].dot(other.t1["i,a"]) + doubles)

    def plus(self, other: "Amplitudes", weight: float = 1.0) -> "Amplitudes":
        t1, t2 = tw.Array(), tw.Array()
        t1["i,a"] = self.t1["i,a"] + weight * other.t1["i,a"]
        t2["i,j,a,b"] = self.t2["i,j,a,b"] + weight * other.t2["i,j,a,b"]
        return Amplitudes(t1, t2)


class Method(NamedTuple):
    """The equations for one kind of reference."""

    mp2_energy: Callable[[Integrals, Amplitudes], float]
    energy: Callable[[Integrals, Amplitudes, New], tw.Array]
    # The projections of exp(-T) H exp(T) on singles and doubles, which vanish at the solution.
    residuals: Callable[[Integrals, Amplitudes, New], Amplitudes]
    # The part that has the amplitudes' permutational symmetry.
    projected: Callable[[Amplitudes], Amplitudes]
    # Λ as the literature normalises it, from the multipliers z of E + Σ z·residuals.
    lambdas: Callable[[Amplitudes], Amplitudes]


def amplitudes_of(
    singles: Callable[..., Floats],
    doubles: Callable[..., Floats],
    o: Space,
    v: Space,
    label: int = 0,
) -> Amplitudes:
    """From functions of arrays of positions, where the charges add up to the label."""
    return Amplitudes(
        sampled(singles, (o.axis, v.axis), (1, -1), label),
        sampled(doubles, (o.axis, o.axis, v.axis, v.axis), (1, 1, -1, -1), label),
    )


def divide_by_gaps(g: Integrals, r: Amplitudes, shift: float = 0.0) -> Amplitudes:
    """The step that would cancel the residuals if only orbital energies acted on amplitudes."""
    t1, t2 = tw.Array(), tw.Array()
    eo, ev = g.e_occupied, g.e_virtual
    t1["i,a"] = r.t1["i,a"] / (eo["i"] - ev["a"] + shift)
    t2["i,j,a,b"] = r.t2["i,j,a,b"] / ((eo["i"] + eo["j"]) - (ev["a"] + ev["b"]) + shift)
    return Amplitudes(t1, t2)
