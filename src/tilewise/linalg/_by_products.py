"""The SVD and the exponential of a large matrix from matrix products, which a card does best."""

import math
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from tilewise.dtypes import real_type
from tilewise.linalg._batches import kernel
from tilewise.linalg._dense import Dense, adjoint
from tilewise.linalg._host import LETTERS

# A step of Newton and Schulz is stretched by at most this. More would take the largest values near
# zero, where they would lose their precision.
_STRETCH = 1.6
# The least singular value that each round brings to 1, as a power of ε. The first suits most.
_ROUNDS = (0.4, 0.85, 0.5)
_MOST_ASYMMETRY = 64  # in ε; about 10 is usual
_PADE_DEGREE, _PADE_RADIUS = 13, 4.25


def polar_svd(a: Dense, vectors: bool) -> Any:
    """``u, s, vh`` of a tall matrix of size near 1, or None if a check of the accuracy fails.

    With ``a = x·h``, for orthonormal ``x`` and Hermitian ``h``, those of ``h`` are its eigenpairs.
    Unlike the Gram matrix, ``h`` has the condition of ``a``, so the error stays near ε·‖a‖.
    """
    if (x := _polar_factor(a)) is None:
        return None
    h = adjoint(x) @ a
    gap, size = cupy.stack([_norm(h - adjoint(h)), _norm(h)]).get()
    if not gap <= _MOST_ASYMMETRY * np.finfo(a.dtype).eps * size:
        return None
    h = (h + adjoint(h)) / 2
    if not vectors:
        return None, cupy.asarray(-np.sort(-abs(cupy.linalg.eigvalsh(h).get()))), None
    w, v = cupy.linalg.eigh(h)
    values = w.get()
    order = np.argsort(-abs(values), kind="stable")
    v, signs = v.take(cupy.asarray(order), 1), cupy.asarray(np.copysign(1, values[order]))
    return x @ (v * signs), cupy.asarray(abs(values)[order]), adjoint(v)


def _polar_factor(a: Dense) -> Dense | None:
    (height, width), eps = a.shape, float(np.finfo(a.dtype).eps)
    bound = cupy.sqrt(_norm(adjoint(a) @ a))  # of the largest singular value
    x = cupy.ascontiguousarray(a / cupy.maximum(bound, eps))
    # Noise as small as rounding lifts the values that are zero, so that they can grow too.
    parts, amplitude = x.view(real_type(a.dtype)), eps / (height**0.5 + width**0.5)
    shake = kernel("shake.cu", "shake", a.dtype, cupy.cuda.Device().id)
    shake((-(-parts.size // 1024),), (256,), (parts, np.int64(parts.size), np.float64(amplitude)))
    steps = _Steps(x)
    for power in _ROUNDS:
        for stretch in _stretches(eps**power, eps):
            steps.take(stretch)
        # From here one more step, which squares the defect, reaches ε.
        if steps.defect() < eps**0.5:
            return steps.take(1.0)
    return None


class _Steps:
    """``x ← α·x·(3 − α²·xᴴ·x)/2``, by bare calls of cuBLAS, since a step may take microseconds."""

    def __init__(self, x: Dense) -> None:
        self._x, self._next = x, cupy.empty_like(x)
        self._gram = cupy.empty((x.shape[1],) * 2, x.dtype)
        self._ones = cupy.ones(x.shape[1], x.dtype)
        self._handle, letter = cupy.cuda.device.get_cublas_handle(), LETTERS[x.dtype.char]
        self._gemm, self._axpy = getattr(cublas, f"{letter}gemm"), getattr(cublas, f"{letter}axpy")
        self._scalars = np.array([0, 1, 0, 0], x.dtype)
        self._places = [self._scalars.ctypes.data + n * x.itemsize for n in range(4)]

    def take(self, stretch: float) -> Dense:
        self._set_gram(-0.5 * stretch**3, 1.5 * stretch)
        (m, n), (zero, one, *_), plain = self._x.shape, self._places, cublas.CUBLAS_OP_N
        gram, x, out = self._gram.data.ptr, self._x.data.ptr, self._next.data.ptr
        self._gemm(self._handle, plain, plain, n, m, n, one, gram, n, x, n, zero, out, n)
        self._x, self._next = self._next, self._x
        return self._x

    def defect(self) -> float:
        self._set_gram(1, -1)
        return float(_norm(self._gram))

    def _set_gram(self, factor: float, shift: float) -> None:
        """To ``factor·xᴴ·x + shift``. cuBLAS sees the transposes of these row-major matrices."""
        self._scalars[2:] = factor, shift
        (m, n), (zero, _, first, second) = self._x.shape, self._places
        gram, x, forms = (
            self._gram.data.ptr,
            self._x.data.ptr,
            (cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_C),
        )
        self._gemm(self._handle, *forms, n, n, m, first, x, n, x, n, zero, gram, n)
        self._axpy(self._handle, n, second, self._ones.data.ptr, 1, gram, n + 1)


@cache
def _stretches(least: float, eps: float) -> list[float]:
    """Each takes both ends of the values' range to one place, as Chen and Chow propose."""
    stretches = []
    while 1 - least > eps**0.5 / 256:
        stretches.append(stretch := min(_STRETCH, (3 / (1 + least + least**2)) ** 0.5))
        least = min(y * (3 - y * y) / 2 for y in (stretch * least, stretch))
    return stretches


def _norm(a: Dense) -> Dense:
    return cupy.sqrt((abs(a) ** 2).sum())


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
