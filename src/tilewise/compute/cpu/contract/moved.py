"""Products that find some of their tensors in the workspace, with the copies to and from it."""

from collections.abc import Mapping

import numpy as np

from tilewise.compute.backend import Launch
from tilewise.compute.cpu.contract.forms import A, B, C
from tilewise.compute.cpu.contract.split import add_parts, with_unit_factor
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.calls import INPUTS, OUT, SCALARS, WORKSPACE
from tilewise.compute.cpu.native.launch import in_turn, redirected
from tilewise.tables import Contraction, Instruction
from tilewise.tables.program import copy_program


def with_copies(
    machine: Machine,
    table: Contraction,
    product: Launch,
    moved: Mapping[int, Boxes],
    nbytes: int,
    threads: int,
) -> Launch:
    """The operands of each box are a tensor's own place, and its place in the first ``nbytes``.

    C is summed over the axes that only the workspace has.
    """
    if not moved:
        return product
    a, b, c = (WORKSPACE if t in moved else s for t, s in ((A, INPUTS), (B, INPUTS + 1), (C, OUT)))
    before, after, scalars = [], [], (SCALARS, 0)
    for tensor, box in moved.items():
        if tensor != C:
            copy = _copy(machine, table, box, [1, 0], threads)
            before.append(redirected(copy, [INPUTS + tensor - A], out=WORKSPACE, skipped=nbytes))
        elif (kept := box.strides[0, :, 0] != 0).all():
            copy = _copy(machine, table, box, [0, 1, 0][: 2 + table.accumulate], threads)
            after.append(redirected(copy, (WORKSPACE, OUT)[: 1 + table.accumulate], skipped=nbytes))
        else:
            box = box.with_axes(np.argsort(~kept, kind="stable").tolist())
            total = add_parts(machine, table, box, int(kept.sum()), threads)
            after.append(redirected(total, [WORKSPACE], skipped=nbytes))
            scalars = with_unit_factor(table.out_dtype)
    middle = redirected(product, (a, b), out=c, scalars=scalars, skipped=nbytes)
    names = ", ".join("ABC"[tensor - A] for tensor in sorted(moved))
    return in_turn([*before, middle, *after], f"{names} permuted, {product.detail}")


def _copy(
    machine: Machine, table: Contraction, box: Boxes, operands: list[int], threads: int
) -> Launch:
    """To the first of ``operands``, of the second or of the sum of the other two."""
    dtype = table.dtype if operands[0] else table.out_dtype
    program = copy_program(dtype, dtype)
    if len(operands) > 2:
        program += (Instruction("input", dtype, (1,)), Instruction("add", dtype, (0, 1)))
    box = Boxes(box.extents, box.offsets[:, operands], box.strides[..., operands])
    box = box.with_axes(abs(box.strides[0, :, 0]).argsort()[::-1].tolist())
    for axis in reversed(range(box.rank - 1)):
        if box.continues(axis):
            box = box.joined(axis)
    return map_boxes(machine, program, box, threads)
