"""Streams for users' own kernels: their arrays, launches and recorded graphs."""

import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilewise.compute.cuda import driver
from tilewise.compute.cuda.arrays import DeviceArray
from tilewise.compute.cuda.driver import Extent
from tilewise.compute.cuda.functions import Function, as_shared
from tilewise.compute.cuda.launches import BoundLaunch, as_extent
from tilewise.compute.cuda.named import card_named, plain_dtype
from tilewise.compute.cuda.work import QueuedWork
from tilewise.errors import InvalidError, LaunchError
from tilewise.structure.axis import as_shape

# A stream waits for its work, and lets go of what that used, once it has allocated this much.
_MOST_ALLOCATED = 1 << 30
_RELAXED_CAPTURE = 2  # a member of CUstreamCaptureMode


def new_stream(device: str = "cuda") -> "Stream":
    """A stream that runs beside tilewise's statements and other streams."""
    return Stream(card_named(device))


class Stream(QueuedWork):
    """Work that runs in order, queued by one thread at a time.

    It keeps the arrays of its queued work alive, so they may be dropped at any time.
    """

    def empty(self, shape: Any, dtype: DTypeLike) -> DeviceArray:
        """An uninitialised array, from the pool."""
        extents, element = as_shape(shape), plain_dtype(dtype)
        self._refuse_capture("allocate")
        if self._allocated > _MOST_ALLOCATED:
            self.synchronize()
        buffer = self._backend.allocate(prod(extents) * element.itemsize)
        self._allocated += buffer.nbytes
        self._follow_statements()  # which may still be using the block
        return DeviceArray(self, buffer, extents, element)

    def full(self, shape: Any, value: Any, dtype: DTypeLike) -> DeviceArray:
        """An array in which every element is ``value``."""
        array = self.empty(shape, dtype)
        array.fill(value)
        return array

    def upload(self, values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """A copy of host values, which are free to change on return."""
        try:
            given = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InvalidError(f"cannot read this {type(values).__name__}: {error}") from error
        array = self.empty(given.shape, given.dtype.newbyteorder("=") if dtype is None else dtype)
        array.write(values)
        return array

    def launch(
        self,
        function: Function,
        blocks: Extent,
        threads: Extent,
        *arguments: Any,
        shared: int = 0,
        together: bool = False,
    ) -> None:
        """Queue a kernel; a grid of no blocks does nothing.

        Arguments are NumPy scalars or records, which have the parameters' own types; device arrays,
        ours or any with ``__cuda_array_interface__``; and None for a null pointer. ``shared`` is
        the bytes of dynamic shared memory. Blocks that run ``together`` may wait for each other.
        """
        self.bind(function, threads, *arguments, shared=shared, together=together)(blocks)

    def bind(
        self,
        function: Function,
        threads: Extent,
        *arguments: Any,
        shared: int = 0,
        together: bool = False,
    ) -> Callable[..., None]:
        """Check and lay out a launch once, for ``launch(blocks, *numbers)`` to queue many times.

        Where an argument is a real or integer NumPy type, such as ``np.int32``, each launch gives
        a number for it.
        """
        if not isinstance(function, Function) or function.device != self.device:
            raise InvalidError(f"a stream on {self.device} cannot launch {function!r}")
        shared = as_shared(shared, self._backend.card)
        config = driver.launch_config(1, as_extent(threads), shared, False, together, self.address)
        return BoundLaunch(self, function, config, arguments)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record the launches and fills that ``work`` queues here, without running them.

        Each call of the result queues them all, for about the cost of one launch.
        """
        self._refuse_capture("capture")
        if not callable(work):
            raise InvalidError(f"capture takes a function that queues the work, not {work!r}")
        context, graph, ready = self._backend.context, c_void_p(), c_void_p()
        context.call("cuStreamBeginCapture_v2", self._queue.handle, _RELAXED_CAPTURE)
        used = self._captured = set()
        try:
            try:
                work()
            finally:
                self._captured = None
                context.call("cuStreamEndCapture", self._queue.handle, byref(graph))
            context.call("cuGraphInstantiateWithFlags", byref(ready), graph, c_uint64(0))
        finally:
            if graph:
                driver.library().cuGraphDestroy(graph)
        kept = frozenset(used)

        def replay() -> None:
            self._refuse_capture("replay")
            self._keep(kept)
            context.call("cuGraphLaunch", ready, self._queue.handle, kind=LaunchError)

        weakref.finalize(replay, driver.library().cuGraphExecDestroy, ready).atexit = False
        return replay

    def wait_for(self, other: "Stream") -> None:
        """Hold back later work until what ``other`` has been given so far has ended."""
        if not isinstance(other, Stream):
            raise InvalidError(f"a stream can wait for another stream, not for {other!r}")
        self._refuse_capture("wait for another")
        other._refuse_capture("be waited for")
        self._queue.wait_for(other._queue.record())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address
