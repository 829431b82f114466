import numpy as np
import pytest

import tilewise as tw
from support.structure_cases import assert_same, random_pair, seeds

N = 5


def diagonal_pair(rng, ndim, device):
    values, dense = rng.integers(1, 9, N).astype(float), np.zeros((N,) * ndim)
    dense[(np.arange(N),) * ndim] = values
    return tw.diagonal_array(values, ndim, tiles=int(rng.integers(1, 6)), device=device), dense


def test_only_the_diagonal_is_stored(device):
    for ndim in (2, 3, 4):
        array, dense = diagonal_pair(np.random.default_rng(ndim), ndim, device)
        assert array.nbytes == array.copy().nbytes == 8 * N
        assert_same(array, dense)
        assert_same(array.astype("float32"), dense.astype("float32"))
        np.testing.assert_array_equal(array.tile((0,) * ndim).flat[0], dense.flat[0])


@pytest.mark.on_ranks
def test_random_einsums(device):
    for seed in seeds(150, device):
        rng = np.random.default_rng(seed)
        terms, pairs = [], []
        for position in range(rng.integers(1, 4)):
            diagonal = not position or rng.random() < 0.4
            rank = int(rng.integers(2 if diagonal else 0, 4))
            terms.append("".join(rng.choice(list("ijkl"), rank)))
            pairs.append(
                diagonal_pair(rng, rank, device)
                if diagonal
                else random_pair(rng, (N,) * rank, device)
            )
        used = rng.permutation(sorted(set("".join(terms))))
        subscripts = f"{','.join(terms)}->{''.join(used[: rng.integers(len(used) + 1)])}"
        arrays, values = zip(*pairs, strict=True)
        assert_same(tw.einsum(subscripts, *arrays), np.einsum(subscripts, *values))


def test_a_product_multiplies_no_zeros():
    n, result = 300, tw.Array()
    d, b = tw.diagonal_array(np.arange(n, dtype=float)), tw.ones((n, n))
    for scaled in (d["i,k"] * b["k,j"], (d["i,k"] - 2 * d["k,i"]) * b["k,l"] * d["l,j"]):
        assert scaled.explain("i,j").flops <= 6 * n * n
    result["i,j"] = b["i,k"] * d["k,j"]
    assert not result.sparse


def test_sums_functions_masks_and_reductions(device):
    rng = np.random.default_rng(0)
    (d, x), (e, y) = diagonal_pair(rng, 2, device), diagonal_pair(rng, 2, device)
    (a, z), result = random_pair(rng, (N, N), device, False), tw.zeros((N, N), device=device)
    for expression, expected in [
        (a["i,j"] - 2 * d["j,i"], z - 2 * x),
        ((d["i,k"] + a["i,k"]) * a["k,j"], (x + z) @ z),
        ((d["i,k"] - e["i,k"]).conj() * a["k,j"] + d["k,k"], (x - y) @ z + x.trace()),
        (a["i,j"] / (d["i,j"] + 1), z / (x + 1)),
        (np.maximum(d["i,k"] * a["k,j"], 90), np.maximum(x @ z, 90)),
        ((d["i,k"] * a["k,j"]).max("j"), (x @ z).max(1)[:, None] + 0 * z),
        (a["i,j"].mask(tw.diagonal_array(np.ones(N), tiles=N, device=device)["i,j"]), z),
    ]:
        result["i,j"] = expression
        assert_same(result, expected)
    assert (d["i,j"] - e["j,i"]).norm() == pytest.approx(np.linalg.norm(x - y))
    assert d["i,j"].dot(a["i,j"]) == (d["i,j"] * a["i,j"]).sum() == (x * z).sum()
    assert (d["i,j"].min(), d["i,j"].max(), d["i,j"].prod()) == (0, x.max(), 0)


def test_a_result_is_diagonal_for_as_long_as_its_values_must_be(device):
    rng, result = np.random.default_rng(1), tw.Array()
    (d, x), (a, z) = diagonal_pair(rng, 2, device), random_pair(rng, (N, N), device, False)
    result["i,j"] = d["i,k"] * d["k,j"] + a["i,j"] * d["i,j"]
    result["i,j"] *= 2
    assert result.nbytes == 8 * N
    assert_same(result, 2 * (x @ x + z * x))
    result["i,j"] = 0
    assert result.nbytes <= 8 * N
    result["i,j"] += a["j,i"]
    assert_same(result, z.T)
    assert_same(d, x)


def test_files_keep_only_the_diagonal(device, tmp_path):
    array, dense = diagonal_pair(np.random.default_rng(0), 3, device)
    tw.save(tmp_path / "d.h5", array)
    loaded = tw.load(tmp_path / "d.h5")
    assert (loaded.nbytes, loaded.tiles) == (8 * N, array.tiles)
    assert_same(loaded, dense)


def test_misuse():
    d = tw.diagonal_array([1.0, 2.0, 3.0])
    with pytest.raises(tw.InvalidError, match='index "k" has extent 3'):
        tw.Array()["i,j"] = d["i,k"] * tw.ones((4, 4))["k,j"]
    with pytest.raises(tw.InvalidError, match="needs 2 index names"):
        d["i,j,k"].norm()
    with pytest.raises(tw.InvalidError, match="imaginary"):
        d["i,j"] *= 1j
    with pytest.raises(tw.InvalidError, match="is a vector"):
        tw.diagonal_array(np.eye(2))
    with pytest.raises(tw.InvalidError, match="at least 2"):
        tw.diagonal_array([1], 1)
    assert_same(d, np.diag([1.0, 2.0, 3.0]))


def test_reductions_of_a_product_with_a_diagonal_array(device):
    d, b = np.array([1.0, -2, 3]), np.arange(6.0).reshape(3, 2)
    product = tw.diagonal_array(d, device=device)["i,k"] * tw.asarray(b, device=device)["k,j"]
    assert product.norm() == pytest.approx(np.linalg.norm(d[:, None] * b))
    assert product.abs_max() == 15
