"""The planner's two entries: one plans in the workspace, and one copies the calls out of it."""

from tilewise.compute.cpu.quick.cells import (
    leaf_tensor,
    number_grid,
    refine_grid,
    split_short_segments,
)
from tilewise.compute.cpu.quick.formulas import KIND, PAIR, elementwise
from tilewise.compute.cpu.quick.products import multiply
from tilewise.compute.cpu.quick.signs import read_parities
from tilewise.compute.cpu.quick.words import (
    BYTES,
    CALLS,
    CUTS,
    FIXUPS,
    FLOPS,
    HAS_TARGET,
    INDICES,
    LEAVES,
    MASKS,
    MOST_PLACES,
    OUTPUT_WORDS,
    RECIPE_END,
    RECORDS,
    REPORT,
    RESULT,
    SHIFTS,
    STEPS,
    TABLES,
    TARGET,
    THREADS,
    TOP,
    USED,
    WANTED_STEP,
    WORKSPACE_WORDS,
    Declined,
    Words,
    extend,
    new_list,
    take,
    zeros,
)

_MOST_RECORD_WORDS, _MOST_TABLE_WORDS = 1 << 13, 1 << 20
LIST_HEAD = 3  # words, as ``native.calls`` has them


def enter(address: int, given: int, count: int, threads: int) -> int:
    """With a ``count`` of words, plan for them. With none, copy the calls to ``given``."""
    if count:
        _plan(address >> 3, given >> 3, count, threads)
    else:
        _copy_out(address >> 3, given >> 3, threads)
    return 0


def _plan(w: Words, given: Words, count: int, threads: int) -> None:
    """Given a recipe, each leaf's table, and any parities. The last leaf may be the target."""
    if INDICES + count > WORKSPACE_WORDS:
        w[WANTED_STEP] = -1
        raise Declined
    for n in range(INDICES):
        w[n] = 0
    for n in range(count):
        w[INDICES + n] = given[n]
    w[TOP], w[THREADS], w[WANTED_STEP] = INDICES + count, threads, -1
    w[CUTS], w[SHIFTS], w[MASKS] = zeros(w, w[INDICES]), take(w, w[INDICES]), take(w, w[INDICES])
    leaves, steps = w[LEAVES], w[STEPS]
    registers, table = take(w, w[leaves] + w[steps]), w[RECIPE_END]
    for leaf in range(w[leaves]):
        w[registers + leaf] = table
        table = refine_grid(w, w[leaves + 1 + leaf], table)
    for index in range(w[INDICES] if w[steps] > 2 else 0):
        split_short_segments(w, index)
    number_grid(w)
    if table < INDICES + count:
        read_parities(w, table)
    for leaf in range(w[leaves]):
        w[registers + leaf] = leaf_tensor(w, w[leaves + 1 + leaf], w[registers + leaf])
    w[TARGET] = w[registers + w[leaves] - 1] if w[HAS_TARGET] else 0
    w[REPORT], w[USED] = new_list(w, 4 * w[steps]), new_list(w, _MOST_RECORD_WORDS)
    w[RECORDS], w[FIXUPS] = new_list(w, _MOST_RECORD_WORDS), new_list(w, _MOST_RECORD_WORDS)
    w[TABLES] = new_list(w, _MOST_TABLE_WORDS)
    for n in range(w[steps]):
        step = w[steps + 1 + n]
        made = (
            multiply(w, step, registers)
            if w[step + KIND] == PAIR
            else elementwise(w, step, registers)
        )
        w[registers + w[leaves] + n] = made
        report = extend(w, w[REPORT], 4)
        w[report], w[report + 1], w[report + 2], w[report + 3] = (
            w[CALLS],
            w[w[RECORDS]],
            w[FLOPS],
            w[BYTES],
        )
        if w[RESULT]:
            break
    w[OUTPUT_WORDS] = LIST_HEAD + w[w[RECORDS]] + w[w[TABLES]]


def _copy_out(w: Words, out: Words, pool: int) -> None:
    records, tables, fixups = w[RECORDS], w[TABLES], w[FIXUPS]
    for n in range(fixups + 1, fixups + 1 + w[fixups]):
        w[w[n]] = out + LIST_HEAD + w[records] + w[w[n]] - tables - 1 << 3
    out[0], out[1], out[2] = pool, w[CALLS], w[MOST_PLACES]
    for n in range(w[records]):
        out[LIST_HEAD + n] = w[records + 1 + n]
    for n in range(w[tables]):
        out[LIST_HEAD + w[records] + n] = w[tables + 1 + n]
