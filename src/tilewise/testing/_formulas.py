"""Formulas written once in Python: traced they give a program, and on arrays NumPy's answer."""

import warnings
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.dtypes import DType, real_type
from tilewise.tables import (
    Instruction,
)
from tilewise.tables.program import Op
from tilewise.testing._data import Values


class _Traced:
    def __init__(
        self, steps: list[Instruction], op: Op, dtype: DTypeLike, args: tuple[int, ...] = ()
    ) -> None:
        self.steps, self.dtype, self.position = steps, np.dtype(dtype), len(steps)
        steps.append(Instruction(op, self.dtype, args))

    def apply(self, op: Op, *others: "_Traced") -> "_Traced":
        assert all(other.dtype == self.dtype for other in others)
        dtype = real_type(self.dtype) if op in ("abs", "abs2") else self.dtype
        return _Traced(self.steps, op, dtype, tuple(v.position for v in (self, *others)))

    def astype(self, dtype: DTypeLike) -> "_Traced":
        return self if dtype == self.dtype else _Traced(self.steps, "cast", dtype, (self.position,))

    __neg__ = partialmethod(apply, "neg")
    __abs__ = partialmethod(apply, "abs")
    __add__ = partialmethod(apply, "add")
    __sub__ = partialmethod(apply, "sub")
    __mul__ = partialmethod(apply, "mul")
    __truediv__ = partialmethod(apply, "div")
    conj = partialmethod(apply, "conj")


def abs2(x: Any) -> Any:
    return x.apply("abs2") if isinstance(x, _Traced) else x.real * x.real + x.imag * x.imag


def zero_like(x: Any) -> Any:
    return _Traced(x.steps, "zero", x.dtype) if isinstance(x, _Traced) else np.zeros_like(x)


class Formula:
    """``function(*inputs, *scalars)`` on values of the given types."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[DTypeLike],
        scalars: Sequence[DTypeLike] = (),
    ) -> None:
        self.function = function
        self.inputs: tuple[DType, ...] = tuple(np.dtype(dtype) for dtype in inputs)
        self.scalars: tuple[DType, ...] = tuple(np.dtype(dtype) for dtype in scalars)
        steps: list[Instruction] = []
        function(
            *(_Traced(steps, "input", dtype, (n,)) for n, dtype in enumerate(self.inputs)),
            *(_Traced(steps, "scalar", dtype, (n,)) for n, dtype in enumerate(self.scalars)),
        )
        self.program, self.dtype = tuple(steps), steps[-1].dtype
        self.name = f"{name}-{(*self.inputs, self.dtype)[0]}"

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, inputs: Sequence[Values], scalars: Sequence[Any]) -> Values:
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return np.asarray(self.function(*inputs, *scalars))


def copy(dtype: DTypeLike) -> Formula:
    return Formula("copy", lambda x: x, [dtype])


def convert(source: DTypeLike, target: DTypeLike) -> Formula:
    return Formula(f"to-{np.dtype(target)}", lambda x: x.astype(target), [source])


def zeros(dtype: DTypeLike) -> Formula:
    """The program with no input at all."""
    formula = Formula("zeros", lambda x: x, [dtype])
    formula.inputs, formula.program = (), (Instruction("zero", formula.dtype),)
    formula.function = lambda: np.zeros((), dtype)
    return formula


def fill(dtype: DTypeLike) -> Formula:
    return Formula("fill", lambda a: a, [], [dtype])


def axpy(dtype: DTypeLike) -> Formula:
    return Formula("axpy", lambda y, x, a: y + a * x, [dtype] * 2, [dtype])


def dot(dtype: DTypeLike) -> Formula:
    return Formula("dot", lambda x, y: x * y, [dtype] * 2)
