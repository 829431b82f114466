"""Arrays with a group of signed permutations, which store about their independent elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from tilewise.errors import InvalidError
from tilewise.ir.program import Lowered
from tilewise.ir.request import Packing, Request, Structure
from tilewise.runtime.tensor import Tensor, Value, allocate_like
from tilewise.storage.base import Storage, plain
from tilewise.storage.symmetric.check import as_group, check_sign, check_unique, keeps_rule
from tilewise.storage.symmetric.moves import all_tiles, unique_tiles
from tilewise.storage.symmetric.rearrange import Arranged, owned, rearranged, relabelled
from tilewise.structure.axis import Tiling, bounds_of, same_charges
from tilewise.structure.bundles import Arrangement, Bundle, Column
from tilewise.structure.layout import Layout, empty_layout, sparse_layout, view_of
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Group, inverse, product_of
from tilewise.structure.rule import Rule, obeying
from tilewise.structure.views import Selected, Transposed, View, window_of
from tilewise.tensors import convert
from tilewise.tensors.reductions import reduce
from tilewise.tensors.stores import through


@dataclass(frozen=True, eq=False)
class Unique(Packing):
    layout: Layout
    arrangement: Arrangement
    conserved: Rule | None
    # Inherited symmetry gives way to values that lack it; declared symmetry refuses them.
    declared: bool

    precedence = 20
    lowering: ClassVar[Callable[[Request], Lowered]]  # supplied by its own module

    @property
    def tiling(self) -> Tiling:
        return self.arrangement.tiling

    @property
    def rule(self) -> Rule | None:
        return self.conserved

    @cached_property
    def group(self) -> Group:
        factors = ((axes, x.group) for axes, x in self.arrangement.columns if x)
        return product_of(len(self.tiling), factors)

    @cached_property
    def outline(self) -> Layout:
        """Of the unique tiles that are stored, as if each were whole."""
        return self._layout_of(unique_tiles)

    def cover(self) -> Layout:
        return self._layout_of(all_tiles)

    def lower(self, request: Request) -> Lowered:
        return Unique.lowering(request)

    def _layout_of(self, tiles: Callable[[Layout, Arrangement, range], Pattern]) -> Layout:
        axes = range(len(self.tiling))
        pattern = tiles(self.layout, self.arrangement, axes).project(axes)[0]
        return sparse_layout(self.tiling, pattern, self.rule)


class Symmetric(Storage):
    kind = "symmetric"
    since = 2
    structure: Unique

    @staticmethod
    def of(values: Arranged, rule: Rule | None, declared: bool = False) -> "Symmetric | Tensor":
        """For values that have the symmetry of their bundles, and obey the rule."""
        if not values.arrangement.bundled:
            return relabelled(values.tensor, values.arrangement.tiling, rule)
        tensor, arrangement = owned(values)
        return Symmetric(_packing(tensor.layout, arrangement, rule, declared), tensor)

    @property
    def group(self) -> Group:
        return self.structure.group

    @property
    def stored_tiles(self) -> int:
        return self.structure.outline.stored_tiles

    def outline(self) -> Layout:
        return self.structure.outline

    def expanded(self) -> Tensor:
        tiling = self.structure.tiling
        whole = rearranged(arranged(self), Arrangement.of(tiling)).tensor
        return relabelled(whole, tiling, self.structure.rule)

    def part(self, chosen: tuple[Sequence[int], ...]) -> Storage | Tensor:
        runs = tuple(range(min(x), max(x) + 1) if len(x) else range(0) for x in chosen)
        bounds = zip(map(bounds_of, self.structure.tiling), runs, strict=True)
        spans = [range(own[run.start], own[run.stop]) for own, run in bounds]
        like = view_of(self._blank, runs).layout
        if all(list(x) == list(run) for x, run in zip(chosen, runs, strict=True)):
            return self._window(spans, like, like)
        whole = plain(self._window(spans, like, like))
        within = (tuple(n - run.start for n in x) for x, run in zip(chosen, runs, strict=True))
        return whole.viewed(*view_of(whole.layout, tuple(within)))

    def keeps(self, view: View) -> bool:
        return isinstance(view, Transposed)

    def viewed(self, view: View) -> Storage | Tensor:
        own = self.structure
        if isinstance(view, Transposed):
            return Symmetric(_transposed(own, view), self.tensor)
        picks = view.picks if isinstance(view, Selected) else [None]
        spans = [range(x, x + 1) if isinstance(x, int) else x for x in picks]
        if not all(isinstance(span, range) and span.step == 1 for span in spans):
            return super().viewed(view)
        whole, like = (window_of(self._blank, x).layout for x in (Selected(tuple(spans)), view))
        dropped = [n for n, pick in enumerate(picks) if isinstance(pick, int)]
        return self._window(spans, whole, like, dropped)  # type: ignore[arg-type]

    def replaced(self, view: View, part: Storage | Tensor) -> Storage | Tensor:
        assert isinstance(view, Transposed)
        back = Transposed(inverse((view.order, 1))[0])
        if isinstance(part, Tensor):
            return convert.converted(through(part, back))
        return part.viewed(back)

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage | Tensor:
        own, values = self.structure, arranged(self)._replace(tensor=copy(self.tensor))
        if values.tensor.dtype == self.dtype or not self.group.is_signed:
            return Symmetric.of(values, own.rule, own.declared)
        if values.tensor.dtype.kind == "b":  # a value and its negative are both true
            wanted = Arrangement.packing(own.tiling, self.group.unsigned())
            values = rearranged(arranged(self), wanted)
            return Symmetric.of(values._replace(tensor=copy(values.tensor)), own.rule, own.declared)
        if not _has_negatives(values.tensor):
            return copy(self.expanded())
        return Symmetric.of(values, own.rule, own.declared)

    def retiled(self, tiling: Tiling, rule: Rule | None) -> Storage | Tensor:
        """Without the tiles that are zero."""
        colours = (next(n for n, x in enumerate(tiling) if same_charges(x, own)) for own in tiling)
        target = _arrangement(tiling, self.group.keeping(tuple(colours)))
        tensor, own = rearranged(arranged(self), target)
        values = Arranged(convert.without_zeros(tensor, own.fused), own)
        return Symmetric.of(values, rule, self.structure.declared)

    def by_tiles(self, change: Callable[[Tensor], Tensor]) -> Storage | Tensor:
        """After a change that needs each unique tile whole, in one tile of a tensor."""
        own = self.structure
        columns = (
            Column(at, x and Bundle(x.axes, x.group, b"")) for at, x in own.arrangement.columns
        )
        whole = rearranged(arranged(self), Arrangement(own.tiling, tuple(columns)))
        values = whole._replace(tensor=change(whole.tensor))
        return packed(values, self.group, own.rule, own.declared)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = self.structure
        values = rearranged(arranged(self), Arrangement.packing(own.tiling, self.group))
        facts = {
            "symmetries": self.group.generators,
            "bundles": _bundle_facts(values.arrangement),
            "declared": own.declared,
        }
        blank = allocate_like(self.tensor, self._blank, self.dtype)
        return facts, {"packed": owned(values).tensor, "axes": blank}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Storage:
        if "unique" in tensors:  # format 1, which has whole tiles
            like = tensors["unique"].layout
            group = as_group(like.tiling, like.rule, (), facts["symmetric"], facts["antisymmetric"])
            check_unique(like, group)
            values = Arranged.plain(tensors["unique"])
        else:
            like = tensors["axes"].layout
            group = as_group(like.tiling, like.rule, facts["symmetries"])
            values = Arranged(tensors["packed"], _listed(like.tiling, group, facts["bundles"]))
            if values.tensor.layout.tiling != values.arrangement.fused:
                raise InvalidError("its packed values do not fit its cells")
        check_sign(values.tensor.dtype, group)
        result = packed(values, group, like.rule, bool(facts["declared"]))
        if not isinstance(result, Symmetric):
            raise InvalidError("it is marked as symmetric, but has no symmetry")
        if (
            like.rule
            and not obeying(like.rule, like.tiling, result.outline().blocks.pattern)[1].all()
        ):
            raise InvalidError("it stores tiles that its rule forbids")
        return result

    @property
    def _blank(self) -> Layout:
        return empty_layout(self.structure.tiling, self.structure.rule)

    def _window(
        self, spans: Sequence[range], whole: Layout, like: Layout, dropped: Sequence[int] = ()
    ) -> Storage | Tensor:
        """Runs of elements, with the symmetry that sends each axis to one with the same run."""
        if not all(spans):
            return allocate_like(self.tensor, empty_layout(like.tiling, like.rule), self.dtype)
        colours = tuple(spans.index(x) if len(x) > 1 else ~n for n, x in enumerate(spans))
        target = _arrangement(whole.tiling, self.group.keeping(colours))
        corner = tuple(span.start for span in spans)
        tensor, (_, columns) = rearranged(arranged(self), target, corner=corner)
        if dropped:
            extents = zip(columns, tensor.layout.shape, strict=True)
            picks = (0 if axes[0] in dropped else range(extent) for (axes, _), extent in extents)
            tensor, kept = (
                through(tensor, Selected(tuple(picks))),
                set(range(len(spans))) - {*dropped},
            )
            number = sorted(kept).index
            columns = tuple(Column(tuple(map(number, at)), x) for at, x in columns if at[0] in kept)
        return Symmetric.of(Arranged(tensor, Arrangement(like.tiling, columns)), like.rule)


def arrangement_of(structure: Structure) -> Arrangement:
    return (
        structure.arrangement if isinstance(structure, Unique) else Arrangement.of(structure.tiling)
    )


def group_of(structure: Structure) -> Group:
    return structure.group if isinstance(structure, Unique) else Group(len(structure.shape))


def arranged(value: Value) -> Arranged:
    if isinstance(value, Tensor):
        return Arranged.plain(value)
    return Arranged(value.tensor, arrangement_of(value.structure))


def packed(
    values: Arranged, group: Group, rule: Rule | None, declared: bool = False
) -> Symmetric | Tensor:
    """Values that have this symmetry; only those in unique tiles are read."""
    target = _arrangement(values.arrangement.tiling, group)
    return Symmetric.of(rearranged(values, target), rule, declared)


_arrangement = lru_cache(maxsize=256)(Arrangement.packing)


@lru_cache(maxsize=256)
def _packing(layout: Layout, arrangement: Arrangement, rule: Rule | None, declared: bool) -> Unique:
    own = Unique(layout, arrangement, rule, declared)
    is_kept = rule is None or keeps_rule(own.group, rule, own.tiling)
    return own if is_kept else Unique(layout, arrangement, None, declared)


@lru_cache(maxsize=256)
def _transposed(own: Unique, view: Transposed) -> Unique:
    rule = window_of(empty_layout(own.tiling, own.rule), view).layout.rule
    return Unique(own.layout, own.arrangement.transposed(view.order), rule, own.declared)


def _bundle_facts(arrangement: Arrangement) -> list[dict[str, Any]]:
    """They let a reader place each value without knowing how cells are chosen."""
    grids = ((axes, x.cells.pattern) for axes, x in arrangement.columns if x)
    return [
        {"axes": list(axes), "cuts": [x.tolist() for x in own.cuts], "cells": own.coords.tolist()}
        for axes, own in grids
    ]


def _listed(tiling: Tiling, group: Group, facts: Sequence[Mapping[str, Any]]) -> Arrangement:
    columns = []
    for (axes, bundle), own in zip(Arrangement.packing(tiling, group).bundled, facts, strict=True):
        assert bundle is not None
        rows = np.array(own["cells"], np.int64).reshape(-1, len(axes))
        bundle = bundle.for_tiles(rows)
        if bundle.is_complete and len(rows) != len(bundle.cells.pattern):
            longest = max(int(np.diff(cuts).max()) for cuts in own["cuts"])
            bundle = replace(bundle, edge=1 << (longest - 1).bit_length())
        columns.append(Column(axes, bundle))
    if _bundle_facts(arrangement := Arrangement.of(tiling, columns)) != facts:
        raise InvalidError("its cells are not those of its symmetry")
    return arrangement


def _has_negatives(values: Tensor) -> bool:
    """Whether the type holds the negative of each value."""
    if values.dtype.kind != "i" or 0 in values.layout.shape:
        return values.dtype.kind != "u"
    least = reduce("min", convert.identity(len(values.layout.shape)), [values])
    return bool(least > np.iinfo(values.dtype).min)
