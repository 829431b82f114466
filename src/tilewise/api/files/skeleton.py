"""The HDF5 structure of a file, with room for datasets that are then filled by plain writes.

That needs no parallel build of HDF5, and a full disk fails in our hands: after a failed write of
its own, the library cannot close the file.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewise.api.files.format import VERSION
from tilewise.dtypes import DType


class Room(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


def lay_out(path: Path, rooms: Mapping[str, Room]) -> dict[str, int]:
    """Write the structure, and return where in the file each dataset starts."""
    import h5py

    # These versions of HDF5's own records have checksums, and libraries since 2016 read them.
    with _Patient(path, "r+") as raw, h5py.File(raw, "w", libver=("v110", "v110")) as file:
        file.attrs["format"] = np.bytes_("tilewise")
        file.attrs["version"] = VERSION
        starts = {}
        for name, (shape, dtype) in rooms.items():
            creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            dataset = file.create_dataset(name, shape, dtype, dcpl=creation, track_times=False)
            starts[name] = dataset.id.get_offset() if dataset.size else 0
    if raw.failure is not None:
        raise raw.failure
    return starts


class _Patient(io.FileIO):
    """Keeps its first failure from HDF5, for us to raise."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while len(rest):
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = self.failure or error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0
