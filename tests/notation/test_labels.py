"""Primes on names, and lists of labels in place of strings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw

rng = np.random.default_rng(0)
a, b = rng.random((3, 4)), rng.random((4, 5))


def test_a_primed_name_is_another_index(device):
    A, C = tw.asarray(a, device=device), tw.Array()
    C["i,i'"] = A["i,i''"] * A["i', i''"]
    assert_allclose(C.to_numpy(), a @ a.T)
    assert_allclose(C["i,i'"].antisymmetrize("i,i'").norm(), 0, atol=1e-14)
    assert_allclose(tw.einsum("ii'',i'i''->i'i", A, A).to_numpy(), a @ a.T)
    assert "i'" in str(C["i,i'"].sum("i").explain("i'"))


def test_an_implicit_output_puts_a_primed_letter_after_its_own():
    assert tw.einsum("ba',a", a, b[0]).shape == (5, 4, 3)


def test_lists_stand_wherever_strings_do():
    A, B, C = tw.asarray(a), tw.asarray(b), tw.Array()
    product = A[["left", "bond'"]] * B["bond'", "right"]
    C[["right", "left"]] = product
    C["right", "left"] += product
    assert_allclose(C.to_numpy(), 2 * (a @ b).T)
    assert_allclose(product.sum(["left"]).evaluate(["right"]).to_numpy(), (a @ b).sum(0))
    assert product.keep(["bond'"]).evaluate(("left", "bond'", "right")).shape == (3, 4, 5)
    assert_allclose((tw.sparse.asarray(a)[["i", "k"]] * B["k,j"]).evaluate("i,j"), a @ b)


def test_no_labels_are_those_of_a_number():
    A, total = tw.asarray(a), tw.Array()
    total[[]] = A[["i", "j"]].sum(["i", "j"])
    assert isinstance(total[[]], tw.Expression) and float(total) == pytest.approx(a.sum())
    assert A[[]].shape == (0, 4)


def test_labels_of_a_nested_array():
    N, M = tw.nested({0: a, 1: 2 * a}), tw.Array()
    M[["n", ";", "j", "i"]] = N[["n", ";", "i", "j"]]
    assert_allclose(M[1].to_numpy(), 2 * a.T)


def test_einsum_takes_names_among_its_labels():
    assert_allclose(tw.einsum(a, ["i3", 3], b, [3, "_0"], ["_0", "i3"]), (a @ b).T)
    assert_allclose(tw.einsum(a, [..., "_0"], b, ["_0", "x'"], [..., "x'"]), a @ b)


@pytest.mark.parametrize(
    "key", ["'a,b", "a'b,c", ["a,b"], ["a", 1], ["a", ""], (0, "a"), ["a b", "c"]]
)
def test_what_is_no_name_is_refused(key):
    A = tw.asarray(a)
    with pytest.raises(tw.InvalidError, match="name"):
        A[key]
    with pytest.raises(tw.InvalidError, match="name"):
        A[key] = 1
    assert_allclose(A.to_numpy(), a)
