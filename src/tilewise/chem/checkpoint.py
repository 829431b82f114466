"""How far a calculation has come, and the file from which it can go on."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem import wick
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.hamiltonian import digest
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_first_rank
from tilewise.disk import require_writable
from tilewise.errors import FileError, InvalidError

# Raise it whenever an entry changes its meaning, or the slices of (T) their order.
VERSION = 1
_ADVICE = "remove it, or name another file"


class State(NamedTuple):
    t: Amplitudes
    e_mp2: float = 0.0
    e_ccsd: float = 0.0  # or whichever method's correlation energy the amplitudes give
    iterations: int = 0
    seconds_per_iteration: float = 0.0
    accuracy: float = math.inf  # the least tolerance at which the iterations could have ended
    # So many slices of (T), with tiles of this edge, have given this energy.
    slices: int = 0
    edge: int = 0
    e_triples: float = 0.0


# The state's numbers, each an entry of the file, with their types.
_FIGURES = {name: kind for name, kind in State.__annotations__.items() if name != "t"}


class Checkpoint:
    """A file that belongs to one Hamiltonian, reference and frozen core, and to one method."""

    def __init__(self, path: Path, problem: Problem, method: wick.Method | None) -> None:
        self._path, self._orbitals, self._spaces = path, problem.orbitals, problem.spaces
        hamiltonian, reference, spaces = problem.hamiltonian, problem.reference, problem.spaces
        integrals = hamiltonian.one_electron, hamiltonian.two_electron
        rare = [x for x in (hamiltonian.crossed, hamiltonian.spin_potential) if x is not None]
        labels, core = [space.labels for space in spaces], float(hamiltonian.core_energy)
        # A number of frozen orbitals shows in the labels' length, but a list does not.
        chosen: list[object] = [] if isinstance(problem.frozen, int) else [problem.frozen]
        self._ranks = 2
        if method is not None:  # a correction is no part of it, as (T) is none of CCSD's
            self._ranks, solved = max(2, *method.residuals), sorted(method.residuals.items())
            inner = sorted(method.perturbative.items())
            chosen = [
                *chosen,
                np.frombuffer(repr((method.energy, solved, inner)).encode(), np.uint8),
            ]
        self._digests = {
            "integrals": from_first_rank(lambda: digest(*integrals, core, *rare)),
            "reference": digest(reference.filled, *labels, *chosen),
        }

    def save(self, state: State) -> None:
        figures = {name: kind(getattr(state, name)) for name, kind in _FIGURES.items()}
        small = {"ccsd_checkpoint": VERSION, "orbitals": self._orbitals, **self._digests, **figures}
        with tw.options(device="cpu", distribution="replicated"):
            arrays = {name: tw.asarray(value) for name, value in small.items()}
        tw.save(self._path, dict(zip(state.t._fields, state.t, strict=True)) | arrays)

    def load(self) -> State | None:
        """The saved state; None if there is no file yet, or an empty one as ``mktemp`` makes."""
        if not from_first_rank(self._has_content):
            return None
        saved = tw.load(self._path)
        if not isinstance(saved, dict) or "ccsd_checkpoint" not in saved:
            raise FileError(f"{self._path} is not a checkpoint of ccsd; {_ADVICE}")
        if (version := int(self._entry(saved, "ccsd_checkpoint", (), int))) != VERSION:
            raise FileError(
                f"the checkpoint {self._path} has version {version}, but this tilewise reads "
                f"version {VERSION}; a newer release may read it"
            )
        causes = {
            "integrals": "from other integrals",
            "reference": "with other occupied orbitals, frozen core, symmetry labels or method",
        }
        for key, cause in causes.items():
            own = self._digests[key]
            if (self._entry(saved, key, own.shape, np.uint8).to_numpy() != own).any():
                raise InvalidError(f"the checkpoint {self._path} was made {cause}; {_ADVICE}")
        o, v = map(len, self._spaces)
        ranks = range(1, self._ranks + 1)
        t = Amplitudes(*(self._entry(saved, f"t{n}", (o,) * n + (v,) * n) for n in ranks))
        figures = {
            name: kind(self._entry(saved, name, (), kind)) for name, kind in _FIGURES.items()
        }
        state = State(t, **figures)
        finite = state.e_mp2 + state.e_ccsd + state.e_triples + state.seconds_per_iteration
        in_range = min(state.iterations, state.slices) >= 0 and state.accuracy >= 0
        if not (in_range and math.isfinite(finite + t.norm())):
            raise FileError(f"the checkpoint {self._path} holds impossible numbers; {_ADVICE}")
        orbitals = self._entry(saved, "orbitals", self._orbitals.shape).to_numpy()
        if np.allclose(orbitals, self._orbitals, rtol=0, atol=1e-8):
            return state
        # Another LAPACK has oriented degenerate orbitals differently, so these are only a guess.
        return State(state.t, state.e_mp2, state.e_ccsd, state.iterations)

    def _has_content(self) -> bool:
        require_writable(self._path)
        return os.path.exists(self._path) and os.path.getsize(self._path) > 0

    def _entry(
        self, saved: dict[str, tw.Array], name: str, shape: tuple[int, ...], dtype: type = float
    ) -> tw.Array:
        with suppress(KeyError, InvalidError):  # an empty array has no shape
            if saved[name].shape == shape and saved[name].dtype == dtype:
                return saved[name]
        raise FileError(f"the checkpoint {self._path} has no sound entry {name!r}; {_ADVICE}")
