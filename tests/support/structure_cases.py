"""Random small arrays, each with the NumPy array that it stands for."""

import numpy as np

import tilewise as tw
from support.scale import SCALE


def seeds(count, device):
    """Each new layout compiles a kernel on a card, so few cases run there."""
    return range(SCALE * {"reference": count, "cpu": max(count // 8, 3)}.get(device, 3))


def random_sizes(rng, extent):
    cuts = np.sort(rng.integers(0, extent + 1, rng.integers(0, 4)))
    return tuple(np.diff([0, *cuts, extent]).tolist())


def random_shape(rng, least=0, most=4):
    extents = rng.choice(7, rng.integers(least, most + 1), p=[0.03, 0.12, *[0.17] * 5])
    return tuple(extents.tolist())


def random_pair(rng, shape, device, sparse=None, tiles=None):
    """No stored element is zero, so the zeros tell which tiles are absent."""
    sparse = bool(rng.integers(2)) if sparse is None else sparse
    tiles = [random_sizes(rng, extent) for extent in shape] if tiles is None else tiles
    values = np.array(rng.integers(1, 100, shape), float)
    if sparse:
        values *= by_element(rng.random([len(sizes) for sizes in tiles]) < 0.5, tiles)
    return tw.asarray(values, tiles=list(map(tw.Axis, tiles)), sparse=sparse, device=device), values


def by_element(of_tiles, tiles):
    for axis, sizes in enumerate(tiles):
        of_tiles = np.repeat(of_tiles, sizes, axis)
    return of_tiles


def names(rank):
    return ",".join("ijklmnpqrstuvwxyz"[:rank])


def assert_same(array, expected):
    np.testing.assert_array_equal(array.to_numpy(), np.asarray(expected), strict=True)


def assert_stores_no_zeros(array):
    assert array.sparse
    assert array.nbytes == np.count_nonzero(array.to_numpy()) * array.dtype.itemsize
