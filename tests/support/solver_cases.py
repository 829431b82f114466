"""Seeded operators on which eigensolvers go astray, with the guesses that mislead them."""

import numpy as np
import scipy.linalg

import tilewise as tw

KINDS = ("diagonal", "degenerate", "decoupled", "dominant", "full", "singular", "shifted", "walled")


def normal(rng, shape, complex_):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if complex_ else 0)


def with_roots(rng, values, mixing, hermitian, complex_):
    n = len(values)
    noise = normal(rng, (n, n), complex_) * mixing / np.sqrt(n)
    change = scipy.linalg.expm(noise - noise.conj().T if hermitian else noise / 2)
    return change @ np.diag(values) @ np.linalg.inv(change)


def operator(kind, rng, n, hermitian, complex_=False):
    levels = rng.uniform(-1, 3, n)
    if kind == "diagonal":
        return np.diag(levels)
    if kind == "degenerate":
        return with_roots(rng, np.round(levels * 3), rng.choice([0, 0.1, 1]), hermitian, complex_)
    if kind == "decoupled":
        # The second block has the lowest root, although its diagonal is high.
        first = with_roots(rng, np.sort(levels[: n // 2]), 0.1, hermitian, complex_)
        roots = np.append(levels.min() - 10 ** rng.uniform(-3, 0), levels[n // 2 + 1 :] + 2)
        return scipy.linalg.block_diag(first, with_roots(rng, roots, 1.5, hermitian, complex_))
    if kind == "full":
        full = normal(rng, (n, n), complex_)
        return full + full.conj().T if hermitian else full
    if kind == "singular":
        levels = np.append(np.zeros(rng.integers(1, 4)), levels + 1.2)[:n]
    matrix = with_roots(rng, levels, 0.2, hermitian, complex_)
    if kind == "walled":
        return matrix + np.diag(np.arange(n) >= n - 3) * 1e6
    return matrix + np.eye(n) * (1e5 if kind == "shifted" else 0)


def guesses(rng, matrix, count):
    """Random vectors, unit vectors, or exact vectors of other roots."""
    style = rng.integers(3)
    if style == 0:
        return rng.standard_normal((count, len(matrix)))
    if style == 1:
        return np.eye(len(matrix))[:count]
    vectors = np.linalg.eig(matrix)[1].T[rng.permutation(len(matrix))[:count]]
    return vectors if np.iscomplexobj(matrix) else vectors.real + vectors.imag


class Counted:
    def __init__(self, matrix):
        self.matrix, self.calls = tw.asarray(matrix), 0

    def __call__(self, x):
        self.calls += 1
        return self.matrix @ x
