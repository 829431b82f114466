"""Cells as the boxes that ``elementwise.walk`` reads, and the call of a map on those."""

from tilewise.compute.cpu.quick.cells import (
    ITEMSIZE,
    NBYTES,
    OFFSET,
    OWN_INDICES,
    SLOT,
    START,
    STRIDES,
    extent,
    is_long,
    row_at,
)
from tilewise.compute.cpu.quick.words import (
    ARENA_SLOT,
    BYTES,
    FLOPS,
    LISTS_TABLES,
    MOST_BYTES,
    RECORDS,
    TABLES,
    Declined,
    Words,
    add_address,
    add_place,
    add_scalars,
    begin_call,
    extend,
    push,
    take,
    useful_threads,
    zeros,
)

# What a kernel does, in a recipe. Its inputs are positions among those of its step.
PRESENT, KERNEL, OWNER, SCALARS, OPERATIONS, READS = range(6)
# Boxes as they are written. Operand 0 is the output, or a reduction's totals.
FIRST, COUNT, RANK, _LAST, _WIDTH, _INDICES, _SIZES, _AXES, OPERANDS, SIZE, _BOXES = range(11)
_SHORT = 4  # an axis of less than this is too short for vectors
_MAP_PLAN = 8  # fields


def new_boxes(w: Words, indices: int, tensors: int, reduces: int) -> int:
    """For a list of tensors. Before each box is added, its rows are put at ``OPERANDS``."""
    boxes, width, rank = zeros(w, _BOXES), 1 + w[tensors], 0
    for n in range(indices + 1, indices + 1 + w[indices]):
        rank += is_long(w, w[n])
    rank = max(rank + reduces, 2)  # a reduction may need a unit axis to sum over
    w[boxes + FIRST], w[boxes + RANK] = extend(w, w[TABLES], 0), rank
    w[boxes + _WIDTH], w[boxes + _INDICES] = width, indices
    w[boxes + _SIZES], w[boxes + OPERANDS] = take(w, width), take(w, width)
    w[boxes + _AXES] = take(w, width * (rank + 1))
    for n in range(w[tensors]):
        w[w[boxes + _SIZES] + n] = w[w[tensors + 1 + n] + ITEMSIZE]
    return boxes


def part_boxes(w: Words, boxes: int) -> None:
    """The next box is not to be joined to the last."""
    w[boxes + _LAST] = 0


def add_box(w: Words, boxes: int, key: int, reduces: int) -> None:
    width, rank, axes = w[boxes + _WIDTH], w[boxes + RANK], w[boxes + _AXES]
    count = _fused_axes(w, boxes, key, 2 if reduces else 1)
    for word in range(count * width, rank * width):
        w[axes + word] = word % width == 0
    if count <= 1 and _continues(w, boxes):
        w[w[boxes + _LAST] + width] += w[axes]
        return
    if reduces:
        _arrange_sum(w, axes, width, count, w[w[boxes + _SIZES]])
    elif count > 1:
        _arrange_map(w, boxes, count)
    box = extend(w, w[TABLES], (rank + 1) * width)
    for n in range(1, width):
        w[box + n] = w[w[w[boxes + OPERANDS] + n - 1] + OFFSET] * w[w[boxes + _SIZES] + n - 1]
    for word in range(rank * width):
        w[box + width + word] = w[axes + word]
    w[boxes + _LAST] = box if w[axes + width] == 1 and count <= 1 else 0
    w[boxes + COUNT] += 1


def _fused_axes(w: Words, boxes: int, key: int, lead: int) -> int:
    """A row of an extent and strides in bytes for each axis that moves, in the order of one
    operand's memory, fastest first."""
    width, axes, indices, count, size = (
        w[boxes + _WIDTH],
        w[boxes + _AXES],
        w[boxes + _INDICES],
        0,
        1,
    )
    for n in range(w[indices]):
        index, axis = w[indices + w[indices] - n], axes + count * width
        w[axis] = extent(w, key, index)
        if w[axis] == 1:
            continue
        size, count = size * w[axis], count + 1
        for operand in range(width - 1):
            stride = w[w[w[boxes + OPERANDS] + operand] + STRIDES + index]
            w[axis + 1 + operand] = stride * w[w[boxes + _SIZES] + operand]
        while axis > axes and _pace(w[axis + lead]) < _pace(w[axis - width + lead]):
            swap_words(w, axis, axis - width, width)
            axis -= width
        if size > w[MOST_BYTES]:
            raise Declined
    w[boxes + SIZE] += size
    return fuse(w, axes, width, count)


def fuse(w: Words, axes: int, width: int, count: int) -> int:
    """Join each axis that goes on from the one before in every operand; returns the count."""
    kept = min(count, 1)
    for n in range(1, count):
        last, axis, operand = axes + (kept - 1) * width, axes + n * width, 1
        while operand < width and w[axis + operand] == w[last + operand] * w[last]:
            operand += 1
        if operand == width:
            w[last] *= w[axis]
        else:
            swap_words(w, last + width, axis, width)
            kept += 1
    return kept


def _pace(stride: int) -> int:
    """An axis along which the leading operand is broadcast goes last."""
    return abs(stride) or 1 << 62


def swap_words(w: Words, one: int, other: int, width: int) -> None:
    for word in range(width):
        w[one + word], w[other + word] = w[other + word], w[one + word]


def _continues(w: Words, boxes: int) -> int:
    """Whether a box of one axis goes on from the last, in every operand."""
    width, axes, last = w[boxes + _WIDTH], w[boxes + _AXES], w[boxes + _LAST]
    for n in range(1, width if last else 0):
        stride, size = w[last + width + n], w[w[boxes + _SIZES] + n - 1]
        start = w[w[w[boxes + OPERANDS] + n - 1] + OFFSET] * size
        if start != w[last + n] + w[last + width] * stride or (
            w[axes] > 1 and w[axes + n] != stride
        ):
            return 0
    return int(last)


def _arrange_map(w: Words, boxes: int, count: int) -> None:
    """The first two axes are those that vectors can lie along, or else long ones."""
    width, axes = w[boxes + _WIDTH], w[boxes + _AXES]
    if w[axes] < _SHORT:
        swap_words(w, axes, _longest(w, axes, width, count), width)
    rows = (
        axes + width if w[axes + width] >= _SHORT else _longest(w, axes + width, width, count - 1)
    )
    for operand in range(2, width):
        size = w[w[boxes + _SIZES] + operand - 1]
        for n in range(1, count if w[axes + operand] and w[axes + operand] != size else 0):
            rows = axes + n * width if w[axes + n * width + operand] == size else rows
    swap_words(w, axes + width, rows, width)


def _longest(w: Words, axes: int, width: int, count: int) -> int:
    best = axes
    for n in range(1, count):
        best = axes + n * width if w[axes + n * width] > w[best] else best
    return best


def _arrange_sum(w: Words, axes: int, width: int, count: int, itemsize: int) -> None:
    """Vectors lie across the totals and down a summed axis, or else along a summed axis.

    If every axis is kept, the unit axis that follows them is summed.
    """
    summed = axes
    while summed < axes + count * width and w[summed + 1]:
        summed += width
    is_across = w[axes + 1] == itemsize and (w[axes] >= _SHORT or w[summed] < _SHORT)
    swap_words(w, axes + width if is_across else axes, summed, width)


def begin_boxes(
    w: Words, boxes: int, formula: int, tensors: int, out: int, tasks: int, plan: int
) -> None:
    """The start of a call on boxes, up to the first two fields of its plan."""
    begin_call(w, w[formula + KERNEL], tasks, tasks, w[tensors] - 1, plan)
    add_scalars(w, w[formula + OWNER], w[formula + SCALARS])
    add_place(w, w[out + SLOT], w[out + START])
    add_place(w, ARENA_SLOT, 0)
    for n in range(tensors + 2, tensors + 1 + w[tensors]):
        add_place(w, w[w[n] + SLOT], w[w[n] + START])
    add_address(w, w[boxes + FIRST])
    push(w, w[RECORDS], w[boxes + RANK])
    w[FLOPS] += w[boxes + SIZE] * w[formula + OPERATIONS]


def traffic(w: Words, boxes: int) -> int:
    nbytes = 0
    for n in range(w[boxes + _WIDTH] - 1):
        nbytes += w[boxes + SIZE] * w[w[boxes + _SIZES] + n]
    if nbytes > w[MOST_BYTES]:
        raise Declined
    w[BYTES] += nbytes
    return nbytes


def list_map(w: Words, formula: int, keys: int, indices: int, tensors: int) -> None:
    """Its record is its kernel, its tensors, its rank, and where its boxes start and end.

    A box has a row of its extents, and then one of each tensor's offset and strides.
    """
    push(w, w[RECORDS], w[formula + KERNEL])
    for n in range(tensors + 1, tensors + 1 + w[tensors]):
        add_listed_tensor(w, w[n])
    record, width = extend(w, w[RECORDS], 3), 1 + w[indices]
    box = extend(w, w[TABLES], w[keys] * (1 + w[tensors]) * width)
    w[record], w[record + 1], w[record + 2] = w[indices], box, extend(w, w[TABLES], 0)
    for cell in range(keys + 1, keys + 1 + w[keys]):
        for n in range(1, width):
            w[box + n] = extent(w, w[cell], w[indices + n])
        for tensor in range(tensors + 1, tensors + 1 + w[tensors]):
            box, row = box + width, row_at(w, w[tensor], w[cell])
            w[box] = w[row + OFFSET]
            for n in range(1, width):
                w[box + n] = w[row + STRIDES + w[indices + n]]
        box += width


def add_listed_tensor(w: Words, tensor: int) -> None:
    """Its slot, start and bytes, and the list of its indices."""
    for n in range(tensor + SLOT, tensor + NBYTES + 1):
        push(w, w[RECORDS], w[n])
    indices = w[tensor + OWN_INDICES]
    for n in range(indices, indices + 1 + w[indices]):
        push(w, w[RECORDS], w[n])


def call_map(w: Words, formula: int, keys: int, indices: int, tensors: int) -> None:
    """Write a list of cells of the first tensor from the others."""
    if w[LISTS_TABLES]:
        list_map(w, formula, keys, indices, tensors)
        return
    boxes = new_boxes(w, indices, tensors, False)
    for cell in range(keys + 1, keys + 1 + w[keys]):
        for n in range(w[tensors]):
            w[w[boxes + OPERANDS] + n] = row_at(w, w[tensors + 1 + n], w[cell])
        add_box(w, boxes, w[cell], False)
    count = w[boxes + COUNT]
    tasks = min(useful_threads(w, traffic(w, boxes) // 40 + 20 * count), count)
    bounds = extend(w, w[TABLES], tasks + 1)
    for task in range(tasks + 1):
        w[bounds + task] = count * task // tasks
    begin_boxes(w, boxes, formula, tensors, w[tensors + 1], tasks, _MAP_PLAN)
    add_address(w, bounds)
    for _ in range(3, _MAP_PLAN):
        push(w, w[RECORDS], 0)
