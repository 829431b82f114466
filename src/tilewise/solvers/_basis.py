"""Gram-Schmidt against an orthonormal basis of vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewise.solvers._vector import Vector, combination, finite


class Split(NamedTuple):
    """``vector = Σ overlaps·basis + length·direction``; no direction if too little is left."""

    overlaps: list[Any]
    length: float
    direction: Vector | None


def split(
    vector: Vector, basis: Sequence[Vector], what: str, least: float, slack: float = 0.0
) -> Split:
    """As shares of the vector's norm, a remainder under ``least`` counts as nothing, and overlaps
    under ``slack`` are left in the direction."""
    norm, total = finite(vector.norm, what), [0.0] * len(basis)
    floor = least * norm
    while norm > floor:
        overlaps = [known.inner(vector) for known in basis]
        weights, terms = [1.0], [vector]
        for n, overlap in enumerate(overlaps):
            if abs(overlap) >= slack * norm:
                total[n] += overlap
                weights.append(-overlap)
                terms.append(basis[n])
        left = 1 - sum(abs(x / norm) ** 2 for x in weights[1:])
        # With little cancellation one pass is enough, and the norm is known.
        if left > 0.5:
            length = norm * math.sqrt(left)
            return Split(total, length, combination([w / length for w in weights], terms))
        vector = combination(weights, terms)
        norm = vector.norm
    return Split(total, norm, None)


def deflated(vector: Vector, basis: Sequence[Vector]) -> Vector:
    """The part of a vector that is orthogonal to the basis."""
    return combination([1.0, *(-known.inner(vector) for known in basis)], [vector, *basis])


def first_product(apply: Callable[[Vector], Vector], start: Vector) -> tuple[Vector, Vector]:
    """``start`` with norm 1, as precise as the operator and stored as its product is; and that."""
    start = start.as_precise_as(start)  # at least single precision
    unit = combination([1 / start.norm], [start])
    product = apply(unit)
    if unit.epsilon > product.epsilon:
        return first_product(apply, start.as_precise_as(product))
    return unit.stored_as(product), product
