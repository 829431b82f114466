"""A card's library: cuSOLVER through CuPy, and kernels and iterations of our own that beat it."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import cupy
import cupyx
import cupyx.cusolver
import cupyx.scipy.linalg
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver

from tilewise.compute.backend import Buffer
from tilewise.compute.selection import get_backend
from tilewise.compute.side_by_side import Job, in_turn, side_by_side
from tilewise.dtypes import DType
from tilewise.errors import DeviceError
from tilewise.linalg import _batches, _native
from tilewise.linalg._dense import Dense, Library, cost_of
from tilewise.linalg._host import LETTERS, Host, check_status
from tilewise.linalg._pade import pade_expm
from tilewise.linalg._polar import polar_svds
from tilewise.structure.rows import Ints

_STREAMS = 8
_COST_OF_A_STREAM = 2**18
_FILLS_THE_CARD = 2**24  # elements
# Under this many rows, the host is quicker at an exponential or at general eigenvectors.
_LEAST_ON_CARD = 128
# Up to so many elements, it also solves a system before the card has scaled and checked it.
_MOST_FOR_HOST = 128**2
# cuSOLVER's counts of workspace overflow for matrices with very many rows.
_PANEL_ROWS = 2**15
_SMALL_PANEL, _SMALL_PANELS = 2**12, 2**12  # elements of one, and how many make a launch


class Card(Library):
    xp = cupy
    elongation = 4

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._calls, self._host = backend.library_calls, Host(get_backend("cpu"))
        # Our own kernels and iterations are written for NVIDIA's cards.
        self._is_tuned = backend.device.startswith("cuda")
        self._shared_bytes = backend.card.shared_per_block if self._is_tuned else 0
        self._thread = threading.local()

    @contextmanager
    def calling(self, function: str) -> Iterator[None]:
        try:
            with self._host.calling(function), self._entered():
                yield
        except (cublas.CUBLASError, cusolver.CUSOLVERError) as error:
            raise DeviceError(f"{function} failed on {self.backend.device}: {error}") from error

    @contextmanager
    def _entered(self) -> Iterator[None]:
        # Unless asked, CuPy does not read cuSOLVER's status, and returns rubbish.
        with self._calls(), cupyx.errstate(linalg="raise"):
            yield

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        with self._entered():
            if not hasattr(self._thread, "stream"):
                self._thread.stream = cupy.cuda.Stream(non_blocking=True)
            try:
                with self._thread.stream:
                    yield
            finally:
                self._thread.stream.synchronize()

    def run(self, jobs: Sequence[Job], matrices: Sequence[Dense]) -> list[Any]:
        """cuSOLVER waits for the card within its calls, so each stream has a thread."""
        costs = [cost_of(a) if a.size < _FILLS_THE_CARD else 0 for a in matrices]
        shared = [n for n, cost in enumerate(costs) if cost >= _COST_OF_A_STREAM]
        if len(shared) < 2:
            return in_turn(jobs)
        shared.sort(key=lambda n: -costs[n])
        # Then nothing that the streams read or reuse is still in use.
        cupy.cuda.Stream.null.synchronize()
        found = side_by_side([jobs[n] for n in shared], _STREAMS, self._on_own_stream)
        results = dict(zip(shared, found, strict=True))
        return [results[n] if n in results else in_turn([job])[0] for n, job in enumerate(jobs)]

    def factorise(self, routine: str, matrices: Sequence[Dense], *settings: Any) -> list[Any]:
        """The small sectors are one job. Those of middling size share the steps of an SVD."""
        small = [n for n, a in enumerate(matrices) if self._takes_whole(routine, a)]
        found: dict[int, Any] = dict.fromkeys(small)
        if routine == "svd":
            # A stack of such matrices comes one matrix at a time.
            single = [a[0] if a.ndim > 2 and len(a) == 1 else a for a in matrices]
            middling = [n for n, a in enumerate(single) if n not in found and self._is_plain(a)]
            svds = self._svds([single[n] for n in middling], *settings)
            for n, factors in zip(middling, svds, strict=True):
                stacked = [part if part is None else part[None] for part in factors]
                found[n] = factors if single[n] is matrices[n] else stacked
        others = [n for n in range(len(matrices)) if n not in found]
        jobs: list[Job] = [partial(getattr(self, routine), matrices[n], *settings) for n in others]
        sizes = [matrices[n] for n in others]
        if small:
            batch = [matrices[n] for n in small]
            jobs.append(partial(_batches.at_once, routine, batch, self._shared_bytes))
            sizes.append(max(matrices, key=cost_of))
        results = self.run(jobs, sizes)
        found.update(zip(small, results.pop() if small else (), strict=True))
        found.update(zip(others, results, strict=True))
        return [found[n] for n in range(len(matrices))]

    def downloaded(self, arrays: Sequence[Dense]) -> list[Any]:
        if len(arrays) < 2:
            return [x.get() for x in arrays]
        flat = cupy.concatenate([x.ravel() for x in arrays]).get()
        ends = accumulate(x.size for x in arrays)
        return [
            flat[end - x.size : end].reshape(x.shape) for x, end in zip(arrays, ends, strict=True)
        ]

    def chunk(self, elements: int) -> int:
        return 2**26 // max(elements, 1) if elements <= 64 * 64 else 1

    def view(self, buffer: Buffer, dtype: DType, shape: Any, offset: int, strides: Any) -> Dense:
        return cupy.ndarray(shape, dtype, buffer.memory.data + offset, strides)

    def copy_boxes(
        self, buffer: Buffer, table: Ints, split: int, matrices: Sequence[Dense], gathers: bool
    ) -> None:
        places = [number for a in matrices for number in (a.data.ptr, *a.strides)]
        tables = cupy.asarray(np.concatenate([table.ravel(), places]))
        rank, last = (table.shape[1] - _native.EXTENTS) // 2, table[-1].tolist()
        elements = last[_native.FIRST] + math.prod(last[_native.EXTENTS :][:rank])
        counts = *map(np.int64, (len(table), elements)), *map(np.int32, (rank, split, gathers))
        copy = _batches.kernel(
            "copy_boxes.cu", "copy_boxes", matrices[0].dtype, cupy.cuda.Device().id
        )
        copy((min(-(-elements // 256), 2**16),), (256,), (buffer.memory, tables, *counts))

    def eig(self, a: Dense, b: Dense | None, left: bool, right: bool) -> Any:
        """cuSOLVER has neither pairs of matrices nor left vectors."""
        is_plain = b is None and not left and a.size and a.shape[-1] >= 4 * _LEAST_ON_CARD
        if not (is_plain and self._is_tuned and cupyx.cusolver.check_availability("geev")):
            found = self._host.eig(a.get(), None if b is None else b.get(), left, right)
            return tuple(None if part is None else cupy.asarray(part) for part in found)
        if a.ndim > 2:
            return self.looped(self.eig, a, b, left, right)
        a, scale = self._near_one(a)
        if not right:
            return cupy.linalg.eigvals(a) * scale, None, None
        w, v = cupy.linalg.eig(a)
        is_real = a.dtype.kind != "c" and not w.imag.any()
        return w * scale, None, v.real if is_real else v

    def expm(self, a: Dense) -> Dense:
        if a.shape[-1] < _LEAST_ON_CARD or not a.size:
            return cupy.asarray(self._host.expm(a.get()))
        return self.looped(pade_expm, a) if a.ndim > 2 else pade_expm(a)

    def solve(self, a: Dense, b: Dense, definite: bool = False) -> Dense:
        if max(a.size, b.size) > _MOST_FOR_HOST:
            return super().solve(a, b, definite)
        return cupy.asarray(self._host.solve(a.get(), b.get(), definite))

    def cholesky(self, a: Dense, name: str) -> Dense:
        if a.size > _MOST_FOR_HOST:
            return super().cholesky(a, name)
        return cupy.asarray(self._host.cholesky(a.get(), name))

    def triangular(
        self, a: Dense, b: Dense, lower: bool, trans: int = 0, unit: bool = False
    ) -> Dense:
        if not b.size:
            return b.copy()
        return cupyx.scipy.linalg.solve_triangular(a, b, trans, lower, unit)

    def _takes_whole(self, routine: str, a: Dense) -> bool:
        return _batches.fits(routine, a, self._shared_bytes)

    def _whole(self, routine: str, a: Dense, vectors: bool) -> Any:
        return _batches.at_once(routine, [a], self._shared_bytes)[0]

    def _svd(self, a: Dense, vectors: bool) -> Any:
        return self._svds([a], vectors)[0]

    def _svds(self, matrices: Sequence[Dense], vectors: bool = True) -> list[Any]:
        tall = [a.T if len(a) < a.shape[1] else a for a in matrices]
        polar = polar_svds(self, tall, vectors) if self._is_tuned and tall else [None] * len(tall)
        found = []
        for given, a, factors in zip(matrices, tall, polar, strict=True):
            # The QR iteration is several times slower, but needs no check.
            u, s, vh = factors or self._by_qr_iteration(a)
            found.append((vh.T, s, u.T) if vectors and a is not given else (u, s, vh))
        return found

    def _by_qr_iteration(self, a: Dense) -> Any:
        a, scale = self._near_one(a)
        u, s, vh = cupy.linalg.svd(a, False)
        return u, s * scale, vh

    def _qr(self, a: Dense) -> Any:
        a, scale = self._near_one(a)
        q, r = cupy.linalg.qr(a)
        return q, r * scale

    def _eigh(self, a: Dense, vectors: bool) -> Any:
        a, scale = self._near_one(a)
        w, v = cupy.linalg.eigh(a) if vectors else (cupy.linalg.eigvalsh(a), None)
        return w * scale, v

    def _cholesky(self, a: Dense) -> Dense:
        return cupy.linalg.cholesky(a)

    def _lu(self, a: Dense) -> Callable[[Dense, int], Dense] | None:
        """cuSOLVER's own routine, since CuPy's wrapper only warns of its status."""
        lu, n, handle = a.copy(order="F"), len(a), cupy.cuda.device.get_cusolver_handle()
        name, pivots = f"{LETTERS[a.dtype.char]}getrf", cupy.empty(len(a) + 1, np.int32)
        room = getattr(cusolver, f"{name}_bufferSize")(handle, n, n, lu.data.ptr, n)
        work, status = cupy.empty(room, a.dtype), pivots[n:]
        getattr(cusolver, name)(
            handle, n, n, lu.data.ptr, n, work.data.ptr, pivots.data.ptr, status.data.ptr
        )
        check_status(name, min(code := status.item(), 0))
        factors = lu, pivots[:n] - 1
        return None if code else partial(cupyx.scipy.linalg.lu_solve, factors, check_finite=False)

    def _panels(self, a: Dense) -> tuple[int, int]:
        width = a.shape[1]
        if 16 * width**2 <= _SMALL_PANEL and self._shared_bytes > 2 * _SMALL_PANEL * a.itemsize:
            return _SMALL_PANEL // width, _SMALL_PANELS
        return max(_PANEL_ROWS, 16 * width), 1

    def _near_one(self, a: Dense) -> tuple[Dense, float]:
        """A multiple of ``a`` whose squares stay in range, and the factor that undoes it."""
        limit = -np.finfo(a.dtype).minexp
        exponent = max(-limit, min(limit, math.frexp(self.largest(a))[1]))
        return (a, 1.0) if abs(exponent) < 8 else (a * 2.0**-exponent, 2.0**exponent)
