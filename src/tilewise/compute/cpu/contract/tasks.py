"""Deals the blocks of a dense contraction out as tasks, so that all threads end together.

Cores differ in speed, above all on a shared machine. So a task with a long sum is run as a relay
of ever shorter legs along k, each by whichever thread is free. The order of the sum stays.
"""

from math import ceil

import numpy as np

from tilewise.compute.cpu.contract.driver import Task
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.scheme import Scheme
from tilewise.compute.cpu.machine import LINE
from tilewise.tables import Contraction

_PACK_CYCLES = {"read": 2.0, "prefetched": 0.8, "shared": 0.25}  # for eight bytes
_MOST_LEGS = 7
_LEAST_LEG = 1 << 22  # multiplications; each leg starts with cold caches


def split_work(
    table: Contraction,
    shape: Shape,
    scheme: Scheme,
    threads: int,
    counts: tuple[int, int, int],
    parts: int,
    least_columns: int,
) -> tuple[int, int, int]:
    """Into how many ranges to cut the batch, m and n, which have ``counts`` blocks each.

    Each task packs for itself, so finer cuts balance better but pack more. Every combination of
    ranges makes ``parts`` tasks.
    """
    if threads == 1:
        return 1, 1, least_columns
    _, m, n, k = table.sizes
    batches = min(counts[0], 4 * threads)
    rate = 2 * shape.lanes / (2 if shape.dtype.kind == "c" else 1)
    depth = ceil(k / (parts * shape.depth))

    def time(cuts: tuple[int, int]) -> float:
        tasks = batches * parts * cuts[0] * cuts[1]
        if len(legs := _legs(table, threads, tasks, depth)) > 2:
            rows, columns = m / cuts[0], n / cuts[1]
            turns = tasks / threads + 0.6 * (legs[-1] - legs[-2]) / depth
        else:
            rows, columns = (
                size * ceil(count / cut) / count
                for size, count, cut in zip((m, n), counts[1:], cuts, strict=True)
            )
            # The fraction stands for a thread that starts late or is slow.
            turns = ceil(tasks / threads) + 0.2
        packing = rows * _PACK_CYCLES[scheme.a] + columns * _PACK_CYCLES[scheme.b]
        return (rows * columns / rate + packing * shape.dtype.itemsize / 8) * turns

    most = ceil(8 * threads / (batches * parts))
    options = [
        (rows, min(counts[2], max(least_columns, ceil(threads * waves / (batches * parts * rows)))))
        for rows in range(1, min(counts[1], most) + 1)
        for waves in (1, 1.5, 2, 3, 4, 6, 8)
    ]
    return batches, *min(dict.fromkeys(options), key=time)


def _legs(table: Contraction, threads: int, tasks: int, depth: int) -> list[int]:
    """The bounds of the legs of each task, among its ``depth`` blocks along k."""
    bounds = [0]
    # With fewer tasks, threads would wait for the leg before; more balance by themselves.
    if threads > 1 and 1.5 * threads <= tasks <= 16 * threads:
        batch, m, n, k = table.sizes
        least = ceil(_LEAST_LEG * tasks * depth / (batch * m * n * k))
        while len(bounds) < _MOST_LEGS and (left := depth - bounds[-1]) >= 2 * least:
            bounds.append(bounds[-1] + max(least, ceil(left / 3)))
    return [*bounds, depth]


def list_tasks(
    table: Contraction,
    shape: Shape,
    scheme: Scheme,
    threads: int,
    blocks: tuple[int, int, int],
    parts: int,
) -> tuple[Task, int]:
    """The columns of the table of tasks, and the bytes of workspace that their batons take."""
    batch, m, n, _ = table.sizes
    rows, columns, terms = blocks
    least_columns = columns if scheme.holds_b else 1
    pieces = split_work(table, shape, scheme, threads, (batch, rows, columns), parts, least_columns)
    pieces_each = (pieces[0], parts, *pieces[1:])
    count, depth = int(np.prod(pieces_each)), max(terms // parts, 1)
    legs = np.array(_legs(table, threads, count, depth))
    leg, *grid = np.indices((len(legs) - 1, *pieces_each)).reshape(5, -1)
    loops = list(zip(grid, (batch, terms, rows, columns), pieces_each, strict=True))
    bounds = [(index + end) * total // cut for end in (0, 1) for index, total, cut in loops]
    first, last = bounds[1], bounds[5]
    bounds[1], bounds[5] = (first + (last - first) * legs[leg + end] // depth for end in (0, 1))
    part = grid[1] * (batch * m * n * table.out_dtype.itemsize)
    relayed = len(legs) > 2
    batons = np.arange(len(leg)) % count * LINE if relayed else -1
    return Task._make([*bounds, part, first, batons]), relayed * count * LINE
