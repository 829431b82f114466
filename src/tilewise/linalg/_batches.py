"""Launches the kernels of ``small.cu``, each of which factorises many matrices at once."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from math import prod
from typing import Any

import cupy
import numpy as np

from tilewise.dtypes import DType, real_type
from tilewise.linalg._dense import Dense

# The shorter side, past which one multiprocessor is slower than the routines for large matrices.
_BROADEST = {"svd": 112, "qr": 112, "eigh": 64}
_LANES, _MOST_THREADS = 16, 768


@cache
def kernel(file: str, name: str, dtype: DType, card: int) -> Any:
    source = (files(__package__) / file).read_text(encoding="utf-8")
    real = "double" if real_type(dtype).itemsize == 8 else "float"
    macros = f"#define REAL {real}\n#define COMPLEX {int(dtype.kind == 'c')}\n"
    return cupy.RawKernel(macros + source, name, ("--std=c++17",))


def fits(routine: str, a: Dense, shared_bytes: int) -> bool:
    is_narrow = 0 < min(a.shape[-2:]) <= _BROADEST[routine]
    return is_narrow and a.size > 0 and _shared_bytes(routine, a) <= shared_bytes


def at_once(routine: str, matrices: Sequence[Dense], shared_bytes: int) -> list[Any]:
    """The factors of each matrix, or stack of matrices, by one launch."""
    dtype, real = matrices[0].dtype, real_type(matrices[0].dtype)
    turned = [routine == "svd" and a.shape[-2] < a.shape[-1] for a in matrices]
    matrices = [a.swapaxes(-1, -2) if turn else a for a, turn in zip(matrices, turned, strict=True)]
    shapes = [(a.shape[:-2], *a.shape[-2:], min(a.shape[-2:])) for a in matrices]
    lefts = _arrays([(*outer, m, k) for outer, m, _, k in shapes], dtype)
    values = rights = lefts
    if routine != "qr":
        values = _arrays([(*outer, k) for outer, _, _, k in shapes], real)
    if routine != "eigh":
        rights = _arrays([(*outer, k, n) for outer, _, n, k in shapes], dtype)
    table, blocks = [], 0
    for a, *results in zip(matrices, lefts, values, rights, strict=True):
        places = [result.data.ptr for result in results]
        table += [blocks, a.data.ptr, *(0, *a.strides)[-3:], *a.shape[-2:], *places]
        blocks += prod(a.shape[:-2])
    on_card = cupy.asarray(np.array([*table, 0], np.int64))  # the last number is for a failure
    columns = max(n for _, _, n, _ in shapes)
    threads = min(_MOST_THREADS, 2 * _LANES * -(-columns // (2 if routine == "qr" else 4)))
    launch = kernel("small.cu", routine, dtype, cupy.cuda.Device().id)
    launch.max_dynamic_shared_size_bytes = shared_bytes
    arguments = on_card, np.int32(len(matrices)), on_card[-1:]
    needed = max(_shared_bytes(routine, a) for a in matrices)
    launch((blocks,), (threads,), arguments, shared_mem=needed)
    if routine == "qr":
        return list(zip(lefts, rights, strict=True))
    if on_card[-1].item():
        raise np.linalg.LinAlgError("Jacobi's rotations did not converge")
    if routine == "eigh":
        return list(zip(values, lefts, strict=True))
    return [
        (vh.swapaxes(-1, -2), s, u.swapaxes(-1, -2)) if turn else (u, s, vh)
        for u, s, vh, turn in zip(lefts, values, rights, turned, strict=True)
    ]


def _shared_bytes(routine: str, a: Dense) -> int:
    height, width = a.shape[-2:]
    columns = min(height, width) if routine == "svd" else width
    square = columns**2 if routine == "svd" else 0
    return int((height * width + square + 2 * columns) * a.itemsize + 8 * columns)


def _arrays(shapes: Sequence[tuple[int, ...]], dtype: DType) -> list[Dense]:
    """In one allocation."""
    sizes = [prod(shape) * dtype.itemsize for shape in shapes]
    memory, arrays, start = cupy.empty(sum(sizes), np.uint8).data, [], 0
    for shape, size in zip(shapes, sizes, strict=True):
        arrays.append(cupy.ndarray(shape, dtype, memory + start))
        start += size
    return arrays
