"""A format's order of entries, and its arrays of indices."""

from typing import Any, NamedTuple

from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points, check_count, keys_of
from tilewise.structure.axis import as_shape
from tilewise.structure.rows import Ints, sorted_union

NAMES = ("csr", "csc", "coo", "bsr")


class Format(NamedTuple):
    name: str
    blocksize: tuple[int, ...] | None = None

    @staticmethod
    def of(name: Any, blocksize: Any, shape: tuple[int, ...]) -> "Format":
        if not isinstance(name, str) or name not in NAMES:
            raise InvalidError(f"the sparse formats are {', '.join(NAMES)}, not {name!r}")
        if not shape:
            raise InvalidError("a sparse array needs at least one axis")
        if (blocksize is None) == (name == "bsr"):
            raise InvalidError('a blocksize goes with format "bsr", which needs one')
        found = Format(name, None if blocksize is None else as_shape(blocksize))
        if not found.suits(shape):
            blocks = f" in blocks of {found.blocksize}" if name == "bsr" else ""
            raise InvalidError(f'format "{name}" cannot hold an array of shape {shape}{blocks}')
        return found

    def suits(self, shape: tuple[int, ...]) -> bool:
        if (edges := self.blocksize) is not None:
            divides = (edge and not n % edge for edge, n in zip(edges, shape, strict=True))
            return len(edges) == len(shape) == 2 and all(divides)
        return self.name == "coo" or len(shape) == 2 or (self.name, len(shape)) == ("csr", 1)

    def nearest(self, shape: tuple[int, ...]) -> "Format":
        """The format for a result of this shape."""
        return self if self.suits(shape) else Format("csr" if len(shape) == 2 else "coo")

    def transposed(self) -> "Format":
        """That of a matrix's transpose; between CSR and CSC nothing moves."""
        name = {"csr": "csc", "csc": "csr"}.get(self.name, self.name)
        return Format(name, self.blocksize and self.blocksize[::-1])

    def arranged(self, entries: Entries) -> Entries:
        """Row-major, but for CSC; for BSR, with zeros that fill the blocks."""
        entries = entries.ordered(sorted(entries.indices, reverse=self.name == "csc"))
        if self.blocksize and (filled := _blocked(entries.points, self.blocksize).filled):
            return Entries.of(filled, entries.at(filled, entries.indices))
        return entries

    def indices(self, entries: Entries) -> list[Ints]:
        """SciPy's ``indptr`` and ``indices``, or for COO its ``coords``."""
        points = entries.points
        if self.name == "coo":
            return [points.coordinates(axis) for axis in entries.indices]
        if self.blocksize:
            points = _blocked(points, self.blocksize).grid
        leading = len(points.shape) - 1
        check_count(points.shape[0] * leading / 6)
        columns = points.picks((leading,))
        return [points.rows(leading, columns.bound).host, columns.host]

    def data(self, entries: Entries) -> Tensor:
        """The values as SciPy's ``data`` has them."""
        if not self.blocksize:
            return entries.values
        grid, _, places = _blocked(entries.points, self.blocksize)
        flat = dense.scattered(entries.values, places, len(entries.points))
        return dense.shaped(flat.backend, flat.buffer, (len(grid), *self.blocksize), flat.dtype)

    def with_data(self, entries: Entries, data: Tensor) -> Entries:
        """The inverse of ``data``, given a packed tensor."""
        flat = dense.shaped(data.backend, data.buffer, (len(entries.points),), data.dtype)
        places = self.blocksize and _blocked(entries.points, self.blocksize).places
        return entries._replace(values=dense.gathered(flat, places) if places else flat)


def chosen_format(own: Format | None, name: Any, blocksize: Any, shape: tuple[int, ...]) -> Format:
    """The one that is asked for; by default the array's ``own``, or the usual one of its rank."""
    if not isinstance(name, str | None):
        raise InvalidError(f"the sparse formats are {', '.join(NAMES)}, not {name!r}")
    usual = own or Format("csr" if len(shape) == 2 else "coo")
    name = ("bsr" if blocksize is not None else usual.name) if name is None else name
    return Format.of(
        name, usual.blocksize if blocksize is None and name == "bsr" else blocksize, shape
    )


class _Blocked(NamedTuple):
    grid: Points  # the blocks that hold points
    filled: Points | None  # all their elements, if that is more
    places: Indices | None  # of those, when they are listed block by block


def _blocked(points: Points, edges: tuple[int, ...]) -> _Blocked:
    def make() -> _Blocked:
        shape = [extent // edge for extent, edge in zip(points.shape, edges, strict=True)]
        corners = [points.coordinates(axis) // edge for axis, edge in enumerate(edges)]
        keys = sorted_union(keys_of(corners, shape, len(points)))
        by_block = Points(shape, keys).extended(edges).points
        assert by_block is not None
        by_row, places = by_block.permuted((0, 2, 1, 3))
        assert by_row is not None
        filled = Points(points.shape, by_row.keys) if len(by_row) > len(points) else None
        return _Blocked(Points(shape, keys), filled, places)

    return points.remember(("blocked", edges), make)
