"""Tensors as lists of cells on the one grid of a statement.

A cell's key has some bits for its segment along each index, so a mask projects it on some of them.
"""

from tilewise.compute.cpu.quick.words import (
    ARENA_SLOT,
    CUTS,
    INDICES,
    MASKS,
    MOST_BYTES,
    MOST_CELLS,
    SCRATCH,
    SHIFTS,
    Declined,
    Words,
    find,
    new_list,
    new_numbering,
    number,
    push,
    take,
    zeros,
)

# A tensor. Its cells are numbered by their keys.
SLOT, START, NBYTES, ITEMSIZE, OWN_INDICES, MASK, KEYS, ROWS, _TENSOR = range(9)
# A cell's row: its offset in elements, and then its stride along every index of the statement.
OFFSET, STRIDES = 0, 1
# A leaf of a recipe.
_LEAF_SLOT, _LEAF_ITEMSIZE, LEAF_INDICES, LEAF_IS_SPARSE = range(4)


def new_tensor(w: Words, slot: int, itemsize: int, indices: int, keys: int) -> int:
    """With a row of zeros for each key of a numbering."""
    if w[keys] > MOST_CELLS or not w[keys]:
        raise Declined
    tensor = zeros(w, _TENSOR)
    w[tensor + SLOT], w[tensor + ITEMSIZE] = slot, itemsize
    w[tensor + OWN_INDICES], w[tensor + MASK] = indices, mask_of(w, indices)
    w[tensor + KEYS], w[tensor + ROWS] = keys, zeros(w, w[keys] * (STRIDES + w[INDICES]))
    return tensor


def row_of(w: Words, tensor: int, cell: int) -> int:
    return int(w[tensor + ROWS] + cell * (STRIDES + w[INDICES]))


def row_at(w: Words, tensor: int, key: int) -> int:
    """That of the tensor's cell under a key that may have further indices; 0 if it is absent."""
    cell = find(w, w[tensor + KEYS], key & w[tensor + MASK])
    return 0 if cell < 0 else row_of(w, tensor, cell)


def segment(w: Words, key: int, index: int) -> int:
    return int((key & w[w[MASKS] + index]) >> w[w[SHIFTS] + index])


def extent(w: Words, key: int, index: int) -> int:
    cut = w[w[CUTS] + index] + 1 + segment(w, key, index)
    return int(w[cut + 1] - w[cut])


def is_long(w: Words, index: int) -> int:
    """Whether some segment has several elements."""
    cuts = w[w[CUTS] + index]
    return int(w[cuts + w[cuts]] >= w[cuts])


def volume(w: Words, key: int, indices: int) -> int:
    size = 1
    for n in range(indices + 1, indices + 1 + w[indices]):
        size *= extent(w, key, w[n])
        if size > w[MOST_BYTES]:
            raise Declined
    return size


def mask_of(w: Words, indices: int) -> int:
    mask = 0
    for n in range(indices + 1, indices + 1 + w[indices]):
        mask |= w[w[MASKS] + w[n]]
    return mask


def lay_out(w: Words, row: int, key: int, indices: int, stride: int) -> int:
    """Give some indices row-major strides, the last one ``stride``; returns the stride of all."""
    for n in range(w[indices]):
        index = w[indices + w[indices] - n]
        w[row + STRIDES + index] = stride
        stride *= extent(w, key, index)
    return stride


def packed(w: Words, keys: int, indices: int, itemsize: int) -> int:
    """A tensor in scratch with row-major cells, end to end."""
    tensor, elements = new_tensor(w, ARENA_SLOT, itemsize, indices, keys), 0
    for cell in range(w[keys]):
        row = row_of(w, tensor, cell)
        w[row + OFFSET] = elements
        elements += volume(w, w[keys + 1 + cell], indices)
        lay_out(w, row, w[keys + 1 + cell], indices, 1)
    give_scratch(w, tensor, elements)
    return tensor


def give_scratch(w: Words, tensor: int, elements: int) -> None:
    w[tensor + START], w[tensor + NBYTES] = w[SCRATCH], elements * w[tensor + ITEMSIZE]
    w[SCRATCH] += (w[tensor + NBYTES] + 63) & -64


def whole_grid(w: Words, indices: int) -> int:
    count = 1
    for n in range(indices + 1, indices + 1 + w[indices]):
        count *= w[w[w[CUTS] + w[n]]] - 1
        if count > MOST_CELLS:
            raise Declined
    keys = new_numbering(w, count)
    for cell in range(count):
        key, rest = 0, cell
        for n in range(w[indices]):
            index = w[indices + w[indices] - n]
            segments = w[w[w[CUTS] + index]] - 1
            key |= rest % segments << w[w[SHIFTS] + index]
            rest //= segments
        number(w, keys, key)
    return keys


def refine_grid(w: Words, leaf: int, table: int) -> int:
    """Cut the grid wherever a layout's table is cut; returns the position after that table."""
    rank, boxes, indices = w[table], w[table + 1], w[leaf + LEAF_INDICES]
    if boxes != 1 and not (boxes and w[leaf + LEAF_IS_SPARSE]):
        raise Declined
    own = table + 2
    for axis in range(rank):
        place = w[CUTS] + w[indices + 1 + axis]
        w[place] = _merged(w, w[place], own) if w[place] else own
        own += 1 + w[own]
    return int(own + boxes * (2 * rank + 1))


def _merged(w: Words, one: int, other: int) -> int:
    if w[one + w[one]] != w[other + w[other]]:
        raise Declined  # the general planner says which extents differ
    cuts, n, m = new_list(w, w[one] + w[other]), 1, 1
    while n <= w[one]:
        cut = min(w[one + n], w[other + m])
        push(w, cuts, cut)
        n, m = n + (w[one + n] == cut), m + (w[other + m] == cut)
    return cuts


def split_short_segments(w: Words, index: int) -> None:
    """Cut an index into single elements if most of its segments are, as along an operator's bond.

    Its few longer ones would keep all blocks from being matrices.
    """
    cuts = w[w[CUTS] + index]
    elements = w[cuts + w[cuts]]
    if is_long(w, index) and 2 * elements <= 3 * (w[cuts] - 1):
        cuts = new_list(w, elements + 1)
        for cut in range(elements + 1):
            push(w, cuts, cut)
        w[w[CUTS] + index] = cuts


def number_grid(w: Words) -> None:
    """Earlier indices get higher bits, so sorted keys of the result are in row-major order."""
    shift = 0
    for n in range(w[INDICES]):
        index, bits = w[INDICES] - 1 - n, 0
        while 1 << bits < w[w[w[CUTS] + index]] - 1:
            bits += 1
        if shift + bits > 60:
            raise Declined
        w[w[SHIFTS] + index], w[w[MASKS] + index] = shift, (1 << bits) - 1 << shift
        shift += bits


def leaf_tensor(w: Words, leaf: int, table: int) -> int:
    """An operand's boxes, cut into the cells of the grid."""
    rank, boxes, indices = w[table], w[table + 1], w[leaf + LEAF_INDICES]
    places, coords = take(w, rank), table + 2
    for axis in range(rank):
        w[places + axis] = _positions(w, coords, w[w[CUTS] + w[indices + 1 + axis]])
        coords += 1 + w[coords]
    offsets, count = coords + boxes * rank, 0
    for box in range(boxes):
        count += _cells_in(w, places, coords + box * rank, rank)
    if count > MOST_CELLS:
        raise Declined
    keys = new_numbering(w, count)
    w[keys] = count
    tensor = new_tensor(w, w[leaf + _LEAF_SLOT], w[leaf + _LEAF_ITEMSIZE], indices, keys)
    w[keys] = 0
    for box in range(boxes):
        for cell in range(_cells_in(w, places, coords + box * rank, rank)):
            row, key, rest = row_of(w, tensor, w[keys]), 0, cell
            w[row + OFFSET] = w[offsets + box]
            for n in range(rank):
                axis = rank - 1 - n
                index, place = (
                    w[indices + 1 + axis],
                    w[places + axis] + w[coords + box * rank + axis],
                )
                first, span, stride = (
                    w[place],
                    w[place + 1] - w[place],
                    w[offsets + boxes + box * rank + axis],
                )
                within = rest % span if rest else 0
                rest = rest // span if rest else 0
                cut = w[w[CUTS] + index] + 1 + first
                w[row + OFFSET] += (w[cut + within] - w[cut]) * stride
                w[row + STRIDES + index] = stride
                key |= first + within << w[w[SHIFTS] + index]
            number(w, keys, key)
    return tensor


def _positions(w: Words, cuts: int, grid: int) -> int:
    """Of each of these cuts among those of the grid."""
    positions, found = take(w, w[cuts]), 0
    for n in range(w[cuts]):
        while w[grid + 1 + found] != w[cuts + 1 + n]:
            found += 1
        w[positions + n] = found
    return positions


def _cells_in(w: Words, places: int, coords: int, rank: int) -> int:
    count = 1
    for axis in range(rank):
        place = w[places + axis] + w[coords + axis]
        count = min(count * (w[place + 1] - w[place]), MOST_CELLS + 1)
    return count
