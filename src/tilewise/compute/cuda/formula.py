"""Turns a program, its boxes and a schedule into a launch of a kernel built on ``program.cuh``."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from operator import attrgetter, methodcaller, or_
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch
from tilewise.compute.cuda.boxes import PACK_BYTES, Boxes
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.gpu import Gpu, Grid, Launcher, upload_array
from tilewise.errors import TooLargeError
from tilewise.tables import Instruction, Program
from tilewise.tables.elementwise import Ints
from tilewise.tables.program import slot_types

THREADS = 256
_MAX_BLOCKS = 2**31 - 1
# A lone box comes as a parameter, in the first of these numbers of indices that holds it.
_INLINE_WORDS = (64, 256)
_PARAMETER_BYTES = 4096
_TABLE_HEAD = struct.Struct("PPqqiiii")
_BYTES_PER_THREAD = 64
_address, _scalar_bytes = attrgetter("address"), methodcaller("tobytes")


@dataclass(frozen=True)
class Schedule:
    """How the threads of one kernel share the boxes."""

    kernel: str
    detail: str
    teams: int
    jobs: Callable[[], Sequence[Ints]]  # the columns of ``Table.jobs``; a lone box needs none
    width: int
    macros: Mapping[str, str | int] = field(default_factory=dict)
    lanes: tuple[int, int] = (THREADS, 1)  # of a team, along X and Y
    pack_axis: int = 0
    staged: Sequence[int] = ()
    part_length: int = 0
    early: bool = False


def items_per_thread(boxes: Boxes, width: int, most: int) -> int:
    """Packs that a thread loads before it waits: enough to hide latency, few enough to hold."""
    return min(max(_BYTES_PER_THREAD // (width * boxes.loaded_bytes), 1), most)


def are_aligned(out: Buffer, inputs: Sequence[Buffer]) -> bool:
    return not reduce(or_, map(_address, inputs), out.address) % PACK_BYTES


def prepare_formula(gpu: Gpu, program: Program, boxes: Boxes, schedule: Schedule) -> Launch:
    lanes_x, lanes_y = schedule.lanes
    blocks = -(-schedule.teams * lanes_x * lanes_y // THREADS)
    if blocks > _MAX_BLOCKS:
        raise TooLargeError(f"{int(boxes.sizes.sum()):,} elements are too many for one launch")
    operands, scalar_count = len(boxes.itemsizes), len(slot_types(program, "scalar"))
    index = np.int32 if boxes.is_narrow else np.int64
    records = boxes.records(index)
    words = next((n for n in _INLINE_WORDS if len(boxes) == 1 and records.size <= n), 0)
    resident, addresses = None, (0, 0)
    if not words:
        jobs = np.stack(schedule.jobs(), axis=1, dtype=index, casting="unsafe")
        resident = upload_array(gpu, np.concatenate([jobs, records], axis=None))
        addresses = resident.address + jobs.nbytes, resident.address
    table = _TABLE_HEAD.pack(
        *addresses,
        schedule.teams,
        schedule.part_length,
        boxes.rank_x,
        boxes.rank - boxes.rank_x,
        *(lanes.bit_length() - 1 for lanes in schedule.lanes),
    ) + (records.tobytes() if words else b"")
    table_bytes = _TABLE_HEAD.size + max(words * records.itemsize, 8)
    if table_bytes + 8 * operands + 16 * (scalar_count + 1) > _PARAMETER_BYTES:
        raise TooLargeError(
            f"a formula of {operands - 1} arrays and {scalar_count} numbers is too long for one "
            "CUDA kernel; split the statement"
        )
    signature = (f"{table_bytes}s", "P" * operands, "16s" * scalar_count or "x")
    macros = {
        **_program_macros(program, [_access(boxes, schedule, k) for k in boxes.inputs]),
        **schedule.macros,
        "THREADS": THREADS,
        "WIDTH": schedule.width,
        "INDEX": index.__name__,
        "COUNT": f"u{index.__name__}",
        "WORDS": words,
        "GUARDS": boxes.guards,
    }
    packs = max(schedule.width, int(macros.get("WIDTH_Y", 1))) > 1
    grid = Grid(blocks, THREADS, early=schedule.early)
    kernel = schedule.kernel

    # The variant for odd addresses keeps the schedule, so sums do not depend on where data lie.
    @cache
    def launcher(aligned: bool) -> Launcher:
        code = Code.of(f"{kernel}.cu", kernel, **macros, ALIGNED=aligned)
        return gpu.launcher(code, grid, signature)

    usual = launcher(True)

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], _: Buffer) -> None:
        start = launcher(False) if packs and not are_aligned(out, inputs) else usual
        start(table, out.address, *map(_address, inputs), *map(_scalar_bytes, scalars))

    run.resident = resident  # type: ignore[attr-defined]  # ``table`` holds only its address
    detail = f"{schedule.detail}, packs of {schedule.width}, {records.itemsize * 8}-bit indices"
    return Launch(run, detail, nbytes=len(table) + (resident.nbytes if resident else 0))


def _access(boxes: Boxes, schedule: Schedule, operand: int) -> str:
    if operand in schedule.staged:
        return "STAGED"
    spread = schedule.width > 1 and boxes.is_spread(operand, schedule.pack_axis)
    return "SPREAD" if spread else "PACKED"


def _program_macros(program: Program, accesses: Sequence[str]) -> dict[str, str | int]:
    inputs = enumerate(zip(slot_types(program, "input"), accesses, strict=True), start=1)
    scalars = enumerate(slot_types(program, "scalar"))
    steps = (f"const {c_type(s.dtype)} v{n} = {_expression(s)};" for n, s in enumerate(program))
    return {
        "OPERANDS": 1 + len(accesses),
        "INPUTS(F)": " ".join(
            f"F({k}, {c_type(dtype)}, {access})" for k, (dtype, access) in inputs
        ),
        "SCALARS(F)": " ".join(f"F({number}, {c_type(dtype)})" for number, dtype in scalars),
        "STEPS": f"{' '.join(steps)} return v{len(program) - 1};",
        "RESULT": c_type(program[-1].dtype),
    }


def _expression(step: Instruction) -> str:
    match step.op:
        case "input":
            return f"INPUT({step.args[0] + 1})"
        case "scalar":
            return f"SCALAR({step.args[0]})"
        case "zero":
            return "{}"
        case "constant":
            return f"{c_type(step.dtype)}({_literal(step.args[0])})"
        case "cast":
            return f"cast<{c_type(step.dtype)}>(v{step.args[0]})"
    return f"op::{step.op}({', '.join(f'v{arg}' for arg in step.args)})"


def _literal(number: float) -> str:
    if isinstance(number, float):
        # Spelled by its bits, since without headers infinity has no name.
        return f"__longlong_as_double({struct.unpack('q', struct.pack('d', number))[0]}ll)"
    return f"{number % 2**64}ull"
