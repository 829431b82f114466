"""Turns one contraction of stored operands into tables."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import is_half
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.nodes import Operand, Product
from tilewise.plan import matrices
from tilewise.plan.merge import Merged, best_merge
from tilewise.plan.pair import Entries, Pairs, list_pairs
from tilewise.plan.steps import LARGE_BYTES, Schedule, Step
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.products import Groups, number_segments
from tilewise.structure.rows import Ints, is_rising, offsets_of, volumes
from tilewise.tables import Dim, GroupedContraction, Instruction, Matrices, Placement
from tilewise.tables.build import make_contraction, make_map
from tilewise.tables.contract import Span
from tilewise.tables.program import copy_program


class Multiplication(NamedTuple):
    """``out (+)= α·a·b``, on the pattern of ``product``."""

    product: Product
    a: Operand
    b: Operand
    out: Operand
    conj: tuple[bool, bool]
    alpha: Coefficient
    accumulate: bool


class _Grid(NamedTuple):
    """The blocks of A, B and C that take part, on one grid."""

    blocks: Sequence[Blocks]
    entries: Sequence[Entries]
    sizes: Sequence[Ints]  # of the row, column and inner segments


_Numbered: TypeAlias = tuple[Sequence[Entries], Sequence[Ints]]  # the last two fields of a grid


def schedule_product(job: Multiplication, schedule: Schedule) -> None:
    node = job.product
    if not len(node.pattern):
        return
    groups = Groups.of(tuple(job.a.shape), tuple(job.b.shape), node.summed)
    screened = [] if node.pairs is None else [node.pairs]
    cuts = common_cuts([job.a.pattern, job.b.pattern, job.out.pattern, node.pattern, *screened])
    patterns = [p.regrid(cuts)[0] for p in (job.a.pattern, job.b.pattern, node.pattern)]
    survivors = None if node.pairs is None else node.pairs.regrid(cuts)[0]
    if survivors is not None:
        patterns[:2] = (survivors.project(pattern.indices)[0] for pattern in patterns[:2])
    numbered = None
    if any(len(pattern) > 1 for pattern in patterns):
        numbered = _number(patterns, groups)
        if survivors is None:
            patterns, numbered = _without_idle_blocks(patterns, numbered)
    blocks = [t.blocks.locate(p) for t, p in zip((job.a, job.b, job.out), patterns, strict=True)]
    if numbered is None or all(len(pattern) == 1 for pattern in patterns):
        schedule.steps.append(_single(job, (job.a, job.b, job.out), _dims(blocks, groups), blocks))
    else:
        _schedule_grouped(job, _Grid(blocks, *numbered), groups, survivors, schedule)


def _axes(groups: Groups) -> list[matrices.Axes]:
    batch, m, n, k = groups
    return [(batch, m, k), (batch, k, n), (batch, m, n)]


def _number(patterns: Sequence[Pattern], groups: Groups) -> _Numbered:
    a, b, c = patterns
    rows, (a_row, c_row) = number_segments([a, c], groups.batch + groups.m)
    columns, (b_column, c_column) = number_segments([b, c], groups.batch + groups.n)
    inner, (a_inner, b_inner) = number_segments([a, b], groups.batch + groups.k)
    entries = [Entries(a_row, a_inner), Entries(b_inner, b_column), Entries(c_row, c_column)]
    return entries, [volumes(s.extents[:, len(groups.batch) :]) for s in (rows, columns, inner)]


def _without_idle_blocks(
    patterns: list[Pattern], numbered: _Numbered
) -> tuple[list[Pattern], _Numbered]:
    (a, b, c), sizes = numbered

    def among(segments: Ints, others: Ints) -> NDArray[np.bool_]:
        return np.bincount(others, minlength=segments.max() + 1)[segments] > 0

    a_useful = among(a.rows, c.rows) & among(a.columns, b.rows)
    b_useful = among(b.columns, c.columns) & among(b.rows, a.columns[a_useful])
    a_useful &= among(a.columns, b.rows[b_useful])
    if a_useful.all() and b_useful.all():
        return patterns, numbered
    # C has every row and column that is left, and A every inner segment.
    used = [np.bincount(kept) > 0 for kept in (c.rows, c.columns, a.columns[a_useful])]
    row, column, inner = (np.cumsum(flags) - 1 for flags in used)
    entries = [
        Entries(row[a.rows[a_useful]], inner[a.columns[a_useful]]),
        Entries(inner[b.rows[b_useful]], column[b.columns[b_useful]]),
        Entries(row[c.rows], column[c.columns]),
    ]
    sizes = [size[np.flatnonzero(flags)] for size, flags in zip(sizes, used, strict=True)]
    return [patterns[0].take(a_useful), patterns[1].take(b_useful), patterns[2]], (entries, sizes)


def _dims(blocks: Sequence[Blocks], groups: Groups) -> list[list[Dim]]:
    extents: dict[int, int] = {}
    strides = []
    for tensor in blocks:
        extents.update(zip(tensor.pattern.indices, tensor.pattern.extents[0].tolist(), strict=True))
        strides.append(dict(zip(tensor.pattern.indices, tensor.strides[0].tolist(), strict=True)))
    return [[Dim(extents[i], *(s.get(i, 0) for s in strides)) for i in group] for group in groups]


def _single(
    job: Multiplication,
    tensors: Sequence[Operand],
    dims: Sequence[Sequence[Dim]],
    places: Sequence[Blocks | Matrices],
) -> Step:
    a, b, c = (int(place.offsets[0]) for place in places)
    table = make_contraction(
        job.a.dtype,
        dims,
        (a, b, c),
        conj_a=job.conj[0],
        conj_b=job.conj[1],
        accumulate=job.accumulate and tensors[2] is job.out,
        rounds=is_half(job.out.dtype),
    )
    return Step(table, tensors[2], (tensors[0], tensors[1]), (job.alpha,))


def _schedule_grouped(
    job: Multiplication, grid: _Grid, groups: Groups, survivors: Pattern | None, schedule: Schedule
) -> None:
    groups, direct = _best_orders(grid.blocks, groups)
    elements = [tensor.pattern.elements for tensor in grid.blocks]
    merged, direct = best_merge(
        grid.entries, grid.sizes, elements, direct, allowed=survivors is None
    )
    tensors, stacks = [job.a, job.b, job.out], []
    spans: list[Span | None] = [None, None]
    by_columns, is_tight = _orientations(grid.blocks, elements, groups, direct), not any(direct)
    for role, axes in enumerate(_axes(groups)):
        if (found := direct[role]) is not None:
            order = merged[role].holder
            stacks.append(found if is_rising(order) else matrices.take(found, np.argsort(order)))
            continue
        tensor, blocks = tensors[role], grid.blocks[role]
        where = blocks, axes, grid.entries[role], merged[role], tensor.dtype, by_columns[role]
        copy = matrices.gathered(*where, matrices.TIGHT if is_tight else matrices.AMPLE)
        # Three copies are too many, unless one fits into the result before that is written.
        is_large = sum(elements) * tensor.dtype.itemsize >= LARGE_BYTES
        if is_tight and is_large and role < 2 and elements[role] <= elements[2] < copy.elements:
            copy = matrices.gathered(*where, None)
        tensors[role] = schedule.scratch(tensor.dtype, copy.blocks, copy.elements)
        stacks.append(copy.matrices)
        if role < 2:
            spans[role] = (0, copy.elements - 1)
            schedule.steps.append(_copy(tensors[role], copy.blocks, tensor, blocks, add=False))

    if survivors is None:
        pairs = list_pairs(*(tensor.entries for tensor in merged))
    else:
        pairs = _listed_pairs(survivors, grid, merged)
    schedule.steps.append(_multiply_stacks(job, tensors, stacks, pairs, (spans[0], spans[1])))
    if (result := tensors[2]) is not job.out:
        schedule.steps.append(_copy(job.out, grid.blocks[2], result, result.blocks, job.accumulate))


def _orientations(
    blocks: Sequence[Blocks],
    sizes: Sequence[int],
    groups: Groups,
    direct: Sequence[Matrices | None],
) -> list[bool]:
    """Whether the copy of each tensor would lie column by column.

    A tensor keeps its fastest index, so that its copy streams. But vector kernels need one operand
    to lie as C does, and make a second copy if it does not; so it is turned at once if the two
    copies would take more room than the operands and the result.
    """
    by_columns = list(map(matrices.lies_by_columns, blocks, _axes(groups)))
    follower = int(not by_columns[2])
    if sizes[follower] > sum(size for size, found in zip(sizes, direct, strict=True) if found):
        by_columns[follower] = by_columns[2]
    return by_columns


def _best_orders(blocks: Sequence[Blocks], groups: Groups) -> tuple[Groups, list[Matrices | None]]:
    """The order within each group of indices that leaves the most elements where they are."""
    sharers = (blocks, (blocks[0], blocks[2]), (blocks[1], blocks[2]), (blocks[0], blocks[1]))
    orders = [
        dict.fromkeys(matrices.by_stride(tensor, group) for tensor in tensors)
        for group, tensors in zip(groups, sharers, strict=True)
    ]
    options = [
        (choice, list(map(matrices.in_place, blocks, _axes(choice))))
        for choice in itertools.starmap(Groups, itertools.product(*orders))
    ]
    if len(options) == 1:
        return options[0]
    return max(options, key=lambda option: sum(m.elements for m in option[1] if m is not None))


def _listed_pairs(pairs: Pattern, grid: _Grid, tensors: Sequence[Merged]) -> Pairs:
    a, b, c = (t.holder[b.pattern.find(pairs)] for t, b in zip(tensors, grid.blocks, strict=True))
    order = np.lexsort((a, c))
    return Pairs(offsets_of(np.bincount(c)), a[order].astype(np.int32), b[order].astype(np.int32))


def _multiply_stacks(
    job: Multiplication,
    tensors: Sequence[Operand],
    stacks: Sequence[Matrices],
    pairs: Pairs,
    spans: tuple[Span | None, Span | None],
) -> Step:
    a, pair_a = _used(stacks[0], pairs.a)
    b, pair_b = _used(stacks[1], pairs.b)
    c = stacks[2]
    if len(pair_a) == 1:
        (batch, m, k), n = a.extents[0].tolist(), int(b.extents[0, 2])
        sa, sb, sc = (stack.strides[0].tolist() for stack in (a, b, c))
        dims = [
            [Dim(batch, sa[0], sb[0], sc[0])],
            [Dim(m, sa[1], 0, sc[1])],
            [Dim(n, 0, sb[2], sc[2])],
            [Dim(k, sa[2], sb[1], 0)],
        ]
        return _single(job, tensors, dims, (a, b, c))
    accumulate = job.accumulate and tensors[2] is job.out
    gathered = sum(
        stack.elements * tensor.dtype.itemsize
        for stack, tensor, own in zip(stacks, tensors, (job.a, job.b, job.out), strict=True)
        if tensor is not own
    )
    table = GroupedContraction(
        job.a.dtype, *job.conj, accumulate, a, b, c, pairs.first, pair_a, pair_b, gathered, spans
    )
    return Step(table, tensors[2], (tensors[0], tensors[1]), (job.alpha,))


def _used(stacks: Matrices, chosen: NDArray[np.int32]) -> tuple[Matrices, NDArray[np.int32]]:
    used = np.zeros(len(stacks.offsets), bool)
    used[chosen] = True
    if used.all():
        return stacks, chosen
    return matrices.take(stacks, np.flatnonzero(used)), np.cumsum(used, dtype=np.int32)[chosen] - 1


def _copy(out: Operand, to: Blocks, source: Operand, origin: Blocks, add: bool) -> Step:
    target, given = Placement(to.offsets, to.strides), Placement(origin.offsets, origin.strides)
    program, extents = copy_program(out.dtype, out.dtype), to.pattern.extents
    if not add:
        return Step(make_map(program, extents, target, [given]), out, (source,))
    program += (Instruction("input", out.dtype, (1,)), Instruction("add", out.dtype, (0, 1)))
    return Step(make_map(program, extents, target, [target, given]), out, (out, source))
