"""A card's primary context, which CuPy and PyTorch use too, and its streams and events."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any, TypeVar

import cupy

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.cards import FORKED
from tilewise.compute.cuda import driver
from tilewise.errors import BackendUnavailableError, CopyError, DeviceError, Error

_Result = TypeVar("_Result")
_CUPY_FAILURES = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_DISABLE_TIMING = 2  # a member of CUevent_flags
_opened: set[int] = set()
_current_context = cupy.cuda.driver.ctxGetCurrent


def _after_fork() -> None:
    """All work on a card starts by asking for the current context, so that is what refuses."""

    def refuse() -> int:
        raise BackendUnavailableError(f"CUDA is not usable: {FORKED}")

    global _current_context
    if _opened:
        _current_context = refuse


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class CardContext:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = f"cuda:{ordinal}" if ordinal else "cuda"
        self.card, self._handle = driver.open_card(ordinal)
        _opened.add(ordinal)
        self.address = self._handle.value
        self.here = driver.Here()
        self._push = driver.library().cuCtxPushCurrent_v2
        self._pop = driver.library().cuCtxPopCurrent_v2
        self._popped = byref(c_void_p())

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call with this card current, in any thread, and leave the caller's own card as it was."""
        switches = _current_context() != self.address and self._switch()
        try:
            return function(*arguments)
        except _CUPY_FAILURES as error:
            raise self._translated(error) from error
        finally:
            if switches:
                self._pop(self._popped)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """As ``run``, for a block."""
        switches = _current_context() != self.address and self._switch()
        try:
            yield
        except _CUPY_FAILURES as error:
            raise self._translated(error) from error
        finally:
            if switches:
                self._pop(self._popped)

    def is_current(self) -> bool:
        return bool(_current_context() == self.address)

    def call(self, name: str, *arguments: Any, kind: type[Error] = DeviceError) -> None:
        """One call of the driver."""
        if status := self.run(getattr(driver.library(), name), *arguments):
            raise driver.failure(name, status, kind)

    def _switch(self) -> bool:
        """Make the card current; true if that has to be undone."""
        if self.ordinal == 0 and not _current_context():
            # CUDA would do this at the thread's first call; it saves switching at every one.
            driver.call("cuCtxSetCurrent", self._handle)
            return False
        if status := self._push(self._handle):
            raise driver.failure(f"selecting {self.device}", status)
        return True

    def _translated(self, error: Any) -> Error:
        # The runtime numbers its errors as the driver does.
        return driver.failure(f"{error}: {self.device}", error.status)


class CudaEvent:
    __slots__ = ("_context", "_destroy", "handle")

    def __init__(self, context: CardContext, stream: c_void_p, timed: bool) -> None:
        self._context, self.handle = context, c_void_p()
        self._destroy = driver.library().cuEventDestroy_v2
        context.call("cuEventCreate", byref(self.handle), 0 if timed else _DISABLE_TIMING)
        context.call("cuEventRecord", self.handle, stream)

    def done(self) -> bool:
        status = self._context.run(driver.library().cuEventQuery, self.handle)
        if status not in (0, driver.NOT_READY):
            raise driver.failure("cuEventQuery", status)
        return not status

    def wait(self) -> None:
        self._context.call("cuEventSynchronize", self.handle)

    def seconds_since(self, earlier: "CudaEvent") -> float:
        milliseconds = c_float()
        self._context.call("cuEventElapsedTime", byref(milliseconds), earlier.handle, self.handle)
        return milliseconds.value / 1000

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self.handle)


class CudaQueue:
    """One of CuPy's streams. CuPy's pool keeps the blocks that are freed apart for each."""

    def __init__(self, context: CardContext, stream: Any) -> None:
        self.context, self.stream = context, stream
        self.handle = c_void_p(stream.ptr)

    @classmethod
    def new(cls, context: CardContext, independent: bool) -> "CudaQueue":
        """Unless it is ``independent``, it takes turns with the legacy default stream."""
        return cls(context, context.run(lambda: cupy.cuda.Stream(non_blocking=independent)))

    def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return self.context.run(lambda: self._run(work, arguments))

    def _run(self, work: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        here = self.context.here
        outer = here.stream
        try:
            here.stream = self.stream.ptr
            with self.stream:
                result = work(*arguments)
        finally:
            here.stream = outer
        return result

    def record(self, timed: bool = False) -> CudaEvent:
        return CudaEvent(self.context, self.handle, timed)

    def wait_for(self, event: Any) -> None:
        self.context.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def copy_in(self, target: Buffer, source: HostBytes) -> None:
        copy(self.context, self.handle, target.address, source.ctypes.data, source.nbytes)

    def copy_out(self, target: HostBytes, source: Buffer) -> None:
        copy(self.context, self.handle, target.ctypes.data, source.address, target.nbytes, "DtoH")

    def synchronize(self) -> None:
        self.context.call("cuStreamSynchronize", self.handle)


def copy(
    context: CardContext, stream: c_void_p, target: int, source: int, nbytes: int, way: str = "HtoD"
) -> None:
    if nbytes:
        places = (c_void_p(target), c_void_p(source), c_size_t(nbytes))
        context.call(f"cuMemcpy{way}Async_v2", *places, stream, kind=CopyError)
