"""The shapes of the elements of every part of a statement, checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import (
    Call,
    Fold,
    Input,
    Node,
    Symmetrised,
    contract,
    is_multilinear,
    is_op,
    masked,
    summed_at,
)
from tilewise.passes.symmetrisers import dealings
from tilewise.storage.nested.shapes import EXTENTS, Shapes, as_tiles, points
from tilewise.structure.axis import Axis
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, sparse_layout
from tilewise.structure.pattern import Pattern, common_cuts, union


@dataclass(frozen=True)
class Inference:
    draft: Draft
    shapes: Sequence[Shapes | None]  # of each operand
    extents: Mapping[int, int]  # of the indices that have only one
    inner: Mapping[int, Axis]  # the indices along which elements have extents of their own

    @property
    def names(self) -> tuple[str, ...]:
        return self.draft.statement.names

    def visit(self, node: Node) -> tuple[Node, Pattern]:
        """The node, made zero on all tiles but those of its elements; and their shapes."""
        if isinstance(node, Input):
            return node, self._operand(node)
        visited = [self.visit(arg) for arg in node.args]
        node, parts = node.with_args([arg for arg, _ in visited]), [found for _, found in visited]
        inner, summed = self.inner.keys() & node.carried, summed_at(node)
        if is_multilinear(node):
            if inner <= {i for arg in node.args if not is_op(arg, "recip") for i in arg.free}:
                return node, self._product(node.args, parts, summed)
            found = self._product(node.args, parts, ())
            whole = self.masked(contract(node.args) if summed else node, found)
            return contract([whole], summed), self._without(found, summed)
        if isinstance(node, Fold):
            self._check_fold(node)
            return node, self._without(parts[0], summed)
        if isinstance(node, Symmetrised):
            (own,) = parts
            terms = [
                _labelled(own, [to.get(i, i) for i in own.indices])
                for _, to in dealings(node.deals, node.sign)
            ]
            return node, self._sum(node, terms)
        if not inner and (is_op(node, "recip") or isinstance(node, Call)):
            return node, Pattern.full(self.shape(node.free))
        if not (is_op(node, "add") or isinstance(node, Call)):
            return node, parts[0] if parts else Pattern.full({})
        found = self._sum(node, parts)
        spills = isinstance(node, Call) or any(inner - set(arg.free) for arg in node.args)
        return self.masked(node, found) if spills else node, found

    def shape(self, indices: Iterable[int]) -> dict[int, int]:
        return {i: EXTENTS if i in self.inner else self.extents[i] for i in indices}

    def masked(self, node: Node, shapes: Pattern) -> Node:
        tiles = as_tiles(shapes, self.inner)
        own = zip(tiles.indices, tiles.cuts, strict=True)
        tiling = tuple(self.inner[i] if i in self.inner else Axis(np.diff(c)) for i, c in own)
        return masked(node, self.draft.guide(sparse_layout(tiling, tiles), tiles.indices))

    def _operand(self, leaf: Input) -> Pattern:
        structure, shapes = self.draft.request.operands[leaf.slot].structure, self.shapes[leaf.slot]
        outer, inner = leaf.labels[: len(structure.shape)], leaf.labels[len(structure.shape) :]
        if isinstance(structure, Layout):
            stored = structure.blocks.pattern
        else:
            stored = Pattern.full(dict(enumerate(structure.shape)))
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

    def _product(
        self, args: Sequence[Node], parts: Sequence[Pattern], summed: Sequence[int]
    ) -> Pattern:
        factors = sorted(zip(args, parts, strict=True), key=lambda pair: is_op(pair[0], "recip"))
        found = Pattern.full({})
        for position, (part, shapes) in enumerate(factors):
            if is_op(part, "recip") and self.inner.keys() & found.indices:
                self._check_present(found, shapes, "the divisor has no element")
            found = self._joined(found, shapes)
            later = {index for other, _ in factors[position + 1 :] for index in other.free}
            found = self._without(found, [i for i in summed if i not in later])
        return found

    def _sum(self, node: Node, parts: Sequence[Pattern]) -> Pattern:
        """A term that lacks an inner index is broadcast to the extent that the others give it."""
        outer = [index for index in node.free if index not in self.inner]
        each = []
        for index in (index for index in node.free if index in self.inner):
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

    def _check_fold(self, node: Fold) -> None:
        for index in () if node.op == "largest" else node.summed:
            if index in self.inner and len(self.inner[index]) > 1:
                raise InvalidError(
                    f'.{node.op} cannot run along "{self.names[index]}", whose extent varies; '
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
