"""The one pass over a slice's products. ``energy.cu`` is the same for a card.

A piece of work gathers W in a cube and in the cube's five transposes, so each element of X is read
once, along its lines. Each piece has its own sum, which makes the bits the same on any threads.
"""

import math
import pkgutil
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.triples.layout import Sizes, Tables
from tilewise.compute import HostKernel

_BOX = 16
# Strides in W, which are odd so that neighbours do not share the sets of a cache.
_ROW = _BOX + 1
_PLANE = _BOX * _ROW + 9
_CUBE = _BOX * _PLANE + 9


class Factors(NamedTuple):
    pairs: Floats  # [term, i, j, a, b]
    singles: Floats  # [term, k, c]
    energies: Floats  # of the occupied orbitals, and then of the virtual ones


class HostPass:
    """For the CPU. It fetches the products from any other device that is no CUDA card."""

    box, alignment = _BOX, 1

    def __init__(
        self, tables: Tables, sizes: Sizes, pairs: tw.Array, singles: tw.Array, energies: Floats
    ) -> None:
        self._arguments = tables, sizes, Factors(_on_host(pairs), _on_host(singles), energies)
        self._threads, self._most_cubes = tw.get_options()["threads"], sizes.most_cubes
        self._scratch, self._sums = np.empty((self._threads, 6 * _CUBE)), list[float]()

    def add(self, products: tw.Array, first: int, count: int) -> None:
        """The energy of so many triples."""
        sums = np.zeros(count * self._most_cubes)
        ends = np.unique(np.linspace(0, len(sums), 8 * self._threads + 1).astype(np.int64))
        ranges = np.column_stack([ends[:-1], ends[1:], 0 * ends[1:]])
        arguments = *self._arguments, _on_host(products), first, self._scratch, sums
        _energies.spread(ranges, self._threads, *arguments)
        self._sums.append(float(sums.sum()))

    def take(self) -> float:
        """What was added since the last time."""
        sums, self._sums = self._sums, []
        return math.fsum(sums)


class CudaPass:
    box, alignment, _THREADS = 8, 8, 256

    def __init__(
        self, tables: Tables, sizes: Sizes, pairs: tw.Array, singles: tw.Array, energies: Floats
    ) -> None:
        self._stream = stream = tw.compute.cuda.new_stream(pairs.device)
        self._function = tw.compute.cuda.function(cuda_source(), "energies", device=pairs.device)
        self._most_cubes = sizes.most_cubes
        self._sums = tw.zeros(
            sizes.edge**3 * sizes.most_cubes, device=pairs.device, distribution="replicated"
        )
        held = *map(stream.upload, tables), pairs, singles, stream.upload(energies), self._sums
        self._arguments = *held, *map(np.int64, sizes)

    def add(self, products: tw.Array, first: int, count: int) -> None:
        grid, arguments = (self._most_cubes, count), (products, np.int64(first), *self._arguments)
        self._stream.launch(self._function, grid, self._THREADS, *arguments)

    def take(self) -> float:
        total = float(self._sums.sum())
        self._sums.fill(0)
        return total


def cuda_source() -> str:
    return (pkgutil.get_data("tilewise.chem.triples", "energy.cu") or b"").decode()


def _on_host(array: tw.Array) -> Floats:
    return np.ascontiguousarray(array) if array.device == "cpu" else array.to_numpy()


def _place(order: int, n: int) -> int:
    """Of the orders 012, 120, 201, 021, 102 and 210."""
    return (order + n) % 3 if order < 3 else (order - n) % 3


def _quotient(r: int, p: int) -> int:
    """The order s with s[p[n]] = r[n]."""
    return (r + 6 - p) % 3 if (r < 3) == (p < 3) else 3 + (r + p) % 3


def _stride(axis: int) -> int:
    return _PLANE if axis == 0 else _ROW if axis == 1 else 1


def _gather(
    tables: Tables, sizes: Sizes, x: Floats, ijk: Indices, cube: Indices, r: int, p: int, w: Floats
) -> None:
    """Add X for the order p of the triple and the order r of the cube's boxes."""
    i, j, k = ijk[_place(p, 0)], ijk[_place(p, 1)], ijk[_place(p, 2)]
    u0, u1, u2 = _place(r, 0), _place(r, 1), _place(r, 2)
    a, b, c = (
        tables.boxes[4 * cube[u0] :],
        tables.boxes[4 * cube[u1] :],
        tables.boxes[4 * cube[u2] :],
    )
    pair = tables.pairs[5 * ((i * sizes.boxes + cube[u0]) * sizes.boxes + cube[u1]) :]
    line = tables.lines[2 * ((j * sizes.o + k) * sizes.blocks + c[0]) :]
    sign = 1.0 * pair[4] * line[1]
    if sign == 0:
        return
    tile = i // sizes.edge
    slot = 0 if tile == ijk[0] // sizes.edge else 1 if tile == ijk[1] // sizes.edge else 2
    x = x[slot * sizes.slot + pair[0] + (line[0] + c[1]) * pair[3] :]
    w = w[_quotient(r, p) * _CUBE :]
    # Mirrored boxes are stored the other way round.
    count, length, across, along = a[3], b[3], _stride(u0), _stride(u1)
    if pair[4] < 0:
        count, length, across, along = length, count, along, across
    # Touching all of it first lets many more cache lines come from memory at once.
    touched = 0.0
    for q in range(0, count * length, 8):
        for m in range(c[3]):
            touched += x[m * pair[3] + q]
    w[_CUBE - 1] = touched
    for n in range(count):
        for m in range(c[3]):
            source, target = x[m * pair[3] + n * length :], w[m * _stride(u2) + n * across :]
            for q in range(length):
                target[q * along] += sign * source[q]


def _connected(sizes: Sizes, w: Floats, length: int, gap: float, last: Floats) -> float:
    """Σ W Z along a row of the cube, in which Z then takes the place of W."""
    total = 0.0
    for q in range(length):
        w0, w1, w2, weight = w[q], w[q + _CUBE], w[q + 2 * _CUBE], 1 / (gap - last[q])
        even = w0 + w1 + w2
        if sizes.orders == 3:
            w[q] = w[q + _CUBE] = w[q + 2 * _CUBE] = even * weight
            total += even * even * weight
            continue
        odd = w[q + 3 * _CUBE] + w[q + 4 * _CUBE] + w[q + 5 * _CUBE]
        part = 0.0
        for s in range(6):
            z = (3 * w[q + s * _CUBE] + (even - 2 * odd if s < 3 else odd - 2 * even)) * weight
            part += z * w[q + s * _CUBE]
            w[q + s * _CUBE] = z
        total += part
    return total


def _disconnected(
    sizes: Sizes,
    factors: Factors,
    ijk: Indices,
    s: int,
    a: Indices,
    b: Indices,
    c: Indices,
    z: Floats,
) -> float:
    """Σ U Z for one order of the cube. The triple is turned in its place, so that rows are read."""
    o, v, back, length, total = sizes.o, sizes.v, _quotient(0, s), c[3], 0.0
    i, j, k = ijk[_place(back, 0)], ijk[_place(back, 1)], ijk[_place(back, 2)]
    for term in range(sizes.terms):
        pairs, singles = factors.pairs[term * o * o * v * v :], factors.singles[term * o * v :]
        for m in range(a[2], a[2] + a[3]):
            ac, kc = pairs[((i * o + k) * v + m) * v + c[2] :], singles[k * v + c[2] :]
            for n in range(b[2], b[2] + b[3]):
                bc, row = (
                    pairs[((j * o + k) * v + n) * v + c[2] :],
                    z[(m - a[2]) * _PLANE + (n - b[2]) * _ROW :],
                )
                ab, jb, ia = (
                    pairs[((i * o + j) * v + m) * v + n],
                    singles[j * v + n],
                    singles[i * v + m],
                )
                part = 0.0
                for q in range(length):
                    part += row[q] * (ab * kc[q] + jb * ac[q] + ia * bc[q])
                total += part
    return total


def _cube_energy(
    tables: Tables, sizes: Sizes, factors: Factors, ijk: Indices, cube: Indices, w: Floats
) -> float:
    a, b, c = tables.boxes[4 * cube[0] :], tables.boxes[4 * cube[1] :], tables.boxes[4 * cube[2] :]
    e, ev, total = factors.energies, factors.energies[sizes.o :], 0.0
    for m in range(a[3]):
        for n in range(b[3]):
            gap = e[ijk[0]] + e[ijk[1]] + e[ijk[2]] - ev[a[2] + m] - ev[b[2] + n]
            total += _connected(sizes, w[m * _PLANE + n * _ROW :], c[3], gap, ev[c[2] :])
    for s in range(sizes.orders):
        total += _disconnected(sizes, factors, ijk, s, a, b, c, w[s * _CUBE :])
    return total


@HostKernel
def _energies(
    begin: int,
    end: int,
    thread: int,
    tables: Tables,
    sizes: Sizes,
    factors: Factors,
    x: Floats,
    first: int,
    scratch: Floats,
    sums: Floats,
) -> None:
    w = scratch[thread * 6 * _CUBE :]
    for piece in range(begin, end):
        ijk, number = (
            tables.triples[5 * (first + piece // sizes.most_cubes) :],
            piece % sizes.most_cubes,
        )
        if number >= ijk[4]:
            continue
        cube = tables.cubes[3 * (ijk[3] + number) :]
        for r in range(sizes.orders):
            for n in range(tables.boxes[4 * cube[0] + 3] * _PLANE):
                w[r * _CUBE + n] = 0
        for r in range(sizes.orders):
            for p in range(sizes.orders):
                _gather(tables, sizes, x, ijk, cube, r, p, w)
        repeats = 6 if cube[0] == cube[2] else 2 if cube[0] == cube[1] or cube[1] == cube[2] else 1
        weight = 2 if sizes.orders == 6 and ijk[0] > ijk[1] > ijk[2] else 1
        sums[piece] = weight * _cube_energy(tables, sizes, factors, ijk, cube, w) / repeats
