"""Statements, views, writes and kinds of storage, against central differences."""

import numpy as np
import pytest
import scipy.sparse

import tilewise as tw
from support.derivative_check import charged, check, dense, normal, sparse
from tilewise.autodiff.slopes import PULLBACKS, SLOPES
from tilewise.ir.functions import FUNCTIONS, PREDICATES


@pytest.fixture(autouse=True)
def _on_each_device(tuned_device):
    with tw.options(device=tuned_device):
        yield


def written_in_parts(a, b):
    c = a * b
    c[1:3, ::2] = tw.sin(c[:2, 1::2])
    c[0] *= a[1]
    c[3, 3] = 0.5
    c["i,j"] += c["j,i"] * b["i,j"]
    return c


def filled_from_nothing(a, b):
    c = tw.zeros((4, 8), a.dtype, tiles=2, sparse=a.sparse)
    c.blocks[:, :2] = a
    c.blocks[:, 2:]["i,j"] = a["i,k"] * b["k,j"]
    return c


def overwrites_what_it_read(a, b):
    weights = tw.ones((4, 4), tiles=2)
    for _ in range(2):
        a["i,j"] = a["i,k"] * b["k,j"] * weights["i,j"]
        weights *= 2
    b[...] = 1
    return a, b


PROGRAMS = {
    "product": lambda a, b: (2 * a["i,k"] * b["k,j"].conj() - a["j,i"] / 3).evaluate("i,j"),
    "chain": lambda a, b: tw.einsum("ij,jk,kl,ml->im", a, b, a, b),
    "brackets": lambda a, b: ((a["i,k"] + b["k,i"]) * np.tanh(b["k,l"] * a["l,j"] / 9)).evaluate(
        "i,j"
    ),
    "traces": lambda a, b: (a["i,i"] * b["j,k"] + a["j,j"] * b["k,k"]).evaluate("j,k"),
    "broadcast sum": lambda a, b: (a["i,j"] + b["k,l"]).sum("j,k").evaluate("i,l"),
    "unit axes": lambda a, b: a[:1] * b + b[:, 1:2] - a.sum(),
    "quotient": lambda a, b: (a["i,j"] / (9 + b["i,k"] * b["k,j"])).evaluate("i,j"),
    "mask": lambda a, b: (a["i,k"] * b["k,j"]).mask(b["i,j"]).evaluate("i,j"),
    "symmetriser": lambda a, b: (a["i,k"] * b["k,j"]).antisymmetrize("i,j").evaluate("i,j"),
    "deal": lambda a, b: (a["i,j"] * b["k,l"]).antisymmetrize("i/j,k").evaluate("i,j,k,l"),
    "reductions": lambda a, b: (a["i,j"].norm(), a["i,j"].inner(b["j,i"]), b["i,j"].abs_max()),
    "folds": lambda a, b: (a.real.max(0), (b + 1).prod(1), a.var(), tw.linalg.norm(b, 3, axis=0)),
    "parts": lambda a, b: (a.real * b.imag, abs(a + 3), tw.where(a.real > 0, a, b)),
    "views": lambda a, b: a.T[::-1, 1:] @ b[1:, ::2] + a.reshape(8, 2)[2:6],
    "broadcast view": lambda a, b: tw.broadcast_to(a[1], (3, 4)) @ b,
    "lists": lambda a, b: (
        a[[0, 1, 1, 3, 0]] @ b,
        tw.take(b, [2, 2, 3], 1),
        a[[0, 0, 2], [1, 1, 3]],
    ),
    "repeated tiles": lambda a, b: a.blocks[[0, 0, 1], :] @ b,
    "joins": lambda a, b: (tw.concatenate([a, b]), tw.stack([a, b], 1), tw.roll(a, 1, 0)),
    "matrices": lambda a, b: (tw.tril(a), tw.diag(tw.diagonal(b)), tw.kron(a, b), a.cumsum(1)),
    "copies": lambda a, b: tw.asarray(a, tiles=3) @ b.retile(4).to_device(b.device).truncate(),
    "fused": lambda a, b: tw.split_axis(tw.fuse_axes(a * b, (1, 0)), 0, a.axes),
    "written in parts": written_in_parts,
    "filled from nothing": filled_from_nothing,
    "overwrites what it read": overwrites_what_it_read,
}


@pytest.mark.slow
@pytest.mark.on_ranks
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    check(PROGRAMS[name], dense(4, 4, dtype=complex), dense(4, 4, dtype=complex))
    check(PROGRAMS[name], sparse(4, 4), sparse(4, 4, seed=3), second=False)


def test_real_and_complex_arguments_together():
    check(lambda a, b, s: (1 + 2j) * (a @ b) * s, dense(3, 3), dense(3, 3, dtype=complex), dense())


def test_every_function_has_a_rule():
    of_integers = {name for name in FUNCTIONS if "bitwise" in name or "shift" in name} | {"invert"}
    assert set(FUNCTIONS) - set(PREDICATES) - of_integers <= {*SLOPES, *PULLBACKS}


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in SLOPES | PULLBACKS if x in FUNCTIONS])
def test_elementwise_functions(name):
    if not isinstance(ufunc := getattr(np, name, None), np.ufunc):
        return check(lambda x: tw.nan_to_num(x) + x.imag, dense(3), second=False)
    shift = 1.5 if name == "arccosh" else 0.55
    for dtype in (float, complex)[: 1 + any(x.startswith("D") for x in ufunc.types)]:
        makers = [dense(3, dtype=dtype, shift=shift, scale=0.1)] * ufunc.nin
        check(ufunc, *makers, second=False)


def test_a_product_with_zeros_to_second_order():
    x = tw.asarray([[0.0, 0.0, 3.0], [0.0, 2.0, 5.0]])
    slope, curvature = tw.jvp(tw.grad(lambda x: x.prod(1).sum()), [x], [tw.ones((2, 3))])
    assert slope.tolist() == [[0, 0, 0], [10, 0, 0]]
    assert curvature.tolist() == [[3, 3, 0], [7, 5, 2]]


def test_a_stored_tile_of_zeros_keeps_its_gradient():
    x = tw.ones((4, 4), tiles=2, sparse=True) * 0.0
    assert tw.grad(lambda x: x.truncate().retile(4).sum())(x).to_numpy().all()


@pytest.mark.parametrize("fermionic", [False, True])
def test_charged_arrays(fermionic):
    leg = tw.Axis([2, 1, 2], charges=[-1, 0, 1], fermionic=fermionic)

    def function(a, b):
        pair = (a["i,s,k"] * b["k,t,j"]).evaluate("t,i,j,s")
        return (pair["t,i,j,s"] * a["i,s,l"].conj()).evaluate("j,t,l"), tw.fuse_axes(b, (0, 1))

    makers = [charged((leg,) * 3, (1, 1, -1), total, complex) for total in (0, 1)]
    check(function, *makers)


def test_charged_arrays_that_lack_allowed_tiles():
    leg = tw.Axis([2, 1, 2], charges=[-1, 0, 1])
    full = charged((leg,) * 3, (1, 1, -1))

    def thinned(rng):
        x = full(rng)
        x.blocks[1, :, :] = 0
        return x.truncate()

    def function(a, b):
        pair = (a["i,s,k"] * b["k,t,j"]).evaluate("i,s,t,j")
        root = tw.sqrt(pair * pair + 0.5 * pair**4)
        return (root["i,s,t,j"] * a["i,s,l"].conj()).evaluate("l,t,j"), tw.asarray(a, sparse=False)

    check(function, thinned, full)


def symmetric(sign, dtype=float):
    def make(rng):
        x = normal(rng, (4, 4, 3), dtype)
        return tw.asarray(x + sign * x.swapaxes(0, 1), tiles=2, symmetries=[((1, 0, 2), sign)])

    return make


def diagonal(rng):
    return tw.diagonal_array(normal(rng, 4), tiles=2)


def compressed(rng):
    rows, columns = [0, 0, 1, 3, 3], [0, 2, 1, 0, 2]
    matrix = scipy.sparse.csr_array((normal(rng, 5), (rows, columns)), (4, 4))
    return tw.sparse.asarray(matrix)


@pytest.mark.on_ranks
@pytest.mark.parametrize("sign", [1, -1])
def test_symmetric_arrays(sign):
    def function(t, b):
        r = tw.zeros((4, 4, 3), tiles=2, symmetries=[((1, 0, 2), -1)])
        r["i,j,a"] = (t["i,k,a"] * b["k,j"]).antisymmetrize("i,j")
        r["i,j,a"] += r["i,j,a"] * t["k,l,a"] * b["k,l"]
        return r, t[1:, :, 0] @ b, t.copy() * t, tw.asarray(b + b.T, symmetric=[(0, 1)])

    check(function, symmetric(sign), dense(4, 4))


def test_diagonal_arrays():
    check(
        lambda d, b: (d @ b @ d, d * d, d[1:] @ b, tw.diagonal_array(b[0]) @ b),
        diagonal,
        dense(4, 4),
    )


def test_compressed_arrays():
    check(lambda s, b: (s @ b, s.T @ b, tw.sin(s) * b, (s @ s).sum(0)), compressed, dense(4, 4))


def test_a_compressed_gradient_is_never_dense():
    n = 200_000
    s, x = tw.sparse.asarray(scipy.sparse.eye_array(n, k=1).tocsr()), tw.arange(float(n))
    gradient = tw.grad(lambda s: (s["i,j"] * x["j"] * x["i"]).sum())(s)
    assert float(gradient.max()) == (n - 1.0) * (n - 2.0)
    assert gradient.nbytes == s.nbytes


def ragged(rng):
    shapes = {(0, 0): (2, 3), (0, 1): (2, 3), (1, 1): (4, 3)}
    return tw.nested({position: normal(rng, shape) for position, shape in shapes.items()})


def of_nested(t, w):
    u, v = tw.Array(), t.copy()
    u["i,j;b,c"] = t["i,j;a,b"] * t["i,j;a,c"] * w["i,j"]
    u["i,j;b,c"] += tw.sin(u)["i,j;c,b"]
    v[0, 1] = v[0, 0] ** 2
    traces = (u["i,j;b,b"] * w["j,i"]).evaluate("i")
    return u["i,j;b,c"].norm() + (traces**2).sum() + v["i,j;a,b"].dot(t["i,j;a,b"]) + t[1, 1].var()


def test_nested_arrays():
    rng = np.random.default_rng(0)
    arrays, directions = ([ragged(rng), dense(2, 2)(rng)] for _ in range(2))
    gradient = tw.grad(of_nested, (0, 1))

    def along(found):
        return found[0]["i,j;a,b"].dot(directions[0]["i,j;a,b"]) + (found[1] * directions[1]).sum()

    def difference(function):
        ends = ([x + h * d for x, d in zip(arrays, directions, strict=True)] for h in (1e-5, -1e-5))
        ahead, behind = (float(function(*end)) for end in ends)
        return pytest.approx((ahead - behind) / 2e-5, rel=1e-6)

    assert tw.inner_shapes(gradient(*arrays)[0]) == tw.inner_shapes(arrays[0])
    assert float(along(gradient(*arrays))) == difference(of_nested)
    assert float(along(tw.grad(tw.checkpoint(of_nested), (0, 1))(*arrays))) == difference(of_nested)
    curvature = along(tw.jvp(gradient, arrays, directions)[1])
    assert float(curvature) == difference(lambda *xs: along(gradient(*xs)))
    with pytest.warns(RuntimeWarning, match="differentiates a nested array"):
        assert float(along(tw.jit(gradient)(*arrays))) == difference(of_nested)
