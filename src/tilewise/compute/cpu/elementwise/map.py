"""Plans maps: the order of the loops, the blocks, and how the output is stored."""

from functools import cache
from math import prod

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.elementwise.boxes import ANY, Access, Boxes, count_elements, fill_chunks
from tilewise.compute.cpu.elementwise.formula import lanes_for, operand_types
from tilewise.compute.cpu.elementwise.lookahead import cut_blocks, list_lines
from tilewise.compute.cpu.elementwise.staging import stage
from tilewise.compute.cpu.elementwise.transform import Plan, Stores, Variant, transform
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, balance, bind, useful_threads
from tilewise.structure.rows import Ints
from tilewise.tables import Map, Program
from tilewise.tables.program import copy_program

_RAW = {1: "u1", 2: "u2", 4: "f4", 8: "f8", 16: "c16"}
_NAMES: dict[Access, str] = {"listed": "listed", "across": "transposing", "strided": "strided"}
_LISTED = 1024  # elements in a block whose offsets are listed
_LONG = 4096  # bytes in a run that the hardware prefetches well, and that repays streaming


def prepare_small_map(machine: Machine, table: Map, _: Settings) -> Launch | str:
    if not is_small_map(machine, table.program, table.extents):
        return "it is large enough to repay a kernel for its layout"
    return small_map(machine, table.program, Boxes.of(table))


def is_small_map(machine: Machine, program: Program, extents: Ints) -> bool:
    return count_elements(extents) * sum(_itemsizes(program)) <= machine.small_bytes


def small_map(machine: Machine, program: Program, boxes: Boxes) -> Launch:
    """On one thread, by the formula's one kernel for every layout."""
    extents, strides = boxes.largest()
    if (last := len(extents) - 1) > 0:
        # The last two axes are those that vectors can lie along, or else long ones.
        by_length = sorted(range(last + 1), key=extents.__getitem__)
        columns = last if extents[last] >= 4 else by_length[-1]
        by_length.remove(columns)
        gathered = [n for n, stride in enumerate(strides[columns]) if n and stride not in (0, 1)]
        across = (a for n in gathered for a in by_length if strides[a][n] == 1)
        near = last - 1 if columns == last and extents[last - 1] >= 4 else by_length[-1]
        inner = (next(across, near), columns)
        boxes = boxes.with_axes([*(a for a in range(last + 1) if a not in inner), *inner])
    tables, count = Tables(), len(boxes.extents)
    plan = Plan(boxes.store(tables, _itemsizes(program)), boxes.rank, tables.add((0, count)))
    return bind(
        any_layout_map(machine, program),
        plan,
        tables,
        inputs=len(strides[0]) - 1,
        nanoseconds=count * (20 + prod(extents)),
        detail="any layout",
    )


@cache
def _itemsizes(program: Program) -> tuple[int, ...]:
    return tuple(dtype.itemsize for dtype in operand_types(program))


@cache
def any_layout_map(machine: Machine, program: Program) -> int:
    program = _canonical(program)
    accesses = (ANY,) * len(operand_types(program))
    lanes = lanes_for(machine, program)
    return compiled(
        transform, Variant(program, accesses, lanes, machine.vector_bytes, "cached", ())
    )


def prepare_map(machine: Machine, table: Map, settings: Settings) -> Launch:
    return map_boxes(machine, table.program, Boxes.of(table), settings.threads)


def map_boxes(
    machine: Machine, program: Program, boxes: Boxes, threads: int, *, may_stream: bool = True
) -> Launch:
    """Without ``may_stream`` the output stays in cache, and the launch needs no workspace."""
    program = _canonical(program)
    itemsizes = _itemsizes(program)
    boxes, accesses = _arrange(boxes)
    sizes = boxes.sizes
    elements, transposes = int(sizes.sum()), "across" in accesses
    traffic, written = elements * sum(itemsizes), elements * itemsizes[0]
    nanoseconds = traffic / 40 + 10 * len(sizes)
    threads = useful_threads(threads, nanoseconds)

    rows = int((sizes // boxes.extents[:, -1]).sum())
    long_rows = not transposes and elements * max(itemsizes) >= _LONG * rows
    stores: Stores = "cached"
    if may_stream and machine.bypasses_caches(written) and accesses[0] == "unit":
        stores = "streamed" if long_rows else "staged" if written >= _LONG * len(sizes) else stores
    jumps = not long_rows and rows > len(sizes) and _jumps(boxes)
    looks_ahead = stores == "staged" or (jumps and traffic > 8 * machine.level2)
    # Loops along very short rows cost more than looking each element's place up.
    lanes = lanes_for(machine, program)
    listed = len(sizes) == 1 and elements > 4096 and boxes.extents[0, -1] < (4 if transposes else 6)
    store = Boxes.listed if listed else Boxes.store

    if transposes or looks_ahead or listed:
        room = max(min(machine.level2 // 8, 64 << 10) // sum(itemsizes), 2048)
        boxes = cut_blocks(machine, boxes, itemsizes, _LISTED if listed else room)
    elif threads > 1:
        boxes = boxes.cut(fill_chunks(boxes.extents, max(elements // (16 * threads), 64)))[0]
    tables, bounds = Tables(), balance(boxes.sizes + 32, threads, 4)
    plan = Plan(store(boxes, tables, itemsizes), 2 if listed else boxes.rank, tables.add(bounds))
    output_runs = None
    if stores == "staged":
        staged, output_runs = stage(boxes)
        plan = plan._replace(
            staged=store(staged, tables, itemsizes),
            copies=output_runs.store(tables, itemsizes[:1] * 2),
            copy_rank=output_runs.rank,
            scratch_bytes=(int(boxes.sizes.max()) * itemsizes[0] // LINE + 1) * LINE,
        )
    prefetched: tuple[int, ...] = ()
    if looks_ahead:
        lines, prefetched = list_lines(tables, boxes, itemsizes, output_runs)
        plan = plan._replace(lines=lines)
    if listed:
        accesses = tuple("listed" for _ in accesses)
    variant = Variant(program, accesses, lanes, machine.vector_bytes, stores, prefetched)
    kind = next((_NAMES[access] for access in _NAMES if access in accesses), "contiguous")
    return bind(
        compiled(transform, variant),
        plan,
        tables,
        inputs=len(accesses) - 1,
        nanoseconds=nanoseconds,
        tasks=len(bounds) - 1,
        threads=threads,
        detail=f"{kind}, {lanes} lanes, {stores} stores",
        workspace=threads * plan.scratch_bytes,
    )


def _jumps(boxes: Boxes) -> bool:
    """Whether in some operand that is not broadcast a row does not go on from the one before."""
    box = boxes.sizes.argmax()
    strides, columns = boxes.strides[box], boxes.extents[box, -1]
    return bool(
        ((strides[-2] != strides[-1] * columns) & strides[boxes.extents[box] > 1].all(axis=0)).any()
    )


def _canonical(program: Program) -> Program:
    """Copies depend on the size of an element alone, so they share kernels."""
    if len(program) > 1 or program[0].op != "input":
        return program
    raw = np.dtype(_RAW[program[0].dtype.itemsize])
    return copy_program(raw, raw)


def _arrange(boxes: Boxes) -> tuple[Boxes, tuple[Access, ...]]:
    """Put last but one the axis along which a transposed input is contiguous."""
    operands = range(boxes.offsets.shape[1])
    if boxes.rank == 1:
        boxes = boxes.with_axes([None, 0])
    accesses = [boxes.access(operand) for operand in operands]
    across = {n: boxes.unit_axis(n) for n in operands[1:] if accesses[n] == "strided"}
    if axes := [axis for axis in across.values() if axis is not None]:
        chosen, last = max(axes, key=axes.count), boxes.rank - 1
        boxes = boxes.with_axes([*(a for a in range(last) if a != chosen), chosen, last])
        accesses = ["across" if across.get(n) == chosen else accesses[n] for n in operands]
    return boxes, tuple(accesses)
