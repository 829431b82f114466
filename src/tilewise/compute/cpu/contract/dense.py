"""The packing kernel for any strided contraction: builds the tables that its loops follow."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import blocking, driver
from tilewise.compute.cpu.contract.blocking import A, B, C
from tilewise.compute.cpu.contract.micro import Shape, shape_for
from tilewise.compute.cpu.contract.pack import Axis, in_vectors, offsets_of, plan_packing
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.reduce import Fold, in_two_passes, prepare_fold
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, balance, bind, useful_threads
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.tables import Contraction, Dim
from tilewise.tables.elementwise import Ints
from tilewise.tables.program import copy_program

_LEAST_PART = 1536  # terms in one part of a split sum


class _Kind(NamedTuple):
    """The indices of one shape of block, fastest first. The first ``run`` are padded as one."""

    dims: list[Dim]
    run: int

    @property
    def size(self) -> int:
        return prod(dim.extent for dim in self.dims)

    def axes(self, tensor: int) -> list[Axis]:
        return [Axis(dim.extent, dim[tensor]) for dim in self.dims]

    def vectors(self, width: int) -> int:
        length = prod(dim.extent for dim in self.dims[: self.run])
        return ceil(length / width) * (self.size // length)


def prepare_dense(machine: Machine, table: Contraction, settings: Settings) -> Launch:
    batch, m, n, k = table.sizes
    outputs = batch * m * n
    # Few outputs cannot occupy many threads, but parts of their sums can. The number of parts
    # never depends on the threads, and so neither do the bits.
    most = min(64, k // _LEAST_PART, (m + n) * k // (4 * m * n), (1 << 22) // outputs)
    if most < 2 or outputs > 1 << 18:
        return _prepare(machine, table, settings.threads, 1)
    parts, stride, groups = 1 << most.bit_length() - 1, outputs, []
    kept = []
    for dims in (table.batch, table.m, table.n):
        groups.append(tuple(dim._replace(c=(stride := stride // dim.extent)) for dim in dims))
        kept += [(old.extent, old.c, new.c) for old, new in zip(dims, groups[-1], strict=True)]
    a, b, c = table.offsets
    partial = replace(
        table, batch=groups[0], m=groups[1], n=groups[2], offsets=(a, b, 0), accumulate=False
    )
    axes = np.array([[*kept, (parts, 0, outputs)]], np.int64)
    box, dtype = Boxes(axes[..., 0], np.array([[c, 0]]), axes[..., 1:]), table.out_dtype
    fold = Fold(
        "sum", copy_program(dtype, dtype), box, len(kept), np.arange(2), True, table.accumulate
    )
    return in_two_passes(
        _prepare(machine, partial, settings.threads, parts),
        prepare_fold(machine, fold, settings.threads),
        parts * outputs * dtype.itemsize,
        0,
        (dtype.type(1),),
    )


def _prepare(machine: Machine, table: Contraction, threads: int, parts: int) -> Launch:
    shape = shape_for(machine, table.dtype)
    table, swapped, scatters = blocking.orient(table, shape)
    batch, m, n, k = table.sizes
    cycles = batch * m * n * blocking.cycles_per_output(table, shape, scatters)
    threads = useful_threads(threads, (cycles + 100 * batch + table.traffic / 16) / 3)
    budget = blocking.budget_for(machine, table, shape)
    chunks = blocking.choose_chunks(table, shape, budget)
    finest = (batch, ceil(m / shape.rows), ceil(n / shape.columns))
    _, *cuts = blocking.split_work(table, shape, threads, finest, parts)
    if cuts != [1, 1]:
        shares = (ceil(size / cut) for size, cut in zip((m, n), cuts, strict=True))
        rows, columns = (
            ceil(s / ceil(s / most)) for s, most in zip(shares, budget[:2], strict=True)
        )
        chunks = blocking.choose_chunks(table, shape, budget._replace(m=rows, n=columns), chunks[2])

    # Within and between blocks, indices are ordered as in the tensor with the most traffic.
    by_m, by_n, by_k = (A if k > 2 * n else C), (B if k > 2 * m else C), (A if m > n else B)
    m_boxes, m_offsets, m_kind = _blocks(table.m, chunks[0], by_m)
    n_boxes, n_offsets, n_kind = _blocks(table.n, chunks[1], by_n)
    k_boxes, k_offsets, k_kind = _blocks(table.k, chunks[2], by_k)
    m_kinds = [_unpadded(dims, by_m, A, shape.rows) for dims in m_boxes]
    n_kinds = [
        _unpadded(dims, by_n, B, shape.lanes) if scatters else _padded(dims, shape.lanes)
        for dims in n_boxes
    ]
    k_kinds = [_Kind(dims, 0) for dims in k_boxes]

    tables, size, out_size = Tables(), table.dtype.itemsize, table.out_dtype.itemsize
    sizes = np.array([size, size, out_size])
    depth = k_kinds[0].size
    strips, packings, room, lines = [], [], [], 0
    for tensor, kinds, width, extent in ((A, m_kinds, shape.rows, m), (B, n_kinds, shape.lanes, n)):
        # An odd number of lines keeps neighbouring strips in different cache sets.
        strips.append((ceil(depth * width * shape.dtype.itemsize / LINE) | 1) * LINE)
        room.append(strips[-1] * max(kind.vectors(width) for kind in kinds))
        prefetched = blocking.is_narrow(table) and batch * extent * k * size > machine.level2
        plans = [
            plan_packing(
                tables,
                table.dtype,
                width,
                strips[-1],
                kind.axes(tensor),
                kind.run,
                summed.axes(tensor),
                prefetched=prefetched,
            )
            for kind, summed in product(kinds, k_kinds)
        ]
        packings.append(tables.add(plans))
        lines += max(plan.line_count for plan in plans)

    def block_table(offsets: Ints, kind: Ints, facts: Sequence[tuple[int, int]]) -> int:
        return tables.add(np.column_stack([offsets * sizes, kind, np.array(facts)[kind]]))

    def listed(kind: _Kind, width: int) -> tuple[int, int]:
        return kind.size, tables.add(in_vectors(kind.axes(C), kind.run, width) * out_size)

    def vectors(kind: _Kind) -> tuple[int, int]:
        lanes = in_vectors(kind.axes(C), kind.run, shape.lanes)
        columns = [lanes[:, 0] * out_size, lanes[:, -1] - lanes[:, 0] + 1]
        return len(lanes), tables.add(np.column_stack(columns))

    counts = (batch, len(m_kind), len(n_kind))
    cuts = blocking.split_work(table, shape, threads, counts, parts)
    ranges = [
        np.linspace(0, count, cut + 1).round().astype(np.int64)
        for count, cut in ((batch, cuts[0]), (len(k_kind), parts), *zip(counts[1:], cuts[1:]))
    ]
    grid = np.indices([len(bounds) - 1 for bounds in ranges]).reshape(4, -1)
    tasks = [
        bounds[index + end] for end in (0, 1) for bounds, index in zip(ranges, grid, strict=True)
    ]
    tasks.append(grid[1] * (batch * m * n * out_size))

    turns = ceil(m_kinds[0].size / shape.rows) * ceil(
        n_kinds[0].vectors(shape.lanes) / shape.vectors
    )
    wanted = lines / max(1, turns * (depth // driver.UNROLL))
    prefetches = 0 if not lines else 1 if wanted <= 1 else 2 if wanted <= 2 else 5
    scratch = sum(room) + (8 * (lines + prefetches) + LINE) // LINE * LINE
    plan = driver.Plan(
        compiled(driver.multiply, shape, table.out_dtype, scatters, prefetches),
        tables.add(np.column_stack(tasks)),
        tables.add([[dim.extent, *dim[1:] * sizes] for dim in table.batch[::-1]]),
        len(table.batch),
        block_table(m_offsets, m_kind, [listed(kind, shape.rows) for kind in m_kinds]),
        block_table(
            n_offsets + [0, 0, table.offsets[2]],
            n_kind,
            [listed(kind, shape.lanes) if scatters else vectors(kind) for kind in n_kinds],
        ),
        block_table(
            k_offsets + [*table.offsets[:2], 0], k_kind, [(kind.size, 0) for kind in k_kinds]
        ),
        *packings,
        len(k_kinds),
        swapped,
        scratch,
        room[0],
        sum(room),
        *strips,
        -1 if table.conj_a else 1,
        -1 if table.conj_b else 1,
        table.accumulate,
    )
    threads = min(threads, grid.shape[1])
    blocks = "×".join(str(kinds[0].size) for kinds in (m_kinds, n_kinds, k_kinds))
    return bind(
        compiled(driver.drive, table.out_dtype),
        plan,
        tables,
        inputs=2,
        tasks=grid.shape[1],
        threads=threads,
        detail=f"{shape} in {blocks} blocks{', scattered' * scatters}",
        workspace=threads * scratch if scratch > driver.STACK_BYTES else 0,
    )


def _blocks(
    dims: Sequence[Dim], chunks: Sequence[int], tensor: int
) -> tuple[list[list[Dim]], Ints, Ints]:
    """The shapes that blocks have, and each block's offsets in A, B and C and its shape."""
    boxes: list[list[Dim]] = [[]]
    offsets, kinds = np.zeros((1, 3), np.int64), np.zeros(1, np.int64)
    for dim, chunk in sorted(zip(dims, chunks, strict=True), key=lambda pair: abs(pair[0][tensor])):
        if chunk < dim.extent:
            starts = np.arange(0, dim.extent, chunk)
            offsets = (starts[:, None, None] * dim[1:] + offsets).reshape(-1, 3)
            kinds = ((starts + chunk > dim.extent)[:, None] * len(boxes) + kinds).ravel()
        extents = (chunk, dim.extent % chunk) if dim.extent % chunk else (chunk,)
        boxes = [box + [dim._replace(extent=e)] * (e > 1) for e in extents for box in boxes]
    return boxes, offsets, kinds


def _unpadded(dims: list[Dim], order: int, tensor: int, width: int) -> _Kind:
    """Only the end is padded; a contiguous index that starts on a whole vector can be transposed."""
    length = 1
    for position, dim in enumerate(dims):
        if dim[tensor] == 1 and length % width == 0:
            return _Kind(dims, position)
        length *= dim.extent
    return _Kind(dims, len(dims))


def _padded(dims: list[Dim], width: int) -> _Kind:
    """Each contiguous run of C is padded to whole vectors."""
    dims, run, length = sorted(dims, key=lambda dim: abs(dim.c)), 0, 1
    for dim in dims:
        # Ending the run before B's contiguous index lets packing transpose instead of gather.
        if dim.c != length or (dim.b == 1 and run and -length % width <= length // 8):
            break
        run, length = run + 1, length * dim.extent
    return _Kind(dims, run)
