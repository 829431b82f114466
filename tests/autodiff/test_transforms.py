"""What the transforms take, give and refuse, and how they compose."""

import dataclasses
import gc
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from support.derivative_check import assert_close, charged, check, dense, loss_of, sparse


def arrays(*makers, seed=0):
    rng = np.random.default_rng(seed)
    return [make(rng) for make in makers]


def test_containers_numbers_and_other_results():
    @dataclasses.dataclass
    class Model:
        weights: dict
        scale: float
        power: int

    def loss(model, x, shift):
        y = (model.weights["w"] * x).sum() ** model.power * model.scale + shift
        return y, {"twice": 2 * y}

    model = Model({"w": tw.asarray([1.0, 2.0]), "unused": np.ones(3)}, 0.5, 2)
    (value, other), (by_model, by_shift) = tw.value_and_grad(loss, (0, 2), True)(
        model, tw.ones(2), 1.0
    )
    assert (float(value), float(other["twice"]), float(by_shift)) == (5.5, 11, 1)
    assert (float(by_model.scale), by_model.power) == (9, 2)
    assert [x.tolist() for x in by_model.weights.values()] == [[3, 3], [0, 0, 0]]


@pytest.mark.one_process("it reads a message that differs for spread arrays")
def test_control_flow_follows_values():
    def root(a):
        x = tw.ones(1)
        while (x * x - a)["i"].norm() > 1e-14:
            x = (x + a / x) / 2
        assert f"{x.sum():.1f}" == "2.0" and "2." in repr(x) and int(x.sum() + 0.5) == 2
        return x[int(tw.argmax(x))]

    assert float(tw.grad(root)(4.0)) == pytest.approx(0.25)
    assert float(tw.grad(tw.grad(tw.grad(root)))(4.0)) == pytest.approx(3 / 256)


def test_nested_tapes_keep_their_variables_apart():
    assert float(tw.grad(lambda x: x * tw.grad(lambda y: x * y + y)(x))(3.0)) == 7


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_narrow_types_stay(dtype):
    x = tw.asarray([3.0, 4.0], dtype)
    gradient = tw.grad(lambda x: (x * x["i"].norm())["i"].squared_norm())(x)
    assert gradient.dtype == dtype
    np.testing.assert_allclose(gradient.to_numpy(), [300, 400], rtol=1e-3)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_a_norm_whose_square_leaves_the_range(size):
    both = tw.value_and_grad(lambda x: x["i"].norm())
    for function in (both, tw.jit(both)):
        value, gradient = function(size * tw.asarray([3.0, 4.0]))
        np.testing.assert_allclose([float(value) / size, *gradient.tolist()], [5, 0.6, 0.8])


def test_the_norm_of_zeros():
    assert not tw.grad(lambda x: x["i"].norm() + tw.linalg.norm(x))(tw.zeros(3)).to_numpy().any()


WAYS_OUT = {
    "float": lambda x: float(x.sum()),
    "math": lambda x: math.sqrt(x["i,j"].norm()),
    "item": lambda x: x[0, 0].item(),
    "to_numpy": lambda x: x.T.to_numpy().sum(),
    "tolist": lambda x: x.tolist()[0][0],
    "numpy": lambda x: np.asarray(x).sum(),
    "dlpack": lambda x: np.from_dlpack(x).sum(),
    "list of numbers": lambda x: tw.asarray([x.sum(), x.max()]).sum(),
    "tile": lambda x: x.tile((0, 0)).sum(),
    "foreach": lambda x: tw.foreach(np.sin, x).sum(),
    "sort": lambda x: tw.sort(x)[0, 0],
    "fft": lambda x: np.fft.fft(x).real.sum(),
    "eig": lambda x: tw.linalg.eig(x, x)[0].real.sum(),
    "pair": lambda x: tw.linalg.eigh(x, x, type=2)[0].sum(),
    "completed basis": lambda x: tw.linalg.qr(x[:, :1])[0].sum(),
    "solver": lambda x: tw.solvers.cg(lambda v: x @ v, x[0]).x.sum(),
    "generated": lambda x: (tw.generated(lambda *box: x[box], (2, 2)) * x).sum(),
    "closed over": lambda x: tw.linear(lambda y: y * x, lambda y: y * x)(x).sum(),
    "thread": lambda x: ThreadPoolExecutor(1).submit(lambda: x.sum()).result(),
    "compressed": lambda x: tw.sparse.asarray(x).sum(),
    "nested": lambda x: tw.nested({(0,): x, (1,): x})["i;a,b"].norm(),
    "symmetric": lambda x: tw.asarray(x, symmetric=[(0, 1)]).to_numpy().sum(),
}


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
@pytest.mark.parametrize("way", WAYS_OUT)
def test_values_cannot_leave_unseen(way):
    x = tw.asarray([[2.0, 1.0], [1.0, 3.0]])
    with pytest.raises(tw.InvalidError, match="has no derivative"):
        tw.grad(WAYS_OUT[way])(x)
    assert not tw.grad(lambda x: WAYS_OUT[way](tw.stop_gradient(x)))(x).to_numpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.grad(lambda x: x)(tw.ones(2)), "one real number"),
        (lambda: tw.grad(lambda x: 1j * x)(1.0), "one real number"),
        (lambda: tw.grad(lambda x: x["i"])(tw.ones(2)), "index expression"),
        (lambda: tw.grad(tw.sum)(tw.arange(2)), "int64"),
        (lambda: tw.grad(tw.sum)("text"), "by a str"),
        (lambda: tw.grad(tw.sum, 1)(1.0), "argnums"),
        (lambda: tw.grad(tw.sum, has_aux=True)(1.0), "a pair"),
        (lambda: tw.grad(3), "only a function"),
        (lambda: tw.vjp(tw.sin, tw.ones(2))[1](tw.ones(3)), "shape"),
        (lambda: tw.jvp(tw.sin, [tw.ones(2)], []), "arranged"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call()


def test_later_writes_never_change_a_derivative_silently():
    x, weights, host = tw.ones(2), tw.full(2, 3.0), np.full(2, 2.0)
    y, pull = tw.vjp(lambda x: (z := x * weights * host) * z, x)
    x[...], y[...], host[...] = 0, 0, 0
    assert pull(tw.ones(2))[0].tolist() == [72, 72]
    weights *= 2
    with pytest.raises(tw.InvalidError, match="overwritten"):
        pull(tw.ones(2))


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
def test_a_constant_that_numpy_overwrites_meanwhile():
    def loss(x):
        weights = tw.full(3, 2.0)
        y = x * weights
        weights[[0, 2]] = tw.asarray([5.0, 7.0])
        z = y * weights
        np.asarray(weights)[:] = 0
        return z.sum()

    assert tw.grad(loss)(tw.ones(3)).tolist() == [10, 4, 14]


def network(a, b):
    c = (a["i,k"] * b["k,l"] * a["j,l"].conj()).evaluate("i,j")
    c[1:] *= b[:-1]
    u, s, _ = tw.linalg.svd(c + a, max_rank=2)
    return tw.tanh(c / 9) / c["i,j"].norm(), (u * s) @ u.conj().T


@pytest.mark.parametrize(
    "make", [dense(4, 4, dtype=complex), sparse(4, 4)], ids=["dense", "sparse"]
)
@pytest.mark.skipif(tw.world().size > 1, reason="writes to spread views have no program")
def test_with_jit_both_ways(tuned_device, make):
    def loss(a, b):
        x, y = network(a, b)
        return (x * y).sum().real

    outside, inside = tw.jit(tw.grad(loss, (0, 1))), tw.grad(tw.jit(loss), (0, 1))
    with tw.options(device=tuned_device):
        for seed in range(2):
            given = arrays(make, make, seed=seed)
            outside.explain(*given)  # which refuses a function that has no program
            for way in (outside, inside):
                for found, expected in zip(way(*given), tw.grad(loss, (0, 1))(*given), strict=True):
                    assert_close(found.to_numpy(), expected.to_numpy(), 1e-10)


def test_second_order_under_jit():
    loss = loss_of(lambda a: tw.sin(a @ a))
    a, direction = arrays(dense(3, 3), dense(3, 3))

    def curvature(a, direction, scale):
        return tw.jvp(tw.grad(lambda a: scale * loss(a)), [a], [direction])[1]

    expected = curvature(a, direction, 2.0).to_numpy()
    assert_close(tw.jit(curvature)(a, direction, 2.0).to_numpy(), expected, 1e-10)


@pytest.mark.slow
def test_checkpoints_keep_only_their_ends():
    calls = []

    def peak(wrap):
        def loss(x):
            for n in range(8):

                def step(y):
                    calls.append(n)  # noqa: B023
                    for _ in range(8):
                        y = tw.sin(y) + x / (n + 9)  # noqa: B023
                    return y

                y = wrap(step)(y if n else x)  # noqa: F821
            return y.sum()

        gc.collect()
        tracemalloc.start()
        gradient = tw.grad(loss)(tw.ones(1 << 14))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, gradient.to_numpy()

    peak(tw.checkpoint)
    (plain, expected), (lean, found) = peak(lambda f: f), peak(tw.checkpoint)
    assert_close(found, expected, 1e-13)
    assert len(calls) == 24 and lean < 0.75 * plain


def test_a_linear_function_with_its_own_adjoint():
    matrix = np.random.default_rng(0).normal(size=(3, 4))
    product = tw.linear(
        lambda x: tw.asarray(matrix @ x.to_numpy()), lambda y: tw.asarray(matrix.T @ y.to_numpy())
    )
    check(lambda x: tw.sin(product(x * x)), dense(4))


def test_numpys_functions_are_followed():
    def function(a):
        return np.linalg.solve(a, np.linalg.inv(a).T), np.linalg.svd(a).S, np.linalg.det(a)

    check(function, dense(3, 3), second=False, tolerance=1e-4)


def test_gradients_in_other_sectors():
    leg = tw.Axis([2, 1, 2], charges=[-1, 0, 1])
    h, x, seed = arrays(*(charged((leg, leg), (1, -1), total) for total in (0, 0, 1)))
    assert not tw.vjp(lambda x: h @ x, x)[1](seed)[0].to_numpy().any()
    (found,) = tw.vjp(lambda x: h @ x, x, confined=False)[1](seed)
    assert_close(found.to_numpy(), h.to_numpy().T @ seed.to_numpy(), 1e-13)
    assert found.rule == seed.rule


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_against_pytorch(tuned_device, seed):
    torch = pytest.importorskip("torch")

    def program(xp, *given):
        rng, values = np.random.default_rng(seed), [x * 1 for x in given]
        for _ in range(8):
            a, b, c = (values[n] for n in rng.integers(len(values), size=3))
            terms = ",".join("".join(rng.choice(list("ijk"), 2)) for _ in range(2))
            match rng.integers(6):
                case 0:
                    new = xp.einsum(f"{terms},jm->jm", a, b, c) / 16
                case 1:
                    new = getattr(xp, rng.choice(["sin", "tanh", "arcsinh"]))(a / 3) * b.conj()
                case 2:
                    new = a.T - b[[3, 0, 0, 1]] / (2 + abs(c))
                case 3:
                    new = a * 1
                    new[1:3] = b[::2] * c[:2]
                case 4:
                    new = xp.where(a.real > 0.1, b, c) * a.mean()
                case _:
                    new = xp.linalg.inv(a @ a.conj().T + xp.eye(4, dtype=a.dtype))
            values.append(new)
        return sum((x * x.T).sum().real for x in values[3:])

    kind = complex if seed % 2 else float
    with tw.options(device=tuned_device):
        given = arrays(*[dense(4, 4, dtype=kind)] * 3, seed=seed)
        found = tw.grad(lambda *x: program(tw, *x), (0, 1, 2))(*given)
    theirs = [torch.tensor(x.to_numpy(), requires_grad=True) for x in given]
    expected = torch.autograd.grad(program(torch, *theirs), theirs, materialize_grads=True)
    for x, y in zip(found, expected, strict=True):
        assert_close(x.to_numpy(), y.resolve_conj().numpy(), 1e-10)
