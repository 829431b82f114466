"""The back end of one card. Its work goes to the legacy default stream, or to side streams."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import c_void_p
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import cupy

from tilewise.compute import dlpack, transfer
from tilewise.compute.backend import Buffer, HostBytes, Kernel, Launch, Settings, host_bytes
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.cuda.buffer import DeviceBuffer
from tilewise.compute.cuda.catalogue import kernels
from tilewise.compute.cuda.compiler import Code, compile_code, compile_codes
from tilewise.compute.cuda.context import CardContext, CudaEvent, CudaQueue, copy
from tilewise.compute.cuda.foreign import View, follows_current_streams, view_of
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.compute.cuda.graph import Graph
from tilewise.compute.cuda.memory import CardMemory
from tilewise.compute.cuda.sparse import CudaKernels
from tilewise.compute.once import Once
from tilewise.compute.queues import Event, Queue
from tilewise.errors import InvalidError

# Kernels whose launches depend on their arguments alone. CuPy's bindings refuse to call cuBLAS on a
# stream that is being recorded, and a half sum needs a new token at each launch.
_RECORDED = ("cuda map", "cuda reduce", "direct contract", "thin contract", "box contract")
_SMALL_UPLOAD = 64 << 10  # bytes


class _Preparing(threading.local):
    """The kernels that the calling thread has asked for, and not yet waited for."""

    wanted: dict[Code, c_void_p] | None = None


class CudaBackend(CardMemory):
    rounds_sums = True

    def __init__(self, ordinal: int) -> None:
        super().__init__(CardContext(ordinal))
        self.ordinal, self.card = ordinal, self.context.card
        self.queue: Queue = CudaQueue(self.context, cupy.cuda.Stream.null)
        self._side_queues: Once[int, CudaQueue] = Once()
        self._recording = threading.Lock()
        self._functions: Once[Code, c_void_p] = Once()
        self._preparing = _Preparing()
        self.streams: WeakValueDictionary[int, Any] = WeakValueDictionary()  # users' own
        self.sparse = CudaKernels(self)
        self.kernels: Sequence[Kernel] = tuple(
            replace(kernel, prepare=partial(self._prepare, kernel)) for kernel in kernels(self)
        )

    @property
    def stream(self) -> int:
        return self.context.here.stream

    def side_queue(self, number: int) -> Queue:
        return self._side_queues.get(number, lambda: CudaQueue.new(self.context, False))

    def mark(self) -> Event:
        return CudaEvent(self.context, c_void_p(self.stream), timed=True)

    def can_record(self, kernel: str) -> bool:
        return kernel in _RECORDED

    def recorded(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues the launches which ``work`` makes, as one graph."""
        # The default stream cannot be recorded, nor can one that takes turns with it.
        queue = self._side_queues.get(-1, lambda: CudaQueue.new(self.context, True))
        with self._recording:
            graph = Graph(queue, partial(queue.run, work))
        return lambda: graph.launch(self.stream)

    def upload(self, data: HostBytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        # The driver stages pageable memory before it returns, so nothing waits for the card.
        if self._preparing.wanted is not None:  # a kernel's table
            self.queue.copy_in(buffer, data)
        elif data.nbytes <= _SMALL_UPLOAD:
            self.queue.copy_in(buffer, data.copy())
        else:
            self.write(buffer, data)
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        data = host_bytes(buffer.nbytes)
        self.read(buffer, data)
        return data

    def duplicate(self, buffer: Buffer) -> Buffer:
        twin = self.allocate(buffer.nbytes)
        with self.loans.ordered([buffer]):
            places = (twin.address, buffer.address, twin.nbytes)
            copy(self.context, c_void_p(self.stream), *places, "DtoD")
        return twin

    def adopt(self, obj: Any, must_share: bool = False) -> View:
        """A view of another library's array on this card, ordered after the work that fills it."""
        view = self.context.run(view_of, obj, self.ordinal, must_share)
        self.loans.add(view.buffer, of_stranger=not follows_current_streams(obj))
        return view

    def lend(self, buffer: DeviceBuffer, stream: int | None, anywhere: bool = False) -> None:
        """Ready a buffer for a consumer on ``stream``, numbered as DLPack does, or ``anywhere``."""
        is_number = type(stream) is int and (stream > 0 or stream == dlpack.NO_ORDER)
        if stream is not None and not is_number:
            raise InvalidError(f"{stream!r} names no CUDA stream; the default one is 1")
        self.loans.add(buffer)
        # PyTorch does not heed the stream that the CUDA array interface names.
        streams = self.loans.current_streams() if anywhere else []
        if stream is not None and stream > dlpack.LEGACY_STREAM:
            streams.append(stream)
        self.loans.lead(streams)
        if buffer.nbytes and (anywhere or stream not in (None, dlpack.LEGACY_STREAM)):
            self.loans.outlive_streams(buffer)

    def write(self, buffer: Buffer, data: HostBytes) -> None:
        """Replace a buffer's bytes; ``data`` is free to change on return."""
        transfer.to_device(self, self.queue, buffer, data)

    def read(self, buffer: Buffer, data: HostBytes) -> None:
        """Fill ``data`` with a buffer's bytes, after all queued work."""
        transfer.to_host(self, self.queue, data, buffer)

    def is_lent(self, buffer: Buffer) -> bool:
        return buffer in self.loans

    def follow_sharers(self, buffers: Sequence[Buffer]) -> None:
        self.loans.follow(buffers)

    @contextmanager
    def library_calls(self) -> Iterator[None]:
        """A block in which CuPy works on this card, after our earlier work and before our later."""
        try:
            with self.context.entered(), self.loans.ordered(), cupy.cuda.Stream.null:
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise self.exhausted(str(error)) from error

    def synchronize(self) -> None:
        self.loans.follow()
        self.queue.record().wait()  # the default stream waits for the side streams
        for reference in self.streams.valuerefs():
            if (stream := reference()) is not None and stream._captured is None:
                stream._queue.synchronize()
        for reclaim in self.reclaimers:
            reclaim()

    def describe(self) -> dict[str, Any]:
        major, minor = divmod(driver.version() // 10, 100)
        return {
            "device": self.device,
            **asdict(self.card),
            "capability": "{}.{}".format(*self.card.capability),
            "architecture": self.card.architecture,
            "memory_bytes": self.capacity,
            "driver": f"{major}.{minor}",
            "nvrtc": nvrtc.version(),
            "cupy": cupy.__version__,
        }

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """The kernels that are asked for in this block are compiled side by side at its end."""
        outer, wanted = self._preparing.wanted, dict[Code, c_void_p]()
        try:
            self._preparing.wanted = wanted
            yield
        finally:
            self._preparing.wanted = outer
        for code, cubin in zip(wanted, compile_codes(list(wanted), self.card), strict=True):
            wanted[code].value = self._function(code, lambda: cubin).value  # noqa: B023

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher:
        if (wanted := self._preparing.wanted) is None or code in self._functions:
            function = self._function(code, lambda: compile_code(code, self.card))
        else:
            function = wanted.setdefault(code, c_void_p())
        return driver.make_launcher(function, code.entry, grid, signature, self.context.here)

    def _function(self, code: Code, cubin: Callable[[], bytes]) -> c_void_p:
        def load() -> c_void_p:
            return driver.find_function(driver.load_module(cubin()), code.entry, self.card)

        return self._functions.get(code, lambda: self.context.run(load))

    def _prepare(self, kernel: Kernel, table: Any, settings: Settings) -> Launch | str:
        with self.preparing() if self._preparing.wanted is None else nullcontext():
            launch = self.context.run(kernel.prepare, table, settings)
        if isinstance(launch, str):
            return launch
        return replace(launch, run=self.loans.bound(launch.run))
