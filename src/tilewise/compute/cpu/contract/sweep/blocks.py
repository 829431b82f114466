"""Cuts a contraction into blocks for the sweeping kernel, and lists them in the order of memory."""

from collections.abc import Sequence
from itertools import product
from math import ceil, prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.backend import Launch
from tilewise.compute.cpu.contract.cuts import Cut, Kind, cut_group
from tilewise.compute.cpu.contract.forms import GROUPS, MEMBERS, A, B, C, tensor_sizes
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.sweep import kernel
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, bind, useful_threads
from tilewise.compute.cpu.runs import cache_lines
from tilewise.structure.rows import Ints
from tilewise.tables import Contraction, Dim

# How the largest tensor arrives. With little arithmetic, a few long streams come faster than blocks
# whose lines are each asked for.
_Supply: TypeAlias = Literal["cached", "streams", "blocks"]

_TASKS_EACH = 4
_BLOCK = 16 << 10  # bytes of the largest tensor, so that the next block fits the first cache too
_STREAM = 2048  # bytes in a run that the processor prefetches well by itself
_LISTED = 1024  # the most positions of one group in a block, unless it takes more for reuse
_MOST_PARTS = 64
_TERMS_IN_PART = 128  # at least, so that adding the parts costs little
_LEAST_PART = 1 << 14  # elements
_MOST_BLOCKS = 1 << 16  # beyond which they grow instead, to keep their table small


class Sweep(NamedTuple):
    """A contraction with vectors along its index ``lane``, which may lie anywhere in its group."""

    table: Contraction
    swapped: bool  # whether A is the second input
    role: kernel.Role
    lane: Dim
    shape: Shape
    parts: int  # shares of the sum that are stored apart
    part_stride: int


def count_parts(machine: Machine, sweep: Sweep) -> int:
    """Enough to occupy many threads, if there are few outputs. The number fixes the bits."""
    sizes = tensor_sizes(sweep.table)
    if (most := max(sizes.values()) // max(_TERMS_IN_PART * sizes[C], _LEAST_PART)) < 2:
        return 1
    counts = _counts(sweep, _chunks(machine, sweep, 1))
    return max(1, min(most, counts[3], _MOST_PARTS // prod(counts[:3])))


def prepare_blocks(machine: Machine, sweep: Sweep, nanoseconds: float, threads: int) -> Launch:
    table, swapped, role, lane, shape, parts, _ = sweep
    sizes, tables, (lead, supply) = tensor_sizes(table), Tables(), _supply(machine, sweep)
    itemsizes = [table.dtype.itemsize, table.dtype.itemsize, table.out_dtype.itemsize]
    threads = useful_threads(threads, nanoseconds)
    chunks = _chunks(machine, sweep, threads)
    cuts = [
        cut_group(getattr(table, name), each, _leader(name, lead))
        for name, each in zip(GROUPS, chunks, strict=True)
    ]

    # A task owns its outputs, and takes its blocks as they lie in the largest tensor.
    counts = [len(cut.kind_of) for cut in cuts]
    numbers = np.indices(counts).reshape(4, -1)
    offsets = np.sum([cut.offsets[i] for cut, i in zip(cuts, numbers, strict=True)], axis=0)
    part, owners = numbers[3] * parts // counts[3], prod(counts[:3]) * parts
    owner = np.arange(len(part)) // counts[3] + part * prod(counts[:3])
    offsets[:, 2] += part * sweep.part_stride
    tasks = min(owners, 1 if threads == 1 else _TASKS_EACH * threads)
    task = owner * tasks // owners
    order = np.lexsort((abs(offsets[:, lead - 1]) * (lead == C or supply == "blocks"), task))
    offsets = (offsets[order] + table.offsets) * itemsizes
    kinds = np.array([cut.kind_of[i] for cut, i in zip(cuts, numbers[:, order], strict=True)])
    adds = np.ones(len(order), np.int64)
    adds[np.unique(owner[order], return_index=True)[1]] = table.accumulate

    lines = np.zeros((3, 2, len(order)), np.int64)
    for tensor, itemsize in zip(sizes, itemsizes, strict=True):
        lines[tensor - 1, 0] = tables.add([0])
        least = max(sizes[lead] / 4, machine.level2 / 2 / itemsize)
        if supply == "blocks" and sizes[tensor] > least:
            moves = np.flatnonzero(np.diff(offsets[:, tensor - 1])) + 1
            lines[tensor - 1][:, moves] = _lines(tables, cuts, kinds[:, moves], tensor, itemsize)
    listings, turns = _listings(tables, sweep, cuts, kinds, itemsizes)
    pace = lines[:, 1].sum() / turns
    prefetches = next((n for n in (0, 1, 2, 4) if pace <= 1.1 * n), kernel.SPARE_LINES)
    jobs = np.column_stack([offsets, *lines[:, 0], *listings, adds])
    plan = kernel.Plan(
        tables.add(np.concatenate([jobs, jobs[-1:]])),
        tables.add(np.searchsorted(task[order], np.arange(tasks + 1))),
        swapped,
        -1 if table.conj_a else 1,
        -1 if table.conj_b else 1,
        lane.extent,
    )
    follows = supply == "streams" and lead == A and role != "k"
    variant = kernel.Variant(
        shape, table.dtype, role, prefetches, lane.extent < shape.lanes, follows
    )
    extents = "×".join(str(cut.kinds[0].size) for cut in cuts)
    return bind(
        compiled(kernel.sweep, variant),
        plan,
        tables,
        inputs=2,
        nanoseconds=nanoseconds,
        tasks=tasks,
        threads=threads,
        detail=f"{shape.lanes} lanes along {role} in {extents} blocks",
    )


def _supply(machine: Machine, sweep: Sweep) -> tuple[int, _Supply]:
    """The largest tensor, and how it arrives."""
    sizes, (_, _, n, k), size = (
        tensor_sizes(sweep.table),
        sweep.table.sizes,
        sweep.table.dtype.itemsize,
    )
    lead = max(sizes, key=sizes.__getitem__)
    if sizes[lead] * size <= machine.level2:
        return lead, "cached"
    if lead == C:
        streams = k <= 4 and not machine.bypasses_caches(sizes[C] * size)
    else:
        streams = lead == A and n <= 2 and sweep.lane.extent * size >= _STREAM
    return lead, "streams" if streams else "blocks"


def _counts(sweep: Sweep, chunks: list[list[int]]) -> list[int]:
    """Of the blocks along each group."""
    return [
        prod(
            ceil(dim.extent / chunk)
            for dim, chunk in zip(getattr(sweep.table, name), each, strict=True)
        )
        for name, each in zip(GROUPS, chunks, strict=True)
    ]


def _leader(group: str, lead: int) -> int:
    """The tensor in whose order a group's indices are taken."""
    return next(tensor for tensor in (lead, B, A) if group in MEMBERS[tensor])


def _chunks(machine: Machine, sweep: Sweep, threads: int) -> list[list[int]]:
    """For each index its extent in a block: enough for reuse, and then long runs of the largest
    tensor. Threads change only those of the outputs, and so no bits.
    """
    lead, supply = _supply(machine, sweep)
    table, shape, along_k = sweep.table, sweep.shape, sweep.role == "k"
    dims = {(g, p): dim for g in GROUPS for p, dim in enumerate(getattr(table, g))}
    grains = dict.fromkeys(dims, 1)
    grains[sweep.role, getattr(table, sweep.role).index(sweep.lane)] = min(
        shape.lanes, sweep.lane.extent
    )
    chunks, tile = dict(grains), {"batch": 1, "m": shape.vectors, "n": shape.rows, "k": 4}

    def size(group: str) -> int:
        return prod(ceil(chunk / grains[i]) for i, chunk in chunks.items() if i[0] == group)

    def grow(index: tuple[str, int], factor: float) -> None:
        """To about so many times the size, in even pieces of whole tiles."""
        if factor != 1:
            extent = dims[index].extent
            grain = grains[index] * (
                tile[index[0]] if size(index[0]) == ceil(chunks[index] / grains[index]) else 1
            )
            chunk = ceil(extent / max(1, round(extent / (chunks[index] * factor))))
            chunks[index] = min(chunk + -chunk % grain, extent)
        while 0 < dims[index].extent % chunks[index] < grains[index]:  # a vector must fit the rest
            chunks[index] = min(chunks[index] + grains[index], dims[index].extent)

    n, room, deepest = min(table.sizes[2], 48), 2 * _BLOCK, 256
    in_vectors = (lead, sweep.role) != (B, "m")
    if lead == C:
        least, room = (1, 4 * shape.vectors, min(n, 16), deepest), 8 * _BLOCK
    elif not in_vectors:
        least = (1, 16, 2 * shape.rows, 64)
    elif supply != "blocks" and n <= shape.rows:
        room, deepest = 16 * _BLOCK, _LISTED if along_k else 32 if supply == "cached" else 8
        least = (1, shape.vectors, n, deepest)
    else:  # B and C are read again for every block, so they must be small beside it
        room, deepest, rows = _BLOCK, 64, 0 if sweep.role == "m" else 2 * n
        least = (1, max(shape.vectors, rows), n, max(32 if along_k else 16, 2 * n))
    order = sorted(dims, key=lambda index: abs(dims[index][_leader(index[0], lead)]))
    for index in order:
        grow(index, max(1, least[GROUPS.index(index[0])] / size(index[0])))
    room = max(room // table.dtype.itemsize, tensor_sizes(table)[lead] // _MOST_BLOCKS)
    for index in order:
        if (group := index[0]) in MEMBERS[lead]:
            factor = room / prod(map(size, MEMBERS[lead])) / (shape.lanes if in_vectors else 1)
            grow(index, max(1, min(factor, (deepest if group == "k" else _LISTED) / size(group))))
            if factor < 1.5 or (group != "k" and chunks[index] < dims[index].extent):
                break
    outputs = [index for index in order[::-1] if index[0] != "k"]
    for index in outputs if threads > 1 else ():
        owners = sweep.parts * prod(ceil(dims[i].extent / chunks[i]) for i in outputs)
        grow(index, min(1, owners / (2 * threads)))
    return [[chunk for (group, _), chunk in chunks.items() if group == name] for name in GROUPS]


def _lines(tables: Tables, cuts: Sequence[Cut], kinds: Ints, tensor: int, itemsize: int) -> Ints:
    """For each block the address of its list of a tensor's cache lines, and their number."""
    groups, lists = [GROUPS.index(name) for name in MEMBERS[tensor]], []
    for box in product(*(cuts[group].kinds for group in groups)):
        lines = cache_lines([axis for kind in box for axis in kind.axes(tensor)], itemsize)
        lines = lines[: kernel.MOST_LINES]
        padded = np.concatenate([[len(lines)], lines, [0] * kernel.SPARE_LINES])
        lists.append((tables.add(padded), len(lines)))
    counts = [len(cuts[group].kinds) for group in groups]
    chosen: Ints = np.array(lists)[np.ravel_multi_index(tuple(kinds[groups]), counts)]
    return chosen.T


def _listings(
    tables: Tables, sweep: Sweep, cuts: Sequence[Cut], kinds: Ints, itemsizes: Sequence[int]
) -> tuple[list[Ints], float]:
    """Each block's listings of rows, columns and terms, and the terms of all tiles together."""
    _, width, height, lanes = sweep.shape

    def entries(kind: Kind, group: str) -> Ints:
        counts = np.zeros(kind.size, np.int64)
        if group == sweep.role:
            dims = sorted(kind.dims, key=lambda dim: dim[1:] != sweep.lane[1:])
            kind = Kind(dims, 1, lanes, overlaps=sweep.lane.extent > lanes)
            counts = np.where(kind.counts() < 0, kind.counts() + lanes, 0)
        places = (kind.offsets(tensor)[:, 0] * itemsizes[tensor - 1] for tensor in (A, B, C))
        return np.column_stack([*places, counts])

    batches, rows, columns, terms = (
        [entries(kind, name) for kind in cut.kinds] for cut, name in zip(cuts, GROUPS, strict=True)
    )
    listed = (
        [_tiles(members, _padded(each, height), height) for members in batches for each in rows],
        [_padded(each, width) for each in columns],
        [each[np.argsort(each[:, 3] > 0, kind="stable")] for each in terms],
    )
    listings, turns = [], np.full(kinds.shape[1], 1 / (height * width))
    for group, kind in zip(listed, (kinds[0] * len(rows) + kinds[1], *kinds[2:]), strict=True):
        records = np.array([(tables.add(e), len(e), np.count_nonzero(e[:, 3] == 0)) for e in group])
        listings.append(tables.add(records) + kind * (8 * len(kernel.Listing._fields)))
        turns *= records[kind, 1]
    return listings, turns.sum()


def _padded(entries: Ints, grain: int) -> Ints:
    return entries.take(np.arange(len(entries) + -len(entries) % grain), axis=0, mode="clip")


def _tiles(members: Ints, rows: Ints, height: int) -> Ints:
    """The rows of each tile in turn. Members of the batch come fastest, as they may share lines."""
    return (rows.reshape(-1, 1, height, 4) + members[:, None]).reshape(-1, 4)
