"""Every kind of array meets every other, as operand and as target, with NumPy as the oracle."""

import itertools
import pickle

import numpy as np
import pytest

import tilewise as tw
from support.mixed_arrays import EDGE_TYPES
from support.mixed_steps import Scene
from support.ranks import run_marked
from support.scale import SCALE


@pytest.mark.on_ranks
@pytest.mark.parametrize("batch", range(4 * SCALE))
def test_random_steps_on_arrays_of_mixed_kinds(device, batch, tmp_path):
    # The other back ends compile kernels for most steps.
    count = 12 if device == "reference" and tw.world().size == 1 else 3
    for seed in range(batch * count, (batch + 1) * count):
        Scene(seed, device, tmp_path).run(steps=8)


@pytest.mark.slow
@pytest.mark.parametrize("edge", EDGE_TYPES)
def test_random_steps_in_types_that_wrap_round_or_overflow(device, edge, tmp_path):
    count = SCALE * (10 if device == "reference" and tw.world().size == 1 else 1)
    first = 1000 * (1 + EDGE_TYPES.index(edge))
    for seed in range(first, first + count):
        Scene(seed, device, tmp_path, edge).run(steps=8)


@pytest.mark.on_ranks
def test_a_loaded_sparse_array_is_whole_on_each_rank(tmp_path):
    x = np.triu(np.arange(36.0).reshape(6, 6))
    tw.save(tmp_path / "s.h5", tw.sparse.asarray(x))
    np.testing.assert_array_equal(tw.load(tmp_path / "s.h5")[1:].to_scipy().toarray(), x[1:])


def test_a_pickled_sparse_array_keeps_its_device():
    array = tw.sparse.asarray(np.eye(3), device="reference")
    assert pickle.loads(pickle.dumps(array)).device == "reference"


@pytest.mark.slow
def test_on_three_ranks():
    run_marked(3, __file__, device="reference", cases=2)


def same_values_in_each_kind(dtype):
    """Large enough for a sum of two to wrap in 8 bits."""
    rng = np.random.default_rng(0)
    x = rng.random((6, 6)) < 0.7 if dtype == "?" else rng.uniform(70, 120, (6, 6)).astype(dtype)
    upper = np.triu(x, 1)
    yield tw.asarray(x, tiles=2)
    yield tw.asarray(np.triu(x) + upper.T, tiles=2, symmetric=(0, 1))
    if x.dtype.kind in "if":
        yield tw.asarray(upper - upper.T, tiles=2, antisymmetric=(0, 1))
    yield tw.diagonal_array(np.diag(x), tiles=2)
    yield tw.generated(lambda *box: x[box], x.shape, dtype, tiles=2, slab_bytes=8)
    yield tw.sparse.asarray(upper)


def sums_of_products(A, B):
    into = tw.zeros(())
    into[""] = A["i,j"] * B["i,j"]
    return [
        into.item(),
        A["i,j"].dot(B["i,j"]),
        (A["i,j"] * B["i,j"]).sum(),
        (A["i,k"] * B["k,j"]).dot(B["i,j"]),
        (A["i,k"] * B["k,j"]).norm(),
        tw.einsum("ij,ij", A, B, dtype="f8").item(),
        (A["k,k"] * B["i,j"]).norm() if A.dtype.kind != "f" else 0,
        A["i,i"].sum() if A.dtype.kind != "f" else 0,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("types", ["? ?", "? f8", "i1 i1", "i1 f8", "u1 i8", "f4 f8"])
def test_storage_does_not_change_the_type_in_which_sums_run(types):
    with tw.options(device="reference", comm=None):
        for A, B in itertools.product(*map(list, map(same_values_in_each_kind, types.split()))):
            plain = sums_of_products(tw.asarray(A.to_numpy()), tw.asarray(B.to_numpy()))
            assert sums_of_products(A, B) == pytest.approx(plain, 1e-12, 1e-7), (A, B)


@pytest.mark.parametrize("types", ["f8 f8", "? i1"])
def test_nested_arrays_meet_every_kind(types):
    """With elements of one shape, a nested array is a plain one of higher rank."""
    plain_type, nested_type = types.split()
    t = np.random.default_rng(1).integers(-3, 4, (6, 6, 6)).astype(nested_type)
    with tw.options(device="reference", comm=None):
        T = tw.nested(dict(enumerate(t)))
        for A in same_values_in_each_kind(plain_type):
            x, a = A.to_numpy(), A["i,j"]
            for left, right, expected in [
                ("i;a,b", a * T["j;a,b"], np.einsum("ij,jab->iab", x, t)),
                ("k;i,b", a * T["k;j,b"], np.einsum("ij,kjb->kib", x, t)),
                ("k;i,j", a + T["k;j,i"], x + t.mT),
                ("i;j,b", a * T["i;j,b"], x[..., None] * t),
                ("k", a * T["k;i,j"], np.einsum("ij,kij->k", x, t)),
            ]:
                C = tw.Array()
                C[left] = right
                assert C.dtype == expected.dtype, (A, left)
                np.testing.assert_allclose(np.stack(C.to_numpy()), expected, 1e-5, 1e-4)
