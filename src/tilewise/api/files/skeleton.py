"""The HDF5 structure of a file, with room for datasets that are then filled by plain writes.

That needs no parallel build of HDF5, and a full disk fails in our hands: after a failed write of
its own, the library cannot close the file.
"""

import io
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewise.disk import call_uninterrupted
from tilewise.dtypes import DType


class Room(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def lay_out(path: Path, rooms: Mapping[str, Room], version: int) -> dict[str, int]:
    """Write the structure, and return where in the file each dataset starts."""
    with _Patient(path, "r+") as raw:
        starts = call_uninterrupted(lambda: _create(raw, rooms, version))
    if raw.failure is not None:
        raise raw.failure
    return starts


def image_of(rooms: Mapping[str, Room], version: int) -> tuple[io.BytesIO, dict[str, int]]:
    """As ``lay_out``, but in memory, which spares a small file its many short writes."""
    image = io.BytesIO()
    return image, call_uninterrupted(lambda: _create(image, rooms, version))


def _create(raw: io.IOBase, rooms: Mapping[str, Room], version: int) -> dict[str, int]:
    """Through h5py's low-level calls, which take a fifth of the time of the others."""
    from h5py import File, h5d, h5g, h5p, h5s, h5t

    of_datasets, of_groups = h5p.create(h5p.DATASET_CREATE), h5p.create(h5p.GROUP_CREATE)
    of_datasets.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    of_datasets.set_fill_time(h5d.FILL_TIME_NEVER)
    for creation in (of_datasets, of_groups):
        creation.set_obj_track_times(False)
    types = {t: h5t.py_create(t, logical=True) for t in {room.dtype for room in rooms.values()}}
    spaces = {shape: h5s.create_simple(shape) for shape in {room.shape for room in rooms.values()}}
    # These versions of HDF5's own records have checksums, and libraries since 2016 read them.
    with File(raw, "w", libver=("v110", "v110")) as file:
        file.attrs["format"] = np.bytes_("tilewise")
        file.attrs["version"] = version
        groups, starts = {b"": file.id}, {}
        for name, (shape, dtype) in rooms.items():
            folder, _, leaf = name.encode().rpartition(b"/")
            if folder not in groups:
                groups[folder] = h5g.create(file.id, folder, gcpl=of_groups)
            dataset = h5d.create(groups[folder], leaf, types[dtype], spaces[shape], of_datasets)
            starts[name] = dataset.get_offset() or 0
        groups.clear()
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
