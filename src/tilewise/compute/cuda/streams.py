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
    """Return a ``Stream`` that runs beside tilewise's statements and other streams.

    Args:
        device: The card, such as ``"cuda"`` or ``"cuda:1"``.

    Examples:
        >>> tw.compute.cuda.new_stream().full(2, 1, np.float64).read().tolist()
        [1.0, 1.0]
    """
    return Stream(card_named(device))


class Stream(QueuedWork):
    """Work on a card that runs in order, and that one thread at a time may queue.

    ``new_stream`` makes one. It keeps the arrays of its queued work alive, so they may be dropped
    at any time.

    Attributes:
        device: The card.
        address: The driver's ``CUstream``.

    Examples:
        >>> source = "__global__ void shift(double* x, double by) { x[threadIdx.x] += by; }"
        >>> shift, stream = tw.compute.cuda.function(source, "shift"), tw.compute.cuda.new_stream()
        >>> x = stream.upload([1.0, 2.0])
        >>> stream.launch(shift, 1, 2, x, np.float64(0.5))
        >>> x.read().tolist()
        [1.5, 2.5]
    """

    def empty(self, shape: Any, dtype: DTypeLike) -> DeviceArray:
        """Return an uninitialised array from the pool.

        Args:
            shape: The extent of each axis.
            dtype: A type of numbers or of records.
        """
        extents, element = as_shape(shape), plain_dtype(dtype)
        self._refuse_capture("allocate")
        if self._allocated > _MOST_ALLOCATED:
            self.synchronize()
        buffer = self._backend.allocate(prod(extents) * element.itemsize)
        self._allocated += buffer.nbytes
        self._follow_statements()  # which may still be using the block
        return DeviceArray(self, buffer, extents, element)

    def full(self, shape: Any, value: Any, dtype: DTypeLike) -> DeviceArray:
        """Return an array that has one value throughout.

        Args:
            shape: The extent of each axis.
            value: The value.
            dtype: A type of numbers or of records.
        """
        array = self.empty(shape, dtype)
        array.fill(value)
        return array

    def upload(self, values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """Return a copy of host values on the card.

        Args:
            values: The values. They may change once the call returns.
            dtype: The type of the copy; by default that of the values.
        """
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
        """Queue a kernel.

        Args:
            function: The kernel.
            blocks: The number of blocks, or up to three extents. No blocks means no launch.
            threads: The threads of a block, likewise.
            *arguments: NumPy scalars or records of the parameters' own types, since Python's
                numbers have no size. A pointer is a ``DeviceArray``, a dense ``tw.Array``, any
                array with ``__cuda_array_interface__``, or None.
            shared: The bytes of dynamic shared memory.
            together: Whether the blocks may wait for each other. There may then be at most
                ``Function.resident_blocks`` of them.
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
        """Check a launch once, and return a function ``launch(blocks, *numbers)`` that queues it.

        Args:
            function: The kernel.
            threads: The threads of a block.
            *arguments: As in ``launch``. A real or integer NumPy type, such as ``np.int32``, leaves
                that number for each launch to give.
            shared: The bytes of dynamic shared memory.
            together: Whether the blocks may wait for each other.
        """
        if not isinstance(function, Function) or function.device != self.device:
            raise InvalidError(f"a stream on {self.device} cannot launch {function!r}")
        shared = as_shared(shared, self._backend.card)
        config = driver.launch_config(1, as_extent(threads), shared, False, together, self.address)
        return BoundLaunch(self, function, config, arguments)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record work as a CUDA graph, and return a function that queues it for about one launch.

        Args:
            work: A function that queues launches and fills on this stream. They do not run yet.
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
        """Hold back later work until what another stream has been given so far has ended.

        Args:
            other: That stream.
        """
        if not isinstance(other, Stream):
            raise InvalidError(f"a stream can wait for another stream, not for {other!r}")
        self._refuse_capture("wait for another")
        other._refuse_capture("be waited for")
        self._queue.wait_for(other._queue.record())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address
