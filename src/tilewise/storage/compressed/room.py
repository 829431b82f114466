"""Holds a sparse statement to ``memory_limit``, by counting the values that its steps make."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tilewise.compute.backend import Buffer
from tilewise.errors import TooLargeError
from tilewise.runtime.tensor import Tensor


@dataclass
class _Room:
    limit: int
    for_result: int
    held: WeakKeyDictionary[Buffer, int] = field(default_factory=WeakKeyDictionary)


_room: ContextVar[_Room | None] = ContextVar("tilewise_sparse_room", default=None)


@contextmanager
def limited(limit: int, for_result: int) -> Iterator[None]:
    """No step knows whether its values will be the result, so that has an allowance of its own."""
    token = _room.set(_Room(limit, for_result))
    try:
        yield
    finally:
        _room.reset(token)


def bytes_left() -> int | None:
    """None if there is no limit."""
    room = _room.get()
    return None if room is None else room.limit + room.for_result - sum(room.held.values())


def require(nbytes: int, step: str) -> None:
    """Refuse a step before it allocates."""
    if (room := _room.get()) is not None and nbytes > (left := bytes_left() or 0):
        raise TooLargeError(
            f'the step "{step}" of this sparse statement needs {nbytes:,} bytes, and a '
            f"memory_limit of {room.limit:,} leaves it {left:,}; raise the limit, or use "
            "to_tiled(), whose statements are sliced to fit"
        )


def counted(tensor: Tensor, nbytes: int | None = None) -> Tensor:
    """Count a new tensor for as long as it lives. Of a spread one, give the largest share."""
    if (room := _room.get()) is not None:
        room.held[tensor.buffer] = tensor.buffer.nbytes if nbytes is None else nbytes
    return tensor
