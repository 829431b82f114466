"""Checks the symmetry that users declare, and measures whether values have it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilewise.dtypes import DType, is_bfloat16, kind_of
from tilewise.errors import InvalidError, TooLargeError, brief
from tilewise.notation.form import Form
from tilewise.runtime.tensor import Value
from tilewise.structure.axis import Tiling, as_integer, cuts_of, same_charges
from tilewise.structure.charges import reduced
from tilewise.structure.layout import Layout
from tilewise.structure.permutations import MAX_SIZE, Group, Signed, exchange, generated, moved_by
from tilewise.structure.rows import Ints, shared_ids
from tilewise.structure.rule import Rule, is_graded, rule_moduli, total_of
from tilewise.tensors.convert import identity
from tilewise.tensors.reductions import reduce

_LEAST_LIMIT = 1e-130  # whose square is still far from underflow
NOT_WITH_FERMIONS = (
    "an array with fermionic legs cannot have a permutational symmetry too, since permuting its "
    "legs has signs that differ from tile to tile"
)


def as_group(
    tiling: Tiling, rule: Rule | None, symmetries: Any, symmetric: Any = (), antisymmetric: Any = ()
) -> Group:
    """From the three keywords of a constructor."""
    rank = len(tiling)
    generators = [*_generators(symmetries, rank), *_exchanges(symmetric, antisymmetric, rank)]
    if generators and is_graded(rule, tiling):
        raise InvalidError(NOT_WITH_FERMIONS)
    for order, _ in generators:
        for one in moved_by(order):
            if not same_charges(tiling[one], tiling[order[one]]):
                raise InvalidError(
                    f"a symmetry exchanges axes {one} and {order[one]}, so they need equal tiles "
                    "and charges"
                )
        if rule and not keeps_rule(Group(rank, ((order, 1),)), rule, tiling):
            raise InvalidError(
                f"a symmetry permutes axes {moved_by(order)}, so they need one sign in the rule"
            )
    if (group := generated(rank, tuple(generators))) is None:
        raise InvalidError(
            "these symmetries contradict each other: they give one permutation both signs, which "
            "only an array of zeros allows"
        )
    if group.size > MAX_SIZE:
        raise TooLargeError(f"a symmetry can have at most {MAX_SIZE:,} permutations")
    return group


def keeps_rule(group: Group, rule: Rule, tiling: Tiling) -> bool:
    """Whether the images of an allowed tile are allowed."""
    moduli, signs = rule_moduli(rule, tiling), np.array(rule.signs)
    if all(order in (1, 2) for order in moduli):
        signs = abs(signs)
    factors = [1] if reduced(2 * total_of(rule, moduli), moduli).any() else [1, -1]
    orders = (list(order) for order, _ in group.generators)
    return all(any((signs[order] == x * signs).all() for x in factors) for order in orders)


def tolerance(dtype: DType) -> float:
    """The share of a norm that counts as rounding: the last quarter of the type's digits."""
    if kind_of(dtype) in "biu":
        return 0.0
    return float((2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)) ** 0.75)


def check_sign(dtype: DType, group: Group) -> None:
    if dtype.kind in "bu" and group.is_signed:
        raise InvalidError(f"{dtype} has no negative values, so it cannot be antisymmetric")


def check_unique(layout: Layout, group: Group) -> None:
    for points, factor in group.factors:
        rows = _tile_numbers(layout, points)
        if (np.take_along_axis(rows, factor.least(rows).orders, 1) != rows).any():
            raise InvalidError(
                "only unique tiles can be given: those whose numbers are the least that the "
                "symmetry can permute them to"
            )


def within_tiles(layout: Layout, group: Group) -> Iterator[Signed]:
    """Generators of all that maps one of these unique tiles onto itself."""
    for points, factor in group.factors:
        rows = _tile_numbers(layout, points)
        firsts = (rows[:, :, None] == rows[:, None, :]).argmax(axis=2)
        ties = shared_ids([firsts], [len(points)] * len(points))[0].tolist()
        own = [factor] if factor.exchange_sign else [factor.keeping(tuple(x)) for x in ties]
        yield from dict.fromkeys(x for each in own for x in each.placed(points, group.degree))


def asymmetry(
    values: Value,
    elements: Iterable[Signed],
    scale: float,
    share: float | None = None,
    unique: bool = False,
) -> str | None:
    """How the values fail, if by more than a share of ``scale``, which by default is rounding.

    Of ``unique`` tiles, only those whose image is stored are compared.
    """
    straight = identity(len(values.structure.shape))
    limit = (tolerance(values.dtype) if share is None else share) * scale
    # In its own type, the least integer would pass for its own negative.
    wide = Form("cast", (straight,), ("int64",)) if values.dtype.kind in "bi" else straight
    for order, sign in elements:
        image = Form("operand", (), tuple(straight.names[n] for n in order))
        gap = Form("sum", (wide, Form("minus", (image,)) if sign > 0 else image))
        gap = Form("mask", (Form("mask", (gap, straight)), image)) if unique else gap
        operands = [values] * (4 if unique else 2)
        # A norm that is zero would be measured twice, in case its squares had underflowed.
        is_moderate = _LEAST_LIMIT < limit < 1 / _LEAST_LIMIT
        if is_moderate and reduce("squared_norm", gap, operands) <= limit**2:
            continue
        size = reduce("norm", gap, operands)
        if not size <= limit or size == np.inf:
            return f"{lacking((order, sign))}: they are off by {size:.3g} in a norm of {scale:.3g}"
    return None


def lacking(element: Signed) -> str:
    order, sign = element
    moved = moved_by(order)
    where = "in axes {} and {}".format(*moved) if len(moved) == 2 else f"under {order}"
    return f"the values are not {'' if sign > 0 else 'anti'}symmetric {where}"


def _tile_numbers(layout: Layout, axes: tuple[int, ...]) -> Ints:
    shadow = layout.blocks.pattern.project(axes)[0]
    return shadow.regrid({n: cuts_of(layout.tiling[n]) for n in axes})[0].coords


def _generators(given: Any, rank: int) -> Iterator[Signed]:
    entries = list(given) if _is_list(given) else [given]
    for entry in entries:
        pair = list(entry) if _is_list(entry) else []
        if len(pair) != 2 or not _is_list(pair[0]):
            raise InvalidError(
                "symmetries are pairs of a permutation and a sign, as in [((1, 0, 3, 2), 1)], "
                f"not {brief(given)}"
            )
        numbers = [as_integer(n, "an axis of a permutation") for n in pair[0]]
        order = tuple(n + rank if n < 0 else n for n in numbers)
        if sorted(order) != list(range(rank)):
            raise InvalidError(f"{brief(tuple(numbers))} is not a permutation of the {rank} axes")
        if (sign := as_integer(pair[1], "the sign of a permutation")) not in (1, -1):
            raise InvalidError(f"the sign of a permutation is +1 or -1, not {brief(sign)}")
        yield order, sign


def _exchanges(symmetric: Any, antisymmetric: Any, rank: int) -> Iterator[Signed]:
    """One group needs no second bracket."""
    used: list[int] = []
    for given, sign in ((symmetric, 1), (antisymmetric, -1)):
        if not _is_list(given):
            raise InvalidError(f"groups of axes are given as in [(0, 1), (2, 3)], not {given!r}")
        entries = list(given)
        for axes in entries if all(map(np.iterable, entries)) else [entries]:
            own = [as_integer(number, "an axis of a group") for number in axes]
            if len(own) < 2 or not all(-rank <= n < rank for n in own):
                raise InvalidError(f"a group needs two or more of the {rank} axes, not {own}")
            used += (own := sorted(n % rank for n in own))
            if len(set(used)) < len(used):
                raise InvalidError(f"axis {max(used, key=used.count)} stands twice in the groups")
            yield from ((exchange([m], [n], rank), sign) for m, n in itertools.pairwise(own))


def _is_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str)
