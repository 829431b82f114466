"""Pulay's direct inversion in the iterative subspace."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.arrays.calls import guarded, with_guarded_methods
from tilewise.solvers._outcome import bound, count
from tilewise.solvers._ranks import decided
from tilewise.solvers._vector import V, Vector, combination, finite


@with_guarded_methods
class DIIS:
    """Speed up a fixed-point iteration by direct inversion in the iterative subspace.

    Args:
        size: How many of the latest iterates are combined.
        damping: Each iterate enters with this share of the previous result mixed in.

    Examples:
        >>> diis, x = tw.solvers.DIIS(), tw.zeros(1)
        >>> for _ in range(2):
        ...     new = 0.9 * x + 1
        ...     x = diis.update(new, error=new - x)
        >>> round(x.item(), 6)
        10.0
    """

    @guarded
    def __init__(self, size: int = 8, damping: float = 0.0) -> None:
        self._size, self._damping = count(size, "size"), bound(damping, "damping")
        if self._damping >= 1:
            raise tw.InvalidError(f"damping must be under 1, not {damping!r}")
        self.reset()

    def __len__(self) -> int:
        return len(self._errors)

    @property
    def error_norm(self) -> float:
        """The norm of the newest error; infinite before the first."""
        return float(self._norms()[-1]) if self._errors else np.inf

    def reset(self) -> None:
        """Forget all iterates."""
        self._iterates: list[Vector] = []
        # Each error is kept over its scale, so that no overlap leaves the range of floats.
        self._errors: list[Vector] = []
        self._scales: list[float] = []
        self._overlaps: NDArray[Any] = np.zeros((0, 0))

    def update(self, iterate: V, error: Any) -> V:
        """Remember an iterate, and return the combination of iterates with the least error.

        Args:
            iterate: An array or a tuple of arrays. It is copied.
            error: Its error, which may have other shapes. It is copied too.
        """
        new = Vector.of(iterate, "the iterate")
        residual = Vector.of(error, "the error", self._errors[-1] if self._errors else None)
        residual = residual.as_precise_as(residual)
        least = float(np.finfo(residual.parts[0].dtype).tiny)
        scale = max(finite(residual.norm, "the error"), least)
        residual = combination([1 / scale], [residual])
        if self._iterates:
            Vector.of(iterate, "the iterate", self._iterates[-1])
        if self._damping and self._iterates:
            previous = self._extrapolated()
            new = combination([1 - self._damping, self._damping], [new, previous])
        else:
            new = new.copy()

        first = max(0, len(self) + 1 - self._size)
        errors = [*self._errors[first:], residual]
        column = np.array([e.inner(residual) for e in errors])
        overlaps = np.empty((len(errors), len(errors)), np.result_type(self._overlaps, column))
        overlaps[:-1, :-1] = self._overlaps[first:, first:]
        overlaps[-1], overlaps[:, -1] = column.conj(), column
        self._iterates = [*self._iterates[first:], new]
        self._errors, self._overlaps = errors, overlaps
        self._scales = [*self._scales[first:], scale]
        return cast(V, Vector(self._extrapolated().parts, new.container).unwrapped())

    def state(self) -> dict[str, tw.Array]:
        """Return all that is remembered, in a form that ``tw.save`` takes. Do not write to it."""
        state = {
            "overlaps": tw.asarray(self._overlaps, distribution="replicated"),
            "scales": tw.asarray(np.array(self._scales), distribution="replicated"),
        }
        for kind, vectors in (("iterate", self._iterates), ("error", self._errors)):
            for age, vector in enumerate(vectors):
                state |= {f"{kind}_{age}_{n}": part for n, part in enumerate(vector.parts)}
        return state

    def restore(self, state: Mapping[str, tw.Array]) -> None:
        """Continue from an earlier state.

        Args:
            state: What ``state`` returned. Its arrays are kept, and other keys are ignored.
        """
        if not isinstance(state, Mapping) or not isinstance(state.get("overlaps"), tw.Array):
            raise tw.InvalidError('this is no state of a DIIS: it lacks the array "overlaps"')
        overlaps = state["overlaps"].to_numpy()
        if overlaps.ndim != 2 or len(overlaps) != len(overlaps.T):
            raise tw.InvalidError(f"the state's overlaps have shape {overlaps.shape}")
        if not np.isfinite(overlaps).all() or (overlaps.diagonal().real < 0).any():
            raise tw.InvalidError("the state's overlaps are not the inner products of errors")
        scales = state["scales"].to_numpy() if "scales" in state else np.ones(len(overlaps))
        if scales.shape != (len(overlaps),) or not (np.isfinite(scales) & (scales > 0)).all():
            raise tw.InvalidError("the state's scales are not one positive number for each error")
        iterates, errors = (_stored(state, kind, len(overlaps)) for kind in ("iterate", "error"))
        kept = slice(-self._size, None)
        self._iterates, self._errors = iterates[kept], errors[kept]
        self._overlaps, self._scales = overlaps[kept, kept], scales[kept].tolist()

    def _norms(self) -> NDArray[Any]:
        return np.asarray(np.sqrt(self._overlaps.real.diagonal()) * self._scales)

    def _extrapolated(self) -> Vector:
        arrays = (*self._iterates[-1].parts, *self._errors[-1].parts)
        return combination(decided(arrays, _weights, self._overlaps, self._norms()), self._iterates)


def _stored(state: Mapping[str, tw.Array], kind: str, number: int) -> list[Vector]:
    vectors: list[Vector] = []
    for age in range(number):
        parts: list[tw.Array] = []
        while (key := f"{kind}_{age}_{len(parts)}") in state:
            parts.append(state[key])
        vectors.append(Vector.of(parts, f"the state's {kind} {age}", vectors[0] if age else None))
    return vectors


def _weights(overlaps: NDArray[Any], norms: NDArray[Any]) -> NDArray[Any]:
    """Minimise c·B·c over real c with Σc = 1, which gives c ∝ B⁻¹·1.

    Complex weights would spoil a Hermitian iterate, such as a Fock matrix.
    """
    if not norms.all():
        return np.asarray(np.eye(len(norms))[np.flatnonzero(norms == 0)[-1]])
    # Errors shrink by orders of magnitude, so B is scaled to a unit diagonal. The small shift keeps
    # it invertible when errors are linearly dependent, as they soon are with few unknowns.
    lengths = np.sqrt(overlaps.real.diagonal())
    scaled = overlaps.real / lengths / lengths[:, None]
    scaled.flat[:: len(norms) + 1] += 1e-12
    inverse_norms = norms.min() / norms
    weights = np.linalg.solve(scaled, inverse_norms) * inverse_norms
    return np.asarray(weights / weights.sum())
