"""The methods and operators that an array has because NumPy's has them.

They call functions that are loaded on first use, since those need the finished array class.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Self

from tilewise.arrays.calls import InvalidTypeError, guarded, with_guarded_methods
from tilewise.arrays.operators import Operators, operators
from tilewise.dtypes import DType

if TYPE_CHECKING:
    from tilewise.arrays.array import Array


class _Method:
    """A function of this package as a method, which takes this object's place once loaded."""

    def __init__(self, module: str, function: str = "") -> None:
        self._module, self._function = module, function

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        module = importlib.import_module(f"{__package__}.{self._module}")
        function = getattr(module, self._function or self._name)
        if not self._name.startswith("_"):
            function = guarded(function)
            function.__name__, function.__qualname__ = self._name, f"Array.{self._name}"
        setattr(self._owner, self._name, function)
        bound: Callable[..., Any] = function.__get__(instance, owner)
        return bound


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._operate(name, self, other, out=self)


@with_guarded_methods
class NumPyMethods(Operators):
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> DType: ...
        def item(self) -> Any: ...

    _operate = _Method("protocols", "operate")
    _read = _Method("indexing", "read")
    _write = _Method("indexing", "write")
    __array__ = _Method("sharing", "as_numpy")
    __dlpack__ = _Method("sharing", "as_capsule")
    __dlpack_device__ = _Method("sharing", "dlpack_device")
    _cuda_interface = _Method("sharing", "cuda_interface")
    _array_ufunc = _Method("protocols", "array_ufunc")
    _array_function = _Method("protocols", "array_function")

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

    sum, prod, min, max = (_Method("reductions") for _ in range(4))
    any, all, mean, var, std = (_Method("reductions") for _ in range(5))
    argmin, argmax = _Method("positions"), _Method("positions")
    cumsum, cumprod = _Method("scans"), _Method("scans")
    _real, _imag = _Method("elementwise", "real"), _Method("elementwise", "imag")
    clip, round = _Method("elementwise"), _Method("elementwise")
    dot, trace, diagonal = _Method("products"), _Method("matrices"), _Method("matrices")
    squeeze, swapaxes, ravel, flatten, take = (_Method("axes") for _ in range(5))
    transpose, reshape = _Method("axes", "transpose_method"), _Method("axes", "reshape_method")

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def real(self) -> Array:
        """A view of a real array; of a complex one, a read-only copy of the real parts."""
        parts: Array = self._real()
        return parts

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Array:
        """A read-only copy of the imaginary parts."""
        parts: Array = self._imag()
        return parts

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        view: Array = self.transpose()
        return view

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        view: Array = self.swapaxes(-1, -2)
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

    def __iter__(self) -> Iterator[Array]:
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
