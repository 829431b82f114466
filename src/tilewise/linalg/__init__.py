"""Factorisations, systems and functions of matrices, over any split of axes into rows and columns.

A sparse array is factorised sector by sector and a batch element by element, on the host or a card.
"""

from tilewise.linalg._dense import LinAlgError
from tilewise.linalg._derived import (
    cond,
    eigvals,
    eigvalsh,
    matrix_norm,
    matrix_power,
    matrix_rank,
    multi_dot,
    norm,
    svdvals,
    vector_norm,
)
from tilewise.linalg._eigen import EighResult, eig, eigh
from tilewise.linalg._functions import expm, sqrtm
from tilewise.linalg._qr import lq, qr
from tilewise.linalg._ranges import lstsq, null_space, pinv, polar
from tilewise.linalg._svd import SVDResult, svd
from tilewise.linalg._systems import cholesky, det, inv, slogdet, solve, solve_triangular

__all__ = [
    "EighResult",
    "LinAlgError",
    "SVDResult",
    "cholesky",
    "cond",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lq",
    "lstsq",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "null_space",
    "pinv",
    "polar",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "sqrtm",
    "svd",
    "svdvals",
    "vector_norm",
]
