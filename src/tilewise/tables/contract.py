"""Tables of the *contract* primitive: ``C = α·A·B``, or ``C += α·A·B``.

α is the one scalar of a launch. It has the type of the sums, and is finite and not zero.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import DType, arithmetic_type
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import Ints, volumes

Span: TypeAlias = tuple[int, int]  # the lowest and the highest element


@dataclass(frozen=True, eq=False)
class _Product:
    dtype: DType  # of both A and B
    conj_a: bool
    conj_b: bool
    accumulate: bool  # if not, C is never read and may hold anything

    @property
    def sum_dtype(self) -> DType:
        """The type of α and of the sums: float32 for 16-bit floats, otherwise that of A and B."""
        return arithmetic_type(self.dtype)

    @property
    def out_dtype(self) -> DType:
        """The type of C."""
        return self.sum_dtype

    @property
    def _flops_per_term(self) -> int:
        return 8 if self.dtype.kind == "c" else 2

    def _traffic(self, read: int, written: int) -> int:
        passes = 2 if self.accumulate else 1
        return read * self.dtype.itemsize + passes * written * self.out_dtype.itemsize


class Dim(NamedTuple):
    """One index of a ``Contraction``. Its stride is zero in a tensor that lacks it.

    Attributes:
        extent: The number of its values.
        a: Its stride in A, in elements.
        b: Its stride in B.
        c: Its stride in C.
    """

    extent: int
    a: int
    b: int
    c: int


@dataclass(frozen=True, eq=False)
class Contraction(_Product):
    """The table of ``C[batch, m, n] = α Σ_k A[batch, m, k] B[batch, k, n]`` on strided tensors.

    The inputs are A and B, and the one scalar is α, which is finite and not zero. Each of the four
    groups has any number of indices, or none. They are listed slowest first: by their strides in A
    for ``k``, and in C for the others. No extent is 1, and indices that are contiguous with each
    other in all three tensors have been fused.

    Attributes:
        dtype: The type of both A and B.
        conj_a: Whether A is conjugated.
        conj_b: Whether B is conjugated.
        accumulate: Whether the result is added to C. If not, C may hold anything, even NaN.
        batch: The indices of all three tensors.
        m: The indices of A and C.
        n: The indices of B and C.
        k: The summed indices.
        offsets: The first element of A, B and C in their buffers.
        rounds: Whether C has the 16-bit type of A and B, to which each sum is rounded once. Such a
            table never accumulates, and only a back end with a true ``rounds_sums`` is given one.
    """

    batch: tuple[Dim, ...]
    m: tuple[Dim, ...]
    n: tuple[Dim, ...]
    k: tuple[Dim, ...]
    offsets: tuple[int, int, int]
    rounds: bool = False

    @property
    def out_dtype(self) -> DType:
        """The type of C."""
        return self.dtype if self.rounds else self.sum_dtype

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Elements in each of the groups batch, m, n and k."""
        return tuple(prod(d.extent for d in dims) for dims in (self.batch, self.m, self.n, self.k))

    @property
    def flops(self) -> int:
        return self._flops_per_term * prod(self.sizes)

    @property
    def traffic(self) -> int:
        batch, m, n, k = self.sizes
        return self._traffic(batch * (m + n) * k, batch * m * n)

    @property
    def nbytes(self) -> int:
        return 0


class Matrices(NamedTuple):
    """Strided stacks of matrices in one buffer, each with a shape of its own.

    Attributes:
        offsets: The first element of each stack.
        extents: For each stack, the length of its batch, its rows and its columns.
        strides: Likewise, in elements. A stride is meaningless where its extent is 1.
    """

    offsets: Ints
    extents: Ints
    strides: Ints

    @property
    def elements(self) -> int:
        return int(volumes(self.extents).sum())


@dataclass(frozen=True, eq=False)
class GroupedContraction(_Product):
    """The table of a block-sparse product, ``c[j] = α Σ_p a[pair_a[p]] @ b[pair_b[p]]``.

    The inputs and α are as in a ``Contraction``. Every output has at least one pair, and every
    stack of ``a`` and ``b`` is in one. Outputs that use the same row of A's tiles are neighbours,
    in the order of B's columns.

    Attributes:
        dtype: The type of both A and B.
        conj_a: Whether A is conjugated.
        conj_b: Whether B is conjugated.
        accumulate: Whether the result is added to C. If not, C may hold anything, even NaN.
        a: The stacks of A, of shape (batch, m, k).
        b: The stacks of B, of shape (batch, k, n).
        c: The stacks of C, of shape (batch, m, n).
        first: Output ``j`` sums the pairs from ``first[j]`` up to ``first[j + 1]``.
        pair_a: The stack of A in each pair.
        pair_b: The stack of B in each pair.
    """

    a: Matrices
    b: Matrices
    c: Matrices
    first: Ints
    pair_a: NDArray[np.int32]
    pair_b: NDArray[np.int32]
    gathered: int = 0  # bytes of scratch that already hold copies of the operands or the result
    # Where given, A or B may be read anywhere in its span, also outside its stacks.
    spans: tuple[Span | None, Span | None] = (None, None)

    @property
    def workspace_allowance(self) -> int:
        """What a kernel may use, so that all extra memory stays under operands and result."""
        operands = (self.a.elements + self.b.elements) * self.dtype.itemsize
        return max(0, operands + self.c.elements * self.out_dtype.itemsize - self.gathered)

    @cached_property
    def depths(self) -> Ints:
        # The length of the whole sum behind each output.
        return np.add.reduceat(self.a.extents[:, 2][self.pair_a], self.first[:-1])

    @property
    def flops(self) -> int:
        return self._flops_per_term * int(volumes(self.c.extents) @ self.depths)

    @property
    def traffic(self) -> int:
        return self._traffic(self.a.elements + self.b.elements, self.c.elements)

    @property
    def nbytes(self) -> int:
        arrays = (*self.a, *self.b, *self.c, self.first, self.pair_a, self.pair_b)
        return sum(array.nbytes for array in arrays)
