"""The work on one sector, written once for NumPy with SciPy and for CuPy."""

import warnings
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewise.errors import InvalidError
from tilewise.structure.rows import Ints

Dense: TypeAlias = Any  # a NumPy or CuPy array


class LinAlgError(InvalidError, np.linalg.LinAlgError):
    """The matrix is singular, indefinite, not Hermitian or not finite, or LAPACK failed on it."""

    code = "LINALG"


@dataclass(frozen=True)
class Library:
    xp: Any  # numpy or cupy
    linalg: Any  # scipy.linalg or cupyx.scipy.linalg

    def on_host(self, x: Dense) -> Any:
        return x if self.xp is np else x.get()

    def largest(self, x: Dense) -> float:
        """The greatest magnitude, which is NaN if any is."""
        return float(self.xp.abs(x).max()) if x.size else 0.0

    def svd(self, a: Dense, vectors: bool) -> Any:
        if self.xp is not np:
            return self.xp.linalg.svd(a, full_matrices=False, compute_uv=vectors)
        try:
            return self.linalg.svd(a, False, vectors, check_finite=False)
        except np.linalg.LinAlgError:
            # Divide and conquer fails on rare matrices, which the slower QR iteration takes.
            return self.linalg.svd(a, False, vectors, check_finite=False, lapack_driver="gesvd")

    def eigh(self, a: Dense, vectors: bool) -> Any:
        if self.xp is not np:
            return (self.xp.linalg.eigh if vectors else self.xp.linalg.eigvalsh)(a)
        return self.linalg.eigh(a, eigvals_only=not vectors, check_finite=False, driver="evd")

    def qr(self, a: Dense) -> Any:
        if self.xp is not np:
            return self.xp.linalg.qr(a)
        return self.linalg.qr(a, mode="economic", check_finite=False)

    def cholesky(self, a: Dense, name: str) -> Dense:
        """The lower factor."""
        try:
            if self.xp is np:
                factor = self.linalg.cholesky(a, lower=True, check_finite=False)
            else:
                factor = self.xp.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(f"{name} is not positive definite") from None
        # A pivot is what cancellation leaves of a diagonal element; this little is only rounding.
        noise = 4 * len(a) ** 0.5 * np.finfo(a.dtype).eps
        if not (factor.diagonal().real ** 2 > noise * a.diagonal().real).all():
            raise LinAlgError(f"{name} is not positive definite: it is singular in {a.dtype}")
        return factor

    def triangular(
        self, a: Dense, b: Dense, lower: bool, trans: int = 0, unit: bool = False
    ) -> Any:
        return self.linalg.solve_triangular(a, b, trans, lower, unit, check_finite=False)

    def solve(self, a: Dense, b: Dense, name: str) -> Dense:
        """By LU, on ``a`` scaled so that only true singularity makes it ill-conditioned."""
        xp, singular = self.xp, LinAlgError(f"{name} is singular in {a.dtype}")
        rows = self._scales(xp.abs(a).max(axis=1))[:, None]
        columns = self._scales(xp.abs(a * rows).max(axis=0))
        scaled = a * rows * columns
        factors = self._lu(scaled)
        if not factors[0].diagonal().all():
            raise singular
        # One step of inverse iteration finds ‖A⁻¹‖ closely just when it is huge.
        probe = xp.asarray(np.random.default_rng(0).standard_normal(len(a)), a.dtype)
        for trans in (0, 2):
            probe = probe / xp.linalg.norm(probe)
            probe = self.linalg.lu_solve(factors, probe, trans, check_finite=False)
        condition = float(xp.abs(scaled).sum(axis=0).max() * xp.linalg.norm(probe))
        if not condition * float(np.finfo(a.dtype).eps) < 1:
            raise singular
        if not b.size:
            return b
        return self.linalg.lu_solve(factors, b * rows, check_finite=False) * columns[:, None]

    def completed(self, q: Dense, width: int) -> Dense:
        """Orthonormal columns, cut or extended to ``width``."""
        height, known = q.shape
        if width <= known:
            return q[:, :width]
        if not known:
            return self.xp.eye(height, width, dtype=q.dtype)
        # Householder's Q is unitary whatever the rank, so columns of zeros complete the basis.
        wider = self.xp.zeros((height, width), q.dtype)
        wider[:, :known] = q
        wider = self.qr(wider)[0]
        wider[:, :known] = q
        return wider

    def hermitian(self, a: Dense, lower: bool) -> Dense:
        """The Hermitian matrix that one triangle of ``a`` stands for."""
        part = self.xp.tril(a, -1) if lower else self.xp.triu(a, 1)
        return part + part.conj().T + self.xp.diag(a.diagonal().real)

    def check_symmetry(self, a: Dense, scale: float, name: str, conjugate: bool = True) -> None:
        gap = self.largest(a - (a.conj() if conjugate else a).T)
        if gap > np.finfo(a.dtype).eps ** 0.5 * scale:
            raise LinAlgError(
                f"{name} is not {'Hermitian' if conjugate else 'symmetric'}: an element differs "
                f"from its mirror image by {gap:.3g}, and the largest is {scale:.3g}"
            )

    def ordered(self, a: Dense, rows: Ints | None, columns: Ints | None) -> Dense:
        a = a if rows is None else a[self.xp.asarray(rows)]
        return a if columns is None else a[:, self.xp.asarray(columns)]

    def restored(self, a: Dense, rows: Ints | None, columns: Ints | None) -> Dense:
        """The inverse of ``ordered``."""
        return self.ordered(a, *(None if o is None else np.argsort(o) for o in (rows, columns)))

    def _lu(self, a: Dense) -> Any:
        if self.xp is np:
            # LAPACK's own routine, since SciPy's wrapper warns of what is reported as an error.
            return self.linalg.get_lapack_funcs("getrf", (a,))(a)[:2]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return self.linalg.lu_factor(a, check_finite=False)

    def _scales(self, sizes: Dense) -> Dense:
        """Powers of two near ``1 / sizes``, which scale without rounding."""
        exponents = self.xp.maximum(self.xp.frexp(sizes)[1], np.finfo(sizes.dtype).minexp)
        return self.xp.ldexp(self.xp.ones_like(sizes), -exponents).astype(sizes.dtype)
