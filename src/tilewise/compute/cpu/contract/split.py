"""Long sums into small outputs, which cannot occupy many threads, though their parts can.

The parts go to a workspace and a reduction adds them. How many there are never depends on the
threads, and so neither do the bits.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Launch
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.reduce import Fold, in_two_passes, prepare_fold
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.calls import ABSOLUTE, SCALARS, Place
from tilewise.compute.host import address_of
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, offsets_of, row_major_strides, spread, volumes
from tilewise.tables import Contraction, GroupedContraction, Matrices
from tilewise.tables.program import copy_program

LEAST_TERMS = 1536  # in one part
_MOST_PARTS = 64
_ones: dict[DType, NDArray[Any]] = {}  # the α of the parts, whose address launches keep


def dense_parts(table: Contraction) -> int:
    """A power of two, such that the workspace is small beside the operands."""
    batch, m, n, k = table.sizes
    outputs = batch * m * n
    most = min(_MOST_PARTS, k // LEAST_TERMS, (m + n) * k // (8 * m * n), (1 << 22) // outputs)
    return 1 << most.bit_length() - 1 if most > 1 and outputs <= 1 << 18 else 1


def grouped_parts(table: GroupedContraction) -> tuple[GroupedContraction, Boxes, Ints] | None:
    """The table of the parts, each output's old and new place, and its number of parts."""
    if len(table.first) > 256 or table.c.elements > 1 << 14:
        return None
    depths = table.depths
    terms = max(LEAST_TERMS, -(-int(depths.max()) // _MOST_PARTS))
    sizes = volumes(table.c.extents)
    most_bytes = int(sizes @ -(-depths // terms)) * table.out_dtype.itemsize
    if depths.max() < 2 * terms or 8 * most_bytes > table.workspace_allowance:
        return None

    (a, first_a), (b, first_b) = _sliced(table.a, 2, terms), _sliced(table.b, 1, terms)
    pair, piece = spread(np.zeros(len(table.pair_a), np.int64), np.diff(first_a)[table.pair_a])
    pair_a, pair_b = first_a[table.pair_a[pair]] + piece, first_b[table.pair_b[pair]] + piece
    old_first = np.searchsorted(pair, table.first)
    output = np.repeat(np.arange(len(sizes)), np.diff(old_first))
    before = offsets_of(a.extents[pair_a, 2])[:-1]
    part = (before - before[old_first[output]]) // terms
    first = np.flatnonzero(np.diff(output * _MOST_PARTS + part, prepend=-1, append=-1))

    owner, strides = output[first[:-1]], row_major_strides(table.c.extents)
    places, counts = offsets_of(sizes[owner]), np.bincount(owner)
    parts = replace(
        table,
        accumulate=False,
        a=a,
        b=b,
        c=Matrices(places[:-1], table.c.extents[owner], strides[owner]),
        first=first,
        pair_a=pair_a.astype(np.int32),
        pair_b=pair_b.astype(np.int32),
        gathered=table.gathered + 2 * most_bytes,
    )
    offsets = np.stack([table.c.offsets, places[offsets_of(counts)[:-1]]], axis=-1)
    return (
        parts,
        Boxes(table.c.extents, offsets, np.stack([table.c.strides, strides], axis=-1)),
        counts,
    )


def _sliced(tiles: Matrices, axis: int, most: int) -> tuple[Matrices, Ints]:
    """Tiles cut along an axis, and where each one's slices start among them."""
    chunks = tiles.extents.copy()
    chunks[:, axis] = most
    slices, parent, _ = Boxes(tiles.extents, tiles.offsets[:, None], tiles.strides[..., None]).cut(
        chunks
    )
    matrices = Matrices(slices.offsets[:, 0], slices.extents, slices.strides[..., 0])
    return matrices, offsets_of(np.bincount(parent))


def then_add_parts(
    machine: Machine,
    table: Contraction | GroupedContraction,
    parts: Launch,
    outputs: Boxes,
    counts: Ints,
    threads: int,
) -> Launch:
    """``parts`` writes ``counts`` dense copies of each output, one after another."""
    dtype, kept, sizes = table.out_dtype, outputs.rank, outputs.sizes
    boxes = outputs.with_axes([*range(kept), None])
    boxes.extents[:, kept], boxes.strides[:, kept, 1] = counts, sizes
    total, nbytes = add_parts(machine, table, boxes, kept, threads), int(sizes @ counts)
    scalars = (with_unit_factor(dtype), (SCALARS, 0))
    return in_two_passes(parts, total, nbytes * dtype.itemsize, 2, scalars)


def add_parts(
    machine: Machine, table: Contraction | GroupedContraction, boxes: Boxes, kept: int, threads: int
) -> Launch:
    """Finishes a product, with its α, from the sum of each box over all but ``kept`` axes."""
    program, groups = copy_program(table.out_dtype, table.out_dtype), len(boxes.extents)
    fold = Fold("sum", program, boxes, kept, np.arange(groups + 1), True, table.accumulate)
    return prepare_fold(machine, fold, threads)


def with_unit_factor(dtype: DType) -> Place:
    """The scalars of a product whose α is 1."""
    return ABSOLUTE, address_of(_ones.setdefault(dtype, np.ones(1, dtype)))
