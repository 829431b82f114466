"""Ways to divide the boxes of a pattern among ranks, evenly and in compact pieces."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, row_keys, sorted_union, volumes

Weights: TypeAlias = NDArray[np.float64]
# Groups of indices, outermost first, each with the number of parts into which it is cut.
Sections: TypeAlias = Sequence[tuple[tuple[int, ...], int]]

# An even cut moves by up to this share of a part to meet an existing one, which saves a sliver.
_SNAP = 0.04
# Boxes are halved until the heaviest is at most this share of a part.
_GRAIN = 0.1


def prime_factors(number: int) -> list[int]:
    """Largest first."""
    factors, divisor = [], 2
    while divisor * divisor <= number:
        while number % divisor == 0:
            factors.append(divisor)
            number //= divisor
        divisor += 1
    return ([number] if number > 1 else []) + factors[::-1]


def process_grid(extents: Sequence[int], pieces: Sequence[int], size: int) -> list[int]:
    """Parts along each axis, at most ``size`` in all, that make blocks about as long as wide.

    An axis has at most as many parts as ``pieces``.
    """
    parts, half = [1] * len(extents), (len(extents) + 1) // 2
    # Ties alternate between the two halves of the axes, the usual rows and columns of a product.
    axes = sorted(range(len(extents)), key=lambda axis: (axis % half, axis))

    def merit(axis: int, factor: int) -> tuple[float, float]:
        count = parts[axis] * factor
        gain = -(-pieces[axis] // parts[axis]) / -(-pieces[axis] // count)
        return min(gain / factor, 0.9), extents[axis] / parts[axis]

    for factor in prime_factors(size) if axes and all(pieces) else ():
        axis = max(axes, key=lambda axis: merit(axis, factor))
        parts[axis] = min(parts[axis] * factor, pieces[axis])
    return parts


def nearest(cuts: Ints, positions: NDArray[np.float64] | Ints) -> Ints:
    """The cut that is closest to each position."""
    above = np.searchsorted(cuts, positions).clip(1, len(cuts) - 1)
    below, over = cuts[above - 1], cuts[above]
    closest: Ints = np.where(positions - below < over - positions, below, over)
    return closest


def even_cuts(extent: int, parts: int, preferred: Ints | None = None) -> Ints:
    cuts = np.array([extent * n // parts for n in range(parts + 1)])
    if preferred is not None:
        near = nearest(preferred, cuts)
        cuts = np.where(abs(near - cuts) <= _SNAP * extent / parts, near, cuts)
    return sorted_union(cuts)


def grid_cells(pattern: Pattern, cuts: Mapping[int, Ints]) -> tuple[Pattern, Ints]:
    """The boxes cut by a grid, and the number of the cell, in row-major order, that has each."""
    own = dict(zip(pattern.indices, pattern.cuts, strict=True))
    pattern = pattern.regrid({i: sorted_union(own[i], new) for i, new in cuts.items()})[0]
    cells = np.zeros(len(pattern), np.int64)
    for column, new in zip(pattern.columns(cuts), cuts.values(), strict=True):
        part = np.searchsorted(new, pattern.cuts[column][:-1], side="right") - 1
        cells = cells * (len(new) - 1) + part[pattern.coords[:, column]]
    return pattern, cells


def by_weight(
    pattern: Pattern, weights: Weights, sections: Sections, strips: Ints | None = None
) -> Ints:
    """The part of each box: strips of equal weight, each cut again across the next group."""
    parts = np.zeros(len(pattern), np.int64) if strips is None else strips.copy()
    for indices, count in sections:
        if count == 1:
            continue
        columns = pattern.columns([*indices, *(i for i in pattern.indices if i not in indices)])
        keys = row_keys(pattern.coords[:, columns], [pattern.grid[c] for c in columns])
        order = np.lexsort((keys, parts))
        strip, totals = parts[order], np.bincount(parts, weights)
        middle = np.cumsum(weights[order]) - weights[order] / 2 - (totals.cumsum() - totals)[strip]
        parts[order] = strip * count + (middle / totals[strip] * count).astype(int).clip(
            0, count - 1
        )
    return parts


def halves(pattern: Pattern, size: int) -> Sections:
    """The first half of the indices against the second, in about as many parts each."""
    middle = (len(pattern.indices) + 1) // 2
    groups = pattern.indices[:middle], pattern.indices[middle:]
    extents = [prod(pattern.shape[index] for index in group) for group in groups]
    return list(zip(groups, process_grid(extents, [size, size], size), strict=True))


def divided(
    pattern: Pattern, weights: Weights, sections: Sections, preferred: Mapping[int, Ints]
) -> tuple[Pattern, Ints]:
    """Boxes, cut anywhere, and the part of each. Weight is spread evenly within a box."""
    density = weights / volumes(pattern.extents)
    if pattern.is_full and np.allclose(density, density[0]):
        cuts = {}
        for indices, count in sections:
            extents = [pattern.shape[index] for index in indices]
            for index, parts in zip(indices, process_grid(extents, extents, count), strict=True):
                cuts[index] = even_cuts(pattern.shape[index], parts, preferred.get(index))
        return grid_cells(pattern, {i: cuts[i] for i in pattern.indices if i in cuts})
    limit = _GRAIN * weights.sum() / prod(count for _, count in sections)
    cut = [index for indices, count in sections if count > 1 for index in indices]
    pattern, source = lightened(pattern, density, limit, cut)
    return pattern, by_weight(pattern, density[source] * volumes(pattern.extents), sections)


def lightened(
    pattern: Pattern, density: Weights, limit: float, indices: Sequence[int]
) -> tuple[Pattern, Ints]:
    """Boxes halved along some indices until none outweighs the limit, and the box behind each."""
    columns, source = pattern.columns(indices), np.arange(len(pattern))
    while columns and (heavy := density[source] * volumes(pattern.extents) > limit).any():
        lengths = pattern.extents[heavy][:, columns].max(axis=0)
        if lengths.max() == 1:
            break
        column = columns[lengths.argmax()]
        old, segments = pattern.cuts[column], pattern.coords[heavy, column]
        finer = sorted_union(old, (old[segments] + old[segments + 1]) // 2)
        pattern, rows = pattern.regrid({pattern.indices[column]: finer})
        source = source[rows]
    return pattern, source
