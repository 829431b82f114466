import numpy as np
import pytest

from tilewise.structure.pattern import Pattern


@pytest.mark.parametrize("most_repeats", [2, 7])
def test_a_cut_stays_just_where_the_slabs_beside_it_differ(most_repeats):
    rng = np.random.default_rng(most_repeats)
    for _ in range(200):
        rank = int(rng.integers(1, 5))
        stored = rng.random(rng.integers(1, 4, rank)) < rng.random()
        for axis in range(rank):
            stored = stored.repeat(rng.integers(1, most_repeats + 1, stored.shape[axis]), axis)
        cuts = tuple(np.arange(extent + 1) for extent in stored.shape)
        found = Pattern(tuple(range(rank)), cuts, rng.permutation(np.argwhere(stored))).coarsened()
        for axis, extent in enumerate(stored.shape):
            changes = np.diff(stored, axis=axis).swapaxes(0, axis)
            inner = [n + 1 for n, slab in enumerate(changes) if slab.any()]
            assert found.cuts[axis].tolist() == [0, *inner, extent]
        corners = stored[np.ix_(*(kept[:-1] for kept in found.cuts))]
        np.testing.assert_array_equal(found.coords, np.argwhere(corners))
