"""Coupled cluster for molecules, written on tilewise's public interface."""

from tilewise.chem.driver import ccsd
from tilewise.chem.events import Event, Iteration, Resumed, Started, TriplesSlices
from tilewise.chem.fcidump import read_fcidump
from tilewise.chem.hamiltonian import Hamiltonian
from tilewise.chem.pyscf import from_pyscf
from tilewise.chem.results import ExcitedState, Result

__all__ = [
    "Event",
    "ExcitedState",
    "Hamiltonian",
    "Iteration",
    "Result",
    "Resumed",
    "Started",
    "TriplesSlices",
    "ccsd",
    "from_pyscf",
    "read_fcidump",
]
