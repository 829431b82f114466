"""Products that pack faster, or store faster, once some of their tensors are permuted.

If a batch's members are interleaved, every cache line would be fetched once for each of them. A
result with no long contiguous run would be scattered again for every block of a long sum.
"""

from dataclasses import replace
from itertools import pairwise
from math import ceil

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import blocking
from tilewise.compute.cpu.contract.dense import prepare_dense
from tilewise.compute.cpu.contract.forms import (
    GROUPS,
    A,
    B,
    C,
    dims_of,
    relocated,
    sliced,
    tensor_sizes,
)
from tilewise.compute.cpu.contract.micro import Shape, shape_for
from tilewise.compute.cpu.contract.moved import with_copies
from tilewise.compute.cpu.contract.split import dense_parts
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.launch import in_turn
from tilewise.tables import Contraction
from tilewise.tables.mirror import swapped


def prepare_permuted(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    if not (moved := _worth_moving(machine, table)):
        return "no large batch is interleaved, and the result would not be scattered twice"
    sizes = tensor_sizes(table)
    if 4 * sum(sizes[tensor] for tensor in moved) < 3 * sum(sizes.values()):
        return _prepare(machine, table, moved, settings)
    launches = [_prepare(machine, half, moved, settings) for half in _halves(table, moved)]
    return in_turn(launches, launches[0].detail)


def packing_cycles(machine: Machine, table: Contraction) -> float:
    """Roughly what the packing kernel takes, permutations included; fitted to random shapes."""
    shape, sizes, cycles = shape_for(machine, table.dtype), tensor_sizes(table), 0.0
    for tensor in _worth_moving(machine, table):
        table = _moved(shape, table, tensor, 0)[0]
        cycles += 0.17 * sizes[tensor] * _itemsize(table, tensor)
    table, _, scatters = blocking.orient(table, shape)
    for_output = 0.67 * blocking.cycles_per_output(table, shape, scatters)
    for_output += 1.2 * scatters * ceil(table.sizes[3] / shape.depth) + _itemsize(table, C) / 32
    cycles += 150 * table.sizes[0] + (sizes[A] + sizes[B]) * table.dtype.itemsize / 7
    return cycles + sizes[C] * for_output


def _itemsize(table: Contraction, tensor: int) -> int:
    return (table.out_dtype if tensor == C else table.dtype).itemsize


def _worth_moving(machine: Machine, table: Contraction) -> list[int]:
    moved, shape = interleaved(machine, table), shape_for(machine, table.dtype)
    long_sum = table.sizes[3] > shape.depth and dense_parts(table) == 1
    if long_sum and C not in moved and blocking.orient(table, shape)[2]:
        moved.append(C)
    return moved


def _moved(shape: Shape, table: Contraction, tensor: int, offset: int) -> tuple[Contraction, Boxes]:
    """A result takes the order of the operands, and has the better side along its vectors."""
    if tensor != C:
        return relocated(table, tensor, offset)
    m, n = (sorted(dims, key=lambda dim: -abs(dim.a + dim.b)) for dims in (table.m, table.n))
    table = replace(table, m=tuple(m), n=tuple(n))
    flips = blocking.cycles_per_output(relocated(swapped(table), C, 0)[0], shape, False) < (
        blocking.cycles_per_output(relocated(table, C, 0)[0], shape, False)
    )
    table, box = relocated(swapped(table) if flips else table, C, offset)
    return swapped(table) if flips else table, box


def interleaved(machine: Machine, table: Contraction) -> list[int]:
    """The tensors in which a line holds elements of several members, and no two of any one."""
    _, m, n, k = table.sizes
    if (m * k + k * n + m * n) * LINE <= machine.level2 // 4:
        return []  # the lines of one member stay in cache for the next

    def interleaves(tensor: int) -> bool:
        strides = [abs(dim[tensor]) * table.dtype.itemsize for dim in dims_of(table, tensor)]
        across, within = strides[: len(table.batch)], strides[len(table.batch) :]
        return any(0 < s <= LINE // 4 for s in across) and min(within, default=0) >= LINE // 2

    return [*filter(interleaves, (A, B, C))]


def _halves(table: Contraction, moved: list[int]) -> list[Contraction]:
    """Which keep the workspace well under the tensors' size, and read few lines twice."""
    sizes, line = tensor_sizes(table), LINE / table.dtype.itemsize

    def waste(index: tuple[str, int]) -> float:
        dim = getattr(table, index[0])[index[1]]
        runs = {tensor: abs(dim[tensor]) * dim.extent / 2 for tensor in sizes}
        return sum(sizes[t] * (1 + 5 * (t in moved)) * line / (line + runs[t]) for t in sizes)

    indices = [(group, n) for group in GROUPS for n in range(len(getattr(table, group)))]
    group, position = min(indices, key=waste)
    extent = getattr(table, group)[position].extent
    return [sliced(table, group, position, *ends) for ends in pairwise((0, extent // 2, extent))]


def _prepare(machine: Machine, table: Contraction, moved: list[int], settings: Settings) -> Launch:
    boxes, nbytes, original, shape = {}, 0, table, shape_for(machine, table.dtype)
    for tensor in moved:
        size = _itemsize(table, tensor)
        table, boxes[tensor] = _moved(shape, table, tensor, nbytes // size)
        nbytes += int(boxes[tensor].sizes[0]) * size // LINE * LINE + LINE
    product = prepare_dense(machine, table, settings)
    return with_copies(machine, original, product, boxes, nbytes, settings.threads)
