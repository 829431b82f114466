"""The same line of NumPy on its own arrays, or CuPy's, and on ours."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import tilewise as tw
from benchmarks.machine import Machine
from benchmarks.race import race
from benchmarks.results import OURS, Aim, Case, Row
from tilewise.arrays.functions import SUPPORTED
from tilewise.compute.selection import get_backend

# a and b are matrices of numbers from 0.1 to 0.9, j and k of integers, m a mask, s positive
# definite, and t a matrix to write to. p permutes the rows, and q picks from the vector v.
INDEXING = """
a[p]; a[:, p]; v[q]; a[m]; a[m[0]]; a[np.ix_(p, p)]; a[p, p]; np.take(a, p, 1); np.take(v, q)
put(t, p, b); put(t, m, 0.5); put(t, np.ix_(p, p), b); np.concatenate(many); np.stack(many)
np.concatenate(many, 1); np.vstack(many); a[k, j]; a[p, :]; np.concatenate(many, None)
"""
FUNCTIONS = """
a.sum(); a.sum(0); a.sum(1); a.prod(0); a.min(); a.max(0); m.any(); m.all(0); a.mean(); a.var()
a.std(0); a.argmax(); a.argmin(0); a.argmax(1); np.count_nonzero(m); np.ptp(a); np.average(a, 0, b)
np.nansum(a); np.nanmean(a, 0); np.nanmax(a); np.nanstd(a); np.nanargmax(a, 1); np.nancumsum(v)
a.cumsum(0); a.cumsum(1); v.cumsum(); a.cumprod(1); np.diff(a); np.sort(a); np.argsort(a)
np.partition(v, 5)[5]; np.searchsorted(np.sort(a[0]), b); np.median(a); np.quantile(a, 0.3, 1)
np.nanmedian(a, 1); np.nonzero(m)[0]; np.argwhere(m); np.unique(k); np.isin(k, p[:5])
np.bincount(q); np.take_along_axis(a, k, 1); np.where(m, a, b); np.clip(a, 0.2, 0.7); np.round(a, 1)
np.isclose(a, b); np.allclose(a, a); np.array_equal(a, a); np.nan_to_num(a); a.astype("f4")
a.copy(); a.T.copy(); a[1, 2]; a[1:, ::2].copy(); a.reshape(-1)[5]; np.flip(a).copy(); a @ b
a @ a[0]; np.vdot(a, b); np.outer(a[0], b[0]); np.kron(a, b[:2, :2]); np.tensordot(a, b)
np.einsum("ij,ij->i", a, b); np.trace(a); np.diagonal(a).copy(); np.diag(a[0]); np.triu(a)
np.concatenate([a, b]); np.stack([a, b], 2); np.block([[a, b], [b, a]]); np.split(a, [5])[1].copy()
np.roll(a, 3, 1); np.repeat(a, 2, 0); np.tile(a, 2); np.pad(a, 2); np.delete(a, 3, 0)
np.zeros_like(a); np.full_like(a, 2); np.meshgrid(a[0], b[0])[0]; np.cross(a[:, :3], b[:, :3])
np.fft.fft(a); np.fft.rfftn(a); np.linalg.norm(a); np.linalg.norm(a, 1); np.linalg.solve(s, b)
np.linalg.inv(s); np.linalg.cholesky(s); np.linalg.slogdet(s)[1]; np.linalg.eigvalsh(s)
np.linalg.svd(a, compute_uv=False); abs(np.linalg.qr(s)[1]); np.linalg.matrix_power(s, 3)
"""
_OF_INTEGERS = ("bitwise", "invert", "shift")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().replace("\n", ";").split(";")]


def _ufuncs() -> Iterator[str]:
    for name in sorted(SUPPORTED):
        operands = ("k", "k % 8") if any(word in name for word in _OF_INTEGERS) else ("a", "b")
        operands = ("a + 1",) if name == "arccosh" else operands
        yield f"np.{name}({', '.join(operands[: getattr(np, name).nin])})"


def indexing(machine: Machine) -> Iterator[Case]:
    for full in (100, 1000, machine.choose(1500, 1500, 4000)):
        extent, section = max(machine.extent(full, 2), 8), f"Indexing and joining, {full}² elements"
        for line in _lines(INDEXING):
            yield _case(machine, section, line, extent, Aim("peer", "each", 0.5))
    for full in () if machine.on_gpu else (100, 1000):
        extent, section = max(machine.extent(full, 2), 8), f"Memory of indexing, {full}² elements"
        for line in _lines(INDEXING):
            if not line.startswith("put"):
                measure = partial(_memory, line, extent)
                yield Case(section, line, "float64", measure, (Aim("limit", "each", 0.5),))


def namespace(machine: Machine) -> Iterator[Case]:
    large = machine.extent(machine.choose(1500, 1500, 4000), 2)
    for size, extent in (("small", 16), ("large", max(large, 8))):
        for line in (*_lines(FUNCTIONS), *_ufuncs()):
            if machine.on_gpu and "np.block" in line:  # which CuPy lacks
                continue
            yield _case(machine, f"NumPy's functions, {size}", line, extent)


def _case(machine: Machine, section: str, line: str, extent: int, *aims: Aim) -> Case:
    def precompile() -> None:
        for call in _contestants(machine, line, extent).values():
            call()

    return Case(section, line, "float64", partial(_race, machine, line, extent), aims, precompile)


def put(target: Any, key: Any, value: Any) -> Any:
    target[key] = value
    return target


@cache
def _operand(name: str, n: int, wrap: Callable[[Any], Any]) -> Any:
    """Made by ``wrap`` from NumPy's array."""
    rng = np.random.default_rng(0)
    if name == "many":
        return [wrap(x) for x in rng.random((2000, 4, 8))]
    if name in "jkq":
        ranges = {"j": (-n, n, (n, n)), "k": (0, n, (n, n)), "q": (0, n * n, n * n)}
        return wrap(np.random.default_rng(ord(name)).integers(*ranges[name]))
    a, b = rng.uniform(0.1, 0.9, (2, n, n))
    if name == "s":
        return wrap((a + a.T) / n + 2 * np.eye(n))
    return wrap(a > b if name == "m" else {"a": a, "b": b, "t": a, "v": a.ravel()}[name])


def operands(line: str, n: int, wrap: Callable[[Any], Any]) -> dict[str, Any]:
    """Those that a line names."""
    used = {*"abjkmqstv", "many"}.intersection(compile(line, "line", "eval").co_names)
    given = {name: _operand(name, n, wrap) for name in used}
    if "t" in given:
        given["t"] = given["t"].copy()
    return {"np": np, "put": put, "p": np.random.default_rng(0).permutation(n), **given}


def _memory(line: str, extent: int, row: Row) -> None:
    """The peak of a call, with its result."""
    ours = operands(line, extent, tw.asarray)
    eval(code := compile(line, "line", "eval"), ours)
    get_backend("cpu").release()  # a block that is reused would not be seen
    tracemalloc.start()
    try:
        result = eval(code, ours)
        row.costs[OURS] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    row.unit, row.limit, row.limit_name = "B", result.nbytes, "The result"


def _contestants(machine: Machine, line: str, extent: int) -> dict[str, Callable[[], Any]]:
    peer, code = "CuPy" if machine.on_gpu else "NumPy", compile(line, "line", "eval")
    ours = operands(line, extent, tw.asarray)
    theirs = operands(line, extent, machine.peers[peer].array)
    theirs["p"] = machine.peers[peer].asarray(theirs["p"])
    return {OURS: partial(eval, code, ours), peer: partial(eval, code, theirs)}


def _race(machine: Machine, line: str, extent: int, row: Row) -> None:
    library = machine.peers["CuPy" if machine.on_gpu else "NumPy"]

    def read(_: str, result: Any) -> torch.Tensor:
        if isinstance(result, tw.Array):
            result = library.from_dlpack(result.copy())
        # The check is relative to the largest element, which must not be 0.
        return torch.from_dlpack(
            library.append(library.full(1, 1e-300), library.asarray(result, complex))
        )

    race(machine, row, _contestants(machine, line, extent), read=read, tolerance=1e-9)
