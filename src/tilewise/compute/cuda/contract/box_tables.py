"""Lays a box out in shared memory, and lists what the kernel reads. Mirrors ``box_tables.cuh``."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.box_seats import seat
from tilewise.compute.cuda.contract.box_shapes import (
    BATCH,
    COPIERS,
    STATIC_BYTES,
    Box,
    K,
    ends_run,
    is_bulk,
    round_terms,
    share_out,
)
from tilewise.compute.cuda.contract.indexing import A, B, C, divisor
from tilewise.compute.cuda.contract.route import (
    LINE,
    SECTOR,
    WIDE_BYTES,
    ceil_div,
    flags_of,
    round_up,
)
from tilewise.tables import Contraction
from tilewise.tables.elementwise import Ints

_NOWHERE = 1 << 29  # an offset beyond shared memory
_FLAG_SHIFT, _PAST_END, _OVERLAPS, _PADDING = 19, 1 << 10, 1 << 11, 1 << 12
_RUNS_AT_ONCE, _MOST_LANES = 4, 32
_NEAR = 2 * LINE  # bytes between steps that had best follow each other


class Tables(NamedTuple):
    shape: bytes  # a ``Shape``
    words: NDArray[np.uint32]  # what is copied into shared memory
    jobs: int
    shared_bytes: int
    stages: int
    sheets: int
    turns: float  # that a read of shared memory takes on average, 1 without bank conflicts


class _Index(NamedTuple):
    number: int
    group: int
    extent: int
    strides: tuple[int, ...]  # in A, B and C
    edge: int
    flag: int  # not 0 if its last box overlaps the one before

    @property
    def boxes(self) -> int:
        return ceil_div(self.extent, self.edge)

    @property
    def overlap(self) -> int:
        return self.boxes * self.edge - self.extent


class _Laid(NamedTuple):
    """One tensor's box in shared memory."""

    slot: int
    itemsize: int
    even: bool  # whether all runs of all boxes start and end on 16 bytes
    bulk: bool  # whether the copy engine moves them
    run: list[_Index]  # fastest first
    others: list[_Index]
    pitches: dict[_Index, int]  # bytes
    nbytes: int

    @property
    def length(self) -> int:
        return prod(index.edge for index in self.run)


class _Runs(NamedTuple):
    listed: Ints
    lanes: int
    together: int
    bulk: int
    last: int


def lowest(table: Contraction, slot: int) -> int:
    """The offset of a tensor's lowest element from its first."""
    dims = table.batch + table.m + table.n + table.k
    return sum(min(0, dim[1 + slot] * (dim.extent - 1)) for dim in dims)


def span(table: Contraction, slot: int) -> int:
    dims = table.batch + table.m + table.n + table.k
    return 1 + sum(abs(dim[1 + slot]) * (dim.extent - 1) for dim in dims)


def tabulate(card: Card, table: Contraction, box: Box, aligned: bool) -> Tables | None:
    """None if the box does not fit. ``aligned`` says that each tensor starts on 16 bytes."""
    indices, size, outputs = _indices(table, box), table.dtype.itemsize, prod(table.sizes[:3])
    parts_aligned = box.parts == 1 or outputs * table.out_dtype.itemsize % WIDE_BYTES == 0
    a, b = (_lay(table, indices, slot, aligned) for slot in (A, B))
    c = _lay(table, indices, C, aligned and parts_aligned)
    seats, warps, terms, turns = _seats(table, box, indices, (a, b, c))
    written, overlap = _sheet_runs(c, box.warp.writers(table.dtype))

    words, fields, end = [seats], list[int](), 4 * seats.size
    for laid, runs in ((a, _operand_runs(a)), (b, _operand_runs(b)), (c, written)):
        steps = [index.strides[laid.slot] * (index.edge - 1) for index in indices]
        below, elements = sum(min(0, step) for step in steps), span(table, laid.slot)
        runs.listed[..., 0] -= below
        if laid is not c:  # the kernel aligns a stage by the box's lowest element
            runs.listed[..., 1] += (shift := -below * size % SECTOR)
            np.split(seats, [box.warp.rows], axis=1)[laid.slot][..., 0] += shift
        elif c.bulk:
            seats[:, : box.warp.rows, 1] += (shift := -below * c.itemsize % WIDE_BYTES)
            runs.listed[..., 1] += shift
        careful = elements - (not laid.even) * (sum(map(abs, steps)) + WIDE_BYTES // size)
        fields += [end, end := end + 4 * runs.listed.size, runs.lanes, runs.together, runs.bulk]
        fields += [below - lowest(table, laid.slot), runs.last, max(careful, 0), elements]
        words.append(runs.listed)
    for listed in terms:
        fields += [end, len(listed) // round_terms(table.dtype) - 1]
        words.append(listed)
        end += 4 * listed.size
    fields += [0, 0] * (4 - len(terms))
    words.append(cuts := _cuts(table, indices))
    cuts_start, start = end, round_up(end + 4 * cuts.size, LINE)

    room, stage = card.shared_per_block - STATIC_BYTES - start, a.nbytes + b.nbytes
    stages, sheets = map(int, share_out(room, stage, c.nbytes, box.shares))
    if stages < 1:
        return None
    sheet_start = start + (0 if box.shares else stages * stage)
    zero = max(start + stages * stage, sheet_start + sheets * c.nbytes)
    boxes = prod(index.boxes for index in indices if index.group != K)
    count = prod(index.boxes for index in indices if index.group == K)
    fields += [*divisor(boxes), *divisor(ceil_div(count, box.parts)), boxes * box.parts, count]
    fields += [cuts_start, len(cuts), outputs, warps, flags_of(table), c.even, *overlap]
    fields += [start, stages, stage, a.nbytes, sheet_start, sheets, c.nbytes, box.shares, zero]
    flat = np.resize(np.concatenate([each.ravel() for each in words]), start // 4)
    shape = np.array(fields).astype(np.uint32).tobytes()
    jobs, shared_bytes = boxes * box.parts, zero + WIDE_BYTES
    return Tables(shape, flat.astype(np.uint32), jobs, shared_bytes, stages, sheets, turns)


def _indices(table: Contraction, box: Box) -> list[_Index]:
    groups = table.batch, table.m, table.n, table.k
    dims = [(group, dim) for group, dims in enumerate(groups) for dim in dims]
    # A box cuts at most two indices of a group.
    flags = iter(1 << bit for bit in range(2, 10)), iter((1, 2))
    return [
        _Index(n, group, dim.extent, dim[1:], edge, dim.extent % edge and next(flags[group == K]))
        for n, ((group, dim), edge) in enumerate(zip(dims, box.edges, strict=True))
    ]


def _run(indices: Iterable[_Index], slot: int, size: int) -> list[_Index]:
    """The indices along which a tensor's box is contiguous, in global and in shared memory."""
    run, length = list[_Index](), 1
    for index in sorted(indices, key=lambda index: index.strides[slot]):
        if index.strides[slot] == length and index.edge > 1:
            if ends_run([x.group for x in (*run, index)], length, size):
                break
            run.append(index)
            length *= index.edge
            if index.boxes > 1:
                break
    return run


def _lay(table: Contraction, indices: Sequence[_Index], slot: int, aligned: bool) -> _Laid:
    size = (table.out_dtype if slot == C else table.dtype).itemsize
    run = _run(indices, slot, size)
    steps = [index.strides[slot] for index in indices if index not in run]
    steps += [n * index.strides[slot] for index in run[-1:] for n in (index.edge, index.extent)]
    even = aligned and bool(run) and all(step * size % WIDE_BYTES == 0 for step in steps)
    others = [x for x in indices if x.edge > 1 and x.strides[slot] and x not in run]
    others.sort(key=lambda index: (-index.group, abs(index.strides[slot])))
    pitches = {index: index.strides[slot] * size for index in run}
    bulk = bool(is_bulk(table, slot, size, size * prod(index.edge for index in run), even))
    laid = _Laid(slot, size, even, bulk, run, others, pitches, 0)
    return laid._replace(nbytes=round_up((_pitch_sheet if slot == C else _pitch_stage)(laid), LINE))


def _pitch_stage(laid: _Laid) -> int:
    """Every element lies in a sector of shared memory as it does in one of global memory."""
    # No 16 bytes may be shared between two runs, whatever the box's address.
    taken = laid.length * laid.itemsize + (0 if laid.even else WIDE_BYTES - laid.itemsize)
    # A warp reads one matrix, and whole sectors of a batch would leave it few banks.
    group, unit = None, WIDE_BYTES if laid.run and laid.run[0].group == BATCH else SECTOR
    for index in laid.others:
        pitch = taken + (index.strides[laid.slot] * laid.itemsize - taken) % unit
        if index.group != group and pitch % (2 * unit) == 0:
            pitch += unit  # so that the group's lines spread over the banks
        laid.pitches[index], group = pitch, index.group
        taken += pitch * (index.edge - 1)
    return taken + 2 * SECTOR


def _pitch_sheet(laid: _Laid) -> int:
    taken, group = laid.length * laid.itemsize, None
    unit = WIDE_BYTES if laid.even or laid.bulk else laid.itemsize
    for index in laid.others:
        taken += (index.strides[C] * laid.itemsize - taken) % unit
        if index.group != group and taken % (2 * unit) == 0 and taken >= 4 * unit:
            taken += unit
        laid.pitches[index], group = taken, index.group
        taken *= index.edge
    # Lanes past the end of the last run read on, and drop what they read.
    return taken + _MOST_LANES * WIDE_BYTES


def _offsets(indices: Sequence[_Index], *steps: Sequence[int]) -> Ints:
    """For each list of steps, a row with every position's offset; the first index is fastest."""
    edges = np.array([index.edge for index in indices], np.int64)[:, None]
    digits = np.arange(edges.prod()) // (edges.cumprod(axis=0) // edges) % edges
    offsets: Ints = np.array(steps, np.int64).reshape(len(steps), -1) @ digits
    return offsets


def _flags(indices: Sequence[_Index]) -> Ints:
    """The flags under which each position belongs to an earlier box."""
    flags = np.zeros(1, np.int64)
    for index in indices:
        flags = ((np.arange(index.edge) < index.overlap)[:, None] * index.flag | flags).ravel()
    return flags


def _starts(laid: _Laid) -> tuple[Ints, Ints]:
    """Where each run starts in global and in shared memory, and its flags."""
    others = sorted(laid.others, key=lambda index: abs(index.strides[laid.slot]))
    strides, pitches = [x.strides[laid.slot] for x in others], [laid.pitches[x] for x in others]
    return _offsets(others, strides, pitches).T[:, None], _flags(others)[:, None]


def _segments(pieces: int) -> tuple[int, Ints]:
    """The lanes that take a segment of a run, and the first piece of each segment."""
    count = ceil_div(pieces, _MOST_LANES)
    lanes = ceil_div(pieces, count)
    return lanes, lanes * np.arange(count)


def _dealt_runs(
    runs: Ints, lanes: int, threads: int, at_once: int, last: int, bulk: bool = False
) -> _Runs:
    runs = runs.reshape(-1, 2)
    together = min(threads // lanes, len(runs))
    listed = np.full((round_up(len(runs), at_once * together), 2), (0, _PADDING << _FLAG_SHIFT))
    listed[: len(runs)] = runs
    return _Runs(
        listed.reshape(-1, 2, together, 2).swapaxes(1, 2),
        lanes,
        together,
        bulk * threads // 32,
        last,
    )


def _operand_runs(laid: _Laid) -> _Runs:
    last = laid.length * laid.itemsize - (WIDE_BYTES if laid.even else laid.itemsize)
    if laid.bulk:
        return _dealt_runs(_starts(laid)[0], 1, COPIERS, 2, last, bulk=True)
    return _dealt_runs(
        _starts(laid)[0], ceil_div(last, WIDE_BYTES) + 1, COPIERS, _RUNS_AT_ONCE, last
    )


def _sheet_runs(laid: _Laid, writers: int) -> tuple[_Runs, tuple[int, int]]:
    """The runs; and a flag, with the lanes that under it are an earlier box's."""
    flag = laid.run[-1].flag if laid.run else 0
    skipped = flag and laid.run[-1].overlap * laid.run[-1].strides[C]
    starts, flags = _starts(laid)
    if laid.bulk:
        starts[..., 1] |= flags << _FLAG_SHIFT
        dealt = _dealt_runs(starts, 1, writers, 2, laid.length * laid.itemsize, bulk=True)
        return dealt, (flag, skipped * laid.itemsize)
    width = WIDE_BYTES // laid.itemsize if laid.even else 1
    pieces, skipped = laid.length // width, skipped // width
    lanes, firsts = _segments(pieces)
    own = np.zeros_like(firsts)
    own[: skipped // lanes] = flag
    own[skipped // lanes] |= _OVERLAPS
    own[-1] |= _PAST_END
    runs = starts + np.outer(firsts * width, (1, laid.itemsize))
    runs[..., 1] |= (flags | own) << _FLAG_SHIFT
    at_once = _RUNS_AT_ONCE * (2 if width * laid.itemsize <= 4 else 1)
    dealt = _dealt_runs(runs, lanes, writers, at_once, pieces - 1 - int(firsts[-1]))
    return dealt, (flag, skipped % lanes)


def _seats(
    table: Contraction, box: Box, indices: Sequence[_Index], laid: Sequence[_Laid]
) -> tuple[Ints, int, list[Ints], float]:
    """The seats of all warps' matrices, the warps, the terms under each flag, and the turns."""
    groups = [[x for x in indices if x.group == group and x.edge > 1] for group in range(4)]
    batch, m, n, k = (
        _offsets(group, *([each.pitches.get(x, 0) for x in group] for each in laid))
        for group in groups
    )
    of_m, of_n, of_k, (a_turns, b_turns) = seat(m[A], n[B], k[:C], table.dtype.itemsize)
    if len(of_n) <= 4:  # a lane's second column is then left out
        of_n = np.column_stack([of_n, np.full(len(of_n), -1)]).ravel()
    height, width, matrices, _ = box.warp
    rows, columns = _dealt_lines(m[[A, C]], of_m, height), _dealt_lines(n[[B, C]], of_n, width)
    z = np.arange(round_up(batch.shape[1], matrices)).reshape(-1, 1, 1, matrices, 1)
    is_real, z = z < batch.shape[1], np.minimum(z, batch.shape[1] - 1)
    seats = np.empty((len(z), len(columns), len(rows), matrices, height + width, 2), np.int64)
    seats[..., :height, :], seats[..., height:, :] = rows[:, None], columns[:, None, None]
    seats[..., :height, 0] += batch[A][z]
    seats[..., height:, 0] += batch[B][z]
    seats[..., :height, 1] += np.where(is_real, batch[C][z], _NOWHERE)

    flags, together, terms = _flags(groups[K])[of_k], round_terms(table.dtype), []
    for raised in range(1 + sum(index.flag for index in groups[K])):
        new = k[:C, of_k[flags & raised == 0]].T
        listed = np.full((round_up(len(new), together) + together, 2), _NOWHERE)
        listed[: len(new)] = new
        terms.append(listed.reshape(-1, together // 4, 4, 2).swapaxes(1, 2).reshape(-1, 2))
    turns = (height * a_turns + width * b_turns) / (height + width)
    return seats.reshape(-1, height + width, 2), prod(seats.shape[:3]), terms, turns


def _dealt_lines(offsets: Ints, order: Ints, each: int) -> Ints:
    """Seats for warps that take ``each``. An empty one reads what the last line reads."""
    places = np.full(round_up(len(order), each), -1)
    places[: len(order)] = order
    seats: Ints = offsets.T[np.where(places < 0, order[order >= 0][-1], places)]
    seats[places < 0, 1] = _NOWHERE
    return seats.reshape(-1, each, 2)


def _cuts(table: Contraction, indices: Sequence[_Index]) -> Ints:
    """Steps go in the order of the larger operand, after those that share lines of a large one."""
    _, m, n, _ = table.sizes
    rows, size = (m, n), table.dtype.itemsize
    large = [slot for slot in (A, B) if 8 * rows[slot] > max(rows)]

    def urgency(index: _Index) -> tuple[int, float]:
        if index.group != K:  # as ``box_order`` numbers them
            return 0, index.number
        gaps = {slot: abs(index.strides[slot]) * index.edge * size for slot in large}
        if near := [rows[slot] / gap for slot, gap in gaps.items() if 0 < gap < _NEAR]:
            return 1, -max(near)
        return 2, abs(index.strides[A if m >= n else B])

    cuts, below = [], [1, 1]
    for index in sorted((index for index in indices if index.boxes > 1), key=urgency):
        summed, last = index.group == K, index.extent - index.edge
        digit = *divisor(below[summed]), *divisor(index.boxes)
        cuts.append((*digit, index.edge, last, index.flag, summed, *index.strides, 0))
        below[summed] *= index.boxes
    return np.array(cuts, np.int64)
