"""How far a calculation has come, and the file from which it can go on."""

import hashlib
import math
import os
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.problem import Problem
from tilewise.errors import InvalidError

_KEYS = {"t1", "t2", "orbitals", "figures", "integrals", "reference"}


class State(NamedTuple):
    t: Amplitudes
    e_mp2: float = 0.0
    e_ccsd: float = 0.0
    iterations: int = 0
    seconds_per_iteration: float = 0.0
    accuracy: float = math.inf  # the least tolerance at which the iterations could have ended
    # So many slices of (T), with tiles of this edge, have given this energy.
    slices: int = 0
    edge: int = 0
    e_triples: float = 0.0


class Checkpoint:
    """A file that belongs to one Hamiltonian, reference and frozen core."""

    def __init__(self, path: str | os.PathLike[str], problem: Problem) -> None:
        self._path, self._orbitals = os.fsdecode(path), problem.orbitals
        hamiltonian, reference, spaces = problem.hamiltonian, problem.reference, problem.spaces
        self._digests = {
            "integrals": _digest(
                hamiltonian.one_electron, hamiltonian.two_electron, hamiltonian.core_energy
            ),
            "reference": _digest(reference.filled, *(space.labels for space in spaces)),
        }

    def save(self, state: State) -> None:
        small = {"orbitals": self._orbitals, "figures": np.array(state[1:]), **self._digests}
        tw.save(self._path, state.t._asdict() | {k: tw.asarray(x) for k, x in small.items()})

    def load(self) -> State | None:
        """The saved state, or None if there is no file yet."""
        if not os.path.exists(self._path):
            if not os.access(os.path.dirname(self._path) or ".", os.W_OK):
                cause = "its directory does not exist or cannot be written"
                raise InvalidError(f"cannot make the checkpoint {self._path}: {cause}")
            return None
        saved = tw.load(self._path)
        advice = "remove it, or name another file"
        if not isinstance(saved, dict) or saved.keys() != _KEYS:
            raise InvalidError(f"{self._path} is not a checkpoint of ccsd; {advice}")
        causes = {
            "integrals": "from other integrals",
            "reference": "with other occupied orbitals, frozen core or symmetry labels",
        }
        for key, cause in causes.items():
            if not np.array_equal(saved[key].to_numpy(), self._digests[key]):
                raise InvalidError(f"the checkpoint {self._path} was made {cause}; {advice}")
        kinds = list(State.__annotations__.values())[1:]
        figures = (kind(x) for kind, x in zip(kinds, saved["figures"].to_numpy(), strict=True))
        state = State(Amplitudes(saved["t1"], saved["t2"]), *figures)
        if np.allclose(saved["orbitals"].to_numpy(), self._orbitals, rtol=0, atol=1e-8):
            return state
        # Another LAPACK has oriented degenerate orbitals differently, so these are only a guess.
        return State(state.t, state.e_mp2, state.e_ccsd, state.iterations)


def _digest(*arrays: object) -> Floats:
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(repr(array.shape).encode())
        digest.update(array.data)
    return np.frombuffer(digest.digest(), np.uint8).astype(float)
