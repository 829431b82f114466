"""Outputs too large for the caches: each block is computed in scratch, then streamed to memory.

An ordinary store first reads the line that it overwrites. A streamed one does not, but it must
fill whole aligned lines, which the stores of a permutation seldom do.
"""

import numpy as np

from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.lookahead import Lookahead
from tilewise.compute.cpu.elementwise.walk import Sheet
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.values import Type, Value
from tilewise.structure.rows import Ints, row_major_strides
from tilewise.tables.build import fuse_axes

_BURST = 8 * LINE


def stage(blocks: Boxes) -> tuple[Boxes, Boxes]:
    """The blocks writing to scratch, and copies from there in which each row is one whole run.

    The output must have a unit stride along the last axis.
    """
    typical = abs(blocks.strides[blocks.sizes.argmax(), :-1, 0])
    order = [*np.argsort(-typical, kind="stable").tolist(), blocks.rank - 1]
    extents, target = blocks.extents[:, order], blocks.strides[:, order, 0]
    target[:, -1] = 1
    dense = row_major_strides(extents)
    staged = Boxes(blocks.extents, blocks.offsets.copy(), blocks.strides.copy())
    staged.offsets[:, 0], staged.strides[:, order, 0] = 0, dense

    outer = blocks.rank - 1
    while outer and _contiguous(extents[:, outer - 1 :], target[:, outer - 1 :]):
        outer -= 1
    kept = [*range(outer), blocks.rank - 1]
    offsets = np.stack([blocks.offsets[:, 0], staged.offsets[:, 0]], axis=-1)
    copies = Boxes(extents[:, kept], offsets, np.stack([target, dense], axis=-1)[:, kept])
    copies.extents[:, -1] = extents[:, outer:].prod(axis=1)
    return staged, copies if outer else copies.with_axes([None, 0])


def _contiguous(extents: Ints, strides: Ints) -> bool:
    fused = fuse_axes(extents, strides)
    return fused is not None and bool(((fused == 1) | (extents.prod(axis=1) == 1)).all())


def stream_sheet(f: Function, sheet: Sheet, vector_bytes: int, ahead: Lookahead) -> None:
    out, scratch = sheet.operands
    size, vector = out.dtype.itemsize, Type("float", vector_bytes // 4)
    with f.loop(0, sheet.rows) as row:
        target, source, length = out.at(row, 0), scratch.at(row, 0), sheet.columns * size
        done = f.variable(0)

        def copy_to(stop: Value) -> None:
            for type in dict.fromkeys([Type("i8", 16), Type("i8", min(size, 8))]):
                with f.steps(done, stop, type.lanes) as offset:
                    (target + offset).store((source + offset).load(type))

        copy_to((-target.convert("ptrtoint", "i64") & LINE - 1).min(length))
        with f.while_(lambda: done + LINE <= length):
            start = done.get()
            with f.steps(done, length.min(start + _BURST), LINE) as offset:
                for part in range(0, LINE, vector_bytes):
                    (target + offset + part).stream((source + offset + part).load(vector))
            ahead.advance((done - start) // size)
        copy_to(length)
