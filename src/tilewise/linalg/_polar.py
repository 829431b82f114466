"""The SVD of large matrices on a card, from matrix products and one ``eigh`` each.

With ``a = x·h``, for orthonormal ``x`` and Hermitian ``h``, the singular values and right vectors
of ``a`` are the eigenpairs of ``h``. Unlike the Gram matrix, ``h`` has the condition of ``a``, so
the error stays near ε·‖a‖. Matrices are padded with zeros into stacks, which step together.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from tilewise.dtypes import real_type
from tilewise.linalg._batches import kernel
from tilewise.linalg._dense import Dense, Library, adjoint, cost_of
from tilewise.linalg._host import LETTERS

# A step of Newton and Schulz is stretched by at most this. More would take the largest values near
# zero, where they would lose their precision.
_STRETCH = 1.6
# The least singular value that each round brings to 1, as a power of ε. The first suits most.
_ROUNDS = (0.4, 0.85, 0.5)
_MOST_PADDING = 2**29  # multiplications, which take as long as the launches of a stack of its own
_ALIGNMENT = 8  # elements of a row, for cuBLAS's quickest kernels


def polar_svds(library: Library, matrices: Sequence[Dense], vectors: bool) -> list[Any]:
    """``u, s, vh`` of each tall matrix, or None where a check of the accuracy fails."""
    groups = _alike(matrices)
    stacks = [_Stack([matrices[n] for n in group]) for group in groups]
    spectra = iter(
        library.factorise("eigh", [h for each in stacks for h in each.hermitians], vectors)
    )
    found: dict[int, Any] = {}
    for group, stack in zip(groups, stacks, strict=True):
        factors = stack.factors(library, [next(spectra) for _ in group], vectors)
        found.update(zip(group, factors, strict=True))
    return [found[n] for n in range(len(matrices))]


def _alike(matrices: Sequence[Dense]) -> list[list[int]]:
    """The numbers of the matrices, in groups that need little padding."""
    groups: list[list[int]] = []
    height = width = cost = 0
    for number, a in sorted(enumerate(matrices), key=lambda pair: -pair[1].shape[1]):
        height, cost = max(height, len(a)), cost + cost_of(a)
        if not groups or (len(groups[-1]) + 1) * height * width**2 - cost > _MOST_PADDING:
            (height, width), cost = a.shape, cost_of(a)
            groups.append([])
        groups[-1].append(number)
    return groups


class _Stack:
    def __init__(self, matrices: Sequence[Dense]) -> None:
        self._shapes, dtype = np.array([a.shape for a in matrices]), matrices[0].dtype
        height, width = (-(-self._shapes.max(axis=0) // _ALIGNMENT) * _ALIGNMENT).tolist()
        a, info = cupy.zeros((len(matrices), height, width), dtype), np.finfo(dtype)
        for number, matrix in enumerate(matrices):
            a[number, : len(matrix), : matrix.shape[1]] = matrix
        # Powers of two keep the squares in range.
        exponents = np.frexp(abs(a).max(axis=2).max(axis=1).get())[1]
        self._scales = np.ldexp(info.dtype.type(1), exponents.clip(info.minexp, -info.minexp))
        a *= cupy.asarray(1 / self._scales)[:, None, None]
        self._x, converged = _polar_factors(a, self._shapes)
        h = adjoint(self._x) @ a
        gaps, sizes = cupy.stack([_norms(h - adjoint(h)), _norms(h)]).get()
        # Rounding in the steps makes the gap grow with the root of the size.
        self._passed = converged & (gaps <= (32 + 6 * width**0.5) * info.eps * sizes)
        h = (h + adjoint(h)) / 2
        self.hermitians = [h[n, :k, :k] for n, k in enumerate(self._shapes[:, 1].tolist())]

    def factors(self, library: Library, spectra: Sequence[Any], vectors: bool) -> list[Any]:
        (count, _, width), shapes = self._x.shape, self._shapes.tolist()
        w = np.zeros((count, width), self._scales.dtype)
        for row, values in zip(w, library.downloaded([own for own, _ in spectra]), strict=True):
            row[: len(values)] = values
        # The padding stays last.
        order = np.argsort(-abs(w), kind="stable")
        w = np.take_along_axis(w, order, 1)
        s = cupy.asarray(abs(w) * self._scales[:, None])
        found = [(None, s[n, :k], None) for n, (_, k) in enumerate(shapes)]
        if vectors:
            v = cupy.zeros((count, width, width), self._x.dtype)
            for n, (_, own) in enumerate(spectra):
                v[n, : len(own), : len(own)] = own
            v = library.picked(v, order)
            u, vh = self._x @ (v * cupy.asarray(np.copysign(1, w))[:, None]), adjoint(v)
            found = [(u[n, :m, :k], s[n, :k], vh[n, :k, :k]) for n, (m, k) in enumerate(shapes)]
        return [each if passed else None for each, passed in zip(found, self._passed, strict=True)]


def _polar_factors(a: Dense, shapes: Any) -> tuple[Dense, Any]:
    """And whether each is orthonormal."""
    (_, height, width), eps = a.shape, float(np.finfo(a.dtype).eps)
    bounds = cupy.sqrt(_norms(adjoint(a) @ a))  # of the largest singular values
    x = a / cupy.maximum(bounds, eps)[:, None, None]
    # Noise as small as rounding lifts the values that are zero, so that they can grow too.
    parts, amplitude = x.view(real_type(a.dtype)), eps / (height**0.5 + width**0.5)
    shake = kernel("shake.cu", "shake", a.dtype, cupy.cuda.Device().id)
    shake((-(-parts.size // 1024),), (256,), (parts, np.int64(parts.size), np.float64(amplitude)))
    in_rows, in_columns = (
        cupy.asarray(np.arange(length) < shapes[:, [side]], a.dtype)
        for side, length in enumerate((height, width))
    )
    x *= in_rows[:, :, None]
    x *= in_columns[:, None]
    steps = _Steps(x, in_columns)
    for power in _ROUNDS:
        for stretch in _stretches(eps**power, eps):
            steps.take(stretch)
        # From here one more step, which squares the defect, reaches ε.
        if (converged := steps.defects() < eps**0.5).all():
            break
    return steps.take(1.0), converged


class _Steps:
    """``x ← α·x·(3 − α²·xᴴ·x)/2``, by bare calls of cuBLAS, since a step may take microseconds."""

    def __init__(self, x: Dense, ones: Dense) -> None:
        """``ones`` are the diagonals of the identities, which are zero in the padding."""
        (count, _, width), letter = x.shape, LETTERS[x.dtype.char]
        self._x, self._next, self._ones = x, cupy.empty_like(x), ones
        # With a spare row each, the diagonals of all Gram matrices lie at one stride.
        self._grams = cupy.zeros((count, width + 1, width), x.dtype)
        self._handle = cupy.cuda.device.get_cublas_handle()
        self._gemm = getattr(cublas, f"{letter}gemmStridedBatched")
        self._axpy = getattr(cublas, f"{letter}axpy")
        self._scalars = np.array([0, 1, 0, 0], x.dtype)
        self._places = [self._scalars.ctypes.data + n * x.itemsize for n in range(4)]

    def take(self, stretch: float) -> Dense:
        self._set_grams(-0.5 * stretch**3, 1.5 * stretch)
        (count, m, n), (zero, one, *_), plain = self._x.shape, self._places, cublas.CUBLAS_OP_N
        grams, x, out = map(_described, (self._grams, self._x, self._next))
        self._gemm(self._handle, plain, plain, n, m, n, one, *grams, *x, zero, *out, count)
        self._x, self._next = self._next, self._x
        return self._x

    def defects(self) -> Any:
        self._set_grams(1, -1)
        return _norms(self._grams).get()

    def _set_grams(self, factor: float, shift: float) -> None:
        """To ``factor·xᴴ·x + shift``. cuBLAS sees the transposes of these row-major matrices."""
        self._scalars[2:] = factor, shift
        (count, m, n), (zero, _, first, second) = self._x.shape, self._places
        grams, x = _described(self._grams), _described(self._x)
        forms = cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_C
        self._gemm(self._handle, *forms, n, n, m, first, *x, *x, zero, *grams, count)
        self._axpy(self._handle, count * n, second, self._ones.data.ptr, 1, grams[0], n + 1)


def _described(stack: Dense) -> tuple[int, int, int]:
    """Its address, and the elements from one row to the next and from one matrix to the next."""
    _, height, width = stack.shape
    return stack.data.ptr, width, height * width


@cache
def _stretches(least: float, eps: float) -> list[float]:
    """Each takes both ends of the values' range to one place, as Chen and Chow propose."""
    stretches = []
    while 1 - least > eps**0.5 / 256:
        stretches.append(stretch := min(_STRETCH, (3 / (1 + least + least**2)) ** 0.5))
        least = min(y * (3 - y * y) / 2 for y in (stretch * least, stretch))
    return stretches


def _norms(stack: Dense) -> Dense:
    """Row by row, since CuPy gives each sum only one multiprocessor."""
    return cupy.sqrt((abs(stack) ** 2).sum(axis=2).sum(axis=1))
