"""Constructors that make their own values.

Each takes ``dtype``, ``tiles``, ``sparse``, ``device``, ``distribution`` and a symmetry as
:func:`asarray` does.
"""

from collections.abc import Sequence
from typing import TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tilewise.arrays import convert, foreign
from tilewise.arrays.array import Array, holding
from tilewise.arrays.local import home_for
from tilewise.arrays.scatter import backend_for, filled, from_entries, tiling_for
from tilewise.arrays.symmetry.declare import Declared, Symmetry
from tilewise.arrays.uniform import Uniform
from tilewise.dtypes import as_dtype, kind_of
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import allocate
from tilewise.structure.axis import (
    TileSpec,
    as_integer,
    as_shape,
)
from tilewise.structure.distribution import Distribution

Shape: TypeAlias = int | Sequence[int]


def full(
    shape: Shape,
    fill_value: complex,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """An array with every element ``fill_value``."""
    wanted = None if dtype is None else as_dtype(dtype)
    given = foreign.host_array([fill_value], wanted)
    if given.shape != (1,):
        raise InvalidError(f"the fill value must be one number, not {fill_value!r}")
    value = given.astype(as_dtype(given.dtype) if wanted is None else wanted)[0]
    home = home_for(distribution)
    tiling = tiling_for(tiles, as_shape(shape), sparse, home)
    declared = Declared.of(tiling, sparse, symmetry)
    layout = declared.zero if value == 0 else declared.stored
    tensor = allocate(backend_for(device), layout, value.dtype, home)
    if layout.elements:
        itself = convert.identity(len(tiling))
        evaluate(Form("mask", (SCALAR, itself)), itself.names, [tensor], [value], tensor)
    return declared.from_stored(tensor)


def zeros(
    shape: Shape,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """An array of zeros; a sparse one stores nothing."""
    return full(
        shape,
        0.0,
        dtype,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        **symmetry,
    )


def ones(
    shape: Shape,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """An array of ones."""
    return full(
        shape,
        1.0,
        dtype,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        **symmetry,
    )


@within_limits("eye")
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """An ``N`` by ``M`` matrix with ones on the ``k``-th diagonal above the main one."""
    height, width = shape = as_shape((N, N if M is None else M))
    home, backend = home_for(distribution), backend_for(device)
    shift, tiling = as_integer(k, "k"), tiling_for(tiles, shape, sparse, home)
    shift = max(-height, min(width, shift))
    rows = np.arange(max(0, -shift), min(height, width - shift))
    values = np.ones(len(rows), as_dtype(dtype))
    tensor = from_entries((rows, rows + shift), values, tiling, sparse, backend, home)
    return Declared.of(tiling, sparse, symmetry).from_whole(holding(tensor))


def random(
    shape: Shape,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """Uniform numbers in [0, 1), which depend on the seed and the element's position alone.

    In float64 they are those of ``numpy.random.default_rng(seed).random(shape)``. Tiles that a
    rule forbids are zero, and groups of axes are averaged over their signed permutations.
    """
    wanted, backend = as_dtype(dtype), backend_for(device)
    if kind_of(wanted) not in "fc":
        raise InvalidError(f"random makes floats or complex numbers, not {wanted}")
    if as_integer(seed, "a seed") < 0:
        raise InvalidError(f"a seed cannot be negative, as {seed} is")
    extents, home = as_shape(shape), home_for(distribution)
    declared = Declared.of(tiling_for(tiles, extents, sparse, home), sparse, symmetry)
    return declared.averaged(
        filled(declared.allowed, wanted, backend, home, Uniform(seed, extents).fill)
    )
