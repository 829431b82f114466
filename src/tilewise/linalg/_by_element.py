"""The work on dense matrices: a stack of them, or a single one on one rank, or a nested array."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.api.nested import from_elements, inner_shapes
from tilewise.api.nested_foreach import foreach_element
from tilewise.arrays.array import Array
from tilewise.dtypes import DType, real_type
from tilewise.errors import InvalidError
from tilewise.linalg._dense import Dense
from tilewise.linalg._matrix import Matrix
from tilewise.linalg._work import (
    COLUMNS,
    RIGHT,
    ROWS,
    Bond,
    Choice,
    Extents,
    Needs,
    Work,
    as_columns,
)
from tilewise.runtime.tensor import Spread, Tensor, allocate
from tilewise.structure.axis import Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import dense_layout, interned, whole
from tilewise.structure.owners import on_ranks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import sorted_union
from tilewise.structure.rule import Rule
from tilewise.tensors import convert
from tilewise.tensors.local import from_everyone

T = TypeVar("T")


class ByStack(Work):
    """Its sectors are pieces of the stack. Over ranks, each has a run of the first outer axis."""

    def __init__(self, needs: Needs, operands: Sequence[Matrix]) -> None:
        super().__init__(needs, operands)
        self._check_extents([matrix.extents for matrix in operands])
        self._shape, self._batch = self.a.shape, self.a.batch
        self._outer = tuple([self.a.tensor.layout.tiling[axis] for axis in self.a.outer])
        start, stop = 0, prod(self._batch)
        rank, ranks = (self._home.comm.rank, self._home.comm.size) if self._home else (0, 1)
        if self._home is not None:
            self._bounds = -(-np.arange(ranks + 1) * self._batch[0] // ranks)
            start, stop = (self._bounds[rank : rank + 2] * prod(self._batch[1:])).tolist()
        self._start, self._stop = start, stop
        self._pieces = [(0, stop - start)] if start < stop or rank == 0 else []
        if start + 1 < stop:
            step = self.library.chunk(prod(self._shape))
            self._pieces = list(pairwise([*range(0, stop - start, step), stop - start]))
        self.shapes = [self._shape] * len(self._pieces)
        self.check_size()

    def gather(self, operand: int = 0) -> list[Dense]:
        matrix = self.operands[operand]
        order, size = matrix.outer + matrix.order, self.dtype.itemsize
        shape = (self._stop - self._start, *matrix.shape) if self._batch else matrix.shape
        if not prod(matrix.tensor.layout.shape):
            with self.running():
                values = self.library.xp.zeros(shape, self.dtype)
        elif self._home is not None:
            target = self._spread_out(self._outer + matrix.tiling, self.dtype)
            self._send(matrix, target)
            with self.running():
                values = target.buffer.memory.view(self.dtype).reshape(shape if self._pieces else 0)
                self._check_finite(values, matrix.name)
        else:
            source = self._source(matrix)
            if source.layout.strided is None:
                source = convert.converted(source, sparse=False)
            assert source.layout.strided is not None
            (offset, strides), extents = source.layout.strided, source.layout.shape
            with self.running(False):
                values = self.library.view(
                    *(source.buffer, self.dtype, tuple([extents[axis] for axis in order])),
                    *(offset * size, tuple([strides[a] * size for a in order])),
                ).reshape(shape)
                self._check_finite(values, matrix.name)
        return [values[lo:hi] if self._batch else values for lo, hi in self._pieces]

    def extended(self, bond: Bond, side: int, full: bool) -> Bond:
        if not full or (length := self._shape[side]) == len(bond.sectors):
            return bond
        widths, sectors = [length] * len(self._pieces), np.zeros(length, np.int64)
        return Bond(bond.columns, widths, bond.values, sectors, bond.discarded, False)

    def matrix(
        self, parts: Sequence[Dense], sides: tuple[int, int], rule: Rule | None = None
    ) -> Array:
        return self._assembled(parts, self._axes(sides[0]) + self._axes(sides[1]), self.dtype)

    def vector(self, bond: Bond) -> Array:
        return self._replicated(bond.values[0], self._outer + self._bond_axes(bond))

    def column_sums(self, parts: Sequence[Dense]) -> Array:
        sums = self.each(lambda part: part.sum(axis=-2), parts)
        return self._assembled(sums, self._axes(RIGHT), real_type(self.dtype))

    def parted(self, of_problems: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if not self._batch:
            return [of_problems[0]] * len(self._pieces)
        return [of_problems[0][self._start + lo : self._start + hi] for lo, hi in self._pieces]

    def _joined(self, values: list[NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
        values = [each for own in from_everyone(self._home, values) for each in own]
        return [values[0] if len(values) == 1 else np.concatenate(values)]

    def _bond(self, values: list[NDArray[Any]], choices: list[Choice], sort: bool) -> Bond:
        (places, discarded), count = choices[0], len(self._pieces)
        run, length = as_columns(places), places.shape[-1]
        if isinstance(run, slice):
            columns, kept = [run] * count, values[0][..., run]
        else:
            columns, kept = self.parted([run]), np.take_along_axis(values[0], run, -1)  # type: ignore[assignment]
        if self._batch:
            discarded = self.facts([np.broadcast_to(discarded, len(places))], float)
        sectors, is_plain = np.zeros(length, np.int64), isinstance(run, slice)
        return Bond(list(columns), [length] * count, [kept], sectors, discarded, is_plain)

    def _factor(self, bond: Bond, side: int, parts: Sequence[Dense], checks: bool) -> Array:
        new, own = self._bond_axes(bond), self._axes(side)
        return self._assembled(parts, own + new if side == ROWS else new + own, self.dtype, checks)

    def _all_shapes(self) -> Iterable[tuple[int, int, int]]:
        return [(*self._shape, 1)]

    def _axes(self, side: int) -> Tiling:
        matrix = self.operands[-1 if side == RIGHT else 0]
        return matrix.tiling[: matrix.split] if side == ROWS else matrix.tiling[matrix.split :]

    def _bond_axes(self, bond: Bond) -> Tiling:
        bond.axes = bond.axes or (self.a.plain_axis(len(bond.sectors)),)
        return bond.axes

    def _assembled(
        self, parts: Sequence[Dense], axes: Tiling, dtype: DType, checks: bool = True
    ) -> Array:
        tiling = self._outer + axes
        if self._spread is not None and not all(axis.extent for axis in tiling):
            home = self._spread.home_for(tiling)
            return self._finished(allocate(self._backend, dense_layout(tiling), dtype, home))
        if self._home is None and len(parts) == 1:
            with self.running(False):
                values = parts[0].astype(dtype, copy=False)
                if checks:
                    self._check_finite(values, None)
                buffer = self.library.buffer_of(values)
            return self._finished(Tensor(self._backend, buffer, dense_layout(tiling), dtype))
        if self._home is None:
            tensor = allocate(self._backend, dense_layout(tiling), dtype)
        else:
            tensor = self._spread_out(tiling, dtype)
        with self.running():
            flat, start = tensor.buffer.memory.view(dtype), 0
            for part in parts:
                flat[start : start + part.size].reshape(part.shape)[...] = part
                start += part.size
            if checks:
                self._check_finite(flat, None)
        return self._finished(tensor)

    def _spread_out(self, tiling: Tiling, dtype: DType) -> Tensor:
        """A tensor of which each rank holds its own matrices, in row-major order."""
        assert self._spread is not None
        pattern, ranks = whole(tiling), np.flatnonzero(np.diff(self._bounds))
        coords = np.zeros((len(ranks), len(tiling)), np.int64)
        coords[:, 0] = np.arange(len(ranks))
        pattern = Pattern(pattern.indices, (sorted_union(self._bounds), *pattern.cuts[1:]), coords)
        blocks = Blocks(pattern, on_ranks(0 * ranks, ranks), Blocks.packed(pattern).strides)
        each = prod(axis.extent for axis in tiling[len(self._batch) :])
        with self.running():
            buffer = self._backend.allocate((self._stop - self._start) * each * dtype.itemsize)
        layout, spread = (
            interned(tiling, False, blocks),
            Spread(self._spread.home_for(tiling), tiling),
        )
        return Tensor(self._backend, buffer, layout, dtype, True, False, spread)


class ByNest(Work):
    """Each element is a sector and a problem, and stays on the rank that holds it."""

    def __init__(self, needs: Needs, operands: Sequence[Matrix]) -> None:
        super().__init__(needs, operands)
        arrays = [matrix.nested for matrix in operands if matrix.nested is not None]
        shapes = list(map(inner_shapes, arrays))
        if len(arrays) < len(operands) or (arrays[0].shape, shapes[0].keys()) != (
            arrays[-1].shape,
            shapes[-1].keys(),
        ):
            raise InvalidError(
                "if a or b is nested, both must be, with elements at the same places"
            )
        extents = {
            position: [_extents(m, own[position]) for m, own in zip(operands, shapes, strict=True)]
            for position in shapes[0]
        }
        for of_operands in extents.values():
            self._check_extents(of_operands)
        self._everyones = [(prod(a[ROWS]), prod(a[COLUMNS]), 1) for a, *_ in extents.values()]
        self.check_size()
        self._elements: dict[tuple[int, ...], Sequence[Dense]] = {}

        def collect(position: tuple[int, ...], *elements: Dense) -> None:
            self._elements[position] = elements

        if self._backend is not self._device:
            arrays = [array.to_device(self._backend.device) for array in arrays]
        foreach_element(collect, arrays, True, True, None)
        # The extents of each element's rows, its columns and the columns of its right side.
        self._sides = [(*extents[at][0], extents[at][-1][COLUMNS]) for at in self._elements]
        self.shapes = [(prod(sides[ROWS]), prod(sides[COLUMNS])) for sides in self._sides]

    def gather(self, operand: int = 0) -> list[Dense]:
        matrix, matrices = self.operands[operand], []
        order = [axis - len(matrix.outer) for axis in matrix.order]
        with self.running():
            for elements in self._elements.values():
                values = elements[operand].astype(self.dtype, copy=False).transpose(order)
                rows, columns = values.shape[: matrix.split], values.shape[matrix.split :]
                matrices.append(values.reshape(prod(rows), prod(columns)))
            self._check_all(matrices, matrix.name)
        return matrices

    def whole_shapes(self) -> list[tuple[int, int]]:
        return self.shapes

    def facts(self, of_problems: Sequence[Any], dtype: Any) -> Any:
        """Zero where there is no element."""
        found = np.zeros(self.a.batch, dtype)
        for own in from_everyone(self._home, list(zip(self._elements, of_problems, strict=True))):
            for position, fact in own:
                found[position] = fact
        return found

    def decide(self, function: Callable[..., T], *of_problems: Sequence[Any]) -> list[T]:
        with self.running():
            return list(map(function, *of_problems))

    def extended(self, bond: Bond, side: int, full: bool) -> Bond:
        widths = [shape[side] for shape in self.shapes] if full else bond.widths
        return Bond(bond.columns, widths, bond.values, bond.sectors, bond.discarded, False)

    def matrix(
        self, parts: Sequence[Dense], sides: tuple[int, int], rule: Rule | None = None
    ) -> Array:
        shapes = [own[sides[0]] + own[sides[1]] for own in self._sides]
        return self._assembled(parts, shapes, sum(map(self._rank, sides)), self.dtype)

    def vector(self, bond: Bond) -> Array:
        is_complex = any(from_everyone(self._home, any(v.dtype.kind == "c" for v in bond.values)))
        dtype = np.result_type(self.dtype, np.complex64) if is_complex else real_type(self.dtype)
        with self.running():
            parts = [self.library.xp.asarray(values) for values in bond.values]
        return self._array(parts, [part.shape for part in parts], 1, dtype)

    def column_sums(self, parts: Sequence[Dense]) -> Array:
        sums = self.each(lambda part: part.sum(axis=0), parts)
        shapes = [own[RIGHT] for own in self._sides]
        return self._assembled(sums, shapes, self._rank(RIGHT), real_type(self.dtype))

    def parted(self, of_problems: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return list(of_problems)

    def _joined(self, values: list[NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
        return values

    def _bond(self, values: list[NDArray[Any]], choices: list[Choice], sort: bool) -> Bond:
        kept = [own[choice.places] for own, choice in zip(values, choices, strict=True)]
        columns = [as_columns(choice.places) for choice in choices]
        discarded = self.facts([choice.discarded for choice in choices], float)
        return Bond(columns, list(map(len, kept)), kept, np.zeros(0, np.int64), discarded, False)

    def _factor(self, bond: Bond, side: int, parts: Sequence[Dense], checks: bool) -> Array:
        shapes = [
            (*own[ROWS], width) if side == ROWS else (width, *own[COLUMNS])
            for own, width in zip(self._sides, bond.widths, strict=True)
        ]
        return self._assembled(parts, shapes, self._rank(side) + 1, self.dtype)

    def _all_shapes(self) -> Iterable[tuple[int, int, int]]:
        return self._everyones

    def _rank(self, side: int) -> int:
        matrix = self.operands[-1 if side == RIGHT else 0]
        return matrix.split if side == ROWS else len(matrix.order) - matrix.split

    def _check_all(self, matrices: Sequence[Dense], name: str | None) -> None:
        if matrices:
            self._check_finite(self.library.xp.concatenate([a.ravel() for a in matrices]), name)

    def _assembled(
        self, parts: Sequence[Dense], shapes: Sequence[Any], inner: int, dtype: DType
    ) -> Array:
        with self.running():
            self._check_all(parts, None)
        return self._array(parts, shapes, inner, dtype)

    def _array(
        self, parts: Sequence[Dense], shapes: Sequence[Any], inner: int, dtype: DType
    ) -> Array:
        with self.running():
            shaped = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        elements = dict(zip(self._elements, shaped, strict=True))
        array = from_elements(elements, self.a.batch, dtype, self._backend, self._home, True, inner)
        return array if self._backend is self._device else array.to_device(self._device.device)


def _extents(matrix: Matrix, shape: tuple[int, ...]) -> Extents:
    extents = tuple(shape[axis - len(matrix.outer)] for axis in matrix.order)
    return extents[: matrix.split], extents[matrix.split :]
