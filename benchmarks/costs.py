"""What is paid beside the arithmetic: memory, overhead on each statement, planning and start-up."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import tilewise as tw
from benchmarks.dense import einsum_calls, operands, tccg_case
from benchmarks.machine import Machine
from benchmarks.race import Call, Limit, race
from benchmarks.results import OURS, Aim, Case, Row
from benchmarks.sparse import as_sparse, at_random, blocks, even
from tilewise.compute.selection import get_backend

_WITHIN_THE_LIMIT = (Aim("limit", "each", 1),)
_SMALLEST_MEASURED = 2**20  # bytes; allocators blur anything finer


def memory(machine: Machine) -> Iterator[Case]:
    for dtype in machine.types():
        for name in ("abcd-dbea-ec", "ab-cad-dcb", "abcdef-dega-gfbc", "abcd-aebf-fdec"):
            measure = partial(_extra_memory, machine, *tccg_case(machine, name, dtype))
            yield Case("Extra memory", name, dtype, measure, _WITHIN_THE_LIMIT)


def _extra_memory(machine: Machine, subscripts: str, extents: Mapping[str, int], row: Row) -> None:
    a, b = operands(machine, row, subscripts, extents)
    for name, call in einsum_calls(machine, subscripts, a, b).items():
        result = row.traffic - a.nbytes - b.nbytes
        row.costs[name] = max(_peak_growth(machine, call) - result, _SMALLEST_MEASURED)
    row.unit, row.limit, row.limit_name = "B", row.traffic, "Operands and result"
    row.flops = row.traffic = 0


def _peak_growth(machine: Machine, call: Call) -> int:
    """The most bytes that a call adds to what the process holds on its device."""
    call()  # the first also loads code and compiles
    if machine.on_gpu:
        return _peak_on_card(machine.peers["CuPy"], call)
    get_backend("cpu").release()  # blocks that are kept for reuse would hide our scratch
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _resident_peak()
    call()
    return _resident_peak() - before


def _peak_on_card(cupy: Any, call: Call) -> int:
    """A call draws on PyTorch's pool or on CuPy's, which is also ours."""
    changes = [0]

    class Ledger(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, *, mem_size: int, **_: Any) -> None:
            changes.append(mem_size)

        def free_postprocess(self, *, mem_size: int, **_: Any) -> None:
            changes.append(-mem_size)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with Ledger():
        call()
    return max(accumulate(changes)) + torch.cuda.max_memory_allocated() - before


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def overhead(machine: Machine) -> Iterator[Case]:
    aims = (Aim("limit", "each", 1, 3),)
    for dtype in machine.types():
        for name in ("einsum", "expression"):
            yield Case("Cached 8×8 product", name, dtype, partial(_small_product, machine), aims)


def _small_product(machine: Machine, row: Row) -> None:
    a, b = (machine.random((8, 8), row.dtype) for _ in "ab")
    A, B = (tw.asarray(machine.native(x)) for x in (a, b))
    C = tw.zeros((8, 8), dtype=row.dtype)

    def expression() -> tw.Array:
        C["i,j"] = A["i,k"] * B["k,j"]
        return C

    contestants = einsum_calls(machine, "ik,kj->ij", a, b)
    contestants[OURS] = (
        partial(tw.einsum, "ik,kj->ij", A, B) if row.name == "einsum" else expression
    )
    numpy = partial(np.einsum, "ik,kj->ij", a.cpu().numpy(), b.cpu().numpy(), optimize=True)
    race(machine, row, contestants, Limit("numpy.einsum", {"NumPy": numpy}), rounds=8)


def planning(machine: Machine) -> Iterator[Case]:
    for dtype in machine.types():
        for fill in (0.02, 0.1, 0.7):
            name, measure = f"{fill:.0%} of tiles stored", partial(_planning, machine, fill)
            yield Case("Planning a million tile pairs", name, dtype, measure, _WITHIN_THE_LIMIT)


def _planning(machine: Machine, fill: float, row: Row) -> None:
    """The first product of a new pattern, less the second. Round one also compiles the kernels."""
    side = even(2 * machine.extent(round((1e6 / fill**2) ** (1 / 3)), 3), 2)
    row.costs[OURS] = inf
    for seed in range(machine.repeats):
        pattern = at_random(fill, seed)
        a, b = (blocks(machine, row.dtype, side, side, pattern) for _ in "ab")
        call = partial(tw.einsum, "ik,kj->ij", as_sparse(machine, a), as_sparse(machine, b))
        (first, _), (second, result) = machine.time(call), machine.time(call)
        row.first_calls.setdefault(OURS, first)
        row.costs[OURS] = min(row.costs[OURS], max(first - second, 1e-6))
    vector = machine.random(side.shape, row.dtype)
    found, expected = machine.tensor(result) @ vector, a.dense @ (b.dense @ vector)
    if not torch.dist(found, expected) <= 1e-4 * expected.norm():
        raise AssertionError("wrong result")
    x = np.random.default_rng(0).random([machine.extent(2048, 3)] * 2)
    with threadpool_limits(1):
        row.limit = machine.time(partial(np.matmul, x, x))[0]
    row.limit_name = "2048³ GEMM on one thread"


def startup(machine: Machine) -> Iterator[Case]:
    yield Case("Import", "import tilewise", "", _importing, (Aim("limit", "each", 1 / 3),))
    cache = tempfile.TemporaryDirectory()
    for name, allowed in (("empty kernel cache", 30), ("warm kernel cache", 3)):
        measure = partial(_example, machine, cache, allowed)
        yield Case("A ten-line program", name, "", measure, _WITHIN_THE_LIMIT)


def _python(*arguments: str, **variables: str) -> tuple[float, str]:
    """The seconds that a new interpreter takes, and its output."""
    start = time.perf_counter()
    run = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    if run.returncode:
        raise RuntimeError(run.stderr[-250:])
    return time.perf_counter() - start, run.stdout


def _importing(row: Row) -> None:
    program = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"
    rounds = [
        [_python("-c", program.format(m))[1] for m in ("tilewise", "numpy")] for _ in range(3)
    ]
    row.costs[OURS], row.limit = np.array(rounds, float).min(axis=0).tolist()
    row.limit_name = "import numpy"


def _example(
    machine: Machine, cache: tempfile.TemporaryDirectory, allowed: float, row: Row
) -> None:
    caches = {f"{name}_CACHE_DIR": f"{cache.name}/{name}" for name in ("TILEWISE", "NUMBA", "CUPY")}
    run = partial(_python, str(Path(__file__).with_name("example.py")), machine.device, **caches)
    if row.name.startswith("warm") and not os.listdir(cache.name):
        run()
    row.costs[OURS], row.limit, row.limit_name = run()[0], allowed, "Allowed"
