"""Random products large enough for the host's own caches and thresholds to decide their kernels."""

from math import prod

import numpy as np
import pytest

import tilewise as tw
from support.scale import SCALE
from tilewise.compute.cpu.native.host import is_arm


def random_product(rng):
    """The three terms, and each index's extent."""
    while True:
        letters = iter("abcdefghijk")
        counts = (rng.choice([0, 0, 0, 1, 2]), *rng.integers(0, 4, 3))
        batch, m, n, k = ([next(letters) for _ in range(count)] for count in counts)
        extents = {
            i: int(np.exp(rng.uniform(0.7, rng.choice([3, 5, 8])))) for i in batch + m + n + k
        }
        terms = [batch + m + k, batch + k + n, batch + m + n]
        largest = max(prod(extents[i] for i in term) for term in terms)
        if terms[0] and terms[1] and 1e5 < largest < 2e6 and prod(extents.values()) < 5e8:
            return ["".join(rng.permutation(np.array(t, str))) for t in terms], extents


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_whole_numbers_are_exact_and_threads_change_no_bit(seed):
    rng = np.random.default_rng(seed)
    terms, extents = random_product(rng)
    dtype = np.dtype(rng.choice(["float64", "float64", "float32", "complex128"]))
    a, b, c = (np.array(rng.integers(-2, 3, [extents[i] for i in t]), dtype) for t in terms)
    if dtype.kind == "c":
        a += 1j * rng.integers(-2, 3, a.shape)
        b += 1j * rng.integers(-2, 3, b.shape)
    A, B, C = map(tw.asarray, (a, b, c))
    left, right, out = map(",".join, terms)
    subscripts, threads = "{},{}->{}".format(*terms), int(rng.integers(2, 17))
    with tw.options(threads=threads):
        C[out] += A[left] * B[right]
    assert np.array_equal(C.to_numpy(), c + np.einsum(subscripts, a, b, optimize=True))

    A, results = tw.asarray(a * rng.normal(size=a.shape), dtype), set()
    for count in (1, threads):
        with tw.options(threads=count):
            if "blas (" not in str(tw.explain(subscripts, A, B)):
                results.add(tw.einsum(subscripts, A, B).to_numpy().tobytes())
    assert len(results) <= 1


@pytest.mark.parametrize("subscripts", ["faed,adefbc->bac", "abcdef,efa->dacb", "edba,abcde->abc"])
def test_a_small_operand_takes_the_order_of_the_large_one(subscripts):
    rng, extents = np.random.default_rng(0), {"a": 5, "b": 13, "c": 6, "d": 22, "e": 18, "f": 3}
    terms = subscripts.partition("->")[0].split(",")
    a, b = (rng.integers(-9, 9, [extents[i] for i in term]).astype(float) for term in terms)
    # With Arm's two lanes, a short run of the small operand is swept as it lies.
    plan = str(tw.explain(subscripts, a, b))
    assert "permuted" in plan or (is_arm() and "sweeping" in plan)
    assert np.array_equal(tw.einsum(subscripts, a, b).to_numpy(), np.einsum(subscripts, a, b))
