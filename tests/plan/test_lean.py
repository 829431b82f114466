"""One contraction takes less extra memory than its operands and result."""

import numpy as np
import pytest

import tilewise as tw
from tilewise.plan import lean


@pytest.fixture(autouse=True)
def small_arrays_count(monkeypatch, plain_options):
    monkeypatch.setattr(lean, "LARGE_BYTES", 1 << 16)


@pytest.mark.parametrize("accumulates", [False, True])
def test_tiles_that_are_all_gathered(tuned_device, accumulates):
    rng = np.random.default_rng(0)
    x, y = rng.integers(1, 9, (2, 17, 17, 17, 17)) * 1.0
    x[:6, :6, :6, :6] = y[12:, 6:12, :6, :6] = 0
    A, B = (tw.asarray(z, tiles=6, sparse=True, device=tuned_device) for z in (x, y))
    product, expected = A["a,i,b,j"] * B["c,j,d,i"], np.einsum("aibj,cjdi->dabc", x, y)
    C = tw.Array()
    C["d,a,b,c"] = product
    if accumulates:
        C["d,a,b,c"] += product
    assert 0 < product.explain("d,a,b,c").scratch < A.nbytes + B.nbytes + C.nbytes
    np.testing.assert_array_equal(C.to_numpy(), (1 + accumulates) * expected)


@pytest.mark.parametrize("into_old", [False, True])
def test_one_of_three_copies_lies_in_the_result_until_that_is_written(tuned_device, into_old):
    rng, irreps = np.random.default_rng(0), np.arange(29) // 2 % 2
    allowed = np.add.outer(*[np.add.outer(irreps, irreps)] * 2) % 2 == 0
    x, y = rng.integers(1, 9, (2, *allowed.shape)) * 1.0 * allowed
    A, B = (tw.asarray(z, tiles=2, sparse=True, device=tuned_device) for z in (x, y))
    expected, product = np.tensordot(x, y), A["i,j,c,d"] * B["c,d,a,b"]
    explanation = product.explain("i,j,a,b")
    assert explanation.scratch < 2.1 * A.nbytes and str(explanation).count("contract, ") == 1
    C = A if into_old else tw.Array()
    C["i,j,a,b"] = product
    np.testing.assert_array_equal(C.to_numpy(), expected)


def test_an_operand_that_is_converted(device):
    x, y = np.arange(601 * 500).reshape(601, 500).astype(np.int8), np.arange(500.0)
    A, B = (tw.asarray(z, device=device) for z in (x, y))
    assert tw.explain("ik,k->i", A, B).scratch < x.nbytes + y.nbytes + 8 * len(x)
    np.testing.assert_array_equal(tw.einsum("ik,k->i", A, B).to_numpy(), x @ y)


def test_a_result_of_too_many_tiles_is_refused_before_they_are_listed():
    A = tw.asarray(np.arange(200_000.0) % 2, tiles=1, sparse=True)
    with pytest.raises(tw.TooLargeError, match="use larger tiles"):
        tw.einsum("i,j->ij", A, A)
