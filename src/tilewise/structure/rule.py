"""Conservation rules, and the tiles that they allow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError
from tilewise.structure.axis import (
    Axis,
    Tiling,
    as_integer,
    bounds_of,
    cuts_of,
    held_charges,
    moduli_of,
)
from tilewise.structure.charges import (
    MAX_CHARGE,
    Graded,
    Moduli,
    as_public,
    described,
    group_name,
    integer_rows,
    reduced,
)
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, check_boxes, match_keys, shared_keys


@dataclass(frozen=True, init=False)
class Rule:
    """A conservation rule, which allows the tiles whose charges obey ``Σ sign · charge = total``.

    Args:
        signs: For each axis +1, −1, or 0 if the axis takes no part. On a fermionic axis, +1
            is a ket and −1 is a bra.
        total: The total charge, which is a tuple for a product group. A total of 0 suits any group.
            With None, `asarray` infers it from the values.

    Examples:
        >>> spin = tw.Axis((1, 1), charges=(1, -1))
        >>> tw.ones(tiles=(spin, spin), rule=tw.Rule((1, 1))).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        >>> tw.asarray([[0, 1], [0, 0]], tiles=spin, rule=tw.Rule((1, -1), total=None)).rule
        Rule(signs=(1, -1), total=2)
    """

    signs: tuple[int, ...]
    total: Any  # a charge; None only until it has been inferred

    def __init__(self, signs: Iterable[int], total: int | Sequence[int] | None = 0) -> None:
        given = tuple(as_integer(s, "a sign") for s in signs) if np.iterable(signs) else None
        if given is None or not set(given) <= {-1, 0, 1}:
            raise InvalidError(f"a rule has +1, -1 or 0 for each axis, not {signs!r}")
        if total is not None and not (type(total) is int and abs(total) <= MAX_CHARGE):
            parts = integer_rows([total])[0].tolist()
            total = as_public(parts) if any(parts) else 0
        object.__setattr__(self, "signs", given)
        object.__setattr__(self, "total", total)

    @cached_property
    def _signature(self) -> bytes:
        return repr((self.signs, self.total)).encode()


def checked_rule(rule: object, tiling: Tiling) -> Rule:
    """The rule with its total reduced, if it suits these axes."""
    if not isinstance(rule, Rule):
        raise InvalidError(f"rule takes a tilewise.Rule, as Rule((1, -1)), not {rule!r}")
    if rule.total is None:
        raise InvalidError("this rule needs a total; only tw.asarray infers one, from its values")
    if len(rule.signs) != len(tiling):
        raise InvalidError(f"the rule has {len(rule.signs)} signs for {len(tiling)} axes")
    if not any(rule.signs):
        raise InvalidError("a rule needs an axis whose sign is not 0")
    moduli = rule_moduli(rule, tiling)
    for number, (sign, axis) in enumerate(zip(rule.signs, tiling, strict=True)):
        if sign and not moduli_of(axis):
            raise InvalidError(f"axis {number} has no charges, so its sign in the rule must be 0")
        if sign and moduli_of(axis) != moduli:
            raise InvalidError(
                f"axis {number} has charges of {described(moduli_of(axis))}, "
                f"an earlier one of {described(moduli)}"
            )
    if rule.total and np.size(rule.total) != len(moduli):
        raise InvalidError(f"the total {rule.total} is not a charge of {group_name(moduli)}")
    return Rule(rule.signs, reduced(total_of(rule, moduli), moduli).tolist())


def rule_moduli(rule: Rule, tiling: Tiling) -> Moduli:
    return moduli_of(next(compress(tiling, rule.signs)))


def is_graded(rule: Rule | None, tiling: Tiling) -> bool:
    """Whether an array with this rule holds fermions."""
    return rule is not None and type(rule_moduli(rule, tiling)) is Graded


def total_of(rule: Rule, moduli: Moduli) -> Ints:
    return np.full(len(moduli), rule.total, np.int64)


def allowed_pattern(rule: Rule, tiling: Tiling) -> Pattern:
    """Found by matching the two halves of the axes, since the whole grid may not fit."""
    moduli = rule_moduli(rule, tiling)
    ruled = [n for n, sign in enumerate(rule.signs) if sign]
    halves = (ruled[: len(ruled) // 2], ruled[len(ruled) // 2 :])
    (first, first_sum), (second, second_sum) = (_tuples(h, rule, tiling, moduli) for h in halves)
    sides = [reduced(total_of(rule, moduli) - first_sum, moduli), reduced(second_sum, moduli)]
    least = np.concatenate(sides).min(axis=0, initial=0)
    sizes = np.concatenate(sides).max(axis=0, initial=0) - least + 1
    left, right = shared_keys([side - least for side in sides], sizes.tolist())
    left_rows, right_rows = match_keys(left, right)
    coords = np.hstack([first[left_rows], second[right_rows]])
    pattern = Pattern(tuple(ruled), tuple(cuts_of(tiling[n]) for n in ruled), coords)
    return pattern.arranged({n: axis.extent for n, axis in enumerate(tiling)})


def obeying(rule: Rule, tiling: Tiling, pattern: Pattern) -> tuple[Pattern, NDArray[np.bool_]]:
    """A pattern over the axes, cut into tiles along those of the rule; and which are allowed."""
    moduli = rule_moduli(rule, tiling)
    ruled = [n for n, sign in enumerate(rule.signs) if sign]
    tiles = pattern.regrid({pattern.indices[n]: cuts_of(tiling[n]) for n in ruled})[0]
    excess = np.tile(-total_of(rule, moduli), (len(tiles), 1))
    for n in ruled:
        excess += rule.signs[n] * held_charges(tiling[n])[tiles.coords[:, n]]
    return tiles, np.count_nonzero(reduced(excess, moduli), axis=1) == 0


def within_sectors(new: Tiling, old: Tiling, rule: Rule) -> tuple[Tiling, Rule | None]:
    """Other tiles with the old charges, if each element of a ruled axis can keep its charge."""
    axes = list(new)
    for n in (n for n, sign in enumerate(rule.signs) if sign):
        held, cuts, axis = held_charges(old[n]), cuts_of(old[n]), new[n]
        borders = cuts[1:-1][np.diff(held, axis=0).any(axis=1)]
        if not len(held) or not np.isin(borders, cuts_of(axis)).all():
            return new, None
        charges = held[
            (cuts.searchsorted(bounds_of(axis)[:-1], "right") - 1).clip(max=len(held) - 1)
        ]
        axes[n] = Axis(
            axis.sizes,
            spaces=axis.spaces,
            charges=charges,
            group=old[n].group,
            fermionic=old[n].fermionic,
        )
        if axis.group:
            if (
                moduli_of(axis) != moduli_of(old[n])
                or (held_charges(axis) != held_charges(axes[n])).any()
            ):
                return new, None
            axes[n] = axis
    return tuple(axes), rule


def _tuples(axes: list[int], rule: Rule, tiling: Tiling, moduli: Moduli) -> tuple[Ints, Ints]:
    """Every choice of a tile on each of some axes, and its signed sum of charges."""
    coords, sums = np.zeros((1, 0), np.int64), np.zeros((1, len(moduli)), np.int64)
    for n in axes:
        charges = rule.signs[n] * held_charges(tiling[n])
        check_boxes(len(coords) * len(charges))
        rows, tiles = np.divmod(np.arange(len(coords) * len(charges)), max(1, len(charges)))
        coords, sums = np.column_stack([coords[rows], tiles]), sums[rows] + charges[tiles]
    return coords, sums
