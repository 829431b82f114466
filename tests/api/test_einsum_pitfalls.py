"""Contractions of the kinds that have tripped other tensor libraries, in every kind of storage."""

import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from support.einsum_check import (
    STORAGES,
    assert_matches,
    check_einsum,
    random_operands,
    random_values,
)
from tilewise.testing._data import generator

# Subscripts, shapes and, unless they are all float64, types.
PITFALLS = {
    "a batch beside two sums": ("zpuv,zuvq->zpq", [(3, 2, 4, 5), (3, 4, 5, 6)]),
    "a batch with two columns": ("zpk,zkuv->zpuv", [(4, 3, 5), (4, 5, 2, 6)]),
    "a long batch of small matrices": ("zpk,zkq->zpq", [(130, 7, 3), (130, 3, 5)], ["f4", "f4"]),
    "a broadcast batch": ("zkp,zkq->zpq", [(1, 3, 2), (4, 3, 5)]),
    "a broadcast beside an ellipsis": ("n...k,nk->n...", [(4, 2, 3), (1, 3)]),
    "a broadcast summed index": ("pk,kq->pq", [(3, 1), (4, 2)]),
    "elementwise": ("pq,pq->pq", [(5, 4), (5, 4)]),
    "scaling": (",pq->pq", [(), (4, 5)]),
    "shared indices that stay": ("puv,uvq->puvq", [(2, 3, 4), (3, 4, 5)]),
    "everything summed": ("pqr,pqr->", [(3, 4, 2), (3, 4, 2)]),
    "a scalar on the way": ("k,k,p->p", [(4,), (4,), (3,)], ["f8", "f8", "f4"]),
    "the third axis summed": ("pqkr,ks->pqrs", [(3, 3, 3, 3), (3, 3)]),
    "the second axis summed": ("pkqr,ks->pqrs", [(3, 3, 3, 3), (3, 3)]),
    "an empty free index": ("pk,k", [(0, 4), (4,)]),
    "a quadratic form": ("p,pq,q->", [(5,), (5, 5), (5,)], ["f4"] * 3),
    "a ring of three": ("pq,kq,kp->", [(3, 4), (6, 4), (6, 3)]),
    "a lone sum in one factor": ("xk,kp->p", [(3, 4), (4, 5)]),
    "a lone sum in each factor": ("kx,ky->", [(3, 4), (3, 5)]),
    "a lone sum in a chain": ("pk,kq,qx->pq", [(3, 4), (4, 2), (2, 5)]),
    "integers by floats": ("k,kp->p", [(4,), (4, 3)], ["i8", "f8"]),
    "real by complex": ("pk,kq->pq", [(3, 4), (4, 2)], ["f8", "c16"]),
    "a matrix product": ("pk,kq->pq", [(4, 6), (6, 4)]),
    "an outer product of vectors": ("p,q->pq", [(2,), (4,)]),
    "an outer product of matrices": ("pq,rs->pqrs", [(2, 5), (3, 4)]),
    "a sum over the slowest axis": ("kpq,krs->pqrs", [(12, 2, 3), (12, 3, 2)]),
    "twenty axes": ("abcdefghijklmnopqrst->hijklmnopqrstgfedcba", [(2, 1) * 10], ["f4"]),
}
MISTAKES = {
    "unequal extents, neither of them one": ("pq,p->", [(4, 1), (3,)]),
    "a diagonal that is not square": ("kppqq->qp", [(4, 2, 2, 3, 5)]),
    "an ellipsis left out of the result": ("p...->p", [(2, 3, 4)]),
    "an index twice in the result": ("p->pp", [(3,)]),
}


def pitfall(name):
    subscripts, shapes, *dtypes = PITFALLS[name]
    return subscripts, shapes, dtypes[0] if dtypes else ["f8"] * len(shapes)


def sparse(device, values, tiles):
    return tw.asarray(values, tiles=tiles, sparse=True, device=device)


@pytest.mark.parametrize("storage", [*STORAGES, "mixed"])
@pytest.mark.parametrize("name", PITFALLS)
def test_in_either_order_of_operands(device, name, storage):
    rng, (subscripts, shapes, dtypes) = generator(name, storage), pitfall(name)
    check_einsum(rng, device, subscripts, shapes, dtypes, storage)
    inputs, arrow, output = subscripts.partition("->")
    swapped = ",".join(inputs.split(",")[::-1]) + arrow + output
    check_einsum(rng, device, swapped, shapes[::-1], dtypes[::-1], storage)


@pytest.mark.parametrize("name", PITFALLS)
def test_with_every_element_a_stored_tile(device, name):
    rng, (subscripts, shapes, dtypes) = generator(name), pitfall(name)
    values = [random_values(rng, *spec) for spec in zip(shapes, dtypes, strict=True)]
    assert_matches(
        tw.einsum(subscripts, *(sparse(device, x, 1) for x in values)), subscripts, values
    )


@pytest.mark.parametrize("name", PITFALLS)
def test_on_memory_that_runs_backwards(device, name):
    rng, (subscripts, shapes, dtypes) = generator(name), pitfall(name)
    values = [np.flip(random_values(rng, *spec)) for spec in zip(shapes, dtypes, strict=True)]
    with tw.options(device=device):
        assert_matches(tw.einsum(subscripts, *values), subscripts, values)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("name", PITFALLS)
def test_with_one_array_for_all_operands_of_a_rank(device, name, storage):
    """If the result has that rank too, the same array also takes it."""
    rng, (subscripts, shapes, _) = generator(name, storage), pitfall(name)
    cubes = [(3,) * len(shape) if len(shape) < 9 else shape for shape in shapes]
    distinct = list(dict.fromkeys(cubes))
    arrays, values = random_operands(rng, device, distinct, storage=storage)
    operands, held = ([items[distinct.index(cube)] for cube in cubes] for items in (arrays, values))
    result = tw.einsum(subscripts, *operands)
    assert_matches(result, subscripts, held)
    if result.shape in distinct:
        out = arrays[distinct.index(result.shape)]
        assert_matches(tw.einsum(subscripts, *operands, out=out), subscripts, held)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_refused(device, name, storage):
    subscripts, shapes = MISTAKES[name]
    arrays, values = random_operands(generator(name), device, shapes, storage=storage)
    with pytest.raises(ValueError):
        np.einsum(subscripts, *values)
    with pytest.raises(tw.InvalidError):
        tw.einsum(subscripts, *arrays)


def test_elementwise_product_of_different_patterns(device):
    x, y = (random_values(generator(name), (5, 4)) for name in "xy")
    x[:2, :2] = y[2:4, :2] = x[4:, 2:] = y[4:, 2:] = 0
    result = tw.einsum("pq,pq->pq", sparse(device, x, 2), sparse(device, y, 2))
    assert_matches(result, "pq,pq->pq", [x, y])
    assert result.stored_tiles == 3


@pytest.mark.parametrize("factor", [1.3e40, 1.3e-40])
def test_scaling_absent_tiles_beyond_the_range_of_float32(device, factor):
    x = random_values(generator("scaling"), (4, 5))
    x[:2, 2:] = 0
    result = tw.einsum(",pq->pq", tw.asarray(factor, device=device), sparse(device, x, 2))
    assert_matches(result, ",pq->pq", [factor, x])
    assert result.stored_tiles == 4


@pytest.mark.parametrize("threads", [1, 4])
def test_patterns_that_never_meet(device, threads):
    x, y = np.ones((4, 6)), np.ones((6, 4))
    x[:, 2:] = y[:2] = 0
    a, b, out = sparse(device, x, 2), sparse(device, y, 2), tw.asarray(x[:, :4], device=device)
    with tw.options(threads=threads):
        result = tw.einsum("pk,kq->pq", a, b)
        assert_matches(result, "pk,kq->pq", [x, y])
        assert result.stored_tiles == 0
        assert_matches(tw.einsum("pk,kq->pq", a, b, out=out), "pk,kq->pq", [x, y])
        assert float(tw.einsum("pk,kp->", a, b)) == 0


@pytest.mark.parametrize("storage", STORAGES)
def test_look_alike_contractions_do_not_share_a_plan(device, storage):
    arrays, values = random_operands(generator(storage), device, [(3,) * 4, (3, 3)], None, storage)
    for subscripts in ("pqkr,ks->pqrs", "pkqr,ks->pqrs", "pqkr,sk->pqrs", "pqkr,ks->pqsr") * 2:
        assert_matches(tw.einsum(subscripts, *arrays), subscripts, values)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_scalar_result_goes_into_out(device, storage):
    subscripts, shapes, _ = pitfall("a ring of three")
    arrays, values = random_operands(generator(storage), device, shapes, storage=storage)
    out = tw.asarray(np.nan, device=device)
    assert tw.einsum(subscripts, *arrays, out=out) is out
    assert_matches(out, subscripts, values)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_many_summed_tiles_keep_no_partial_result_each(device, is_sparse):
    subscripts, depth = "kpq,krs->pqrs", 300
    values = [random_values(generator(name), (depth, 12, 12)) for name in "ab"]
    values[0][::7] = 0
    arrays = [tw.asarray(x, tiles=(1, 12, 12), sparse=is_sparse, device=device) for x in values]
    tw.einsum(subscripts, *arrays)
    tracemalloc.start()
    try:
        result = tw.einsum(subscripts, *arrays)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_matches(result, subscripts, values)
    assert peak < depth * result.nbytes / 10
