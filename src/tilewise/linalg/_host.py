"""LAPACK: SciPy's routines for a single matrix, and NumPy's loops for a stack of small ones.

The singular and eigenvectors of a small matrix come from ``compute.cpu.spectral``.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from tilewise.compute.backend import Buffer
from tilewise.compute.cpu.contract.blas import _thread_count, _ThreadCount, find_blas
from tilewise.compute.cpu.spectral import kernels as spectral
from tilewise.compute.host import address_of
from tilewise.compute.side_by_side import Job, in_turn, side_by_side
from tilewise.dtypes import DType
from tilewise.errors import TooLargeError
from tilewise.linalg import _native
from tilewise.linalg._dense import (
    Columns,
    Dense,
    Library,
    LinAlgError,
    Spectrum,
    WithoutBlas,
    cost_of,
)
from tilewise.runtime.options import current
from tilewise.structure.rows import Ints

# The elements of a matrix: up to which no BLAS starts threads, and a call of SciPy's costs as much
# as the work; from which LAPACK's threads gain anything; and from which they all find work.
_SMALL, _THREADED, _HUGE = 2**10, 2**17, 2**22
_PANEL = 2**17  # elements, which stay in a core's cache
_COST_OF_A_WORKER = 2**18  # about what it takes to wake one
_LEAST_FOR_A_SUBSET = 96  # rows, under which all eigenvectors come as quickly as a few
LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}  # with which the names of routines begin


class Host(Library):
    xp = np
    elongation = 16

    def calling(self, function: str) -> "_Calling":
        return _Calling(function)

    def run(self, jobs: Sequence[Job], matrices: Sequence[Dense]) -> list[Any]:
        """A sector that outweighs the rest has all threads. The others have one each."""
        if len(jobs) == 1 and (matrices[0].size <= _SMALL or type(jobs[0]) is WithoutBlas):
            return in_turn(jobs)
        sizes = [a.shape[-2] * a.shape[-1] for a in matrices]
        threads, largest = current().threads, max(sizes, default=0)
        costs = list(map(cost_of, matrices)) if threads > 1 and len(jobs) > 1 else [0] * len(jobs)
        is_plain = largest <= _SMALL or all(type(job) is WithoutBlas for job in jobs)
        if is_plain and sum(costs) < 2 * _COST_OF_A_WORKER:
            return in_turn(jobs)
        order, half = sorted(range(len(jobs)), key=lambda n: -costs[n]), sum(costs) / 2
        is_alone = [
            n >= (_THREADED if c >= half else _HUGE) for n, c in zip(sizes, costs, strict=True)
        ]
        alone, shared = [n for n in order if is_alone[n]], [n for n in order if not is_alone[n]]
        results: dict[int, Any] = {}
        if alone:
            with blas_threads(threads):
                results.update(zip(alone, in_turn([jobs[n] for n in alone]), strict=True))
        if shared:
            workers = min(threads, sum(costs[n] for n in shared) // _COST_OF_A_WORKER)
            chosen = [jobs[n] for n in shared]
            with blas_threads(1):
                found = (
                    side_by_side(chosen, workers, nullcontext) if workers > 1 else in_turn(chosen)
                )
            results.update(zip(shared, found, strict=True))
        return [results[n] for n in range(len(jobs))]

    def factorise(self, routine: str, matrices: Sequence[Dense], *settings: Any) -> list[Any]:
        if routine == "qr" or not all(settings) or not _are_small(matrices):
            return super().factorise(routine, matrices, *settings)
        return self.run([WithoutBlas(self._small, routine, a) for a in matrices], matrices)

    def _small(self, routine: str, a: Dense) -> Any:
        if found := getattr(spectral, routine)(a):
            return found
        with blas_threads(1):
            return getattr(self, routine)(a)

    def downloaded(self, arrays: Sequence[Dense]) -> list[Any]:
        return list(arrays)

    def is_surely_finite(self, x: Dense) -> bool:
        return x.size <= _SMALL * 8 and _has_finite_norm(x)

    def chunk(self, elements: int) -> int:
        return _PANEL // max(4 * elements, 1) if elements <= _SMALL else 1

    def view(self, buffer: Buffer, dtype: DType, shape: Any, offset: int, strides: Any) -> Dense:
        return np.ndarray(shape, dtype, buffer.memory, offset, strides)

    def buffer_of(self, values: Dense) -> Buffer:
        """A large result keeps the memory that it was made in, unless it is only part of that."""
        if values.size >= _HUGE and values.flags.c_contiguous:
            base = values if values.base is None else values.base
            if base.nbytes <= values.nbytes:
                return Buffer(values.reshape(-1).view(np.uint8), address_of(values), values.nbytes)
        buffer = self.backend.allocate(values.nbytes)
        np.ndarray(values.shape, values.dtype, buffer.memory)[...] = values
        return buffer

    def copy_boxes(
        self, buffer: Buffer, table: Ints, split: int, matrices: Sequence[Dense], gathers: bool
    ) -> None:
        places = np.array(
            [n for a in matrices for n in (address_of(a) - buffer.address, *a.strides)]
        )
        rank, words = (table.shape[1] - _native.EXTENTS) // 2, matrices[0].itemsize // 4
        memory = buffer.memory.view(np.int32)
        _native.copy_boxes(memory, table, places, len(table), rank, split, words, int(gathers))

    def spectra(self, matrices: Sequence[Dense], subset: bool) -> list[Spectrum]:
        if not subset or _are_small(matrices):
            return super().spectra(matrices, subset)
        return self.run([partial(self._spectrum, a) for a in matrices], matrices)

    def eig(self, a: Dense, b: Dense | None, left: bool, right: bool) -> Any:
        kind = np.result_type(a.dtype, np.complex64)
        if not a.size:
            return np.zeros(a.shape[:-1], kind), a.copy(), a.copy()
        if b is None and not left and self._takes_whole("eig", a):
            w, v = np.linalg.eig(a) if right else (np.linalg.eigvals(a), None)
            return w.astype(kind), None, v
        if a.ndim > 2:
            return self.looped(self.eig, a, b, left, right)
        # SciPy's geev returns the values of its own rescaled matrix if the elements are extreme.
        scale = self.scales(abs(a).max())
        found = scipy.linalg.eig(a * scale, b, left, right, check_finite=False)
        w, *vectors = found if left or right else [found]
        w.real /= scale
        w.imag /= scale
        return w.astype(kind), vectors[0] if left else None, vectors[-1] if right else None

    def expm(self, a: Dense) -> Dense:
        return scipy.linalg.expm(a) if a.size else a.copy()

    def triangular(
        self, a: Dense, b: Dense, lower: bool, trans: int = 0, unit: bool = False
    ) -> Dense:
        if not b.size:
            return b.copy()
        if a.ndim > 2:
            return self.looped(self.triangular, a, b, lower, trans, unit)
        return _call("trtrs", a, b, lower, trans, unit)[0]

    def _takes_whole(self, routine: str, a: Dense) -> bool:
        return bool(a.ndim > 2 and a.shape[-2] * a.shape[-1] <= _SMALL)

    def _whole(self, routine: str, a: Dense, vectors: bool) -> Any:
        if routine == "qr":
            return np.linalg.qr(a)
        if routine == "eigh":
            return np.linalg.eigh(a) if vectors else (np.linalg.eigvalsh(a), None)
        try:
            return np.linalg.svd(a, False) if vectors else (None, np.linalg.svdvals(a), None)
        except np.linalg.LinAlgError:
            return self.looped(self._svd, a, vectors)

    def _svd(self, a: Dense, vectors: bool) -> Any:
        if vectors and (found := spectral.svd(a)):
            return found
        # SciPy counts a second, real workspace in 32 bits too.
        if vectors and a.dtype.kind == "c" and 5 * a.size + 8 * len(a) >= 2**31:
            raise TooLargeError(f"LAPACK cannot count the workspace of a complex svd of {a.shape}")
        try:
            u, s, vh = _call("gesdd", a, vectors, 0, _workspace("gesdd", a.dtype, a.shape, vectors))
        except np.linalg.LinAlgError:
            # Divide and conquer fails on rare matrices, which the slower QR iteration takes.
            u, s, vh = _call("gesvd", a, vectors, 0, _workspace("gesvd", a.dtype, a.shape, vectors))
        return (u, s, vh) if vectors else (None, s, None)

    def _qr(self, a: Dense) -> Any:
        return _qr(a)

    def _eigh(self, a: Dense, vectors: bool) -> Any:
        if vectors and (found := spectral.eigh(a)):
            return found
        # Unlike SciPy's, NumPy's lets other threads run. But it works in double precision only.
        if a.size > _SMALL and a.dtype.char in "dD":
            return self._whole("eigh", a, vectors)
        w, v = _call("syevd", a, vectors, True)
        return w, v if vectors else None

    def _spectrum(self, a: Dense) -> Spectrum:
        """The values come from the tridiagonal form, which takes under half of the whole time."""
        if a.ndim > 2 or len(a) < _LEAST_FOR_A_SUBSET:
            w, v = self.eigh(a)
            return Spectrum(w, partial(self.picked, v))
        size, scale = len(a), self.scales(abs(a).max())
        reflectors, middle, beside, tau = _call("sytrd", a * scale, True, _BLOCK * size)
        tridiagonal = partial(scipy.linalg.eigh_tridiagonal, middle, beside, check_finite=False)

        def vectors(columns: Columns) -> Dense:
            chosen = np.arange(size)[columns]
            if not len(chosen):
                return a[:, :0].copy()
            # Inverse iteration is quickest for a few, but orthogonalises a cluster one by one.
            if chosen[-1] - chosen[0] < size // 8:
                span = tridiagonal(select="i", select_range=(chosen[0], chosen[-1]))[1]
                v = span[:, chosen - chosen[0]].astype(a.dtype)
            else:
                v = tridiagonal()[1][:, chosen].astype(a.dtype)
            room = _BLOCK * (len(chosen) + 2 * _BLOCK)
            v[1:] = _call("ormqr", "L", "N", reflectors[1:, :-1], tau, v[1:], room, like=a)[0]
            return v

        return Spectrum(tridiagonal(True, lapack_driver="sterf") / scale, vectors)

    def _cholesky(self, a: Dense) -> Dense:
        if self._takes_whole("cholesky", a):
            return np.linalg.cholesky(a)
        return self.looped(self._cholesky, a) if a.ndim > 2 else _call("potrf", a, True)[0]

    def _lu(self, a: Dense) -> Callable[[Dense, int], Dense] | None:
        try:
            factors = _call("getrf", a)
        except np.linalg.LinAlgError:
            return None
        return lambda b, trans: _call("getrs", *factors, b, trans)[0]

    def _panels(self, a: Dense) -> tuple[int, int]:
        return max(_PANEL // a.shape[1], 16 * a.shape[1]), 1


class _Calling:
    """Overflow is found in the results, so NumPy need not warn of it."""

    def __init__(self, function: str) -> None:
        self._function, self._quiet = function, np.errstate(all="ignore")

    def __enter__(self) -> None:
        self._quiet.__enter__()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self._quiet.__exit__(kind, error, trace)
        if isinstance(error, np.linalg.LinAlgError) and not isinstance(error, LinAlgError):
            raise LinAlgError(f"{self._function} failed: {error}") from error


_BLOCK = 64  # no LAPACK's blocks have more columns
_SMALL_BELOW = np.tri(_BLOCK, _BLOCK, -1, bool)


def small_qr(a: Dense) -> Any:
    """None if the matrix needs more care: with the BLAS's threads, or with extreme elements."""
    return _qr(a) if a.size <= _SMALL and _has_finite_norm(a) else None


def _qr(a: Dense) -> Any:
    rank, room = min(a.shape), _BLOCK * a.shape[1]
    reflectors, tau, _ = _call("geqrf", a, room)
    r = reflectors[:rank].copy()
    np.putmask(r, _below(*r.shape), 0)
    return _call("orgqr", reflectors[:, :rank], tau, room, True)[0], r


def _has_finite_norm(x: Dense) -> bool:
    return math.isfinite(np.vdot(flat := x.ravel("K"), flat).real)


def _call(name: str, *arguments: Any, like: Dense = None) -> Any:
    """A routine's results, less its status, which must be success."""
    *results, status = _routine(name, (arguments[0] if like is None else like).dtype)(*arguments)
    if status:
        check_status(name, status)
    return results


def check_status(name: str, status: int) -> None:
    if status > 0:
        raise np.linalg.LinAlgError(f"the routine {name} ended with status {status}")
    if status < 0:
        raise LinAlgError(f"the routine {name} refused its argument {-status}")


def name_for(name: str, dtype: DType) -> str:
    """Complex routines are unitary and Hermitian where real ones are orthogonal and symmetric."""
    family = {"or": "un", "sy": "he"}.get(name[:2]) if dtype.kind == "c" else None
    return name if family is None else family + name[2:]


@cache
def _routine(name: str, dtype: DType) -> Any:
    return scipy.linalg.get_lapack_funcs(name_for(name, dtype), dtype=dtype)


@lru_cache(maxsize=4096)
def _workspace(name: str, dtype: DType, shape: tuple[int, int], vectors: bool) -> int:
    # Single precision may have rounded the count down.
    count = int(_routine(f"{name}_lwork", dtype)(*shape, vectors, 0)[0].real * (1 + 2**-22)) + 1
    if not 0 < count < 2**31:
        raise TooLargeError(f"LAPACK cannot count the workspace of {name} for shape {shape}")
    return count


def _are_small(matrices: Sequence[Dense]) -> bool:
    return all(type(a) is np.ndarray and spectral.suits(a) for a in matrices)


def _below(height: int, width: int) -> Any:
    """Marks the elements under the diagonal."""
    return _SMALL_BELOW[:height, :width] if width <= _BLOCK else np.tri(height, width, -1, bool)


@contextmanager
def blas_threads(threads: int) -> Iterator[None]:
    with ExitStack() as stack:
        for count, controller in _controllers():
            stack.enter_context(count.set_to(controller, threads))
        yield


@cache
def _controllers() -> list[tuple[_ThreadCount, Any]]:
    """NumPy's BLAS, whose threads the contraction kernels set too, and SciPy's if it is another."""
    numpys = (blas := find_blas()) and blas.controller
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    others = [each for each in found if not numpys or each.filepath != numpys.filepath]
    return [(_thread_count, numpys), *((_ThreadCount(), each) for each in others)]
