"""A recipe's products: which blocks are merged, where the output lies, and which kernel runs."""

from tilewise.compute.cpu.quick.any_blocks import call_on_any_blocks, cycles
from tilewise.compute.cpu.quick.boxes import call_map
from tilewise.compute.cpu.quick.cells import (
    ITEMSIZE,
    KEYS,
    OWN_INDICES,
    STRIDES,
    is_long,
    mask_of,
    row_of,
    whole_grid,
)
from tilewise.compute.cpu.quick.formulas import INPUTS, STEP_ITEMSIZE
from tilewise.compute.cpu.quick.listing import has_matrices, list_product
from tilewise.compute.cpu.quick.matrices import AS_ROWS, AS_VECTORS, UNFIT, call_on_matrices, fit
from tilewise.compute.cpu.quick.pairs import (
    BATCH,
    CELLS,
    COPY,
    DIRECTIONS,
    ENDS,
    FITS,
    GROUPS,
    INNER,
    LARGEST,
    NEGATED_COPY,
    OPEN_SIGNS,
    OUTPUTS,
    PAIRS,
    PLACES,
    PRODUCT,
    SIDES,
    SIGNS,
    STEP,
    A,
    B,
    C,
    K,
    M,
    N,
    list_pairs,
)
from tilewise.compute.cpu.quick.results import result, take_back_result
from tilewise.compute.cpu.quick.sectors import (
    GROUP,
    LONG,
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
    IS_SPARSE,
    LISTS_TABLES,
    MAY_MERGE,
    MOST_CELLS,
    RESULT,
    RESULT_INDICES,
    Words,
    new_list,
    push,
    sort,
    zeros,
)

_MANY_PAIRS = 32  # from which copies repay what they save on each


def multiply(w: Words, step: int, registers: int) -> int:
    a, b = w[registers + w[w[step + INPUTS] + 1]], w[registers + w[w[step + INPUTS] + 2]]
    batch, shared = w[step + BATCH], mask_of(w, w[step + BATCH]) | mask_of(w, w[step + K])
    a_keys, b_keys = meeting(w, a, b, shared), meeting(w, b, a, shared)
    rows = new_direction(w, _by_stride(w, w[step + M], a), batch, w[a_keys])
    columns = new_direction(w, _by_stride(w, w[step + N], b), batch, w[b_keys])
    inner = new_direction(w, _by_stride(w, w[step + K], a), batch, w[a_keys])
    product = zeros(w, PRODUCT)
    w[product + A], w[product + B], w[product + STEP] = a, b, step
    w[product + DIRECTIONS], w[product + INNER] = new_direction(w, batch, batch, 1), inner
    w[product + SIDES], w[product + SIDES + 1] = rows, columns
    w[product + CELLS], w[product + CELLS + 1] = a_keys, b_keys
    w[product + PLACES] = mark(w, a_keys, rows, inner, 0)
    w[product + PLACES + 1] = mark(w, b_keys, columns, inner, 1)
    if w[LISTS_TABLES]:
        return _as_table(w, product)
    is_plain = not (w[batch] or w[step + SIGNS + A] or w[step + SIGNS + B] or w[step + SIGNS + C])
    w[product + GROUPS] = is_plain and w[a_keys] + w[b_keys] > 2
    for factor in range(2 * w[product + GROUPS]):
        w[product + FITS + factor] = fit(w, product, factor)
    _choose_merges(w, product)
    list_pairs(w, product)
    if _is_gathered(w, product, A) or _is_gathered(w, product, B):
        _gather_merged(w, product)
    elif w[MAY_MERGE] and w[product + GROUPS] and w[w[product + PAIRS]] >= _MANY_PAIRS:
        _make_fit(w, product)
    sides = _vector_sides(w, product, w[product + FITS], w[product + FITS + 1])
    across = _across(w, product, sides)
    w[product + C] = _output(w, product, across)
    for tensor in range(3):
        if w[product + tensor] == (a if tensor == A else b if tensor == B else w[RESULT]):
            w[product + OPEN_SIGNS + tensor] = w[step + SIGNS + tensor]
    if not (sides and call_on_matrices(w, product, across)):
        call_on_any_blocks(w, product)
    return int(w[product + C])


def _as_table(w: Words, product: int) -> int:
    """Its kernels take matrices with any strides, but no signs."""
    step = w[product + STEP]
    for factor in range(2):
        w[product + FITS + factor] = UNFIT if w[step + SIGNS + factor] else fit(w, product, factor)
    _choose_merges(w, product)
    list_pairs(w, product)
    for factor in range(2):
        if _is_gathered(w, product, factor) or w[product + FITS + factor] == UNFIT:
            _gather(w, product, factor, _streams_by_side(w, product, factor))
    if _may_end(w, product) and not w[step + SIGNS + C]:
        w[product + C] = result(w, w[product + OUTPUTS])
        if not has_matrices(w, product, w[RESULT]):
            take_back_result(w)
    if not w[RESULT]:
        w[product + C] = _in_scratch(w, product, A if _fastest_side(w, step) == 1 else B)
    list_product(w, product)
    return int(w[product + C])


def _vector_sides(w: Words, product: int, a_fit: int, b_fit: int) -> int:
    """A bit for each factor along whose side the kernel for matrices can lay its vectors."""
    if not w[product + GROUPS] or a_fit == UNFIT or b_fit == UNFIT:
        return 0
    return ((a_fit == AS_VECTORS) | (b_fit == AS_VECTORS) << 1) & _output_sides(w, product)


def _output_sides(w: Words, product: int) -> int:
    """A bit for each factor along whose side the output can be contiguous."""
    return _fastest_side(w, w[product + STEP]) if _may_end(w, product) else 3


def _fastest_side(w: Words, step: int) -> int:
    """The same for the result."""
    fastest = -1
    for index in range(w[w[RESULT_INDICES]]):
        fastest = index if is_long(w, index) else fastest
    for n in range(w[step + M] + 1, w[step + M] + 1 + w[w[step + M]]):
        if w[n] == fastest:
            return 1
    return 3 if fastest < 0 else 2


def _may_end(w: Words, product: int) -> int:
    is_merged = w[w[product + SIDES] + MERGES] or w[w[product + SIDES + 1] + MERGES]
    return int(w[w[product + STEP] + ENDS] and not is_merged)


def _is_gathered(w: Words, product: int, factor: int) -> int:
    return int(w[w[product + SIDES + factor] + MERGES] or w[w[product + INNER] + MERGES])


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


def _choose_merges(w: Words, product: int) -> None:
    """None, all, or only the one direction that leaves A, or B, where it is."""
    rows, columns, inner = w[product + SIDES], w[product + SIDES + 1], w[product + INNER]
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
            own = _cost(w, product)
            best, least = option if own < least else best, min(own, least)


def _cost(w: Words, product: int) -> int:
    """As the directions now merge."""
    copied = (_is_gathered(w, product, A) > 0) | (_is_gathered(w, product, B) > 0) << 1
    if w[LISTS_TABLES]:
        copied |= (w[product + FITS] == UNFIT) | (w[product + FITS + 1] == UNFIT) << 1
        if w[w[product + STEP] + ENDS] and not (_may_end(w, product) and _is_in_order(w, product)):
            copied |= 4
        return cost(w, product + PLACES, product + SIDES, 0, copied)
    a_fit = AS_VECTORS if copied & 1 else w[product + FITS]
    sides = _vector_sides(w, product, a_fit, AS_VECTORS if copied & 2 else w[product + FITS + 1])
    if w[product + GROUPS] and not (sides or copied):
        sides = _output_sides(w, product)
        copied = (a_fit == UNFIT) | (w[product + FITS + 1] == UNFIT) << 1 or sides
    if w[w[product + STEP] + ENDS] and not _may_end(w, product):
        copied |= 4
    return cost(w, product + PLACES, product + SIDES, sides, copied)


def _is_in_order(w: Words, product: int) -> int:
    """Whether the long indices of each side follow each other in the result too."""
    for side in range(product + SIDES, product + SIDES + 2):
        own = w[w[side] + LONG]
        for n in range(own + 1, own + w[own]):
            index = w[n] + 1
            while index < w[n + 1] and not is_long(w, index):
                index += 1
            if index != w[n + 1]:
                return False
    return True


def _streams_by_side(w: Words, product: int, factor: int) -> int:
    """Whether a factor's fastest index is one of its side, and not a summed one."""
    tensor, own = w[product + factor], w[w[product + SIDES + factor] + GROUP]
    summed = w[w[product + INNER] + GROUP]
    if not (w[own] and w[summed]):
        return int(w[own] > 0)
    return int(_weight(w, tensor, w[own + w[own]]) < _weight(w, tensor, w[summed + w[summed]]))


def _gather_merged(w: Words, product: int) -> None:
    """A copy keeps the fastest index, so that it streams, unless no factor would suit vectors."""
    for factor in range(2):
        if not _is_gathered(w, product, factor):
            continue
        is_last = factor == B or not _is_gathered(w, product, B)
        is_needed = is_last and w[product + GROUPS] and w[product + FITS + 1 - factor] == AS_ROWS
        _gather(w, product, factor, is_needed or _streams_by_side(w, product, factor))


def _make_fit(w: Words, product: int) -> None:
    """Copy those factors that keep the kernel for matrices from running."""
    for factor in range(2 if _may_end(w, product) else 0):
        side = w[product + SIDES + factor]
        if w[w[side + LONG]] > 1:
            sort(w, w[side + GROUP])  # into the order of the result
            sort(w, w[side + LONG])
            w[product + FITS + factor] = fit(w, product, factor)
    if _vector_sides(w, product, w[product + FITS], w[product + FITS + 1]):
        return
    sides = _output_sides(w, product)
    across = w[product + FITS + B] == AS_VECTORS or (
        w[product + FITS + A] != AS_VECTORS
        and w[w[product + CELLS + B]] < w[w[product + CELLS + A]]
    )
    across = across if sides == 3 else sides - 1
    for factor in range(2):
        if w[product + FITS + factor] < (AS_VECTORS if factor == across else AS_ROWS):
            _gather(w, product, factor, factor == across)


def _gather(w: Words, product: int, factor: int, by_side: int) -> None:
    """Make a factor's blocks matrices, contiguous along its side or else along the sum."""
    step, tensor, keys = w[product + STEP], w[product + factor], w[product + CELLS + factor]
    side, inner, signs = w[product + SIDES + factor], w[product + INNER], w[step + SIGNS + factor]
    slow, fast = inner if by_side else side, side if by_side else inner
    copy, tensors = (
        as_matrices(w, keys, w[step + BATCH], slow, fast, w[tensor + ITEMSIZE]),
        new_list(w, 2),
    )
    push(w, tensors, copy)
    push(w, tensors, tensor)
    for negated in range(2 if signs else 1):
        cells = new_list(w, w[keys])
        for cell in range(keys + 1, keys + 1 + w[keys]):
            if is_negated(w, signs, w[cell]) == negated:
                push(w, cells, w[cell])
        if w[cells]:
            formula = w[step + (NEGATED_COPY if negated else COPY)]
            call_map(w, formula, cells, w[copy + OWN_INDICES], tensors)
    w[product + factor], w[product + FITS + factor] = copy, AS_VECTORS if by_side else AS_ROWS


def _across(w: Words, product: int, sides: int) -> int:
    """The factor along whose side the vectors of the largest output should lie."""
    step, largest = w[product + STEP], w[product + LARGEST]
    if sides == 1 or sides == 2:
        return sides - 1
    rows, columns = w[product + SIDES], w[product + SIDES + 1]
    m, n = length(w, rows, along(w, rows, largest)), length(w, columns, along(w, columns, largest))
    return int(cycles(w, step, n, m, 16, 3, m) >= cycles(w, step, m, n, 16, 3, n))


def _output(w: Words, product: int, across: int) -> int:
    outputs = w[product + OUTPUTS]
    if _may_end(w, product) and (w[IS_SPARSE] or w[outputs] == w[whole_grid(w, w[RESULT_INDICES])]):
        return result(w, outputs)
    return _in_scratch(w, product, across)


def _in_scratch(w: Words, product: int, across: int) -> int:
    """The output as matrices that are contiguous along the side of the factor ``across``."""
    step, outputs = w[product + STEP], w[product + OUTPUTS]
    rows, columns = w[product + SIDES], w[product + SIDES + 1]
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
    slow, fast = w[product + SIDES + 1 - across], w[product + SIDES + across]
    return as_matrices(w, cells, w[step + BATCH], slow, fast, w[step + STEP_ITEMSIZE])
