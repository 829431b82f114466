"""Bounds on the norms of boxes, and how they combine in products and sums."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.ir.nodes import Operand, Shape
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import Pattern, stacked
from tilewise.structure.rows import Ints

Floats: TypeAlias = NDArray[np.float64]
_Found = TypeVar("_Found", bound=tuple[Any, ...])

_MOST_KEPT_BOXES = 1 << 21


class Norms(NamedTuple):
    """An upper bound on the norm of each box of a pattern."""

    pattern: Pattern
    values: Floats

    def take(self, rows: NDArray[np.bool_]) -> "Norms":
        return Norms(self.pattern.take(rows), self.values[rows])


class Relations:
    """Combines norms for one statement.

    Finding which boxes meet takes far longer than the arithmetic on their norms. So it is kept for
    the statement's own patterns, and for all that follows from those alone.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._known: dict[object, Any] = {}
        self._lasting: set[Pattern] = set()

    def level(self, pattern: Pattern, value: float) -> Norms:
        """One bound for all boxes of a pattern of the statement."""
        self._lasting.add(pattern)
        return Norms(pattern, np.full(len(pattern), value, float))

    def labelled(self, tiles: Norms, operand: Operand) -> Norms:
        def find() -> tuple[Pattern, Ints]:
            # With zero strides, an offset still names the tile after a diagonal has been taken.
            own = tiles.pattern
            rows = Blocks(own, np.arange(len(own)), np.zeros_like(own.coords))
            rows = rows.labelled(operand.labels)
            return rows.pattern, rows.offsets

        pattern, rows = self._found(operand, (), find)
        return Norms(pattern, tiles.values[rows])

    def multiplied(self, one: Norms, other: Norms) -> Norms:
        patterns = one.pattern, other.pattern
        pattern, left, right = self._found("join", patterns, lambda: Pattern.join(*patterns))
        return Norms(pattern, one.values[left] * other.values[right])

    def projected(self, norms: Norms, shape: Shape) -> Norms:
        own = norms.pattern
        pattern, rows = self._found(tuple(shape), (own,), lambda: own.project(shape))
        return Norms(pattern, np.bincount(rows, norms.values, len(pattern)).astype(float))

    def added(self, terms: Sequence[Norms], shape: Shape) -> Norms:
        patterns = tuple(term.pattern for term in terms)
        boxes, sources = self._found(("add", *shape), patterns, lambda: stacked(patterns, shape))
        values, start = [], 0
        for term, rows in zip(terms, sources, strict=True):
            new = boxes.columns(index for index in shape if index not in term.pattern.indices)
            lengths = boxes.extents[start : start + len(rows), new].prod(axis=1)
            values.append(term.values[rows] * np.sqrt(lengths))
            start += len(rows)
        return self.projected(Norms(boxes, np.concatenate(values)), shape)

    def volumes(self, pattern: Pattern) -> Floats:
        def find() -> tuple[Pattern, Floats]:
            return pattern, pattern.extents.prod(axis=1, dtype=float)

        return self._found("volumes", (pattern,), find)[1]

    def _found(
        self, what: object, given: tuple[Pattern, ...], find: Callable[[], _Found]
    ) -> _Found:
        """What ``find`` returns, which starts with a pattern."""
        found: _Found | None = self._known.get(key := (what, *given))
        if found is None:
            pattern, *_ = found = find()
            if self._lasting.issuperset(given) and len(pattern) <= _MOST_KEPT_BOXES:
                self._known[key] = found
                self._lasting.add(pattern)
                self.nbytes += pattern.coords.nbytes + 16 * len(pattern)
        return found
