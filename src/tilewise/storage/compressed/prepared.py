"""``S @ x`` on the host as one prepared kernel, since solvers repeat it and a statement's steps
take longer than ten thousand entries do. The kernel, and so the bits, are the statement's."""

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
from tilewise.structure.layout import Layout, default_layout


class Prepared(NamedTuple):
    options: Options
    factor: Layout
    multiply: Callable[[Buffer], Buffer]
    result: Layout


def wants_statements(options: Options) -> bool:
    watchers = options.tape, options.trace, options.recorder, options.rehearsal, options.cancel
    return options.execution_space is not None or any(x is not None for x in watchers)


def prepared(entries: Entries, factor: Layout, options: Options) -> Prepared | None:
    """For a factor of the matrix's own type and device; None if this needs a statement."""
    shape, rest, kernels = entries.shape, factor.shape[1:], host_kernels(entries.backend)
    if kernels is None:
        return None
    if len(shape) != 2 or shape[1:] != factor.shape[:1] or len(rest) > 1 or is_half(entries.dtype):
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
