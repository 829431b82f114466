"""Batches whose members are interleaved in memory: permuted first, so that each lies together.

Otherwise every cache line would be fetched once for each member that has an element in it.
"""

from math import prod

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.dense import prepare_dense
from tilewise.compute.cpu.contract.forms import A, B, C, dims_of, relocated, sliced
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import map_boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.calls import INPUTS, OUT, WORKSPACE
from tilewise.compute.cpu.native.launch import in_turn, redirected
from tilewise.tables import Contraction, Instruction
from tilewise.tables.program import copy_program


def prepare_permuted(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    _, m, n, k = table.sizes
    moved = [tensor for tensor in (A, B, C) if _interleaved(table, tensor)]
    if not moved:
        return "no tensor is contiguous along a batch index"
    if (m * k + k * n + m * n) * LINE <= machine.level2 // 4:
        return "the lines of one member of the batch stay in cache for the next"
    # In slices the workspace is well under the tensors' own size.
    extent = table.batch[0].extent
    step = -(-extent // (4 if extent >= 64 else 2))
    slices = (sliced(table, "batch", n, min(n + step, extent)) for n in range(0, extent, step))
    launches = [_prepare(machine, part, moved, settings) for part in slices]
    return in_turn(launches, launches[0].detail)


def _interleaved(table: Contraction, tensor: int) -> bool:
    """Whether a line holds elements of several members of the batch, and no two of any one."""
    strides = [abs(dim[tensor]) * table.dtype.itemsize for dim in dims_of(table, tensor)]
    across, within = strides[: len(table.batch)], strides[len(table.batch) :]
    return any(0 < s <= LINE // 4 for s in across) and min(within, default=0) >= LINE // 2


def _prepare(machine: Machine, table: Contraction, moved: list[int], settings: Settings) -> Launch:
    copies, nbytes, original = {}, 0, table
    for tensor in moved:
        dtype = table.out_dtype if tensor == C else table.dtype
        table, box = relocated(table, tensor, nbytes // dtype.itemsize)
        nbytes += prod(box.extents[0].tolist()) * dtype.itemsize // LINE * LINE + LINE
        program, operands = copy_program(dtype, dtype), [0, 1] if tensor == C else [1, 0]
        if tensor == C and original.accumulate:
            program += (Instruction("input", dtype, (1,)), Instruction("add", dtype, (0, 1)))
            operands.append(0)
        box = Boxes(box.extents, box.offsets[:, operands], box.strides[..., operands])
        box = box.with_axes(abs(box.strides[0, :, 0]).argsort()[::-1].tolist())
        copies[tensor] = map_boxes(machine, program, box, settings.threads)
    product, adds = prepare_dense(machine, table, settings), original.accumulate

    a, b, c = (WORKSPACE if t in moved else s for t, s in ((A, INPUTS), (B, INPUTS + 1), (C, OUT)))
    launches = [
        redirected(copies[tensor], [INPUTS + tensor - A], out=WORKSPACE, skipped=nbytes)
        for tensor in moved
        if tensor != C
    ]
    launches.append(redirected(product, (a, b), out=c, skipped=nbytes))
    if C in moved:
        launches.append(redirected(copies[C], (WORKSPACE, OUT)[: 1 + adds], skipped=nbytes))
    names = ", ".join("ABC"[tensor - A] for tensor in moved)
    return in_turn(launches, f"{names} permuted, {product.detail}")
