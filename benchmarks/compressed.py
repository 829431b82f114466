"""A CSR matrix times a vector, and times a block of columns."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

import numpy as np
import scipy.sparse
import torch

import tilewise as tw
from benchmarks.machine import Machine
from benchmarks.race import race
from benchmarks.results import OURS, Case, Row


def csr(machine: Machine) -> Iterator[Case]:
    entries = machine.extent(machine.choose(10**6, 10**7, 10**7), 1)
    for dtype in machine.types():
        for in_row, columns in ((10, 1), (100, 1), (10, 32)):
            name = f"{in_row} entries a row, {'a vector' if columns == 1 else f'{columns} columns'}"
            rows = max(entries // in_row, in_row)
            yield Case(
                "CSR product", name, dtype, partial(_product, machine, rows, in_row, columns)
            )


def _product(machine: Machine, rows: int, in_row: int, columns: int, row: Row) -> None:
    rng, stripe = np.random.default_rng(0), rows // in_row
    indices = rng.integers(0, stripe, (rows, in_row), np.int32)
    indices += np.arange(in_row, dtype=np.int32) * stripe
    starts = np.arange(rows + 1, dtype=np.int32) * in_row
    values = rng.random(indices.size).astype(row.dtype)
    matrix = scipy.sparse.csr_array((values, indices.ravel(), starts), (rows, rows))
    dense = machine.random((rows,) if columns == 1 else (rows, columns), row.dtype)
    S, X, x = tw.sparse.asarray(matrix), machine.shared(dense), machine.native(dense)
    if machine.on_gpu:
        matrix = import_module("cupyx.scipy.sparse").csr_matrix(matrix)
    row.flops = 2 * indices.size * columns
    contestants = {OURS: lambda: S @ X, "CuPy" if machine.on_gpu else "SciPy": lambda: matrix @ x}

    def read(_: str, result: object) -> torch.Tensor:
        return machine.tensor(result).contiguous()

    race(machine, row, contestants, read=read)
