"""Amplitudes, and the form that the equations of CCSD take."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import tilewise as tw
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.integrals import Integrals
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import sampled


class Amplitudes(tuple[tw.Array, ...]):
    """Singles [i, a], doubles [i, j, a, b], where i goes to a and j to b, and any higher ranks.

    It is a named tuple but for its length, which varies.
    """

    def __new__(cls, *ranks: tw.Array) -> "Amplitudes":
        return super().__new__(cls, ranks)

    @classmethod
    def _make(cls, ranks: Iterable[tw.Array]) -> "Amplitudes":
        return cls(*ranks)

    @property
    def _fields(self) -> tuple[str, ...]:
        return tuple(f"t{rank + 1}" for rank in range(len(self)))

    @property
    def t1(self) -> tw.Array:
        return self[0]

    @property
    def t2(self) -> tw.Array:
        return self[1]

    def norm(self) -> float:
        return math.hypot(*(x[indices_of(x)].norm() for x in self))

    def dot(self, other: "Amplitudes") -> float:
        pairs = zip(self, other, strict=True)
        return float(sum(x[indices_of(x)].dot(y[indices_of(x)]) for x, y in pairs))

    def plus(self, other: "Amplitudes", weight: float = 1.0) -> "Amplitudes":
        sums = Amplitudes(*(tw.Array() for _ in self))
        for total, x, y in zip(sums, self, other, strict=True):
            total[indices_of(x)] = x[indices_of(x)] + weight * y[indices_of(x)]
        return sums


def indices_of(x: tw.Array) -> str:
    return ",".join("ijklmn"[: x.ndim // 2] + "abcdef"[: x.ndim // 2])


def symmetrised(x: tw.Array, closed: bool) -> tw.Array:
    """The sum over all orders of the electrons, stored packed. Spin orbitals take signs."""
    at, rank, total = indices_of(x), x.ndim // 2, tw.Array()
    holes, particles = at.split(",")[:rank], at.split(",")[rank:]
    if closed:
        pairs = ",".join(f"({i},{a})" for i, a in zip(holes, particles, strict=True))
        total[at] = x[at].symmetrize(pairs)
    else:
        total[at] = x[at].antisymmetrize(",".join(holes), ",".join(particles))
    return total


def orders(rank: int, closed: bool) -> int:
    """The number of terms in that sum."""
    return math.factorial(rank) * (1 if closed else math.factorial(rank))


def packed(x: tw.Array, closed: bool) -> tw.Array:
    """Amplitudes, with only their independent elements stored."""
    if x.symmetries or x.ndim == 2:
        return x
    total = symmetrised(x, closed)
    total /= orders(x.ndim // 2, closed)
    return total


def unpacked(x: tw.Array) -> tw.Array:
    """With every element stored, as products need them."""
    if not x.symmetries:
        return x
    whole = tw.zeros(x.shape, tiles=x.axes, rule=x.rule, device=x.device)
    whole[indices_of(x)] = x[indices_of(x)]
    return whole


class Method(NamedTuple):
    """The equations for one kind of reference."""

    mp2_energy: Callable[[Integrals, Amplitudes], float]
    energy: Callable[[Integrals, Amplitudes], tw.Array]
    # The projections of exp(-T) H exp(T) on singles and doubles, which vanish at the solution.
    residuals: Callable[[Integrals, Amplitudes], Amplitudes]
    # The part that has the amplitudes' permutational symmetry.
    projected: Callable[[Amplitudes], Amplitudes]
    # Λ as the literature normalises it, from the multipliers z of E + Σ z·residuals.
    lambdas: Callable[[Amplitudes], Amplitudes]


class Equations(NamedTuple):
    """Any method's, for one problem."""

    name: str
    energy: Callable[[Amplitudes], tw.Array]
    residuals: Callable[[Amplitudes], Amplitudes]
    # Another method's amplitudes, with the ranks that this one has.
    completed: Callable[[Amplitudes], Amplitudes] = lambda t: t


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
    return Amplitudes(*(over_gaps(g, x, shift) for x in r))


def over_gaps(
    g: Integrals, x: tw.Array, shift: float = 0.0, ranges: Sequence[slice] = ()
) -> tw.Array:
    """``ranges`` are those of the occupied axes, if x is a slice."""
    at, quotient = indices_of(x), tw.Array()
    names = at.split(",")
    gaps = [g.gaps[some] for some in ranges] or [g.gaps] * (x.ndim // 2)
    pairs = zip(gaps, names, names[x.ndim // 2 :], strict=False)
    quotient[at] = x[at] / (reduce(operator.add, (d[f"{i},{a}"] for d, i, a in pairs)) + shift)
    return quotient
