"""CSR matrices beside SciPy's or CuPy's: products, sums and rows."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse
import torch

import tilewise as tw
from benchmarks.machine import Machine
from benchmarks.race import race
from benchmarks.results import OURS, Aim, Case, Row

# Lines for the host, with their targets as shares of SciPy's speed. S and Q have ten entries in the
# mean row, at random. A row is a view, so it is copied. ``new`` makes a sparse array from SciPy's,
# so those lines pay for the tables that a pattern keeps, and SciPy's side pays for a copy.
LINES = {
    "S + S.T": 1 / 1.5,
    "S[7].copy()": 1 / 5,
    "S @ x": 1,
    "x @ S": 1,
    "S @ X": 1,
    "S @ Q": 1,
    "S + Q": 1,
    "S * Q": 1,
    "S.sum(0)": 1,
    "S.sum(1)": 1,
    "(N := new(m)) + N.T": None,
    "new(m) @ x": None,
}


def csr(machine: Machine) -> Iterator[Case]:
    entries = machine.extent(machine.choose(10**6, 10**7, 10**7), 1)
    for dtype in machine.types():
        for in_row, columns in ((10, 1), (100, 1), (10, 32)):
            name = f"{in_row} entries a row, {'a vector' if columns == 1 else f'{columns} columns'}"
            rows = max(entries // in_row, in_row)
            yield Case(
                "CSR product", name, dtype, partial(_product, machine, rows, in_row, columns)
            )
        for full in () if machine.on_gpu else (10**4, 10**6):
            for line, target in LINES.items():
                measure = partial(_line, machine, line, max(machine.extent(full, 1), 100))
                aims = (Aim("peer", "each", target),) if target else ()
                yield Case(f"CSR, {full:,} entries", line, dtype, measure, aims)


def _line(machine: Machine, line: str, entries: int, row: Row) -> None:
    rng, rows, code = np.random.default_rng(0), entries // 10, compile(line, "line", "eval")
    m, q = (
        scipy.sparse.random_array(
            (rows, rows), density=10 / rows, format="csr", dtype=row.dtype, rng=rng
        )
        for _ in "mq"
    )
    x, X = (machine.random(shape, row.dtype) for shape in ((rows,), (rows, 16)))
    theirs = {"S": m, "Q": q, "x": x.numpy(), "X": X.numpy(), "m": m, "new": type(m).copy}
    ours = {"S": tw.sparse.asarray(m), "Q": tw.sparse.asarray(q), "m": m, "new": tw.sparse.asarray}
    ours |= {"x": machine.shared(x), "X": machine.shared(X)}

    def read(_: str, result: Any) -> torch.Tensor:
        """A matrix is checked through its product with a random vector."""
        result = result.to_scipy() if isinstance(result, tw.sparse.SparseArray) else result
        if scipy.sparse.issparse(result):
            result = result @ theirs["x"] if result.ndim == 2 else result.toarray()
        return machine.tensor(result).contiguous()

    contestants = {OURS: lambda: eval(code, ours), "SciPy": lambda: eval(code, theirs)}
    race(machine, row, contestants, read=read, rounds=3)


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
