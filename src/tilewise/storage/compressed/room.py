"""Holds a sparse statement to ``memory_limit``, by counting the values that its steps make."""

from contextvars import ContextVar
from weakref import ref

from tilewise.compute.backend import Buffer
from tilewise.errors import TooLargeError
from tilewise.runtime.tensor import Tensor


class Room:
    """A block under a limit. No step knows whether its values will be the result, so that has an
    allowance of its own."""

    def __init__(self, limit: int, for_result: int) -> None:
        self.limit, self.for_result = limit, for_result
        self.held: dict[ref[Buffer], int] = {}
        self.assured = limit + for_result  # left even if nothing has been freed

    def __enter__(self) -> None:
        self._token = _room.set(self)

    def __exit__(self, *_: object) -> None:
        _room.reset(self._token)


_room: ContextVar[Room | None] = ContextVar("tilewise_sparse_room", default=None)


def bytes_left() -> int | None:
    """None if there is no limit."""
    if (room := _room.get()) is None:
        return None
    room.held = {buffer: nbytes for buffer, nbytes in room.held.items() if buffer()}
    return room.limit + room.for_result - sum(room.held.values())


def require(nbytes: int, step: str) -> None:
    """Refuse a step before it allocates."""
    if (room := _room.get()) and nbytes > room.assured and nbytes > (left := bytes_left() or 0):
        raise TooLargeError(
            f'the step "{step}" of this sparse statement needs {nbytes:,} bytes, and a '
            f"memory_limit of {room.limit:,} leaves it {left:,}; raise the limit, or use "
            "to_tiled(), whose statements are sliced to fit"
        )


def counted(tensor: Tensor, nbytes: int | None = None) -> Tensor:
    """Count a new tensor for as long as it lives. Of a spread one, give the largest share."""
    if (room := _room.get()) is not None:
        room.held[ref(tensor.buffer)] = nbytes = tensor.buffer.nbytes if nbytes is None else nbytes
        room.assured -= nbytes
    return tensor
