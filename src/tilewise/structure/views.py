"""Other ways to look at an array's elements where they lie. Each is a function of its layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tilewise.structure import fusion, regroup
from tilewise.structure.axis import (
    Axis,
    Tiling,
    bounds_of,
    charges_of,
    cuts_of,
    default_tiling,
    make_tiling,
)
from tilewise.structure.blocks import UNUSED, Blocks, row_major
from tilewise.structure.layout import Layout, Window, dense_layout, interned, remembered, trimmed
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, sorted_union
from tilewise.structure.rule import Rule, checked_rule, rule_moduli, total_of
from tilewise.structure.selection import Runs

_UNIT = Axis([1])

Strides: TypeAlias = tuple[int, ...]


class View(ABC):
    """Equal views give equal layouts, so they key a cache."""

    @abstractmethod
    def of(self, parent: Layout) -> Layout:
        """The view's layout, in the parent's buffer."""

    def of_strided(self, tiling: Tiling, strides: Strides) -> tuple[Tiling, int, Strides] | None:
        """Of a dense tensor in one piece, where that is simple: tiling, offset and strides."""
        return None

    @property
    def repeats(self) -> bool:
        """Whether it reaches some element twice, so that it cannot be written."""
        return False

    @property
    def recurs(self) -> bool:
        """Whether an equal view may be made again, so that its layout is worth keeping."""
        return True

    def stored_after(self, parent: Layout, written: Layout) -> Pattern:
        """The tiles that a sparse parent needs once the view holds those of ``written``."""
        raise NotImplementedError


@dataclass(frozen=True)
class Transposed(View):
    order: tuple[int, ...]

    def of(self, parent: Layout) -> Layout:
        tiling = tuple(parent.tiling[axis] for axis in self.order)
        blocks, order, rule = parent.blocks, list(self.order), parent.rule
        cuts = tuple([blocks.pattern.cuts[axis] for axis in order])
        pattern = Pattern(blocks.pattern.indices, cuts, blocks.pattern.coords[:, order])
        moved = Blocks(pattern, blocks.offsets, blocks.strides[:, order])
        turned = rule and Rule([rule.signs[axis] for axis in order], rule.total)
        return interned(tiling, parent.sparse, moved, turned)

    def of_strided(self, tiling: Tiling, strides: Strides) -> tuple[Tiling, int, Strides]:
        return tuple([tiling[n] for n in self.order]), 0, tuple([strides[n] for n in self.order])

    def stored_after(self, parent: Layout, written: Layout) -> Pattern:
        return written.blocks.labelled(self.order).pattern.arranged(dict(enumerate(parent.shape)))


@dataclass(frozen=True)
class Broadcast(View):
    shape: tuple[int, ...]

    def of(self, parent: Layout) -> Layout:
        tiling, labels = list(default_tiling(self.shape, parent.sparse)), []
        for number, axis in enumerate(parent.tiling, len(self.shape) - len(parent.shape)):
            stays = axis.extent == self.shape[number]
            labels.append(number if stays else UNUSED)
            tiling[number] = axis if stays else tiling[number]
        return _rearranged(parent, labels, tuple(tiling))

    @property
    def repeats(self) -> bool:
        return True


@dataclass(frozen=True)
class Reshaped(View):
    """In NumPy's order. The tiles are those of ``tiling``, cut further where blocks end."""

    tiling: Tiling

    def of(self, parent: Layout) -> Layout:
        blocks = regroup.reshaped(parent.blocks, [axis.extent for axis in self.tiling])
        tiling = tuple(map(refined, self.tiling, blocks.pattern.cuts))
        return interned(tiling, parent.sparse, blocks)

    def of_strided(self, tiling: Tiling, strides: Strides) -> tuple[Tiling, int, Strides] | None:
        if strides != row_major([axis.extent for axis in tiling]):
            return None
        return self.tiling, 0, row_major([axis.extent for axis in self.tiling])


@dataclass(frozen=True)
class Unfused(View):
    """One axis, which has a tile for each tuple of the tiles of ``parts``, as those parts."""

    axis: int
    parts: Tiling

    def of(self, parent: Layout) -> Layout:
        tiling, axis = parent.tiling, self.axis
        blocks = fusion.unfused(parent.blocks, axis, tiling[axis], self.parts)
        rule = parent.rule and fusion.split_rule(parent.rule, axis, tiling[axis], self.parts)
        tiling = (*tiling[:axis], *self.parts, *tiling[axis + 1 :])
        return interned(tiling, parent.sparse, blocks, rule)


@dataclass(frozen=True, eq=False)
class Listed:
    """Element numbers in any order, all within the axis."""

    numbers: Ints


# A number drops its axis, and None adds one.
Pick: TypeAlias = int | range | Listed | None


@dataclass(frozen=True)
class Selected(View):
    """Some elements along each axis. The tiles are what is left of the parent's."""

    picks: tuple[Pick, ...]

    def of(self, parent: Layout) -> Layout:
        blocks, labels, axes = parent.blocks, [], []
        tiling = [_UNIT] * sum(not isinstance(pick, int) for pick in self.picks)
        for column, (label, runs) in enumerate(self._runs(parent.tiling)):
            blocks = runs.pick(blocks, column)
            labels.append(label)
            axes.append(runs.axis)
            if label != UNUSED:
                tiling[label] = axes[-1]
        picked = Layout(tuple(axes), parent.sparse, blocks, parent.rule)
        return _rearranged(picked, labels, tuple(tiling))

    def of_strided(self, tiling: Tiling, strides: Strides) -> tuple[Tiling, int, Strides] | None:
        axes, kept, offset = zip(tiling, strides, strict=True), [], 0
        for pick in self.picks:
            if pick is None or isinstance(pick, Listed) or not (isinstance(pick, int) or pick):
                return None
            axis, stride = next(axes)
            offset += stride * (pick if isinstance(pick, int) else pick.start)
            if isinstance(pick, range):
                own = axis if pick == range(axis.extent) else _axis_of(axis, pick)
                kept.append((own, stride * (pick.step if len(pick) > 1 else 1)))
        return tuple([axis for axis, _ in kept]), offset, tuple([stride for _, stride in kept])

    @property
    def repeats(self) -> bool:
        if self.recurs:
            return False
        lists = (pick.numbers for pick in self.picks if isinstance(pick, Listed))
        return any((np.diff(np.sort(numbers)) == 0).any() for numbers in lists)

    @property
    def recurs(self) -> bool:
        return Listed not in map(type, self.picks)

    def stored_after(self, parent: Layout, written: Layout) -> Pattern:
        old, new = parent.tiles(), written.tiles()
        replaced = np.ones(len(old), bool)
        touched = np.empty((len(new), len(parent.shape)), np.int64)
        for column, (label, runs) in enumerate(self._runs(parent.tiling)):
            replaced &= np.isin(old.coords[:, column], runs.covered)
            touched[:, column] = runs.segments[0 if label == UNUSED else new.coords[:, label]]
        coords = np.concatenate([old.coords[~replaced], touched])
        return Pattern(old.indices, old.cuts, coords).project(old.indices)[0]

    def narrowed(self, tiling: Tiling) -> tuple[tuple[Sequence[int], ...], "Selected"]:
        """The tiles that the view reaches into along each axis, and the view of just those."""
        chosen, picks, axes = [], [], self._runs(tiling)
        for pick in self.picks:
            if pick is not None:
                runs = next(axes)[1]
                tiles = (
                    range(runs.tiles.min(), runs.tiles.max() + 1) if len(runs.tiles) else range(0)
                )
                chosen.append(tiles)
                pick = _shifted(pick, -int(bounds_of(runs.source)[tiles.start]))
            picks.append(pick)
        return tuple(chosen), Selected(tuple(picks))

    def _runs(self, tiling: Tiling) -> Iterator[tuple[int, Runs]]:
        """For each of the parent's axes, the view's axis that it becomes, and its elements."""
        axes, label = iter(tiling), 0
        for pick in self.picks:
            if isinstance(pick, int):
                yield UNUSED, Runs.of_range(next(axes), range(pick, pick + 1))
                continue
            if isinstance(pick, range):
                yield label, Runs.of_range(next(axes), pick)
            elif pick is not None:
                yield label, Runs.of_list(next(axes), pick.numbers)
            label += 1


def window_of(parent: Layout, view: View) -> Window:
    """The view's layout within the part of the parent's buffer that it reaches."""
    return remembered(_make_window, parent, view) if view.recurs else _make_window(parent, view)


def _make_window(parent: Layout, view: View) -> Window:
    if (box := parent.strided) and (found := view.of_strided(parent.tiling, box[1])):
        tiling, offset, strides = found
        reaches = [(axis.extent - 1) * stride for axis, stride in zip(tiling, strides, strict=True)]
        back = sum([reach for reach in reaches if reach < 0])
        length = 1 + sum(map(abs, reaches))
        return Window(dense_layout(tiling, -back, strides), box[0] + offset + back, length)
    if type(view) is Transposed and vars(parent).get("is_canonical"):  # it reaches all of it
        return Window(view.of(parent), 0, parent.elements)
    return trimmed(view.of(parent))


@lru_cache(maxsize=1024)
def _axis_of(axis: Axis, pick: range) -> Axis:
    if len(axis) == 1 and not (axis.spaces or axis.group):
        return make_tiling(len(pick), [len(pick)])[0]
    return Runs.of_range(axis, pick).axis


def refined(axis: Axis, cuts: Ints) -> Axis:
    """``axis``, with further tile bounds at those of ``cuts`` that it lacks."""
    merged = sorted_union(cuts_of(axis), cuts)
    return axis if len(merged) == len(cuts_of(axis)) else Axis(np.diff(merged))


def _rearranged(parent: Layout, labels: Sequence[int], tiling: Tiling) -> Layout:
    blocks = regroup.arranged(parent.blocks, labels, [axis.extent for axis in tiling])
    return interned(tiling, parent.sparse, blocks, _rule_of(parent, labels, tiling))


def _rule_of(parent: Layout, labels: Sequence[int], tiling: Tiling) -> Rule | None:
    """The charge of an axis that goes, which has one element, moves into the total."""
    if parent.rule is None:
        return None
    signs, total = [0] * len(tiling), total_of(parent.rule, rule_moduli(parent.rule, parent.tiling))
    for sign, label, axis in zip(parent.rule.signs, labels, parent.tiling, strict=True):
        if label != UNUSED:
            signs[label] = sign
        elif sign:
            total -= sign * charges_of(axis)[np.argmax(axis.sizes)]
    return checked_rule(Rule(signs, total.tolist()), tiling) if any(signs) else None


def _shifted(pick: int | range | Listed, shift: int) -> int | range | Listed:
    if isinstance(pick, range):
        return range(pick.start + shift, pick.stop + shift, pick.step)
    return Listed(pick.numbers + shift) if isinstance(pick, Listed) else pick + shift
