"""The exponential of a large matrix from matrix products, which a card does best."""

import math

import cupy
import numpy as np

from tilewise.linalg._dense import Dense

_PADE_DEGREE, _PADE_RADIUS = 13, 4.25


def pade_expm(given: Dense) -> Dense:
    """By scaling and squaring, with no more squarings than Al-Mohy and Higham's bounds ask for."""
    a = given.astype(np.result_type(given.dtype, np.float64))
    if not math.isfinite(size := _column_norm(a)):
        raise np.linalg.LinAlgError("the norm of a overflows")
    squarings = math.ceil(math.log2(max(size / _PADE_RADIUS, 1)))
    if squarings:
        squarings -= min(squarings, _spare_squarings(a * 2.0**-squarings))
    a *= 2.0**-squarings
    d, a2 = _PADE_DEGREE, a @ a
    c = [math.comb(d, k) / math.perm(2 * d, k) for k in range(d + 1)]
    powers = [cupy.eye(len(a), dtype=a.dtype), a2, a4 := a2 @ a2, a4 @ a2]
    even, odd = (
        sum(c[first + 2 * k] * powers[k] for k in range(4))
        + powers[3] @ sum(c[first + 6 + 2 * k] * powers[k] for k in range(1, 4))
        for first in (0, 1)
    )
    odd = a @ odd
    result = cupy.linalg.solve(even - odd, even + odd)
    for _ in range(squarings):
        result = result @ result
    return result.astype(given.dtype)


def _spare_squarings(a: Dense) -> int:
    """Powers of a matrix that is far from normal grow less than its norm suggests."""
    d, a2, sums, sizes = _PADE_DEGREE, a @ a, cupy.ones(len(a)), abs(a)
    a4 = a2 @ a2
    radius = max(_column_norm(a4) ** (1 / 4), _column_norm(a4 @ a2) ** (1 / 6))
    for _ in range(2 * d + 1):
        sums = sums @ sizes
    leading = math.factorial(d) ** 2 / (math.factorial(2 * d) * math.factorial(2 * d + 1))
    error = leading * float(sums.max()) / _column_norm(a)
    # Past 32 of them, these bounds would have underflowed.
    allowed = (
        n
        for n in range(33)
        if radius * 2**n <= _PADE_RADIUS and error * 2.0 ** (2 * d * n) <= 2**-53
    )
    return max(allowed, default=0)


def _column_norm(a: Dense) -> float:
    return float(abs(a).sum(axis=0).max())
