"""The iteration that solves equations for amplitudes, and what to try when it fails.

Dividing the residuals by orbital-energy gaps is nearly Newton's method while those gaps dwarf the
repulsion. Where they do not, as at a stretched bond, the steps overshoot, and DIIS may then settle
on the root of an excited state. Short steps from small amplitudes follow the Schrödinger equation
in imaginary time, which only the ground state attracts. A level shift makes them short.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tilewise.chem.amplitudes import Amplitudes, divide_by_gaps, packed, unpacked
from tilewise.chem.integrals import Integrals
from tilewise.solvers import DIIS

# No sound solution is this far away; stopping here keeps every figure finite.
_DIVERGED = 1e8
# With a first-order amplitude above this, the gaps say too little about the equations.
_STRONG = 0.5
# An iteration has stalled if its least step has not fallen by this factor within its patience.
_PROGRESS = 0.3
# Plain steps have done their work once they are this much shorter than the first.
_SETTLED = 0.03


@dataclass(frozen=True)
class Scheme:
    level_shift: float = 0.0  # added to every gap
    damping: float = 0.0
    diis_size: int = 8
    # The part of the shift that the equations need; with more, a short step would prove nothing.
    needed_shift: float = 0.0
    plain_steps: int = 0  # the most, before DIIS begins
    patience: int = 10
    history_on_host: bool = False  # that of DIIS, where a card has no room for it


def first_order(g: Integrals, level_shift: float = 0.0) -> Amplitudes:
    """Without a shift, the amplitudes of MP2."""
    return divide_by_gaps(g, Amplitudes(g.fov, g.oovv), -level_shift)


def schemes(g: Integrals, given: Scheme) -> Iterator[Scheme]:
    """Ever more careful ones, without end."""
    strong = _largest(first_order(g)) >= _STRONG
    if not strong:
        yield given
    inversion = max(float(np.max(g.gaps)), 0)
    coupling = _largest(Amplitudes(g.fov, g.oovv))
    for attempt in count():
        shift = 2 * inversion + 2 * coupling * 1.5**attempt
        yield replace(
            given,
            level_shift=max(shift, given.level_shift),
            diis_size=max(16, given.diis_size),
            needed_shift=shift,
            plain_steps=20 * (attempt + strong) or 5,
            patience=25,
        )


def iterates(
    g: Integrals,
    residuals: Callable[[Amplitudes], Amplitudes],
    t: Amplitudes,
    scheme: Scheme,
    frequency: float = 0.0,
) -> Iterator[tuple[Amplitudes, float]]:
    """Ever better roots of ``residuals``, each with the length of its step, until they diverge."""
    diis, first = DIIS(scheme.diis_size, scheme.damping), 0.0

    def kept(x: Amplitudes) -> Amplitudes:
        """As DIIS holds it. Ranks beyond doubles are packed already."""
        parts = (packed(part, g.closed) if g.large else part for part in x)
        return Amplitudes(*(x.to_device("cpu") if scheme.history_on_host else x for x in parts))

    for number in count():
        r = residuals(t)
        step = divide_by_gaps(g, r, frequency - scheme.needed_shift)
        if not (length := step.norm()) < _DIVERGED:
            return
        if scheme.level_shift != scheme.needed_shift:
            step = divide_by_gaps(g, r, frequency - scheme.level_shift)
        del r
        first = first or length
        if number < scheme.plain_steps and length > _SETTLED * first and not len(diis):
            t = t.plus(step, 1 - scheme.damping)
        else:
            t = diis.update(kept(t.plus(step)), kept(step))
            if scheme.history_on_host:
                t = Amplitudes(*(x.to_device(step.t1.device) for x in t))
            t = Amplitudes(t.t1, unpacked(t.t2), *t[2:])
        del step
        yield t, length


def has_stalled(lengths: Sequence[float], scheme: Scheme) -> bool:
    if len(lengths) <= scheme.patience + scheme.plain_steps:
        return False
    return min(lengths[-scheme.patience :]) > _PROGRESS * min(lengths[: -scheme.patience])


def _largest(x: Amplitudes) -> float:
    return max(float(abs(x.t1["i,a"]).max()), float(abs(x.t2["i,j,a,b"]).max()))
