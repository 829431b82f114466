"""A value for each box of a pattern, as a picture over two axes with a bounded number of cells."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.axis import Tiling, cuts_of
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints


class Picture(NamedTuple):
    rows: Ints  # the edges of the cells, in elements
    columns: Ints
    values: NDArray[np.float64]  # NaN where nothing is stored


def shadow(
    tiling: Tiling, pattern: Pattern, values: NDArray[np.float64], axes: tuple[int, int], cells: int
) -> Picture:
    """A cell is a tile, or a run of them, and has the largest value that falls on it."""
    edges = {n: _thinned(cuts_of(tiling[n]), cells) for n in axes if n < len(tiling)}
    boxes, source = pattern.regrid(edges)
    rows, columns = (edges.get(n, np.array([0, 1])) for n in axes)
    where = [boxes.coords[:, n] if n in edges else np.zeros(len(boxes), np.int64) for n in axes]
    picture = np.full((len(rows) - 1, len(columns) - 1), np.nan)
    np.fmax.at(picture, tuple(where), values[source])
    return Picture(rows, columns, picture)


def _thinned(cuts: Ints, cells: int) -> Ints:
    return cuts[np.linspace(0, len(cuts) - 1, min(len(cuts), cells + 1)).round().astype(np.int64)]
