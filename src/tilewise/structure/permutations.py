"""Groups of axes that may be permuted, and the tiles that then need storing.

A tile is *unique* if its numbers do not fall along the axes of each group. Any other is a unique
one with permuted strides. A tile with two equal numbers is stored whole.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import comb, factorial, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError, TooLargeError
from tilewise.structure.axis import Axis, Tiling, as_integer, cuts_of, same_charges
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import MAX_BOXES, Pattern, intersection
from tilewise.structure.rows import Ints, spread

MAX_PERMUTATIONS = 5040

Order: TypeAlias = tuple[int, ...]


class Group(NamedTuple):
    axes: Order  # rising
    sign: int  # of an exchange of two of them


Groups: TypeAlias = tuple[Group, ...]


def as_groups(symmetric: Any, antisymmetric: Any, tiling: Tiling) -> Groups:
    """Check the user's lists of groups; one group needs no second bracket."""
    groups = []
    for given, sign in ((symmetric, 1), (antisymmetric, -1)):
        if not np.iterable(given) or isinstance(given, str):
            raise InvalidError(f"groups of axes are given as in [(0, 1), (2, 3)], not {given!r}")
        entries = list(given)
        for axes in entries if all(map(np.iterable, entries)) else [entries]:
            groups.append(Group(_checked_axes(axes, tiling), sign))
    used = [axis for group in groups for axis in group.axes]
    if len(set(used)) < len(used):
        raise InvalidError(f"axis {max(used, key=used.count)} stands twice in the groups")
    check_order([group.axes for group in groups])
    return tuple(sorted(groups))


def check_order(groups: Sequence[Sequence[object]]) -> None:
    if permutation_count(groups) > MAX_PERMUTATIONS:
        raise TooLargeError(f"these groups have more than {MAX_PERMUTATIONS:,} permutations")


def permutation_count(groups: Sequence[Sequence[object]]) -> int:
    return prod(factorial(len(group)) for group in groups)


def parity(order: Sequence[Any]) -> int:
    """+1 if an even number of exchanges sorts these, else −1."""
    return -1 if sum(a > b for a, b in itertools.combinations(order, 2)) % 2 else 1


def signed_orders(length: int, sign: int) -> Iterator[tuple[Order, int]]:
    """Every permutation, the identity first, and its sign when an exchange has ``sign``."""
    for order in itertools.permutations(range(length)):
        yield order, parity(order) if sign < 0 else 1


def rising_tiles(axis: Axis, indices: Order) -> Pattern:
    """The tiles whose numbers do not fall along ``indices``, each of which has this axis."""
    cuts = cuts_of(axis)
    count = len(cuts) - 1
    if comb(count + len(indices) - 1, len(indices)) > MAX_BOXES:
        raise TooLargeError(f"a group of axes can have at most {MAX_BOXES:,} unique tiles")
    coords = np.arange(count)[:, None]
    for _ in indices[1:]:
        rows, following = spread(coords[:, -1], count - coords[:, -1])
        coords = np.column_stack([coords[rows], following])
    return Pattern(indices, (cuts,) * len(indices), coords)


def unique_pattern(tiling: Tiling, groups: Groups) -> Pattern:
    parts = [rising_tiles(tiling[group.axes[0]], group.axes) for group in groups]
    return intersection(parts).arranged({n: axis.extent for n, axis in enumerate(tiling)})


def first_to_reach(numbers: Ints, order: Order) -> NDArray[np.bool_]:
    """For rising rows: whether no earlier permutation turns the row into ``row[order]``."""
    place = np.argsort(order)
    exchanged = np.flatnonzero(place[:-1] > place[1:])
    return np.asarray((numbers[:, exchanged] != numbers[:, exchanged + 1]).all(axis=1))


def images(
    unique: Blocks, tiling: Tiling, groups: Groups, chains: Sequence[Order]
) -> tuple[Blocks, Ints]:
    """All tiles whose numbers do not fall along any chain of axes, and the sign of each.

    A chain lies within one group.
    """
    cuts = {n: cuts_of(tiling[n]) for group in groups for n in group.axes}
    blocks = unique.locate(unique.pattern.regrid(cuts)[0])
    coords, offsets, strides = blocks.pattern.coords, blocks.offsets, blocks.strides
    signs = np.ones(len(coords), np.int64)
    for group in groups:
        if group.axes in chains:
            continue
        parts = []
        for order, sign in signed_orders(len(group.axes), group.sign):
            columns = np.arange(len(tiling))
            columns[list(group.axes)] = [group.axes[n] for n in order]
            wanted = first_to_reach(coords[:, group.axes], order)
            for chain in (chain for chain in chains if chain[0] in group.axes):
                wanted &= (np.diff(coords[:, columns[list(chain)]]) >= 0).all(axis=1)
            cells = np.flatnonzero(wanted)[:, None], columns
            parts.append((coords[cells], offsets[wanted], strides[cells], sign * signs[wanted]))
        coords, offsets, strides, signs = map(np.concatenate, zip(*parts, strict=True))
    pattern = Pattern(blocks.pattern.indices, blocks.pattern.cuts, coords)
    return Blocks(pattern, offsets, strides), signs


def _checked_axes(given: Any, tiling: Tiling) -> Order:
    numbers = [as_integer(number, "an axis of a group") for number in given]
    if len(numbers) < 2 or not all(-len(tiling) <= n < len(tiling) for n in numbers):
        raise InvalidError(f"a group needs two or more of the {len(tiling)} axes, not {numbers}")
    first, *others = axes = sorted(number % len(tiling) for number in numbers)
    for other in others:
        if not same_charges(tiling[first], tiling[other]):
            raise InvalidError(
                f"axes {first} and {other} are in one group, so they need equal tiles and charges"
            )
    return tuple(axes)
