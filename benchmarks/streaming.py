"""Work that is bound by memory: permutations and vector operations."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import permutations

import numpy as np
import torch

from benchmarks.machine import Machine
from benchmarks.race import Call, copy_limit, race
from benchmarks.results import OURS, Aim, Case, Row

_CPU_SHAPES = ((64, 64, 32, 64), (54, 53, 55, 53))


def permutation(machine: Machine) -> Iterator[Case]:
    if machine.on_gpu:
        aims = (Aim("limit", "mean", 0.85, 0.95), Aim("limit", "worst", 0.7))
    else:
        aims = (Aim("limit", "mean", 0.6, 0.9),)
    for dtype in machine.types():
        for full in [(96,) * 4] if machine.on_gpu else _CPU_SHAPES:
            shape = [machine.extent(extent, 4) for extent in full]
            section = f"Permutation of {'×'.join(map(str, shape))}"
            for order in map("".join, permutations("abcd")):
                yield Case(section, order, dtype, partial(_permute, machine, shape, order), aims)


def _permute(machine: Machine, shape: Sequence[int], order: str, row: Row) -> None:
    source = machine.random(shape, row.dtype)
    moved = source.permute(["abcd".index(index) for index in order])
    out = machine.empty(moved.shape, row.dtype)
    A, B, names = machine.shared(source), machine.shared(out), ",".join(order)
    x, view, y = map(machine.native, (source, moved, out))

    def ours() -> None:
        B[names] = A["a,b,c,d"]

    contestants: dict[str, Call] = {OURS: ours, "PyTorch": lambda: out.copy_(moved)}
    if cupy := machine.peers.get("CuPy"):
        contestants["CuPy"] = lambda: cupy.copyto(y, view)
    else:
        parts = [(y[part], view[part]) for part in machine.parts(len(y))]
        contestants["NumPy"] = lambda: machine.spread(lambda part: np.copyto(*part), parts)
    if pytblis := machine.peers.get("pytblis"):
        contestants["pytblis"] = lambda: pytblis.add(x, y, "abcd", order, alpha=1, beta=0)
    row.traffic = 2 * source.nbytes
    race(machine, row, contestants, copy_limit(machine, row.traffic, source.nbytes), out=out)


def vector(machine: Machine) -> Iterator[Case]:
    aims = (Aim("limit", "each", 0.85, 1),)
    nbytes = machine.extent(machine.choose(2**27, 2**28, 2**30), 1)
    for dtype in machine.types():
        length = nbytes // np.dtype(dtype).itemsize
        for name, measure in (("a*x + b*y - z", _fused), ("dot", _dot), ("norm", _norm)):
            yield Case("Vector operations", name, dtype, partial(measure, machine, length), aims)


def _fused(machine: Machine, length: int, row: Row) -> None:
    a, b = 1.5, -0.25
    x, y, z, w = tensors = [machine.random([length], row.dtype) for _ in "xyzw"]
    X, Y, Z, W = map(machine.shared, tensors)
    arrays = [machine.native(tensor) for tensor in tensors]

    def ours() -> None:
        W["i"] = a * X["i"] + b * Y["i"] - Z["i"]

    def in_cache(part: slice) -> None:
        for start in range(part.start, part.stop, 2**15):
            p, q, r, s = (array[start : min(start + 2**15, part.stop)] for array in arrays)
            np.subtract(a * p + b * q, r, out=s)

    contestants: dict[str, Call] = {
        OURS: ours,
        "PyTorch": lambda: torch.mul(x, a, out=w).add_(y, alpha=b).sub_(z),
    }
    if cupy := machine.peers.get("CuPy"):
        kernel = cupy.ElementwiseKernel("T a, T b, T x, T y, T z", "T w", "w = a * x + b * y - z")
        contestants["CuPy"] = partial(kernel, a, b, *arrays)
    else:
        contestants["NumPy"] = partial(machine.spread, in_cache, machine.parts(length))
    row.traffic = 4 * x.nbytes
    race(machine, row, contestants, copy_limit(machine, row.traffic, x.nbytes), out=w, rounds=2)


def _dot(machine: Machine, length: int, row: Row) -> None:
    # With a mean of one, the sum does not cancel and a relative error means something.
    x, y = (machine.random([length], row.dtype).add_(1) for _ in "xy")
    (X, Y), (p, q) = map(machine.shared, (x, y)), map(machine.native, (x, y))
    contestants = {
        OURS: lambda: X["i"].dot(Y["i"]),
        "PyTorch": lambda: torch.dot(x, y).item(),
        "CuPy" if machine.on_gpu else "NumPy": lambda: p.dot(q).item(),
    }
    _race_to_a_scalar(machine, row, contestants, (x, y), torch.dot(_double(x), _double(y)))


def _norm(machine: Machine, length: int, row: Row) -> None:
    x = machine.random([length], row.dtype)
    X, p, name = machine.shared(x), machine.native(x), "CuPy" if machine.on_gpu else "NumPy"
    contestants = {
        OURS: lambda: X["i"].norm(),
        "PyTorch": lambda: torch.vdot(x, x).real.item() ** 0.5,
        name: lambda: machine.peers[name].linalg.norm(p).item(),
    }
    _race_to_a_scalar(machine, row, contestants, (x,), torch.linalg.vector_norm(_double(x)))


def _double(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _race_to_a_scalar(
    machine: Machine,
    row: Row,
    contestants: dict[str, Call],
    inputs: Sequence[torch.Tensor],
    expected: torch.Tensor,
) -> None:
    row.traffic = sum(tensor.nbytes for tensor in inputs)
    limit = copy_limit(machine, row.traffic, inputs[0].nbytes)
    # A BLAS adds up millions of float32 terms in a few running sums, and loses digits.
    tolerance = 1e-2 if row.dtype in ("float32", "complex64") else None
    race(machine, row, contestants, limit, expected=expected, tolerance=tolerance, rounds=2)
