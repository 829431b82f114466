"""A statement: a typed graph with one output."""

from dataclasses import dataclass
from typing import ClassVar

from tilewise.ir.interning import Interned
from tilewise.ir.nodes import Node


@dataclass(frozen=True, eq=False)
class Statement(metaclass=Interned):
    """``result[free] = value``, for operands of any extents and any storage."""

    value: Node  # of the result's type
    free: tuple[int, ...]
    names: tuple[str, ...]  # of every index by its number, for messages alone
    outer: int | None = None  # how many of ``free`` are outer, if the result is nested
    reduces: bool = False  # whether the root runs over all indices, to give a number
    copies: bool = (
        False  # whether it is a copy or a conversion, which is not worth a trip to a card
    )
    path: tuple[tuple[int, ...], ...] = ()  # in which the user wants its one product taken

    is_bound: ClassVar[bool] = False
