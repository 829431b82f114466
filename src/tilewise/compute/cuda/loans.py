"""Keeps work on memory that another library shares in order with that library's work.

CuPy and PyTorch have a current stream, so our work on their memory takes its turn in that stream.
Other libraries do not say where they work, so the host waits for the whole card before and after.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import partial
from typing import Any

import cupy

from tilewise.compute import dlpack
from tilewise.compute.backend import Buffer, Run
from tilewise.compute.cuda.context import CardContext, CudaEvent
from tilewise.compute.queues import whole_of

_current_stream = cupy.cuda.get_current_stream


class Loans:
    """The buffers of one card that are lent to other libraries, or borrowed from them."""

    def __init__(self, context: CardContext) -> None:
        self._context = context
        # Asking a weak set whether it is empty would cost every launch a microsecond.
        self._in_use = self._met_strangers = False
        self._shared: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._of_strangers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._of_pytorch: Callable[[], int] | None = None  # gives its current stream
        self._pointers: dict[weakref.ref[Buffer], Any] = {}
        # Waiting where a buffer is dropped would lose a Ctrl-C, so ``settle`` does that later.
        self.returned: list[weakref.ref[Buffer]] = []

    def __contains__(self, buffer: Buffer) -> bool:
        return whole_of(buffer) in self._shared

    def add(self, buffer: Buffer, of_stranger: bool = False) -> None:
        self._in_use = True
        self._shared.add(whole_of(buffer))
        if of_stranger:
            self._met_strangers = True
            self._of_strangers.add(whole_of(buffer))

    def outlive_streams(self, buffer: Any) -> None:
        """Keep the memory from reuse, once dropped, until all work on the card has ended.

        A consumer's stream may be destroyed by then, so it cannot be waited for alone.
        """
        dropped = weakref.ref(whole_of(buffer), self.returned.append)
        self._pointers.setdefault(dropped, buffer._pointer)

    def settle(self) -> None:
        """Free the memory that has come back."""
        if ended := self.returned.copy():
            self._context.call("cuCtxSynchronize")
            for reference in ended:
                if self._pointers.pop(reference, None) is not None:  # or another thread was quicker
                    self.returned.remove(reference)

    def bound(self, run: Run) -> Run:
        """A launch on this card that is ``ordered``, at almost no cost where neither needs work."""
        context = self._context

        def in_order(out: Buffer, inputs: Any, scalars: Any, workspace: Buffer) -> None:
            if not context.is_current():
                context.run(in_order, out, inputs, scalars, workspace)
            elif self._in_use and (
                self._side_streams() or (self._met_strangers and self._of_strangers)
            ):
                with self.ordered([out, *inputs]):
                    run(out, inputs, scalars, workspace)
            else:
                run(out, inputs, scalars, workspace)

        return in_order

    @contextmanager
    def ordered(self, buffers: Sequence[Buffer] | None = None) -> Iterator[None]:
        """A block whose work comes after the sharers' earlier work, and before their later work.

        None stands for all shared memory.
        """
        streams = self.follow(buffers)
        try:
            yield
        finally:
            self.lead(streams)

    def follow(self, buffers: Sequence[Buffer] | None = None) -> list[int] | None:
        """Make our stream wait for the sharers' streams, and return those; None means all."""
        if not self._in_use or not _has_any(self._shared, buffers):
            return []
        if _has_any(self._of_strangers, buffers):
            self._context.call("cuCtxSynchronize")
            return None
        streams = self.current_streams()
        for stream in streams:
            self._wait(self._context.here.stream, stream)
        return streams

    def lead(self, streams: list[int] | None) -> None:
        """Make these streams, or with None the host, wait for what we have queued."""
        ours = self._context.here.stream
        if streams is None:
            self._context.call("cuStreamSynchronize", c_void_p(ours))
        for stream in streams or ():
            self._wait(stream, ours)

    def current_streams(self) -> list[int]:
        """CuPy's and PyTorch's, unless they are ours."""
        return self._context.run(self._side_streams)

    def _side_streams(self) -> list[int]:
        of_cupy = of_pytorch = _current_stream().ptr
        if self._of_pytorch:
            of_pytorch = self._of_pytorch()
        elif getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)():
            # The public ``current_stream`` takes as long as a launch.
            ask = sys.modules["torch"]._C._cuda_getCurrentRawStream
            self._of_pytorch = partial(ask, self._context.ordinal)
            of_pytorch = self._of_pytorch()
        if not (of_cupy or of_pytorch):
            return []
        return list({of_cupy, of_pytorch} - {0, dlpack.LEGACY_STREAM, self._context.here.stream})

    def _wait(self, later: int, earlier: int) -> None:
        event = CudaEvent(self._context, c_void_p(earlier), timed=False)
        self._context.call("cuStreamWaitEvent", c_void_p(later), event.handle, 0)


def _has_any(known: weakref.WeakSet[Buffer], buffers: Sequence[Buffer] | None) -> bool:
    return bool(known) if buffers is None else any(whole_of(each) in known for each in buffers)
