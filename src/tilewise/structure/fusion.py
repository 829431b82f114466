"""Axes fused tile by tile: their tiles, charges and rules, and the view that undoes it."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.structure.axis import (
    MAX_EXTENT,
    MAX_TILES_PER_AXIS,
    Axis,
    arrows_of,
    bounds_of,
    charges_of,
    cuts_of,
    moduli_of,
    with_arrows,
)
from tilewise.structure.blocks import Blocks
from tilewise.structure.charges import reduced
from tilewise.structure.pattern import Pattern
from tilewise.structure.regroup import with_columns
from tilewise.structure.rows import Ints, row_major_strides
from tilewise.structure.rule import Rule

# The search for the signs of a split axis tries every choice for up to six parts.
_MAX_SIGN_CHOICES = 3**6


def fused_axis(parts: Sequence[Axis], signs: Sequence[int] = ()) -> Axis:
    """One tile for each tuple of the parts' tiles, in row-major order, of charge ``Σ sign·q``."""
    if prod(map(len, parts)) > MAX_TILES_PER_AXIS:
        raise TooLargeError(f"the fused axis would have over {MAX_TILES_PER_AXIS:,} tiles")
    if prod(part.extent for part in parts) > MAX_EXTENT:
        raise TooLargeError(f"the fused axis would have over {MAX_EXTENT:,} elements")
    sizes = reduce(np.multiply.outer, [np.diff(bounds_of(part)) for part in parts]).ravel()
    if not any(signs):
        return Axis(sizes)
    first = next(part for sign, part in zip(signs, parts, strict=True) if sign)
    charges = _summed_charges(parts, signs)
    fused = Axis(sizes, charges=charges, group=first.group, fermionic=first.fermionic)
    is_plain = -1 not in signs and all(signs)
    return fused if is_plain or _signs_of(fused, parts) == (*signs,) else with_arrows(fused, signs)


def fusing_signs(parts: Sequence[Axis], ruled: Sequence[int]) -> tuple[int, list[int]]:
    """The fused axis's sign in the rule, which is the first of the parts' that is not 0, and the
    parts' signs relative to it. Outside a rule, charges of one group are simply added."""
    if lead := next((sign for sign in ruled if sign), 0):
        return lead, [sign * lead for sign in ruled]
    alike = len(set(map(moduli_of, parts)) - {()}) == 1
    return 0, [int(alike and part.group is not None) for part in parts]


def split_rule(rule: Rule, position: int, fused: Axis, parts: Sequence[Axis]) -> Rule | None:
    """The rule for the parts, if some signed sum of their charges gives those of ``fused``."""
    lead = rule.signs[position]
    if (signs := _signs_of(fused, parts) if lead else (0,) * len(parts)) is None:
        return None
    own = (lead * sign for sign in signs)
    return Rule([*rule.signs[:position], *own, *rule.signs[position + 1 :]], rule.total)


def _signs_of(fused: Axis, parts: Sequence[Axis]) -> tuple[int, ...] | None:
    """Those that the axis remembers, or else the first that give its charges."""
    if len(fused) != prod(map(len, parts)):
        return None
    moduli = moduli_of(fused)
    choices = [(1, -1, 0) if moduli_of(part) == moduli else (0,) for part in parts]
    known = arrows_of(fused)
    suits = len(known) == len(parts) and all(map(operator.contains, choices, known))
    others = itertools.islice(itertools.product(*choices), _MAX_SIGN_CHOICES)
    for signs in itertools.chain([known] * suits, others):
        summed = reduced(_summed_charges(parts, signs), moduli) if any(signs) else None
        if summed is not None and np.array_equal(summed, charges_of(fused)):
            return signs
    return None


def fused_tiles(tiles: Pattern, groups: Sequence[Sequence[int]], axes: Sequence[Axis]) -> Pattern:
    """Tiles, one a row, once each group of their axes has become one of ``axes``."""
    coords = np.zeros((len(tiles), len(groups)), np.int64)
    for column, group in enumerate(groups):
        for member in group:
            coords[:, column] = coords[:, column] * tiles.grid[member] + tiles.coords[:, member]
    return Pattern(tuple(range(len(groups))), tuple(map(cuts_of, axes)), coords)


def unfused(blocks: Blocks, column: int, fused: Axis, parts: Sequence[Axis]) -> Blocks:
    """The inverse of fusing: the parts in place of one axis."""
    tiles = blocks.locate(blocks.pattern.regrid({column: cuts_of(fused)})[0])
    cuts = [cuts_of(part) for part in parts]
    rest = tiles.pattern.coords[:, column]
    coords = np.empty((len(rest), len(parts)), np.int64)
    extents = np.empty_like(coords)
    for n in reversed(range(len(parts))):
        rest, coords[:, n] = np.divmod(rest, max(len(cuts[n]) - 1, 1))
        extents[:, n] = np.diff(cuts[n])[coords[:, n]]
    strides = row_major_strides(extents) * tiles.strides[:, [column]]
    return with_columns(tiles, slice(None), slice(column, column + 1), cuts, coords, strides)


def _summed_charges(parts: Sequence[Axis], signs: Sequence[int]) -> Ints:
    total = np.zeros((1, 1), np.int64)
    for part, sign in zip(parts, signs, strict=True):
        charges = sign * charges_of(part) if sign else np.zeros((len(part), 1), np.int64)
        total = total[:, None] + charges
        total = total.reshape(-1, total.shape[-1])
    return total
