"""Grouped contractions: a launch for each shape of block, however many tiles there are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.contract.blocks import ALONG_ROWS, Block
from tilewise.compute.cuda.contract.bundles import Bundles
from tilewise.compute.cuda.contract.jobs import Jobs, Schedule, Thin, schedule
from tilewise.compute.cuda.contract.kinds import STEP, THIN_BITS, lies_along_rows
from tilewise.compute.cuda.contract.route import LINE, ceil_div, element_macro, flags_of, round_up
from tilewise.compute.cuda.gpu import Gpu, Grid, upload_array
from tilewise.compute.cuda.mapping import prepare_zeros
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints
from tilewise.tables.mirror import transposed

_WORK, _BUNDLES = "10PiI", "3PI4x"  # the fields of ``Work`` and of ``Bundles``
_WARPS, _WARP_BYTES = 4, 1568  # in a block of the kernel without stages, and of its ``Own``
_WAVES = 3  # of jobs, beyond which blocks that can stay do so

# start(addresses, alpha), with the addresses of C, the workspace, A and B.
_Start = Callable[[tuple[int, ...], bytes], None]


@dataclass(frozen=True)
class _Run:
    clear: Launch | None
    launches: Sequence[_Start]
    tables: Buffer  # the launches hold only its address

    def __call__(
        self, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer
    ) -> None:
        if self.clear:
            self.clear.run(space, (), (), space)
        addresses = (out.address, space.address, inputs[0].address, inputs[1].address)
        for launch in self.launches:
            launch(addresses, scalars[0].tobytes())


class _Listed(int):
    """Where a table starts among all of a product's, which go to the card in one copy."""


def prepare_grouped(
    gpu: Gpu, table: GroupedContraction, settings: Settings, kinds: Sequence[Block | None] = ()
) -> Launch | str:
    """``kinds`` narrows the choice of jobs to some blocks, or None for the thin kernel."""
    if max(table.a.extents.max(), table.b.extents.max(), len(table.pair_a)) >= 2**31:
        return "a tile's edge or the number of pairs exceeds 32 bits"
    plan = schedule(gpu.card, table, kinds)
    launches = _Launches(gpu, table, plan)
    for block, bundles in plan.bundled:
        launches.add_bundles(block, bundles)
    for block, jobs in plan.launches:
        launches.add_blocks(block, jobs)
    if plan.thin:
        launches.add_thin(plan.thin, product=True)
    if plan.additions:
        launches.add_thin(plan.additions, product=False)

    details = [f"{len(x.members):,} bundles of {b.members} {b} blocks" for b, x in plan.bundled]
    details += [f"{len(jobs):,} {block} blocks" for block, jobs in plan.launches]
    if plan.thin:
        details.append(f"{len(plan.thin.jobs) << plan.thin.shift:,} thin blocks")
    if parts := len(plan.targets.offsets) - len(table.c.offsets):
        details.append(f"long sums in {parts:,} parts")
    return launches.together(", ".join(details))


class _Launches:
    """The launches of one product, the tables that they read, and their counters."""

    def __init__(self, gpu: Gpu, table: GroupedContraction, plan: Schedule) -> None:
        self._gpu, self._dtype = gpu, table.dtype
        self._starts: list[Callable[[int], _Start]] = []  # given the address of the tables
        self._has_stages = False  # of the latest launch
        self._listed: list[NDArray[np.uint8]] = []
        b = transposed(table.b)
        self._modes = tuple(ALONG_ROWS * lies_along_rows(side) for side in (table.a, b))
        self._tables = [self._list(_stacks(side)) for side in (table.a, b, plan.targets)]
        self._tables += map(self._list, (table.pair_a, table.pair_b))
        self._fields = len(table.c.offsets), flags_of(table)
        self._head = _WORK, f"{table.out_dtype.itemsize}s"  # the work, and α
        # In the workspace, the parts of split sums are followed by the counters.
        self._counters = self._end = round_up(plan.workspace * table.out_dtype.itemsize, 4)

    def add_thin(self, thin: Thin, product: bool) -> None:
        element = element_macro(self._dtype)
        code = Code.of("grouped_thin.cu", "grouped_thin", ELEMENT=element, PRODUCT=product)
        grid = Grid(len(thin.jobs) << thin.shift, 1 << THIN_BITS)
        self._add(code, grid, self._list(thin.jobs), "ii", (STEP, thin.shift))

    def add_blocks(self, block: Block, jobs: Jobs) -> None:
        address, count = self._list(jobs), len(jobs)
        if block.loads:
            code = block.code("grouped_warps", self._dtype, LOADS=block.loads)
            # Pieces of one output share what they read; others only wait for the block's slowest.
            warps = _WARPS if 2 * np.count_nonzero(np.diff(jobs[:, 0])) < count else 1
            grid = Grid(ceil_div(count, warps), 32 * warps, _WARP_BYTES * warps)
            self._add(code, grid, address, "I", (count,))
            return
        if not block.stays:
            code = block.code("grouped_blocks", self._dtype)
            self._add(code, self._grid(block, count), address, "ii", self._modes)
            return
        draws = count > _WAVES * (wave := self._gpu.card.multiprocessors * block.resident)
        code, grid = block.code("grouped_stream", self._dtype), self._grid(block, count)
        grid = grid._replace(blocks=wave) if draws else grid
        self._add(code, grid, address, "iiI", (*self._modes, count), self._counter(draws))

    def add_bundles(self, block: Block, bundles: Bundles) -> None:
        (a_mode, b_mode), count = self._modes, len(bundles.members)
        code = block.code(
            "grouped_bundles", self._dtype, MEMBERS=block.members, A_MODE=a_mode, B_MODE=b_mode
        )
        grid = self._grid(block, min(count, self._gpu.card.multiprocessors * block.resident))
        fields = (*map(self._list, bundles), count)
        self._add(code, grid, 0, [_BUNDLES], fields, self._counter(True))

    def together(self, detail: str) -> Launch:
        clear = None
        if counters := (self._end - self._counters) // 4:
            clear = prepare_zeros(self._gpu, np.dtype("u4"), self._counters // 4, [(counters, 1)])
        tables = upload_array(self._gpu, np.concatenate(self._listed))
        starts = [start(tables.address) for start in self._starts]
        return Launch(_Run(clear, starts, tables), detail, self._end, tables.nbytes)

    def _list(self, array: NDArray[Any]) -> int:
        start = _Listed(sum(map(len, self._listed)))
        padding = np.zeros(-array.nbytes % LINE, np.uint8)
        self._listed += [np.ascontiguousarray(array).reshape(-1).view(np.uint8), padding]
        return start

    def _grid(self, block: Block, blocks: int) -> Grid:
        return Grid(blocks, block.threads, block.stage_bytes(self._dtype))

    def _counter(self, is_used: bool) -> int:
        """Where in the workspace blocks that stay count the jobs that they have drawn."""
        self._end += 4 * is_used
        return self._end - 4 * is_used

    def _add(
        self,
        code: Code,
        grid: Grid,
        jobs: int,
        formats: Sequence[str],
        values: Sequence[int],
        counter: int | None = None,
    ) -> None:
        # The first launch waits for earlier work in the usual way, and so for all of them.
        early = bool(self._starts) and self._gpu.card.capability >= (9, 0)
        # Beside blocks with stages, which take it for shared memory, warps would have no L1 cache.
        early &= code.entry != "grouped_warps" or not self._has_stages
        self._has_stages = grid.shared > 0 and code.entry != "grouped_warps"
        signature = (*self._head, *formats, *"P" * (counter is not None))
        launch = self._gpu.launcher(code, grid._replace(early=early), signature)

        def at(address: int) -> _Start:
            work, own = (
                [x + address if isinstance(x, _Listed) else x for x in numbers]
                for numbers in ((*self._tables, jobs, *self._fields), values)
            )
            if counter is None:
                return lambda data, alpha: launch(*data, *work, alpha, *own)
            return lambda data, alpha: launch(*data, *work, alpha, *own, data[1] + counter)

        self._starts.append(at)


def _stacks(matrices: Matrices) -> Ints:
    """An array of ``Stack``."""
    return np.column_stack([matrices.offsets, matrices.strides, matrices.extents[:, 1:]])
