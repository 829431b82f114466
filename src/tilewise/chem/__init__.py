"""Coupled cluster for closed-shell molecules, written on tilewise's public interface."""

from tilewise.chem.fcidump import read_fcidump
from tilewise.chem.hamiltonian import Hamiltonian

__all__ = ["Hamiltonian", "read_fcidump"]
