"""A device's roof: the rates of a large product and of a large copy, measured once."""

import time
from functools import cache

import numpy as np

from tilewise.compute.backend import Backend, Buffer, Settings, choose_kernel
from tilewise.compute.samples import flat_copy, place, square_product
from tilewise.dtypes import FLOAT32, DType, arithmetic_type
from tilewise.tables import Instruction, Table
from tilewise.tables.build import make_map

_LONG_ENOUGH = 0.01  # seconds, for a product to show its rate
_EDGES = (256, 512, 1024, 2048, 4096)
_COPY_BYTES = 256 << 20  # past any cache
_ROUNDS = 3


@cache
def flop_rate(backend: Backend, dtype: DType, settings: Settings) -> float:
    wide = arithmetic_type(dtype)
    for n in _EDGES:
        table = square_product(dtype, n)
        values = np.random.default_rng(0).random(n * n, FLOAT32).astype(dtype)
        given, out = backend.upload(values.view(np.uint8)), backend.allocate(n * n * wide.itemsize)
        seconds = _best(backend, table, settings, out, [given, given], [wide.type(1)])
        if seconds > _LONG_ENOUGH:
            break
    return table.flops / seconds


@cache
def byte_rate(backend: Backend, settings: Settings) -> float:
    count = min(_COPY_BYTES, backend.capacity // 32) // FLOAT32.itemsize
    given, out = (backend.allocate(count * FLOAT32.itemsize) for _ in range(2))
    # Pages that were never written are all one page, which would be read from cache.
    clear = make_map((Instruction("zero", FLOAT32, ()),), np.array([[count]]), place(1), [])
    _best(backend, clear, settings, given)
    table = flat_copy(FLOAT32, count)
    return table.traffic / _best(backend, table, settings, out, [given])


def _best(
    backend: Backend,
    table: Table,
    settings: Settings,
    out: Buffer,
    inputs: list[Buffer] | tuple[()] = (),
    scalars: list[object] | tuple[()] = (),
) -> float:
    launch = choose_kernel(backend, table, settings).launch
    workspace, times = backend.allocate(launch.workspace), []
    repeats = 1 if backend.on_host else 4  # hides the cost of a launch and of waiting
    for _ in range(_ROUNDS):
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            launch.run(out, inputs, scalars, workspace)
        backend.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
