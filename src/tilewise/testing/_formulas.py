"""Formulas written once in Python: traced they give a program, and on arrays NumPy's answer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.compute.reference import OPERATIONS
from tilewise.dtypes import DType
from tilewise.tables import Instruction
from tilewise.tables.program import Op
from tilewise.tables.trace import Traced
from tilewise.testing._data import Values


def operate(op: Op, x: Any, *others: Any) -> Any:
    return x.apply(op, *others) if isinstance(x, Traced) else OPERATIONS[op](x, *others)


def abs2(x: Any) -> Any:
    return operate("abs2", x)


def constant(number: float, like: Any) -> Any:
    return like.like(number) if isinstance(like, Traced) else np.full_like(like, number)


def zero_like(x: Any) -> Any:
    return constant(0, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    return condition.select(x, y) if isinstance(condition, Traced) else np.where(condition, x, y)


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
            *(Traced.emit(steps, "input", dtype, n) for n, dtype in enumerate(self.inputs)),
            *(Traced.emit(steps, "scalar", dtype, n) for n, dtype in enumerate(self.scalars)),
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
