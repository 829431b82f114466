"""Sparse arrays in expressions and einsum: against NumPy, and at sizes too large to be dense."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.expression_cases import Generator, random_values
from support.scale import SCALE
from tilewise.storage.compressed import sampling

TYPES = (["float64"], ["float32", "complex128"], ["int64"], ["int32", "float64"])
HUGE = 10**9


class SparseGenerator(Generator):
    def array(self, names, sparse=None):
        """Half of the operands and masks are sparse element by element."""
        array, values = super().array(names, sparse)
        if not names or sparse is False or self.rng.random() < 0.5:
            return array, values
        values = values * (self.rng.random(values.shape) < self.rng.choice([0.1, 0.5, 1]))
        format = self.rng.choice(["csr", "csc", "coo"]) if len(names) == 2 else "coo"
        return tw.sparse.asarray(values, str(format), self.device), values


@pytest.fixture(params=["reference", "cuda"])
def own_kernels(request):
    """The CPU back end has the reference's sparse kernels, and would only add compilation."""
    return request.param if request.param == "reference" else request.getfixturevalue("cuda")


@pytest.mark.parametrize("seed", range(150 * SCALE))
def test_random_statements(own_kernels, seed):
    maker = SparseGenerator(seed, TYPES[seed % 4], own_kernels)
    names = maker.new_names(seed % 7 % 4)
    pair, left, result = maker.expression(names, 1 + seed % 3), ",".join(names), tw.Array()
    expected = pair.over(names)
    result[left] = pair.expression
    assert_allclose(result.to_numpy(), expected, rtol=1e-5, atol=1e-5)
    result[left] -= 3 * pair.expression
    assert_allclose(result.to_numpy(), -2 * expected, rtol=1e-5, atol=1e-4)
    assert pair.expression.sum() == pytest.approx(expected.sum(), rel=1e-5, abs=1e-4)
    if names:
        norm = np.linalg.norm(expected.ravel())
        assert pair.expression.norm() == pytest.approx(norm, rel=1e-5, abs=1e-4)
        assert pair.expression.inner(pair.expression) == pytest.approx(norm**2, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize("seed", range(100 * SCALE))
def test_random_einsums(own_kernels, seed):
    rng = np.random.default_rng(seed)
    dtype = ("float64", "int8", "bool", "complex64", "float16")[seed % 5]
    extents = dict(zip("abcde", rng.integers(1, 6, 5), strict=True))
    given = ["".join(rng.choice(list(extents), rng.integers(1, 4))) for _ in range(1 + seed % 4)]
    kept = [index for index in rng.permutation(sorted({*"".join(given)})) if rng.random() < 0.4]
    shapes = ([extents[index] for index in term] for term in given)
    values = [random_values(rng, s, dtype) * (rng.random(s) < 0.4) for s in shapes]
    makers = [tw.sparse.asarray if not n or rng.random() < 0.5 else tw.asarray for n in range(4)]
    arrays = [make(x, device=own_kernels) for make, x in zip(makers, values, strict=False)]
    subscripts = f"{','.join(given)}->{''.join(kept)}"
    expected = np.einsum(subscripts, *values)
    assert_array_equal(tw.einsum(subscripts, *arrays).to_numpy(), expected, strict=True)


def hypersparse(device, extent=HUGE):
    """A matrix on a few rows and columns of a huge one, and those rows and columns alone."""
    rng = np.random.default_rng(0)
    small = random_values(rng, (9, 9), "float64") * (rng.random((9, 9)) < 0.4)
    places, entries = np.linspace(5, extent - 1, 9).astype(np.int64), sp.coo_array(small)
    matrix = sp.coo_array((entries.data, [places[c] for c in entries.coords]), (extent, extent))
    return tw.sparse.asarray(matrix, device=device), small, places


def assert_embeds(array, small, places):
    *found, values = array.find()
    assert_array_equal(found, [places[numbers] for numbers in np.nonzero(small)])
    assert_allclose(values, small[small != 0])


def test_nothing_is_made_dense(device):
    (S, s, places), C = hypersparse(device), tw.Array()
    C["i,j"] = S["i,k"] * S["k,j"] - 2 * S["j,i"] + (np.exp(S["i,j"]) - 1) / 4
    assert_embeds(C, s @ s - 2 * s.T + (np.exp(s) - 1) / 4, places)
    assert_embeds(tw.einsum("ij,jk,ki->i", S, S, S), np.diag(s @ s @ s), places)
    assert tw.einsum("ii", S).item() == s.trace()
    assert (S["i,j"] + 1).min() == s.min() + 1
    assert np.cos(S["i,j"]).sum() == pytest.approx(HUGE**2)
    assert S["i,j"].dot(S["j,i"]) == (s * s.T).sum()


def test_elements_are_read_and_written_without_tiles(device):
    S, s, places = hypersparse(device)
    rows, columns = np.array([[8], [0], [8]]), np.arange(9)[::-1]
    assert_array_equal(S[places[rows], places[columns]].to_numpy(), s[rows, columns], strict=True)
    assert_array_equal(S[S > 0].to_numpy(), s[s > 0])
    assert S[[], []].shape == (0,) and S[-1, [0, 0]].to_numpy().tolist() == [0, 0]
    S[-1, places[:2]] = s[-1, :2] = 7
    assert_embeds(S, s, places)


def test_dense_factors_are_evaluated_at_the_entries_alone(device, monkeypatch):
    monkeypatch.setattr(sampling, "_GATHERED_ON_HOST", 300)
    monkeypatch.setattr(sampling, "_GATHERED_ON_DEVICE", 300)
    (S, s, places), C = hypersparse(device, 200_000), tw.Array()
    u = random_values(np.random.default_rng(1), (200_000, 2), "float64")
    U, e, x = tw.asarray(u, device=device), tw.asarray(u[:, 0], device=device), u[places]
    C["i,j"] = S["i,j"] * U["i,r"] * U["j,r"] / (e["i"] + e["j"] + 9)
    assert_embeds(C, s * (x @ x.T) / (x[:, :1] + x[:, 0] + 9), places)
    C["i,j"] = (U["i,r"] * U["j,r"]).mask(S["i,j"])
    assert_embeds(C, (s != 0) * (x @ x.T), places)
    assert_array_equal(tw.einsum("ir,ij,jk,ks->rs", U, S, S, U).to_numpy(), x.T @ s @ s @ x)


def test_a_chain_is_applied_to_its_dense_end_first():
    S = tw.sparse.asarray(sp.eye_array(50) + sp.eye_array(50, k=1))
    plan = tw.explain("ij,jk,k->i", S, S, np.ones(50))
    assert plan.kernels[:2] == ("sparse times dense",) * 2 and plan.flops >= 4 * S.nnz


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
def test_a_profile_shows_one_statement_with_its_sparse_kernel(device):
    S, x = tw.sparse.asarray(np.eye(5), device=device), tw.ones(5, device=device)
    with tw.profile() as profile:
        S @ x
    (statement,) = profile.statements
    assert [(kernel.name, kernel.flops) for kernel in statement.kernels] == [
        ("sparse times dense", 10)
    ]


def test_an_absent_element_times_anything_is_zero(device):
    S, C = tw.sparse.asarray([[0.0, 2.0], [0.0, 0.0]], device=device), tw.Array()
    D = tw.asarray([[np.nan, 3.0], [0.0, np.inf]], device=device)
    C["i,j"] = S["i,j"] * D["i,j"] + S["i,j"] / D["i,j"] * 3
    assert_array_equal(C.to_numpy(), [[0, 8], [0, 0]])
    C["i,j"] = S["i,j"] * np.inf
    assert_array_equal(C.to_numpy(), [[0, np.inf], [0, 0]])


def test_targets_keep_their_kind(device):
    a = np.array([[0, 1.5], [2, 0]], np.float32)
    S, D = tw.sparse.asarray(a, "csc", device), tw.ones((2, 2), tiles=1, device=device)
    kept = S.copy()
    D["i,j"] += S["j,i"]
    S["i,j"] = D["i,j"] - 1
    assert (D.sparse, D.tiles, S.format, S.dtype, S.nnz) == (
        False,
        ((1, 1),) * 2,
        "csc",
        a.dtype,
        2,
    )
    assert_array_equal(S.to_numpy(), a.T)
    assert_array_equal(kept.to_numpy(), a)
    S["i,j"] = 0
    assert S.nnz == 0


def test_sums_run_in_the_type_asked_for():
    S = tw.sparse.asarray(np.full((1, 3), 100, np.int8))
    assert tw.einsum("ij,ij->", S, S, dtype="int32").item() == 30_000
    assert S["i,j"].sum() == 300 and (S["i,j"] * S["i,j"]).sum() == 30_000


@pytest.mark.parametrize(("dtype", "value"), [("bool", 1), ("int8", 9), ("uint8", 11)])
def test_a_sum_of_dense_factors_keeps_its_own_type(dtype, value):
    b = np.full((3, 3), value, dtype)
    B, C = tw.asarray(b, device="reference"), tw.sparse.asarray(np.eye(3), device="reference")
    C["i,j"] += B["i,k"] * B["k,j"]
    assert_array_equal(C.to_numpy(), np.eye(3) + b @ b)


def test_the_threshold_drops_no_entry():
    S = tw.sparse.asarray([[1e-9, 0], [0, 1e-9]])
    with tw.options(threshold=1e-3):
        assert_allclose(tw.einsum("ij,ij->ij", S, S).to_numpy(), np.eye(2) * 1e-18)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        (lambda S: S["i,k"] * S["k,j"], '"k" has extent 3 in operand 1 .*, but 2 in operand 2'),
        (lambda S: S["j,i"], "in the target"),
        (lambda S: S["i,j,j"], "3"),
        (lambda S: S["i,k"], "neither summed"),
        (lambda S: 1j * S["i,j"], "complex"),
        (lambda S: S["i,j"] + S.to_device("reference")["i,j"], "to_device"),
        (lambda S: S.to_device("reference")["i,j"], "to_device"),
    ],
)
def test_a_refused_statement_leaves_its_target(right, message):
    a = np.arange(6.0).reshape(2, 3)
    S = tw.sparse.asarray(a)
    with pytest.raises(tw.InvalidError, match=message):
        S["i,j"] = right(S)
    assert_array_equal(S.to_numpy(), a)


def test_what_cannot_be_listed_is_refused():
    S, _, _ = hypersparse("cpu")
    with pytest.raises(tw.TooLargeError):
        tw.einsum("ij,kl->ijkl", S, S)
    with pytest.raises(tw.TooLargeError):
        S.map_reduce(np.cos, "sum", axis=0)
    with pytest.raises(tw.TooLargeError):
        S.to_numpy()


@pytest.mark.parametrize("length", [0, 4])
def test_a_sum_of_no_entries_is_zero_even_times_nan(length):
    nothing = tw.sparse.asarray(np.zeros(length))
    assert (nothing["i"] * np.nan).sum() == (nothing["i"] * tw.asarray(np.nan)[""]).sum() == 0
