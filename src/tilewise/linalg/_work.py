"""Brings each sector to one place as a dense matrix, and makes arrays of the results."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.array import convert
from tilewise.array.array import Array, holding
from tilewise.array.asarray import asarray
from tilewise.array.scatter import placed
from tilewise.errors import InvalidError, TooLargeError
from tilewise.linalg._bond import Factor
from tilewise.linalg._dense import Dense, LinAlgError
from tilewise.linalg._matrix import Matrix, working_type
from tilewise.linalg._sectors import Grid
from tilewise.linalg._vendor import calling, lapack_threads, library_for, working_backend
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.fit import allowance
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis
from tilewise.structure.layout import _intern
from tilewise.structure.rows import Ints, offsets_of

T = TypeVar("T")

# LAPACK counts its workspace, up to four times the matrix, in 32 bits.
MAX_SECTOR = 2**29 - 2**20
_COPIES = 4
# Below this many elements, waking LAPACK's threads costs more than they gain.
_THREADED = 2**17


class Sectors(NamedTuple):
    """The matrices that this rank works on, by the number of their sector."""

    matrices: dict[int, Dense]
    largest: float  # magnitude, over all ranks


class Work:
    """One call's sectors: which rank takes each, and the library that it uses."""

    def __init__(self, function: str, matrices: Sequence[Matrix], grid: Grid) -> None:
        self._function, self._home = function, matrices[0].tensor.backend
        for matrix in matrices:
            if matrix.tensor.backend is not self._home:
                raise InvalidError(
                    f"{matrix.name} is on {matrix.tensor.backend.device}, but {matrices[0].name} "
                    f"is on {self._home.device}; move one of them with to_device"
                )
        self.dtype, self._backend = working_type(matrices), working_backend(self._home)
        self.library = library_for(self._backend.on_host)
        self.check_size(grid.rows.size, grid.columns.size)
        self._mine = np.arange(len(grid.rows.size))
        largest = (grid.rows.size * grid.columns.size).max(initial=0)
        self._threads = current().threads if largest >= _THREADED else 1

    def check_size(self, heights: Ints, widths: Ints, advice: str = "") -> None:
        limit = allowance(self._backend, current().memory_limit)
        most = min(MAX_SECTOR, limit // (_COPIES * self.dtype.itemsize))
        elements = heights.astype(float) * widths
        if elements.max(initial=0) > most:
            bound = "LAPACK's limit" if most == MAX_SECTOR else "what memory_limit leaves room for"
            raise TooLargeError(
                f"{self._function} must hold a dense block of {heights[elements.argmax()]:,} by "
                f"{widths[elements.argmax()]:,} on one device, and {bound} is {most:,} elements"
                + advice
            )

    def gather(self, matrix: Matrix, grid: Grid) -> Sectors:
        offsets, elements = self._offsets(grid)
        layout = _intern(grid.tiling, True, grid.blocks(offsets))
        buffer = self._backend.allocate(elements * self.dtype.itemsize)
        target = Tensor(self._backend, buffer, layout, self.dtype)
        with self._running():
            flat = buffer.memory.view(self.dtype)
            if layout.elements < int(grid.rows.size @ grid.columns.size):
                flat.fill(0)
        operand = convert.identity(len(matrix.order))
        left = tuple(operand.names[axis] for axis in matrix.order)
        source = placed(matrix.tensor, self._backend)
        written = evaluate(Form("astype", (operand,)), left, [source], (), target)[0]
        assert written is target
        with self._running():
            largest = self.library.largest(flat)
        if not np.isfinite(largest):
            raise LinAlgError(f"{matrix.name} holds NaN or infinity")
        return Sectors(self._matrices(flat, grid, offsets), largest)

    def each(self, function: Callable[[int], T]) -> dict[int, T]:
        """Call a function with the number of each of this rank's sectors."""
        cancel, results = current().cancel, {}
        with self._running(), lapack_threads(self._backend, self._threads):
            for sector in self._mine.tolist():
                if cancel is not None:
                    cancel.check()
                results[sector] = function(sector)
        return results

    def shared(self, values: Callable[[int], Dense]) -> list[NDArray[Any]]:
        """A vector from each sector, on the host of every rank."""
        return list(self.each(lambda sector: self.library.on_host(values(sector))).values())

    def scatter(self, factor: Factor, values: Callable[[int], Dense]) -> Array:
        """The array with these matrices in its sectors; none is asked of an empty one."""
        offsets, elements = self._offsets(factor.grid)
        buffer = self._backend.allocate(elements * self.dtype.itemsize)
        with self._running():
            flat = buffer.memory.view(self.dtype)
            matrices = self._matrices(flat, factor.grid, offsets)

        def fill(sector: int) -> None:
            if matrices[sector].size:
                matrices[sector][...] = values(sector)

        self.each(fill)
        with self._running():
            self._check_range(self.library.largest(flat))
        blocks = factor.grid.blocks(offsets)
        layout = _intern(factor.grid.tiling, factor.sparse, blocks, factor.rule)
        packed = convert.converted(Tensor(self._backend, buffer, layout, self.dtype, True))
        return holding(placed(packed, self._home))

    def vector(self, values: NDArray[Any], axis: Axis) -> Array:
        self._check_range(abs(values).max(initial=0))
        return asarray(values, tiles=[axis], device=self._home.device)

    def _check_range(self, largest: float) -> None:
        if not np.isfinite(largest):
            raise LinAlgError(f"the result of {self._function} overflows {self.dtype}")

    def _offsets(self, grid: Grid) -> tuple[Ints, int]:
        """Where each sector starts, and how many elements this rank holds."""
        offsets = offsets_of(grid.rows.size * grid.columns.size)
        return offsets[:-1], int(offsets[-1])

    def _matrices(self, flat: Dense, grid: Grid, offsets: Ints) -> dict[int, Dense]:
        places = (
            part[self._mine].tolist() for part in (offsets, grid.rows.size, grid.columns.size)
        )
        return {
            sector: flat[start : start + height * width].reshape(height, width)
            for sector, start, height, width in zip(self._mine.tolist(), *places, strict=True)
        }

    def _running(self) -> AbstractContextManager[None]:
        return calling(self._backend, self._function)
