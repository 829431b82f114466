"""The kernel that contracts a box of every index at a time, moving whole runs of each tensor."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.box_cost import Geometry, Work, count_work, estimate
from tilewise.compute.cuda.contract.box_order import box_order
from tilewise.compute.cuda.contract.box_search import best_boxes
from tilewise.compute.cuda.contract.box_shapes import Box
from tilewise.compute.cuda.contract.box_tables import Tables, lowest, span, tabulate
from tilewise.compute.cuda.contract.box_weights import WEIGHTS
from tilewise.compute.cuda.contract.indexing import A, B, C
from tilewise.compute.cuda.contract.permuted import bytes_of, with_copies
from tilewise.compute.cuda.contract.route import (
    KEPT_FORMS,
    SECTOR,
    WIDE_BYTES,
    Route,
    form_of,
    throttled,
    uses_float64_tensor_cores,
)
from tilewise.compute.cuda.contract.thin import as_launch, in_parts, into_parts
from tilewise.compute.cuda.gpu import Gpu, Grid, Launcher, upload_array
from tilewise.dtypes import DType, is_half
from tilewise.tables import Contraction
from tilewise.tables.mirror import swapped

_MOST_LAID_OUT, _CLOSE = 6, 1.03
_SMALL_SHARE = 1 / 25  # of all bytes


class Plan(NamedTuple):
    box: Box
    tables: tuple[Tables, Tables]  # for tensors that lie anywhere, and for those on 16 bytes
    order: NDArray[np.uint32]  # of the boxes; empty if they all run at once


def box_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := refusal(gpu.card, table):
        return reason
    if not (route := _as_it_lies(gpu, table)):
        return "no box fits in shared memory"
    if not (scattered := _scattered(gpu.card, form_of(table))):
        return route
    copied = with_copies(
        gpu, table, settings, scattered, table.traffic, partial(_as_it_lies, gpu), 1
    )
    return copied if copied and copied.cycles < route.cycles else route


def _as_it_lies(gpu: Gpu, table: Contraction, _: int = 0) -> Route | None:
    found = _searched(gpu.card, form_of(table))
    return found and Route(throttled(found[1]), partial(prepare_box, gpu, table, found[0]))


def _scattered(card: Card, table: Contraction) -> tuple[int, ...]:
    """An operand so small that a copy costs nothing, of which the best box reads short runs."""
    found, slot = _searched(card, table), min(A, B, key=partial(bytes_of, table))
    if found is None or bytes_of(table, slot) > _SMALL_SHARE * table.traffic:
        return ()
    run, _ = Geometry(table).runs(slot, np.array([found[0].box.edges]).T)
    return (slot,) * bool(run[0] < 2 * SECTOR)


@lru_cache(maxsize=KEPT_FORMS)
def _searched(card: Card, table: Contraction) -> tuple[Plan, float] | None:
    """The search hopes for the best of each box, so the leaders are weighed again as laid out."""
    weights, weighed = WEIGHTS[table.dtype.name], list[tuple[float, Box]]()
    for box, hoped in best_boxes(card, table):
        if weighed and (len(weighed) == _MOST_LAID_OUT or min(weighed)[0] <= _CLOSE * hoped):
            break
        if work := work_as_laid_out(card, table, box):
            weighed.append((float(estimate(work, weights)[0]), box))
    for cycles, box in sorted(weighed):
        if plan := plan_box(card, table, box):
            return plan, cycles
    return None


def work_as_laid_out(card: Card, table: Contraction, box: Box) -> Work | None:
    """The counts of one box, with the stages and the bank conflicts that its tables have."""
    if not (tables := _tabulated(card, table, box, True)):
        return None
    given = box.edges, box.warp.counts(table.dtype, box.swapped), box.parts, box.shares
    work = count_work(card, Geometry(table), *(np.array([each]).T for each in given))
    stages, sheets = np.array([tables.stages]), np.array([tables.sheets])
    turns = np.array([tables.turns * max(1, table.dtype.itemsize // 4)])
    return work._replace(
        schedule=work.schedule._replace(stages=stages, sheets=sheets),
        arithmetic=work.arithmetic._replace(turns=turns),
    )


def refusal(card: Card, table: Contraction, in_warpgroups: bool = False) -> str | None:
    if reason := card_refusal(card, table.dtype, in_warpgroups):
        return reason
    if max(span(table, slot) for slot in (A, B, C)) >= 2**31:
        return "an offset exceeds 32 bits"
    return None


def card_refusal(card: Card, dtype: DType, in_warpgroups: bool) -> str | None:
    """Of a kernel with a ring of stages, which may multiply 16-bit floats ``in_warpgroups``."""
    if card.capability not in ((9, 0), (10, 0)):
        return "the card lacks Hopper's barriers or its shared memory"
    if is_half(dtype) and in_warpgroups and card.capability != (9, 0):
        return "the card lacks Hopper's 16-bit products"
    if not is_half(dtype) and not uses_float64_tensor_cores(card, dtype):
        return f"the card has no fast tensor cores for {dtype.name}"
    return None


def plan_box(card: Card, table: Contraction, box: Box) -> Plan | None:
    """None if the box does not fit."""
    anywhere, aligned = (_tabulated(card, table, box, aligned) for aligned in (False, True))
    if not (anywhere and aligned):
        return None
    if aligned.jobs <= card.multiprocessors:
        return Plan(box, (anywhere, aligned), np.empty(0, np.uint32))
    oriented, turned = _oriented(table, box)
    return Plan(box, (anywhere, aligned), box_order(oriented, turned.edges))


@lru_cache(maxsize=_MOST_LAID_OUT + 1)
def _tabulated(card: Card, table: Contraction, box: Box, aligned: bool) -> Tables | None:
    return tabulate(card, *_oriented(table, box), aligned)


def prepare_box(gpu: Gpu, table: Contraction, plan: Plan) -> Launch:
    def prepare(into: Contraction) -> Launch:
        launch = as_launch(into, box_launcher(gpu, into, plan), str(plan.box))
        return replace(launch, nbytes=plan.order.nbytes + sum(x.words.nbytes for x in plan.tables))

    return in_parts(gpu, table, plan.box.parts, prepare, can_round=True)


def box_launcher(gpu: Gpu, table: Contraction, plan: Plan) -> Launcher:
    """``launch(c, a, b, alpha, wanted=0)``. Given the address ``wanted``, the kernel does nothing
    unless an earlier one has set the word there."""
    (warp, swap, *_), (anywhere, aligned), order = plan
    a_low, b_low = (lowest(table, slot) * table.dtype.itemsize for slot in (A, B))
    c_low = lowest(table, C) * table.out_dtype.itemsize
    blocks, threads = min(aligned.jobs, gpu.card.multiprocessors), warp.threads(table.dtype)
    grid = Grid(blocks, threads, max(anywhere.shared_bytes, aligned.shared_bytes), early=True)
    signature = (*"PPPPPP", f"{table.sum_dtype.itemsize}s", f"{len(aligned.shape)}s")
    start = gpu.launcher(warp.code(table.dtype, table.out_dtype), grid, signature)
    words = upload_array(gpu, np.concatenate([anywhere.words, aligned.words, order]))
    ordered = len(order) and words.address + words.nbytes - order.nbytes
    choices = (0, anywhere.shape), (anywhere.words.nbytes, aligned.shape)

    def launch(c: int, a: int, b: int, alpha: bytes, wanted: int = 0) -> None:
        c, a, b = c + c_low, a + a_low, b + b_low
        offset, shape = choices[(c | a | b) % WIDE_BYTES == 0]
        a, b = (b, a) if swap else (a, b)
        start(c, a, b, words.address + offset, ordered, wanted, alpha, shape)

    return launch


def _oriented(table: Contraction, box: Box) -> tuple[Contraction, Box]:
    """With A as the operand that gives the warps their rows, and C as the kernel writes it."""
    table = into_parts(table) if box.parts > 1 else table
    if not box.swapped:
        return table, box
    m, n, k = (len(table.batch) + count for count in (0, len(table.m), len(table.m + table.n)))
    edges = box.edges[:m] + box.edges[n:k] + box.edges[m:n] + box.edges[k:]
    return swapped(table), box._replace(edges=edges)
