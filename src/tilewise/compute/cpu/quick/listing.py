"""A product as the arrays of a ``GroupedContraction``, for a back end with kernels of its own."""

from tilewise.compute.cpu.quick.boxes import add_listed_tensor
from tilewise.compute.cpu.quick.cells import OFFSET, row_at
from tilewise.compute.cpu.quick.formulas import NUMBER
from tilewise.compute.cpu.quick.matrices import NO_MATRIX, stride_along
from tilewise.compute.cpu.quick.pairs import (
    CELLS,
    INNER,
    OUTPUTS,
    PAIRS,
    SIDES,
    STEP,
    A,
    B,
    C,
    cell_of_pair,
)
from tilewise.compute.cpu.quick.sectors import LOW, along, length
from tilewise.compute.cpu.quick.words import (
    RECORDS,
    TABLES,
    Words,
    extend,
    new_list,
    push,
    sort,
    zeros,
)

STACK = 7  # words: an offset, and the extents and the strides of a batch, the rows and the columns


def has_matrices(w: Words, product: int, tensor: int) -> int:
    """Whether the product can write all its outputs into a tensor."""
    outputs = w[product + OUTPUTS]
    for output in range(outputs + 1, outputs + 1 + w[outputs]):
        row = row_at(w, tensor, w[output])
        for side in range(product + SIDES, product + SIDES + 2):
            if stride_along(w, w[side], w[output], row) == NO_MATRIX:
                return False
    return True


def list_product(w: Words, product: int) -> None:
    """Its record is 0, its step's number, three tensors, and where each of its arrays starts.

    Those are the end of each output's pairs, the two stacks of each pair, and the stacks of C, A
    and B. The outputs come row by row.
    """
    rows, columns, inner = w[product + SIDES], w[product + SIDES + 1], w[product + INNER]
    outputs, pairs, tables = w[product + OUTPUTS], w[product + PAIRS], w[TABLES]
    order, ends = new_list(w, w[outputs]), zeros(w, w[outputs] + 1)
    for output in range(w[outputs]):
        key = w[outputs + 1 + output]
        push(w, order, along(w, rows, key) << 32 | along(w, columns, key) << 16 | output)
    sort(w, order)
    for pair in range(w[pairs]):
        w[ends + 1 + (w[pairs + 1 + pair] >> 32)] = pair + 1
    push(w, w[RECORDS], 0)
    push(w, w[RECORDS], w[w[product + STEP] + NUMBER])
    for n in range(3):
        add_listed_tensor(w, w[product + (n + C) % 3])
    starts = extend(w, w[RECORDS], 6)
    w[starts], w[starts + 1] = extend(w, tables, w[outputs] + 1), extend(w, tables, 2 * w[pairs])
    w[starts + 2], w[w[starts]], count = extend(w, tables, 0), 0, 0
    for n in range(w[outputs]):
        output = w[order + 1 + n] & LOW
        for pair in range(pairs + 1 + w[ends + output], pairs + 1 + w[ends + output + 1]):
            w[w[starts + 1] + count] = cell_of_pair(w[pair], A)
            w[w[starts + 1] + w[pairs] + count], count = cell_of_pair(w[pair], B), count + 1
        w[w[starts] + n + 1] = count
        _add_stack(w, w[product + C], w[outputs + 1 + output], rows, columns)
    w[starts + 3] = extend(w, tables, 0)
    _number_stacks(w, product, A, w[starts + 1], rows, inner)
    w[starts + 4] = extend(w, tables, 0)
    _number_stacks(w, product, B, w[starts + 1] + count, inner, columns)
    w[starts + 5] = extend(w, tables, 0)


def _number_stacks(w: Words, product: int, factor: int, cells: int, down: int, across: int) -> None:
    """List the stacks of a factor's cell in each pair, and put their numbers in its place."""
    keys, end = w[product + CELLS + factor], cells + w[w[product + PAIRS]]
    numbers, count = zeros(w, w[keys] + 1), 0
    for pair in range(cells, end):
        w[numbers + w[pair]] = True
    for cell in range(1, w[keys] + 1):
        if w[numbers + cell]:
            w[numbers + cell], count = count, count + 1
            _add_stack(w, w[product + factor], w[keys + cell], down, across)
    for pair in range(cells, end):
        w[pair] = w[numbers + w[pair]]


def _add_stack(w: Words, tensor: int, key: int, down: int, across: int) -> None:
    stack, row = extend(w, w[TABLES], STACK), row_at(w, tensor, key)
    w[stack], w[stack + 1], w[stack + 4] = w[row + OFFSET], 1, 0
    for n in range(2):
        direction = across if n else down
        w[stack + 2 + n] = length(w, direction, along(w, direction, key))
        w[stack + 5 + n] = stride_along(w, direction, key, row)
