"""Constructors that make their own values.

Each takes ``dtype``, ``tiles``, ``sparse``, ``device``, ``distribution`` and a symmetry as
``asarray`` does. With an ``Axis`` for each axis, ``tiles`` gives the shape too.
"""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import on_host
from tilewise.api.declare import AxisGroups, Declared, Generators, Symmetry
from tilewise.api.uniform import Uniform, fresh_seed
from tilewise.arrays.array import Array, holding
from tilewise.dtypes import as_dtype, kind_of
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import check_room
from tilewise.structure.axis import (
    Axis,
    TileSpec,
    as_integer,
    as_shape,
    cuts_of,
)
from tilewise.structure.distribution import Distribution
from tilewise.structure.rule import Rule
from tilewise.tensors.local import check_same, home_for
from tilewise.tensors.scatter import backend_for, filled, from_entries, tiling_for

Shape: TypeAlias = int | Sequence[int]


def shape_from(shape: Shape | None, tiles: TileSpec) -> tuple[int, ...]:
    if shape is not None:
        return as_shape(shape)
    axes = [tiles] if isinstance(tiles, Axis) else tiles
    if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
        raise InvalidError("an array needs a shape, or tiles= with a tw.Axis for each axis")
    return as_shape([axis.extent for axis in axes])


def full(
    shape: Shape | None = None,
    fill_value: complex | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.full``, with the further keywords of ``asarray``."""
    wanted = None if dtype is None else as_dtype(dtype)
    if fill_value is None:
        raise InvalidError("full needs a fill value")
    given = on_host(fill_value, wanted)
    if given.ndim:
        raise InvalidError(f"the fill value must be one number, not {fill_value!r}")
    value = given.astype(as_dtype(given.dtype) if wanted is None else wanted)[()]
    extents, home, backend = shape_from(shape, tiles), home_for(distribution), backend_for(device)
    symmetry = Symmetry(rule, symmetric, antisymmetric, symmetries)
    if value != 0 or not sparse:
        check_room(symmetry.least_elements(extents), value.dtype, backend, home)
    declared = Declared.of(
        tiling_for(tiles, extents, sparse, symmetry.for_tiles(home)), sparse, symmetry
    )
    return declared.full(value, backend, home)


def zeros(
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.zeros``, with the further keywords of ``asarray``.

    A sparse array of zeros stores nothing. Here and in the other constructors, the shape may be
    left out if ``tiles`` has an ``Axis`` for each axis.
    """
    return full(
        shape,
        0.0,
        dtype,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        rule=rule,
        symmetric=symmetric,
        antisymmetric=antisymmetric,
        symmetries=symmetries,
    )


def ones(
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.ones``, with the further keywords of ``asarray``."""
    return full(
        shape,
        1.0,
        dtype,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        rule=rule,
        symmetric=symmetric,
        antisymmetric=antisymmetric,
        symmetries=symmetries,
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
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.eye``, with the further keywords of ``asarray``."""
    height, width = shape = as_shape((N, N if M is None else M))
    home, backend, wanted = home_for(distribution), backend_for(device), as_dtype(dtype)
    shift = max(-height, min(width, as_integer(k, "k")))
    check_same(home, "tw.eye", shift)
    rows = range(max(0, -shift), min(height, width - shift))
    check_room(len(rows) if sparse else height * width, wanted, backend, home)
    symmetry = Symmetry(rule, symmetric, antisymmetric, symmetries)
    tiling = tiling_for(tiles, shape, sparse, symmetry.for_tiles(home))
    declared = Declared.of(tiling, sparse, symmetry)
    if sparse:
        # Each one stands in a row of a tile, and only the last tile is usually narrower.
        widths = np.diff(cuts_of(tiling[1]))[:-1]
        narrowest, last = (int(widths.min()), width - int(widths.sum())) if len(widths) else (0, 0)
        check_room((len(rows) - last) * narrowest, wanted, backend, home)
    places = np.arange(rows.start, rows.stop)
    values = np.ones(len(places), wanted)
    tensor = from_entries((places, places + shift), values, tiling, sparse, backend, home)
    return declared.from_whole(holding(tensor))


def random(
    shape: Shape | None = None,
    seed: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """Draw uniform numbers in [0, 1), which depend only on the seed and the element's position.

    In float64 they are those of ``numpy.random.default_rng(seed).random(shape)``. Tiles that a rule
    forbids are zero, and a symmetry is imposed by averaging over its signed permutations.
    ``random.uniform`` and ``random.normal`` draw from those distributions.

    Args:
        shape: The extent of each axis. It may be left out if ``tiles`` has an ``Axis`` for each.
        seed: With None, each call and each worker process gets other numbers, which are the same on
            every run.
        dtype: A floating-point or complex type; by default float64.
        tiles: The tile sizes, as in ``asarray``.
        sparse: Whether tiles of zeros are left out.
        device: Where the array lives; by default the ``device`` option decides.
        distribution: Which rank holds each tile, as in ``asarray``.
        rule: A conservation rule. Only the tiles that it allows are stored.
        symmetric: Groups of axes that may be exchanged, as in ``asarray``.
        antisymmetric: Groups of axes whose exchange changes the sign.
        symmetries: Generators of any other permutational symmetry, as in ``asarray``.

    Examples:
        >>> tw.random(3, seed=0).tolist() == np.random.default_rng(0).random(3).tolist()
        True
    """
    wanted, backend = as_dtype(dtype), backend_for(device)
    if kind_of(wanted) not in "fc":
        raise InvalidError(f"random makes floats or complex numbers, not {wanted}")
    if seed is not None and as_integer(seed, "a seed") < 0:
        raise InvalidError(f"a seed cannot be negative, as {seed} is")
    extents, home = shape_from(shape, tiles), home_for(distribution)
    ranks = home if extents else None
    check_same(ranks, "tw.random", None if seed is None else int(seed))
    seed = fresh_seed(ranks) if seed is None else seed
    symmetry = Symmetry(rule, symmetric, antisymmetric, symmetries)
    check_room(prod(extents) if rule is None else 0, wanted, backend, home)
    declared = Declared.of(
        tiling_for(tiles, extents, sparse, symmetry.for_tiles(home)), sparse, symmetry
    )
    return declared.averaged(
        filled(declared.allowed, wanted, backend, home, Uniform(seed, extents).fill)
    )
