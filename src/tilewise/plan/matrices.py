"""Blocks of any rank as stacks of matrices: where they lie if strides allow, else in scratch."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.dtypes import DType
from tilewise.plan.merge import Merged
from tilewise.plan.pair import Entries
from tilewise.structure.blocks import Blocks
from tilewise.structure.rows import Ints, offsets_of, row_major_strides, volumes
from tilewise.tables import Matrices
from tilewise.tables.build import fuse_axes

# The batch, row and column indices of one tensor, each slowest first.
Axes: TypeAlias = Sequence[tuple[int, ...]]

_VECTOR_BYTES = 16
# The vectors in the shortest row that is padded; more if all three tensors are copied.
AMPLE, TIGHT = 8, 64
_SLACK_ROWS = 3


class Gathered(NamedTuple):
    matrices: Matrices
    blocks: Blocks  # where each original block lies among them
    elements: int


def by_stride(blocks: Blocks, indices: tuple[int, ...]) -> tuple[int, ...]:
    """The indices in the order of this tensor's memory, slowest first."""
    if len(indices) < 2:
        return indices
    weights = dict(zip(blocks.pattern.indices, abs(blocks.strides).sum(0).tolist(), strict=True))
    return tuple(sorted(indices, key=lambda index: -weights[index]))


def in_place(blocks: Blocks, axes: Axes) -> Matrices | None:
    """Each block as a stack of matrices, if the indices of each group fuse."""
    # Column by column in memory, since that is how the planner and the back ends read them.
    sizes, strides = np.empty((2, 3, len(blocks.offsets)), np.int64)
    for role, group in enumerate(axes):
        if not group:
            sizes[role], strides[role] = 1, 0
            continue
        columns = blocks.pattern.columns(group)
        extents = blocks.pattern.extents[:, columns]
        fused = fuse_axes(extents, blocks.strides[:, columns])
        if fused is None:
            return None
        sizes[role], strides[role] = volumes(extents), fused
    return Matrices(blocks.offsets, sizes.T, strides.T)


def lies_by_columns(blocks: Blocks, axes: Axes) -> bool:
    """Whether the fastest of a tensor's row and column indices is a row's."""
    moving = tuple(i for i in (*axes[1], *axes[2]) if blocks.pattern.shape[i] > 1)
    return bool(moving) and by_stride(blocks, moving)[-1] in axes[1]


def gathered(
    blocks: Blocks,
    axes: Axes,
    entries: Entries,
    merged: Merged,
    dtype: DType,
    by_columns: bool,
    least: int | None,
) -> Gathered:
    """A layout of scratch in which the merged matrices are contiguous.

    Rows of at ``least`` so many vectors are padded; with None, nothing is added.
    """
    pattern, holder = blocks.pattern, merged.holder
    extents, columns = pattern.extents, [pattern.columns(group) for group in axes]
    sizes = np.empty((len(merged.entries.rows), 3), np.int64)
    sizes[holder, 0] = volumes(extents[:, columns[0]])
    sizes[:, 1] = merged.rows.size[merged.entries.rows]
    sizes[:, 2] = merged.columns.size[merged.entries.columns]

    order = [0, 2, 1] if by_columns else [0, 1, 2]
    padded = sizes[:, order]
    padded[:, 2] = _padded(padded[:, 2], dtype, least)
    strides = row_major_strides(padded)[:, order]
    offsets = offsets_of(_padded(volumes(padded), dtype, least))

    block_strides = np.empty_like(extents)
    for role, group in enumerate(columns):
        step = strides[holder, role]
        for column in reversed(group):
            block_strides[:, column], step = step, step * extents[:, column]
    corners = (
        offsets[holder]
        + merged.rows.start[entries.rows] * strides[holder, 1]
        + merged.columns.start[entries.columns] * strides[holder, 2]
    )
    matrices = Matrices(offsets[:-1], sizes, strides)
    # Kernels read a few rows past a ragged edge, and must copy a matrix if nothing lies there.
    slack = min(_SLACK_ROWS, int(padded[-1, 1])) * int(padded[-1, 2]) * (least is not None)
    return Gathered(matrices, Blocks(pattern, corners, block_strides), int(offsets[-1]) + slack)


def take(matrices: Matrices, rows: Ints) -> Matrices:
    return Matrices(*(column.take(rows, axis=0) for column in matrices))


def _padded(lengths: Ints, dtype: DType, least: int | None) -> Ints:
    """Rounded up to whole vectors, except where that would waste much."""
    if least is None:
        return lengths
    width = max(1, _VECTOR_BYTES // dtype.itemsize)
    return np.where(lengths >= least * width, -(-lengths // width) * width, lengths)
