"""Times tilewise, its peers and the limit in turns, and checks what each of them returns."""

from collections.abc import Callable, Mapping
from functools import cache
from math import inf, nan
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from benchmarks.machine import Machine
from benchmarks.report import describe_error
from benchmarks.results import OURS, Row

Call: TypeAlias = Callable[[], Any]

# The largest error allowed in any element, as a share of the largest elements.
_TOLERANCE = {"float64": 1e-11, "complex128": 1e-11, "float32": 1e-4, "complex64": 1e-4}
_SHORT, _WARMING = 0.005, 3  # calls of under so many seconds are first repeated so often


class Limit(NamedTuple):
    """The fastest of some calls, times ``scale``."""

    name: str
    calls: Mapping[str, Call]
    scale: float = 1


def flops_per_term(dtype: str) -> int:
    return 8 if dtype.startswith("complex") else 2


def gemm_calls(
    machine: Machine, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor
) -> dict[str, Call]:
    """``c = a @ b`` by each BLAS at hand."""
    if a.itemsize == 2:
        return {"PyTorch": lambda: torch.mm(a, b, out=c)}
    name = "CuPy" if machine.on_gpu else "NumPy"
    matmul, (x, y, z) = machine.peers[name].matmul, map(machine.native, (a, b, c))
    return {"PyTorch": lambda: torch.mm(a, b, out=c), name: lambda: matmul(x, y, out=z)}


def gemm_limit(machine: Machine, dtype: str, flops: float) -> Limit:
    """The time for ``flops`` at the rate of a large square GEMM."""
    n = machine.extent(machine.choose(1152, 3072, 4096), 2)
    calls = gemm_calls(machine, *(machine.random((n, n), dtype) for _ in "abc"))
    return Limit("At the GEMM rate", calls, flops / (flops_per_term(dtype) * n**3))


def copy_limit(machine: Machine, traffic: float, nbytes: int | None = None) -> Limit:
    """The time to read or write ``traffic`` bytes at the rate of copying ``nbytes``."""
    nbytes = nbytes or machine.extent(machine.choose(2**27, 2**28, 2**30), 1)
    source, target = (machine.random([nbytes // 8], "float64") for _ in "st")
    calls: dict[str, Call] = {"PyTorch": lambda: target.copy_(source)}
    if not machine.on_gpu:
        parts = [(target.numpy()[p], source.numpy()[p]) for p in machine.parts(len(source))]
        calls["memcpy"] = lambda: machine.spread(lambda part: np.copyto(*part), parts)
    return Limit("At the copy rate", calls, traffic / (2 * source.nbytes))


@cache
def rates(machine: Machine, dtype: str, section: str) -> tuple[float, float]:
    """Flops of a GEMM and bytes of a copy in a second, measured anew for each section."""
    limits = gemm_limit(machine, dtype, 1), copy_limit(machine, 1)
    best = [inf, inf]
    for _ in range(machine.repeats + 1):
        for n, limit in enumerate(limits):
            for call in limit.calls.values():
                best[n] = min(best[n], machine.time(call, _calls(machine, best[n]))[0])
    return 1 / (best[0] * limits[0].scale), 1 / (best[1] * limits[1].scale)


def race(
    machine: Machine,
    row: Row,
    contestants: Mapping[str, Call],
    limit: Limit | None = None,
    *,
    expected: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    read: Callable[[str, Any], torch.Tensor] | None = None,
    tolerance: float | None = None,
    rounds: int = 1,
) -> None:
    """Fill in ``row``.

    Results are held against ``expected``, or else against the first peer's. They are found in
    ``out`` if all write there, or else by ``read`` from a contestant's name and what it returned.
    """
    for name in sorted(contestants, key=lambda name: name == OURS):
        try:
            if out is not None:
                out.fill_(nan)
            row.first_calls[name], result = machine.time(contestants[name])
            if out is None:
                result = read(name, result) if read else machine.tensor(result)
            else:
                result = out if expected is not None else out.clone()
            if expected is not None:
                _check(result, expected, tolerance or _TOLERANCE[row.dtype], whole=name == OURS)
            elif name == OURS:
                raise RuntimeError("no peer gave a result to check against")
            else:
                expected = result
            row.costs[name] = row.first_calls[name]
        except Exception as error:
            row.failures[name] = describe_error(error)
        result = None
    expected = None

    probes = dict.fromkeys(limit.calls if limit else (), inf)
    for turn in range(rounds * machine.repeats):
        for name in sorted(row.costs, key=lambda name: name != OURS):
            # A first call on a GPU may have been spent compiling.
            if (machine.on_gpu and turn == 0) or not _hopeless(row, name):
                _improve(machine, row.costs, name, contestants[name])
        for name in probes:
            _improve(machine, probes, name, limit.calls[name])
    if limit:
        row.limit, row.limit_name = limit.scale * min(probes.values()), limit.name


def _improve(machine: Machine, costs: dict[str, float], name: str, call: Call) -> None:
    # Else only those would find their memory in cache who follow a peer that shares it. And after a
    # long wait for a card, the host takes 200 µs more over its first call.
    calls, warming = _calls(machine, costs[name]), _WARMING * (costs[name] < _SHORT)
    costs[name] = min(costs[name], machine.time(call, calls, warming)[0])


def _calls(machine: Machine, seconds: float) -> int:
    """Enough calls back to back to hide the clock and, on a GPU, the wait for the first launch."""
    least = min(5, int(0.05 / seconds)) if machine.on_gpu else 1
    return max(1, least, int(0.001 / seconds))


def _hopeless(row: Row, name: str) -> bool:
    """Whether a peer is slow, and so far behind that another turn would change nothing."""
    cost = row.costs[name]
    behind_peers = cost > 0.01 and cost > 2.5 * (row.best_peer or inf)
    return name != OURS and (behind_peers or cost > max(1, 5 * row.costs.get(OURS, inf)))


def _check(result: torch.Tensor, expected: torch.Tensor, tolerance: float, whole: bool) -> None:
    """Compare every element of our result, and a sample of a peer's."""
    if result.shape != expected.shape or not result.is_contiguous():
        raise AssertionError(f"the result is not a contiguous array of {tuple(expected.shape)}")
    result, expected = (
        (torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in (result, expected)
    )
    sample = slice(None, None, 1009 if len(expected) > 10**6 else 1)
    scale = expected[sample].abs().max()
    if not whole:
        result, expected = result[sample], expected[sample]
    piece = 2**27 if result.is_cuda else 2**17 * torch.get_num_threads()
    pairs = zip(result.split(piece), expected.split(piece), strict=True)
    error = float(torch.stack([(x - y).abs_().max() for x, y in pairs]).max() / scale)
    if not error <= tolerance:
        raise AssertionError(f"wrong result, with a relative error of {error:.1e}")
