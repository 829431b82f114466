"""The contents of an array: a layout, a type, and one buffer on one device of each rank."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.host import total_memory
from tilewise.compute.scope import current
from tilewise.dtypes import BOOL, DType
from tilewise.errors import TooLargeError
from tilewise.ir.request import Packing
from tilewise.plan.norms import Norms
from tilewise.structure.axis import Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.distribution import Distribution, spread_layout
from tilewise.structure.layout import Layout
from tilewise.structure.owners import held, held_elements

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator


class Home(NamedTuple):
    """The ranks over which a tensor is to be spread, and how."""

    comm: "Communicator"
    distribution: Distribution


class Spread:
    """One allocation on every rank. Views share this object, which is how overlap is told."""

    __slots__ = ("comm", "distribution", "serial", "tiling")

    def __init__(self, home: Home, tiling: Tiling) -> None:
        self.comm, self.distribution, self.tiling = *home, tiling
        self.serial = self.comm.new_serial()

    def home_for(self, tiling: Tiling) -> Home:
        """Where a result goes. Process grids and functions suit only the tiling that they had."""
        suits = isinstance(self.distribution, str) or tiling == self.tiling
        return Home(self.comm, self.distribution if suits else None)


class Tensor:
    __slots__ = (
        "backend",
        "base",
        "buffer",
        "checksums",
        "dtype",
        "layout",
        "norms",
        "read_only",
        "repeats",
        "shared",
        "spread",
        "start",
        "variables",
    )

    def __init__(
        self,
        backend: Backend,
        buffer: Buffer,
        layout: Layout,
        dtype: DType,
        shared: bool = False,
        read_only: bool = False,
        spread: Spread | None = None,
    ) -> None:
        self.backend = backend
        self.buffer = buffer
        self.layout = layout
        self.dtype = dtype
        # Others see shared memory: results must be written into it, and its norms cannot be kept.
        self.shared = shared
        self.read_only = read_only
        # If set, the layout is that of all ranks, and the buffer is this rank's part.
        self.spread = spread
        self.norms: Norms | None = None
        self.base: Tensor | None = None  # of a view, the tensor that owns the memory
        self.start = 0  # of a view, the element of that memory from which its offsets count
        self.repeats = False  # whether it may reach some element twice
        # What stands for its values on each tape of ``tw.grad`` that follows them.
        self.variables: dict[int, Any] | None = None
        # Of the values under each layout and address that ranks have compared; a write drops them.
        self.checksums: dict[tuple[Layout, int], int] | None = None

    structure: Layout  # the layout again, under the name that a packing has in its storage

    @property
    def comm(self) -> "Communicator | None":
        return None if self.spread is None else self.spread.comm

    @property
    def home(self) -> Home | None:
        return None if self.spread is None else self.spread.home_for(self.layout.tiling)

    def forget_measures(self) -> None:
        """Whoever writes to the memory calls this."""
        base = self.base or self
        self.norms = base.norms = base.checksums = None

    def held(self, blocks: Blocks | None = None) -> Blocks:
        """The blocks, or parts of them, that this rank holds, with offsets into ``buffer``."""
        blocks = self.layout.blocks if blocks is None else blocks
        return blocks if self.spread is None else held(blocks, self.spread.comm.rank)

    def viewed(self, layout: Layout, start: int = 0, length: int | None = None) -> "Tensor":
        """The same memory under another layout, whose offsets count from element ``start``.

        A ``length`` in elements tells overlap detection how far the view reaches.
        """
        size, buffer = self.dtype.itemsize, self.buffer
        if start or length is not None:
            nbytes = buffer.nbytes - start * size if length is None else length * size
            buffer = buffer.part(start * size, nbytes)
        view = Tensor(self.backend, buffer, layout, self.dtype, True, self.read_only, self.spread)
        view.base, view.start, view.repeats = self.base or self, self.start + start, self.repeats
        return view


Tensor.structure = Tensor.layout  # type: ignore[misc]  # one slot, so it costs nothing


class Packed:
    """Special storage: one tensor, and the packing that says how it stands for the values."""

    __slots__ = ("__weakref__", "backend", "buffer", "dtype", "spread", "structure", "tensor")

    base, start = None, 0
    variables: dict[int, Any] | None = None  # as a tensor's

    def __init__(self, structure: Packing, tensor: Tensor) -> None:
        self.structure, self.tensor = structure, tensor
        self.backend, self.buffer = tensor.backend, tensor.buffer
        self.dtype, self.spread = tensor.dtype, tensor.spread


Value: TypeAlias = Tensor | Packed


def tensor_of(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else value.tensor


def is_differentiated(*values: Value) -> bool:
    """Whether ``tw.grad`` is following any of them, so that only statements may read it."""
    return (tape := current().tape) is not None and any(map(tape.watches, values))


def mark_torn(error: BaseException, target: Tensor | None) -> None:
    """Tell those who catch this error which tensor it left half written, if any."""
    vars(error)["torn"] = target and id(target.base or target)


def is_torn(error: BaseException, target: Tensor) -> bool:
    return vars(error).get("torn") == id(target.base or target)


def held_boxes(
    tensor: Tensor, blocks: Blocks | None = None
) -> Iterator[tuple[tuple[int, ...], NDArray[Any]]]:
    """The first element's position and the values of each block: views, or copies from a card."""
    blocks, size = tensor.held(blocks), tensor.dtype.itemsize
    backend, buffer = tensor.backend, tensor.buffer
    memory = buffer.memory if backend.on_host else backend.download(buffer)
    columns = (blocks.pattern.starts, blocks.pattern.extents, blocks.offsets * size)
    for corner, shape, offset, strides in zip(
        *(column.tolist() for column in (*columns, blocks.strides * size)), strict=True
    ):
        yield tuple(corner), np.ndarray(shape, tensor.dtype, memory, offset, strides)


def check_room(elements: int, dtype: DType, backend: Backend, home: Home | None = None) -> None:
    """Refuse an array that cannot fit, before any time or memory goes into tables for it."""
    share = elements * dtype.itemsize // (1 if home is None else home.comm.size)
    # Unified memory lets a card hold what the host can.
    if share > total_memory() and share > backend.capacity:
        raise TooLargeError(
            f"this array needs at least {share:,} bytes on {backend.device}, "
            f"which has {backend.capacity:,}"
        )


def allocate(backend: Backend, layout: Layout, dtype: DType, home: Home | None = None) -> Tensor:
    """An uninitialised tensor with the tiles of a packed layout. With a home, it is collective."""
    if home is None or not layout.shape:
        return Tensor(
            backend, _new_buffer(backend, layout.elements * dtype.itemsize), layout, dtype
        )
    with home.comm.together("making an array", layout.digest):
        layout = spread_layout(layout, home.distribution, home.comm.size)
    return allocate_as_placed(backend, layout, dtype, home)


def allocate_like(like: Tensor, layout: Layout, dtype: DType) -> Tensor:
    """On the device and the ranks of another tensor."""
    home = None if like.spread is None else like.spread.home_for(layout.tiling)
    return allocate(like.backend, layout, dtype, home)


def allocate_as_placed(backend: Backend, layout: Layout, dtype: DType, home: Home) -> Tensor:
    """For a layout whose offsets already name their ranks; ``home`` guides later results."""
    with home.comm.together("making an array", layout.digest + dtype.name.encode()):
        buffer = local_buffer(backend, layout, dtype, home.comm.rank)
    return Tensor(backend, buffer, layout, dtype, spread=Spread(home, layout.tiling))


def local_buffer(backend: Backend, layout: Layout, dtype: DType, rank: int) -> Buffer:
    return _new_buffer(backend, held_elements(layout.blocks, rank) * dtype.itemsize)


def _new_buffer(backend: Backend, nbytes: int) -> Buffer:
    rehearsal = current().trace or current().rehearsal
    if rehearsal is None or rehearsal.is_live:
        return backend.allocate(nbytes)
    buffer: Buffer = rehearsal.hollow(nbytes)
    return buffer


def mask_of(backend: Backend, layout: Layout) -> Tensor:
    """A tensor that has no memory, and is good only for its pattern."""
    return Tensor(backend, backend.allocate(0), layout, BOOL, shared=True)
