"""The site that is a CUDA card."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.compute import Context, cuda
from tilewise.logic.arrays import Longs
from tilewise.logic.schedule import batches, side_by_side, split_levels
from tilewise.logic.site import TALLIES, Kernel, Site

# A level of this many blocks gets a launch of its own. Narrower ones share a launch, in which
# blocks draw tasks and wait for each other.
_WIDE = 256
# The host waits for the card and looks at the cancel token after this many levels or nodes.
_BATCH_LEVELS, _BATCH_NODES = 2048, 1 << 21
_SLOTS, _COUNTERS, _ROW_THREADS = 64, 64, 256


def source_of(file: str) -> str:
    parts = (pkgutil.get_data("tilewise.logic", name) or b"" for name in ("site.cu", file))
    return b"\n".join(parts).decode()


def options_of(macros: tuple[str, ...]) -> list[str]:
    return ["--fmad=false", *(f"-D{macro}" for macro in macros)]


@cache
def _function(device: str, file: str, entry: str, macros: tuple[str, ...]) -> cuda.Function:
    return cuda.function(source_of(file), entry, options_of(macros), device=device)


class CudaSite(Site):
    def __init__(self, context: Context, levels: Longs, kernel: Kernel) -> None:
        super().__init__(context, levels)
        self._stream = context.stream
        self._move_rows = self._load(kernel, "move_rows")
        widths = np.diff(levels)
        grains = np.where(widths >= _WIDE * kernel.block_nodes, widths, kernel.block_nodes)
        self._tasks = tasks = split_levels(levels, grains)
        self._wide = tasks[:, 1] - tasks[:, 0] > kernel.block_nodes
        depths = np.cumsum(tasks[:, 0] == tasks[:, 2])
        self._pauses = depths // _BATCH_LEVELS + tasks[:, 2] // _BATCH_NODES
        self._labels = 2 * np.cumsum(self._wide) - self._wide + self._pauses
        self._resident_tasks = self.hold(tasks)
        self._counters = self.full((_COUNTERS,), 0, np.uint32)
        self._tallies = self.full((_SLOTS, TALLIES), 0, np.int64)

    def _full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Any:
        return self._stream.full(shape, value, dtype)

    def hold(self, array: NDArray[Any]) -> Any:
        return self._stream.upload(array)

    def read(self, resident: Any, rows: Longs | None = None) -> NDArray[Any]:
        packed: cuda.DeviceArray = resident
        if rows is not None:
            packed = self._stream.empty((len(rows), *resident.shape[1:]), resident.dtype)
            self._move(resident, rows, packed, inwards=False)
        return packed.read()

    def write(self, resident: Any, rows: Longs, values: NDArray[Any]) -> None:
        self._move(resident, rows, self.hold(values.astype(resident.dtype)), inwards=True)

    def call(self, kernel: Kernel, record: tuple[Any, ...]) -> None:
        self._stream.launch(self._load(kernel, kernel.entry), 1, 1, _packed(record))
        self._stream.synchronize()  # the stream cannot see the arrays in a record to keep them

    def sweep(self, kernel: Kernel, record: tuple[Any, ...], first_node: int = 0) -> list[int]:
        stream, tasks = self._stream, self._tasks
        shared = (self._resident_tasks, self._counters, self._tallies)
        arguments = (_packed(record), _packed(shared), np.int32, np.int32, np.int32)
        launch = stream.bind(self._load(kernel, kernel.entry), kernel.block_threads, *arguments)
        self._tallies.fill(0)
        try:
            for start, stop in batches(tasks, self._labels, first_node):
                if start and self._pauses[start] != self._pauses[start - 1]:
                    stream.synchronize()
                self.context.check()
                if self._wide[start]:
                    begin, end, _ = tasks[start].tolist()
                    launch(-(-(end - begin) // kernel.block_nodes), begin, end, False)
                else:
                    self._counters.fill(0)
                    launch(2 * side_by_side(tasks[start:stop]) - 1, start, stop, True)
        finally:
            stream.synchronize()
        return [int(total) for total in self._tallies.read().sum(axis=0)]

    def _load(self, kernel: Kernel, entry: str) -> cuda.Function:
        return _function(self.context.device, kernel.file, entry, kernel.macros)

    def _move(self, resident: Any, rows: Longs, packed: Any, inwards: bool) -> None:
        if packed.nbytes:
            sizes = np.int64(packed.nbytes), np.int32(packed.nbytes // len(rows))
            arguments = (resident, self.hold(rows), packed, *sizes, np.int32(inwards))
            blocks = -(-packed.nbytes // _ROW_THREADS)
            self._stream.launch(self._move_rows, blocks, _ROW_THREADS, *arguments)


def _packed(record: tuple[Any, ...]) -> np.void:
    """A struct of addresses and integers, eight bytes each."""
    return np.void(np.array(list(_words(record)), np.int64).tobytes())


def _words(record: tuple[Any, ...]) -> Iterator[int]:
    for item in record:
        if isinstance(item, tuple):
            yield from _words(item)
        else:
            yield getattr(item, "address", item)
