"""Between tilewise's arrays, over semicanonical orbitals, and PySCF's, over the user's own."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag

from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.determinant import Filling
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.results import ExcitedState
from tilewise.chem.transfer import on_device, rotated_axes
from tilewise.errors import InvalidError

# For each kind of state of a closed shell and of an open one: the spaces of r1 and of r2, and the
# spins of the blocks that PySCF lists of each.
_STATES = {
    (True, "singlet"): ("ov", "oovv", "aa", "aaaa"),
    (True, "triplet"): ("ov", "oovv", "aa", "aaaa abab"),
    (True, "sf"): ("ov", "oovv", "ab", "abbb aaba"),
    (True, "ip"): ("o", "oov", "a", "aaa"),
    (True, "ea"): ("v", "ovv", "a", "aaa"),
    (False, "ee"): ("ov", "oovv", "aa bb", "aaaa abab bbbb"),
    (False, "sf"): ("ov", "oovv", "ab ba", "baaa aaba abbb bbab"),
    (False, "ip"): ("o", "oov", "a b", "aaa baa abb bbb"),
    (False, "ea"): ("v", "ovv", "a b", "aaa aba bab bbb"),
}


class Frame:
    """``filled`` and ``active`` mark the user's orbitals, by spin."""

    def __init__(self, problem: Problem, filled: Filling, active: Filling) -> None:
        self.problem, self.filled, self.active = problem, filled, active
        by_spin = np.split(problem.own_orbitals, 1 if problem.closed else 2)
        count = len(problem.spaces[0])
        # [ours, PySCF's], by space and spin.
        self._overlaps = {
            (space, spin): rows[(chosen & active)[n], part].T
            for n, (spin, rows) in enumerate(zip("ab", by_spin, strict=False))
            for space, chosen, part in [
                ("o", filled, slice(count)),
                ("v", ~filled, slice(count, None)),
            ]
        }

    def for_pyscf(self, t: Amplitudes) -> tuple[Any, Any]:
        return self._blocks(
            t.t1.to_numpy(), t.t2.to_numpy(), "singlet" if self.problem.closed else "ee"
        )

    def state_for_pyscf(self, state: ExcitedState, kind: str) -> tuple[Any, Any]:
        sign = -1 if kind == "ip" and not self.problem.closed else 1  # it removes j before i
        return self._blocks(state.r1.to_numpy(), sign * state.r2.to_numpy(), kind)

    def from_pyscf(self, t1: Any, t2: Any) -> Amplitudes:
        """Collective."""

        def rotated(block: Any, spaces: str, spins: str) -> Floats:
            overlaps = [self._overlaps[key].T for key in zip(spaces, spins, strict=True)]
            if np.shape(block) != (shape := tuple(map(len, overlaps))) or np.iscomplexobj(block):
                raise InvalidError(
                    f"expected real amplitudes of shape {shape}, not {np.shape(block)}"
                )
            return rotated_axes(np.asarray(block, float), *overlaps)

        def both() -> tuple[Floats, Floats]:
            if self.problem.closed:
                return rotated(t1, "ov", "aa"), rotated(t2, "oovv", "aaaa")
            if (len(t1), len(t2)) != (2, 3):
                raise InvalidError("an open shell has t1 = (α, β) and t2 = (αα, αβ, ββ)")
            mixed = rotated(t2[1], "oovv", "abab")
            mixed -= mixed.swapaxes(0, 1)
            like = rotated(t2[0], "oovv", "aaaa") + rotated(t2[2], "oovv", "bbbb")
            return rotated(t1[0], "ov", "aa") + rotated(
                t1[1], "ov", "bb"
            ), like + mixed - mixed.swapaxes(2, 3)

        return on_device(*from_first_rank(both), *self.problem.spaces)

    def _blocks(self, r1: Floats, r2: Floats, kind: str) -> tuple[Any, Any]:
        closed, overlaps = self.problem.closed, self._overlaps
        if closed and kind in ("triplet", "sf"):  # over spin orbitals
            overlaps = {
                (space, spin): np.split(block_diag(*[overlaps[space, "a"]] * 2), 2, axis=1)[n]
                for space in "ov"
                for n, spin in enumerate("ab")
            }

        def blocks(x: Floats, spaces: str, listed: str) -> Any:
            found = tuple(
                rotated_axes(x, *(overlaps[key] for key in zip(spaces, spins, strict=True)))
                for spins in listed.split()
            )
            return found if len(found) > 1 else found[0]

        first, second, singles, doubles = _STATES[closed, kind]
        return blocks(r1, first, singles), blocks(r2, second, doubles)
