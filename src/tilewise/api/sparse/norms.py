"""The norms of sparse arrays, as reductions of expressions that stay sparse."""

import math

import numpy as np

from tilewise.arrays.array import Array
from tilewise.errors import InvalidError
from tilewise.tensors import convert


def norm(a: Array, ord: float | str | None) -> float:
    names = convert.identity(a.ndim).names
    x = a._indexed(names)
    if ord is None or (np.isscalar(ord) and (ord, a.ndim) in (("fro", 2), (2, 1))):
        return x.norm()
    is_number = isinstance(ord, int | float | np.integer | np.floating) and ord == ord
    if (
        isinstance(ord, str)
        or not is_number
        or not (a.ndim == 1 or (a.ndim == 2 and abs(ord) in (1, math.inf)))
    ):
        raise InvalidError(
            f'a sparse matrix has the norms "fro", ±1 and ±inf, and a vector those of any '
            f"order; not {ord!r} for shape {a.shape}"
        )
    sizes = abs(x.astype("complex128" if a.dtype.kind == "c" else "float64"))
    if a.ndim == 2:
        sizes = sizes.sum(names[abs(ord) != 1])
    elif ord == 0:
        return float((sizes != 0).sum())
    if ord > 0 and 0 in a.shape:
        return 0.0
    extreme = float(sizes.max() if ord > 0 else sizes.min())
    if a.ndim == 2 or abs(ord) == math.inf or not 0 < extreme < math.inf:
        return extreme
    return float(extreme * ((sizes / extreme) ** float(ord)).sum() ** (1 / ord))
