"""``S @ x`` and ``x @ S`` on the host, each as one prepared kernel.

Solvers repeat them, and a statement's steps take longer than ten thousand entries do. The kernels,
and so the bits, are the statement's.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

from tilewise.compute.backend import Buffer
from tilewise.compute.scope import Options
from tilewise.compute.sparse import host_kernels
from tilewise.dtypes import is_half
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.slices import transposed
from tilewise.structure.layout import Layout, default_layout


class Prepared(NamedTuple):
    options: Options
    factor: Layout
    multiply: Callable[[Buffer], Buffer]
    result: Layout


def wants_statements(options: Options) -> bool:
    watchers = options.tape, options.trace, options.recorder, options.rehearsal, options.cancel
    return options.execution_space is not None or any(x is not None for x in watchers)


def prepared(
    entries: Entries, factor: Layout, is_transposed: bool, options: Options
) -> Prepared | None:
    """For a factor of the matrix's own type and device; None if this needs a statement."""
    if len(entries.indices) != 2 or (is_transposed and len(factor.shape) != 1):
        return None
    entries = transposed(entries, (1, 0)) if is_transposed else entries
    shape, rest, kernels = entries.shape, factor.shape[1:], host_kernels(entries.backend)
    if kernels is None:
        return None
    if shape[1:] != factor.shape[:1] or len(rest) > 1 or is_half(entries.dtype):
        return None
    if not (len(entries.points) and factor.elements and dense.is_packed(factor)):
        return None
    if entries.indices == (0, 1):
        matrix = dense.as_csr(*entries.compressed(1), shape[1])
        multiply = kernels.multiplier(matrix, prod(rest), options.threads)
    elif not rest and dense.adds_by_columns(entries.values):
        multiply = partial(
            kernels.multiply_transposed, dense.as_csr(*entries.compressed(1), shape[0])
        )
    else:
        return None
    return Prepared(options, factor, multiply, default_layout((shape[0], *rest)))
