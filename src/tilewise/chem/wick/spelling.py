"""One spelling for each term, in which equal factors look equal.

An equation is symmetrised after its terms are added, so a term may name its free indices in any
order that the symmetriser undoes, and a tensor's own symmetry reorders its indices. Neither shows
in the arrays, so `tw.jit` could not find that two such factors are one.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, permutations

from tilewise.chem.wick.diagrams import Factor, Names, Term, exchangeable


def spelled(terms: Sequence[Term], free: Names, spin_free: bool) -> list[Term]:
    """Once both are symmetrised, their sum is that of the given terms.

    Each begins with the factor that gives the most to the result's shape. Amplitudes of the highest
    rank beyond doubles carry the first free index, so a slice of the result needs only theirs.
    """
    highest = max((len(x.indices) for term in terms for x in term.factors), default=0)
    return [_spelled(term, free, spin_free, max(highest, 6)) for term in terms]


def _spelled(term: Term, free: Names, spin_free: bool, highest: int) -> Term:
    def prominence(factor: Factor) -> tuple[int, bool, int]:
        given = sum(name in free for name in factor.indices)
        return 2 * given - len(factor.indices), factor.excites, len(factor.indices)

    groups, names, factors = exchangeable(free, spin_free), dict[str, str](), list[Factor]()
    weight = term.weight
    for factor in sorted(term.factors, key=prominence, reverse=True):
        indices, is_highest = factor.indices, len(factor.indices) == highest
        for members in exchangeable(factor.indices, spin_free):
            forms = (
                (_named(form, names, groups, is_highest), form, sign)
                for form, sign in _forms(indices, members)
            )
            _, indices, sign = min(forms, key=lambda x: [_place(x[0][n], is_highest) for n in x[1]])
            weight *= 1 if spin_free else sign
        names = _named(indices, names, groups, is_highest)
        factors.append(factor._replace(indices=tuple(names[name] for name in indices)))
    for group in () if spin_free else groups:
        weight *= parity(group, [(names[name],) for (name,) in group])
    return Term(weight, tuple(factors))


def _forms(indices: Names, members: list[Names]) -> Iterator[tuple[Names, int]]:
    for order in permutations(members):
        moved = dict(zip(chain(*members), chain(*order), strict=True))
        yield tuple(moved.get(name, name) for name in indices), parity(members, order)


def _named(
    indices: Names, known: dict[str, str], groups: list[list[Names]], from_first: bool
) -> dict[str, str]:
    """With new names for these too, in the order of their appearance."""
    names = dict(known)
    for name in indices:
        if name in names:
            continue
        own = [(member, group) for group in groups for member in group if name in member]
        if not own:
            names[name] = f"{name[0]}x{sum('x' in new for new in names.values()):02}"
            continue
        ((member, group),) = own
        unused = [x for x in group if x[0] not in names.values()]
        names.update(zip(member, unused[0 if from_first else -1], strict=True))
    return names


def _place(name: str, from_first: bool) -> tuple[bool, int]:
    """Free indices come before summed ones, each in the order in which they are handed out."""
    number = int(name.lstrip("ovx"))
    return "x" in name, number if from_first or "x" in name else -number


def parity(before: Sequence[object], after: Sequence[object]) -> int:
    inversions = sum(x > y for x, y in combinations(map(before.index, after), 2))
    return 1 - 2 * (inversions % 2)
