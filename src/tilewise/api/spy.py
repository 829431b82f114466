"""``spy``: a plot of an array's tiles."""

from typing import Any, Literal

import numpy as np

from tilewise.api.raster import shadow
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError, MissingExtraError
from tilewise.runtime.measure import tile_norms
from tilewise.structure.axis import as_integer
from tilewise.structure.owners import holders

_CELLS = 1024


def spy(
    array: Array,
    show: Literal["norms", "owners"] = "norms",
    *,
    axes: tuple[int, int] = (0, 1),
    ax: Any = None,
) -> Any:
    """Plot the stored tiles of an array with matplotlib, and return the plot's axes.

    Args:
        array: The array. The norms of a distributed array need a call on all its ranks.
        show: ``"norms"`` colours each tile by its norm, and ``"owners"`` by the rank that holds it.
        axes: The two axes of the array to show. A cell has the largest value along the others.
        ax: The matplotlib axes to draw on; by default the current ones.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> figure = Figure()
        >>> ax = tw.spy(tw.eye(4, tiles=2, sparse=True), ax=figure.subplots())
        >>> figure.savefig("tiles.png")
    """
    if not isinstance(array, Array):
        raise InvalidError(f"spy takes a tilewise array, not a {type(array).__name__}")
    if not isinstance(show, str) or show not in ("norms", "owners"):
        raise InvalidError(f'spy shows "norms" or "owners", not {show!r}')
    rank = max(array.ndim, 2)
    numbers = [as_integer(n, "an axis") for n in axes] if np.iterable(axes) else []
    if len({n % rank for n in numbers if -rank <= n < rank}) != 2 or len(numbers) != 2:
        raise InvalidError(f"spy needs two different axes of the array's {array.ndim}, not {axes}")
    try:
        from matplotlib import colors, pyplot, ticker
    except ImportError as error:
        message = "spy needs matplotlib; run `pip install matplotlib`"
        raise MissingExtraError(message) from error
    if ax is not None and not isinstance(ax, pyplot.Axes):
        raise InvalidError(f"ax is one of matplotlib's axes, not a {type(ax).__name__}")

    tensor, (down, across) = array._contents(), (n % rank for n in numbers)
    if show == "norms":
        pattern, values = tile_norms(tensor)
    else:
        pattern, offsets = tensor.layout.blocks.pattern, tensor.layout.blocks.offsets
        values = (0 * offsets if tensor.spread is None else holders(offsets)).astype(float)
    picture = shadow(tensor.layout.tiling, pattern, values, (down, across), _CELLS)

    ax = pyplot.gca() if ax is None else ax
    positive = picture.values[(picture.values > 0) & np.isfinite(picture.values)]
    if picture.values.size:
        if show == "norms" and len(positive):
            # Stored zeros and infinities take the ends of the scale, and so stay visible.
            ends = positive.min(), positive.max()
            cells, scale, ticks = picture.values.clip(*ends), colors.LogNorm(*ends), None
        else:
            cells, scale, ticks = picture.values, None, ticker.MaxNLocator(integer=True)
        mesh = ax.pcolormesh(picture.columns, picture.rows, cells, norm=scale)
        ax.figure.colorbar(
            mesh, ax=ax, ticks=ticks, label="tile norm" if show == "norms" else "rank"
        )
        ax.set(xlim=(0, picture.columns[-1]), ylim=(picture.rows[-1], 0))
    ax.set(xlabel=f"axis {across}", ylabel=f"axis {down}")
    return ax
