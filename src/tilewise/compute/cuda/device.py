"""The back end of one card. CuPy holds its memory, and all its work goes to the default stream."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import cupy
import numpy as np

from tilewise.compute.backend import Buffer, HostBytes, Kernel, Launch, Settings
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.cuda.buffer import DeviceBuffer
from tilewise.compute.cuda.catalogue import kernels
from tilewise.compute.cuda.compiler import Code, compile_code
from tilewise.compute.cuda.foreign import View, view_of
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.errors import DeviceError, TooLargeError

_Result = TypeVar("_Result")
_CUPY_FAILURES = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_allocate, _current_stream = cupy.cuda.alloc, cupy.cuda.get_current_stream
_current_context = cupy.cuda.driver.ctxGetCurrent


class CudaBackend:
    on_host = False
    stream = 0

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = f"cuda:{ordinal}" if ordinal else "cuda"
        self.card, self._context = driver.open_card(ordinal)
        if ordinal == 0 and not _current_context():
            # CUDA would do this at its first call; done now, it saves switching at every one.
            driver.call("cuCtxSetCurrent", self._context)
        self._push = driver.library().cuCtxPushCurrent_v2
        self._pop = driver.library().cuCtxPopCurrent_v2
        self._popped = byref(c_void_p())
        self._functions: dict[Code, c_void_p] = {}
        self.capacity = self._on_card(cupy.cuda.runtime.memGetInfo)[1]
        self.kernels: Sequence[Kernel] = tuple(
            replace(kernel, prepare=partial(self._prepare, kernel)) for kernel in kernels(self)
        )

    def allocate(self, nbytes: int) -> Buffer:
        try:
            if nbytes > self.capacity:
                raise MemoryError
            pointer = self._on_card(_from_pool, nbytes)
        except MemoryError as error:
            free, total = self._on_card(cupy.cuda.runtime.memGetInfo)
            raise TooLargeError(
                f"cannot allocate {nbytes:,} bytes on {self.device}: {free:,} of {total:,} are free"
            ) from error
        return DeviceBuffer(pointer, pointer.ptr, nbytes)

    def upload(self, data: HostBytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._copy("cuMemcpyHtoD_v2", buffer.address, data.ctypes.data, data.nbytes)
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        try:
            data = np.empty(buffer.nbytes, np.uint8)
        except MemoryError as error:
            raise TooLargeError(f"the host has no room for {buffer.nbytes:,} bytes") from error
        self._copy("cuMemcpyDtoH_v2", data.ctypes.data, buffer.address, data.nbytes)
        return data

    def duplicate(self, buffer: Buffer) -> Buffer:
        copy = self.allocate(buffer.nbytes)
        self._copy("cuMemcpyDtoD_v2", copy.address, buffer.address, buffer.nbytes)
        return copy

    def adopt(self, obj: Any) -> View:
        """A view of another library's array on this card, ordered after the work that fills it."""
        return self._on_card(view_of, obj, self.ordinal)

    def synchronize(self) -> None:
        self._on_card(driver.call, "cuStreamSynchronize", c_void_p(self.stream))

    def describe(self) -> dict[str, Any]:
        major, minor = divmod(driver.version() // 10, 100)
        return {
            "device": self.device,
            **asdict(self.card),
            "capability": "{}.{}".format(*self.card.capability),
            "memory_bytes": self.capacity,
            "driver": f"{major}.{minor}",
            "nvrtc": nvrtc.version(),
            "cupy": cupy.__version__,
        }

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher:
        if code not in self._functions:
            cubin = compile_code(code, self.card)
            self._functions[code] = driver.load_function(cubin, code.entry, self.card)
        return driver.make_launcher(self._functions[code], code.entry, grid, signature, self.stream)

    def _copy(self, direction: str, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._on_card(
                driver.call, direction, c_void_p(target), c_void_p(source), c_size_t(nbytes)
            )

    def _prepare(self, kernel: Kernel, table: Any, settings: Settings) -> Launch | str:
        launch = self._on_card(kernel.prepare, table, settings)
        if isinstance(launch, str):
            return launch
        return replace(launch, run=partial(self._on_card, launch.run))

    def _on_card(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call with this card current, in any thread, and leave the caller's own card as it was."""
        switches = _current_context() != self._context.value
        if switches and (status := self._push(self._context)):
            raise driver.failure(f"selecting {self.device}", status)
        try:
            return function(*arguments)
        except _CUPY_FAILURES as error:
            raise DeviceError(f"{self.device} failed: {error}") from error
        finally:
            if switches:
                self._pop(self._popped)


def _from_pool(nbytes: int) -> Any:
    if not _current_stream().ptr:
        return _allocate(nbytes)
    # The pool hands a freed block straight back to its stream, so that stream has to be ours.
    with cupy.cuda.Stream.null:
        return _allocate(nbytes)
