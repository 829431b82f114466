"""The methods and operators that an array has because NumPy's has them.

Those that are functions built on the array class are only declared here: ``api.methods`` supplies
them, and no array can be made without importing that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from tilewise.arrays.calls import InvalidTypeError, with_guarded_methods
from tilewise.arrays.operators import Operators, operators
from tilewise.dtypes import DType

Method: TypeAlias = Callable[..., Any]


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        # Other names for a result of rank 0 keep their value, as they would a number's.
        return self._operate(name, self, other, out=None if self._is_scalar else self)

    return method


@with_guarded_methods
class NumPyMethods(Operators):
    __slots__ = ()
    __array_priority__ = 0.0  # as NumPy's own arrays have it; Dask reads it

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> DType: ...
        def item(self) -> Any: ...

    _read: ClassVar[Method]
    _write: ClassVar[Method]
    _real: ClassVar[Method]
    _imag: ClassVar[Method]
    _cuda_interface: ClassVar[Method]
    _array_ufunc: ClassVar[Method]
    _array_function: ClassVar[Method]
    _repr_html_: ClassVar[Method]
    _block_indexer: ClassVar[Method]
    __array__: ClassVar[Method]
    __array_namespace__: ClassVar[Method]
    __dlpack__: ClassVar[Method]
    __dlpack_device__: ClassVar[Method]

    __add__, __radd__ = operators("add")
    __sub__, __rsub__ = operators("subtract")
    __mul__, __rmul__ = operators("multiply")
    __truediv__, __rtruediv__ = operators("divide")
    __matmul__, __rmatmul__ = operators("matmul")
    __divmod__, __rdivmod__ = operators("divmod")
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __ipow__, __imatmul__ = _in_place("power"), _in_place("matmul")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")

    sum: ClassVar[Method]
    prod: ClassVar[Method]
    min: ClassVar[Method]
    max: ClassVar[Method]
    any: ClassVar[Method]
    all: ClassVar[Method]
    mean: ClassVar[Method]
    var: ClassVar[Method]
    std: ClassVar[Method]
    argmin: ClassVar[Method]
    argmax: ClassVar[Method]
    cumsum: ClassVar[Method]
    cumprod: ClassVar[Method]
    clip: ClassVar[Method]
    round: ClassVar[Method]
    dot: ClassVar[Method]
    trace: ClassVar[Method]
    diagonal: ClassVar[Method]
    squeeze: ClassVar[Method]
    swapaxes: ClassVar[Method]
    ravel: ClassVar[Method]
    flatten: ClassVar[Method]
    take: ClassVar[Method]
    repeat: ClassVar[Method]
    sort: ClassVar[Method]
    argsort: ClassVar[Method]
    searchsorted: ClassVar[Method]
    nonzero: ClassVar[Method]
    matvec: ClassVar[Method]
    rmatvec: ClassVar[Method]
    transpose: ClassVar[Method]
    reshape: ClassVar[Method]

    @property
    def blocks(self) -> Any:
        """Views of whole tiles, to read or to assign: ``A.blocks[0:2, 1]``, as in Dask."""
        return self._block_indexer()

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def real(self) -> Self:
        """A view of a real array; of a complex one, a read-only copy of the real parts."""
        parts: Self = self._real()
        return parts

    @real.setter
    def real(self, value: Any) -> None:
        self.real._write(..., value)

    @property
    def imag(self) -> Self:
        """A read-only copy of the imaginary parts."""
        parts: Self = self._imag()
        return parts

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        view: Self = self.transpose()
        return view

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        view: Self = self.swapaxes(-1, -2)
        return view

    def conj(self) -> Self:
        """The complex conjugate."""
        conjugate: Self = self._operate("conjugate", self)
        return conjugate

    conjugate = conj

    def fill(self, value: complex) -> None:
        """Set every element."""
        self._write(..., value)

    def tolist(self: Any) -> Any:
        """The elements as nested lists, on the host."""
        return self.to_numpy().tolist()

    def __neg__(self) -> Self:
        negative: Self = self._operate("negative", self)
        return negative

    def __pos__(self) -> Self:
        copy: Self = self._operate("positive", self)
        return copy

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self._read, range(len(self)))

    def __contains__(self, value: object) -> bool:
        equal: Any = self == value
        return equal is not False and bool(equal.any())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise InvalidTypeError("only an integer array of rank 0 can stand for an integer")
        return int(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self: Any) -> str:
        """A reduction's result prints as the number that it is."""
        return repr(self) if self._is_empty or self.shape else str(self.to_numpy())

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._cuda_interface()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self._array_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self._array_function(function, types, args, options)
