import numpy as np
import pytest

import tilewise as tw
from support.structure_cases import assert_same, by_element, random_pair, random_shape, seeds
from tilewise.api.shaping import sliced


def stored(array, tiles):
    """Whether each element lies in one of these tiles that meets a tile of the array."""
    flags = tw.asarray(array.to_numpy() != 0, tiles=list(map(tw.Axis, tiles)))
    grid = [len(sizes) for sizes in tiles]
    hits = [flags.tile(index).any() or not array.sparse for index in np.ndindex(*grid)]
    return by_element(np.reshape(hits, grid), tiles)


def random_case(seed, device):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng, 0, 2)
    (a, x), (b, y) = random_pair(rng, shape, device), random_pair(rng, shape, device)
    if seed % 2:
        return a, x, b, y, "union", stored(a, a.tiles) | stored(b, a.tiles)
    both = tw.asarray(x * y, sparse=a.sparse or b.sparse, tiles=1 if shape else None)
    return a, x, b, y, "intersection", stored(both, a.tiles)


@pytest.mark.on_ranks
def test_foreach_and_its_in_place_form(device):
    for seed in seeds(40, device):
        a, x, b, y, pattern, visited = random_case(seed, device)
        result = tw.foreach(lambda p, q: p * q + q + 1j, a, b, pattern=pattern)
        assert_same(result, np.where(visited, x * y + y + 1j, 0) if visited.any() else 0 * x)

        def update(p, q):
            p += q + 1
            q[...] = 0

        tw.foreach_inplace(update, a, b, pattern=pattern)
        assert_same(a, np.where(visited, x + y + 1, x))
        assert_same(b, y)


@pytest.mark.on_ranks
def test_map_indexed(device, monkeypatch):
    monkeypatch.setattr("tilewise.api.foreach._CHUNK", 7)
    for seed in seeds(30, device):
        a, x, b, y, pattern, visited = random_case(seed, device)

        def function(index, p, q):
            return p - q + sum(i * 10**n for n, i in enumerate(index))

        result = tw.map_indexed(function, a, b, pattern=pattern)
        assert_same(result, np.where(visited, function(np.indices(x.shape), x, y), 0))


@pytest.mark.on_ranks
def test_tiles_are_the_devices_own_and_come_with_their_numbers(device):
    array, seen = tw.ones((4, 3), tiles=((2, 0, 2), 2), sparse=True, device=device), set()

    def function(index, tile):
        seen.add(type(tile).__module__.partition(".")[0])
        return None if index == (0, 1) else tile * index[0]

    result = tw.foreach(function, array, index=True, dtype="float32")
    assert seen <= {"cupy" if device == "cuda" else "numpy"}
    assert_same(result, np.repeat(np.float32([0, 2]), 6).reshape(4, 3))
    assert result.stored_tiles == 2


@pytest.mark.on_ranks
def test_with_no_tile_to_visit_the_types_promote():
    a, b = (tw.zeros(4, dtype, tiles=2, sparse=True) for dtype in ("float64", "complex64"))
    assert tw.foreach(np.add, a, b).dtype == np.complex128
    assert tw.map_indexed(lambda at, x, y: x + y, a, b).dtype == np.complex128
    a, b = (tw.nested({0: np.ones(2, dtype)}) for dtype in ("float64", "complex64"))
    assert tw.foreach(lambda x, y: None, a, b).dtype == np.complex128


@pytest.mark.on_ranks
def test_in_place_writes_through_a_view_and_takes_a_returned_tile(device):
    array = tw.ones(6, tiles=2, device=device)
    tw.foreach_inplace(lambda tile: 3 * tile, sliced(array, np.s_[1:4]))
    assert_same(array, [1.0, 3, 3, 3, 1, 1])


@pytest.mark.on_ranks
def test_a_failure_leaves_the_target_as_it_was(device):
    array = tw.ones(6, tiles=2, device=device)

    def fails_late(index, tile):
        tile += 1
        if index == (2,):
            raise KeyError("late")

    with pytest.raises((KeyError, tw.Error), match="late"):
        tw.foreach_inplace(fails_late, array, index=True)
    for function, message in [(lambda t: t[:1], "has shape"), (lambda t: 1j * t, "same_kind")]:
        with pytest.raises(tw.InvalidError, match=message):
            tw.foreach_inplace(function, array)
    with pytest.raises(tw.InvalidError, match="array 1 has shape"):
        tw.foreach(np.add, array, tw.ones(5, device=device))
    with pytest.raises(tw.InvalidError, match="union"):
        tw.foreach(np.sin, array, pattern="all")
    assert_same(array, np.ones(6))


@pytest.mark.on_ranks
def test_builder(device):
    for seed in seeds(24, device):
        rng = np.random.default_rng(seed)
        array, values = random_pair(rng, random_shape(rng, 0, 3), device)
        with tw.Builder(array) as builder:
            for _ in range(5):
                index = tuple(int(rng.integers(len(sizes))) for sizes in array.tiles)
                ends = [
                    np.cumsum([0, *s])[n : n + 2] for s, n in zip(array.tiles, index, strict=True)
                ]
                part = values[(*(slice(*pair) for pair in ends), ...)]
                new = rng.integers(1, 9, part.shape) if rng.random() < 0.7 else 0
                if rng.random() < 0.5:
                    builder[index] = part[...] = new
                else:
                    builder.add(index, new)
                    part += new
        assert_same(array, values)
        assert not array.sparse or array.nbytes == 8 * np.count_nonzero(values)


@pytest.mark.on_ranks
def test_each_rank_can_give_its_own_tiles(device):
    (rank, size), array = tw.world(), tw.zeros(8, "uint8", tiles=1, sparse=True, device=device)
    with tw.Builder(array, local=True) as builder:
        for number in range(rank, 8, size):
            builder[number] = number
    assert_same(array, np.arange(8, dtype=np.uint8))
    assert array.stored_tiles == 7


@pytest.mark.on_ranks
def test_a_builder_that_fails_writes_nothing():
    array = tw.ones((4, 4), tiles=2)
    with pytest.raises(tw.InvalidError, match="has shape"), tw.Builder(array) as builder:
        builder[0, 0] = 5
        builder[0, 1] = np.ones(2)
    with pytest.raises(tw.InvalidError, match="with block"):
        builder[0, 0] = 5
    assert_same(array, np.ones((4, 4)))


@pytest.mark.on_ranks
def test_dense_to_sparse_and_back(device):
    values = np.kron(np.eye(3), np.ones((2, 2)))
    sparse = tw.asarray(tw.asarray(values, tiles=2, device=device), sparse=True)
    dense = tw.asarray(sparse, sparse=False)
    assert (sparse.stored_tiles, dense.sparse) == (3, False)
    assert_same(dense, values)
