"""Shapes a dense contraction for the packing kernel: its orientation and its blocks.

A block is a box over several indices, grown so that every tensor has long contiguous runs in it.
"""

from collections.abc import Sequence
from math import ceil, prod

from tilewise.compute.cpu.contract.cuts import Chunks
from tilewise.compute.cpu.contract.forms import A, B, C
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.scheme import Budget, Scheme, scheme_for
from tilewise.compute.cpu.contract.tasks import split_work
from tilewise.compute.cpu.machine import Machine
from tilewise.tables import Contraction, Dim
from tilewise.tables.mirror import swapped

SCATTER_COST = 1.5  # cycles for each element


def contiguous_run(dims: Sequence[Dim]) -> list[int]:
    """The positions of those indices that form C's fastest run, fastest first."""
    run, length = [], 1
    for position in reversed(range(len(dims))):
        if dims[position].c != length:
            break
        run.append(position)
        length *= dims[position].extent
    return run


def cycles_per_output(table: Contraction, shape: Shape, scatters: bool) -> float:
    """The micro-kernel's time, with what padding wastes."""
    _, m, n, k = table.sizes
    run = n if scatters else prod(table.n[p].extent for p in contiguous_run(table.n))
    vectors, rows = ceil(run / shape.lanes) * (n // run), m + -m % (shape.rows // 2)
    parts = 2 if shape.dtype.kind == "c" else 1
    # Two units, of four cycles' latency, need eight independent sums.
    starved = max(1, 8 / (min(rows, shape.rows) * parts * min(vectors, shape.vectors)))
    stores = ceil(k / shape.depth) * (SCATTER_COST if scatters else 2 * vectors / n)
    return k * parts * vectors * rows * starved / (2 * m * n) + stores


def orient(table: Contraction, shape: Shape) -> tuple[Contraction, bool, bool]:
    """The cheapest form: the table, whether it was swapped, and whether C is scattered."""
    forms = [(table, False), (swapped(table), True)]
    options = [(form, swap, scatters) for scatters in (False, True) for form, swap in forms]
    return min(options, key=lambda option: cycles_per_output(option[0], shape, option[2]))


def chunks_for(
    machine: Machine, table: Contraction, shape: Shape, scheme: Scheme, threads: int, parts: int
) -> Chunks:
    """Blocks change so that the threads can share them, but never along k, which fixes the bits."""
    batch, m, n, _ = table.sizes
    chunks = _grow_blocks(table, shape, scheme_for(machine, table, shape, 1).budget)
    if threads == 1:
        return chunks
    budget, finest = scheme.budget, (batch, ceil(m / shape.rows), ceil(n / shape.columns))
    least_columns = ceil(n / budget.n) if scheme.holds_b else 1
    _, *cuts = split_work(table, shape, scheme, threads, finest, parts, least_columns)
    shares = [ceil(m / cuts[0]), ceil(n / cuts[1])]
    rows, columns = (ceil(s / ceil(s / most)) for s, most in zip(shares, budget[:2], strict=True))
    return _grow_blocks(table, shape, budget._replace(m=rows, n=columns), chunks[2])


def _grow_blocks(
    table: Contraction, shape: Shape, budget: Budget, k_chunks: list[int] | None = None
) -> Chunks:
    groups = (table.m, table.n, table.k)
    chunks = tuple([1] * len(dims) for dims in groups)
    limits = list(budget)
    if k_chunks:
        chunks[2][:], limits[2] = k_chunks, 0
    _, m, n, k = table.sizes
    # Short runs hurt reads more than writes.
    traffic = {A: m * k, B: n * k, C: 0.5 * m * n}
    indices = [(g, p) for g, dims in enumerate(groups) for p in range(len(dims))]

    def fastest_first(tensor: int) -> list[tuple[int, int]]:
        strides = {(g, p): abs(groups[g][p][tensor]) for g, p in indices}
        return sorted((index for index in indices if strides[index]), key=strides.__getitem__)

    orders = {tensor: fastest_first(tensor) for tensor in traffic}

    def grow(group: int, position: int) -> bool:
        old, extent = chunks[group][position], groups[group][position].extent
        most = limits[group] * old // prod(chunks[group])
        # A whole index is worth a little more room: it has no ragged end.
        whole = extent <= 3 * old and 4 * extent <= 5 * most
        chunks[group][position] = max(old, extent if whole else min(2 * old, most, extent))
        return chunks[group][position] > old

    def frontier(tensor: int) -> tuple[float, tuple[int, int] | None]:
        """The tensor's contiguous runs in all, and the index that would make them longer."""
        run = 1
        for group, position in orders[tensor]:
            run *= chunks[group][position]
            if chunks[group][position] < groups[group][position].extent:
                return traffic[tensor] / run, (group, position)
        return 0, None

    for position in contiguous_run(table.n):
        while prod(chunks[1]) < shape.columns and grow(1, position):
            pass
    while any(
        index and grow(*index)
        for _, index in sorted(map(frontier, traffic), key=lambda entry: -entry[0])
    ):
        pass
    for tensor in sorted(traffic, key=lambda tensor: -traffic[tensor]):
        for index in orders[tensor]:
            while grow(*index):
                pass
    for group, position in indices[: len(indices) - len(k_chunks or ())]:
        dim, chunk = groups[group][position], chunks[group][position]
        chunk = ceil(dim.extent / ceil(dim.extent / chunk))
        if chunk < dim.extent:
            chunk = _rounded(chunk, group, dim, len(groups[group]), shape)
        chunks[group][position] = min(chunk, dim.extent)
    return chunks


def _rounded(chunk: int, group: int, dim: Dim, rank: int, shape: Shape) -> int:
    """Whole tiles along an index that supplies the lanes, and whole vectors where contiguous."""
    if group == 1 and (dim.c == 1 or rank == 1):
        grain = shape.columns if chunk > 1.5 * shape.columns else shape.lanes
    elif group == 0 and (dim.a == 1 or rank == 1):
        grain = shape.rows
    else:
        grain = 4 if 1 in dim[1:] else 1
    return chunk + -chunk % grain
