"""Random functions of arrays of every kind give the same with and without ``tw.jit``."""

import random
import warnings

import numpy as np
import pytest

import tilewise as tw
from support.mixed_arrays import Maker
from support.mixed_steps import COPIES, WRITES, listed
from support.scale import SCALE

MORE_VALUES = """
a @ b + c @ b; (a @ b) @ c - a @ (b @ c).T; x * a + b / y; a * a["i,j"].dot(b["j,i"]); a.T; a[::-1]
(a["i,k"] * b["k,j"] + x * c["j,i"]).evaluate("i,j"); (a["i,k"] * b["k,j"]).evaluate("j,i") * y
(a["i,k"] * b["k,j"]).antisymmetrize("i,j").evaluate("i,j"); a / (1 + b["i,j"].norm()); a ** 2 * x
tw.einsum("ik,kl,lj->ij", a, b, c) - tw.einsum("ik,kl,lj->ji", a, b, c); a * b.sum() - c * c[0, 0]
tw.einsum("ii,jk->jk", a, b); tw.maximum(abs(a), x); tw.zeros_like(a) + b; tw.full(a.shape, x) * a
tw.eye(len(a), device=a.device) - a; a.conj() @ b + 2 * a.conj() @ c; a.blocks[:, :]; a[:, ::-1] @ b
tw.linalg.svd(a.astype(complex))[1][:, None] * b; a * (x * y - 1) + np.sqrt(y) * b; 0 * a @ b
"""
MORE_WRITES = """
a["i,j"] += b["i,k"] * c["k,j"]; a["i,j"] = a["j,i"] * x; a["i,j"] -= y * a["i,k"] * b["k,j"]
a.T[1:] += b[1:]; a.blocks[0] = 0; a += b @ c; a[0, 0] = b[1, 1]; a["i,j"] = x; a[:, 0] *= y
"""
VALUES, WRITINGS = (
    [part.split("->")[-1].strip() if " -> " in part else part for part in listed(text) if part]
    for text in (COPIES + MORE_VALUES * 3, WRITES + MORE_WRITES * 2)
)
KINDS = {"all": None, "dense": ["dense"], "tiled": ["dense", "sparse", "ruled", "ruled"]}


def arrays_of(seed, kinds, device, folder):
    maker = Maker(seed, device, folder)
    maker.kinds, maker.wild = KINDS[kinds] or maker.kinds, False
    maker.types = [own.replace("f4", "f8").replace("c8", "c16") for own in maker.types]
    return [maker.new([maker.extents[0]] * 2).array for _ in range(4)]


def function_of(lines, closed_over):
    """Of three arrays and two numbers. It returns the values that ``lines`` put in ``kept``."""
    scope = {"np": np, "tw": tw, "w": closed_over, "n": 1, "key": np.s_[1:, :2], "rows": [1, 0]}
    body = "\n    ".join(["v, kept = [p, q, r, w], []", *lines, "return kept"])
    exec(f"def function(p, q, r, x, y):\n    {body}", scope)
    return scope["function"]


def random_lines(seed, arrays, steps):
    """Each line is tried first, on arrays that nothing else uses."""
    rng, lines = random.Random(seed), []
    scope = {"np": np, "tw": tw, "n": 1, "key": np.s_[1:, :2], "rows": [1, 0], "x": 0.5, "y": 2}
    scope |= {"v": arrays, "kept": []}
    for _ in range(steps):
        picks = ", ".join(f"v[{rng.randrange(len(arrays))}]" for _ in "abc")
        writes = rng.random() < 0.3
        line = f"a, b, c = {picks}; " + (
            rng.choice(WRITINGS) if writes else f"d = {rng.choice(VALUES)}"
        )
        try:
            exec(line, scope)
        except (tw.Error, AttributeError):
            continue
        lines.append(line)
        if not writes:
            is_square = getattr(scope["d"], "shape", None) == arrays[0].shape
            lines += ["v.append(d)"] * is_square + ["kept.append(d)"] * (rng.random() < 0.5)
            arrays += [scope["d"]] * is_square
    return [*lines, "kept.append(v[-1])"]


def assert_alike(found, expected):
    assert isinstance(found, tw.Array) == isinstance(expected, tw.Array)
    if isinstance(expected, tw.Array):
        for name in ("dtype", "tiles", "sparse", "rule", "symmetric", "antisymmetric", "device"):
            assert getattr(found, name) == getattr(expected, name), name
        found, expected = found.to_numpy(), expected.to_numpy()
    else:
        assert type(found) is type(expected)
    size = np.abs(np.asarray(expected, complex)).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9 * size)


def check(seed, kinds, device, folder):
    lines = random_lines(seed, arrays_of(seed, kinds, device, folder), 7)
    ours, theirs = (arrays_of(seed, kinds, device, folder) for _ in range(2))
    fast, plain = tw.jit(function_of(lines, ours[3])), function_of(lines, theirs[3])
    try:
        for x, y in [(0.5, 2), (-1.5, 3)]:
            try:
                expected = plain(*theirs[:3], x, y)
            except tw.Error:  # such as a write that now breaks a declared symmetry
                assert y == 3
                return
            found = fast(*ours[:3], x, y)
            for pair in zip([*found, *ours], [*expected, *theirs], strict=True):
                assert_alike(*pair)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}", *map(repr, ours), *lines]))
        raise


@pytest.mark.on_ranks
@pytest.mark.parametrize("batch", range(SCALE))
@pytest.mark.parametrize("kinds", KINDS)
def test_random_programs(device, kinds, batch, tmp_path):
    count = 12 if device == "reference" and tw.world().size == 1 else 2
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "tw.jit cannot speed up")
        for seed in range(batch * count, (batch + 1) * count):
            check(seed, kinds, device, tmp_path)


@pytest.mark.parametrize(("seed", "kinds"), [(445, "dense"), (766, "tiled")])
def test_views_as_arguments_keep_their_tiles_and_rules(seed, kinds, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tw.jit cannot speed up")
        check(seed, kinds, "reference", tmp_path)
