"""Permute, then GEMM: the tensors that cuBLAS cannot take are laid out anew in the workspace."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.contract import cublas
from tilewise.compute.cuda.contract.gemm import gemm_route
from tilewise.compute.cuda.contract.indexing import A, B, C, nearest, reach
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    WIDE_BYTES,
    Route,
    memory_cycles,
    round_up,
)
from tilewise.compute.cuda.contract.slices import halves, one_after_another
from tilewise.compute.cuda.gpu import Gpu
from tilewise.compute.cuda.mapping import prepare_map
from tilewise.dtypes import is_half
from tilewise.tables import Contraction, Dim, Instruction, Map, Placement, Program
from tilewise.tables.build import make_contraction, make_map

_GROUPS = ((1, 3), (2, 3), (1, 2))  # of A, B and C besides the batch, among batch, m, n and k
_M, _N, _K = 1, 2, 3
_HALVES = 8  # in 16 bytes
_COPY_EFFICIENCY, _HALF_COPY_EFFICIENCY = 0.85, 0.62
_HOST_CYCLES = 20_000  # for each launch
_ALIGNMENT = 256
_LARGE_FLOPS = 2e10


def permuted_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := cublas.refusal(gpu.card, table.dtype):
        return reason
    # Sums that are rounded would else have taken twice the room of C.
    budget = sum(bytes_of(table, slot) for slot in (A, B, C)) + table.rounds * bytes_of(table, C)
    routes = [_cheapest(gpu, table, settings, budget)]
    # Copies of all three tensors would take too much room, so two halves take turns in it. In a
    # large product that can also beat a poor GEMM on fewer copies.
    outputs = table.batch + table.m + table.n
    if outputs and (routes[0] is None or table.flops > _LARGE_FLOPS):
        pieces = halves(table, max(outputs, key=lambda dim: abs(dim.c)))
        routes.append(one_after_another([_cheapest(gpu, x, settings, budget) for x in pieces]))
    best = min(filter(None, routes), key=lambda route: route.cycles, default=None)
    return best or "its copies would be larger than the operands and the result"


def bytes_of(table: Contraction, slot: int) -> int:
    sizes, dtype = table.sizes, table.out_dtype if slot == C else table.dtype
    return sizes[0] * prod(sizes[group] for group in _GROUPS[slot]) * dtype.itemsize


def _cheapest(gpu: Gpu, table: Contraction, settings: Settings, budget: int) -> Route | None:
    choices = (moved for count in (1, 2, 3) for moved in combinations((A, B, C), count))
    multiply = partial(by_cublas, gpu, settings)
    routes = [with_copies(gpu, table, settings, moved, budget, multiply) for moved in choices]
    return min(filter(None, routes), key=lambda route: route.cycles, default=None)


def by_cublas(gpu: Gpu, settings: Settings, product: Contraction, _: int) -> Route | None:
    return None if isinstance(route := gemm_route(gpu, product, settings), str) else route


def with_copies(
    gpu: Gpu,
    table: Contraction,
    settings: Settings,
    moved: tuple[int, ...],
    budget: int,
    multiply: Callable[[Contraction, int], Route | None],
    launches: int = 3,
) -> Route | None:
    """The route that copies the tensors ``moved`` to matrices, if those fit the budget, and if
    ``multiply`` has a route for their product and the bytes that are left.

    For the host, that route is worth so many ``launches``.
    """
    old = [_ordered(dims, moved) for dims in (table.batch, table.m, table.n, table.k)]
    new, starts, workspace = list(old), {}, 0
    # In 16 bits cuBLAS is only fast on multiples of 8, so sides that are copied twice are padded.
    pads = is_half(table.dtype) and C in moved
    padded = [group for slot, group in ((A, _M), (B, _N)) if pads and slot in moved and old[group]]
    across = is_half(table.dtype) and table.sizes[_K] % _HALVES > 0
    for slot in moved:
        itemsize = (table.out_dtype if slot == C else table.dtype).itemsize
        starts[slot] = round_up(workspace, _ALIGNMENT)
        workspace = starts[slot] + _compact(new, slot, itemsize, padded, across) * itemsize
    workspace = round_up(workspace, _ALIGNMENT)
    if workspace >= budget:
        return None
    a, b, c = (0 if slot in moved else table.offsets[slot] for slot in (A, B, C))
    product = make_contraction(
        table.dtype,
        [[_as_padded(dims)] if group in padded else dims for group, dims in enumerate(new)],
        (a, b, c),
        conj_a=table.conj_a and A not in moved,
        conj_b=table.conj_b and B not in moved,
        accumulate=table.accumulate and C not in moved,
        rounds=table.rounds,
    )
    if (gemm := multiply(product, budget - workspace)) is None:
        return None
    passes = (2, 2, 2 + table.accumulate)
    copied = sum(passes[slot] * bytes_of(table, slot) for slot in moved)
    efficiency = _HALF_COPY_EFFICIENCY if is_half(table.dtype) else _COPY_EFFICIENCY
    cycles = 2 * len(moved) * LAUNCH_CYCLES + memory_cycles(gpu.card, copied / efficiency)

    def copy(slot: int) -> Launch:
        return prepare_map(gpu, _copy_table(table, slot, old, new), settings, common=True)

    build = partial(_launch, gemm.build, copy, starts, workspace, table.accumulate)
    return Route(max(gemm.cycles + cycles, (launches + len(moved)) * _HOST_CYCLES), build)


def _ordered(dims: Sequence[Dim], moved: tuple[int, ...]) -> list[Dim]:
    """A group, fastest first, in the order of a tensor that has it and stays where it is."""
    holders = [slot for slot in (A, B, C) if any(dim[1 + slot] for dim in dims)]
    lead = min(holders, key=lambda slot: (slot in moved, nearest(dims, slot)), default=A)
    return sorted(dims, key=lambda dim: reach(dim[1:], lead))


def _compact(
    groups: list[list[Dim]], slot: int, itemsize: int, padded: Sequence[int], across: bool
) -> int:
    """Give one tensor the strides of a stack of matrices, and return its size.

    It keeps its faster side fastest, which is the cheaper copy, unless rows must lie ``across`` the
    sum. Long rows are padded to 16 bytes, which cuBLAS's best kernels need.
    """
    fast, slow = sorted(
        _GROUPS[slot], key=lambda group: (across and group == _K, nearest(groups[group], slot))
    )
    size = 1
    for group in (fast, slow, 0):
        dims, step = [], size
        for extent, *strides in groups[group]:
            strides[slot], size = size, size * extent
            dims.append(Dim(extent, *strides))
        groups[group] = dims
        if group in padded:
            size = round_up(size, _HALVES * step)
        elif group == fast and size * itemsize > 8 * WIDE_BYTES:
            size = round_up(size, WIDE_BYTES // itemsize)
    return size


def _as_padded(dims: Sequence[Dim]) -> Dim:
    """Rows that are added hold anything, and so do the results that nobody copies back."""
    return dims[0]._replace(extent=round_up(prod(dim.extent for dim in dims), _HALVES))


def _copy_table(table: Contraction, slot: int, old: list[list[Dim]], new: list[list[Dim]]) -> Map:
    def column(groups: list[list[Dim]], field: int) -> Any:
        values = [dim[field] for group in (0, *_GROUPS[slot]) for dim in groups[group]]
        return np.array([values or [1]], np.int64)

    given = Placement(np.array([table.offsets[slot]], np.int64), column(old, 1 + slot))
    copied = Placement(np.zeros(1, np.int64), column(new, 1 + slot))
    dtype = table.out_dtype if slot == C else table.dtype
    program: Program = (Instruction("input", dtype, (0,)),)
    if slot != C:
        if (table.conj_a, table.conj_b)[slot] and dtype.kind == "c":
            program += (Instruction("conj", dtype, (0,)),)
        return make_map(program, column(old, 0), copied, [given])
    if table.accumulate:
        program += (Instruction("input", dtype, (1,)), Instruction("add", dtype, (0, 1)))
    return make_map(program, column(old, 0), given, [copied, given][: 1 + table.accumulate])


def _launch(
    build_gemm: Callable[[], Launch],
    build_copy: Callable[[int], Launch],
    starts: dict[int, int],
    end: int,
    accumulate: bool,
) -> Launch:
    """The copies lie in the workspace from ``starts`` to ``end``."""
    gemm, copies = build_gemm(), {slot: build_copy(slot) for slot in starts}

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
        tensors = [*inputs, out]
        for slot, start in starts.items():
            tensors[slot] = space.part(start, end - start)
            if slot != C:
                copies[slot].run(tensors[slot], [inputs[slot]], (), space)
        rest = space.part(end, gemm.workspace) if gemm.workspace else space
        gemm.run(tensors[C], tensors[:C], scalars, rest)
        if C in starts:
            copies[C].run(out, [tensors[C], out][: 1 + accumulate], (), space)

    names = " and ".join("ABC"[slot] for slot in starts)
    nbytes = gemm.nbytes + sum(copy.nbytes for copy in copies.values())
    return Launch(run, f"{names} permuted, {gemm.detail}", end + gemm.workspace, nbytes)
