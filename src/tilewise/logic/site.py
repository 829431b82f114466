"""Where a task's arrays live and its levels run, and the site that is the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise import TooLargeError
from tilewise.compute import Context, HostKernel, get_backend
from tilewise.logic.arrays import Longs
from tilewise.logic.schedule import batches, join_lone_tasks, side_by_side, split_levels

Record = TypeVar("Record", bound=tuple[Any, ...])
TALLIES = 4  # counters that a sweep's kernel may add to; on the host they begin its scratch
# Nanoseconds of work for one thread: in a task, and between two looks at the cancel token.
_LEAST_TASK, _MOST_TASK, _BATCH = 3_000, 100_000, 30_000_000


@dataclass(frozen=True)
class Kernel:
    """One step, as Numba and CUDA each have it."""

    host: HostKernel
    file: str
    entry: str
    macros: tuple[str, ...] = ()
    # The rest concern sweeps over the levels.
    scratch: int = 0  # words for each host thread
    scratch_type: DTypeLike = np.int64
    nanoseconds: int = 1  # that a host thread takes for a node, roughly
    block_threads: int = 1
    block_nodes: int = 1


class Site(ABC):
    """Resident arrays are NumPy's on the host, and opaque elsewhere."""

    def __init__(self, context: Context, levels: Longs) -> None:
        self.context, self.levels = context, levels
        self._reserved = 0

    def full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Any:
        # Untouched host pages cost nothing, so without this check a pass could be killed halfway.
        self._reserved += prod(shape) * np.dtype(dtype).itemsize
        if self._reserved > (capacity := get_backend(self.context.device).capacity):
            raise TooLargeError(
                f"this problem needs over {self._reserved:,} bytes, "
                f"and {self.context.device} has {capacity:,}"
            )
        return self._full(shape, value, dtype)

    def hold_record(self, record: Record) -> Record:
        held = (self.hold(item) if isinstance(item, np.ndarray) else item for item in record)
        return type(record)(*held)

    @abstractmethod
    def _full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Any: ...

    @abstractmethod
    def hold(self, array: NDArray[Any]) -> Any:
        """A resident array, which may be the given one."""

    @abstractmethod
    def read(self, resident: Any, rows: Longs | None = None) -> NDArray[Any]:
        """A copy."""

    @abstractmethod
    def write(self, resident: Any, rows: Longs, values: NDArray[Any]) -> None:
        """Replace rows, which are distinct."""

    @abstractmethod
    def call(self, kernel: Kernel, record: tuple[Any, ...]) -> None:
        """Run on one thread."""

    @abstractmethod
    def sweep(self, kernel: Kernel, record: tuple[Any, ...], first_node: int = 0) -> list[int]:
        """Run the levels in order and their nodes side by side. Returns the tallies."""


class HostSite(Site):
    def __init__(self, context: Context, levels: Longs) -> None:
        super().__init__(context, levels)
        self._planned: tuple[int, Longs] | None = None

    def _full(self, shape: tuple[int, ...], value: float, dtype: DTypeLike) -> Any:
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    def hold(self, array: NDArray[Any]) -> Any:
        return np.ascontiguousarray(array)

    def read(self, resident: Any, rows: Longs | None = None) -> NDArray[Any]:
        return np.array(resident) if rows is None else np.take(resident, rows, axis=0)

    def write(self, resident: Any, rows: Longs, values: NDArray[Any]) -> None:
        resident[rows] = values

    def call(self, kernel: Kernel, record: tuple[Any, ...]) -> None:
        kernel.host(record)

    def sweep(self, kernel: Kernel, record: tuple[Any, ...], first_node: int = 0) -> list[int]:
        threads = self.context.threads
        tasks = self._tasks(kernel, threads)
        scratch = np.zeros((threads, kernel.scratch), kernel.scratch_type)
        labels = tasks[:, 0] // (threads * _BATCH // kernel.nanoseconds)
        for start, stop in batches(tasks, labels, first_node):
            self.context.check()
            batch = tasks[start:stop] - [0, 0, tasks[start, 0]]
            kernel.host.spread(batch, min(threads, side_by_side(batch)), record, scratch)
        return [int(total) for total in scratch[:, :TALLIES].sum(axis=0)]

    def _tasks(self, kernel: Kernel, threads: int) -> Longs:
        if self._planned is None or self._planned[0] != threads:
            least, most = (-(-work // kernel.nanoseconds) for work in (_LEAST_TASK, _MOST_TASK))
            grains = np.clip(np.diff(self.levels) // (4 * threads), least, most)
            self._planned = threads, join_lone_tasks(split_levels(self.levels, grains), 16 * most)
        return self._planned[1]
