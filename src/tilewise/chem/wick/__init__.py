"""Equations from operators, by Wick's theorem: to print, to evaluate, or to run as a method.

Attributes:
    F: The Fock operator. With ``V``, it is the Hamiltonian less the reference's energy.
    V: The repulsion between the electrons.
    DRESSED_F: The one-electron part of exp(-T1) H exp(T1), with which equations have no term in T1.
    DRESSED_V: Its two-electron part.
"""

from tilewise.chem.wick.equations import Equation, derivative, expectation, project
from tilewise.chem.wick.methods import DRESSED_F, DRESSED_V, Correction, F, Method, V, method
from tilewise.chem.wick.operators import (
    Operator,
    commutator,
    deexcitation,
    excitation,
    operator,
    similarity,
)

__all__ = [
    "DRESSED_F",
    "DRESSED_V",
    "Correction",
    "Equation",
    "F",
    "Method",
    "Operator",
    "V",
    "commutator",
    "deexcitation",
    "derivative",
    "excitation",
    "expectation",
    "method",
    "operator",
    "project",
    "similarity",
]
