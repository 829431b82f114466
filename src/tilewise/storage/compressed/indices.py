"""Indices that are made on the host, and copied to a device when it first needs them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.host import address_of
from tilewise.compute.sparse.vectors import Vector, index_type
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import Ints, offsets_of, spread

# A run is cut into pieces if it is this many times the mean, or longer than the second number.
_UNEVEN, _LONGEST = 64, 1 << 14


class Indices:
    """Numbers from 0 to ``bound``, in 32 bits where that holds them."""

    def __init__(self, numbers: Ints, bound: int) -> None:
        self.bound = bound
        self.host: NDArray[Any] = np.ascontiguousarray(numbers, index_type(bound))
        self._copies: dict[Backend, Vector] = {}

    def __len__(self) -> int:
        return len(self.host)

    def on(self, backend: Backend) -> Vector:
        if (copy := self._copies.get(backend)) is None:
            data = self.host.view(np.uint8)
            own = Buffer(data, address_of(data), data.nbytes)
            buffer = own if backend.on_host else backend.upload(data)
            copy = self._copies[backend] = Vector(buffer, self.host.dtype)
        return copy

    def release(self, backend: Backend) -> None:
        """Drop the copy on a device."""
        self._copies.pop(backend, None)


class Runs(Indices):
    """Where each run of consecutive entries starts, and then where the last ends."""

    @cached_property
    def pieces(self) -> tuple["Runs", "Runs"] | None:
        """Shorter runs, and the runs of those; None if none would keep a GPU waiting."""
        lengths = np.diff(self.host).astype(np.int64)
        longest = min(_UNEVEN * (8 + int(lengths.mean())), _LONGEST)
        if lengths.max() <= longest:
            return None
        counts = np.maximum(-(-lengths // longest), 1)
        run, number = spread(np.zeros_like(counts), counts)
        starts = np.append(self.host[run] + number * longest, self.host[-1])
        short = Runs(starts, self.bound)
        short.pieces = None  # though their mean has fallen
        return short, Runs(offsets_of(counts), len(run))

    def release(self, backend: Backend) -> None:
        super().release(backend)
        for runs in vars(self).get("pieces") or ():
            runs.release(backend)
