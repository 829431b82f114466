"""The loops over boxes and lines, compiled, since each layout may be seen only once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.host_kernel import HostKernel

# The columns of a table of boxes. Then come a box's extents, and then its strides in the array.
FIRST, OFFSET, SECTOR, ROW, COLUMN, EXTENTS = range(6)
# Those of a table of lines: its sector, where it starts in that, and then its coordinates.
MEMBER, START, COORDS = range(3)
_LONG_RUN = 8
_MIXER = 0x2545F4914F6CDD1D


class Mesh(NamedTuple):
    """The cuts of all axes, end to end, and where those of each axis begin."""

    cuts: NDArray[np.int64]
    firsts: NDArray[np.int64]


class Lines(NamedTuple):
    """The rows, or the columns, of a matrix."""

    first_axis: int
    rank: int
    entries: int
    table: NDArray[np.int64]
    sectors: NDArray[np.int64]  # for each, its elements and its lines


class Charging(NamedTuple):
    parts: int  # of a charge; none without a rule
    rule: NDArray[np.int64]  # the modulus of each part, the total, and the sign of each axis
    segments: NDArray[np.int64]  # the charges along the axes that have a sign, end to end


def _extent(mesh: Mesh, axis: int, segment: int) -> int:
    cut = mesh.cuts[mesh.firsts[axis] + segment :]
    return cut[1] - cut[0]  # type: ignore[no-any-return]


def _compare(one: NDArray[np.int64], other: NDArray[np.int64], width: int) -> int:
    for column in range(width):
        if one[column] != other[column]:
            return -1 if one[column] < other[column] else 1
    return 0


def _sort(rows: NDArray[np.int64], count: int, width: int, order: NDArray[np.int64]) -> None:
    """A stable merge sort of the rows' numbers, which takes twice ``count`` places."""
    old, run = order[count:], 1
    for n in range(count):
        order[n] = n
    while run < count:
        i = j = middle = high = 0
        for n in range(count):
            old[n] = order[n]
        for n in range(count):
            if n == high:
                i, middle, high = n, min(n + run, count), min(n + 2 * run, count)
                j = middle
            if j == high or (
                i < middle and _compare(rows[old[i] * width :], rows[old[j] * width :], width) <= 0
            ):
                order[n], i = old[i], i + 1
            else:
                order[n], j = old[j], j + 1
        run *= 2


def _distinct(
    coords: NDArray[np.int64], lines: Lines, line_of: NDArray[np.int64], order: NDArray[np.int64]
) -> int:
    """List the distinct rows of ``coords`` as lines, in order, and count them."""
    count, rank = 0, lines.rank
    _sort(coords, lines.entries, rank, order)
    for n in range(lines.entries):
        own = coords[order[n] * rank :]
        if not n or _compare(coords[order[n - 1] * rank :], own, rank):
            for axis in range(rank):
                lines.table[count * (COORDS + rank) + COORDS + axis] = own[axis]
            count += 1
        line_of[order[n]] = count - 1
    return count


def _root(parent: NDArray[np.int64], node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


def _join(parent: NDArray[np.int64], one: int, other: int) -> None:
    """Union-find in which a parent never follows its child."""
    one, other = _root(parent, one), _root(parent, other)
    parent[max(one, other)] = min(one, other)


def _charge(lines: Lines, line: int, mesh: Mesh, of: Charging, part: int, is_row: bool) -> int:
    """One part of the charge of a row line, or of the rows that a column line may meet."""
    coords = lines.table[line * (COORDS + lines.rank) + COORDS :]
    modulus, charge, skipped = of.rule[part], 0, 0
    for axis in range(lines.first_axis + lines.rank):
        sign = of.rule[2 * of.parts + axis]
        if sign:
            if axis >= lines.first_axis:
                segment = skipped + coords[axis - lines.first_axis]
                charge += sign * of.segments[segment * of.parts + part]
            skipped += mesh.firsts[axis + 1] - mesh.firsts[axis] - 1
    charge = charge if is_row else of.rule[of.parts + part] - charge
    return charge % modulus if modulus else charge


def _place(lines: Lines, count: int, sectors: int, mesh: Mesh) -> None:
    """Lay the lines of each sector end to end."""
    for n in range(2 * sectors):
        lines.sectors[n] = 0
    for number in range(count):
        line, length = lines.table[number * (COORDS + lines.rank) :], 1
        for axis in range(lines.rank):
            length *= _extent(mesh, lines.first_axis + axis, line[COORDS + axis])
        sector = lines.sectors[2 * line[MEMBER] :]
        line[START] = sector[0]
        sector[0], sector[1] = sector[0] + length, sector[1] + 1


place_lines = HostKernel(_place)


def _describe(
    box: NDArray[np.int64], first: int, rows: Lines, i: int, columns: Lines, j: int, mesh: Mesh
) -> int:
    """Of the box where two lines meet, as if it were packed at ``first``; returns its end."""
    row, column = (
        rows.table[i * (COORDS + rows.rank) :],
        columns.table[j * (COORDS + columns.rank) :],
    )
    rank, volume = rows.rank + columns.rank, 1
    box[FIRST], box[OFFSET], box[SECTOR] = first, first, row[MEMBER]
    box[ROW], box[COLUMN] = row[START], column[START]
    for axis in range(rank - 1, -1, -1):
        segment = row[COORDS + axis] if axis < rows.rank else column[COORDS + axis - rows.rank]
        box[EXTENTS + axis], box[EXTENTS + rank + axis] = _extent(mesh, axis, segment), volume
        volume *= box[EXTENTS + axis]
    return first + volume


@HostKernel
def find_sectors(
    row_coords: NDArray[np.int64],
    column_coords: NDArray[np.int64],
    links: int,
    boxes: int,
    mesh: Mesh,
    charging: Charging,
    rows: Lines,
    columns: Lines,
    table: NDArray[np.int64],
    charges: NDArray[np.int64],
    work: NDArray[np.int64],
) -> None:
    """Fill in both sides, the charges of the sectors and the table of the boxes.

    The first ``links`` entries of the two lists of coordinates meet, and the first ``boxes`` of
    those are stored. ``work`` has ``4 + (5 + parts)·entries`` places. It returns, at its start, the
    counts of row lines, column lines and sectors, and whether each sector has one charge.
    """
    entries, parts, row_of = rows.entries + columns.entries, charging.parts, work[4:]
    column_of, label, order = row_of[rows.entries :], row_of[entries:], row_of[2 * entries :]
    renamed, unsorted = row_of[4 * entries :], row_of[5 * entries :]
    height = _distinct(row_coords, rows, row_of, order)
    width = _distinct(column_coords, columns, column_of, order)
    for node in range(height + width):
        label[node] = node
    for link in range(links):
        _join(label, row_of[link], height + column_of[link])
    count, agree = 0, True
    for node in range(height + width):
        is_first, is_row = label[node] == node, node < height
        label[node] = count if is_first else label[label[node]]
        count += is_first
        lines, line = (rows, node) if is_row else (columns, node - height)
        for part in range(parts if is_first or is_row else 0):
            charge = _charge(lines, line, mesh, charging, part, is_row)
            if is_first:
                unsorted[label[node] * parts + part] = charge
            agree = agree and unsorted[label[node] * parts + part] == charge
    _sort(unsorted, count, parts, order)
    for sector in range(count):
        renamed[order[sector]] = sector
        for part in range(parts):
            charges[sector * parts + part] = unsorted[order[sector] * parts + part]
    for line in range(height):
        rows.table[line * (COORDS + rows.rank) + MEMBER] = renamed[label[line]]
    for line in range(width):
        columns.table[line * (COORDS + columns.rank) + MEMBER] = renamed[label[height + line]]
    _place(rows, height, count, mesh)
    _place(columns, width, count, mesh)
    first, step = 0, EXTENTS + 2 * (rows.rank + columns.rank)
    for n in range(boxes):
        first = _describe(table[n * step :], first, rows, row_of[n], columns, column_of[n], mesh)
    work[0], work[1], work[2], work[3] = height, width, count, agree


@HostKernel
def fill_sectors(
    rows: Lines,
    columns: Lines,
    sectors: int,
    mesh: Mesh,
    coords: NDArray[np.int64],
    table: NDArray[np.int64],
    work: NDArray[np.int64],
) -> None:
    """List all boxes of the sectors. ``work`` has a place for each sector and each column line."""
    head, following, rank, first = work, work[sectors:], rows.rank + columns.rank, 0
    for sector in range(sectors):
        head[sector] = -1
    for j in range(columns.entries - 1, -1, -1):
        sector = columns.table[j * (COORDS + columns.rank) + MEMBER]
        following[j], head[sector] = head[sector], j
    for i in range(rows.entries):
        row = rows.table[i * (COORDS + rows.rank) :]
        j = head[row[MEMBER]]
        while j >= 0:
            for axis in range(rows.rank):
                coords[axis] = row[COORDS + axis]
            for axis in range(columns.rank):
                coords[rows.rank + axis] = columns.table[
                    j * (COORDS + columns.rank) + COORDS + axis
                ]
            first = _describe(table, first, rows, i, columns, j, mesh)
            coords, table, j = coords[rank:], table[EXTENTS + 2 * rank :], following[j]


@HostKernel
def merge_empty_slabs(
    coords: NDArray[np.int64], boxes: int, rank: int, mesh: Mesh, work: NDArray[np.int64]
) -> int:
    """Drop the cuts between slabs that hold no box, in place, and return how many went.

    Returns -1 and changes nothing if other neighbours may be equal too. ``work`` has a zero for
    each cut.
    """
    for box in range(boxes):
        own = coords[box * rank :]
        for axis in range(rank):
            mark = 1
            for other in range(rank):
                mark = (mark + (0 if other == axis else own[other])) * _MIXER
                mark ^= mark >> 29
            work[mesh.firsts[axis] + own[axis]] += 1 + (mark & 0xFFFFFFFF)
    total = mesh.firsts[rank]
    for cut in range(1, total):
        if work[cut] and work[cut] == work[cut - 1]:
            return -1
    kept = start = 0
    for axis in range(rank):
        stop, before = mesh.firsts[axis + 1], 1
        for cut in range(start, stop):
            if before or work[cut] or cut == stop - 1:
                mesh.cuts[kept], kept = mesh.cuts[cut], kept + 1
            before, work[cut] = work[cut], kept - 1 - mesh.firsts[axis]
        for box in range(boxes):
            coords[box * rank + axis] = work[start + coords[box * rank + axis]]
        start, mesh.firsts[axis + 1] = stop, kept
    return total - kept  # type: ignore[no-any-return]


@HostKernel
def swaps(permutation: NDArray[np.int64], count: int) -> int:
    """Sort a permutation by swaps, and count them."""
    made = 0
    for place in range(count):
        while permutation[place] != place:
            home = permutation[place]
            permutation[place], permutation[home] = permutation[home], home
            made += 1
    return made


def _copy_run(
    memory: NDArray[np.int32], to: int, to_step: int, at: int, at_step: int, count: int, words: int
) -> None:
    if to_step == words and at_step == words:
        for word in range(count * words):
            memory[to + word] = memory[at + word]
    elif words == 2:
        for n in range(count):
            memory[to + n * to_step] = memory[at + n * at_step]
            memory[to + n * to_step + 1] = memory[at + n * at_step + 1]
    else:
        for n in range(count):
            for word in range(words):
                memory[to + n * to_step + word] = memory[at + n * at_step + word]


@HostKernel
def copy_boxes(
    memory: NDArray[np.int32],
    boxes: NDArray[np.int64],
    matrices: NDArray[np.int64],
    count: int,
    rank: int,
    split: int,
    words: int,
    gathers: bool,
) -> None:
    """Copy between the boxes of an array and the matrices of its sectors, as ``copy_boxes.cu``.

    A matrix is three numbers, all in bytes: how far it lies from ``memory``, and its strides.
    """
    for number in range(count):
        box = boxes[number * (EXTENTS + 2 * rank) :]
        extents, strides, matrix = box[EXTENTS:], box[EXTENTS + rank :], matrices[3 * box[SECTOR] :]
        row_step, column_step = matrix[1] >> 2, matrix[2] >> 2
        corner = (matrix[0] >> 2) + box[ROW] * row_step + box[COLUMN] * column_step
        runs, length, inner = 1, 1, -1
        for axis in range(rank):
            runs *= extents[axis]
            if extents[axis] >= length or extents[axis] >= _LONG_RUN:
                length, inner = extents[axis], axis
        for run in range(runs // length):
            here, there, here_step, there_step = box[OFFSET] * words, corner, 0, 0
            rest, step = run, column_step
            for axis in range(rank - 1, -1, -1):
                step = row_step if axis == split - 1 else step
                if axis == inner:
                    here_step, there_step = strides[axis] * words, step
                elif extents[axis] > 1:
                    index, rest = rest % extents[axis], rest // extents[axis]
                    here, there = here + index * strides[axis] * words, there + index * step
                step *= extents[axis]
            if gathers:
                _copy_run(memory, there, there_step, here, here_step, length, words)
            else:
                _copy_run(memory, here, here_step, there, there_step, length, words)
