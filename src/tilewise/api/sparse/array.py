"""The sparse array."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from tilewise.api.asarray import asarray as as_tiled
from tilewise.api.sparse import kernel_views
from tilewise.api.sparse.convert import to_scipy
from tilewise.api.sparse.norms import norm
from tilewise.arrays.array import Array, holding
from tilewise.arrays.calls import with_guarded_methods
from tilewise.arrays.expression import Expression
from tilewise.dtypes import kind_of
from tilewise.errors import InvalidError
from tilewise.runtime.options import options
from tilewise.storage.compressed import slices, tiled
from tilewise.storage.compressed.formats import chosen_format
from tilewise.storage.compressed.storage import Compressed
from tilewise.storage.compressed.values import whole
from tilewise.structure.axis import TileSpec, as_integer, make_tiling
from tilewise.structure.distribution import Distribution, as_distribution
from tilewise.structure.rows import Ints
from tilewise.tensors import convert
from tilewise.tensors.stores import sealed

_REDUCTIONS = ("sum", "prod", "min", "max")


class _ByStorage(type):
    """An array is sparse for as long as it holds entries, whatever made it."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Array) and isinstance(value._storage, Compressed)

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise InvalidError("a sparse array is made by tilewise.sparse.asarray")


@with_guarded_methods
class SparseArray(Array, metaclass=_ByStorage):
    """An array that stores single elements, as ``tw.sparse.asarray`` makes it.

    It takes part in expressions, ``einsum``, operators and functions as any array does. Their
    results are sparse again wherever zeros stay zeros.

    Examples:
        >>> S = 2 * tw.sparse.asarray(np.eye(2))
        >>> isinstance(S, tw.sparse.SparseArray), (S @ tw.ones(2)).tolist()
        (True, [2.0, 2.0])
    """

    __slots__ = ()
    _storage: Compressed

    @property
    def format(self) -> str:
        """One of "csr", "csc", "coo" and "bsr"."""
        return self._storage.format.name

    @property
    def blocksize(self) -> tuple[int, ...] | None:
        """The shape of a block, for BSR."""
        return self._storage.format.blocksize

    @property
    def nnz(self) -> int:
        """The number of stored elements, of which some may be zero."""
        return len(self._storage.entries.points)

    @property
    def data(self) -> Array:
        """The stored values in SciPy's order for this format: read-only, and on the device."""
        return holding(sealed(self._storage.format.data(self._storage.entries)))

    def with_data(self, data: Any) -> SparseArray:
        """Return an array with the same pattern and device, and other values.

        Args:
            data: The new values, in the order and shape of the attribute ``data``. They are copied.

        Examples:
            >>> tw.sparse.asarray(np.eye(2)).with_data([3.0, 4.0]).tolist()
            [[3.0, 0.0], [0.0, 4.0]]
        """
        format, entries = self._storage.format, self._storage.entries
        with options(comm=None):
            given = whole(as_tiled(data, device=self.device, sparse=False)._contents())
        edges = format.blocksize or ()
        if given.layout.shape != (wanted := (self.nnz // math.prod(edges), *edges)):
            raise InvalidError(f"data must have shape {wanted}, not {given.layout.shape}")
        return as_sparse(Compressed(format, format.with_data(entries, given)))

    def asformat(self, format: str, blocksize: tuple[int, int] | None = None) -> SparseArray:
        """Return a copy in another format.

        Args:
            format: ``"csr"``, ``"csc"``, ``"coo"`` or ``"bsr"``.
            blocksize: The shape of a block for ``"bsr"``. It must divide the array's shape.

        Examples:
            >>> tw.sparse.asarray(np.eye(4)).asformat("bsr", (2, 2)).nnz
            8
        """
        chosen = chosen_format(self._storage.format, format, blocksize, self.shape)
        return as_sparse(Compressed.of(chosen, self._storage.entries))

    def redistribute(self, distribution: Distribution) -> Array:
        """Return a block-sparse copy that is distributed over ranks.

        Args:
            distribution: The owners, as in ``tw.asarray``. ``"replicated"`` gives a plain copy.

        Examples:
            >>> tw.sparse.asarray(np.eye(2)).redistribute("replicated").format
            'csr'
        """
        if as_distribution(distribution) == "replicated":
            return self.copy()
        return self.to_tiled().redistribute(distribution)

    def pruned(self) -> SparseArray:
        """A copy without its stored zeros; for BSR, without its blocks of zeros."""
        return as_sparse(Compressed.of(self._storage.format, self._storage.entries.pruned()))

    def to_scipy(self) -> Any:
        """A copy as SciPy's array of this format. 16-bit floats, which it lacks, become float32."""
        return to_scipy(self._storage)

    def to_dense(self, tiles: TileSpec = None) -> Array:
        """Return a dense copy on the same device.

        Args:
            tiles: The tile sizes, as in ``tw.asarray``.

        Examples:
            >>> tw.sparse.asarray(np.eye(4)).to_dense(2).stored_tiles
            4
        """
        tiling = None if tiles is None else make_tiling(tiles, self.shape)
        return holding(tiled.as_dense(self._storage.by_rows, tiling))

    def to_tiled(self, tiles: TileSpec = None) -> Array:
        """Return a block-sparse copy on the same device, with the tiles that are not zero.

        Args:
            tiles: The tile sizes, as in ``tw.asarray``.

        Examples:
            >>> tw.sparse.asarray(np.eye(4)).to_tiled(2).stored_tiles
            2
        """
        tiling = None if tiles is None else make_tiling(tiles, self.shape, True)
        return holding(tiled.as_tiles(self._storage.by_rows.pruned(), tiling))

    def find(self) -> tuple[NDArray[Any], ...]:
        """The elements that are not zero, row by row: their places on each axis, and values."""
        return self._storage.find()

    def map(self, function: Callable[..., Expression], *others: Array) -> Array:
        """Apply a function to each element.

        The result is sparse if the operands are, and the function takes zeros to zero.

        Args:
            function: It is called once, on index expressions, so it is made of operators and
                ufuncs.
            *others: Further operands of the same shape.

        Examples:
            >>> tw.sparse.asarray(np.eye(2)).map(lambda x: 2 * x).tolist()
            [[2.0, 0.0], [0.0, 2.0]]
        """
        return self._computed(self._mapped(function, others), self._names())

    def map_reduce(
        self, function: Callable[..., Expression], op: str = "sum", axis: int | None = None
    ) -> Any:
        """Reduce a function of all elements, stored or not, without making a dense copy.

        Args:
            function: The function, as in ``map``.
            op: ``"sum"``, ``"prod"``, ``"min"`` or ``"max"``.
            axis: The axis to reduce. With None, all are reduced to a number.

        Examples:
            >>> tw.sparse.asarray(np.eye(2)).map_reduce(lambda x: 2 * x)
            4.0
        """
        if not isinstance(op, str) or op not in _REDUCTIONS:
            raise InvalidError(f"op is one of {', '.join(_REDUCTIONS)}, not {op!r}")
        names, reduce = self._names(), getattr(self._mapped(function, ()), op)
        if axis is None:
            return reduce()
        if not -self.ndim <= as_integer(axis, "axis") < self.ndim:
            raise InvalidError(f"axis {axis} is out of range for an array of {self.ndim} axes")
        return self._computed(reduce(names[axis]), tuple(n for n in names if n != names[axis]))

    def norm(self, ord: float | str | None = None) -> float:
        """Return a norm, as ``numpy.linalg.norm`` does.

        Args:
            ord: Any order for a vector. For a matrix it is ``"fro"``, ±1 or ±inf.

        Examples:
            >>> tw.sparse.asarray(np.eye(4)).norm()
            2.0
        """
        return norm(self, ord)

    def is_symmetric(self, tolerance: float = 0.0) -> bool:
        """Return whether the matrix equals its transpose.

        Args:
            tolerance: By how much an element may differ.

        Examples:
            >>> tw.sparse.asarray(np.tri(2)).is_symmetric()
            False
        """
        return self._mirrors(self._indexed(("j", "i")), tolerance)

    def is_hermitian(self, tolerance: float = 0.0) -> bool:
        """Return whether the matrix equals its conjugate transpose.

        Args:
            tolerance: By how much an element may differ.

        Examples:
            >>> tw.sparse.asarray(np.tri(2)).is_hermitian()
            False
        """
        return self._mirrors(self._indexed(("j", "i")).conj(), tolerance)

    def is_upper_triangular(self, k: int = 0) -> bool:
        """Return whether all elements below a diagonal are zero.

        Args:
            k: How far that diagonal lies above the main one.

        Examples:
            >>> tw.sparse.asarray(np.tri(2)).is_upper_triangular(k=-1)
            True
        """
        return bool((self._diagonals() >= as_integer(k, "k")).all())

    def is_lower_triangular(self, k: int = 0) -> bool:
        """Return whether all elements above a diagonal are zero.

        Args:
            k: How far that diagonal lies above the main one.

        Examples:
            >>> tw.sparse.asarray(np.tri(2)).is_lower_triangular()
            True
        """
        return bool((self._diagonals() <= as_integer(k, "k")).all())

    def is_diagonal(self) -> bool:
        """Whether all elements off the main diagonal are zero."""
        return not self._diagonals().any()

    def kernel_view(self) -> np.void:
        """Return the argument for a CUDA kernel's parameter of a type from ``cuda_header``.

        It is valid until this array is dropped or assigned to.
        """
        return kernel_views.kernel_view(self._storage)

    def __repr__(self) -> str:
        blocks = " in {}x{} blocks".format(*self.blocksize) if self.blocksize else ""
        kind = f"{self.format}, {self.nnz:,} stored{blocks}"
        return f"<tilewise.sparse.SparseArray {self.shape} {self.dtype} on {self.device}, {kind}>"

    def _names(self) -> tuple[str, ...]:
        return convert.identity(self.ndim).names

    def _mapped(self, function: Callable[..., Expression], others: tuple[Array, ...]) -> Expression:
        if not all(isinstance(other, Array) and other.shape == self.shape for other in others):
            raise InvalidError(f"the other operands must be arrays of shape {self.shape}")
        if not callable(function):
            raise InvalidError(f"the function must be callable, not {type(function).__name__}")
        value = function(*(array._indexed(self._names()) for array in (self, *others)))
        if not isinstance(value, Expression):
            raise InvalidError("the function must be made of operators and NumPy's ufuncs")
        return value.keep(",".join(self._names()))

    def _computed(self, value: Expression, left: tuple[str, ...]) -> Array:
        result = Array()
        result._evaluate(left, value)
        return result

    def _mirrors(self, image: Expression, tolerance: float) -> bool:
        self._require_matrix()
        if not isinstance(tolerance, int | float | np.integer | np.floating) or not tolerance >= 0:
            raise InvalidError(f"tolerance is a number that is not negative, not {tolerance!r}")
        if self.shape[0] != self.shape[1]:
            return False
        own = self._indexed(("i", "j"))
        apart = own != image
        if tolerance:
            wide = self.dtype if kind_of(self.dtype) in "fc" else "float64"
            apart = apart & ~(abs(own.astype(wide) - image.astype(wide)) <= tolerance)
        return not apart.sum()

    def _diagonals(self) -> Ints:
        """The diagonal of each element that is not zero."""
        self._require_matrix()
        return slices.diagonals(self._storage.entries.pruned())

    def _require_matrix(self) -> None:
        if self.ndim != 2:
            raise InvalidError(f"this asks for a matrix, not an array of shape {self.shape}")


def as_sparse(storage: Compressed) -> SparseArray:
    return cast(SparseArray, holding(storage))


class _Lent:
    """A member of ``SparseArray`` on ``Array``, which has it while it is sparse."""

    def __init__(self, name: str) -> None:
        self._name, self._sparse = name, vars(SparseArray)[name]
        self._usual = getattr(Array, name, None)

    def __get__(self, array: Array | None, owner: type | None = None) -> Any:
        if array is None:
            return self._usual or self._sparse
        member = self._sparse if isinstance(array._storage, Compressed) else self._usual
        if member is None:
            raise AttributeError(f"only a sparse array has the attribute {self._name!r}")
        return member.__get__(array, owner)


def lend_members() -> None:
    for name, member in vars(SparseArray).items():
        if isinstance(member, FunctionType | property):
            setattr(Array, name, _Lent(name))
