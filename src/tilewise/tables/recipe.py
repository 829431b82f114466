"""Recipes: a statement's steps without any sizes, for a back end that plans small ones natively.

Indices count from 0, those of the result first. Tensors are numbered too: the leaves, and then
what each step makes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise.dtypes import DType
from tilewise.tables.elementwise import ReduceOp
from tilewise.tables.program import Program

MOST_INDICES = 48


class Leaf(NamedTuple):
    operand: int  # its position in the statement; -1 for the target
    dtype: DType
    indices: tuple[int, ...]
    is_sparse: bool


class Formula(NamedTuple):
    program: Program
    reads: tuple[int, ...]  # positions among the inputs of its step
    scalars: tuple[Any, ...]  # the planner's recipe for each


class Signs(NamedTuple):
    """A block is negated once for each pair of indices along both of which it is odd."""

    negated: bool  # and once more
    pairs: tuple[int, ...]  # for each index, a bit for each partner


class Elementwise(NamedTuple):
    """A map, or with an ``op`` a reduction over all but the ``kept`` indices."""

    dtype: DType
    inputs: tuple[int, ...]
    indices: tuple[int, ...]
    # Given a bit for each input that stores a tile; None where the value is absent.
    formula: Callable[[int], Formula | None]
    spanning: tuple[int, ...]  # if there are any, the value is absent wherever all of these are
    op: ReduceOp | None = None
    kept: tuple[int, ...] = ()
    signs: Signs | None = None  # the formula gets one more bit, which is set where they negate
    likely: tuple[int, ...] = ()  # bits for which the formula is worth preparing at once


class Pair(NamedTuple):
    dtype: DType
    inputs: tuple[int, int]
    groups: tuple[tuple[int, ...], ...]  # batch, m, n and k
    conj: tuple[bool, bool]
    ends: bool = False  # whether it may write the result, in place of the copy that follows it
    # Those of each factor, and those of the result if it does write that.
    signs: tuple[Signs | None, Signs | None, Signs | None] = (None, None, None)


class Recipe(NamedTuple):
    """The last step is a map into the result."""

    leaves: tuple[Leaf, ...]
    steps: tuple[Elementwise | Pair, ...]
    names: tuple[str, ...]  # of the indices
    rank: int
    is_sparse: bool
