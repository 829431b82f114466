"""Measures whether values have the symmetry that was declared for them."""

import itertools

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.dtypes import DType, is_bfloat16, kind_of
from tilewise.errors import InvalidError
from tilewise.structure.axis import cuts_of
from tilewise.structure.layout import Layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Groups
from tilewise.tensors.convert import identity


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


def whole(array: Array) -> Expression:
    return array._indexed(identity(array.ndim).names)


def asymmetry(array: Array, groups: Groups, scale: float, unique: bool = False) -> str | None:
    """How the values fail, if by more than rounding in ``scale``.

    Of ``unique`` tiles, only those that an exchange maps onto themselves can fail.
    """
    for axes, sign in groups:
        for one, other in itertools.pairwise(axes):
            names = list(identity(array.ndim).names)
            names[one], names[other] = names[other], names[one]
            straight, exchanged = whole(array), array._indexed(tuple(names))
            # In its own type, the least integer would pass for its own negative.
            wide = straight.astype(np.int64) if array.dtype.kind in "bi" else straight
            gap = wide - exchanged if sign > 0 else wide + exchanged
            size = (gap.mask(straight).mask(exchanged) if unique else gap).norm()
            if not size <= tolerance(array.dtype) * scale or size == np.inf:
                return (
                    f"the values are not {'' if sign > 0 else 'anti'}symmetric in axes {one} and "
                    f"{other}: they are off by {size:.3g} in a norm of {scale:.3g}"
                )
    return None
