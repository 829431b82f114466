"""The shapes of the elements of every part of a statement, checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilewise.arrays.nested.shapes import EXTENTS, Shapes, as_tiles, points
from tilewise.arrays.trees import LINEAR, Tree
from tilewise.errors import InvalidError
from tilewise.notation.form import Names
from tilewise.structure.axis import Axis
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, sparse_layout
from tilewise.structure.pattern import Pattern, common_cuts, union

_FOLDS = ("prod", "min", "max")


class Given(NamedTuple):
    """What a statement's plan knows of an operand."""

    slot: int | None  # None for a mask that the plan brings itself
    shape: tuple[int, ...]
    layout: Layout | None  # None if it has some other special storage
    shapes: Shapes | None = None


@dataclass(frozen=True)
class Inference:
    names: Names
    extents: Mapping[int, int]  # of the indices that have only one
    inner: Mapping[int, Axis]  # the indices along which elements have extents of their own

    def visit(self, tree: Tree) -> tuple[Tree, Pattern]:
        """The tree, made zero on all tiles but those of its elements; and their shapes."""
        if tree.kind == "operand":
            return tree, self._without(self._operand(tree), tree.summed)
        visited = [self.visit(part) for part in tree.parts]
        tree, parts = tree.with_parts(part for part, _ in visited), [found for _, found in visited]
        inner = self.inner.keys() & tree.carried
        if tree.kind in (*LINEAR, "dot"):
            factors = [part for part in tree.parts if part.kind != "inverse"]
            if inner <= {index for factor in factors for index in factor.free}:
                return tree, self._product(tree, parts)
            whole = replace(tree, summed=())
            found = self._product(whole, parts)
            masked = self.masked(whole, found)
            total = Tree("total", (masked,), tree.summed) if tree.summed else masked
            return total, self._without(found, tree.summed)
        if tree.kind in _FOLDS:
            self._check_fold(tree)
            return tree, self._without(parts[0], tree.summed)
        if not inner and tree.kind in ("inverse", "function"):
            return tree, Pattern.full(self.shape(tree.free))
        if tree.kind not in ("sum", "function"):
            return tree, parts[0] if parts else Pattern.full({})
        found = self._sum(tree, parts)
        spills = tree.kind == "function" or any(inner - set(part.free) for part in tree.parts)
        return self.masked(tree, found) if spills else tree, found

    def shape(self, indices: Iterable[int]) -> dict[int, int]:
        return {i: EXTENTS if i in self.inner else self.extents[i] for i in indices}

    def masked(self, tree: Tree, shapes: Pattern) -> Tree:
        tiles = as_tiles(shapes, self.inner)
        own = zip(tiles.indices, tiles.cuts, strict=True)
        tiling = tuple(self.inner[i] if i in self.inner else Axis(np.diff(c)) for i, c in own)
        mask = Given(None, (), sparse_layout(tiling, tiles))
        return Tree("mask", (tree, Tree("operand", labels=tiles.indices, value=mask)))

    def _operand(self, leaf: Tree) -> Pattern:
        _, shape, layout, shapes = leaf.value
        outer, inner = leaf.labels[: len(shape)], leaf.labels[len(shape) :]
        stored = layout.blocks.pattern if layout else Pattern.full(dict(enumerate(shape)))
        # Spare numbers keep the inner axes apart until their extents have been compared.
        spare = range(len(self.names), len(self.names) + len(inner))
        found = _labelled(shapes.pattern if shapes else stored, (*outer, *spare))
        first = {label: spare[inner.index(label)] for label in inner if label in self.inner}
        for label, own in zip(inner, spare, strict=True):
            both = found.starts[:, found.columns([first.get(label, own), own])]
            if (differ := np.flatnonzero(both[:, 0] != both[:, 1])).size:
                raise self._misfit(label, both[differ[0]], self._place(found, differ[0]))
        kept = {
            index: index for index in found.indices if index in outer and index not in self.inner
        }
        kept |= {own: label for label, own in first.items()}
        found = _labelled(found.project(kept)[0], tuple(kept.values()))
        self._check_single(found)
        for index in dict.fromkeys(leaf.carried):
            if index in self.inner and index not in found.indices:
                found = found.join(points(np.array([[self.extents[index]]]), {index: EXTENTS}))[0]
        return found.arranged(self.shape(leaf.carried))

    def _product(self, tree: Tree, parts: Sequence[Pattern]) -> Pattern:
        factors = sorted(zip(tree.parts, parts, strict=True), key=lambda f: f[0].kind == "inverse")
        found = Pattern.full({})
        for position, (part, shapes) in enumerate(factors):
            if part.kind == "inverse" and self.inner.keys() & found.indices:
                self._check_present(found, shapes, "the divisor has no element")
            found = self._joined(found, shapes)
            later = {index for other, _ in factors[position + 1 :] for index in other.free}
            found = self._without(found, [i for i in tree.summed if i not in later])
        return found

    def _sum(self, tree: Tree, parts: Sequence[Pattern]) -> Pattern:
        """A term that lacks an inner index is broadcast to the extent that the others give it."""
        outer = [index for index in tree.free if index not in self.inner]
        each = []
        for index in (index for index in tree.free if index in self.inner):
            shape = self.shape([*outer, index])
            terms = [part for part in parts if index in part.indices]
            each.append(
                union([t.project(i for i in t.indices if i in shape)[0] for t in terms], shape)
            )
            self._check_single(each[-1])
        if not each:
            return union(parts, self.shape(outer))
        found = reduce(self._joined, each)
        for part in each:
            self._check_present(part, found, "no term gives every inner index an extent")
        return found.coarsened()

    def _joined(self, left: Pattern, right: Pattern) -> Pattern:
        joined = left.join(right)[0]
        shared = [index for index in left.indices if index in self.inner and index in right.indices]
        if shared:
            apart = {index: len(self.names) + index for index in shared}
            pairs = left.join(_labelled(right, [apart.get(i, i) for i in right.indices]))[0]
            mine, theirs = (pairs.starts[:, pairs.columns(i)] for i in (apart, apart.values()))
            for row, n in np.argwhere(mine != theirs)[:1]:
                raise self._misfit(
                    shared[n], (mine[row, n], theirs[row, n]), self._place(pairs, row)
                )
        return joined

    def _without(self, found: Pattern, summed: Sequence[int]) -> Pattern:
        if not set(summed) & set(found.indices):
            return found
        found = found.project(index for index in found.indices if index not in summed)[0]
        self._check_single(found)
        return found.coarsened()

    def _outer(self, found: Pattern) -> tuple[Pattern, np.ndarray]:
        return found.project(index for index in found.indices if index not in self.inner)

    def _check_single(self, found: Pattern) -> None:
        """Elements that are added up must have one shape."""
        positions, rows = self._outer(found)
        if len(positions) < len(found):
            first, second = np.flatnonzero(rows == np.bincount(rows).argmax())[:2]
            column = np.argmax(found.coords[first] != found.coords[second])
            extents = found.starts[[first, second], column]
            raise self._misfit(found.indices[column], extents, self._place(found, first))

    def _check_present(self, needed: Pattern, given: Pattern, fault: str) -> None:
        given = self._outer(given)[0]
        needed = self._outer(needed)[0].join(Pattern.full(given.shape))[0]
        needed = needed.regrid(common_cuts([needed, given]))[0]
        for row in np.flatnonzero(given.find(needed) < 0)[:1]:
            raise InvalidError(fault + self._place(needed, row))

    def _check_fold(self, tree: Tree) -> None:
        for index in tree.summed:
            if index in self.inner and len(self.inner[index]) > 1:
                raise InvalidError(
                    f'.{tree.kind} cannot run along "{self.names[index]}", whose extent varies; '
                    "use foreach"
                )

    def _place(self, found: Pattern, row: int) -> str:
        starts = zip(found.indices, found.starts[row], strict=True)
        outer = [(i, start) for i, start in starts if i < len(self.names) and i not in self.inner]
        return f" at {', '.join(f'{self.names[i]}={start}' for i, start in outer)}" if outer else ""

    def _misfit(self, index: int, extents: Iterable[int], place: str) -> InvalidError:
        one, other = extents
        return InvalidError(
            f'inner index "{self.names[index]}" has extent {one} in one element and {other} in '
            f"another that it meets{place}"
        )


def _labelled(pattern: Pattern, labels: Sequence[int]) -> Pattern:
    return (
        Blocks(pattern, np.zeros(len(pattern), np.int64), 0 * pattern.coords)
        .labelled(labels)
        .pattern
    )
