"""Coupled cluster for closed-shell molecules, written on tilewise's public interface."""

from tilewise.chem.driver import ccsd
from tilewise.chem.fcidump import read_fcidump
from tilewise.chem.hamiltonian import Hamiltonian
from tilewise.chem.results import Event, Iteration, Result, Started, TriplesSlices

__all__ = [
    "Event",
    "Hamiltonian",
    "Iteration",
    "Result",
    "Started",
    "TriplesSlices",
    "ccsd",
    "read_fcidump",
]
