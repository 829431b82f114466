"""The kernel that contracts strided tensors where they lie, a block of the result at a time."""

import struct
from functools import partial
from math import prod

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import WIDE_COPIES, Block, describe, menu
from tilewise.compute.cuda.contract.indexing import A, B, C, divisor, pack_groups
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    WIDE_BYTES,
    Route,
    ceil_div,
    flags_of,
)
from tilewise.compute.cuda.contract.thin import (
    Launcher,
    adding_cycles,
    as_launch,
    in_parts,
    most_parts,
)
from tilewise.compute.cuda.contract.tiling import Tiling, estimates, tile, tilings
from tilewise.compute.cuda.gpu import Gpu
from tilewise.tables import Contraction
from tilewise.tables.mirror import swapped

_BAND = 16  # blocks
_LEAST_STEPS = 4  # in a part of a split sum


def direct_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route:
    return min(direct_routes(gpu, table).values(), key=lambda route: route.cycles)


def direct_routes(gpu: Gpu, table: Contraction) -> dict[tuple[Block, int, int], Route]:
    """A route for each block, head and number of parts that the sum may be split into."""
    _, m, n, _ = table.sizes
    if swap := m < n:  # blocks are at least as tall as they are wide
        table = swapped(table)

    def build(block: Block, head: int, parts: int) -> Launch:
        def prepare(into: Contraction) -> Launch:
            return as_launch(into, _launcher(gpu, block, head, parts, into), describe(block), swap)

        return in_parts(gpu, table, parts, prepare)

    routes = {}
    for head, tiling in tilings(table, menu(gpu.card, table.dtype)):
        splits = _splits(gpu.card, table, tiling)
        for parts, cycles in zip(splits, estimates(gpu.card, table, tiling, splits), strict=True):
            cycles += LAUNCH_CYCLES + adding_cycles(gpu.card, table, parts)
            choice = tiling.block, head, parts
            routes[choice] = Route(cycles, partial(build, *choice))
    return routes


def _splits(card: Card, table: Contraction, tiling: Tiling) -> list[int]:
    """The numbers of parts worth weighing: one, and those that just fill some waves of blocks."""
    blocks = tiling.batch.size * prod(tiling.counts)
    most = min(most_parts(table), tiling.k.size // (_LEAST_STEPS * tiling.block.depth))
    wave = card.multiprocessors * tiling.block.resident
    wanted = [card.multiprocessors // blocks, *(waves * wave // blocks for waves in (1, 2, 3))]
    parts = {1, *(min(count, most) for count in wanted)} - {0}
    return sorted({ceil_div(tiling.k.size, tiling.part_terms(count)) for count in parts})


def _launcher(gpu: Gpu, block: Block, head: int, parts: int, table: Contraction) -> Launcher:
    tiling = tile(table, block, head)
    down, across = tiling.counts
    bands = ceil_div(across, _BAND)
    digits = (ceil_div(across, bands), down, bands, tiling.batch.size)
    along_rows = tiling.along_rows(C)
    group, edge = tiling.sides(C)[not along_rows]
    regroups = group.head.bit_count() == 1 and edge % group.head == 0
    groups, axes = pack_groups(tiling.groups, table.dtype, table.out_dtype)
    fields = struct.pack(
        "=8Iq4I",
        *(number for digit in digits for number in divisor(digit)),
        prod(table.sizes[:3]) * table.out_dtype.itemsize,
        tiling.part_terms(parts),
        along_rows,
        group.head.bit_length() - 1 if regroups else 0,
        flags_of(table),
    )
    shape = groups + fields + axes
    a_mode, b_mode = (tiling.mode(slot, block.wide(table.dtype)) for slot in (A, B))
    signature = ("P", "P", "P", f"{table.out_dtype.itemsize}s", "i", "i", f"{len(shape)}s")
    grid = block.grid(prod(digits) * parts, table.dtype)
    start = gpu.launcher(block.code("contract_direct", table.dtype), grid, signature)

    def launch(c: int, a: int, b: int, alpha: bytes) -> None:
        modes = _at_address(a_mode, a), _at_address(b_mode, b)
        start(c, a, b, alpha, *modes, shape)

    return launch


def _at_address(mode: int, address: int) -> int:
    """An operand's mode, given where it lies."""
    return mode & ~WIDE_COPIES if address % WIDE_BYTES else mode
