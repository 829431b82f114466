"""Views of whole tiles."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from support.expression_cases import random_array
from support.scale import SCALE


def random_selection(rng, tiles):
    """A key for ``blocks``, and the elements that it picks on each axis."""
    key, elements = [], []
    for sizes in tiles:
        count, bounds = len(sizes), np.cumsum([0, *sizes])
        low, high = np.sort(rng.integers(0, count + 1, 2))
        options = [slice(low, high), slice(None, None, -1), int(rng.integers(-count, count))]
        options += [slice(low, None), rng.permutation(count)[low:].tolist()]
        key.append(options[rng.integers(len(options))])
        chosen = np.atleast_1d(np.arange(count)[key[-1]])
        elements.append([n for tile in chosen for n in range(bounds[tile], bounds[tile + 1])])
    return tuple(key), np.ix_(*elements)


@pytest.mark.many_plans
@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_random_views_read_and_write(device, batch):
    for seed in range(20):
        rng = np.random.default_rng([batch, seed])
        shape = tuple(rng.integers(1, 9, rng.integers(1, 4)).tolist())
        names = ",".join("ijk"[: len(shape)])
        A, values = random_array(rng, shape, "float64", device)
        key, where = random_selection(rng, A.tiles)
        view, part = A.blocks[key], values[where]
        assert_array_equal(view.to_numpy(), part)
        if rng.random() < 0.3 and part.size:
            view = view.blocks[::-1].blocks[::-1]
        B, other = random_array(rng, part.shape, "float64", device)
        if rng.random() < 0.5:
            view[names] = B[names]
            values[where] = other
        else:
            view[names] += B[names]
            values[where] += other
        assert_array_equal(A.to_numpy(), values)
        assert_array_equal(view.to_numpy(), values[where])


@pytest.mark.parametrize("sparse", [False, True])
def test_overlapping_views_of_one_array(device, sparse):
    x = np.triu(np.arange(64.0).reshape(8, 8))
    A = tw.asarray(x, tiles=2, sparse=sparse, device=device)
    A.blocks[1:4, 0:3]["i,j"] += A.blocks[0:3, 1:4]["i,k"] * A.blocks[:3, :3]["j,k"]
    x[2:, :6] += x[:6, 2:] @ x[:6, :6].T
    assert_array_equal(A.to_numpy(), x)


def test_a_view_follows_its_parent():
    A = tw.zeros((4, 4), tiles=2, sparse=True)
    view = A.blocks[..., 1]
    A["i,j"] = tw.eye(4, tiles=2, sparse=True)["i,j"]
    assert (view.shape, view.stored_tiles, A.blocks.shape) == ((4, 2), 1, (2, 2))
    view["i,j"] = tw.zeros((4, 2), sparse=True)["i,j"]
    assert A.stored_tiles == 1


def test_bad_keys():
    A = tw.ones((4, 4), tiles=2)
    for key in ((0, 2), (0, 0, 0), "i", 0.5, None):
        with pytest.raises(tw.InvalidError):
            A.blocks[key]
    with pytest.raises(tw.InvalidError, match="twice"):
        A.blocks[[0, 0]]["i,j"] = 1
