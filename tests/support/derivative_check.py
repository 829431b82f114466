"""Checks derivatives against central differences, along random directions."""

import itertools

import numpy as np

import tilewise as tw

STEP = 1e-5


def normal(rng, shape, dtype=float):
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if dtype is complex else values


def dense(*shape, dtype=float, tiles=2, shift=0.0, scale=1.0):
    """Each maker gives, from a generator, another array with the same structure."""
    return lambda rng: tw.asarray(shift + scale * normal(rng, shape, dtype), tiles=tiles)


def sparse(*shape, dtype=float, seed=0):
    kept = np.random.default_rng(seed).random([(n + 1) // 2 for n in shape]) < 0.6
    kept.flat[0], kept.flat[-1] = True, False
    mask = np.kron(kept, np.ones((2,) * len(shape)))[tuple(map(slice, shape))]
    return lambda rng: tw.asarray(mask * normal(rng, shape, dtype), tiles=2, sparse=True)


def charged(axes, signs, total=0, dtype=float):
    rule = tw.Rule(signs, total)
    return lambda rng: tw.random(
        tiles=axes, rule=rule, dtype=dtype, seed=int(rng.integers(1 << 30))
    )


def loss_of(function):
    """A real number that depends on every element of every result, and not linearly."""

    def loss(*arrays):
        results, total = function(*arrays), 0.0
        for number, y in enumerate(results if isinstance(results, tuple) else [results]):
            if not isinstance(y, tw.Array) or not y.ndim:
                total = total + (y * (0.7 + 0.2j)).real + 0.1 * abs(y) ** 2
                continue
            kind = complex if y.dtype.kind == "c" else float
            weights = normal(np.random.default_rng(number), y.shape, kind)
            names = [f"i{axis}" for axis in range(y.ndim)]
            linear = tw.asarray(weights, tiles=y.tiles)[names].inner(y[names])
            total = total + linear.real + 0.1 * y[names].squared_norm()
        return total

    return loss


def inner(xs, ys):
    return sum(np.vdot(x.to_numpy(), y.to_numpy()).real for x, y in zip(xs, ys, strict=True))


def moved(arrays, directions, step):
    def plus(x, d):
        names = [f"i{axis}" for axis in range(x.ndim)]
        result = x.copy()
        result[names] = x[names] + step * d[names]
        return result

    return list(itertools.starmap(plus, zip(arrays, directions, strict=True)))


def assert_close(found, expected, tolerance):
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def check(function, *makers, second=True, seed=0, tolerance=2e-6):
    rng, loss = np.random.default_rng(seed), loss_of(function)
    arrays, directions = ([make(rng) for make in makers] for _ in range(2))
    numbers = tuple(range(len(arrays)))
    value, gradients = tw.value_and_grad(loss, numbers)(*arrays)
    assert_close(float(value), float(loss(*[x.copy() for x in arrays])), 1e-12)
    for x, gradient in zip(arrays, gradients, strict=True):
        for name in ("dtype", "device", "axes", "rule", "symmetries", "stored_tiles", "nbytes"):
            assert getattr(gradient, name) == getattr(x, name), name
    ahead, behind = (float(loss(*moved(arrays, directions, h))) for h in (STEP, -STEP))
    assert_close(inner(gradients, directions), (ahead - behind) / (2 * STEP), tolerance)
    if not second:
        return
    again = tw.grad(tw.checkpoint(loss), numbers)(*arrays)
    curvatures = tw.jvp(tw.grad(loss, numbers), arrays, directions)[1]
    ahead, behind = (tw.grad(loss, numbers)(*moved(arrays, directions, h)) for h in (STEP, -STEP))
    for n, gradient in enumerate(gradients):
        assert_close(again[n].to_numpy(), gradient.to_numpy(), 1e-10)
        difference = (ahead[n].to_numpy() - behind[n].to_numpy()) / (2 * STEP)
        assert_close(curvatures[n].to_numpy(), difference, 10 * tolerance)
