"""The call of ``contract.indirect`` on each pair of blocks, which may have any layouts."""

from tilewise.compute.cpu.quick.boxes import fuse, swap_words
from tilewise.compute.cpu.quick.cells import (
    OFFSET,
    STRIDES,
    extent,
    row_at,
)
from tilewise.compute.cpu.quick.formulas import STEP_ITEMSIZE
from tilewise.compute.cpu.quick.pairs import (
    A_SIGN,
    B_SIGN,
    CELLS,
    CONTRACT,
    DEEPEST,
    DIRECTIONS,
    EACH_PAIR,
    LANES,
    LISTER,
    OPEN_SIGNS,
    OUTPUTS,
    PAIRS,
    STEP,
    TILE_ROWS,
    WRITTEN,
    A,
    B,
    add_operands,
    cell_of_pair,
)
from tilewise.compute.cpu.quick.sectors import (
    GROUP,
    MERGES,
    along,
    length,
)
from tilewise.compute.cpu.quick.signs import is_negated
from tilewise.compute.cpu.quick.words import (
    BYTES,
    INDICES,
    MOST_BYTES,
    RECORDS,
    RESULT_ITEMSIZE,
    TABLES,
    TOP,
    Declined,
    Words,
    add_address,
    begin_call,
    extend,
    push,
    take,
    useful_threads,
)

_PLAN, _GROUP, _DIM = 8, 4, 4  # fields of those in ``contract.indirect``


def cycles(w: Words, step: int, m: int, n: int, k: int, packing: int, run: int) -> int:
    """Doubled, as in ``contract.small``: ``packing`` for a vector of B, and runs of C's columns."""
    vectors = (n + w[step + LANES] - 1) // w[step + LANES]
    stores = vectors if run == n or not run % w[step + LANES] else 2 * vectors + n // run
    return int(k * (max(m * vectors, 8) + vectors * packing) + 3 * m * stores)


def call_on_any_blocks(w: Words, product: int) -> None:
    """A job is one task of each pair of one output, so no two threads write one element."""
    step, tables, outputs, pairs = (
        w[product + STEP],
        w[TABLES],
        w[product + OUTPUTS],
        w[product + PAIRS],
    )
    a, b = w[product + CELLS], w[product + CELLS + 1]
    # The grouped kernel stores an output once for all its pairs, and prefetches the next.
    if w[pairs] > 1 and w[product + WRITTEN] * w[RESULT_ITEMSIZE] > w[MOST_BYTES]:
        raise Declined
    words, plans = _PLAN + 4 * _GROUP + _DIM * (w[INDICES] + 4) + 1, extend(w, tables, 0)
    work = 0
    for pair in range(pairs + 1, pairs + 1 + w[pairs]):
        plan, adds = (
            extend(w, tables, words),
            pair > pairs + 1 and w[pair] >> 32 == w[pair - 1] >> 32,
        )
        a_key, b_key, negated = w[a + cell_of_pair(w[pair], A)], w[b + cell_of_pair(w[pair], B)], 0
        work += _write_plan(w, product, plan, a_key, b_key, adds)
        for signs in range(product + OPEN_SIGNS, product + OPEN_SIGNS + 3):
            negated ^= is_negated(w, w[signs], a_key | b_key)
        w[plan + words - 1] = negated * w[step + STEP_ITEMSIZE]  # where its factor is, 1 or -1
    threads, jobs, first = useful_threads(w, work // 6), extend(w, tables, 0), 0
    for pair in range(1, w[pairs] + 1):
        if pair == w[pairs] or not w[plans + pair * words + _PLAN - 1]:
            pieces = (3 * threads + w[outputs] - 1) // w[outputs] + 1 if threads > 1 else 1
            for task in range(
                _share_out(w, step, plans + first * words, pair - first, words, pieces)
            ):
                job = extend(w, tables, 3)
                w[job], w[job + 1], w[job + 2] = 8 * first * words, 8 * pair * words, task
            first = pair
    begin_call(w, w[step + EACH_PAIR], (extend(w, tables, 0) - jobs) // 3, threads, 2, 4)
    add_operands(w, product)
    push(w, w[RECORDS], w[step + CONTRACT])
    push(w, w[RECORDS], 8 * words)
    add_address(w, plans)
    add_address(w, jobs)


def _share_out(w: Words, step: int, plans: int, count: int, words: int, pieces: int) -> int:
    """Cut the longest of the batch, the rows and the columns of one output; returns the tasks."""
    if pieces == 1:
        return 1
    sizes = plans + _PLAN
    role = 1 if w[sizes + _GROUP] * 2 >= w[sizes + 2 * _GROUP] else 2
    role = 0 if w[sizes] >= pieces else role
    unit, size = w[step + TILE_ROWS + role - 1] if role else 1, w[sizes + role * _GROUP]
    chunk = max((size + pieces * unit - 1) // (pieces * unit), 3 if role == 1 else 1) * unit
    for pair in range(count):
        plan = plans + pair * words
        # Where the factors' roles are swapped, so are the rows and the columns.
        own = 3 - role if role and w[plan + 4] != w[plans + 4] else role
        w[plan + _PLAN + own * _GROUP + 1] = chunk
    return int((size + chunk - 1) // chunk)


def _write_plan(w: Words, product: int, plan: int, a_key: int, b_key: int, adds: int) -> int:
    """The plan of ``contract.indirect`` for one pair of blocks; returns its cycles, doubled."""
    step, key, top = w[product + STEP], a_key | b_key, w[TOP]
    rows, groups, dims = take(w, 3), plan + _PLAN, plan + _PLAN + 4 * _GROUP
    for tensor in range(3):
        w[rows + tensor] = row_at(w, w[product + tensor], key)
    for role in range(4):
        dims = _write_group(
            w, w[product + DIRECTIONS + role], key, rows, groups + role * _GROUP, dims, role
        )
        w[groups + role * _GROUP + 2] -= plan
    straight, swapped = _cost_as(w, step, plan, 1, 2), _cost_as(w, step, plan, 2, 1)
    swap = swapped < straight
    if swap:
        for word in range(groups + _GROUP, groups + 2 * _GROUP):
            w[word], w[word + _GROUP] = w[word + _GROUP], w[word]
        for dim in range((dims - groups - 4 * _GROUP) // _DIM):
            in_a = groups + 4 * _GROUP + dim * _DIM + 1
            w[in_a], w[in_a + 1] = w[in_a + 1], w[in_a]
    for role in range(4):
        w[groups + role * _GROUP + 2] *= 8
    w[plan], w[plan + 1], w[plan + 2] = (
        w[step + LISTER],
        w[w[rows + swap] + OFFSET],
        w[w[rows + 1 - swap] + OFFSET],
    )
    w[plan + 3], w[plan + 4], w[plan + 7] = w[w[rows + 2] + OFFSET], swap, adds
    w[plan + 5], w[plan + 6] = w[step + A_SIGN + swap], w[step + B_SIGN - swap]
    batch, m, n, k = w[groups], w[groups + _GROUP], w[groups + 2 * _GROUP], w[groups + 3 * _GROUP]
    panels = (k + w[step + DEEPEST] - 1) // w[step + DEEPEST]
    w[groups + 3 * _GROUP + 1], w[TOP] = (k + panels - 1) // panels, top
    w[BYTES] += batch * (m * k + k * n + m * n) * w[step + STEP_ITEMSIZE]
    return int(batch * min(straight, swapped) + 800)


def _write_group(
    w: Words, direction: int, key: int, rows: int, group: int, dims: int, role: int
) -> int:
    """Its indices, fastest first in C, or for sums in A. Returns where the next group's start."""
    indices, first, lead = w[direction + GROUP], dims, 1 if role == 3 else 3
    w[group], w[group + 2] = 1, dims
    for n in range(min(w[indices], 1) if w[direction + MERGES] else w[indices]):
        index, dim = w[indices + w[indices] - n], dims
        w[dim] = (
            length(w, direction, along(w, direction, key))
            if w[direction + MERGES]
            else extent(w, key, index)
        )
        if w[dim] == 1:
            continue
        w[group] *= w[dim]
        for tensor in range(3):
            w[dim + 1 + tensor] = w[w[rows + tensor] + STRIDES + index]
        dims += _DIM
        while dim > first and abs(w[dim + lead]) < abs(w[dim - _DIM + lead]):
            swap_words(w, dim, dim - _DIM, _DIM)
            dim -= _DIM
    count = fuse(w, first, _DIM, (dims - first) // _DIM)
    if not count:
        w[first], w[first + 1], w[first + 2], w[first + 3] = 1, 0, 0, 0
    w[group + 1], w[group + 3] = w[group], max(count, 1)
    return first + max(count, 1) * _DIM


def _cost_as(w: Words, step: int, plan: int, down: int, across: int) -> int:
    """With one group as rows and the other as columns; the factor that has those is packed."""
    rows, columns, inner = (
        plan + _PLAN + down * _GROUP,
        plan + _PLAN + across * _GROUP,
        plan + _PLAN + 3 * _GROUP,
    )
    dim, lanes = plan + w[columns + 2], w[step + LANES]
    read, written = w[dim] if w[dim + across] == 1 else 1, w[dim] if w[dim + 3] == 1 else 1
    packing = lanes * (3 if w[plan + w[inner + 2] + across] == 1 else 6) // 4
    packing = (
        3 if read == w[columns] or not read % lanes else min(packing, 3 + packing * lanes // read)
    )
    return cycles(w, step, w[rows], w[columns], w[inner], packing, written)
