"""A back end whose memory is the host's and whose kernels run on a device, within a limit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from tilewise.compute.backend import Buffer, Kernel, Launch, Settings, choose_kernel
from tilewise.compute.host import HostMemory
from tilewise.compute.queues import QueuedBackend
from tilewise.compute.scope import overridden
from tilewise.compute.selection import get_backend
from tilewise.compute.streaming.boxes import map_jobs, reduction_jobs
from tilewise.compute.streaming.jobs import ALIGNMENT, MAX_PIECES, Job, TooFineError
from tilewise.compute.streaming.pipeline import Pipeline
from tilewise.compute.streaming.products import dense_jobs, grouped_jobs
from tilewise.errors import TooLargeError
from tilewise.tables import Contraction, GroupedContraction, Map, Reduction, Table

_arena: ContextVar[Buffer | None] = ContextVar("tilewise_arena", default=None)


class StreamingBackend(HostMemory):
    def __init__(self, gpu: QueuedBackend, limit: int) -> None:
        self.device, self._gpu, self._limit = f"host through {gpu.device}", gpu, limit
        self._host = get_backend("cpu")
        kinds = (Contraction, GroupedContraction, Map, Reduction)
        self.kernels = tuple(Kernel("streamed", kind, self._prepare) for kind in kinds)

    def allocate(self, nbytes: int) -> Buffer:
        return self._host.allocate(nbytes)

    def describe(self) -> dict[str, Any]:
        return self._gpu.describe()

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Take the device memory of a whole statement, so that no later step can lack it."""
        with overridden({"memory": "device"}):
            token = _arena.set(self._gpu.allocate(self._limit))
        try:
            yield
        finally:
            _arena.reset(token)

    def _prepare(self, table: Table, settings: Settings) -> Launch:
        # Two pieces are there at a time; what they leave is for their kernels' workspace.
        regions = 1 + len(table.inputs) if isinstance(table, Map | Reduction) else 3
        budget = self._limit * 7 // 16 - regions * ALIGNMENT
        while True:
            try:
                jobs, last = _cut(table, budget)
            except TooFineError:
                raise TooLargeError(
                    f"this step needs {table.traffic:,} bytes on {self._gpu.device}, "
                    f"memory_limit leaves {self._limit:,} free, "
                    f"and no cut into {MAX_PIECES:,} pieces or fewer would fit"
                ) from None
            pipeline = Pipeline(self._host, self._gpu, jobs, settings)
            if pipeline.device_bytes <= self._limit:
                break
            budget = budget * 2 // 3
        combine = None if last is None else choose_kernel(self._host, last, settings).launch
        partials = 0 if last is None else sum(job.out.nbytes for job in jobs)

        def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], own: Buffer) -> None:
            arena = _arena.get()
            if arena is None or arena.nbytes < pipeline.device_bytes:
                arena = self._gpu.allocate(pipeline.device_bytes)
            pipeline.run(out if combine is None else own, inputs, scalars, arena)
            if combine is not None:
                combine.run(out, [own], (), self._host.allocate(combine.workspace))

        choices = pipeline.choices.values()
        detail = (
            f"{pipeline.pieces:,} pieces by {', '.join(sorted({c.kernel for c in choices}))}; "
            f"{pipeline.traffic:,} bytes over the bus, {pipeline.device_bytes:,} on the device"
        )
        return Launch(run, detail, partials, table.nbytes + sum(c.launch.nbytes for c in choices))


@lru_cache(maxsize=64)
def streaming_through(gpu: QueuedBackend, limit: int) -> StreamingBackend:
    return StreamingBackend(gpu, limit)


def _cut(table: Table, budget: int) -> tuple[list[Job], Reduction | None]:
    if isinstance(table, Contraction):
        return dense_jobs([table], budget), None
    if isinstance(table, GroupedContraction):
        return grouped_jobs(table, budget), None
    if isinstance(table, Map):
        return map_jobs(table, budget), None
    return reduction_jobs(table, budget)
