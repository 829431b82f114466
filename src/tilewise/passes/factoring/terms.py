"""Products of tensors in one spelling, and sums of them under permutations of their indices."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby, permutations, product
from operator import itemgetter
from typing import NamedTuple, TypeAlias

Labels: TypeAlias = tuple[int, ...]
Factor: TypeAlias = tuple[int, Labels]  # a tensor by its number, and an index on each axis
Symbols: TypeAlias = tuple[int, ...]  # numbers that differ from call to call, as factors
# Such as P(ij)P(ab). Each key has, for every free index of a product, the index of the sum that it
# becomes; the value is the weight of that image.
Operator: TypeAlias = dict[Labels, complex]


class Core(NamedTuple):
    """A product up to the names and the order of its indices. Those below ``rank`` are free."""

    factors: tuple[Factor, ...]
    rank: int


Sum: TypeAlias = dict[tuple[Core, Symbols], Operator]


@lru_cache(maxsize=1 << 14)
def canonical(factors: tuple[Factor, ...], free: Labels) -> tuple[Core, Labels]:
    """The core, and for each of its free indices the position in ``free`` that it has."""
    alike = [list(own) for _, own in groupby(sorted(factors), itemgetter(0))]
    spellings = []
    for order in product(*map(permutations, alike)):
        ordered = list(chain(*order))
        seen = dict.fromkeys(label for _, labels in ordered for label in labels)
        new = {x: n for n, x in enumerate(sorted(seen, key=lambda label: label not in free))}
        spelled = tuple((tensor, tuple(map(new.__getitem__, own))) for tensor, own in ordered)
        spellings.append((spelled, tuple(free.index(label) for label in seen if label in free)))
    spelled, positions = min(spellings)
    return Core(spelled, len(free)), positions


def add_term(
    total: Sum, weight: complex, symbols: Symbols, factors: Sequence[Factor], free: Labels
) -> None:
    core, positions = canonical(tuple(factors), free)
    operator = total.setdefault((core, symbols), {})
    operator[positions] = operator.get(positions, 0) + weight
    if not operator[positions]:
        del operator[positions]
    if not operator:
        del total[core, symbols]


def labels_of(factors: Iterable[Factor]) -> Labels:
    return tuple(dict.fromkeys(label for _, labels in factors for label in labels))


def inverse(order: Labels) -> Labels:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def through(labels: Labels, images: Labels) -> Labels:
    """With the free ones among them replaced by their images."""
    return tuple(images[label] if label < len(images) else label for label in labels)


def listed(operator: Operator, scale: complex = 1) -> tuple[tuple[Labels, float, float], ...]:
    """In a form that can be hashed and sorted."""
    weights = ((images, weight / scale) for images, weight in operator.items())
    return tuple(sorted((images, weight.real, weight.imag) for images, weight in weights))


def unlisted(entries: Iterable[tuple[Labels, float, float]]) -> Operator:
    return {images: complex(real, imag) if imag else real for images, real, imag in entries}
