"""Brings each sector to one rank as a dense matrix, and makes arrays of the results."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding
from tilewise.errors import InvalidError, TooLargeError
from tilewise.linalg._bond import Factor
from tilewise.linalg._dense import Dense, LinAlgError
from tilewise.linalg._matrix import Matrix, working_type
from tilewise.linalg._sectors import Grid
from tilewise.linalg._vendor import calling, lapack_threads, library_for, working_backend
from tilewise.notation.form import Form
from tilewise.plan.merge import Direction
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.structure.axis import Axis
from tilewise.structure.layout import dense_layout
from tilewise.structure.owners import on_ranks
from tilewise.structure.rows import Ints, offsets_of
from tilewise.tensors import convert
from tilewise.tensors.local import from_everyone, together
from tilewise.tensors.scatter import placed

T = TypeVar("T")

# LAPACK counts its workspace, up to four times the matrix, in 32 bits.
MAX_SECTOR = 2**29 - 2**20
_COPIES = 8  # of a sector, at most, while it is factorised
# Below this many elements, waking LAPACK's threads costs more than they gain.
_THREADED = 2**17


class Sectors(NamedTuple):
    """The matrices that this rank works on, by the number of their sector."""

    matrices: dict[int, Dense]
    largest: float  # magnitude, over all ranks


class Work:
    """One call's sectors: which rank takes each, and the library that it uses."""

    def __init__(
        self, function: str, matrices: Sequence[Matrix], grid: Grid, *settings: object
    ) -> None:
        """``settings`` are the call's other arguments, on which the ranks must agree."""
        self._function, self._device = function, matrices[0].tensor.backend
        for matrix in matrices:
            if matrix.tensor.backend is not self._device:
                raise InvalidError(
                    f"{matrix.name} is on {matrix.tensor.backend.device}, but {matrices[0].name} "
                    f"is on {self._device.device}; move one of them with to_device"
                )
        self.dtype, self._backend = working_type(matrices), working_backend(self._device)
        self._spread = next((m.tensor.spread for m in matrices if m.tensor.spread), None)
        self._home = self._spread.home_for(()) if self._spread else None
        with together(self._home, function, repr(settings).encode()):
            self.library = library_for(self._backend.on_host)
        heights, widths = grid.rows.size, grid.columns.size
        self.check_size(heights, widths)
        rank, ranks = (self._home.comm.rank, self._home.comm.size) if self._home else (0, 1)
        self._owners = _shared_out(heights * widths * np.minimum(heights, widths), ranks)
        self._mine = np.flatnonzero(self._owners == rank)
        self._threads = current().threads if (heights * widths).max(initial=0) >= _THREADED else 1

    def check_size(self, heights: Ints, widths: Ints, advice: str = "") -> None:
        chosen = current().memory_limit
        limit = min(from_everyone(self._home, self._backend.capacity if chosen is None else chosen))
        most = min(MAX_SECTOR, limit // (_COPIES * self.dtype.itemsize))
        elements = heights.astype(float) * widths
        if elements.max(initial=0) > most:
            room = "the device's memory" if chosen is None else "memory_limit"
            bound = "LAPACK" if most == MAX_SECTOR else room
            raise TooLargeError(
                f"{self._function} must hold a dense block of {heights[elements.argmax()]:,} by "
                f"{widths[elements.argmax()]:,} on one device, and {bound} allows {most:,} elements"
                + advice
            )

    def gather(self, matrix: Matrix, grid: Grid) -> Sectors:
        with self._running():
            target, flat, matrices = self._allocate(Factor(grid, True, None))
            if target.layout.elements < grid.rows.size @ grid.columns.size:
                flat.fill(0)
        operand = convert.identity(len(matrix.order))
        left = tuple(operand.names[axis] for axis in matrix.order)
        source = placed(matrix.tensor, self._backend)
        written = evaluate(Form("astype", (operand,)), left, [source], (), target)[0]
        assert written is target
        with self._running():
            own = self.library.largest(flat)
        if not all(map(math.isfinite, of_ranks := from_everyone(self._home, own))):
            raise LinAlgError(f"{matrix.name} holds NaN or infinity")
        return Sectors(matrices, max(of_ranks))

    def each(self, function: Callable[[int], T]) -> dict[int, T]:
        """Call a function with the number of each of this rank's sectors."""
        with self._running():
            return self._for_each(function)

    def shared(self, values: Callable[[int], Dense]) -> list[NDArray[Any]]:
        """A vector from each sector, on the host of every rank."""
        with self._running():
            own = {sector: self.library.on_host(values(sector)) for sector in self._mine.tolist()}
        of_ranks = from_everyone(self._home, own)
        return [of_ranks[owner][sector] for sector, owner in enumerate(self._owners.tolist())]

    def scatter(self, factor: Factor, values: Callable[[int], Dense]) -> Array:
        """The array with these matrices in its sectors; none is asked of an empty one."""

        def fill(sector: int) -> None:
            if matrices[sector].size:
                matrices[sector][...] = values(sector)

        with self._running():
            tensor, flat, matrices = self._allocate(factor)
            self._for_each(fill)
            self._check_range(self.library.largest(flat))
        if self._spread or factor.sparse or tensor.layout is not dense_layout(tensor.layout.tiling):
            tensor = convert.converted(tensor)
        tensor.shared = False
        return holding(placed(tensor, self._device))

    def vector(self, values: NDArray[Any], axis: Axis) -> Array:
        """Every rank gets all of it."""
        self._check_range(abs(values).max(initial=0))
        array = asarray(values, tiles=[axis], device="cpu", distribution="replicated")
        return holding(placed(array._contents(), self._device))

    def _for_each(self, function: Callable[[int], T]) -> dict[int, T]:
        cancel, results = current().cancel, {}
        with lapack_threads(self._backend, self._threads):
            for sector in self._mine.tolist():
                if cancel is not None:
                    cancel.check()
                results[sector] = function(sector)
        return results

    def _allocate(self, factor: Factor) -> tuple[Tensor, Dense, dict[int, Dense]]:
        """A tensor whose sectors are matrices; this rank's memory; and the matrices in that."""
        grid, dtype, mine = factor.grid, self.dtype, self._mine
        heights, widths = grid.rows.size, grid.columns.size
        if self._home:
            offsets = Direction.of(self._owners, heights * widths).start
            starts = on_ranks(offsets, self._owners)
        else:
            starts = offsets = offsets_of(heights * widths)[:-1]
        layout = grid.layout(starts, factor.sparse, factor.rule)
        buffer = self._backend.allocate(int(heights[mine] @ widths[mine]) * dtype.itemsize)
        flat = buffer.memory.view(dtype)
        places = (part[mine].tolist() for part in (offsets, heights, widths))
        matrices = {
            sector: flat[start : start + height * width].reshape(height, width)
            for sector, start, height, width in zip(mine.tolist(), *places, strict=True)
        }
        spread = self._spread and Spread(self._spread.home_for(grid.tiling), grid.tiling)
        return Tensor(self._backend, buffer, layout, dtype, True, False, spread), flat, matrices

    def _check_range(self, largest: float) -> None:
        if not math.isfinite(largest):
            raise LinAlgError(f"the result of {self._function} overflows {self.dtype}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A block of this rank's own work. What one rank finds wrong with a sector, all raise."""
        with together(self._home, self._function), calling(self._backend, self._function):
            yield


def _shared_out(costs: Ints, ranks: int) -> Ints:
    """The rank of each sector: from the costliest down, the one that has least work so far."""
    owners = np.zeros_like(costs)
    if ranks > 1:
        loads = [(0, rank) for rank in range(ranks)]
        for sector in np.argsort(-costs, kind="stable").tolist():
            load, owners[sector] = loads[0]
            heapq.heapreplace(loads, (load + int(costs[sector]) + 1, loads[0][1]))
    return owners
