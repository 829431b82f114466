"""A pattern together with the place of each of its boxes in a buffer."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import (
    Ints,
    are_equal,
    offsets_of,
    row_major_strides,
    sorted_union,
    volumes,
)

# Labels an axis of extent 1 that takes no part in a statement.
UNUSED = -1
_WORD = struct.Struct("q").pack


@dataclass(frozen=True, eq=False)
class Blocks:
    """Element ``x`` of box ``n``, counted from the box's corner, is at
    ``offsets[n] + strides[n] @ x``."""

    pattern: Pattern
    offsets: Ints
    strides: Ints

    @staticmethod
    def packed(pattern: Pattern) -> "Blocks":
        """Row-major boxes, end to end."""
        extents = pattern.extents
        return Blocks(pattern, offsets_of(volumes(extents))[:-1], row_major_strides(extents))

    @staticmethod
    def of_table(table: bytes) -> "Blocks":
        words, cuts, start = np.frombuffer(table, np.int64), [], 2
        rank, boxes = words[:2].tolist()
        for _ in range(rank):
            cuts.append(words[start + 1 : (start := start + 1 + int(words[start]))])
        middle = start + boxes * rank
        pattern = Pattern(tuple(range(rank)), tuple(cuts), words[start:middle].reshape(boxes, rank))
        return Blocks(
            pattern, words[middle : middle + boxes], words[middle + boxes :].reshape(boxes, rank)
        )

    def table(self) -> bytes:
        """As 64-bit words: the rank and the number of boxes; for each axis the number of its cuts
        and those; and then the coordinates, the offsets and the strides."""
        coords = self.pattern.coords
        parts = [_WORD(coords.shape[1]), _WORD(len(coords))]
        for cuts in self.pattern.cuts:
            parts += (_WORD(len(cuts)), _as_words(cuts))
        return b"".join([*parts, *map(_as_words, (coords, self.offsets, self.strides))])

    @property
    def table_bytes(self) -> int:
        cuts = sum([1 + len(own) for own in self.pattern.cuts])
        return 8 * (2 + cuts + 2 * self.strides.size + len(self.offsets))

    def locate(self, finer: Pattern) -> "Blocks":
        """The places of the boxes of a pattern on a finer grid; offset -1 where there is none.

        Strides are zero along indices that only ``finer`` has.
        """
        if self.pattern.is_same(finer):
            return Blocks(finer, self.offsets, self.strides)
        strides = np.zeros_like(finer.coords)
        if not len(self.pattern):
            return Blocks(finer, np.full(len(finer), -1), strides)
        rows, columns = self.pattern.find(finer), finer.columns(self.pattern.indices)
        offsets = self.offsets[rows]
        for axis, (column, cuts) in enumerate(zip(columns, self.pattern.cuts, strict=True)):
            strides[:, column] = stride = self.strides[:, axis][rows]
            if not are_equal(finer.cuts[column], cuts):
                starts = finer.cuts[column][:-1]
                within = starts - cuts[cuts.searchsorted(starts, "right") - 1]
                offsets += within[finer.coords[:, column]] * stride
        return Blocks(finer, np.where(rows < 0, -1, offsets), strides)

    def cropped(self, window: Mapping[int, tuple[int, int]]) -> "Blocks":
        """The part between a start and a stop along some indices, counted from those starts."""
        if self.pattern.is_one_box:
            corner = [window[index][0] if index in window else 0 for index in self.pattern.indices]
            offsets = self.offsets + self.strides @ np.array(corner, np.int64)
            return Blocks(self.pattern.cropped(window), offsets, self.strides)
        located = self.locate(self.pattern.inside(window))
        return Blocks(located.pattern.cropped(window), located.offsets, located.strides)

    def labelled(self, labels: Sequence[int]) -> "Blocks":
        """These blocks with axis ``n`` called ``labels[n]``; a repeated label takes a diagonal."""
        if UNUSED not in labels and len(set(labels)) == len(labels):
            pattern = Pattern(tuple(labels), self.pattern.cuts, self.pattern.coords)
            return Blocks(pattern, self.offsets, self.strides)
        axes: dict[int, list[int]] = {}
        for axis, label in enumerate(labels):
            if label != UNUSED:
                axes.setdefault(label, []).append(axis)
        blocks = self
        for repeats in axes.values():
            if len(repeats) > 1:
                blocks = blocks._diagonal(repeats)
        first = [repeats[0] for repeats in axes.values()]
        cuts = tuple(blocks.pattern.cuts[axis] for axis in first)
        strides = np.zeros((len(blocks.offsets), len(axes)), np.int64)
        for column, repeats in enumerate(axes.values()):
            strides[:, column] = blocks.strides[:, repeats].sum(axis=1)
        pattern = Pattern(tuple(axes), cuts, blocks.pattern.coords[:, first])
        return Blocks(pattern, blocks.offsets, strides)

    def _diagonal(self, axes: list[int]) -> "Blocks":
        pattern = self.pattern
        cuts = sorted_union(*(pattern.cuts[axis] for axis in axes))
        lead = pattern.regrid({pattern.indices[axes[0]]: cuts})[0]
        coords, all_cuts = lead.coords.copy(), list(lead.cuts)
        for axis in axes:
            coords[:, axis], all_cuts[axis] = lead.coords[:, axes[0]], cuts
        candidates = Pattern(pattern.indices, tuple(all_cuts), coords).project(pattern.indices)[0]
        return self.locate(candidates.take(pattern.find(candidates) >= 0))


def _as_words(numbers: Ints) -> bytes:
    return numbers.astype(np.int64, copy=False).tobytes()


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


def no_box_table(shape: Sequence[int]) -> bytes:
    """That of a sparse tensor which stores nothing."""
    words = [len(shape), 0]
    for extent in shape:
        words += (2, 0, extent) if extent else (1, 0)
    return array("q", words).tobytes()


def one_box_table(shape: Sequence[int], offset: int, strides: Sequence[int]) -> bytes:
    """That of a dense tensor with elements."""
    words = [len(shape), 1]
    for extent in shape:
        words += (2, 0, extent)
    return array("q", [*words, *[0] * len(shape), offset, *strides]).tobytes()
