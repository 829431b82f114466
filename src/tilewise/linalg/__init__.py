"""Factorisations and linear systems, over any split of an array's axes into rows and columns.

A sparse array is factorised sector by sector, with LAPACK on the host and cuSOLVER on a card.
"""

from tilewise.api.numpy_like.reductions import norm
from tilewise.linalg._dense import LinAlgError
from tilewise.linalg._eigh import eigh
from tilewise.linalg._qr import qr
from tilewise.linalg._svd import SVDResult, svd
from tilewise.linalg._systems import cholesky, inv, solve, solve_triangular

__all__ = [
    "LinAlgError",
    "SVDResult",
    "cholesky",
    "eigh",
    "inv",
    "norm",
    "qr",
    "solve",
    "solve_triangular",
    "svd",
]
