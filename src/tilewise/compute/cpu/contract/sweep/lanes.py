"""Chooses the run of memory that the sweeping kernel's vectors lie along.

The run is one tensor's fastest indices, whatever their roles. Another tensor that does not have
the same run is moved to the workspace in a layout that has. If it lacks some of those indices, an
operand is repeated along them, and a result is summed over them afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.forms import GROUPS, MEMBERS, A, B, C, tensor_sizes
from tilewise.compute.cpu.contract.micro import Shape, shape_for
from tilewise.compute.cpu.contract.moved import with_copies
from tilewise.compute.cpu.contract.permuted import interleaved, packing_cycles
from tilewise.compute.cpu.contract.sweep.blocks import Sweep, count_parts, prepare_blocks
from tilewise.compute.cpu.contract.sweep.kernel import Role
from tilewise.compute.cpu.contract.thin import is_thin
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.numbers import parts_of
from tilewise.tables import Contraction, Dim
from tilewise.tables.mirror import swapped

_LONGEST_MIXED = 16  # vectors in a run that ends within an index
_LONG = 8  # vectors in a run that would gain nothing from an index of another role


class _Index(NamedTuple):
    group: str
    dim: Dim


class Lanes(NamedTuple):
    """One way to run a contraction, after A and B have ``swapped`` roles or not."""

    cycles: float
    swapped: bool
    role: Role
    run: Sequence[_Index]  # fastest first
    others: Sequence[_Index]
    moved: Sequence[int]
    shape: Shape


def prepare_sweep(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    _, m, n, k = sizes = table.sizes
    if sorted((m, n, k))[1] == 1:
        return "it is a dot product or an elementwise one"
    if (best := min(ways(machine, table), key=lambda way: way.cycles, default=None)) is None:
        return "it finds no contiguous run to follow without moving most of the data"
    if not is_thin(table, sizes) and best.cycles > packing_cycles(machine, table):
        return "packing is expected to be faster"
    return prepare_lanes(machine, table, best, settings.threads)


def ways(machine: Machine, table: Contraction) -> Iterator[Lanes]:
    """Those whose workspace is under half of the three tensors."""
    lanes = shape_for(machine, table.dtype).lanes
    for swap, form in ((False, table), (True, swapped(table))):
        sizes, is_b_spread = tensor_sizes(form), B in interleaved(machine, form)
        indices = [_Index(name, dim) for name in GROUPS for dim in getattr(form, name)[::-1]]
        runs = [each for tensor in (A, B, C) for each in _runs(indices, tensor, lanes)]
        if sizes[A] < sizes[B] + swap:
            # Lanes may also span the smaller operand, which leaves the larger one free.
            rows = [index for index in indices if index.group == "m"]
            runs.append((rows, [index for index in indices if index.group != "m"]))
            runs = [each for each in runs if {index.group for index in each[0]} == {"m"}]
        for run, others in runs:
            if {index.group for index in run} != {"n"}:
                way, moved = _costed(machine, form, sizes, is_b_spread, run, others)
                if 2 * moved < sum(sizes.values()):
                    yield way._replace(swapped=swap)


def _runs(
    indices: list[_Index], tensor: int, lanes: int
) -> Iterator[tuple[list[_Index], list[_Index]]]:
    """Each contiguous run of a tensor's fastest indices, and the other indices."""
    run: list[_Index] = []
    others, length = list(indices), 1
    while index := next((each for each in others if each.dim[tensor] == length), None):
        others.remove(index)
        group, (extent, *strides) = index
        if run and {group} != {each.group for each in run}:
            if length >= _LONG * lanes:
                return
            for share in range(2, min(extent, _LONGEST_MIXED * lanes // length + 1)):
                if not extent % share:
                    inner = _Index(group, Dim(share, *strides))
                    outer = _Index(group, Dim(extent // share, *(s * share for s in strides)))
                    yield [*run, inner], [*others, outer]
        run, length = [*run, index], length * extent
        yield run, list(others)


def _costed(
    machine: Machine,
    table: Contraction,
    sizes: dict[int, int],
    is_b_spread: bool,
    run: list[_Index],
    others: list[_Index],
) -> tuple[Lanes, int]:
    """The way along one run, and how many elements it has in the workspace."""
    groups, length = {index.group for index in run}, int(prod(index.dim.extent for index in run))
    role: Role = "m" if groups == {"m"} else "k" if groups == {"k"} else "batch"
    counts = dict.fromkeys(GROUPS, 1)
    for group, dim in others:
        counts[group] *= dim.extent
    moved = [t for t in (A, B, C) if role in MEMBERS[t] and not _has_run(run, t)]
    copied = sum(prod(counts[group] for group in MEMBERS[t]) * length for t in moved)
    # Elements of B that each have a line to themselves are better gathered once.
    if (sparse := role == "m" and is_b_spread) and sizes[B] < max(sizes.values()):
        moved, copied, sparse = [*moved, B], copied + sizes[B], False

    full, parts = shape_for(machine, table.dtype), parts_of(table.dtype)
    # A short run takes a narrower vector: one that it fits into, if the rest can be masked.
    lanes = min(
        full.lanes, 1 << ((length - 1).bit_length() if full.masks else length.bit_length() - 1)
    )
    counts[role] *= ceil(length / lanes)
    batch, m, n, k = counts.values()
    height, width = _tile(machine.registers, parts, m, n)
    tiles, sums = batch * ceil(m / height) * ceil(n / width), height * width * parts
    # The factors are fitted to timings of random shapes.
    term = 0.85 + sums * (0.44 if min(m * lanes, n) > 32 else 0.36)
    straddling = 0.1 * (length % lanes > 0)  # for a vector that lies in two cache lines
    if role == "m":
        term += height * straddling + 0.8 * width * sparse
    else:  # both factors are vectors, and many columns of them overflow the first cache
        term += 0.23 * width + (height + width) * (straddling + 0.25 * (n > 12))
    depth = 256 if sizes[C] > max(sizes[A], sizes[B]) else 100 if sizes[B] > sizes[A] else 48
    cycles = tiles * (k * term + ceil(k / depth) * sums * (1.25 if role == "k" else 0.65))
    written = sizes[C] * table.out_dtype.itemsize
    cycles += written * (0.075 if machine.bypasses_caches(written) else 0.02)
    cycles += (0.054 * (sizes[A] + sizes[B]) + 0.3 * copied) * table.dtype.itemsize
    shape = Shape(full.dtype, width, height, lanes)
    return Lanes(cycles, False, role, run, others, moved, shape), copied


@cache
def _tiles(registers: int, parts: int) -> list[tuple[int, int]]:
    """Those that leave registers for all factors of a term, since LLVM may load these first."""
    sizes = [(height, width) for height in range(1, 5) for width in range(1, 7)] + [(8, 1)]
    return [(h, w) for h, w in sizes if (h + 1) * (w * parts + 1) <= registers + 1]


@lru_cache(maxsize=1024)
def _tile(registers: int, parts: int, m: int, n: int) -> tuple[int, int]:
    """The vectors of A and the columns of B in a register tile."""

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        sums, loads = height * width * parts, 2 * height + width * parts + 2
        return ceil(m / height) * ceil(n / width) * max(sums / 2 + loads / 8, loads / 2.5)

    return min(_tiles(registers, parts), key=cycles)


def _has_run(run: Sequence[_Index], tensor: int) -> bool:
    length = 1
    for _, dim in run:
        if dim[tensor] != length:
            return False
        length *= dim.extent
    return True


def prepare_lanes(machine: Machine, table: Contraction, way: Lanes, threads: int) -> Launch:
    sweep, boxes, nbytes = _laid_out(table, way, 1)
    if (parts := count_parts(machine, sweep)) > 1:
        sweep, boxes, nbytes = _laid_out(table, way, parts)
    product = prepare_blocks(machine, sweep, way.cycles / 3, threads)
    return with_copies(machine, table, product, boxes, nbytes, threads)


def _laid_out(table: Contraction, way: Lanes, parts: int) -> tuple[Sweep, dict[int, Boxes], int]:
    """With the run as one index; the tensors that are moved for that; and their bytes."""
    table = swapped(table) if way.swapped else table
    sizes = tensor_sizes(table)
    lead, count = max(sizes, key=sizes.__getitem__), len(way.run)
    # A moved tensor follows the largest one, with the indices which that lacks next to the run.
    indices = [*way.run, *sorted(way.others, key=lambda index: abs(index.dim[lead]))]
    groups = [way.role] * count + [index.group for index in indices[count:]]
    dims, offsets = [list(index.dim) for index in indices], list(table.offsets)
    boxes, nbytes, stride = {}, 0, 0
    for tensor in sorted({*way.moved, *[C] * (parts > 1)}):
        size = (table.out_dtype if tensor == C else table.dtype).itemsize
        axes, stride, copies = [], 1, parts if tensor == C else 1
        for position, (group, dim) in enumerate(zip(groups, dims, strict=True)):
            if group in MEMBERS[tensor]:
                axes.append((dim[0], dim[tensor], stride))
                dim[tensor], stride = stride, stride * dim[0]
                stride += -stride % way.shape.lanes * (position == count - 1)
        axes += [(copies, 0, stride)] * (copies > 1)
        columns, places = np.array([axes[::-1]]), np.array([[offsets[tensor - 1], nbytes // size]])
        slot = A + B - tensor if way.swapped and tensor != C else tensor
        boxes[slot] = Boxes(columns[..., 0], places, columns[..., 1:])
        offsets[tensor - 1] = nbytes // size
        nbytes += ceil(copies * stride * size / LINE) * LINE

    lane = Dim(prod(dim[0] for dim in dims[:count]), *dims[0][1:])
    changes: dict[str, Any] = dict.fromkeys(GROUPS, ()) | {way.role: (lane,)}
    for group, dim in zip(groups[count:], dims[count:], strict=True):
        changes[group] += (Dim(*dim),)
    changes |= {"offsets": tuple(offsets), "accumulate": table.accumulate and C not in boxes}
    sweep = Sweep(replace(table, **changes), way.swapped, way.role, lane, way.shape, parts, stride)
    return sweep, boxes, nbytes
