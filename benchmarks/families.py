"""Contractions drawn from a seed. Only NumPy is needed, so any script can draw the same ones."""

from collections.abc import Iterator, Mapping
from math import exp, log, prod
from string import ascii_letters
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    subscripts: str
    extents: Mapping[str, int]

    @property
    def shapes(self) -> list[list[int]]:
        """Of the two operands and the result."""
        terms = self.subscripts.replace("->", ",").split(",")
        return [[self.extents[index] for index in term] for term in terms]

    def __str__(self) -> str:
        if set(self.extents.values()) == {2}:
            return self.subscripts
        return " ".join([self.subscripts, *(f"{i}={n}" for i, n in sorted(self.extents.items()))])


# Attention scores, a projection onto heads, and a square product.
LAYERS = (
    Shape("bqhd,bkhd->bhqk", {"b": 8, "q": 1024, "k": 1024, "h": 16, "d": 64}),
    Shape("bsd,dhe->bhse", {"b": 8, "s": 2048, "d": 2048, "h": 16, "e": 128}),
    Shape("ik,kj->ij", dict.fromkeys("ikj", 4096)),
)


def random_shapes(seed: int, on_gpu: bool) -> Iterator[Shape]:
    """One to three indices in each of m, n and k, in any order, and at times a batch index."""
    rng = np.random.default_rng([seed, on_gpu])
    edge, most_batch, least, most, most_terms = (
        (2000, 200, 8e6, 8e7, 1e11) if on_gpu else (600, 100, 1e6, 8e6, 2e9)
    )

    def extent(top: float) -> int:
        return round(exp(rng.uniform(log(2), log(top))))

    while True:
        m, n, k = (letters[: rng.integers(1, 4)] for letters in ("abc", "ijk", "pqr"))
        extents = {i: extent(edge ** (1.3 / len(role))) for role in (m, n, k) for i in role}
        if batch := "z" * (rng.random() < 0.3):
            extents[batch] = extent(most_batch)
        a, b, c = ("".join(rng.permutation(list(batch + term))) for term in (m + k, k + n, m + n))
        shape = Shape(f"{a},{b}->{c}", extents)
        if least <= max(map(prod, shape.shapes)) <= most and prod(extents.values()) < most_terms:
            yield shape


def matrix_shapes(seed: int, on_gpu: bool) -> Iterator[Shape]:
    """Products that a vendor's GEMM takes as they lie: at times transposed, or in a batch."""
    rng = np.random.default_rng([seed, on_gpu, 2])
    sides, most, most_terms = ((24, 20_000), 1e8, 3e10) if on_gpu else ((8, 5000), 1e7, 5e8)
    while True:
        grain = 8 if rng.random() < 0.4 else 1
        extents = {i: round(exp(rng.uniform(*np.log(sides))) / grain) * grain for i in "ijk"}
        if batch := "z" * (rng.random() < 0.25):
            extents[batch] = round(exp(rng.uniform(log(2), log(150))))
        a, b = rng.choice(["ik", "ki"]), rng.choice(["kj", "jk"])
        shape = Shape(f"{batch}{a},{batch}{b}->{batch}ij", extents)
        terms = prod(extents.values())
        if most_terms / 300 < terms < most_terms and max(map(prod, shape.shapes)) <= most:
            yield shape


def gate_shapes(seed: int, rank: int = 26) -> Iterator[Shape]:
    """A small tensor takes 1 to 8 axes of a large one, and adds as many, one more or one fewer.

    The new axes come last, or in the places of those that were taken, or all are shuffled.
    """
    rng = np.random.default_rng([seed, rank])
    state = list(ascii_letters[:rank])
    while True:
        taken = list(rng.choice(state, rng.integers(1, 9), replace=False))
        added = list(ascii_letters[rank:][: max(1, len(taken) + rng.integers(-1, 2))])
        kept = [index for index in state if index not in taken]
        places = dict(zip(taken, added, strict=False))
        in_place = [places.get(index, index) for index in state if index in kept or index in places]
        orders = kept + added, in_place + added[len(taken) :], rng.permutation(kept + added)
        terms = state, rng.permutation(taken + added), orders[rng.integers(3)]
        yield Shape("{},{}->{}".format(*map("".join, terms)), dict.fromkeys(state + added, 2))
