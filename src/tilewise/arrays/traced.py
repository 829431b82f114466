"""What the rest of the library has to know of ``tw.jit``'s tracing and of ``tw.grad``."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

# In any thread. While there are none, nobody needs to look at the options for one.
open_traces: list[Any] = []
open_tapes: list[Any] = []  # of ``tw.grad``


class NeedsValues(BaseException):
    """Raised by what has no values yet, because it is being traced.

    The nearest public function then becomes one step of the program. This is no ``Exception``, so
    that nothing on the way takes it for a fault of the input.
    """


def needs_values(*_: Any, **__: Any) -> NoReturn:
    raise NeedsValues


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "TracedNumber", *others: Any) -> Any:
        if not all(map(_is_number, others)):
            return NotImplemented
        return self.trace.arithmetic(function, (*others, self) if reflected else (self, *others))

    return method


def _both(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_ | TracedNumber)


class TracedNumber:
    """A number that may differ on each call: an argument, a reduction, or arithmetic on those."""

    __slots__ = ("cell", "kind", "trace")

    def __init__(self, trace: Any, cell: Any, kind: type) -> None:
        self.trace, self.cell, self.kind = trace, cell, kind

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__, __round__ = _arithmetic(abs), _arithmetic(round)
    conjugate = _arithmetic(operator.methodcaller("conjugate"))
    real = property(_arithmetic(operator.attrgetter("real")))
    imag = property(_arithmetic(operator.attrgetter("imag")))

    __bool__ = __int__ = __index__ = __float__ = __complex__ = needs_values
    __array__ = __format__ = __hash__ = needs_values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            raise NeedsValues
        inputs = tuple(x[()] if isinstance(x, np.ndarray) else x for x in inputs)
        if method != "__call__" or options or ufunc.nout > 1 or not all(map(_is_number, inputs)):
            return NotImplemented
        return self.trace.arithmetic(ufunc, inputs)

    def __repr__(self) -> str:
        return f"<a traced {self.kind.__name__}>"

    # Or ``print`` would go by way of ``__format__``.
    __str__ = __repr__
