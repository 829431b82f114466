"""ScaLAPACK's routines for shared sectors. The other sectors go to LAPACK."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from tilewise.comm.communicator import Communicator
from tilewise.compute.backend import Backend
from tilewise.compute.side_by_side import Job
from tilewise.dtypes import real_type
from tilewise.linalg._blacs import INFO, Build, Cycle, Workspace
from tilewise.linalg._dense import Columns, Dense, Spectrum, adjoint
from tilewise.linalg._host import Host, blas_threads
from tilewise.linalg._shared import Deal, Shared
from tilewise.runtime.options import current


class Scalapack(Host):
    def __init__(self, backend: Backend, comm: Communicator, build: Build) -> None:
        super().__init__(backend)
        self.comm, self._build = comm, build

    def run(self, jobs: Sequence[Job], matrices: Sequence[Dense]) -> list[Any]:
        """Each rank's own sectors, and then the shared ones, in turn on all ranks."""
        own = [n for n, a in enumerate(matrices) if not isinstance(a, Shared)]
        with self.comm.together("the sectors of single ranks"):
            found = super().run([jobs[n] for n in own], [matrices[n] for n in own])
        results, threads = dict(zip(own, found, strict=True)), current().threads
        with self.comm.lock, blas_threads(threads), self._build.blas.limit(limits=threads):
            return [results[n] if n in results else job() for n, job in enumerate(jobs)]

    def largest(self, x: Dense) -> float:
        return float(abs(x).max()) if isinstance(x, Shared) else super().largest(x)

    def picked(self, a: Dense, columns: Columns) -> Dense:
        if not isinstance(a, Shared):
            return super().picked(a, columns)
        chosen = np.arange(a.shape[1])[columns]
        return a if np.array_equal(chosen, np.arange(a.shape[1])) else a.take(chosen, 1)

    def identity(self, like: Dense, height: int, width: int) -> Dense:
        if not isinstance(like, Shared):
            return super().identity(like, height, width)
        zeros = self._cycle((height, width)).zeros((height, width), like.dtype)
        return (zeros + 1).where(np.equal)

    def widened(self, a: Dense, width: int) -> Dense:
        if not isinstance(a, Shared) or width <= a.shape[1]:
            return super().widened(a, width)
        return self._cycle(shape := (a.shape[0], width)).of(replace(a, shape=shape))

    def from_triangle(self, a: Dense, lower: bool) -> Dense:
        if not isinstance(a, Shared):
            return super().from_triangle(a, lower)
        part, middle = a.where(np.greater if lower else np.less), a.where(np.equal)
        return part + adjoint(part) + (middle / 2 + middle.conj() / 2)

    def product(self, a: Shared, b: Shared) -> Shared:
        cycle = self._cycle(shape := (a.shape[0], b.shape[1]))
        c, (zero, one) = cycle.zeros(shape, a.dtype), np.arange(2, dtype=a.dtype)[:, None]
        cycle.call("gemm", "N", "N", *shape, a.shape[1], one, cycle.of(a), cycle.of(b), zero, c)
        return c

    def triangular(
        self, a: Dense, b: Dense, lower: bool, trans: int = 0, unit: bool = False
    ) -> Dense:
        if not isinstance(a, Shared):
            return super().triangular(a, b, lower, trans, unit)
        cycle, forms = self._cycle(a.shape), ("UL"[lower], "NTC"[trans], "NU"[unit])
        x = cycle.of(b)
        cycle.call("trsm", "L", *forms, *x.shape, np.ones(1, a.dtype), cycle.of(a), x)
        return x if isinstance(b, Shared) else self._whole_of(x)

    def svd(self, a: Dense, vectors: bool = True) -> Any:
        if not isinstance(a, Shared):
            return super().svd(a, vectors)
        height, width = a.shape
        if height < width:
            v, s, u = self.svd(a.swapaxes(), vectors)
            return (u.swapaxes(), s, v.swapaxes()) if vectors else (None, s, None)
        if height >= 2 * width:
            q, r = self.qr(a)
            u, s, vh = self.svd(r, vectors)
            return q @ u if vectors else None, s, vh
        cycle, real, scale = self._cycle(a.shape), real_type(a.dtype), self._near_one(a)
        # A rank that holds no vectors would find the values by another method, which is an error.
        if width < self.comm.size:
            u, s, vh = self.comm.gather(super().svd(self._whole_of(a)))[0]
            return cycle.of(u), s, cycle.of(vh)
        u, vh = (cycle.zeros(shape, a.dtype) for shape in (a.shape, (width, width)))
        s, wanted = np.empty(width, real), "NV"[vectors]
        spare = [np.empty(1 + 4 * height, real)] * (a.dtype.kind == "c")
        arguments = *a.shape, cycle.of(a * scale), s, u, vh, Workspace(a.dtype), *spare
        cycle.call("gesvd", wanted, wanted, *arguments, INFO)
        return (u, s / scale, vh) if vectors else (None, s / scale, None)

    def qr(self, a: Dense) -> Any:
        if not isinstance(a, Shared):
            return super().qr(a)
        cycle, rank, scale = self._cycle(a.shape), min(a.shape), self._near_one(a)
        q, tau, work = cycle.of(a * scale), np.zeros(rank, a.dtype), Workspace(a.dtype)
        cycle.call("geqrf", *a.shape, q, tau, work, INFO)
        r = q.take(np.arange(rank), 0).where(np.less_equal) / scale
        cycle.call("orgqr", a.shape[0], rank, rank, q, tau, work, INFO)
        return self.picked(q, slice(rank)), r

    def eigh(self, a: Dense, vectors: bool = True) -> Any:
        if not isinstance(a, Shared):
            return super().eigh(a, vectors)
        w, of_columns = self._spectrum(a, vectors)
        return w, of_columns(slice(None)) if vectors else None

    def _spectrum(self, a: Dense, vectors: bool = True) -> Spectrum:
        """The steps of ``pdsyevd``, but that only the vectors that are kept are turned back."""
        if not isinstance(a, Shared):
            return super()._spectrum(a)
        cycle, size, real = self._cycle(a.shape), a.shape[0], real_type(a.dtype)
        scale, work = self._near_one(a), Workspace(a.dtype)
        reflectors, tau = cycle.of(a * scale), np.zeros(size, a.dtype)
        arguments = "L", size, reflectors, np.zeros(size, real), np.zeros(size, real), tau, work
        if cycle.suits_tailored_reduction(reflectors):
            cycle.call("syntrd", *arguments, *[Workspace(real)] * (a.dtype.kind == "c"), INFO)
        else:
            cycle.call("sytrd", *arguments, INFO)
        w, beside = reflectors.diagonal().real.copy(), np.zeros(size, real)
        beside[:-1] = reflectors.diagonal(-1).real
        z = cycle.zeros(a.shape, real)
        if vectors:
            cycle.call(
                "stedc",
                "I",
                size,
                w,
                beside,
                z,
                Workspace(real),
                Workspace(np.dtype(np.int32)),
                INFO,
            )
        else:
            w = scipy.linalg.eigvalsh_tridiagonal(w, beside[:-1], lapack_driver="sterf")

        def turned_back(columns: Columns) -> Shared:
            v = cycle.of(self.picked(z, columns) + np.zeros((), a.dtype))
            cycle.call("ormtr", "L", "L", "N", *v.shape, reflectors, tau, v, work, INFO)
            return v

        return Spectrum(w / scale, turned_back)

    def _cholesky(self, a: Dense) -> Dense:
        if not isinstance(a, Shared):
            return super()._cholesky(a)
        cycle = self._cycle(a.shape)
        cycle.call("potrf", "L", a.shape[0], factor := cycle.of(a), INFO)
        return factor.where(np.greater_equal)

    def _lu(self, a: Dense) -> Callable[[Dense, int], Dense] | None:
        if not isinstance(a, Shared):
            return super()._lu(a)
        cycle = self._cycle(a.shape)
        factors, pivots = cycle.of(a), np.zeros(a.shape[0] + cycle.block, np.int32)
        try:
            cycle.call("getrf", *a.shape, factors, pivots, INFO)
        except np.linalg.LinAlgError:
            return None

        def solve(b: Dense, trans: int) -> Dense:
            cycle.call("getrs", "NTC"[trans], *b.shape, factors, pivots, x := cycle.of(b), INFO)
            return x if isinstance(b, Shared) else self._whole_of(x)

        return solve

    def _is_regular(self, a: Dense, solver: Callable[[Dense, int], Dense]) -> bool:
        verdict = super()._is_regular(a, solver)
        return self.comm.gather(verdict)[0] if isinstance(a, Shared) else verdict

    def _cycle(self, shape: tuple[int, int]) -> Cycle:
        return Cycle(self, self._build, shape)

    def _near_one(self, a: Shared) -> Any:
        """A power of two that keeps the squares of the elements in range."""
        return self.scales(abs(a).max())

    def _whole_of(self, x: Shared) -> Dense:
        """On every rank."""
        return x.dealt(Deal(*([np.arange(n)] * self.comm.size for n in x.shape))).local
