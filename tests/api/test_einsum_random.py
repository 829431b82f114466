"""Seeded random subscripts, tilings, patterns and types, against ``numpy.einsum``."""

import numpy as np
import pytest

import tilewise as tw
from support.einsum_check import assert_matches, check_einsum, random_operands, random_values, store
from tilewise.testing._data import SUPPORTED, generator, pick, seeds


def random_problem(rng, extents=(1, 2, 3, 4, 5, 6, 7), names=5):
    """Subscripts and shapes, with diagonals, lone sums, broadcasting and ellipses now and then."""
    sizes = {name: pick(rng, extents) for name in rng.choice(list("ijkabIJZ"), names, False)}
    if rng.random() < 0.04:
        sizes[pick(rng, list(sizes))] = 0
    hidden = [pick(rng, (2, 3)) for _ in range(pick(rng, (0, 0, 0, 1, 2)))]
    terms, shapes = [], []
    for _ in range(pick(rng, (1, 2, 2, 2, 3, 3, 4))):
        term = list(rng.choice(list(sizes), pick(rng, (0, 1, 2, 2, 3, 3, 4)), rng.random() < 0.2))
        own = {name: 1 if rng.random() < 0.07 else extent for name, extent in sizes.items()}
        shape = [own[name] for name in term]
        if hidden and rng.random() < 0.7:
            place, rank = rng.integers(len(term) + 1), rng.integers(len(hidden) + 1)
            shape[place:place] = [pick(rng, (e, e, 1)) for e in hidden[len(hidden) - rank :]]
            term.insert(place, "...")
        terms.append(term)
        shapes.append(tuple(shape))
    subscripts = ",".join(map("".join, terms))
    if rng.random() < 0.8:
        used = sorted({name for term in terms for name in term})
        kept = [name for name in used if name == "..." or rng.random() < 0.55]
        subscripts += "->" + "".join(rng.permutation(kept))
    return subscripts, shapes


@pytest.mark.parametrize("storage", ["dense", "tiled", "sparse", "mixed"])
@pytest.mark.parametrize("seed", seeds(5))
def test_random_subscripts(device, storage, seed):
    rng = generator("subscripts", storage, seed)
    for _ in range(6):
        check_einsum(rng, device, *random_problem(rng), storage=storage)


@pytest.mark.parametrize("seed", seeds(12))
def test_random_types(device, seed):
    rng = generator("types", seed)
    subscripts, shapes = random_problem(rng)
    two = [pick(rng, SUPPORTED) for _ in "ab"]
    if np.dtype("float16") in two:
        two = [dtype for dtype in two if dtype.kind not in "iu"]  # their products would overflow
    check_einsum(rng, device, subscripts, shapes, [pick(rng, two) for _ in shapes], "mixed")


@pytest.mark.parametrize("seed", seeds(10))
def test_random_larger_operands(device, seed):
    rng = generator("larger", seed)
    subscripts, shapes = random_problem(rng, extents=(8, 17, 24, 33), names=4)
    dtype = pick(rng, ("float64", "complex128"))
    check_einsum(rng, device, subscripts, shapes, [dtype] * len(shapes), "mixed")


@pytest.mark.parametrize("seed", seeds(12))
def test_a_second_call_with_new_values_into_any_target(device, seed):
    """The plan of the first call is reused, and must hold nothing of its values."""
    rng = generator("again", seed)
    subscripts, shapes = random_problem(rng)
    arrays, values = random_operands(rng, device, shapes, storage="mixed")
    old = random_values(rng, np.einsum(subscripts, *values).shape)
    out, _ = store(rng, device, old, "mixed")
    for _ in range(2):
        first = tw.einsum(subscripts, *arrays)
        assert first.to_numpy().tobytes() == tw.einsum(subscripts, *arrays).to_numpy().tobytes()
        assert_matches(first, subscripts, values)
        assert_matches(tw.einsum(subscripts, *arrays, out=out), subscripts, values)
        values = [np.asarray(x * random_values(rng, x.shape)) for x in values]
        arrays = [
            tw.asarray(x, tiles=a.tiles, sparse=a.sparse, device=device)
            for x, a in zip(values, arrays, strict=True)
        ]


@pytest.mark.parametrize("seed", seeds(12))
def test_shared_tilings_with_random_patterns(device, seed):
    """With the same tiles on both sides, the result stores those that some product reaches."""
    rng = generator("patterns", seed)
    edges = {name: tuple(rng.integers(1, 6, rng.integers(2, 6)).tolist()) for name in "bijkl"}
    subscripts = pick(rng, ("ik,kj->ij", "ki,jk->ji", "bik,bkj->ibj", "ikl,ljk->ij", "ij,ji->ij"))
    arrays, values, patterns = [], [], []
    for term in subscripts.partition("->")[0].split(","):
        tiles = tuple(edges[name] for name in term)
        patterns.append(rng.random([len(axis) for axis in tiles]) < pick(rng, (0.15, 0.4, 0.9)))
        mask = patterns[-1]
        for axis, sizes in enumerate(tiles):
            mask = mask.repeat(sizes, axis)
        values.append(mask * random_values(rng, mask.shape))
        arrays.append(tw.asarray(values[-1], tiles=tiles, sparse=True, device=device))
    result = tw.einsum(subscripts, *arrays)
    assert_matches(result, subscripts, values)
    assert result.sparse
    assert result.tiles == tuple(edges[name] for name in subscripts.partition("->")[2])
    assert result.stored_tiles == np.einsum(subscripts, *patterns).sum()
