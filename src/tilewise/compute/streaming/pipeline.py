"""Runs a table's jobs: as the device computes one piece, the next comes in and results go out."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute import transfer
from tilewise.compute.backend import Backend, Buffer, Choice, Launch, Settings, choose_kernel
from tilewise.compute.queues import Event, Queue, QueuedBackend
from tilewise.compute.samples import copying
from tilewise.compute.scope import current, overridden
from tilewise.compute.streaming.jobs import ALIGNMENT, Job, Region, packed
from tilewise.errors import Error
from tilewise.tables import Contraction, Table
from tilewise.tables.build import make_map

# Statements on several streams use the side queues from 0 up.
_INPUTS, _KERNELS, _OUTPUTS = -1, -2, -3


class _Ferry:
    """Carries one region between a host buffer and the device."""

    def __init__(
        self, host: Backend, gpu: QueuedBackend, settings: Settings, part: Region, returns: bool
    ) -> None:
        self._host, self._gpu, self._part, self.nbytes = host, gpu, part, part.nbytes
        self._gather: Launch | None = None
        self._scatter: Launch | None = None
        if len(part.extents) > 1:  # the host's own kernels pack these
            copy, dense = copying(part.dtype), packed(part.extents)
            gather = make_map(copy, part.extents, dense, [part.place])
            self._gather = choose_kernel(host, gather, settings).launch
            if returns:
                scatter = make_map(copy, part.extents, part.place, [dense])
                self._scatter = choose_kernel(host, scatter, settings).launch

    def cargo(self, source: Buffer) -> NDArray[Any]:
        """The region's elements, in the order in which they lie on the device."""
        if self._gather is None:
            return self._view(source)
        dense = self._host.allocate(self.nbytes)
        self._gather.run(dense, [source], (), self._host.allocate(self._gather.workspace))
        return np.asarray(dense.memory)

    def fetch(self, queue: Queue, target: Buffer, source: Buffer) -> None:
        if self._scatter is None:
            transfer.to_host(self._gpu, queue, self._view(target), source)
            return
        dense = self._host.allocate(self.nbytes)
        transfer.to_host(self._gpu, queue, dense.memory, source)
        self._scatter.run(target, [dense], (), self._host.allocate(self._scatter.workspace))

    def _view(self, buffer: Buffer) -> NDArray[Any]:
        dtype, extents, (offsets, strides) = self._part
        start, steps = int(offsets[0]) * dtype.itemsize, (strides[0] * dtype.itemsize).tolist()
        return np.ndarray(extents[0].tolist(), dtype, buffer.memory, start, steps).squeeze()


class Pipeline:
    """Two places for inputs and two for outputs take turns."""

    def __init__(
        self, host: Backend, gpu: QueuedBackend, jobs: Sequence[Job], settings: Settings
    ) -> None:
        self._gpu = gpu
        self.choices: dict[object, Choice] = {}
        self._loads = [job.loads for job in jobs]
        ferry = partial(_Ferry, host, gpu, settings)
        self._outs = [ferry(job.out, True) for job in jobs]
        self._pieces = [
            [
                (self._launch(table, settings), [ferry(part, False) for part in ins])
                for table, ins in job.pieces
            ]
            for job in jobs
        ]
        reads = [sum(_aligned(f.nbytes) for f in ins) for own in self._pieces for _, ins in own]
        writes = [_aligned(out.nbytes) for out in self._outs]
        self._sizes = [max(own[turn::2], default=0) for own in (reads, writes) for turn in (0, 1)]
        self._sizes.append(max(choice.launch.workspace for choice in self.choices.values()))
        # A result on its way out takes only the threads that it needs to keep up with the inputs.
        share = 1.5 * sum(writes) / max(sum(reads), 1)
        self._threads_beside = min(settings.threads, math.ceil(transfer.MOST_WORKERS * share))
        self.pieces, self.device_bytes = len(reads), sum(self._sizes)
        self.traffic = sum(reads) + sum(writes) + sum(itertools.compress(writes, self._loads))

    def _launch(self, table: Table, settings: Settings) -> Launch:
        key: object = table
        if isinstance(table, Contraction):  # most pieces are alike
            key = (table.batch, table.m, table.n, table.k, table.accumulate)
        if key not in self.choices:
            self.choices[key] = choose_kernel(self._gpu, table, settings)
        return self.choices[key].launch

    def run(
        self, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], arena: Buffer
    ) -> None:
        queues = [self._gpu.side_queue(number) for number in (_INPUTS, _KERNELS, _OUTPUTS)]
        helper = ThreadPoolExecutor(1, "tilewise-results")
        try:
            self._run(out, inputs, scalars, _carved(arena, self._sizes), queues, helper)
        except BaseException:
            helper.shutdown(cancel_futures=True)
            for queue in queues:  # the arena must outlive their work
                with suppress(Error):
                    queue.synchronize()
            raise
        helper.shutdown()

    def _run(
        self,
        out: Buffer,
        inputs: Sequence[Buffer],
        scalars: Sequence[Any],
        places: list[Buffer],
        queues: list[Queue],
        helper: ThreadPoolExecutor,
    ) -> None:
        (coming, computing, going), cancel = queues, current().cancel
        turns, results, workspace = itertools.cycle(places[:2]), places[2:4], places[4]

        def exchange(job: int, computed: Event | None) -> None:
            """Bring a job's result home, and ready its place for the job after the next."""
            is_beside = computed is not None and job + 1 < len(self._outs)
            with overridden({"threads": self._threads_beside} if is_beside else {}):
                if computed is not None:
                    computed.wait()
                    self._outs[job].fetch(going, out, results[job % 2])
                if job + 2 < len(self._outs) and self._loads[job + 2]:
                    old = self._outs[job + 2].cargo(out)
                    transfer.to_device(self._gpu, going, results[job % 2], old)

        exchanges = deque(helper.submit(copy_context().run, exchange, n, None) for n in (-2, -1))
        ends: deque[Event] = deque(maxlen=2)
        for job, pieces in enumerate(self._pieces):
            for number, (launch, ferries) in enumerate(pieces):
                if cancel is not None:
                    cancel.check()
                if len(ends) == 2:
                    coming.wait_for(ends[0])
                given = _carved(next(turns), [ferry.nbytes for ferry in ferries])
                cargoes = map(_Ferry.cargo, ferries, inputs)
                transfer.all_to_device(self._gpu, coming, list(zip(given, cargoes, strict=True)))
                if number == 0:
                    exchanges.popleft().result()
                computing.run(launch.run, results[job % 2], given, scalars, workspace)
                ends.append(computing.record())
            exchanges.append(helper.submit(copy_context().run, exchange, job, ends[-1]))
        for last in exchanges:
            last.result()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _carved(buffer: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    starts = itertools.accumulate(map(_aligned, sizes), initial=0)
    return [buffer.part(start, size) for start, size in zip(starts, sizes, strict=False)]
