"""Pulay's extrapolation of the amplitudes, with their history on the device."""

import numpy as np

import tilewise as tw
from tilewise.chem.equations import Amplitudes
from tilewise.chem.hamiltonian import Floats

_HISTORY = 8


class Diis:
    """The last few iterates and steps, stacked so that one statement reads them all."""

    def __init__(self, like: Amplitudes) -> None:
        def stacks() -> Amplitudes:
            return Amplitudes(*(tw.zeros((_HISTORY, *x.shape), tiles=(1, *x.shape)) for x in like))

        self._iterates, self._steps = stacks(), stacks()
        self._overlaps = np.zeros((_HISTORY, _HISTORY))
        self._count = 0

    def add(self, t: Amplitudes, step: Amplitudes) -> float:
        """Remember ``t + step`` in place of the oldest iterate, and return the step's norm."""
        slot = self._count % _HISTORY
        self._count += 1
        iterates, steps, overlaps = self._iterates, self._steps, tw.Array()
        iterates.t1.blocks[slot]["n,i,a"] = t.t1["i,a"] + step.t1["i,a"]
        iterates.t2.blocks[slot]["n,i,j,a,b"] = t.t2["i,j,a,b"] + step.t2["i,j,a,b"]
        steps.t1.blocks[slot]["n,i,a"] = step.t1["i,a"]
        steps.t2.blocks[slot]["n,i,j,a,b"] = step.t2["i,j,a,b"]
        overlaps["n"] = (
            steps.t1["n,i,a"] * step.t1["i,a"] + steps.t2["n,i,j,a,b"] * step.t2["i,j,a,b"]
        )
        self._overlaps[slot] = self._overlaps[:, slot] = overlaps.to_numpy()
        return float(np.sqrt(self._overlaps[slot, slot]))

    def extrapolate(self) -> Amplitudes:
        """The combination of the iterates whose combined step is shortest."""
        used = min(self._count, _HISTORY)
        weights = np.zeros(_HISTORY)
        weights[:used] = _weights(self._overlaps[:used, :used])
        c, t1, t2 = tw.asarray(weights), tw.Array(), tw.Array()
        t1["i,a"] = c["n"] * self._iterates.t1["n,i,a"]
        t2["i,j,a,b"] = c["n"] * self._iterates.t2["n,i,j,a,b"]
        return Amplitudes(t1, t2)


def _weights(overlaps: Floats) -> Floats:
    """Minimise c·B·c subject to Σc = 1, which gives c ∝ B⁻¹·1."""
    norms = np.sqrt(overlaps.diagonal())
    if not norms.all():
        return np.asarray(np.eye(len(norms))[norms.argmin()])
    # Steps shrink by orders of magnitude, so B is scaled to a unit diagonal. The small shift keeps
    # it invertible when steps are linearly dependent, as they soon are with few amplitudes.
    scaled = overlaps / np.outer(norms, norms) + 1e-12 * np.eye(len(norms))
    weights = np.linalg.solve(scaled, 1 / norms) / norms
    return np.asarray(weights / weights.sum())
