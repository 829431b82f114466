"""The work on one sector, written once for NumPy and for CuPy.

Wherever a matrix is taken, so is a stack of them along a first axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.side_by_side import Job
from tilewise.dtypes import DType, real_type
from tilewise.errors import InvalidError
from tilewise.structure.rows import Ints

Dense: TypeAlias = Any  # a NumPy or CuPy array
Columns: TypeAlias = slice | Ints  # for a stack, a row of numbers for each matrix

# Past this many elements, a temporary copy of a matrix is worth avoiding.
_LARGE = 2**16


class LinAlgError(InvalidError, np.linalg.LinAlgError):
    """The matrix is singular, indefinite, not Hermitian or not finite, or LAPACK failed on it."""

    code = "LINALG"


class Spectrum(NamedTuple):
    """Rising eigenvalues, and what gives the vectors of some of them."""

    values: Dense
    vectors: Callable[[Columns], Dense]


class WithoutBlas(partial[Any]):
    """A job whose bits do not depend on the threads of BLAS, so that these need not be set."""


def adjoint(a: Dense) -> Dense:
    return (a.conj() if a.dtype.kind == "c" else a).swapaxes(-1, -2)


def diagonal(a: Dense) -> Dense:
    return a.diagonal(0, -2, -1)


def cost_of(a: Dense) -> int:
    """The multiplications of a factorisation, but for a constant."""
    return int(a.size * min(a.shape[-2:]))


class Library(ABC):
    """What a back end's library supplies, and the methods that are built on that."""

    xp: Any  # numpy or cupy
    # A matrix that is this many times as long as it is broad is first reduced by QR.
    elongation: int

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def calling(self, function: str) -> AbstractContextManager[object]:
        """A block of library calls, whose failures become tilewise's errors."""

    @abstractmethod
    def run(self, jobs: Sequence[Job], matrices: Sequence[Dense]) -> list[Any]:
        """The results of the jobs, each of which works on about as much as its matrix."""

    @abstractmethod
    def downloaded(self, arrays: Sequence[Dense]) -> list[Any]:
        """On the host."""

    @abstractmethod
    def chunk(self, elements: int) -> int:
        """How many matrices of a stack, each of so many elements, make one piece of work."""

    @abstractmethod
    def view(self, buffer: Buffer, dtype: DType, shape: Any, offset: int, strides: Any) -> Dense:
        """Part of a buffer; the offset and the strides are in bytes."""

    @abstractmethod
    def copy_boxes(
        self, buffer: Buffer, table: Ints, split: int, matrices: Sequence[Dense], gathers: bool
    ) -> None:
        """Copy the boxes of ``Grid.table`` from a buffer to the matrices of sectors, or back."""

    @abstractmethod
    def eig(self, a: Dense, b: Dense | None, left: bool, right: bool) -> Any:
        """Complex values, and the left and right vectors or None for each."""

    @abstractmethod
    def expm(self, a: Dense) -> Dense: ...

    @abstractmethod
    def triangular(
        self, a: Dense, b: Dense, lower: bool, trans: int = 0, unit: bool = False
    ) -> Dense: ...

    @abstractmethod
    def _takes_whole(self, routine: str, a: Dense) -> bool:
        """Whether ``_whole`` is the way to factorise this."""

    @abstractmethod
    def _whole(self, routine: str, a: Dense, vectors: bool) -> Any:
        """``svd``, ``qr`` or ``eigh`` by a routine that is made for many small matrices."""

    @abstractmethod
    def _svd(self, a: Dense, vectors: bool) -> Any: ...

    @abstractmethod
    def _qr(self, a: Dense) -> Any: ...

    @abstractmethod
    def _eigh(self, a: Dense, vectors: bool) -> Any: ...

    @abstractmethod
    def _cholesky(self, a: Dense) -> Dense:
        """The lower factor, or NumPy's ``LinAlgError``."""

    @abstractmethod
    def _lu(self, a: Dense) -> Callable[[Dense, int], Dense] | None:
        """What solves with ``a`` (0) or with its adjoint (2); None if a pivot is zero."""

    @abstractmethod
    def _panels(self, a: Dense) -> tuple[int, int]:
        """How many rows of a tall matrix are factorised as one panel, and how many at once."""

    def buffer_of(self, values: Dense) -> Buffer:
        """Values that nothing else refers to, in row-major order."""
        buffer = self.backend.allocate(values.nbytes)
        if values.size:
            buffer.memory.view(values.dtype).reshape(values.shape)[...] = values
        return buffer

    def factorise(self, routine: str, matrices: Sequence[Dense], *settings: Any) -> list[Any]:
        """``svd``, ``qr`` or ``eigh`` of each sector."""
        method = getattr(self, routine)
        return self.run([partial(method, a, *settings) for a in matrices], matrices)

    def largest(self, x: Dense) -> float:
        """The greatest magnitude, within a factor of √2; NaN if any element is."""
        # On the host a copy costs fresh pages, and on a card each reduction costs a wait.
        if x.size <= (_LARGE // 16 if self.xp is np else _LARGE):
            return float(abs(x).max()) if x.size else 0.0
        parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
        return float(np.max([abs(float(end)) for p in parts for end in (p.max(), p.min())]))

    def is_surely_finite(self, x: Dense) -> bool:
        """A test that is quicker than ``largest``, if the library has one."""
        return False

    def looped(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A method for single matrices, on each of a stack. Its other arguments are not arrays."""
        found = [
            method(*(x[n] if isinstance(x, self.xp.ndarray) else x for x in arguments))
            for n in range(len(arguments[0]))
        ]

        def stacked(parts: Sequence[Dense]) -> Dense:
            if parts[0] is None:
                return None
            return parts[0][None] if len(parts) == 1 else self.xp.stack(parts)

        if isinstance(found[0], tuple):
            return tuple(map(stacked, zip(*found, strict=True)))
        return stacked(found)

    def picked(self, a: Dense, columns: Columns) -> Dense:
        if isinstance(columns, slice):
            return a[..., columns]
        numbers = self.xp.asarray(columns)
        return a[:, numbers] if a.ndim == 2 else self.xp.take_along_axis(a, numbers[:, None], -1)

    def identity(self, like: Dense, height: int, width: int) -> Dense:
        ones = self.xp.eye(height, width, dtype=like.dtype)
        return self.xp.tile(ones, (len(like), 1, 1)) if like.ndim > 2 else ones

    def svd(self, a: Dense, vectors: bool = True) -> Any:
        """Economic ``u, s, vh``; without ``vectors`` the first and last may be None."""
        height, width = a.shape[-2:]
        if not a.size:
            u, vh = self.qr(a)
            return u, self.xp.zeros(vh.shape[:-1], real_type(a.dtype)), vh
        if self._takes_whole("svd", a):
            return self._whole("svd", a, vectors)
        if a.ndim > 2:
            return self.looped(self.svd, a, vectors)
        if self._is_plain(a):
            return self._svd(a, vectors)
        if height > width:
            return self._by_panels(a, partial(self.svd, vectors=vectors), vectors)
        v, s, u = self.svd(a.T, vectors)
        return (u.T, s, v.T) if vectors else (None, s, None)

    def _is_plain(self, a: Dense) -> bool:
        """Whether it is one matrix, neither empty nor so long that an SVD starts with QR."""
        is_long = a.size > _LARGE and max(a.shape) >= self.elongation * min(a.shape)
        return bool(a.ndim == 2 and a.size and not is_long)

    def qr(self, a: Dense) -> Any:
        """Economic ``q, r``."""
        height, width = a.shape[-2:]
        if not a.size:
            rank = min(height, width)
            return a[..., :rank].copy(), a[..., :rank, :].copy()
        if self._takes_whole("qr", a):
            return self._whole("qr", a, True)
        if a.ndim > 2:
            return self.looped(self.qr, a)
        if a.size > _LARGE and width > 2 * height:
            q, head = self._qr(a[:, :height])
            # In the order of a's own elements, which is likely to be the result's.
            r = (a.T @ q.conj()).T if a.strides[0] < a.strides[1] else adjoint(q) @ a
            r[:, :height] = head
            return q, r
        if a.size > _LARGE and height >= 2 * self._panels(a)[0]:
            return self._by_panels(a, self.qr, True)
        return self._qr(a)

    def eigh(self, a: Dense, vectors: bool = True) -> Any:
        """``w, v`` of a matrix that is exactly Hermitian."""
        if not a.size:
            return self.xp.zeros(a.shape[:-1], real_type(a.dtype)), a.copy()
        if self._takes_whole("eigh", a):
            return self._whole("eigh", a, vectors)
        return self.looped(self._eigh, a, vectors) if a.ndim > 2 else self._eigh(a, vectors)

    def spectra(self, matrices: Sequence[Dense], subset: bool) -> list[Spectrum]:
        """As ``eigh``. For a ``subset``, a library may put off the vectors until they are known."""
        found = self.factorise("eigh", matrices)
        return [Spectrum(w, WithoutBlas(self.picked, v)) for w, v in found]

    def _by_panels(self, a: Dense, core: Callable[[Dense], Any], vectors: bool) -> Any:
        """Factorise a tall matrix through the QR of its panels, and ``core`` of their triangles.

        It needs no memory but the result's, and no count of a workspace can overflow.
        """
        (height, width), (rows, at_once) = a.shape, self._panels(a)
        last = max(height // rows - 1, 0) * rows  # this panel takes the rows that are left over
        pieces = [(lo, hi, rows) for lo, hi in pairwise([*range(0, last, rows * at_once), last])]
        pieces.append((last, height, height - last))
        q, triangles = self.xp.empty_like(a) if vectors else None, []
        for start, stop, length in pieces:
            panels = a[start:stop].reshape(-1, length, width)
            whole = self._takes_whole("qr", panels)
            basis, r = self._whole("qr", panels, True) if whole else self.looped(self._qr, panels)
            triangles.append(r.reshape(-1, width))
            if q is not None:
                q[start:stop] = basis.reshape(-1, width)
        rotation, *others = core(self.xp.concatenate(triangles))
        if q is not None:
            for (start, stop, length), r in zip(pieces, triangles, strict=True):
                turns, rotation = rotation[: len(r)].reshape(-1, width, width), rotation[len(r) :]
                panels = q[start:stop].reshape(-1, length, width)
                q[start:stop] = (panels @ turns).reshape(-1, width)
        return q, *others

    def completed(self, q: Dense, width: int) -> Dense:
        """Orthonormal columns, extended to ``width``."""
        known = q.shape[-1]
        if width <= known:
            return q
        if not known:
            return self.identity(q, q.shape[-2], width)
        # Householder's Q is unitary whatever the rank, so columns of zeros complete the basis.
        padded = self.widened(q, width)
        wider = self.qr(padded)[0]
        wider *= self.xp.arange(width) >= known
        wider += padded
        return wider

    def widened(self, a: Dense, width: int) -> Dense:
        """With columns of zeros up to ``width``."""
        if width <= a.shape[-1]:
            return a
        wider = self.xp.zeros((*a.shape[:-1], width), a.dtype)
        wider[..., : a.shape[-1]] = a
        return wider

    def from_triangle(self, a: Dense, lower: bool) -> Dense:
        """The Hermitian matrix that one triangle of ``a`` stands for."""
        part = self.xp.tril(a, -1) if lower else self.xp.triu(a, 1)
        ones = self.xp.eye(a.shape[-1], dtype=bool)
        return part + adjoint(part) + self.xp.where(ones, a.real, 0)

    def hermitian(
        self, a: Dense, scale: float, name: str, definite: bool = False, conjugate: bool = True
    ) -> Dense:
        """The nearest Hermitian matrix, which is ``a`` itself if it can be; it must be near.

        ``scale`` is the largest magnitude in the whole matrix, or 0 if each sector is a whole one.
        A ``definite`` matrix may be scaled badly, so its small elements count as well.
        """
        mirror = adjoint(a) if conjugate else a.swapaxes(-1, -2)
        if not (a != mirror).any():
            return a
        xp, eps, gap = self.xp, float(np.finfo(a.dtype).eps), abs(a - mirror)
        largest = scale or abs(a).max(axis=(-2, -1), keepdims=True)
        allowed = eps**0.5 * largest
        if definite:
            roots = xp.sqrt(abs(diagonal(a)))
            allowed = (gap > 0) * roots[..., None] * roots[..., None, :] * eps**0.5
            allowed += 256 * eps * largest
        if (gap > allowed).any():
            worst = float((gap * (gap > allowed)).max())
            raise LinAlgError(
                f"{name} is not {'Hermitian' if conjugate else 'symmetric'}: an element differs "
                f"from its mirror image by {worst:.3g}, and the largest is "
                f"{scale or self.largest(a):.3g}"
            )
        return a / 2 + mirror / 2

    def cholesky(self, a: Dense, name: str) -> Dense:
        """The lower factor."""
        if not a.size:
            return a.copy()
        try:
            factor = self._cholesky(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(f"{name} is not positive definite") from None
        # A pivot is what cancellation leaves of a diagonal element; this little is only rounding.
        noise = 4 * a.shape[-1] ** 0.5 * np.finfo(a.dtype).eps
        if not (diagonal(factor).real ** 2 > noise * diagonal(a).real).all():
            raise LinAlgError(f"{name} is not positive definite: it is singular in {a.dtype}")
        return factor

    def solve(self, a: Dense, b: Dense, definite: bool = False) -> Dense:
        """By LU or Cholesky, on ``a`` scaled so that only singularity makes it ill-conditioned."""
        if not a.size:
            return b.copy()
        if a.ndim > 2 and a[0].size > _LARGE // 16:
            return self.looped(self.solve, a, b, definite)
        xp = self.xp
        rows = self.scales(xp.sqrt(abs(diagonal(a))) if definite else abs(a).max(axis=-1))
        scaled = a * rows[..., None]
        columns = rows if definite else self.scales(abs(scaled).max(axis=-2))
        scaled *= columns[..., None, :]
        solver = self._solver(scaled, definite)
        if solver is None or not self._is_regular(scaled, solver):
            raise LinAlgError(f"a is singular in {a.dtype}")
        return solver(b * rows[..., None], 0) * columns[..., None] if b.size else b.copy()

    def _solver(self, a: Dense, definite: bool) -> Callable[[Dense, int], Dense] | None:
        if definite:
            factor = self.cholesky(a, "a")
            if a.ndim == 2:
                return lambda b, _: self.triangular(
                    factor, self.triangular(factor, b, True), True, 2
                )
        if a.ndim == 2:
            return self._lu(a)
        return lambda b, trans: self.xp.linalg.solve(adjoint(a) if trans else a, b)

    def _is_regular(self, a: Dense, solver: Callable[[Dense, int], Dense]) -> bool:
        """One step of inverse iteration finds ‖A⁻¹‖ closely just when it is huge."""
        xp, start = self.xp, np.random.default_rng(0).standard_normal((a.shape[-1], 1))
        probe = xp.zeros((*a.shape[:-1], 1), a.dtype) + xp.asarray(start, a.dtype)
        length = partial(xp.linalg.norm, axis=-2, keepdims=True)
        try:
            for trans in (0, 2):
                probe = solver(probe / length(probe), trans)
        except np.linalg.LinAlgError:
            return False
        condition = abs(a).sum(axis=-2).max(axis=-1) * length(probe)[..., 0, 0]
        return bool((condition * np.finfo(a.dtype).eps < 1).all())

    def scales(self, sizes: Dense) -> Dense:
        """Powers of two near ``1 / sizes``, which scale without rounding."""
        exponents = self.xp.maximum(self.xp.frexp(sizes)[1], np.finfo(sizes.dtype).minexp)
        return self.xp.ldexp(self.xp.ones_like(sizes), -exponents).astype(sizes.dtype)
