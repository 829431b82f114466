"""Sums of products of operators, each in normal order with respect to the reference determinant."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby
from typing import NamedTuple, TypeAlias

from tilewise.errors import InvalidError

# An equation of rank n has 2n indices, and its symmetriser (n!)² terms.
MOST_RANK = 6


class Vertex(NamedTuple):
    """Σ x[p,q,…,r,s,…] {p† q† … s r} / rank!², over the spaces "o" (occupied) and "v"."""

    name: str
    rank: int
    created: str
    removed: str

    @property
    def excites(self) -> bool:
        return (self.created, self.removed) == ("v", "o")


Product: TypeAlias = tuple[Vertex, ...]
Weight: TypeAlias = int | float | Fraction


@dataclass(frozen=True)
class Operator:
    """What ``excitation``, ``deexcitation`` and ``operator`` give, and sums and products of those.

    A number in a sum stands for that multiple of the identity. Weights are kept as fractions.
    """

    _terms: tuple[tuple[Product, Fraction], ...]

    def __add__(self, other: "Operator | Weight") -> "Operator":
        return _collected(self._terms + terms_of(other))

    __radd__ = __add__

    def __sub__(self, other: "Operator | Weight") -> "Operator":
        return self + -other

    def __rsub__(self, other: Weight) -> "Operator":
        return -self + other

    def __neg__(self) -> "Operator":
        return self * -1

    def __mul__(self, other: "Operator | Weight") -> "Operator":
        return _collected((x + y, u * w) for x, u in self._terms for y, w in terms_of(other))

    def __rmul__(self, other: Weight) -> "Operator":
        return self * other

    def __truediv__(self, other: Weight) -> "Operator":
        return self * (1 / _fraction(other))

    def __repr__(self) -> str:
        terms = (" ".join([str(w), *(x.name for x in product)]) for product, w in self._terms)
        return f"<operator {' + '.join(terms) or 0}>"


def excitation(rank: int, name: str = "t") -> Operator:
    """The operator that excites ``rank`` electrons. Its array ``t2`` is indexed [i, j, a, b].

    Args:
        rank: From 1 to 6.
        name: With the rank after it, the name of its array.

    Examples:
        >>> from tilewise.chem import wick
        >>> wick.excitation(1) + wick.excitation(2) / 2
        <operator 1 t1 + 1/2 t2>
    """
    return _single(name, rank, "v", "o")


def deexcitation(rank: int, name: str = "l") -> Operator:
    """The adjoint of ``excitation(rank, name)``, whose array it shares.

    Args:
        rank: From 1 to 6.
        name: With the rank after it, the name of its array.

    Examples:
        >>> from tilewise.chem import wick
        >>> 1 + wick.deexcitation(2)
        <operator 1 + 1 l2>
    """
    return _single(name, rank, "o", "v")


def operator(rank: int, name: str) -> Operator:
    """An operator on ``rank`` electrons in any orbitals, less its contractions with itself.

    Args:
        rank: 1 for a matrix x[p, q], 2 for integrals x[p, q, r, s] = <pq|x|rs>, and so on.
        name: Its blocks are named by their spaces, as ``x_ov`` or ``x_oovv``.

    Examples:
        >>> from tilewise.chem import wick
        >>> wick.expectation(wick.operator(1, "x") * wick.excitation(1)).names
        ('t1', 'x_ov')
    """
    return _single(name, rank, "ov", "ov")


def commutator(first: Operator, second: Operator) -> Operator:
    """``first * second - second * first``.

    Args:
        first: An operator.
        second: Another.

    Examples:
        >>> from tilewise.chem import wick
        >>> len(wick.project(wick.commutator(wick.F, wick.excitation(1)), 1))
        2
    """
    return first * second - second * first


def similarity(hamiltonian: Operator, cluster: Operator, order: int | None = None) -> Operator:
    """exp(-T) H exp(T), as nested commutators.

    Args:
        hamiltonian: The operator H.
        cluster: The operator T.
        order: The most commutators. If T only excites, the series ends by itself.

    Examples:
        >>> from tilewise.chem import wick
        >>> len(wick.project(wick.similarity(wick.F + wick.V, wick.excitation(2)), 2))
        10
    """
    if order is None:
        if not all(x.excites for product, _ in terms_of(cluster) for x in product):
            raise InvalidError("the series ends only if the cluster only excites; give its order")
        # Each commutator takes up one of the creators or annihilators.
        order = max((2 * sum(x.rank for x in p) for p, _ in terms_of(hamiltonian)), default=0)
    elif not isinstance(order, numbers.Integral) or order < 0:
        raise InvalidError(f"order must be a whole number of at least 0, not {order!r}")
    total = nested = hamiltonian
    for depth in range(1, order + 1):
        nested = commutator(nested, cluster) / depth
        total += nested
    return total


def terms_of(given: Operator | Weight) -> tuple[tuple[Product, Fraction], ...]:
    return given._terms if isinstance(given, Operator) else (((), _fraction(given)),)


def _fraction(number: Weight) -> Fraction:
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise InvalidError(f"expected an operator or a finite real number, not {number!r}")
    exact = Fraction(number if isinstance(number, numbers.Rational) else float(number))
    near = exact.limit_denominator(10**6)  # so that 1 / 6 cancels against its like
    return near if float(near) == number else exact


def _single(name: str, rank: int, created: str, removed: str) -> Operator:
    if not isinstance(rank, numbers.Integral) or not 1 <= rank <= MOST_RANK:
        raise InvalidError(f"a rank is a whole number from 1 to {MOST_RANK}, not {rank!r}")
    if not (isinstance(name, str) and name.isascii() and name.isalpha()):
        raise InvalidError(f"an operator's name is made of the letters a to z, not {name!r}")
    name = name if created == removed else f"{name}{rank}"
    return Operator((((Vertex(name, int(rank), created, removed),), Fraction(1)),))


def _collected(terms: Iterable[tuple[Product, Fraction]]) -> Operator:
    sums: dict[Product, Fraction] = {}
    for product, weight in terms:
        runs = groupby(product, lambda x: x.excites)  # excitations commute
        key = tuple(chain.from_iterable(sorted(run) if free else run for free, run in runs))
        sums[key] = sums.get(key, Fraction()) + weight
    return Operator(tuple(sorted(item for item in sums.items() if item[1])))
