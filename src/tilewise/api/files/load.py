"""``load``: arrays from a file, every byte checked before it is used."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api.files.description import Source, distrusted, rebuilt
from tilewise.api.files.format import (
    SPAN,
    check_manifest_size,
    check_version,
    span_count,
    stored_type,
)
from tilewise.api.files.values import Locator
from tilewise.arrays.array import Array
from tilewise.compute.backend import Backend, HostBytes
from tilewise.disk import as_path, reporting
from tilewise.dtypes import DType
from tilewise.errors import Error, FileError, within_limits
from tilewise.runtime.tensor import Home, Tensor, allocate
from tilewise.structure.layout import Layout
from tilewise.structure.rows import Ints
from tilewise.tensors.local import common_home, home_for, together
from tilewise.tensors.scatter import backend_for, filled, host_for, placed

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Bytes that a rank reads at a time, to pick its own elements from.
_WINDOW = 4 * SPAN
_BEST_DEFLATION = 1032


@within_limits("load")
def load(path: str | os.PathLike[str], *, device: str | None = None) -> Any:
    """The array, or the dict of arrays, that :func:`save` wrote.

    They go to ``device``, by default the option's, and are spread over the ranks of ``comm``.
    """
    name, backend = as_path(path), backend_for(device)
    home = common_home()
    with ExitStack() as stack:
        with together(home, "tw.load"):
            reader = _Reader(stack.enter_context(_opened(name)), name, backend, home)
            manifest = reader.manifest()
        # Ranks must not mix two versions of a file that is being replaced.
        with together(home, "tw.load", manifest + reader.fingerprint()), distrusted(name):
            contents = json.loads(manifest)
        source = Source(reader.boxes, reader.tensor)
        with distrusted(name):
            if "array" in contents:
                return rebuilt(contents["array"], source)
            arrays: dict[str, Array] = {
                key: rebuilt(facts, source) for key, facts in contents["arrays"].items()
            }
            return arrays


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    with reporting("read", path):
        if path.exists() and not path.is_file():
            raise FileError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as raw:
            start = raw.read(len(_SIGNATURE))
    if start != _SIGNATURE and not h5py.is_hdf5(path):
        kind = "is cut short" if _SIGNATURE.startswith(start) else "is not an HDF5 file"
        raise FileError(f"{path} {kind}, so tw.save did not write it as it is")
    with _as_damage(path):
        # A file is never changed under its name, and many cluster file systems have no locks.
        file = h5py.File(path, "r", locking=False)
    with file:
        with _as_damage(path):
            mark, version = file.attrs.get("format"), file.attrs.get("version")
        if not isinstance(mark, bytes | str) or mark not in (b"tilewise", "tilewise"):
            raise FileError(f"{path} is an HDF5 file, but not one that tw.save wrote")
        check_version(version, path)
        yield file


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    """HDF5's failures come as most kinds of exception."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        state = "cut short" if "truncated" in str(error) else "damaged"
        raise FileError(f"{path} is {state}: {error}") from error


@dataclass
class _Reader:
    file: Any
    path: Path
    backend: Backend
    home: Home | None
    read_parts: set[int] = field(default_factory=set)

    def fingerprint(self) -> bytes:
        with _as_damage(self.path):
            parts = sorted(name for name in self.file if name.isdecimal())
            return b"".join(self._dataset(f"{n}/values.crc32")[()].tobytes() for n in parts)

    def manifest(self) -> bytes:
        with _as_damage(self.path):
            check_manifest_size(self._dataset("manifest").nbytes, self.path)
        return self._table("manifest", np.dtype(np.uint8)).tobytes()

    def _table(self, name: str, dtype: DType) -> NDArray[Any]:
        with _as_damage(self.path):
            dataset = self._dataset(name)
            sums = self._checksums(name, dataset)
            table: NDArray[Any] = np.ascontiguousarray(dataset[()], dtype)
        self._verify(name, table.reshape(-1).view(np.uint8), sums)
        return table

    def boxes(self, number: int) -> Ints:
        with together(self.home, "tw.load"):
            if number in self.read_parts:
                raise FileError(f"{self.path} is damaged: two arrays claim part {number}")
            self.read_parts.add(number)
            return self._table(f"{number}/boxes", np.dtype("<i8"))

    def tensor(self, number: int, layout: Layout, dtype: DType) -> Tensor:
        name, kept = f"{number}/values", stored_type(dtype)
        with together(self.home, "tw.load"), _as_damage(self.path):
            dataset = self._dataset(name)
            if dataset.shape != (layout.elements,) or dataset.dtype != kept:
                raise FileError(f"{self.path} is damaged: {name} has the wrong size or type")
            sums = self._checksums(name, dataset)

        def read(start: int, data: HostBytes) -> None:
            for first in range(start, start + len(data), _WINDOW):
                piece = data[first - start :][:_WINDOW]
                where = np.s_[first // kept.itemsize : (first + len(piece)) // kept.itemsize]
                with _as_damage(self.path):
                    dataset.read_direct(piece.view(kept), where)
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

    def _dataset(self, name: str) -> Any:
        """Only one whose bytes are in this file, and need no plug-in."""
        import h5py

        node = self.file
        for step in name.split("/"):
            if not isinstance(node.get(step, getlink=True), h5py.HardLink):
                raise FileError(f"{self.path} is damaged: it has no {name} of its own")
            node = node[step]
        creation = node.id.get_create_plist()
        filters = {creation.get_filter(n)[0] for n in range(creation.get_nfilters())}
        built_in = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
        if node.is_virtual or node.external or not filters <= built_in:
            raise FileError(f"{name} in {self.path} needs another file, or a plug-in")
        # A size that the file only claims must not be allocated.
        stored = min(node.id.get_storage_size(), self.file.id.get_filesize())
        if node.nbytes > stored * (_BEST_DEFLATION if filters else 1):
            raise FileError(f"{self.path} is damaged: {name} was never written in full")
        if node.dtype.kind not in "biufc":
            raise FileError(f"{self.path} is damaged: {name} does not hold numbers")
        return node

    def _checksums(self, name: str, dataset: Any) -> NDArray[Any]:
        sums = self._dataset(f"{name}.crc32")
        if sums.shape != (span_count(dataset.nbytes),):
            raise FileError(f"{self.path} is damaged: the checksums do not cover {name}")
        return np.asarray(sums[()])

    def _verify(self, name: str, data: HostBytes, sums: NDArray[Any]) -> None:
        for span, start in enumerate(range(0, len(data), SPAN)):
            if zlib.crc32(data[start : start + SPAN].data) != sums[span]:
                raise FileError(f"{self.path} is damaged: {name} fails its checksum")
