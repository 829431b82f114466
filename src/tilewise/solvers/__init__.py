"""Iterative solvers, on an array or a tuple of arrays.

They hold for every kind of array, on any device and over ranks.
"""

from tilewise.solvers._cp import CPResult, cp_als
from tilewise.solvers._diis import DIIS
from tilewise.solvers._eigen import DavidsonResult, davidson, eigs
from tilewise.solvers._exponential import Evolution, expm_multiply
from tilewise.solvers._linear import CGResult, GMRESResult, cg, gmres
from tilewise.solvers._outcome import ConvergenceError
from tilewise.solvers._ranks import decided

__all__ = [
    "DIIS",
    "CGResult",
    "CPResult",
    "ConvergenceError",
    "DavidsonResult",
    "Evolution",
    "GMRESResult",
    "cg",
    "cp_als",
    "davidson",
    "decided",
    "eigs",
    "expm_multiply",
    "gmres",
]
