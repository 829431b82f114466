"""The part of a tensor that this rank holds. On one process that is all of it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.comm import alike, communicator_of
from tilewise.runtime.options import current
from tilewise.runtime.replicas import ADVICE
from tilewise.runtime.tensor import Home, Tensor, held_boxes
from tilewise.structure.axis import cuts_of
from tilewise.structure.distribution import Distribution, as_distribution
from tilewise.structure.layout import tile_numbers, view_of
from tilewise.structure.owners import holders

_Value = TypeVar("_Value")
Index = tuple[int, ...]
Fill = Callable[[Index, NDArray[Any]], None]


class World(NamedTuple):
    """This process's place among the MPI ranks.

    Attributes:
        rank: Its number, from 0.
        size: The number of ranks.
    """

    rank: int
    size: int


def world() -> World:
    """Return this process's rank and the number of ranks in the ``comm`` option's communicator.

    Examples:
        >>> tw.world()
        World(rank=0, size=1)
    """
    return world_of(common_home())


def world_of(home: Home | None) -> World:
    return World(0, 1) if home is None else World(home.comm.rank, home.comm.size)


def common_home(tensors: Iterable[Tensor] = ()) -> Home | None:
    """Who works together: the ranks of the first spread tensor, or else of the ``comm`` option."""
    spread = (tensor.comm for tensor in tensors if tensor.comm is not None)
    comm = next(spread, None) or communicator_of(current().comm)
    return None if comm is None else Home(comm, None)


def home_for(distribution: Distribution = None, like: Tensor | None = None) -> Home | None:
    """Where a new array goes: to the ranks of ``like`` if it is spread, else by the options."""
    options = current()
    distribution = options.distribution if distribution is None else as_distribution(distribution)
    comm = (like and like.comm) or communicator_of(options.comm)
    return None if comm is None or distribution == "replicated" else Home(comm, distribution)


def together(
    home: Home | None, subject: str, details: bytes = b""
) -> AbstractContextManager[object]:
    """Local work that fails on all ranks or on none, as it does if their ``details`` differ."""
    return nullcontext() if home is None else home.comm.together(subject, details)


def from_everyone(home: Home | None, value: _Value) -> list[_Value]:
    """Every rank's value, in the order of the ranks."""
    return [value] if home is None else home.comm.gather(value)


def check_same(home: Home | None, subject: str, *arguments: object) -> None:
    """Refuse arguments that differ among the ranks, where no statement would show that they do."""
    if home is not None:
        home.comm.agree(subject, repr(arguments).encode())


def agreed(home: Home | None, *pieces: NDArray[Any]) -> alike.Pieces:
    """The first rank's values for a new spread array; others may differ only by rounding."""
    if home is None:
        return pieces
    return alike.agreed(home.comm, pieces, "a spread array", ADVICE)


def agreed_tiles(home: Home | None, tiles: dict[Index, NDArray[Any]]) -> dict[Index, NDArray[Any]]:
    """As ``agreed``, for values by their index."""
    if home is None:
        return tiles
    order = sorted(tiles)
    indices = np.array([number for index in order for number in index], np.int64)
    return dict(zip(order, agreed(home, indices, *map(tiles.__getitem__, order))[1:], strict=True))


def held_tiles(tensor: Tensor) -> dict[Index, NDArray[Any]]:
    """A copy of each tile that holds elements, by its index."""
    layout = tensor.layout
    own = tensor.held().pattern.regrid(dict(enumerate(map(cuts_of, layout.tiling))))[0]
    tiles = layout.blocks.locate(own)
    indices = map(tuple, tile_numbers(own, layout.tiling).tolist())
    return {i: v.copy() for i, (_, v) in zip(indices, held_boxes(tensor, tiles), strict=True)}


def owner_of(tensor: Tensor, index: Index) -> int | None:
    """None if the tile is on every rank, or on none."""
    offsets = view_of(tensor.layout, tuple((n,) for n in index)).layout.blocks.offsets
    return int(holders(offsets)[0]) if tensor.spread is not None and len(offsets) else None
