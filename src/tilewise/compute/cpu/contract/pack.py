"""Packing: copying a block of a strided tensor into strips that the micro-kernel reads in order.

A strip is ``width`` elements, of rows or of columns, for each k in turn. Tables of offsets absorb
any permutation. Vectors are copied where the tensor is contiguous along their lanes, transposed
in registers where it is contiguous along another index of the block, and otherwise gathered.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.cpu.contract.cuts import Kind
from tilewise.compute.cpu.contract.micro import register_type, to_registers
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables
from tilewise.compute.cpu.native.numbers import parts_of, scalar_of, stored_type
from tilewise.compute.cpu.native.values import POINTER, Value
from tilewise.compute.cpu.native.vectors import concatenate, load_transposed, transposed_depth
from tilewise.compute.cpu.runs import Axis, cache_lines
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, box_offsets

_BAND = 8  # steps of k taken for one vector before the next, unless k is the contiguous index


class Pass(NamedTuple):
    """``function(pass, source, strips)`` moves every listed vector at every listed step of k."""

    function: Address
    vectors: Address  # rows of an offset in the strips, then the source offset of each lane
    vector_count: Field
    steps: Address  # rows of a source offset and an offset in the strips
    step_count: Field
    band: Field
    spacing: Field  # bytes between the results of one transposition


class Packing(NamedTuple):
    passes: Address
    pass_count: Field
    lines: Address  # the offset of each cache line that the passes read
    line_count: Field


def plan_packing(
    tables: Tables,
    dtype: DType,
    strip_bytes: int,
    tensor: int,
    side: Kind,
    terms: Kind,
    *,
    prefetched: bool,
) -> Packing:
    """How to pack one shape of block, of the rows or columns ``side``, from A or B."""
    width, axes, summed = side.width, side.axes(tensor), terms.axes(tensor)
    size, step_bytes = dtype.itemsize, width * register_type(dtype).itemsize
    lanes, depths = side.offsets(tensor), box_offsets(summed)
    vectors, steps = np.arange(len(lanes)), np.arange(len(depths))
    depth = transposed_depth(size)
    along_k = _transpositions(summed, 1, depth)
    passes = []

    def add(kind: str, vectors: Ints, steps: Ints, spacing: int = 0) -> None:
        if not len(vectors):
            return
        vectors = vectors[np.argsort(lanes[vectors, 0], kind="stable")]
        steps = steps[np.argsort(depths[steps], kind="stable")]
        sources = lanes[vectors, :1] if kind == "copy" else lanes[vectors]
        passes.append(
            Pass(
                compiled(_pack, kind, dtype, width),
                tables.add(np.column_stack([vectors * strip_bytes, sources * size])),
                len(vectors),
                tables.add(np.column_stack([depths[steps] * size, steps * step_bytes])),
                len(steps),
                len(steps) if along_k else _BAND,
                spacing,
            )
        )

    in_run = -(-side.run_length // width)
    if along_k:
        add("transpose", vectors, along_k[0], along_k[1] * step_bytes)
    elif along_side := _transpositions(axes[side.run :], in_run, depth):
        add("transpose", along_side[0], steps, along_side[1] * strip_bytes)
    else:
        contiguous = (np.diff(lanes) == 1).all(axis=1)
        add("copy", vectors[contiguous], steps)
        add("gather", vectors[~contiguous], steps)
    lines = cache_lines(axes + summed, size) if prefetched else steps[:0]
    return Packing(tables.add(passes), len(passes), tables.add(lines), len(lines))


def run_passes(f: Function, packing: Value, source: Value, strips: Value) -> None:
    """Emit the packing of one block."""
    passes, count = f.read(Packing, packing)[:2]
    with f.loop(0, count) as index:
        one = passes + index * (8 * len(Pass._fields))
        f.call(f.read(Pass, one).function, one, source, strips)


def _transpositions(axes: Sequence[Axis], inner: int, depth: int) -> tuple[Ints, int] | None:
    """The positions where runs of ``depth`` contiguous elements start, and the step within one.

    The last run along the axis may overlap the one before, which only repeats some writes.
    """
    for n, (extent, stride) in enumerate(axes):
        if stride == 1 and extent >= max(depth, 2):
            outer = prod(axis.extent for axis in axes[n + 1 :])
            starts = np.minimum(np.arange(0, extent, depth), extent - depth)
            positions = np.arange(outer * extent * inner).reshape(outer, extent, inner)
            return positions[:, starts].ravel(), inner
        inner *= extent
    return None


def _pack(kind: str, dtype: DType, width: int) -> Function:
    f = Function(POINTER, POINTER, POINTER)
    plan, source, strips = f.read(Pass, f.args[0]), f.args[1], f.args[2]
    listed = 1 if kind == "copy" else width
    with f.loop(0, plan.step_count, plan.band) as first, f.loop(0, plan.vector_count) as vector:
        row = plan.vectors + vector * (8 * (1 + listed))
        strip, lanes = strips + row[0], [source + row[1 + lane] for lane in range(listed)]
        with f.loop(first, plan.step_count.min(first + plan.band)) as step:
            entry = plan.steps + step * 16
            offset, target = entry[0], strip + entry[1]
            addresses = [lane + offset for lane in lanes]
            if kind == "transpose":
                depth = transposed_depth(dtype.itemsize)
                values = load_transposed(addresses, scalar_of(dtype), parts_of(dtype), depth)
            else:
                piece = stored_type(dtype, width // listed)
                values = [concatenate([address.load(piece) for address in addresses])]
            for n, value in enumerate(values):
                (target + plan.spacing * n).store(to_registers(value, dtype))
    return f
