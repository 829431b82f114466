"""All that preparing a kernel needs of a card, so that it can be checked without one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code

# Queues one kernel. It takes the values that its signature's formats ask for, in one flat list.
Launcher: TypeAlias = Callable[..., None]


class Grid(NamedTuple):
    blocks: int | tuple[int, int, int]
    threads: int
    shared: int = 0  # bytes of dynamic shared memory
    # Hopper and later: may start before the kernel ahead of it ends, and so must call
    # ``wait_for_previous_kernel`` before it touches memory.
    early: bool = False
    # All blocks run at once, so they may wait for each other; if they cannot, the launch fails.
    together: bool = False


class Gpu(Hashable, Protocol):
    card: Card

    @property
    def stream(self) -> int:
        """Where the calling thread's work is queued now; it may differ from launch to launch."""

    def upload(self, data: HostBytes) -> Buffer:
        """A copy of contiguous host bytes."""

    def duplicate(self, buffer: Buffer) -> Buffer:
        """An aligned copy on the card, made in the order of the stream."""

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher:
        """Compile and load ``code``. Each of its parameters has one ``struct`` format."""


def upload_array(gpu: Gpu, array: NDArray[Any]) -> Buffer:
    """A table on the card, in C order."""
    return gpu.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
