"""Equations: derived from operators, printed as LaTeX, and evaluated on arrays."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache, reduce
from itertools import chain, permutations, starmap
from operator import add
from typing import TypeAlias

import tilewise as tw
from tilewise.chem.wick.diagrams import (
    NOTHING,
    Factor,
    Names,
    Term,
    contracted,
    exchangeable,
    free_indices,
)
from tilewise.chem.wick.operators import Operator, Vertex, deexcitation, terms_of
from tilewise.chem.wick.spelling import parity, spelled
from tilewise.errors import InvalidError

_LETTERS = {"o": "ijklmn", "v": "abcdef"}
_SYMBOLS = {"fdressed": r"\tilde f", "vdressed": r"\tilde v", "l": r"\lambda"}
_TERMS_IN_A_LINE = 4

# A weight, and arrays with their indices.
_Product: TypeAlias = tuple[float, list[tuple[tw.Array, Names]]]
# An array's name, and which of its axes has the result's first index, if one has.
Part: TypeAlias = tuple[str, int | None]


@dataclass(frozen=True, eq=False, repr=False)
class Equation:
    """A sum of products of arrays. Its ``len`` is the number of terms.

    Call it with a mapping from each of its ``names`` to an array. That is a plain function of
    arrays, which runs wherever they are and keeps their charges.

    Attributes:
        spaces: Those of the result's axes, as ``"oovv"``.
        spin_free: Whether it is over a closed shell's spatial orbitals, and not over spin orbitals.
    """

    _terms: tuple[Term, ...]
    spaces: str
    spin_free: bool

    def __len__(self) -> int:
        return len(self._terms)

    def __repr__(self) -> str:
        return f"<equation in {', '.join(self.names) or 'no array'}; terms: {len(self)}>"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the arrays that it needs."""
        return tuple(sorted({x.name for term in self._terms for x in term.factors}))

    def __call__(self, arrays: Mapping[str, tw.Array]) -> tw.Array:
        terms = self._products(self._reader(arrays))
        return completed(self, _added(terms, free_indices(self.spaces)))

    def latex(self) -> str:
        """The terms, with repeated indices summed, as lines of an ``aligned`` environment.

        P(i/jk) is the signed sum over the ways to deal out those indices. S(ia,jb) is the sum over
        the orders of those pairs.
        """
        free = free_indices(self.spaces)
        groups = [x for x in exchangeable(free, self.spin_free) if len(x) > 1]
        terms = [_latex(term, free, groups, self.spin_free) for term in self._terms] or ["0"]
        starts = range(0, len(terms), _TERMS_IN_A_LINE)
        lines = (" ".join(terms[n : n + _TERMS_IN_A_LINE]) for n in starts)
        return (
            "\\begin{aligned}\n&" + " \\\\\n&".join(lines).removeprefix("+ ") + "\n\\end{aligned}"
        )

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def _reader(self, arrays: Mapping[str, tw.Array]) -> Callable[[Factor], tw.Array]:
        try:
            needed = {name: arrays[name] for name in self.names}
        except KeyError as error:
            raise InvalidError(f"the equation needs an array named {error}") from None
        return lambda factor: needed[factor.name]

    def _products(self, read: Callable[[Factor], tw.Array]) -> list[_Product]:
        """Terms that begin with the same factor are one product, with the sum of their others."""
        if not self.names:
            raise InvalidError("the equation has no term with an array, so nothing gives its shape")
        free, products = free_indices(self.spaces), list[_Product]()
        others: dict[Factor, list[_Product]] = defaultdict(list)
        for weight, factors in self._spelled:
            arrays = [(read(x), x.indices) for x in factors]
            if len(factors) > 1:
                others[factors[0]].append((float(weight), arrays[1:]))
            else:
                products.append((float(weight), arrays))
        for first, terms in others.items():
            (scale, rest), *more = terms
            if more or len(rest) > 1:
                inner = [x for x in free if x not in first.indices]
                inner += [x for x in first.indices if x not in free]
                scale, rest = 1.0, [(_added(terms, tuple(inner)), tuple(inner))]
            products.append((scale, [*rest, (read(first), first.indices)]))
        return products

    @cached_property
    def _spelled(self) -> list[Term]:
        return spelled(self._terms, free_indices(self.spaces), self.spin_free)


def parts_of(equation: Equation) -> list[Part]:
    """What ``unsymmetrised`` reads."""
    return list(dict.fromkeys(_part(x) for term in equation._spelled for x in term.factors))


def unsymmetrised(equation: Equation, parts: Mapping[Part, tw.Array]) -> tw.Array:
    """The sum of the terms. If the parts are slices along their axes, it is that slice."""
    return _added(equation._products(lambda x: parts[_part(x)]), free_indices(equation.spaces))


def completed(equation: Equation, x: tw.Array) -> tw.Array:
    """The equation's value, from the sum of its terms."""
    free, spin_free = free_indices(equation.spaces), equation.spin_free
    return exchanged(x, free, exchangeable(free, spin_free), 1 if spin_free else -1)


def _part(factor: Factor) -> Part:
    (first,) = free_indices("o")
    return factor.name, factor.indices.index(first) if first in factor.indices else None


def _added(
    terms: list[_Product], indices: Names, ranges: Mapping[str, slice] | None = None
) -> tw.Array:
    """The sum, in which some of the free indices may keep to ranges."""

    def read(array: tw.Array, at: Names) -> tw.Expression:
        if ranges and not ranges.keys().isdisjoint(at):
            array = array[tuple(ranges.get(name, slice(None)) for name in at)]
        return array[",".join(at)]

    total = tw.Array()
    products = (math.prod(starmap(read, factors), start=weight) for weight, factors in terms)
    total[",".join(indices)] = reduce(add, products)
    return total


def exchanged(
    x: tw.Array, indices: Names, groups: list[list[Names]], sign: int, own: int = 1
) -> tw.Array:
    """The sum over each group's permutations, with sign^exchanges · own^(cycles - 1).

    The permutations of n members are those of n - 1, each with one of n - 1 exchanges or none.
    """
    at = ",".join(indices)
    for group in groups:
        for n in range(1, len(group)):
            terms = own * x[at]
            for member in group[:n]:
                swap = dict(zip(member + group[n], group[n] + member, strict=True))
                terms += sign * x[",".join(swap.get(name, name) for name in indices)]
            x = tw.Array()
            x[at] = terms
    return x


def in_slices(
    equation: Equation, arrays: Mapping[str, tw.Array]
) -> Callable[[Sequence[slice]], tw.Array]:
    """For an equation that is indexed as amplitudes are: its values in ranges of the holes."""
    products, free = equation._products(equation._reader(arrays)), free_indices(equation.spaces)
    rank = len(free) // 2
    holes, particles = free[:rank], free[rank:]

    def part(ranges: Sequence[slice]) -> tw.Array:
        total, alike = tw.Array(), defaultdict(list)
        for order in permutations(range(rank)):
            alike[tuple(ranges[n].start for n in order)].append(order)
        for orders in alike.values():
            x = _added(
                products, free, {name: ranges[n] for name, n in zip(holes, orders[0], strict=True)}
            )
            terms = []
            for order in orders:
                moved = [particles[n] for n in order] if equation.spin_free else particles
                sign = 1 if equation.spin_free else parity(range(rank), order)
                terms.append(sign * x[",".join([*(holes[n] for n in order), *moved])])
            total[",".join(free)] += reduce(add, terms)
        return total if equation.spin_free else exchanged(total, free, [list(zip(particles))], -1)

    return part


def expectation(operator: Operator, *, spin_free: bool = False) -> Equation:
    r"""<0|operator|0>, where |0> is the reference determinant.

    Args:
        operator: Any sum of products.
        spin_free: Whether to sum over the spins of a closed shell. Each array is then the block of
            its tensor in which every electron has a spin of its own, as t2[iα, jβ, aα, bβ] and
            <pq|rs> are. Otherwise arrays are over spin orbitals and antisymmetric, as <pq||rs> is.

    Examples:
        >>> from tilewise.chem import wick
        >>> print(wick.expectation(wick.V * wick.excitation(2)).latex())
        \begin{aligned}
        &\tfrac{1}{4} v^{ij}_{ab} t^{ab}_{ij}
        \end{aligned}
    """
    return _derived(_checked(operator), NOTHING, "", bool(spin_free))


def project(operator: Operator, rank: int, *, spin_free: bool = False) -> Equation:
    """<ij…ab…|operator|0>, for the determinants with ``rank`` excited electrons.

    The result is indexed as amplitudes of that rank are.

    Args:
        operator: Any sum of products.
        rank: The number of excited electrons.
        spin_free: As for ``expectation``.

    Examples:
        >>> from tilewise.chem import wick
        >>> wick.project(wick.commutator(wick.V, wick.excitation(2)), 3)
        <equation in t2, v_ovoo, v_vvov; terms: 2>
    """
    bra = deexcitation(rank, "projection")
    return derivative(bra * _checked(operator), bra, spin_free=spin_free)


def derivative(
    operator: Operator, by: Operator, spaces: str | None = None, *, spin_free: bool = False
) -> Equation:
    """The D for which <0|operator|0> changes by Σ D δx / rank!², as one operator's array x does.

    So the derivative by the Hamiltonian's parts gives densities, and that by T the Λ equations.

    Args:
        operator: Any sum of products.
        by: A single operator.
        spaces: The block, as ``"oovv"``, if ``by`` acts on all orbitals.
        spin_free: As for ``expectation``.

    Examples:
        >>> from tilewise.chem import wick
        >>> bra, ket = wick.deexcitation(2), wick.excitation(2)
        >>> wick.derivative(bra * wick.F * ket, wick.F, "vv")
        <equation in l2, t2; terms: 1>
    """
    match terms_of(_checked(by)):
        case (((vertex,), 1),):
            rank = vertex.rank
        case _:
            raise InvalidError(f"a derivative is by a single operator, not by {by!r}")
    if vertex.created != vertex.removed:
        spaces = "o" * rank + "v" * rank
    if not isinstance(spaces, str) or len(spaces) != 2 * rank or spaces.strip("ov"):
        raise InvalidError(f"spaces must be {2 * rank} letters, each o or v, not {spaces!r}")
    return _derived(_checked(operator), vertex, spaces, bool(spin_free))


def _checked(operator: Operator) -> Operator:
    if not isinstance(operator, Operator):
        raise InvalidError(f"expected an operator, not {operator!r}")
    return operator


@lru_cache(maxsize=128)
def _derived(operator: Operator, opened: Vertex, spaces: str, spin_free: bool) -> Equation:
    return Equation(tuple(contracted(operator, opened, spaces, spin_free)), spaces, spin_free)


def _latex(term: Term, free: Names, groups: list[list[Names]], spin_free: bool) -> str:
    pools = {
        space: iter([x + "'" * primes for primes in range(9) for x in own])
        for space, own in _LETTERS.items()
    }
    names = dict.fromkeys(chain(free, *(x.indices for x in term.factors)))
    letters = {name: next(pools[name[0]]) for name in names}

    def written(indices: Names) -> str:
        return "".join(letters[name] for name in indices)

    def tensor(factor: Factor) -> str:
        name, half = factor.name.partition("_")[0].rstrip("0123456789"), len(factor.indices) // 2
        halves = [written(factor.indices[:half]), written(factor.indices[half:])]
        upper, lower = halves[::-1] if factor.excites else halves
        return f"{_SYMBOLS.get(name, name)}^{{{upper}}}_{{{lower}}}"

    weight, symmetrisers = term.weight, []
    for group in groups:
        if spin_free:
            symmetrisers.append(f"S({','.join(map(written, group))})")
            continue
        parts = [tuple(x for (x,) in group if x in factor.indices) for factor in term.factors]
        weight *= math.prod(math.factorial(len(part)) for part in parts)
        if len(parts := sorted(filter(None, parts))) > 1:
            symmetrisers.append(f"P({'/'.join(map(written, parts))})")
    words = [*symmetrisers, *map(tensor, term.factors)]
    return " ".join(["-" if weight < 0 else "+", *_number(abs(weight), bool(words)), *words])


def _number(x: Fraction, has_factors: bool) -> list[str]:
    if x.denominator > 1:
        return [rf"\tfrac{{{x.numerator}}}{{{x.denominator}}}"]
    return [] if x == 1 and has_factors else [str(x)]
