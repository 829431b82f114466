"""The factors of a product as block matrices, and which of their blocks are worth merging.

As in ``plan.merge``, rows that meet the same inner positions act as one taller row, and likewise
in the other two directions. That turns each symmetry sector into one product.
"""

from tilewise.compute.cpu.quick.cells import (
    KEYS,
    OFFSET,
    give_scratch,
    is_long,
    lay_out,
    mask_of,
    new_tensor,
    row_of,
    volume,
)
from tilewise.compute.cpu.quick.words import (
    ARENA_SLOT,
    INDICES,
    LISTS_TABLES,
    MOST_BYTES,
    MOST_PAIRS,
    Declined,
    Words,
    find,
    mixed,
    new_list,
    new_numbering,
    number,
    push,
    take,
    zeros,
)

# A direction: rows, columns or inner positions. Its segments are keys that include the batch.
# ``LONG`` lists those indices of its group that have a segment of several elements.
SEGMENTS, GROUP, LONG, _OWN_MASK, MERGES, _SIZES, _MARKS = range(7)
_HEADS, _STARTS, _TOTALS, NEXT, _DIRECTION = range(7, 12)
# Costs in sixteenths of a cycle. Kernels round a matrix's sides up.
_SIDE, _PER_PAIR, _PER_READ, _PER_COPIED, _PER_COPIED_CELL = 8, 7000, 4, 40, 900
_PER_PAIR_IN_PLACE, _PER_READ_IN_PLACE = 900, 1
_WIDE_BYTES, _PADDED = 16, 8  # in tables, rows of so many such vectors are padded to whole ones
_PER_READ_ON_CARDS, _PER_LAUNCH = 32, 200_000_000  # in multiply-adds, fitted on Hopper
LOW = (1 << 16) - 1


def new_direction(w: Words, group: int, batch: int, most: int) -> int:
    direction = zeros(w, _DIRECTION)
    w[direction + SEGMENTS], w[direction + GROUP] = new_numbering(w, most), group
    w[direction + _OWN_MASK] = mask_of(w, group) | mask_of(w, batch)
    w[direction + _MARKS], w[direction + LONG] = zeros(w, most), new_list(w, w[group])
    for n in range(group + 1, group + 1 + w[group]):
        if is_long(w, w[n]):
            push(w, w[direction + LONG], w[n])
    return direction


def along(w: Words, direction: int, key: int) -> int:
    """The number of a cell's segment."""
    return number(w, w[direction + SEGMENTS], key & w[direction + _OWN_MASK])


def meeting(w: Words, tensor: int, other: int, mask: int) -> int:
    """The keys of those cells that meet a cell of another tensor along the indices of a mask."""
    theirs, own = w[other + KEYS], w[tensor + KEYS]
    inner, keys = new_numbering(w, w[theirs]), new_list(w, w[own])
    for cell in range(theirs + 1, theirs + 1 + w[theirs]):
        number(w, inner, w[cell] & mask)
    for cell in range(own + 1, own + 1 + w[own]):
        if find(w, inner, w[cell] & mask) >= 0:
            push(w, keys, w[cell])
    if not w[keys]:
        raise Declined
    return keys


def mark(w: Words, keys: int, side: int, inner: int, salt: int) -> int:
    """Give each segment a sum of hashes of those that it meets in a factor.

    Returns a list of each cell's place: its segment along the side << 16 | its inner one.
    """
    places = new_list(w, w[keys])
    for cell in range(keys + 1, keys + 1 + w[keys]):
        one, other = along(w, side, w[cell]), along(w, inner, w[cell])
        w[w[side + _MARKS] + one] += mixed(other)
        w[w[inner + _MARKS] + other] += mixed(2 * one + salt)
        push(w, places, one << 16 | other)
    return places


def form_runs(w: Words, direction: int) -> int:
    """Lay segments with equal marks end to end. Returns whether any run has several."""
    count = w[w[direction + SEGMENTS]]
    marks, firsts, lasts = new_numbering(w, count), take(w, count), take(w, count)
    for field in range(_HEADS, NEXT + 1):
        w[direction + field] = zeros(w, count)
    w[direction + _SIZES] = take(w, count)
    for own in range(count):
        size = volume(w, w[w[direction + SEGMENTS] + 1 + own], w[direction + LONG])
        known = w[marks]
        run = number(w, marks, w[w[direction + _MARKS] + own] & ((1 << 62) - 1))
        if run == known:
            w[firsts + run] = own
        else:
            w[w[direction + NEXT] + w[lasts + run]] = own
        head = w[firsts + run]
        w[lasts + run], w[w[direction + _SIZES] + own], w[w[direction + _HEADS] + own] = (
            own,
            size,
            head,
        )
        w[w[direction + _STARTS] + own] = w[w[direction + _TOTALS] + head]
        w[w[direction + _TOTALS] + head] += size
    return int(w[marks] < count)


def length(w: Words, direction: int, own: int) -> int:
    """Of the block that a segment starts; 0 if it lies within one."""
    return int(w[w[direction + (_TOTALS if w[direction + MERGES] else _SIZES)] + own])


def head_of(w: Words, direction: int, own: int) -> int:
    return int(w[w[direction + _HEADS] + own] if w[direction + MERGES] else own)


def following(w: Words, direction: int, own: int) -> int:
    """The next segment of its block; 0 after the last."""
    return int(w[w[direction + NEXT] + own] if w[direction + MERGES] else 0)


def cost(w: Words, places: int, directions: int, sides: int, copied: int) -> int:
    """Of a product, given where the places of its two factors and its three directions stand.

    ``sides`` are those of ``products._vector_sides``. A, B and C each have a bit in ``copied``.
    """
    rows, columns, inner = w[directions], w[directions + 1], w[directions + 2]
    count, pairs = w[w[inner + SEGMENTS]], 0
    sums = zeros(w, 4 * count)
    of_a = _add_sides(w, w[places], rows, inner, sums, 1 if sides & 2 else _SIDE)
    of_b = _add_sides(w, w[places + 1], columns, inner, sums + 2, 1 if sides == 1 else _SIDE)
    total = (of_a if copied & 1 else 0) + (of_b if copied & 2 else 0)
    per_read = _PER_READ_IN_PLACE if sides else _PER_READ
    per_pair = _PER_PAIR_IN_PLACE if sides else _PER_PAIR
    if w[LISTS_TABLES]:
        # Three copies may take so much room that the product has to run in two slices.
        launches = 7 if copied == 7 else (copied & 1) + (copied >> 1 & 1) + (copied >> 2)
        per_read, total = _PER_READ_ON_CARDS, total + launches * _PER_LAUNCH
    for own in range(count):
        heights, of_a, widths, of_b = (
            w[sums + 4 * own],
            w[sums + 4 * own + 1],
            w[sums + 4 * own + 2],
            w[sums + 4 * own + 3],
        )
        each_term = heights * widths + per_read * (heights * of_b + widths * of_a)
        total += each_term * length(w, inner, own) + per_read * heights * widths
        pairs += of_a * of_b
        # The shorter the sums, the fewer pairs share an output.
        if copied & 4 and heights:
            total += _PER_COPIED * heights * widths // length(w, inner, own)
    return total + per_pair * pairs if pairs <= MOST_PAIRS else 1 << 61


def _add_sides(w: Words, places: int, side: int, inner: int, sums: int, grain: int) -> int:
    """Returns the cost of copying the factor."""
    copied = 0
    for place in range(places + 1, places + 1 + w[places]):
        one, other = w[place] >> 16, w[place] & LOW
        copied += (
            _PER_COPIED_CELL
            + _PER_COPIED * w[w[side + _SIZES] + one] * w[w[inner + _SIZES] + other]
        )
        if length(w, side, one) and length(w, inner, other):
            w[sums + 4 * other] += (length(w, side, one) + grain - 1) & -grain
            w[sums + 4 * other + 1] += 1
    return copied


def as_matrices(w: Words, cells: int, batch: int, slow: int, fast: int, itemsize: int) -> int:
    """A tensor in scratch with a list of cells, in which each block is a row-major matrix."""
    keys, blocks, elements = new_numbering(w, w[cells]), new_numbering(w, w[cells]), 0
    for cell in range(cells + 1, cells + 1 + w[cells]):
        number(w, keys, w[cell])
    indices = new_list(w, w[INDICES])
    for role in range(3):
        group = batch if role == 0 else w[(slow if role == 1 else fast) + GROUP]
        for n in range(group + 1, group + 1 + w[group]):
            push(w, indices, w[n])
    tensor, starts = new_tensor(w, ARENA_SLOT, itemsize, indices, keys), take(w, w[cells])
    grain, gaps = max(1, _WIDE_BYTES // itemsize) if w[LISTS_TABLES] else 1, 0
    for cell in range(w[keys]):
        key, row, known = w[keys + 1 + cell], row_of(w, tensor, cell), w[blocks]
        one, other = along(w, slow, key), along(w, fast, key)
        top, left = head_of(w, slow, one), head_of(w, fast, other)
        block, width = number(w, blocks, top << 30 | left), length(w, fast, left)
        pitch = (width + grain - 1) & -grain if width >= _PADDED * grain else width
        size = lay_out(w, row, key, batch, length(w, slow, top) * pitch)
        if block == known:
            w[starts + block] = (elements + grain - 1) & -grain if pitch % grain == 0 else elements
            elements, gaps = w[starts + block] + size, gaps + size // pitch * width
        down = w[w[slow + _STARTS] + one] if w[slow + MERGES] else 0
        w[row + OFFSET] = (
            w[starts + block]
            + down * pitch
            + (w[w[fast + _STARTS] + other] if w[fast + MERGES] else 0)
        )
        height = lay_out(w, row, key, w[slow + GROUP], pitch) // pitch
        gaps -= volume(w, key, batch) * height * lay_out(w, row, key, w[fast + GROUP], 1)
    if gaps or elements * itemsize > w[MOST_BYTES]:
        raise Declined  # a block has a gap only if two marks are equal by chance
    give_scratch(w, tensor, elements)
    return tensor
