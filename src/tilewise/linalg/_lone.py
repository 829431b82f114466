"""One small dense matrix on the host, whose factorisation takes less time than a ``Work`` does.

The same routines run either way. Whatever is unusual, and every error, is left to a ``Work``.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tilewise.api.shaping.native import adopted, on_numpy
from tilewise.arrays.array import Array, holding
from tilewise.compute.scope import current
from tilewise.linalg._dense import Dense
from tilewise.linalg._matrix import Matrix
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import dense_layout

_MOST_ELEMENTS = 1 << 16


def factorised_alone(routine: str, matrix: Matrix, turned: bool = False) -> Any:
    """What ``Library`` gives for ``svd``, ``eigh`` or ``qr``; None if it takes a ``Work``."""
    tensor = matrix.tensor
    if (
        matrix.outer
        or tensor.layout.strided is None
        or tensor.spread is not None
        or not tensor.backend.on_host
        or tensor.dtype.char not in "dD"
        or not 0 < tensor.layout.elements <= _MOST_ELEMENTS
        or tensor.layout.rule is not None
        or matrix.nested is not None
        or current().memory_limit is not None
    ):
        return None
    values = on_numpy(tensor).transpose(matrix.order).reshape(matrix.shape)
    return _routine(routine)(values.T if turned else values)


def factors_of(
    matrix: Matrix, left: Dense | None, values: Dense | None, right: Dense | None
) -> Any:
    """Arrays of those that are given: vectors as columns, their values, and vectors as rows."""
    length = left.shape[1] if right is None else len(right)  # type: ignore[union-attr]
    bond, tiling, split = (matrix.plain_axis(length),), matrix.tiling, matrix.split
    parts = (left, tiling[:split] + bond), (values, bond), (right, bond + tiling[split:])
    return tuple([_holding(matrix, *part) for part in parts if part[0] is not None])


def _holding(matrix: Matrix, values: Dense, tiling: Tiling) -> Array:
    own = np.array(values, order="C")  # a part would keep all that was discarded alive
    return holding(adopted(own, matrix.tensor.backend, dense_layout(tiling), own.dtype))


@cache
def _routine(name: str) -> Callable[[Dense], Any]:
    if name == "qr":
        from tilewise.linalg._host import small_qr

        return small_qr
    from tilewise.compute.cpu.spectral import kernels

    return kernels.eigh if name == "eigh" else kernels.svd
