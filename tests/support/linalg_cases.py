"""Random arrays of every kind that tw.linalg takes, and their dense matrices."""

from math import prod
from typing import NamedTuple

import numpy as np
import scipy.linalg

import tilewise as tw
from support.scale import SCALE

SEEDS = range(12 * SCALE)


class Case(NamedTuple):
    array: tw.Array
    split: dict  # the arguments that name the rows and columns
    matrix: np.ndarray
    rows: tuple  # the axes of each side
    columns: tuple


def noise(rng, shape, complex_):
    real, imaginary = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if complex_ else real)


def shape_of(axes):
    return tuple(axis.extent for axis in axes)


def random_axes(rng, count, group):
    axes = []
    for _ in range(count):
        sizes = [rng.integers(1, 4), *rng.integers(0, 3, rng.integers(1, 6 - count))]
        charges = rng.integers(-1, 2, (len(sizes), group.count("x") + 1)) if group else None
        axes.append(tw.Axis(sizes, charges=charges, group=group))
    return tuple(axes)


def by_element(axes, values):
    """Values given for each tile, for each element."""
    for number, axis in enumerate(axes):
        values = np.repeat(values, axis.sizes, number)
    return values


def allowed(axes, rule):
    return tw.ones(shape_of(axes), tiles=axes, rule=rule).to_numpy()


def case(matrix, rows, columns, rng, sparse, rule, device):
    """The array of this matrix, with its axes shuffled."""
    axes, values = rows + columns, matrix.reshape(shape_of(rows + columns))
    order = rng.permutation(len(axes)) if len(axes) != 2 or len(rows) != 1 else np.arange(2)
    settings = {"sparse": sparse}
    if rule is not None:
        settings = {"rule": tw.Rule([rule.signs[n] for n in order], rule.total)}
    tiles = [axes[n] for n in order]
    array = tw.asarray(values.transpose(order), tiles=tiles, device=device, **settings)
    places = np.argsort(order).tolist()
    split = {"rows": places[: len(rows)], "columns": places[len(rows) :]}
    return Case(array, {} if len(rows) == len(columns) == 1 else split, matrix, rows, columns)


def deficient(m):
    """The matrix less its smaller singular values. It keeps its sectors."""
    u, s, vh = np.linalg.svd(m, full_matrices=False)
    kept = u * np.where(s > 0.6 * s.max(initial=0), s, 0) @ vh
    return np.where(abs(kept) > 1e-13, kept, 0)


def rectangular(seed, device, made=lambda m: m):
    """By turns dense, sparse and charged; ``made`` may change the matrix within its sectors."""
    rng, kind = np.random.default_rng(seed), seed % 3
    group = rng.choice(["U1", "Z3", "U1xZ2"]) if kind == 2 else None
    counts = (1, 1) if seed % 4 == 0 else (rng.integers(0, 3), rng.integers(1, 3))
    rows, columns = (random_axes(rng, count, group) for count in counts)
    axes, rule = rows + columns, None
    values = noise(rng, shape_of(axes), rng.random() < 0.4)
    if kind == 1:
        values = values * by_element(axes, rng.random([len(axis) for axis in axes]) < 0.25)
    elif kind == 2:
        signs = rng.choice([-1, 1], len(axes))
        total = sum(
            sign * np.array(axis.charges[0]) for sign, axis in zip(signs, axes, strict=True)
        )
        rule = tw.Rule(signs, total.tolist())
        values = values * allowed(axes, rule)
    matrix = made(values.reshape(prod(shape_of(rows)), -1))
    return case(matrix, rows, columns, rng, kind > 0, rule, device)


def square(seed, device, made=lambda m: m):
    """As ``rectangular``, but regular."""
    rng, kind = np.random.default_rng(seed), seed % 3
    rows, rule = random_axes(rng, 1 + seed % 2, "U1" if kind == 2 else None), None
    n = prod(shape_of(rows))
    matrix = noise(rng, (n, n), rng.random() < 0.4)
    if kind == 1:
        sector = by_element(rows, rng.integers(0, 3, [len(axis) for axis in rows])).ravel()
        matrix = matrix * (sector[:, None] == sector)
    elif kind == 2:
        signs = rng.choice([-1, 1], len(rows))
        rule = tw.Rule([*signs, *-signs])
        matrix = matrix * allowed(rows + rows, rule).reshape(n, n)
    matrix = made(matrix + 2 * n**0.5 * np.eye(n))
    return case(matrix, rows, rows, rng, kind > 0, rule, device)


def as_matrix(array, row_axes):
    """Also checks that the array keeps to its rule."""
    values = array.to_numpy()
    if array.rule is not None:
        assert not values[allowed(array.axes, array.rule) == 0].any()
    return values.reshape(prod(array.shape[:row_axes]), prod(array.shape[row_axes:]))


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-10)


def check_orthonormal(columns):
    close(columns.conj().T @ columns, np.eye(columns.shape[1]))


def with_spectrum(rng, shape, values, dtype=float):
    """A random matrix that has these singular values."""
    u, v = (
        np.linalg.qr(noise(rng, (n, len(values)), np.dtype(dtype).kind == "c"))[0] for n in shape
    )
    return (u * values @ v.conj().T).astype(dtype)


def block_diagonal(blocks, device=None):
    """With a charge for each block."""
    axes = [tw.Axis([b.shape[n] for b in blocks], charges=range(len(blocks))) for n in (0, 1)]
    values = scipy.linalg.block_diag(*blocks)
    return tw.asarray(values, tiles=axes, rule=tw.Rule((1, -1)), device=device)
