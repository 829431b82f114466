"""Equations from operators, by Wick's theorem: to print, to evaluate, or to run as a method."""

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
