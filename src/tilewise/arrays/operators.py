"""Python's operators as NumPy's functions, for arrays and expressions alike."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

_Self = TypeVar("_Self", bound="Operators")


def operator(name: str, reflected: bool = False) -> Callable[[_Self, Any], _Self]:
    def method(self: _Self, other: Any) -> _Self:
        return self._operate(name, other, self) if reflected else self._operate(name, self, other)

    return method


def operators(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return operator(name), operator(name, reflected=True)


class Operators:
    """All but ``+ - * /``, which expressions build in a way of their own."""

    __slots__ = ()

    def _operate(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __floordiv__, __rfloordiv__ = operators("floor_divide")
    __mod__, __rmod__ = operators("remainder")
    __pow__, __rpow__ = operators("power")
    __and__, __rand__ = operators("bitwise_and")
    __or__, __ror__ = operators("bitwise_or")
    __xor__, __rxor__ = operators("bitwise_xor")
    __lshift__, __rlshift__ = operators("left_shift")
    __rshift__, __rrshift__ = operators("right_shift")
    __lt__, __le__ = operator("less"), operator("less_equal")
    __gt__, __ge__ = operator("greater"), operator("greater_equal")
    __eq__, __ne__ = operator("equal"), operator("not_equal")  # type: ignore[assignment]
    # By identity, as PyTorch's tensors are, so that these can still key a dictionary.
    __hash__ = object.__hash__

    def __abs__(self) -> Self:
        return self._operate("absolute", self)

    def __invert__(self) -> Self:
        return self._operate("invert", self)
