"""``load``: arrays from a file, every byte checked before it is used."""

import json
import os
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api.files.catalogue import Catalogue, Dataset, opened
from tilewise.api.files.description import Source, distrusted, rebuilt
from tilewise.api.files.format import (
    ALONE,
    SPAN,
    check_manifest_size,
    span_count,
    stored_type,
)
from tilewise.api.files.values import Locator
from tilewise.arrays.array import Array
from tilewise.compute.backend import Backend, HostBytes
from tilewise.disk import as_path
from tilewise.dtypes import DType
from tilewise.errors import FileError, InvalidError, within_limits
from tilewise.runtime.tensor import Home, Tensor, allocate
from tilewise.structure.layout import Layout
from tilewise.structure.rows import Ints
from tilewise.tensors.local import common_home, from_everyone, home_for, together
from tilewise.tensors.scatter import backend_for, filled, host_for, placed

# Bytes that a rank reads at a time, to pick its own elements from.
_WINDOW = 4 * SPAN


@within_limits("load")
def load(path: str | os.PathLike[str], *, device: str | None = None) -> Any:
    """Read the array, or the dictionary of arrays, that ``save`` wrote.

    With the ``comm`` option, all ranks call this and the arrays are distributed over them.

    Args:
        path: The file.
        device: Where the arrays go; by default the ``device`` option decides.

    Examples:
        >>> tw.save("x.h5", tw.ones(2))
        >>> tw.load("x.h5").tolist()
        [1.0, 1.0]
    """
    name, backend = as_path(path), backend_for(device)
    home = common_home()
    with ExitStack() as stack:
        with together(home, "tw.load"):
            reader = _Reader(stack.enter_context(opened(name)), name, backend, home)
            manifest = reader.manifest()
            # Ranks must not mix two versions of a file that is being replaced.
            version = zlib.crc32(manifest + reader.fingerprint())
        if len(set(from_everyone(home, version))) > 1:
            raise InvalidError(
                f"the ranks read different files in tw.load, and this one reads {name}; {ALONE}"
            )
        with distrusted(name):
            contents = json.loads(manifest)
        source = Source(reader.boxes, reader.tensor)
        with distrusted(name):
            if "array" in contents:
                return rebuilt(contents["array"], source)
            arrays: dict[str, Array] = {
                key: rebuilt(facts, source) for key, facts in contents["arrays"].items()
            }
            return arrays


@dataclass
class _Reader:
    file: Catalogue
    path: Path
    backend: Backend
    home: Home | None
    read_parts: set[int] = field(default_factory=set)

    def fingerprint(self) -> bytes:
        """Tells the file from another version of it, for ranks to compare."""
        names = (name for name in sorted(self.file.datasets) if name.endswith("/values.crc32"))
        return b"".join(self._whole(self.file[name]).tobytes() for name in names if self.home)

    def manifest(self) -> bytes:
        if claimed := self.file.datasets.get("manifest"):
            check_manifest_size(claimed.nbytes if claimed.shape else 0, self.path)
        return self._table("manifest", np.dtype(np.uint8)).tobytes()

    def _whole(self, dataset: Dataset) -> NDArray[Any]:
        data = np.empty(dataset.nbytes, np.uint8)
        self.file.read(dataset, 0, data)
        return data.view(dataset.dtype).reshape(dataset.shape)

    def _table(self, name: str, dtype: DType) -> NDArray[Any]:
        dataset = self.file[name]
        sums, table = self._checksums(dataset), self._whole(dataset)
        self._verify(name, table.reshape(-1).view(np.uint8), sums)
        if table.dtype != dtype:
            raise FileError(f"{self.path} is damaged: {name} has the wrong type")
        return table

    def boxes(self, number: int) -> Ints:
        with together(self.home, "tw.load"):
            if number in self.read_parts:
                raise FileError(f"{self.path} is damaged: two arrays claim part {number}")
            self.read_parts.add(number)
            return self._table(f"{number}/boxes", np.dtype("<i8"))

    def tensor(self, number: int, layout: Layout, dtype: DType) -> Tensor:
        name, kept = f"{number}/values", stored_type(dtype)
        with together(self.home, "tw.load"):
            dataset = self.file[name]
            if dataset.shape != (layout.elements,) or dataset.dtype != kept:
                raise FileError(f"{self.path} is damaged: {name} has the wrong size or type")
            sums = self._checksums(dataset)

        def read(start: int, data: HostBytes) -> None:
            for first in range(start, start + len(data), _WINDOW):
                piece = data[first - start :][:_WINDOW]
                self.file.read(dataset, first, piece)
                self._verify(name, piece, sums[first // SPAN :])

        if self.home is None:
            tensor = allocate(host_for(self.backend), layout, dtype)
            read(0, tensor.buffer.memory)
            return placed(tensor, self.backend)

        locator, total = Locator(layout, _WINDOW - SPAN), layout.elements * dtype.itemsize
        window, held = np.empty(min(_WINDOW, total), np.uint8), range(0)

        def fill(corner: Any, values: NDArray[Any]) -> None:
            nonlocal held
            for stretch in locator.stretches(corner, values):
                if stretch.start not in held or stretch.stop > held.stop:
                    stop = min(total, span_count(stretch.stop) * SPAN)
                    held = range(stretch.start - stretch.start % SPAN, stop)
                    read(held.start, window[: len(held)])
                stretch.values[...] = stretch.within(window, held.start)

        return filled(layout, dtype, self.backend, home_for(), fill)

    def _checksums(self, dataset: Dataset) -> NDArray[Any]:
        sums = self.file[f"{dataset.name}.crc32"]
        if sums.shape != (span_count(dataset.nbytes),):
            raise FileError(f"{self.path} is damaged: the checksums do not cover {dataset.name}")
        return self._whole(sums)

    def _verify(self, name: str, data: HostBytes, sums: NDArray[Any]) -> None:
        for span, start in enumerate(range(0, len(data), SPAN)):
            if zlib.crc32(data[start : start + SPAN].data) != sums[span]:
                raise FileError(f"{self.path} is damaged: {name} fails its checksum")
