"""Random vectors that reach every direction which the structure of given vectors allows."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.arrays.array import nested_of
from tilewise.solvers._ranks import ranks_of
from tilewise.solvers._vector import Vector, combination, inexact


def noise(like: Sequence[Vector], seed: int) -> Vector:
    """Has a part in each sector and symmetry that one of the vectors has, and none outside."""
    kinds = {repr([*map(_structure, vector.parts)]): vector for vector in like}
    samples = []
    for kind, vector in enumerate(kinds.values()):
        seeds = np.random.SeedSequence([seed, kind]).generate_state(len(vector.parts)).tolist()
        samples.append(Vector(tuple(map(_random, vector.parts, seeds)), vector.container))
    return combination([1.0] * len(samples), samples) if samples[1:] else samples[0]


def typical_element(vector: Vector) -> float:
    """About the overlap of a random vector with any one direction."""
    elements = sum(part.nbytes // part.dtype.itemsize for part in vector.parts)
    return vector.norm / math.sqrt(elements or 1)


def _structure(array: tw.Array) -> dict[str, Any]:
    return {"rule": array.rule, "symmetries": array.symmetries}


def _random(like: tw.Array, seed: int) -> tw.Array:
    dtype, device = inexact(like.dtype), like.device
    with nullcontext() if ranks_of(like) else tw.options(comm=None):
        if nested_of(like) is not None:
            generator, shapes = np.random.default_rng(seed), tw.inner_shapes(like)
            elements = {place: generator.uniform(-1, 1, shapes[place]) for place in sorted(shapes)}
            return tw.nested(elements, like.shape, dtype, device=device)
        layout = {"tiles": like.axes, "sparse": like.sparse, **_structure(like)}
        return tw.random.uniform(-1, 1, like.shape, seed=seed, dtype=dtype, device=device, **layout)
