"""Each stated limit: work up to it is right, and past it the refusal comes before any work."""

import tracemalloc
from functools import reduce
from operator import mul

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.structure.rows import row_keys


def assigned(left, expression):
    result = tw.Array()
    result[left] = expression
    return result


def names(count):
    return [f"n{number}" for number in range(count)]


def outer(vector, count):
    return reduce(mul, (vector[name] for name in names(count)))


def test_a_long_sum_keeps_its_terms_in_order(device):
    rows = np.random.default_rng(0).integers(-9, 9, (3, 4))
    arrays, total, expected, kept = [tw.asarray(row, device=device) for row in rows], 0, 0, []
    for n in range(280):
        term, value = n * arrays[n % 3]["i"], n * rows[n % 3]
        total, expected = (
            (total - term, expected - value) if n % 2 else (total + term, expected + value)
        )
        kept.append((total, expected))
    total, expected = kept[200]  # which later terms must not have changed
    assert_array_equal(assigned("i", 2 * total).to_numpy(), 2 * expected)
    assert_array_equal(assigned("i", kept[-1][0]).to_numpy(), kept[-1][1])


def test_ten_thousand_operands_and_no_more():
    term = tw.ones(2)["i"]
    total = sum([term] * 10_000)
    for more in (term, 1):
        with pytest.raises(tw.TooLargeError, match="10,000 operands"):
            total + more
    with pytest.raises(tw.TooLargeError, match="10,000 operands"):
        tw.einsum(",".join("i" * 10_001), *[np.ones(2)] * 10_001)


@pytest.mark.parametrize(("sparse", "factors"), [(False, 400), (True, 90)])
def test_a_chain_deeper_than_pythons_stack(tuned_device, sparse, factors):
    rng = np.random.default_rng(0)
    turns = [np.kron([[0, 1], [1, 0]], np.linalg.qr(x)[0]) for x in rng.normal(size=(3, 2, 2))]
    arrays = [tw.asarray(x, tiles=2, sparse=sparse, device=tuned_device) for x in turns]
    chain, expected = tw.asarray([1.0, 2, 3, 4], device=tuned_device)["n0"], np.arange(1.0, 5)
    for n in range(factors):
        chain, expected = chain * arrays[n % 3][f"n{n},n{n + 1}"], expected @ turns[n % 3]
    with tw.options(threshold=1e-12 * sparse):
        assert_allclose(assigned(f"n{factors}", chain).to_numpy(), expected, atol=1e-10)


def test_many_factors_on_one_summed_index(device):
    values = np.array([1.001, 0.999, -1.0])
    vector = tw.asarray(values, device=device)
    total = tw.einsum(",".join("i" * 301), *[vector] * 301)
    assert float(total) == pytest.approx((values**301).sum())


def test_the_greatest_rank(device):
    corner, labels = np.ones((1,) * 64), names(63)
    tiles = {(0,) * 64: 2 * corner, (1,) * 63 + (0,): 3 * corner, (0,) + (1,) * 63: 5 * corner}
    S = tw.from_tiles(tiles, shape=(2,) * 64, tiles=1, device=device)
    product = S[",".join(["x", *labels])] * S[",".join([*labels, "y"])]
    assert assigned("x,y", product).to_numpy().tolist() == [[19, 0], [0, 0]]


def alternating(length):
    return tw.asarray(np.arange(length) % 2.0, tiles=1, sparse=True)


TOO_LARGE = {
    "rank": lambda: assigned(",".join(names(65)), outer(tw.ones(1), 65)),
    "result": lambda: assigned(",".join(names(50)), outer(tw.ones(2), 50)),
    "reduction": lambda: outer(tw.ones(2), 70).max(),
    "extent": lambda: tw.zeros(2**48 + 1, sparse=True),
    "tiles of an axis": lambda: tw.zeros(2**26 + 1, tiles=1, sparse=True),
    "listed tiles of an axis": lambda: tw.Axis(np.broadcast_to(1, 2**26 + 1)),
    "sizes of tiles": lambda: tw.Axis(range(10**12)),
    "shape": lambda: tw.zeros(range(10**12)),
    "tiles of a result": lambda: assigned("n0,n1", outer(alternating(2**15 + 2), 2)),
    "tiles to measure": lambda: tw.broadcast_to(tw.ones(1), (2**25,) * 2).truncate(),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_refusal_takes_little_memory(case):
    alternating(4)  # loads the compiler
    tracemalloc.start()
    try:
        with pytest.raises(tw.TooLargeError):
            TOO_LARGE[case]()
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_keys_of_rows_with_huge_entries_stay_in_order():
    rows = np.random.default_rng(0).integers(0, 2**60, (40, 3))
    assert_array_equal(row_keys(rows, [2**60] * 3).argsort(), np.lexsort(rows.T[::-1]))
