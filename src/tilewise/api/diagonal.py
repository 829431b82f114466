"""``diagonal_array``."""

from typing import Any

from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding
from tilewise.arrays.calls import guarded
from tilewise.storage.diagonal import Diagonal, diagonal_shape
from tilewise.structure.axis import default_tiling, make_tiling
from tilewise.tensors import convert


@guarded
def diagonal_array(
    values: Any,
    ndim: int = 2,
    dtype: DTypeLike | None = None,
    *,
    tiles: Any = None,
    device: str | None = None,
) -> Array:
    """Make an array that has ``values[i]`` at ``[i, i, …]``, and stores only those values.

    Args:
        values: The diagonal, as a vector.
        ndim: The number of axes.
        dtype: The type of the elements; by default that of the values.
        tiles: A tile size, a list of sizes or an ``Axis``, which holds for every axis.
        device: Where the array lives, as in ``asarray``.

    Examples:
        >>> D = tw.diagonal_array([1.0, 2.0])
        >>> D.tolist(), D.nbytes
        ([[1.0, 0.0], [0.0, 2.0]], 16)
    """
    vector = asarray(values, dtype, device=device, copy=None)
    shape = diagonal_shape(vector.shape, ndim)
    if tiles is None:
        # The library's tiles for a vector are far too long to be squared.
        is_chosen = vector.axes not in (default_tiling(vector.shape, s) for s in (False, True))
        tiles = vector.axes[0] if is_chosen else default_tiling(shape, True)[0]
    tiling = make_tiling([tiles], vector.shape)
    return holding(Diagonal(convert.converted(vector._contents(), tiling=tiling), len(shape)))
