"""Measures whether values have the symmetry that was declared for them."""

import itertools

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import DType, is_bfloat16, kind_of
from tilewise.errors import InvalidError
from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import cuts_of
from tilewise.structure.layout import Layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Groups, permutation_count
from tilewise.tensors.convert import converted, identity
from tilewise.tensors.reductions import reduce


def tolerance(dtype: DType) -> float:
    """The share of a norm that counts as rounding: the last quarter of the type's digits."""
    if kind_of(dtype) in "biu":
        return 0.0
    return float((2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)) ** 0.75)


def check_sign(dtype: DType, groups: Groups) -> None:
    if dtype.kind in "bu" and any(group.sign < 0 for group in groups):
        raise InvalidError(f"{dtype} has no negative values, so it cannot be antisymmetric")


def among_unique(layout: Layout, groups: Groups) -> tuple[Pattern, NDArray[np.bool_]]:
    """A layout's pattern, cut into tiles along the groups' axes; and which of those are unique."""
    cuts = {n: cuts_of(layout.tiling[n]) for group in groups for n in group.axes}
    tiles = layout.blocks.pattern.regrid(cuts)[0]
    rising = [(np.diff(tiles.coords[:, group.axes]) >= 0).all(axis=1) for group in groups]
    return tiles, np.all(rising, axis=0)


def unique_part(values: Tensor, groups: Groups) -> Tensor:
    tiles, is_unique = among_unique(values.layout, groups)
    return converted(values, sparse=True, keep=tiles.take(is_unique))


def check_unique(layout: Layout, groups: Groups) -> None:
    if not (groups and layout.sparse and among_unique(layout, groups)[1].all()):
        raise InvalidError(
            "only unique tiles can be given: those whose numbers do not fall within any group"
        )


def mean(rank: int, groups: Groups) -> tuple[Form, list[int]]:
    """The signed mean of one operand over each group's permutations, and that form's scalars."""
    form = whole = identity(rank)
    for axes, sign in groups:
        names = tuple(whole.names[axis] for axis in axes)
        form = Form("symmetrize" if sign > 0 else "antisymmetrize", (form,), names)
    count = permutation_count([group.axes for group in groups])
    return Form("product", (form, Form("inverse", (SCALAR,)))), [count]


def asymmetry(values: Tensor, groups: Groups, scale: float, unique: bool = False) -> str | None:
    """How the values fail, if by more than rounding in ``scale``.

    Of ``unique`` tiles, only those that an exchange maps onto themselves can fail.
    """
    straight = identity(len(values.layout.shape))
    # In its own type, the least integer would pass for its own negative.
    wide = Form("cast", (straight,), ("int64",)) if values.dtype.kind in "bi" else straight
    for axes, sign in groups:
        for one, other in itertools.pairwise(axes):
            names = list(straight.names)
            names[one], names[other] = names[other], names[one]
            exchanged = Form("operand", (), tuple(names))
            gap = Form("sum", (wide, Form("minus", (exchanged,)) if sign > 0 else exchanged))
            gap = Form("mask", (Form("mask", (gap, straight)), exchanged)) if unique else gap
            size = reduce("norm", gap, [values] * (4 if unique else 2))
            if not size <= tolerance(values.dtype) * scale or size == np.inf:
                return (
                    f"the values are not {'' if sign > 0 else 'anti'}symmetric in axes {one} and "
                    f"{other}: they are off by {size:.3g} in a norm of {scale:.3g}"
                )
    return None
