"""Launches that are recorded once, and then queued together for about the cost of one."""

import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p

from tilewise.compute.cuda import driver
from tilewise.compute.cuda.context import CudaQueue
from tilewise.errors import LaunchError

_RELAXED_CAPTURE = 2  # a member of CUstreamCaptureMode


class Graph:
    def __init__(self, queue: CudaQueue, work: Callable[[], object]) -> None:
        """Of what ``work`` puts on the queue, none of which runs now."""
        self._context, self._ready, graph = queue.context, c_void_p(), c_void_p()
        call = queue.context.call
        call("cuStreamBeginCapture_v2", queue.handle, _RELAXED_CAPTURE)
        try:
            try:
                work()
            finally:
                call("cuStreamEndCapture", queue.handle, byref(graph))
            call("cuGraphInstantiateWithFlags", byref(self._ready), graph, c_uint64(0))
        finally:
            if graph:
                driver.library().cuGraphDestroy(graph)
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._ready).atexit = False

    def launch(self, stream: int) -> None:
        self._context.call("cuGraphLaunch", self._ready, c_void_p(stream), kind=LaunchError)
