"""The order in which boxes are taken, so that those which run together share what L2 holds."""

from collections.abc import Sequence
from math import log, prod

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.contract.indexing import A, B, C
from tilewise.compute.cuda.contract.route import ceil_div
from tilewise.tables import Contraction

_RUN_BYTES = (64, 64, 512)  # what it costs to begin a run of A, B and C in memory


def box_order(table: Contraction, edges: Sequence[int]) -> NDArray[np.uint32]:
    """The boxes' numbers, in which the first index of the result is the fastest.

    A group of boxes is doubled again and again, along the index that adds the least memory to it.
    """
    dims = table.batch + table.m + table.n + table.k
    free = range(len(dims) - len(table.k))
    sizes = (table.dtype.itemsize, table.dtype.itemsize, table.out_dtype.itemsize)
    tensors = [
        sorted((abs(dim[1 + slot]), n) for n, dim in enumerate(dims) if dim[1 + slot])
        for slot in (A, B, C)
    ]
    counts = [ceil_div(dims[n].extent, edges[n]) for n in free]
    spans = [edges[n] if n in free else dim.extent for n, dim in enumerate(dims)]

    def memory(spans: Sequence[int]) -> float:
        total = 0.0
        for indices, size, start in zip(tensors, sizes, _RUN_BYTES, strict=True):
            run = 1
            for stride, n in indices:
                run *= spans[n] if stride == run else 1
            total += prod(spans[n] for _, n in indices) * (size + start / run)
        return total

    def doubled(index: int) -> list[int]:
        return [*spans[:index], min(2 * spans[index], dims[index].extent), *spans[index + 1 :]]

    def growth(index: int) -> float:
        grown = doubled(index)
        return log(memory(grown) / memory(spans)) / log(grown[index] / spans[index])

    order = np.zeros(1, np.int64)
    while growing := [n for n in free if spans[n] < dims[n].extent]:
        index = min(growing, key=growth)
        below, step = prod(counts[:index]), spans[index] // edges[index]
        moved = order[order // below % counts[index] + step < counts[index]] + step * below
        order, spans = np.concatenate([order, moved]), doubled(index)
    return order.astype(np.uint32)
