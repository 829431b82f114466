"""The processes that save or load together: the ranks of a communicator, or this one alone."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from tilewise.comm import communicator_of
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor

_Value = TypeVar("_Value")


class Team(Protocol):
    rank: int
    size: int

    def together(self, subject: str, details: bytes = b"") -> AbstractContextManager[object]:
        """Local work that fails on all ranks or on none; it ends when all have done it."""

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value."""


class Alone:
    rank, size = 0, 1

    def together(self, subject: str, details: bytes = b"") -> AbstractContextManager[object]:
        return nullcontext()

    def gather(self, value: _Value) -> list[_Value]:
        return [value]


def team_for(tensors: Iterable[Tensor] = ()) -> Team:
    """The ranks of the first tensor that is spread, or else those of the ``comm`` option."""
    spread = (tensor.comm for tensor in tensors if tensor.comm is not None)
    return next(spread, None) or communicator_of(current().comm) or Alone()
