"""The layout of a result: the very one that ``structure.layout.sparse_layout`` would give it."""

from tilewise.compute.cpu.quick.cells import (
    KEYS,
    OFFSET,
    STRIDES,
    new_tensor,
    row_at,
    row_of,
    segment,
)
from tilewise.compute.cpu.quick.words import (
    CUTS,
    ELEMENTS,
    IN_PLACE,
    MOST_BYTES,
    RESULT,
    RESULT_INDICES,
    RESULT_ITEMSIZE,
    RESULT_SLOT,
    RESULT_TABLE,
    SHIFTS,
    TARGET,
    Declined,
    Words,
    extend,
    find,
    new_list,
    push,
    sort,
    take,
    zeros,
)


def result(w: Words, keys: int) -> int:
    """The tensor that takes these cells: the target, if it has just those."""
    target = w[TARGET]
    if target and w[w[target + KEYS]] == w[keys]:
        found = 0
        while found < w[keys] and row_at(w, target, w[keys + 1 + found]):
            found += 1
        w[IN_PLACE] = found == w[keys]
    w[RESULT] = target if w[IN_PLACE] else _new_result(w, keys)
    return int(w[RESULT])


def take_back_result(w: Words) -> None:
    w[RESULT], w[IN_PLACE], w[ELEMENTS] = 0, False, 0


def _new_result(w: Words, keys: int) -> int:
    rank = w[w[RESULT_INDICES]]
    tensor = new_tensor(w, RESULT_SLOT, w[RESULT_ITEMSIZE], w[RESULT_INDICES], keys)
    runs, corners, most = take(w, rank), new_list(w, w[keys]), 2 + w[keys] * (2 * rank + 1)
    for index in range(rank):
        w[runs + index] = _runs(w, keys, index)
        most += 1 + w[w[w[CUTS] + index]]
    for cell in range(keys + 1, keys + 1 + w[keys]):
        if _corner(w, w[cell], runs, rank) == w[cell]:
            push(w, corners, w[cell])
    sort(w, corners)
    w[RESULT_TABLE] = new_list(w, most)
    _write_table(w, tensor, corners, runs, rank)
    for cell in range(w[keys]):
        key, row = w[keys + 1 + cell], row_of(w, tensor, cell)
        corner = _corner(w, key, runs, rank)
        if corner != key:
            box = row_at(w, tensor, corner)
            w[row + OFFSET] = w[box + OFFSET]
            for index in range(rank):
                cuts, stride = w[w[CUTS] + index] + 1, w[box + STRIDES + index]
                within = w[cuts + segment(w, key, index)] - w[cuts + segment(w, corner, index)]
                w[row + OFFSET] += within * stride
                w[row + STRIDES + index] = stride
    return tensor


def _runs(w: Words, keys: int, index: int) -> int:
    """For each segment, the first of the run of neighbours whose slabs have the same cells."""
    segments, step = w[w[w[CUTS] + index]] - 1, 1 << w[w[SHIFTS] + index]
    first, counts, matched = take(w, segments), zeros(w, segments), zeros(w, segments)
    for cell in range(keys + 1, keys + 1 + w[keys]):
        own = segment(w, w[cell], index)
        w[counts + own] += 1
        w[matched + own] += own > 0 and find(w, keys, w[cell] - step) >= 0
    for own in range(segments):
        count = w[counts + own]
        goes_on = own > 0 and count == w[counts + own - 1] and count == w[matched + own]
        w[first + own] = w[first + own - 1] if goes_on else own
    return first


def _corner(w: Words, key: int, runs: int, rank: int) -> int:
    """The first cell of the box that holds this one."""
    corner = 0
    for index in range(rank):
        corner |= w[w[runs + index] + segment(w, key, index)] << w[w[SHIFTS] + index]
    return corner


def _write_table(w: Words, tensor: int, corners: int, runs: int, rank: int) -> None:
    """As ``Layout.table``. The row of each box's first cell gets that box's place."""
    table, boxes = w[RESULT_TABLE], w[corners]
    push(w, table, rank)
    push(w, table, boxes)
    own_cuts, numbers = take(w, rank), take(w, rank)
    for index in range(rank):
        grid, cuts = w[w[CUTS] + index], push(w, table, 0)
        w[own_cuts + index], w[numbers + index] = cuts, take(w, w[grid])
        for own in range(w[grid]):
            if own == w[grid] - 1 or w[w[runs + index] + own] == own:
                w[w[numbers + index] + own] = w[cuts]
                push(w, table, w[grid + 1 + own])
                w[cuts] += 1
    coords, offsets = extend(w, table, boxes * rank), extend(w, table, boxes)
    strides = extend(w, table, boxes * rank)
    for box in range(boxes):
        key, stride = w[corners + 1 + box], 1
        row = row_at(w, tensor, key)
        for n in range(rank):
            index = rank - 1 - n
            own = w[w[numbers + index] + segment(w, key, index)]
            w[coords + box * rank + index], w[strides + box * rank + index] = own, stride
            w[row + STRIDES + index] = stride
            stride *= w[w[own_cuts + index] + 2 + own] - w[w[own_cuts + index] + 1 + own]
            if stride > w[MOST_BYTES]:
                raise Declined
        w[offsets + box], w[row + OFFSET] = w[ELEMENTS], w[ELEMENTS]
        w[ELEMENTS] += stride
