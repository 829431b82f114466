"""Grouped contractions: a launch for each shape of block, however many tiles there are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.contract.blocks import ALONG_ROWS, Block
from tilewise.compute.cuda.contract.jobs import Jobs, schedule
from tilewise.compute.cuda.contract.kinds import STEP, THIN_BITS
from tilewise.compute.cuda.contract.route import element_macro, flags_of, round_up
from tilewise.compute.cuda.gpu import Gpu, Grid, upload_array
from tilewise.compute.cuda.mapping import prepare_zeros
from tilewise.structure.rows import volumes
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints

_WORK = "10PiI"  # the fields of ``Work``
_WAVES = 3  # of jobs, beyond which blocks that can stay do so

# start(addresses, alpha), with the addresses of C, the workspace, A and B.
_Start = Callable[[tuple[int, ...], bytes], None]


@dataclass(frozen=True)
class _Run:
    clear: Launch | None
    launches: Sequence[_Start]
    tables: Sequence[Buffer]  # the launches hold only their addresses

    def __call__(
        self, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer
    ) -> None:
        if self.clear:
            self.clear.run(space, (), (), space)
        addresses = (out.address, space.address, inputs[0].address, inputs[1].address)
        for launch in self.launches:
            launch(addresses, scalars[0].tobytes())


def prepare_grouped(
    gpu: Gpu, table: GroupedContraction, settings: Settings, kinds: Sequence[Block | None] = ()
) -> Launch | str:
    """``kinds`` narrows the choice of jobs to some blocks, or None for the thin kernel."""
    if max(table.a.extents.max(), table.b.extents.max(), len(table.pair_a)) >= 2**31:
        return "a tile's edge or the number of pairs exceeds 32 bits"
    dtype, plan = table.dtype, schedule(gpu.card, table, kinds)
    b = Matrices(table.b.offsets, table.b.extents[:, [0, 2, 1]], table.b.strides[:, [0, 2, 1]])
    modes = _direction(table.a), _direction(b)
    kept = [upload_array(gpu, _stacks(side)) for side in (table.a, b, plan.targets)]
    kept += [upload_array(gpu, pairs) for pairs in (table.pair_a, table.pair_b)]
    tables = [buffer.address for buffer in kept]
    outputs, flags, alpha = len(table.first) - 1, flags_of(table), f"{table.out_dtype.itemsize}s"

    workspace = round_up(plan.workspace * table.out_dtype.itemsize, 4)
    counters: list[int] = []  # where in the workspace blocks that stay count their jobs

    def launcher(block: Block | None, jobs: Jobs, product: bool) -> _Start:
        # The first launch waits for earlier work in the usual way, and so for all of them.
        early = len(kept) > len(tables) and gpu.card.capability >= (9, 0)
        kept.append(upload_array(gpu, jobs))
        rest = (*tables, kept[-1].address, outputs, flags)
        if block is None:
            element = element_macro(dtype)
            code = Code.of("grouped_thin.cu", "grouped_thin", ELEMENT=element, PRODUCT=product)
            grid = Grid(len(jobs), 1 << THIN_BITS, early=early)
            thin = gpu.launcher(code, grid, (_WORK, alpha, "i"))
            return lambda data, scalar: thin(*data, *rest, scalar, STEP)
        grid = Grid(len(jobs), block.threads, block.stage_bytes(dtype), early)
        if not block.stays:
            launch = gpu.launcher(block.code("grouped_blocks", dtype), grid, (_WORK, alpha, *"ii"))
            return lambda data, scalar: launch(*data, *rest, scalar, *modes)
        count, counter = len(jobs), workspace + 4 * len(counters)
        if count > _WAVES * (wave := gpu.card.multiprocessors * block.resident):
            grid = grid._replace(blocks=wave)
            counters.append(counter)
        launch = gpu.launcher(block.code("grouped_stream", dtype), grid, (_WORK, alpha, *"iiIP"))
        return lambda data, scalar: launch(*data, *rest, scalar, *modes, count, data[1] + counter)

    launches = [launcher(block, jobs, True) for block, jobs in plan.launches]
    if len(plan.additions):
        launches.append(launcher(None, plan.additions, False))

    details = [f"{len(jobs):,} {block or 'thin'} blocks" for block, jobs in plan.launches]
    if parts := len(plan.targets.offsets) - outputs:
        details.append(f"long sums in {parts:,} parts")
    clear = None
    if counters:
        clear = prepare_zeros(gpu, np.dtype(np.uint32), workspace // 4, [(len(counters), 1)])
    nbytes = sum(buffer.nbytes for buffer in kept)
    run = _Run(clear, launches, kept)
    return Launch(run, ", ".join(details), workspace + 4 * len(counters), nbytes)


def _stacks(matrices: Matrices) -> Ints:
    """An array of ``Stack``."""
    return np.column_stack([matrices.offsets, matrices.strides, matrices.extents[:, 1:]])


def _direction(matrices: Matrices) -> int:
    """The way to copy an operand, whose columns are summed, that suits most of its elements."""
    _, extents, strides = matrices
    reach = np.where((extents > 1) & (strides != 0), np.abs(strides), np.inf)
    sizes = volumes(extents)
    return ALONG_ROWS if 2 * sizes[reach[:, 1] < reach[:, 2]].sum() > sizes.sum() else 0
