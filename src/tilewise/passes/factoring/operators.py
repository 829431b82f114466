"""Finds the permutation operators that terms have in common, so that each is applied once."""

from math import isclose
from typing import TypeAlias

from tilewise.passes.factoring.terms import Labels, Operator, inverse, listed, through

Listed: TypeAlias = tuple[tuple[Labels, float, float], ...]


def decomposed(operator: Operator) -> tuple[complex, Labels, list[Listed]]:
    """A weight, a plain permutation, and then operators on separate indices, such as P(ij) and
    P(ab). Operators that differ only in the first two get equal lists."""
    spellings = []
    for first, weight in operator.items():
        back = inverse(first)
        moved = {through(back, images): own for images, own in operator.items()}
        spellings.append((listed(moved, weight), first))
    entries, first = min(spellings)
    return operator[first], first, _separated(entries)


def _separated(entries: Listed) -> list[Listed]:
    if len(entries) == 1:
        return []
    rank = len(entries[0][0])
    orbit = {next(n for n in range(rank) if any(images[n] != n for images, *_ in entries))}
    while orbit != (wider := orbit | {images[n] for images, *_ in entries for n in orbit}):
        orbit = wider
    inside, outside = (
        tuple(x for x in entries if all(x[0][n] == n for n in range(rank) if (n in orbit) == stays))
        for stays in (False, True)
    )
    if len(outside) == 1 or len(inside) * len(outside) != len(entries):
        return [entries]
    weights = {images: complex(real, imag) for images, real, imag in entries}
    for one, *a in inside:
        for other, *b in outside:
            if not _is_close(weights.get(through(one, other), 0), complex(*a) * complex(*b)):
                return [entries]
    return [inside, *_separated(outside)]


def _is_close(one: complex, other: complex) -> bool:
    return isclose(one.real, other.real, rel_tol=4e-16) and one.imag == other.imag
