"""Coupled cluster for molecules, written on tilewise's public interface.

Attributes:
    Event: What ``progress`` receives: a ``Started``, ``Resumed``, ``Iteration`` or
        ``TriplesSlices``. A later release may add kinds, and fields to each.
"""

from tilewise.chem import wick
from tilewise.chem.driver import cc, ccsd
from tilewise.chem.dropin import CCSD
from tilewise.chem.events import Event, Iteration, Resumed, Started, TriplesSlices
from tilewise.chem.fcidump import read_fcidump
from tilewise.chem.hamiltonian import Hamiltonian
from tilewise.chem.pyscf import from_pyscf
from tilewise.chem.results import ExcitedState, Result

__all__ = [
    "CCSD",
    "Event",
    "ExcitedState",
    "Hamiltonian",
    "Iteration",
    "Result",
    "Resumed",
    "Started",
    "TriplesSlices",
    "cc",
    "ccsd",
    "from_pyscf",
    "read_fcidump",
    "wick",
]
