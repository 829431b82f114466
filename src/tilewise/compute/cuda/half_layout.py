"""Fits a contraction of 16-bit floats to the rank-5 tensors that Hopper's bulk copies read."""

from typing import NamedTuple

from tilewise.tables import Contraction, Dim

EDGE, DEPTH = 128, 64  # rows and terms of a panel, as in half_sum.cu
ALIGNMENT = 8  # elements in the 16 bytes on which bulk copies insist
_UNIT = Dim(1, 0, 0, 0)
_MAX_EXTENT, _MAX_STRIDE = 2**31 - 2**16, 2**39


class Tensor(NamedTuple):
    """One operand as the copy engine sees it, contiguous axis first; all in elements."""

    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    along_rows: bool  # whether m or n, rather than k, is contiguous

    @property
    def box(self) -> tuple[int, ...]:
        return (DEPTH, DEPTH if self.along_rows else EDGE, 1, 1, 1)

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * s for n, s in zip(self.extents, self.strides, strict=True))


class Layout(NamedTuple):
    """A stack of ``m`` × ``n`` matrices, each summed over the inner, middle and outer ``k``."""

    a: Tensor
    b: Tensor
    m: Dim
    n: Dim
    k: tuple[Dim, ...]
    stack: Dim

    @property
    def steps(self) -> int:
        return -(-self.k[0].extent // DEPTH) * self.k[1].extent * self.k[2].extent

    def transposed(self) -> "Layout":
        """The same work with A and B changing roles; the ``Dim``s then count only for C."""
        return self._replace(a=self.b, b=self.a, m=self.n, n=self.m)


def fit_layout(table: Contraction) -> Layout | str:
    """The layout of ``table``, or the reason why it has none."""
    if not (table.m and table.n and table.k):
        return "it is not a product of matrices"
    m, *more_m = sorted(table.m, key=lambda dim: (dim.a != 1, -dim.extent))
    n, *more_n = sorted(table.n, key=lambda dim: (dim.b != 1, -dim.extent))
    stack, *unplaced = [*table.batch, *more_m, *more_n] or [_UNIT]
    if unplaced or len(table.k) > 3:
        return "it has more than three summed or three other indices"
    inner = max(table.k, key=lambda dim: (1 in (dim.a, dim.b), dim.extent))
    others = [dim for dim in reversed(table.k) if dim is not inner]
    k = (inner, *others, _UNIT, _UNIT)[:3]
    a, b = _tensor(table, 0, m, k, stack), _tensor(table, 1, n, k, stack)
    if a is None or b is None:
        return "an operand is not made of contiguous rows that start at multiples of 16 bytes"
    return Layout(a, b, m, n, k, stack)


def _tensor(
    table: Contraction, slot: int, rows: Dim, k: tuple[Dim, ...], stack: Dim
) -> Tensor | None:
    along_rows = k[0][1 + slot] != 1
    dims = (
        *((rows, k[0]) if along_rows else (k[0], rows)),
        *k[1:],
        stack if stack[1 + slot] else _UNIT,
    )
    extents = tuple(dim.extent for dim in dims)
    strides = tuple(dim[1 + slot] if dim.extent > 1 else ALIGNMENT for dim in dims)
    fits = (
        strides[0] == 1
        and table.offsets[slot] % ALIGNMENT == 0
        and all(0 < stride < _MAX_STRIDE and stride % ALIGNMENT == 0 for stride in strides[1:])
        and max(extents) < _MAX_EXTENT
    )
    return Tensor(table.offsets[slot], extents, strides, along_rows) if fits else None
