"""Where the datasets of an HDF5 file lie, so that plain reads can fetch them.

HDF5 reads through our own handle. So it takes no lock, which many cluster file systems lack, never
confuses the file with a copy that h5py has open, and sees the same file if the name is replaced.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from tilewise.api.files.format import CHECKSUM, check_version
from tilewise.compute.backend import HostBytes
from tilewise.disk import call_uninterrupted, reporting
from tilewise.dtypes import DType
from tilewise.errors import Error, FileError

_Result = TypeVar("_Result")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BEST_DEFLATION = 1032
_OF_THE_ROOT = (b"manifest", b"manifest.crc32")
_OF_A_PART = (b"boxes", b"boxes.crc32", b"values", b"values.crc32")


class Dataset(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    offset: int | None  # None unless its bytes lie end to end, as they do until it is repacked
    flaw: str | None  # why it must not be read

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@contextmanager
def opened(path: Path) -> Iterator["Catalogue"]:
    with reporting("read", path):
        if path.exists() and not path.is_file():
            raise FileError(f"cannot read {path}: it is not a regular file")
        raw = path.open("rb")
    with raw:
        yield Catalogue(path, raw)


class Catalogue:
    """Of a file that ``save`` wrote: those datasets of the format that are in this very file."""

    def __init__(self, path: Path, raw: BinaryIO) -> None:
        self.path, self._raw = path, raw
        self._size = os.fstat(raw.fileno()).st_size
        self.datasets = self._with_hdf5(self._listed)

    def __getitem__(self, name: str) -> Dataset:
        if (dataset := self.datasets.get(name)) is None:
            raise FileError(f"{self.path} is damaged: it has no {name} of its own")
        if dataset.flaw:
            raise FileError(f"{self.path} is damaged: {name} {dataset.flaw}")
        return dataset

    def read(self, dataset: Dataset, start: int, into: HostBytes) -> None:
        """Bytes from ``start`` on: a stretch of a vector, or all of any dataset."""
        if not len(into):
            return
        if dataset.offset is None:
            values, first = into.view(dataset.dtype), start // dataset.dtype.itemsize
            where = np.s_[first : first + len(values)] if len(dataset.shape) == 1 else ()
            self._with_hdf5(lambda file: np.copyto(values, file[dataset.name][where].ravel()))
            return
        with reporting("read", self.path):
            self._raw.seek(dataset.offset + start)
            count = self._raw.readinto(into)  # type: ignore[attr-defined]
        if count != len(into):
            raise FileError(f"{self.path} is cut short")

    def _with_hdf5(self, work: Callable[[Any], _Result]) -> _Result:
        def in_open_file() -> _Result:
            import h5py

            with self._as_damage(), h5py.File(self._raw, "r") as file:
                return work(file)

        return call_uninterrupted(in_open_file)

    @contextmanager
    def _as_damage(self) -> Iterator[None]:
        """HDF5's failures come as most kinds of exception."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            if "signature not found" in str(error):
                self._raw.seek(0)
                is_start = _SIGNATURE.startswith(self._raw.read(len(_SIGNATURE)))
                kind = "is cut short" if is_start else "is not an HDF5 file"
                message = f"{self.path} {kind}, so tw.save did not write it as it is"
                raise FileError(message) from error
            state = "cut short" if "truncated" in str(error) else "damaged"
            raise FileError(f"{self.path} is {state}: {error}") from error

    def _listed(self, file: Any) -> dict[str, Dataset]:
        from h5py import h5g

        mark = file.attrs.get("format")
        if not isinstance(mark, bytes | str) or mark not in (b"tilewise", "tilewise"):
            raise FileError(f"{self.path} is an HDF5 file, but not one that tw.save wrote")
        check_version(file.attrs.get("version"), self.path)
        root, types = h5g.open(file.id, b"/"), dict[bytes, DType]()
        own = _hard_links(root)
        found = [self._entry(root, "", name, types) for name in _OF_THE_ROOT if name in own]
        for part in filter(bytes.isdigit, own):
            group, prefix = h5g.open(root, part), f"{part.decode()}/"
            names = (name for name in _hard_links(group) if name in _OF_A_PART)
            found += [self._entry(group, prefix, name, types) for name in names]
        return {dataset.name: dataset for dataset in found}

    def _entry(self, group: Any, prefix: str, name: bytes, types: dict[bytes, DType]) -> Dataset:
        from h5py import h5d

        node = h5d.open(group, name)
        offset = node.get_offset()
        if offset is not None and name.endswith(b".crc32"):
            # Asking for the type is slow, and checksums of another would only fail.
            shape, dtype = (node.get_storage_size() // CHECKSUM.itemsize,), CHECKSUM
        else:
            if (key := (kind := node.get_type()).encode()) not in types:
                types[key] = kind.dtype
            shape, dtype = node.shape, types[key]
        dataset = Dataset(prefix + name.decode(), shape, dtype, offset, None)
        if dataset.dtype.kind not in "biufc" or dataset.shape is None:
            return dataset._replace(flaw="does not hold numbers")
        # A size that the file only claims must not be allocated.
        if dataset.offset is not None and dataset.offset + dataset.nbytes <= self._size:
            return dataset
        return dataset._replace(offset=None, flaw=self._flaw(node, dataset.nbytes))

    def _flaw(self, node: Any, nbytes: int) -> str | None:
        from h5py import h5d, h5z

        creation = node.get_create_plist()
        filters = {creation.get_filter(n)[0] for n in range(creation.get_nfilters())}
        built_in = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
        is_elsewhere = creation.get_layout() == h5d.VIRTUAL or creation.get_external_count()
        if is_elsewhere or not filters <= built_in:
            return "needs another file, or a plug-in"
        if nbytes > min(node.get_storage_size(), self._size) * (_BEST_DEFLATION if filters else 1):
            return "was never written in full"
        return None


def _hard_links(group: Any) -> list[bytes]:
    """A link of another kind could lead to another file."""
    from h5py import h5l

    names: list[bytes] = []
    group.links.iterate(
        lambda name, link: names.append(name) if link.type == h5l.TYPE_HARD else None, info=True
    )
    return names
