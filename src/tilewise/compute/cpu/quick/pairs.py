"""A product as it is planned, and its pairs of blocks."""

from tilewise.compute.cpu.quick.cells import SLOT, START, mask_of, volume
from tilewise.compute.cpu.quick.formulas import STEP_ITEMSIZE
from tilewise.compute.cpu.quick.sectors import GROUP, LOW, SEGMENTS, length
from tilewise.compute.cpu.quick.words import (
    ARENA_SLOT,
    FLOPS,
    LISTS_TABLES,
    MOST_BYTES,
    MOST_PAIRS,
    MOST_TERMS,
    RESULT_ITEMSIZE,
    Declined,
    Words,
    add_place,
    add_scalars,
    new_list,
    new_numbering,
    number,
    take,
    zeros,
)

# The rest of a step. ``ENDS`` says that it may write the result itself.
BATCH, M, N, K, ENDS, A_SIGN, B_SIGN, FLOPS_EACH, COPY, ONE = range(4, 14)
EACH_PAIR, CONTRACT, LISTER, LANES, TILE_ROWS, TILE_COLUMNS, DEEPEST = range(14, 21)
GROUPED, NEGATED_COPY, SIGNS = range(21, 24)  # the signs are those of A, B and C, or 0
# A product: its three tensors, the directions of its batch, m, n and k, and its step. Then come the
# signs of the three that no copy applies, and which are left to each pair of blocks.
A, B, C, DIRECTIONS, SIDES, INNER, STEP, OPEN_SIGNS = 0, 1, 2, 3, 4, 6, 7, 8
# For A and B, the keys of the cells that take part, and their places as ``sectors.mark`` has them.
# Then how each suits the kernel for matrices, and whether that kernel can take the step at all.
CELLS, PLACES, FITS, GROUPS = 11, 13, 15, 17
# A pair is its output's number << 32 | its cell of A << 16 | that of B, and cells count from 1.
OUTPUTS, PAIRS, LARGEST, WRITTEN, PRODUCT = range(18, 23)
_THIN, _MOST_THIN_TERMS = 4, 1 << 13  # dense products with a shorter side have a better kernel


def list_pairs(w: Words, product: int) -> None:
    """Of the cells that start blocks, by output. ``LARGEST`` is the output of the largest."""
    rows, columns, inner = w[product + SIDES], w[product + SIDES + 1], w[product + INNER]
    a, b, in_a, in_b = (
        w[product + CELLS],
        w[product + CELLS + 1],
        w[product + PLACES],
        w[product + PLACES + 1],
    )
    heads, links = zeros(w, 2 * w[w[inner + SEGMENTS]]), take(w, w[b] + 1)
    for cell in range(1, w[b] + 1):
        head = heads + 2 * (w[in_b + cell] & LOW)
        if length(w, inner, w[in_b + cell] & LOW) and length(w, columns, w[in_b + cell] >> 16):
            w[links + cell], w[head], w[head + 1] = w[head], cell, w[head + 1] + 1
    count = 0
    for place in range(in_a + 1, in_a + 1 + w[a]):
        count += w[heads + 2 * (w[place] & LOW) + 1] if length(w, rows, w[place] >> 16) else 0
    if count > MOST_PAIRS:
        raise Declined
    outputs, unsorted, starts = new_numbering(w, count), take(w, count), zeros(w, count + 1)
    summed, terms, most, thinnest, stored, pair = mask_of(w, w[inner + GROUP]), 0, 0, 0, 0, unsorted
    for cell in range(1, w[a] + 1):
        key, height = w[a + cell], length(w, rows, w[in_a + cell] >> 16)
        other = w[heads + 2 * (w[in_a + cell] & LOW)] if height else 0
        depth = length(w, inner, w[in_a + cell] & LOW)
        members = volume(w, key, w[w[product + STEP] + BATCH])
        while other:
            width, known = length(w, columns, w[in_b + other] >> 16), w[outputs]
            output = number(w, outputs, (key | w[b + other]) & (-1 - summed))
            size = min(min(height * width, 1 << 30) * members, 1 << 30)
            if size * depth > most:
                most, thinnest = size * depth, min(height, width)
                w[product + LARGEST] = w[outputs + 1 + output]
            terms, stored = terms + size * depth, stored + size * (output == known)
            if terms > w[MOST_TERMS]:
                raise Declined
            w[product + WRITTEN] += size
            w[starts + output + 1] += 1
            w[pair], pair, other = output << 32 | cell << 16 | other, pair + 1, w[links + other]
    if count == 1 and (w[LISTS_TABLES] or (thinnest < _THIN and terms > _MOST_THIN_TERMS)):
        raise Declined
    if count > 1 and stored * w[RESULT_ITEMSIZE] > w[MOST_BYTES]:
        raise Declined
    w[FLOPS] += terms * w[w[product + STEP] + FLOPS_EACH]
    pairs = new_list(w, count)
    for output in range(starts, starts + w[outputs]):
        w[output + 1] += w[output]
    for pair in range(unsorted, unsorted + count):
        w[pairs + 1 + w[starts + (w[pair] >> 32)]] = w[pair]
        w[starts + (w[pair] >> 32)] += 1
    w[pairs], w[product + OUTPUTS], w[product + PAIRS] = count, outputs, pairs


def cell_of_pair(pair: int, factor: int) -> int:
    return (pair if factor else pair >> 16) & LOW


def add_operands(w: Words, product: int) -> None:
    """The places of a call that multiplies."""
    step, c = w[product + STEP], w[product + C]
    add_scalars(w, w[step + ONE], 2 * w[step + STEP_ITEMSIZE])
    add_place(w, w[c + SLOT], w[c + START])
    add_place(w, ARENA_SLOT, 0)
    for factor in range(product + A, product + C):
        add_place(w, w[w[factor] + SLOT], w[w[factor] + START])
