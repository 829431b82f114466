"""The call of ``contract.pairs``, which reads blocks where they lie if they are matrices."""

from tilewise.compute.cpu.quick.any_blocks import cycles
from tilewise.compute.cpu.quick.cells import (
    OFFSET,
    STRIDES,
    extent,
    row_at,
)
from tilewise.compute.cpu.quick.formulas import NUMBER, STEP_ITEMSIZE
from tilewise.compute.cpu.quick.pairs import (
    A_SIGN,
    CELLS,
    GROUPED,
    INNER,
    LANES,
    OUTPUTS,
    PAIRS,
    PLACES,
    SIDES,
    STEP,
    TILE_COLUMNS,
    TILE_ROWS,
    A,
    C,
    add_operands,
    cell_of_pair,
)
from tilewise.compute.cpu.quick.sectors import (
    GROUP,
    LONG,
    LOW,
    MERGES,
    length,
)
from tilewise.compute.cpu.quick.words import (
    BYTES,
    RECORDS,
    TABLES,
    WANTED_STEP,
    Declined,
    Words,
    add_address,
    begin_call,
    extend,
    new_list,
    push,
    take,
    useful_threads,
)

# The fields that this planner leaves out of the kernel's records, with their values.
# Columns of the output are contiguous, so a job's ``c_column`` is known too.
KNOWN_OF_FACTORS = (("packed", 0), ("batch", 0))
KNOWN_OF_JOBS = (
    *(("c_batch", 0), ("batch_start", 0), ("column_start", 0)),
    *(("batch_stop", 1), ("a_pace", 0), ("b_pace", 0)),
)
_FACTOR, _JOB, _PLAN = 6, 9, 12  # the other fields, and those of its plan
NO_MATRIX = 1 << 62
_TALL = 24  # rows, which repay packing the other factor
UNFIT, AS_ROWS, AS_VECTORS = range(3)


def stride_along(w: Words, direction: int, key: int, row: int) -> int:
    """Between the positions of a block along a direction; 0 if there is only one."""
    group, indices, stride, size = w[direction + GROUP], w[direction + LONG], 0, 1
    if w[direction + MERGES]:
        return int(w[row + STRIDES + w[group + w[group]]])
    for n in range(w[indices]):
        index = w[indices + w[indices] - n]
        own = extent(w, key, index)
        if own > 1:
            stride = stride if size > 1 else w[row + STRIDES + index]
            if w[row + STRIDES + index] != stride * size or not stride:
                return NO_MATRIX
            size *= own
    return stride


def fit(w: Words, product: int, factor: int) -> int:
    """How a factor's blocks suit the kernel: not at all, as its rows, or also as its vectors."""
    keys, side, found = w[product + CELLS + factor], w[product + SIDES + factor], AS_VECTORS
    for cell in range(keys + 1, keys + 1 + w[keys]):
        row = row_at(w, w[product + factor], w[cell])
        stride = stride_along(w, side, w[cell], row)
        if stride == NO_MATRIX or stride_along(w, w[product + INNER], w[cell], row) == NO_MATRIX:
            return UNFIT
        found = AS_ROWS if stride < 0 or stride > 1 else found
    return found


def call_on_matrices(w: Words, product: int, across: int) -> int:
    """With vectors along the side of the factor ``across``. False if it is unsuited after all."""
    step, tables, pairs = w[product + STEP], w[TABLES], w[product + PAIRS]
    outputs, size, down = w[product + OUTPUTS], w[step + STEP_ITEMSIZE], 1 - across
    shapes, first, total, better_packed = take(w, 6 * w[outputs]), 0, 0, 0
    for output in range(w[outputs]):
        key, pair = w[outputs + 1 + output], w[pairs + 1 + first]
        row, shape = row_at(w, w[product + C], key), shapes + 6 * output
        by_row = stride_along(w, w[product + SIDES + down], key, row)
        by_column = stride_along(w, w[product + SIDES + across], key, row)
        if by_row == NO_MATRIX or by_column < 0 or by_column > 1:
            return False
        height, width, depth = _side(w, product, down, pair), _side(w, product, across, pair), 0
        while first < w[pairs] and w[pairs + 1 + first] >> 32 == output:
            place = w[w[product + PLACES] + cell_of_pair(w[pairs + 1 + first], A)]
            depth, first = depth + length(w, w[product + INNER], place & LOW), first + 1
        w[shape], w[shape + 1], w[shape + 2] = first, w[row + OFFSET] * size, by_row * size
        w[shape + 3], w[shape + 4] = height, width
        w[shape + 5] = cycles(w, step, height, width, depth, 0, width) + 200
        total += w[shape + 5]
        if height >= _TALL and (width == 1 or _strays(w, product, across, pair)):
            better_packed += w[shape + 5]
    if 2 * better_packed > total:
        return False
    if not w[step + GROUPED]:
        w[WANTED_STEP] = w[step + NUMBER]
        raise Declined
    threads = useful_threads(w, total // 6)
    share, bounds = total // (1 if threads == 1 else 4 * threads) + 1, new_list(w, 4 * threads + 2)
    jobs, first, done = extend(w, tables, 0), 0, 0
    for output in range(w[outputs]):
        shape = shapes + 6 * output
        height, width = w[shape + 3], w[shape + 4]
        strips = (height + w[step + TILE_ROWS] - 1) // w[step + TILE_ROWS]
        strip, pieces = (height + strips - 1) // strips, min(w[shape + 5] // share + 1, strips)
        # Four vectors run faster as two and two than as three and one.
        is_four = (width - 1) // w[step + LANES] == 3
        for piece in range(pieces):
            if done >= share * w[bounds]:
                push(w, bounds, (extend(w, tables, 0) - jobs) // _JOB)
            job, done = extend(w, tables, _JOB), done + w[shape + 5] // pieces
            w[job], w[job + 1], w[job + 2], w[job + 3] = first, w[shape], w[shape + 1], w[shape + 2]
            w[job + 4] = strips * piece // pieces * strip
            w[job + 5] = min(strips * (piece + 1) // pieces * strip, height)
            w[job + 6], w[job + 7] = width, strip
            w[job + 8] = 2 * w[step + LANES] if is_four else w[step + TILE_COLUMNS]
        first = w[shape]
        w[BYTES] += height * width * size
    push(w, bounds, (extend(w, tables, 0) - jobs) // _JOB)
    begin_call(w, w[step + GROUPED], w[bounds] - 1, threads, 2, _PLAN)
    add_operands(w, product)
    add_address(w, jobs)
    add_address(w, extend(w, tables, 0))
    for bound in range(bounds + 1, bounds + 1 + w[bounds]):
        push(w, tables, w[bound])
    add_address(w, _factors(w, product, down))
    add_address(w, _factors(w, product, across))
    add_address(w, _cell_numbers(w, pairs, down))
    add_address(w, _cell_numbers(w, pairs, across))
    rest = extend(w, w[RECORDS], 6)
    w[rest], w[rest + 1], w[rest + 2], w[rest + 5] = 0, w[pairs] - 1, down, False
    w[rest + 3], w[rest + 4] = w[step + A_SIGN + down], w[step + A_SIGN + across]
    return True


def _strays(w: Words, product: int, factor: int, pair: int) -> int:
    """Whether the terms of a block lie on many pages, or in few sets of the first cache."""
    key = w[w[product + CELLS + factor] + cell_of_pair(pair, factor)]
    stride = stride_along(w, w[product + INNER], key, row_at(w, w[product + factor], key))
    pace = abs(stride) * w[w[product + STEP] + STEP_ITEMSIZE]
    return int(pace >= 4096 or (pace > 0 and pace % 1024 == 0))


def _side(w: Words, product: int, factor: int, pair: int) -> int:
    place = w[w[product + PLACES + factor] + cell_of_pair(pair, factor)]
    return length(w, w[product + SIDES + factor], place >> 16)


def _factors(w: Words, product: int, factor: int) -> int:
    """A record for each cell, of which the kernel reads those that start blocks."""
    keys, places, inner = (
        w[product + CELLS + factor],
        w[product + PLACES + factor],
        w[product + INNER],
    )
    side, size = w[product + SIDES + factor], w[w[product + STEP] + STEP_ITEMSIZE]
    records = extend(w, w[TABLES], _FACTOR * w[keys])
    for cell in range(1, w[keys] + 1):
        key, record = w[keys + cell], records + _FACTOR * (cell - 1)
        width, depth = (
            length(w, side, w[places + cell] >> 16),
            length(w, inner, w[places + cell] & LOW),
        )
        if width and depth:
            row = row_at(w, w[product + factor], key)
            lane = stride_along(w, side, key, row) * size
            pace = stride_along(w, inner, key, row) * size
            w[record], w[record + 1], w[record + 2] = w[row + OFFSET] * size, depth, lane
            w[record + 3], w[record + 4], w[record + 5] = pace, pace, lane
            w[BYTES] += width * depth * size
    return records


def _cell_numbers(w: Words, pairs: int, factor: int) -> int:
    """Of 32 bits each."""
    numbers = extend(w, w[TABLES], (w[pairs] + 1) // 2)
    for n in range(w[pairs]):
        own = cell_of_pair(w[pairs + 1 + n], factor) - 1
        w[numbers + n // 2] = w[numbers + n // 2] | own << 32 if n & 1 else own
    return numbers
