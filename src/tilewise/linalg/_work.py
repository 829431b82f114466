"""The one mechanism behind every factorisation.

It cuts arrays into *sectors*, dense matrices that are factorised by themselves, brings each to one
rank, and makes arrays of the results. A *problem* is the sectors whose values are weighed against
each other: all those of a sparse matrix, but only one element of a batch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array, holding, scalar_if_rank_0
from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT32, FLOAT64, DType, kind_of, promote
from tilewise.errors import BackendUnavailableError, InvalidError, TooLargeError
from tilewise.linalg._dense import Columns, Dense, Library, LinAlgError, WithoutBlas
from tilewise.linalg._matrix import Matrix
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import dense_layout
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule
from tilewise.tensors import convert
from tilewise.tensors.local import from_everyone, together
from tilewise.tensors.scatter import placed

T = TypeVar("T")
Extents: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # of the row and of the column axes

# The sides of a result: the rows and the columns of ``a``, and the columns of a right side.
ROWS, COLUMNS, RIGHT = range(3)
ALL = slice(None)
_PLAIN = nullcontext()

# LAPACK counts its workspace, up to four times the matrix, in 32 bits.
MAX_SECTOR = 2**29 - 2**20
_COPIES, _COPIES_BY_PANELS = 8, 3  # of a sector, at most, while it is factorised
_ELONGATED = 32  # a matrix that is this many times as long as broad is surely cut into panels


class Needs(NamedTuple):
    """What a factorisation asks of its sectors."""

    function: str
    settings: tuple[object, ...] = ()  # the call's other arguments, on which ranks must agree
    square: bool = False  # whether there must be as many rows as columns
    paired: bool = False  # each row goes with the column of its number, axis by axis
    complete: bool = True  # rows and columns that store nothing are sectors too
    regular: bool = False  # a sector that is not square is refused, as singular
    balanced: bool = False  # see ``rectangular``
    ordered: tuple[int, ...] = ()  # the sides on which a sector keeps NumPy's order
    panelled: bool = False  # it comes down to ``svd`` or ``qr``
    shared_from: int = 0  # the ranks from which ScaLAPACK beats one of them; 0 if it cannot serve


class Choice(NamedTuple):
    """The places of the values of a problem that are kept, in the order in which they are shown."""

    places: Ints
    discarded: Any = 0.0


@dataclass(eq=False)
class Bond:
    """The new axis of a factorisation, along which the vectors of all sectors are laid."""

    columns: list[Columns]  # the vectors that each of this rank's sectors keeps
    widths: list[int]  # and how many places each has, which may be more
    values: list[NDArray[Any]]  # of each problem, on the host
    sectors: Ints  # of each place; a nested array has no such axis
    discarded: Any = 0.0
    is_plain: bool = True  # whether its vectors are slices of those found, with none to add
    axes: Tiling = ()  # the axis itself, once a stack has made it


class Work(ABC):
    """One call's sectors. Every list of sectors holds this rank's alone, in one order."""

    shapes: list[tuple[int, int]]  # of this rank's sectors
    _advice = ""  # for a sector that is too large

    def __init__(self, needs: Needs, operands: Sequence[Matrix]) -> None:
        self.needs, self.operands, self.a = needs, operands, operands[0]
        self._device = self.a.tensor.backend
        self._spread = None
        for matrix in operands:
            self._spread = self._spread or matrix.tensor.spread
            if matrix.tensor.backend is not self._device:
                raise InvalidError(
                    f"{matrix.name} is on {matrix.tensor.backend.device}, but {self.a.name} is on "
                    f"{self._device.device}; move one of them with to_device"
                )
        self.dtype = _working_type(self.a.tensor.dtype, operands[-1].tensor.dtype)
        self._home = self._spread.home_for(()) if self._spread else None
        # The host stands in for a back end whose memory neither NumPy nor CuPy can address.
        self._backend, settings = self._device, current()
        if not self._device.on_host and (
            not hasattr(self._device, "library_calls") or settings.execution_space == "host"
        ):
            self._backend = get_backend("cpu")
        limit = self._backend.capacity if settings.memory_limit is None else settings.memory_limit
        self._room = limit // self.dtype.itemsize  # elements, on each rank
        if self._home is None:
            self.library = _library(self._backend)
            return
        arguments = needs, [(matrix.order, matrix.split) for matrix in operands]
        with together(self._home, needs.function, repr(arguments).encode()):
            self.library = _library(self._backend)
        self._room = min(from_everyone(self._home, self._room))

    @abstractmethod
    def gather(self, operand: int = 0) -> list[Dense]:
        """The finite matrices of an operand. They may be its own memory, so they are only read."""

    @abstractmethod
    def extended(self, bond: Bond, side: int, full: bool) -> Bond:
        """With SciPy's length: that of the side if ``full``, and else that of the shorter one."""

    @abstractmethod
    def matrix(
        self, parts: Sequence[Dense], sides: tuple[int, int], rule: Rule | None = None
    ) -> Array:
        """The array with these matrices in its sectors, and with the rule if they obey it."""

    @abstractmethod
    def vector(self, bond: Bond) -> Array:
        """The values of a bond. Every rank gets all of them, unless they are nested."""

    @abstractmethod
    def column_sums(self, parts: Sequence[Dense]) -> Array:
        """Of real matrices that have the shapes of the right side's."""

    @abstractmethod
    def parted(self, of_problems: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Numbers for the singular values of each problem, by this rank's sectors."""

    @abstractmethod
    def _joined(self, values: list[NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
        """For each problem the values of all its sectors; a stack has a row for each element."""

    @abstractmethod
    def _bond(self, values: list[NDArray[Any]], choices: list[Choice], sort: bool) -> Bond: ...

    @abstractmethod
    def _factor(self, bond: Bond, side: int, parts: Sequence[Dense], checks: bool) -> Array:
        """``checks`` says whether the parts may have overflowed."""

    @abstractmethod
    def _all_shapes(self) -> Iterable[tuple[int, int, int]]:
        """The height and the width of the sectors of all ranks, and how many ranks hold each."""

    def scale(self, operand: int = 0) -> float:
        """The largest magnitude in a gathered operand; 0 if each sector is a matrix of its own."""
        return 0.0

    def parity(self) -> int:
        """The sign of the permutation of rows and columns that makes the sectors a diagonal."""
        return 1

    def whole_shapes(self) -> list[tuple[int, int]]:
        """Of each problem's matrix."""
        return [self.a.shape]

    def facts(self, of_problems: Sequence[Any], dtype: Any) -> Any:
        """A number for each matrix: Python's if there is one matrix, and else a NumPy array."""
        found = np.asarray(of_problems[0], dtype)
        return found.reshape(self.a.batch) if self.a.outer else found.item()

    def numbers(self, of_problems: Sequence[Any], dtype: DType) -> Array:
        """As ``facts``, in an array."""
        tiling = tuple(self.a.tensor.layout.tiling[axis] for axis in self.a.outer)
        values = np.asarray(self.facts(of_problems, dtype), dtype)
        return scalar_if_rank_0(self._replicated(values, tiling))

    def each(
        self, function: Callable[..., T], *arguments: Sequence[Any], blas: bool = True
    ) -> list[T]:
        """Call a function for each sector, side by side. The first list holds matrices."""
        job = partial if blas else WithoutBlas
        jobs = [job(function, *given) for given in zip(*arguments, strict=True)]
        with self.running():
            return self.library.run(jobs, arguments[0])

    def factorise(self, routine: str, matrices: Sequence[Dense], *settings: Any) -> list[Any]:
        with self.running():
            return self.library.factorise(routine, matrices, *settings)

    def hermitian(self, operand: int, check: bool, lower: bool, definite: bool) -> list[Dense]:
        """The sectors, made exactly Hermitian. Without a ``check``, one triangle counts."""
        matrices, name = self.gather(operand), self.operands[operand].name
        if not check:
            return self.each(lambda a: self.library.from_triangle(a, lower), matrices, blas=False)
        scale = self.scale(operand)
        return self.each(
            lambda a: self.library.hermitian(a, scale, name, definite), matrices, blas=False
        )

    def values(
        self, of_sectors: Sequence[Dense], dtype: DType, finite: bool = True
    ) -> list[NDArray[Any]]:
        """For each problem, the vectors of all its sectors end to end, on the host."""
        with self.running(False):
            own = self.library.downloaded(of_sectors)
            if finite and own:
                every = own[0] if len(own) == 1 else np.concatenate(own, axis=None)
                if not np.isfinite(every).all():
                    raise self._overflow()
        return self._joined(own, dtype)

    def decide(self, function: Callable[..., T], *of_problems: Sequence[Any]) -> list[T]:
        """Call a function for each problem. One rank does, since processors round differently."""
        with self.running():
            decides = self._home is None or self._home.comm.rank == 0
            found = list(map(function, *of_problems)) if decides else []
        return from_everyone(self._home, found)[0]

    def bond(
        self,
        values: list[NDArray[Any]],
        choose: Callable[..., Choice],
        *others: Sequence[Any],
        sort: bool | None = None,
    ) -> Bond:
        """Of the values that ``choose`` keeps. Unless they are sorted, they stay by sector."""
        choices = self.decide(choose, values, *others)
        return self._bond(values, choices, self.a.rule is None if sort is None else sort)

    def echelon(self, side: int) -> Bond:
        """A place for each of a sector's first lines on a side, as a triangular factor has."""
        widths = [min(shape) for shape in self.shapes]
        sectors = np.zeros(min(self.a.shape), np.int64)
        return Bond([ALL] * len(widths), widths, [], sectors)

    def factor(
        self, bond: Bond, side: int, parts: Sequence[Dense], orthonormal: bool = True
    ) -> Array:
        """The array over a side and the bond, from vectors that are columns or, for ``COLUMNS``,
        rows. Further places get more orthonormal vectors, or zeros."""
        if bond.is_plain:
            parts = [
                part if own is ALL else part[..., own] if side == ROWS else part[..., own, :]
                for part, own in zip(parts, bond.columns, strict=True)
            ]
        else:
            parts = self.each(
                partial(self._fitted, side, orthonormal), parts, bond.columns, bond.widths
            )
        # Orthonormal vectors are finite if the other results are.
        return self._factor(bond, side, parts, not orthonormal)

    def _fitted(
        self, side: int, orthonormal: bool, part: Dense, columns: Columns, width: int
    ) -> Dense:
        library = self.library
        grow = library.completed if orthonormal else library.widened
        if side == ROWS:
            return grow(library.picked(part, columns), width)
        return grow(library.picked(part.swapaxes(-1, -2), columns), width).swapaxes(-1, -2)

    def widen(self, parts: Iterable[Dense]) -> None:
        """Make the results complex, if any of these is on any rank."""
        if any(from_everyone(self._home, any(part.dtype.kind == "c" for part in parts))):
            self.dtype = np.result_type(self.dtype, np.complex64)

    def check_size(self, sides: Sequence[int] = (), advice: str = "") -> None:
        """Refuse sectors that cannot be factorised; or square matrices over some of their sides."""
        if not sides and max(self.a.shape) ** 2 <= min(self._room // _COPIES, MAX_SECTOR):
            return
        for height, width, holders in self._all_shapes():
            for shape in [((height, width)[n],) * 2 for n in sides] if sides else [(height, width)]:
                if (excess := self._excess(*shape, holders)) is not None:
                    place = "one device" if holders == 1 else f"{holders} ranks"
                    raise TooLargeError(
                        f"{self.needs.function} must hold a dense block of {shape[0]:,} by "
                        f"{shape[1]:,} on {place}, and {excess}{advice or self._advice}"
                    )

    def _excess(self, height: int, width: int, holders: int) -> str | None:
        """The limit that a sector passes, if it does."""
        elements = core = height * width
        most, room = self._room * holders // _COPIES, self._room
        if elements <= most and elements <= MAX_SECTOR * holders:
            return None
        if holders == 1 and self.needs.panelled and _ELONGATED * min(height, width) ** 2 <= core:
            most, core = room // _COPIES_BY_PANELS, _ELONGATED * min(height, width) ** 2
        if elements > most:
            bound = "the device's memory" if current().memory_limit is None else "memory_limit"
            return f"{bound} allows {most:,} elements"
        most = MAX_SECTOR * holders
        return f"LAPACK allows {most:,} elements" if core > most else None

    def running(self, computes: bool = True) -> AbstractContextManager[object]:
        """A block of this rank's own work. What one rank finds wrong with a sector, all raise.

        One that only copies and checks values need not guard against the host library's failures.
        """
        if self._home is not None:
            return self._together(self.library.calling(self.needs.function))
        return (
            self.library.calling(self.needs.function)
            if computes or not self._backend.on_host
            else _PLAIN
        )

    @contextmanager
    def _together(self, calling: AbstractContextManager[object]) -> Iterator[None]:
        with together(self._home, self.needs.function), calling:
            yield

    def _check_extents(self, extents: Sequence[Extents]) -> None:
        """Those of one matrix of each operand."""
        (rows, columns), needs = extents[0], self.needs
        if (
            rows != columns
            if needs.paired
            else needs.square and math.prod(rows) != math.prod(columns)
        ):
            raise InvalidError(f"a must be square, but has rows {rows} and columns {columns}")
        for matrix, (first, rest) in zip(self.operands[1:], extents[1:], strict=True):
            if matrix.is_right_side and first != rows:
                raise InvalidError(f"b has shape {first + rest}, which must start with {rows}")
            if not matrix.is_right_side and (first, rest) != (rows, columns):
                raise InvalidError(f"a has shape {rows + columns}, but b has {first + rest}")

    def _largest(self, values: Dense, name: str | None) -> float:
        """Of an operand, or with no name of a result. Either must be finite."""
        if math.isfinite(largest := self.library.largest(values)):
            return largest
        raise self._overflow() if name is None else LinAlgError(f"{name} holds NaN or infinity")

    def _check_finite(self, values: Dense, name: str | None) -> None:
        if not self.library.is_surely_finite(values):
            self._largest(values, name)

    def _overflow(self) -> LinAlgError:
        return LinAlgError(f"the result of {self.needs.function} overflows {self.dtype}")

    def _source(self, matrix: Matrix) -> Tensor:
        """Where the library can read it, and in its type."""
        tensor = matrix.tensor
        if tensor.dtype != self.dtype:
            tensor = convert.converted(tensor, self.dtype)
        return placed(tensor, self._backend)

    def _send(self, matrix: Matrix, target: Tensor) -> None:
        """Over ranks: copy an operand to a tensor that has its axes in the matrix's order."""
        operand = convert.identity(len(target.layout.shape))
        left = tuple(operand.names[axis] for axis in matrix.outer + matrix.order)
        source = placed(matrix.tensor, self._backend)
        written = evaluate(Form("astype", (operand,)), left, [source], (), target)[0]
        assert written is target

    def _finished(self, tensor: Tensor) -> Array:
        if tensor.spread is not None:
            tensor = convert.converted(tensor)
            tensor.shared = False
        return holding(placed(tensor, self._device))

    def _replicated(self, values: NDArray[Any], tiling: Tiling) -> Array:
        buffer = self._device.upload(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return holding(Tensor(self._device, buffer, dense_layout(tiling), values.dtype))


def as_columns(places: Ints) -> Columns:
    """Places that rise along the last axis; as a slice if all rows have the same run."""
    if not places.size:
        return slice(places.shape[-1])
    if places.ndim == 1:
        first, last = places.item(0), places.item(-1)
    else:
        first, last = int(places[..., 0].min()), int(places[..., -1].max())
    return slice(first, last + 1) if last - first + 1 == places.shape[-1] else places


@cache
def _working_type(*types: DType) -> DType:
    """Integers are factorised in float64, and 16-bit floats in float32."""
    return promote([FLOAT32, *(FLOAT64 if kind_of(t) in "biu" else t for t in types)])


@cache
def _library(backend: Backend) -> Library:
    if backend.on_host:
        from tilewise.linalg._host import Host

        return Host(backend)
    try:
        from tilewise.linalg._card import Card
    except ImportError as error:
        raise BackendUnavailableError(f"linalg on a card needs cuSOLVER: {error}") from error
    return Card(backend)
