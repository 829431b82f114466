import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from support.structure_cases import assert_same, random_pair, seeds
from tilewise.api.shaping import sliced


def generated_pair(rng, shape, device, **keywords):
    stored, values = random_pair(rng, shape, device)
    kind = rng.integers(4)
    keywords = {"slab_bytes": int(rng.choice([0, 100, 400])), "device": device, **keywords}
    keywords |= {"pattern": stored} if stored.sparse and rng.random() < 0.7 else {}
    keywords |= [{}, {"whole": 0}, {"per_tile": True}, {"local": True}][kind]

    def function(*box):
        return sliced(stored, box) if kind == 1 else values[box]

    return tw.generated(function, shape, tiles=stored.axes, **keywords), values


STATEMENTS = [
    ("i,j", lambda g, h, a: g["i,k,l"] * a["k,l,j"], lambda g, h, a: np.einsum("ikl,klj", g, a)),
    ("j,i", lambda g, h, a: g["i,k,l"] * h["k,l,j"], lambda g, h, a: np.einsum("ikl,klj", g, h).T),
    ("i,j,k", lambda g, h, a: 2 * g["k,j,i"] - h["i,j,k"] + 1, lambda g, h, a: 2 * g.T - h + 1),
    (
        "i",
        lambda g, h, a: a["i,i,i"] - g["i,k,k"],
        lambda g, h, a: np.einsum("iii->i", a) - np.einsum("ikk", g),
    ),
    (
        "i",
        lambda g, h, a: (g["i,k,l"] + h["i,k,l"]) * a["k,l,l"],
        lambda g, h, a: np.einsum("ikl,kll->i", g + h, a),
    ),
    ("i", lambda g, h, a: (g["i,j,k"].max("k") * 2).sum("j"), lambda g, h, a: 2 * g.max(2).sum(1)),
    (
        "i",
        lambda g, h, a: (g["i,j,k"].sum("k") ** 2).sum("j"),
        lambda g, h, a: (g.sum(2) ** 2).sum(1),
    ),
    ("", lambda g, h, a: g["i,j,k"] * g["j,k,i"], lambda g, h, a: np.einsum("ijk,jki", g, g)),
]


@pytest.mark.on_ranks
def test_statements(device):
    for seed in seeds(32, device):
        rng, result = np.random.default_rng(seed), tw.Array()
        left, right, expected = STATEMENTS[seed % len(STATEMENTS)]
        pairs = [generated_pair(rng, (4, 4, 4), device) for _ in "gh"]
        arrays, values = zip(*pairs, random_pair(rng, (4, 4, 4), device), strict=True)
        result[left] = right(*arrays)
        assert_same(result, expected(*values))
        result[left] += right(*arrays)
        assert_same(result, 2 * expected(*values))


def test_reductions_views_and_copies(device):
    for seed in seeds(8, device):
        rng = np.random.default_rng(seed)
        (g, x), (a, y) = generated_pair(rng, (5, 6), device), random_pair(rng, (5, 6), device)
        assert g.nbytes == 0
        assert g["i,j"].norm() == pytest.approx(np.linalg.norm(x))
        assert (g["i,j"].min(), g["i,j"].max(), g["i,j"].sum()) == (x.min(), x.max(), x.sum())
        assert g["i,j"].dot(a["i,j"]) == (g["i,j"] * a["i,j"]).sum() == (x * y).sum()
        assert (g["i,k"] * a["j,k"]).max() == (x @ y.T).max()
        assert_same(tw.einsum("ik,jk", g, a), x @ y.T)
        assert_same(g.astype("float32"), x.astype("float32"))
        assert_same(sliced(tw.transpose(g), np.s_[1:5, 2:]), x.T[1:5, 2:])
        assert_same(sliced(g, np.s_[3, ::-2]), x[3, ::-2])
        assert_same(g.blocks[[-1, 0], 0], tw.asarray(x, tiles=g.axes).blocks[[-1, 0], 0].to_numpy())


@pytest.mark.parametrize("whole", [(2, 3), (0, 1)])
def test_a_contraction_holds_one_slab_at_a_time(whole):
    n, limit, result = 40, 2**20, tw.Array()
    factor, amplitudes = np.random.default_rng(0).random((2, n, n))

    def function(a, b, c, d):
        return np.multiply.outer(factor[a, b], factor[c, d])

    operand, t = tw.generated(function, (n,) * 4, tiles=5, whole=whole), tw.asarray(amplitudes)
    with tw.options(memory_limit=limit):
        result["a,b"] = operand["a,b,c,d"] * t["c,d"]
        tracemalloc.start()
        result["a,b"] = operand["a,b,c,d"] * t["c,d"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < limit < 8 * n**4 / 16
    np.testing.assert_allclose(result.to_numpy(), factor * (factor * amplitudes).sum())


def test_absent_tiles_are_not_asked_for():
    n, asked, result = 10**6, [], tw.Array()
    pattern = tw.from_tiles({(3, 70_000): np.ones((10, 10))}, (n, n), 10)

    def function(rows, columns):
        asked.append((rows.start, columns.start))
        return np.full((10, 10), 2.0)

    operand = tw.generated(function, (n, n), pattern=pattern, per_tile=True)
    assert (operand["i,k"] * pattern["j,k"]).explain("i,j").flops == 2000
    assert not asked
    result["i,j"] = operand["i,k"] * pattern["j,k"]
    assert set(asked) <= {(30, 700_000)}
    assert (result.stored_tiles, result["i,j"].sum()) == (1, 2000)


def test_a_rule_masks_what_the_function_gives_and_is_inherited(device):
    axis, result = tw.Axis([2, 1, 2], charges=[0, 1, 0]), tw.Array()
    keywords = {"tiles": (axis, axis), "rule": tw.Rule((1, -1)), "device": device}
    ones = tw.generated(lambda *box: np.ones((5, 5))[box], (5, 5), slab_bytes=0, **keywords)
    stored = tw.ones((5, 5), **keywords)
    result["i,j"] = ones["i,k"] * stored["k,j"]
    assert_same(result, stored.to_numpy() @ stored.to_numpy())
    assert (result.rule, result.axes) == (stored.rule, stored.axes)


def test_slabs_of_16_bit_floats_are_added_in_32(device):
    values = np.float16([2048, 1, 1, 1, 1])
    operand = tw.generated(values.__getitem__, 5, "float16", tiles=1, slab_bytes=0, device=device)
    assert_same(tw.einsum("k->", operand), np.float16(2052))


def test_a_function_may_reuse_its_buffer(device):
    values, buffer = np.arange(16.0).reshape(4, 4), np.empty((2, 2))

    def function(*box):
        buffer[...] = values[box]
        return buffer

    operand = tw.generated(function, (4, 4), tiles=2, slab_bytes=0, device=device)
    assert_same(tw.einsum("ik,kj", operand, operand), values @ values)


def test_cupy_slabs_and_tiles(cuda):
    import cupy

    values = np.arange(64.0).reshape(8, 8)
    on_card, vector = cupy.asarray(values), tw.ones(8, device=cuda)
    for per_tile in (False, True):
        keywords = {"tiles": 2, "slab_bytes": 200, "per_tile": per_tile, "device": cuda}
        operand = tw.generated(lambda *box: 2 * on_card[box], (8, 8), **keywords)
        assert_same(tw.einsum("ik,k", operand, vector), 2 * values.sum(1))


@pytest.mark.on_ranks
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda i, j: np.ones((2, 2)) * (1 // (2 - i.start)), ZeroDivisionError, "zero"),
        (lambda i, j: np.ones(2), tw.InvalidError, r"shape \(2,\) for the elements \[0:2, 0:2\]"),
        (lambda i, j: np.full((2, 2), 1j), tw.InvalidError, "same_kind"),
        (lambda i, j: None, tw.InvalidError, "NoneType"),
    ],
)
def test_a_failing_function_leaves_the_target_as_it_was(function, error, message):
    operand, target = tw.generated(function, (4, 4), tiles=2, slab_bytes=0), tw.ones(4)
    with pytest.raises(error, match=message):
        target["i"] += operand["i,k"] * target["k"]
    assert_same(target, np.ones(4))


def test_refusals():
    operand = tw.generated(lambda *box: np.ones((64, 64)), (64, 64), tiles=64)
    with tw.options(memory_limit=1000), pytest.raises(tw.TooLargeError, match="smaller tiles"):
        operand["i,j"].norm()
    with pytest.raises(tw.InvalidError, match="cannot be assigned"):
        operand["i,j"] = 1


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integer_reductions_wrap_round_across_slabs(dtype):
    x = np.arange(2**61 + 1, 2**61 + 32, 2, dtype=dtype)
    G = tw.generated(lambda i: x[i], x.shape, dtype, tiles=2, slab_bytes=16, device="reference")
    assert (G["i"].sum(), G["i"].prod(), G["i"].dot(G["i"])) == (x.sum(), x.prod(), x @ x)
