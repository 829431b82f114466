"""A device with streams, on the host. It runs nothing until it is made to, and then in the most
hostile order that the waits allow; and it hands out freed memory again at once, as a pool does.
"""

import itertools
import random
import threading
import time
import weakref
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial

import numpy as np

import tilewise as tw
from tilewise.compute import AllocationError, Buffer, CopyError, HostMemory
from tilewise.compute.reference import ReferenceBackend

_numbers = itertools.count()
_POISON = 0xFF  # NaN in every float


def lazy_device(**arguments):
    """A new device, registered and proven."""
    device = LazyDevice(f"lazy{next(_numbers)}", **arguments)
    tw.compute.register(device.device, lambda _: device)
    tw.compute.get_backend(device.device)
    device.log.clear()
    return device


class LazyBuffer(Buffer):
    __slots__ = ("_whole", "unified")

    def part(self, start, nbytes):
        part = LazyBuffer(self.memory[start : start + nbytes], self.address + start, nbytes)
        part._whole = self.whole
        return part

    @property
    def whole(self):
        return getattr(self, "_whole", self)


class Work:
    """An operation in a queue, and the event that is its end."""

    def __init__(self, device, action, after):
        self.device, self.action, self.after = device, action, after
        self.number, self.ended = next(_numbers), None

    def done(self):
        return self.ended is not None

    def wait(self):
        self.device.run_until(self)

    def seconds_since(self, earlier):
        return self.ended - earlier.ended


class LazyQueue:
    def __init__(self, device, number):
        self.device, self.number, self.waiting = device, number, deque()

    def put(self, action, *after):
        device = self.device
        with device.lock:
            peers = list(device.queues.values()) if self is device.queue else [device.queue]
            work = Work(device, action, [*after, *(q.waiting[-1] for q in peers if q.waiting)])
            self.waiting.append(work)
            return work

    def run(self, work, *arguments):
        outer, self.device.here.queue = self.device.current, self
        try:
            return work(*arguments)
        finally:
            self.device.here.queue = outer

    def record(self, timed=False):
        return self.put(None)

    def wait_for(self, event):
        self.put(None, event)

    def copy_in(self, target, source):
        self._copy("in", target.memory[: source.nbytes], source)

    def copy_out(self, target, source):
        self._copy("out", target, source.memory[: target.nbytes])

    def _copy(self, way, target, source):
        if next(self.device.copies) == self.device.failing_copy:
            raise CopyError("an injected fault")
        self.device.log.append((way, self.number, source.nbytes))
        self.put(partial(np.copyto, target, source))

    def synchronize(self):
        self.record().wait()


class LazyDevice:
    on_host = False

    def __init__(self, device, capacity=1 << 30, seed=0):
        self.device, self.capacity, self.random = device, capacity, random.Random(seed)
        self.lock, self.here = threading.RLock(), threading.local()
        self.queue = LazyQueue(self, 0)
        self.queues = {None: self.queue}
        self.reclaimers, self.lent, self.idle = [], weakref.WeakSet(), defaultdict(list)
        self.log, self.in_use, self.peak = [], 0, 0
        self.copies, self.failing_copy, self.fault = itertools.count(), None, None
        self.kernels = [
            replace(kernel, prepare=partial(self._prepare, kernel))
            for kernel in ReferenceBackend.kernels
        ]

    @property
    def current(self):
        return getattr(self.here, "queue", self.queue)

    @property
    def stream(self):
        return self.current.number

    def logged(self, what):
        return [entry[1:] for entry in self.log if entry[0] == what]

    def run_until(self, goal):
        with self.lock:
            while not goal.done():
                heads = [queue for queue in self.queues.values() if queue.waiting]
                ready = [q for q in heads if all(work.done() for work in q.waiting[0].after)]
                newest = max(ready, key=lambda queue: queue.waiting[0].number)
                work = self.random.choice([newest, self.random.choice(ready)]).waiting.popleft()
                if work.action is not None:
                    work.action()
                work.action, work.after, work.ended = None, (), time.perf_counter()
            if self.fault is not None:
                fault, self.fault = self.fault, None
                raise fault

    def _prepare(self, kernel, table, settings):
        launch = kernel.prepare(table, settings)

        def run(out, inputs, scalars, workspace):
            # Like a real kernel, it holds addresses and keeps no memory from being reused.
            out, workspace, *inputs = (
                Buffer(b.memory, b.address, b.nbytes) for b in (out, workspace, *inputs)
            )
            self.log.append(("kernel", self.stream, kernel.name))
            self.current.put(partial(launch.run, out, inputs, scalars, workspace))

        return replace(launch, run=run)

    def allocate(self, nbytes):
        if self.in_use + nbytes > self.capacity:
            for reclaim in self.reclaimers:
                reclaim()
        with self.lock:
            if (free := self.capacity - self.in_use) < nbytes:
                raise AllocationError(f"cannot allocate {nbytes:,} bytes: {free:,} are free")
            unified = tw.get_options()["memory"] == "unified"
            idle = self.idle[self.stream, nbytes, unified]
            block = idle.pop() if idle else HostMemory().upload(np.full(nbytes, _POISON, np.uint8))
            buffer = LazyBuffer(block.memory, block.address, nbytes)
            buffer.unified = unified
            self.in_use += nbytes
            self.peak = max(self.peak, self.in_use)
        weakref.finalize(buffer, self._free, idle, block)
        return buffer

    def _free(self, idle, block):
        self.in_use -= block.nbytes
        idle.append(block)

    def upload(self, data):
        buffer = self.allocate(data.nbytes)
        self.queue.copy_in(buffer, data.copy())
        return buffer

    def download(self, buffer):
        data = np.empty(buffer.nbytes, np.uint8)
        self.queue.copy_out(data, buffer)
        self.queue.synchronize()
        return data

    def synchronize(self):
        self.queue.synchronize()
        for reclaim in self.reclaimers:
            reclaim()

    def describe(self):
        return {"device": self.device}

    def mark(self):
        return self.current.record(timed=True)

    def side_queue(self, number):
        with self.lock:
            return self.queues.setdefault(number, LazyQueue(self, len(self.queues)))

    def pinned(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def is_pinned(self, data):
        return False

    def is_lent(self, buffer):
        return buffer.whole in self.lent

    def follow_sharers(self, buffers):
        """No other library queues work here."""

    def host_view(self, buffer):
        return buffer.memory if buffer.whole.unified else None

    def prefetch(self, buffer, to_host):
        self.log.append(("prefetch", buffer.address, "host" if to_host else "device"))
