"""Joins packed arrays on a card, and indexes one by lists, each in one launch.

CuPy would need a view of every array, and would wrap round a position that is out of range. These
are to be called within the back end's ``library_calls``.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Buffer
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.compute.cuda.portable import AllocatingGpu, Plain, moved_type
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints

MOST_LISTS, MOST_PICKED = 4, 2**31
_THREADS = 256
_SIGNATURES = {"join": "PPqq", "pick": ("P", "P", "P", "q", "PqII" * MOST_LISTS + "4I")}


class Numbers(NamedTuple):
    """Positions along one axis, as a ``List`` of ``moves.cu``."""

    address: int
    extent: int
    repeats: int
    length: int


def join(gpu: AllocatingGpu, out: Buffer, parts: Sequence[int], bounds: Ints, dtype: DType) -> None:
    """Each row of the result is that row of every part, between their ``bounds``."""
    table = gpu.upload(np.append(np.fromiter(parts, np.int64), bounds).view(np.uint8))
    elements = out.nbytes // dtype.itemsize
    _launcher(gpu, "join", dtype, elements)(out.address, table.address, len(parts), elements)


def pick(
    gpu: AllocatingGpu,
    picked: Buffer,
    whole: Buffer,
    dtype: DType,
    lists: Sequence[Numbers],
    sides: tuple[int, int, int],
    outside: Buffer | None = None,
    writes: bool = False,
) -> None:
    """``sides`` are the extents of ``picked`` before, along and after the lists."""
    outer, count, inner = sides
    elements, padding = outer * count * inner, [lists[0]] * (MOST_LISTS - len(lists))
    key = (*chain(*lists, *padding), elements, count, inner, len(lists))
    flag = 0 if outside is None else outside.address
    _launcher(gpu, "pick", dtype, elements)(picked.address, whole.address, flag, writes, *key)


@lru_cache(256)
def _launcher(gpu: AllocatingGpu, entry: str, dtype: DType, elements: int) -> Launcher:
    code = Code.of("moves.cu", entry, ELEMENT=moved_type(dtype), THREADS=_THREADS)
    return Plain(gpu).launcher(code, Grid(-(-elements // _THREADS), _THREADS), _SIGNATURES[entry])
