"""Compiles the kernels that most programs need, ahead of their first use."""

import threading
from collections.abc import Iterator

import numpy as np

from tilewise.compute.backend import Backend, Settings, choose_kernel
from tilewise.compute.samples import copying, place, square_product
from tilewise.dtypes import FLOAT32, FLOAT64, DType
from tilewise.tables import Contraction, Table
from tilewise.tables.build import make_map, make_reduction

_EDGES = (8, 1024)  # small tables have kernels of their own


def warm(backend: Backend, settings: Settings) -> None:
    """Copies, transpositions, sums and matrix products, in float64 and float32."""
    for dtype in (FLOAT64, FLOAT32):
        for edge in _EDGES:
            for table in _tables(dtype, edge):
                if not threading.main_thread().is_alive():
                    return
                launch = choose_kernel(backend, table, settings).launch
                if isinstance(table, Contraction) and not backend.on_host:
                    # The vendor's library loads at its first call.
                    given = backend.upload(np.zeros(edge * edge * dtype.itemsize, np.uint8))
                    out, scratch = map(backend.allocate, (given.nbytes, launch.workspace))
                    launch.run(out, [given, given], [dtype.type(1)], scratch)


def _tables(dtype: DType, n: int) -> Iterator[Table]:
    copy, square = copying(dtype), np.array([[n, n]])
    yield square_product(dtype, n)
    yield make_map(copy, square, place(n, 1), [place(n, 1)])
    yield make_map(copy, square, place(n, 1), [place(1, n)])
    yield make_reduction("sum", copy, square, place(0, 0), [place(n, 1)], 0)
