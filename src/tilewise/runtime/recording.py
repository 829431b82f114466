"""What a profile records while it is open. A GPU's times are events, which are read later."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend, Run
from tilewise.compute.queues import Event, has_queues
from tilewise.dtypes import DType
from tilewise.tables import Table

# The profiles that are open in any thread. While there is none, running a plan looks no further.
open_recorders: list["Recorder"] = []

_MOST_PENDING = 2048


@dataclass
class KernelRecord:
    """One step of a profiled statement.

    Attributes:
        name: The kernel's name.
        detail: The variant that was chosen.
        device: Where it ran.
        flops: Its arithmetic operations.
        bytes: The bytes that it had to read and write.
        dtype: The type of a product's operands, or else None.
        stream: Its GPU stream, or None where the calling thread waits for each kernel.
        start: The seconds from the start of the profile.
        seconds: How long it ran.
    """

    name: str
    detail: str
    device: str
    flops: int
    bytes: int
    dtype: DType | None
    stream: int | None = None
    start: float = 0.0
    seconds: float = 0.0


@dataclass
class StatementRecord:
    """One profiled statement.

    Attributes:
        text: Its formula.
        where: The file and line that ran it.
        thread: The thread that ran it.
        start: The seconds from the start of the profile.
        host_seconds: How long its call took, with planning and compiling.
        kernels: Its steps.
    """

    text: str
    where: str
    thread: int
    start: float
    host_seconds: float = 0.0
    kernels: list[KernelRecord] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The time in its kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def flops(self) -> int:
        """The arithmetic operations of its kernels."""
        return sum(kernel.flops for kernel in self.kernels)

    @property
    def bytes(self) -> int:
        """The bytes that its kernels had to read and write."""
        return sum(kernel.bytes for kernel in self.kernels)


class _Pending(NamedTuple):
    record: KernelRecord
    start: Event
    end: Event


class Recorder:
    """It also records for the profiles that enclose its own."""

    def __init__(self, outer: "Recorder | None") -> None:
        self.outer = outer
        self.statements: list[StatementRecord] = []
        self.origin: float = time.perf_counter() if outer is None else outer.origin
        self.opened = self.now()
        self.closed: float | None = None
        self._pending: list[_Pending] = []
        self._anchors: dict[str, tuple[Event, float]] = {}  # by device: an event, and its time
        self._open: dict[int, StatementRecord] = {}  # by thread
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.perf_counter() - self.origin

    def has_statement(self) -> bool:
        """Whether one is open in this thread."""
        return threading.get_ident() in self._open

    @contextmanager
    def statement(self, text: str, where: str) -> Iterator[None]:
        """Kernels that run in the block are this statement's, unless one is open already."""
        thread = threading.get_ident()
        if thread in self._open:
            yield
            return
        record = self._open[thread] = StatementRecord(text, where, thread, self.now())
        recorder: Recorder | None = self
        while recorder is not None:
            recorder.statements.append(record)
            recorder = recorder.outer
        try:
            yield
        finally:
            record.host_seconds = self.now() - record.start
            del self._open[thread]

    def timed(self, backend: Backend, name: str, detail: str, table: Table, run: Run) -> Run:
        """``run``, recorded as a step of the open statement."""
        dtype = getattr(table, "dtype", None)  # which only products have
        record = KernelRecord(name, detail, backend.device, table.flops, table.traffic, dtype)

        def recorded(*arguments: Any) -> None:
            self._time(backend, record, lambda: run(*arguments))
            self._open[threading.get_ident()].kernels.append(record)

        return recorded

    def _time(self, backend: Backend, record: KernelRecord, run: Callable[[], None]) -> None:
        if not has_queues(backend):
            backend.synchronize()
            record.start = self.now()
            run()
            backend.synchronize()
            record.seconds = self.now() - record.start
            return
        if backend.device not in self._anchors:
            (anchor := backend.queue.record(timed=True)).wait()
            self._anchors[backend.device] = (anchor, self.now())
        record.stream, start = backend.stream, backend.mark()
        run()
        self._pending.append(_Pending(record, start, backend.mark()))
        if len(self._pending) > _MOST_PENDING:
            self.settle(_MOST_PENDING // 2)

    def settle(self, leave: int = 0) -> None:
        """Wait for the kernels that are queued, but for the newest few, and read their times."""
        with self._lock:
            ended = self._pending[: max(len(self._pending) - leave, 0)]
            del self._pending[: len(ended)]
        for record, start, end in ended:
            end.wait()
            anchor, when = self._anchors[record.device]
            record.start = when + start.seconds_since(anchor)
            record.seconds = end.seconds_since(start)
