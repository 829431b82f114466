"""A recipe's products: the pairs of blocks, and one call that multiplies them all."""

from tilewise.compute.cpu.quick.boxes import call_map, fuse, swap_words
from tilewise.compute.cpu.quick.cells import (
    ITEMSIZE,
    KEYS,
    OFFSET,
    SLOT,
    START,
    STRIDES,
    extent,
    mask_of,
    row_at,
    row_of,
    volume,
    whole_grid,
)
from tilewise.compute.cpu.quick.formulas import INPUTS, STEP_ITEMSIZE
from tilewise.compute.cpu.quick.results import result
from tilewise.compute.cpu.quick.sectors import (
    GROUP,
    MERGES,
    SEGMENTS,
    along,
    as_matrices,
    cost,
    following,
    form_runs,
    length,
    mark,
    meeting,
    new_direction,
)
from tilewise.compute.cpu.quick.signs import is_negated
from tilewise.compute.cpu.quick.words import (
    ARENA_SLOT,
    BYTES,
    FLOPS,
    INDICES,
    IS_SPARSE,
    MAY_MERGE,
    MOST_BYTES,
    MOST_CELLS,
    MOST_TERMS,
    RECORDS,
    RESULT,
    RESULT_INDICES,
    RESULT_ITEMSIZE,
    TABLES,
    TOP,
    Declined,
    Words,
    add_address,
    add_place,
    add_scalars,
    begin_call,
    extend,
    new_list,
    new_numbering,
    number,
    push,
    sort,
    take,
    useful_threads,
    zeros,
)

# The rest of a step. ``_ENDS`` says that it may write the result itself.
_BATCH, _M, _N, _K, _ENDS, _A_SIGN, _B_SIGN, _FLOPS_EACH, _COPY, _ONE = range(4, 14)
_EACH_PAIR, _CONTRACT, _LISTER, _LANES, _TILE_ROWS, _TILE_COLUMNS, _DEEPEST = range(14, 21)
_NEGATED_COPY, _SIGNS = 21, 22  # the signs are those of A, B and C, or 0
# A product as it is planned: its three tensors, and the directions of its batch, m, n and k.
# Then the signs of the three that no copy applies, and which are left to each pair of blocks.
_A, _B, _C, _DIRECTIONS, _STEP, _OPEN_SIGNS, _PRODUCT = 0, 1, 2, 3, 7, 8, 11
_PLAN, _GROUP, _DIM = 8, 4, 4  # fields of those in ``contract.indirect``
_THIN, _MOST_THIN_TERMS = 4, 1 << 13  # dense products with a shorter side have a better kernel
_MOST_PAIRS = 1 << 13


def multiply(w: Words, step: int, registers: int) -> int:
    a, b = w[registers + w[w[step + INPUTS] + 1]], w[registers + w[w[step + INPUTS] + 2]]
    batch, shared = w[step + _BATCH], mask_of(w, w[step + _BATCH]) | mask_of(w, w[step + _K])
    a_keys, b_keys = meeting(w, a, b, shared), meeting(w, b, a, shared)
    rows = new_direction(w, _by_stride(w, w[step + _M], a), batch, w[a_keys])
    columns = new_direction(w, _by_stride(w, w[step + _N], b), batch, w[b_keys])
    inner = new_direction(w, _by_stride(w, w[step + _K], a), batch, w[a_keys])
    mark(w, a_keys, rows, inner, 0)
    mark(w, b_keys, columns, inner, 1)
    _choose_merges(w, a_keys, b_keys, rows, columns, inner)
    product = zeros(w, _PRODUCT)
    w[product + _STEP], w[product + _DIRECTIONS] = step, new_direction(w, batch, batch, 1)
    w[product + _DIRECTIONS + 1], w[product + _DIRECTIONS + 2], w[product + _DIRECTIONS + 3] = (
        rows,
        columns,
        inner,
    )
    w[product + _A] = _gathered(w, step, a, a_keys, rows, inner, w[step + _SIGNS + _A])
    w[product + _B] = _gathered(w, step, b, b_keys, columns, inner, w[step + _SIGNS + _B])
    outputs, pairs = (
        new_numbering(
            w, _MOST_PAIRS if w[a_keys] * w[b_keys] > _MOST_PAIRS else w[a_keys] * w[b_keys]
        ),
        new_list(w, _MOST_PAIRS),
    )
    largest = _list_pairs(w, product, a_keys, b_keys, outputs, pairs)
    w[product + _C] = _output(w, product, outputs, largest)
    for tensor in range(3):
        if w[product + tensor] == (a if tensor == _A else b if tensor == _B else w[RESULT]):
            w[product + _OPEN_SIGNS + tensor] = w[step + _SIGNS + tensor]
    _call(w, product, a_keys, b_keys, outputs, pairs)
    return int(w[product + _C])


def _by_stride(w: Words, indices: int, tensor: int) -> int:
    """The indices in the order of a tensor's memory, slowest first."""
    ordered = new_list(w, w[indices])
    for n in range(w[indices]):
        push(w, ordered, -_weight(w, tensor, w[indices + 1 + n]) * 64 + n)
    sort(w, ordered)
    for n in range(ordered + 1, ordered + 1 + w[ordered]):
        w[n] = w[indices + 1 + (w[n] & 63)]
    return ordered


def _weight(w: Words, tensor: int, index: int) -> int:
    weight = 0
    for cell in range(w[w[tensor + KEYS]]):
        weight += min(abs(w[row_of(w, tensor, cell) + STRIDES + index]), 1 << 32)
    return weight


def _choose_merges(w: Words, a: int, b: int, rows: int, columns: int, inner: int) -> None:
    """None, all, or only the one direction that leaves A, or B, where it is."""
    can_rows, can_columns, can_inner = (
        form_runs(w, rows),
        form_runs(w, columns),
        form_runs(w, inner),
    )
    best, least = 0, 1 << 62
    for option in range(5 if w[MAY_MERGE] and (can_rows or can_columns or can_inner) else 0):
        choice = option if option < 4 else best
        w[rows + MERGES], w[columns + MERGES] = can_rows and choice & 1, can_columns and choice & 2
        w[inner + MERGES] = can_inner and choice == 3
        if option < 4:
            own = cost(w, a, b, rows, columns, inner)
            best, least = option if own < least else best, min(own, least)


def _gathered(
    w: Words, step: int, tensor: int, keys: int, side: int, inner: int, signs: int
) -> int:
    """A factor whose blocks are matrices. A copy keeps the fastest index, so that it streams."""
    if not (w[side + MERGES] or w[inner + MERGES]):
        return tensor
    own, summed, indices = w[side + GROUP], w[inner + GROUP], new_list(w, w[INDICES])
    by_side = w[own] and _weight(w, tensor, w[own + w[own]]) < _weight(
        w, tensor, w[summed + w[summed]]
    )
    slow, fast = inner if by_side else side, side if by_side else inner
    copy, tensors = (
        as_matrices(w, keys, w[step + _BATCH], slow, fast, w[tensor + ITEMSIZE]),
        new_list(w, 2),
    )
    for role in range(3):
        group = w[step + _BATCH] if role == 0 else w[(slow if role == 1 else fast) + GROUP]
        for n in range(group + 1, group + 1 + w[group]):
            push(w, indices, w[n])
    push(w, tensors, copy)
    push(w, tensors, tensor)
    for negated in range(2 if signs else 1):
        cells = new_list(w, w[keys])
        for cell in range(keys + 1, keys + 1 + w[keys]):
            if is_negated(w, signs, w[cell]) == negated:
                push(w, cells, w[cell])
        if w[cells]:
            call_map(w, w[step + (_NEGATED_COPY if negated else _COPY)], cells, indices, tensors)
    return copy


def _list_pairs(w: Words, product: int, a: int, b: int, outputs: int, pairs: int) -> int:
    """Of the cells that start blocks, by output. Returns the key of the output of the largest."""
    rows, columns, inner = (
        w[product + _DIRECTIONS + 1],
        w[product + _DIRECTIONS + 2],
        w[product + _DIRECTIONS + 3],
    )
    heads, links = zeros(w, w[w[inner + SEGMENTS]]), take(w, w[b] + 1)
    for cell in range(1, w[b] + 1):
        depth = along(w, inner, w[b + cell])
        if length(w, inner, depth) and length(w, columns, along(w, columns, w[b + cell])):
            w[links + cell], w[heads + depth] = w[heads + depth], cell
    summed, terms, most, largest, thinnest = mask_of(w, w[inner + GROUP]), 0, 0, 0, 0
    written = 0
    for cell in range(1, w[a] + 1):
        key, depth = w[a + cell], along(w, inner, w[a + cell])
        height = length(w, rows, along(w, rows, key))
        other = w[heads + depth] if height else 0
        while other:
            width, output = (
                length(w, columns, along(w, columns, w[b + other])),
                (key | w[b + other]) & (-1 - summed),
            )
            own = min(height * width, 1 << 30) * length(w, inner, depth)
            own = min(own, 1 << 30) * volume(w, key, w[w[product + _STEP] + _BATCH])
            if own > most:
                most, largest, thinnest = own, output, min(height, width)
            terms += own
            if terms > w[MOST_TERMS]:
                raise Declined
            written += own // length(w, inner, depth)
            push(w, pairs, number(w, outputs, output) << 32 | cell << 16 | other)
            other = w[links + other]
    if w[pairs] == 1 and thinnest < _THIN and terms > _MOST_THIN_TERMS:
        raise Declined
    # The grouped kernel stores an output once for all its pairs, and prefetches the next.
    if w[pairs] > 1 and written * w[RESULT_ITEMSIZE] > w[MOST_BYTES]:
        raise Declined
    w[FLOPS] += terms * w[w[product + _STEP] + _FLOPS_EACH]
    sort(w, pairs)
    return largest


def _output(w: Words, product: int, outputs: int, largest: int) -> int:
    step, rows, columns = (
        w[product + _STEP],
        w[product + _DIRECTIONS + 1],
        w[product + _DIRECTIONS + 2],
    )
    is_merged = w[rows + MERGES] or w[columns + MERGES]
    if (
        w[step + _ENDS]
        and not is_merged
        and (w[IS_SPARSE] or w[outputs] == w[whole_grid(w, w[RESULT_INDICES])])
    ):
        return result(w, outputs)
    cells = new_list(w, MOST_CELLS)
    for output in range(outputs + 1, outputs + 1 + w[outputs]):
        row = along(w, rows, w[output])
        while True:
            column = along(w, columns, w[output])
            while True:
                push(
                    w,
                    cells,
                    w[w[rows + SEGMENTS] + 1 + row] | w[w[columns + SEGMENTS] + 1 + column],
                )
                column = following(w, columns, column)
                if not column:
                    break
            row = following(w, rows, row)
            if not row:
                break
    m, n = length(w, rows, along(w, rows, largest)), length(w, columns, along(w, columns, largest))
    by_columns = _cycles(w, step, n, m, 16, 3, m) < _cycles(w, step, m, n, 16, 3, n)
    slow, fast = columns if by_columns else rows, rows if by_columns else columns
    return as_matrices(w, cells, w[step + _BATCH], slow, fast, w[step + STEP_ITEMSIZE])


def _cycles(w: Words, step: int, m: int, n: int, k: int, packing: int, run: int) -> int:
    """Doubled, as in ``contract.small``: ``packing`` for a vector of B, and runs of C's columns."""
    vectors = (n + w[step + _LANES] - 1) // w[step + _LANES]
    stores = vectors if run == n or not run % w[step + _LANES] else 2 * vectors + n // run
    return int(k * (max(m * vectors, 8) + vectors * packing) + 3 * m * stores)


def _call(w: Words, product: int, a: int, b: int, outputs: int, pairs: int) -> None:
    """A job is one task of each pair of one output, so no two threads write one element."""
    step, tables, c = w[product + _STEP], w[TABLES], w[product + _C]
    words, plans = _PLAN + 4 * _GROUP + _DIM * (w[INDICES] + 4) + 1, extend(w, tables, 0)
    work = 0
    for pair in range(pairs + 1, pairs + 1 + w[pairs]):
        plan, adds = (
            extend(w, tables, words),
            pair > pairs + 1 and w[pair] >> 32 == w[pair - 1] >> 32,
        )
        a_key, b_key, negated = w[a + (w[pair] >> 16 & 65535)], w[b + (w[pair] & 65535)], 0
        work += _write_plan(w, product, plan, a_key, b_key, adds)
        for signs in range(product + _OPEN_SIGNS, product + _PRODUCT):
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
    begin_call(w, w[step + _EACH_PAIR], (extend(w, tables, 0) - jobs) // 3, threads, 2, 4)
    add_scalars(w, w[step + _ONE], 2 * w[step + STEP_ITEMSIZE])
    add_place(w, w[c + SLOT], w[c + START])
    add_place(w, ARENA_SLOT, 0)
    for factor in range(product + _A, product + _C):
        add_place(w, w[w[factor] + SLOT], w[w[factor] + START])
    push(w, w[RECORDS], w[step + _CONTRACT])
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
    unit, size = w[step + _TILE_ROWS + role - 1] if role else 1, w[sizes + role * _GROUP]
    chunk = max((size + pieces * unit - 1) // (pieces * unit), 3 if role == 1 else 1) * unit
    for pair in range(count):
        plan = plans + pair * words
        # Where the factors' roles are swapped, so are the rows and the columns.
        own = 3 - role if role and w[plan + 4] != w[plans + 4] else role
        w[plan + _PLAN + own * _GROUP + 1] = chunk
    return int((size + chunk - 1) // chunk)


def _write_plan(w: Words, product: int, plan: int, a_key: int, b_key: int, adds: int) -> int:
    """The plan of ``contract.indirect`` for one pair of blocks; returns its cycles, doubled."""
    step, key, top = w[product + _STEP], a_key | b_key, w[TOP]
    rows, groups, dims = take(w, 3), plan + _PLAN, plan + _PLAN + 4 * _GROUP
    for tensor in range(3):
        w[rows + tensor] = row_at(w, w[product + tensor], key)
    for role in range(4):
        dims = _write_group(
            w, w[product + _DIRECTIONS + role], key, rows, groups + role * _GROUP, dims, role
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
        w[step + _LISTER],
        w[w[rows + swap] + OFFSET],
        w[w[rows + 1 - swap] + OFFSET],
    )
    w[plan + 3], w[plan + 4], w[plan + 7] = w[w[rows + 2] + OFFSET], swap, adds
    w[plan + 5], w[plan + 6] = w[step + _A_SIGN + swap], w[step + _B_SIGN - swap]
    batch, m, n, k = w[groups], w[groups + _GROUP], w[groups + 2 * _GROUP], w[groups + 3 * _GROUP]
    panels = (k + w[step + _DEEPEST] - 1) // w[step + _DEEPEST]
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
    dim, lanes = plan + w[columns + 2], w[step + _LANES]
    read, written = w[dim] if w[dim + across] == 1 else 1, w[dim] if w[dim + 3] == 1 else 1
    packing = lanes * (3 if w[plan + w[inner + 2] + across] == 1 else 6) // 4
    packing = (
        3 if read == w[columns] or not read % lanes else min(packing, 3 + packing * lanes // read)
    )
    return _cycles(w, step, w[rows], w[columns], w[inner], packing, written)
