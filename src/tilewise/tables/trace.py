"""Values whose Python operators append instructions, so that programs are written as formulas."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partialmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewise.dtypes import BOOL, DType, real_type
from tilewise.tables.program import COMPARISONS, Instruction, Op, Program


@dataclass(frozen=True, eq=False)
class Traced:
    """The value of one instruction. Python numbers beside it take on its type."""

    steps: list[Instruction]
    position: int
    known: float | None = None  # its value, if the plan was made for that alone

    @staticmethod
    def emit(steps: list[Instruction], op: Op, dtype: DTypeLike, *args: Any) -> Traced:
        steps.append(Instruction(op, np.dtype(dtype), args))
        return Traced(steps, len(steps) - 1)

    @property
    def dtype(self) -> DType:
        return self.steps[self.position].dtype

    @property
    def kind(self) -> str:
        return self.dtype.kind

    def program(self) -> Program:
        """All instructions so far, with this value as their result."""
        if self.position == len(self.steps) - 1:
            return tuple(self.steps)
        return (*self.steps, Instruction("cast", self.dtype, (self.position,)))

    def like(self, number: Operand) -> Traced:
        """A constant of this value's type; a traced value is passed through."""
        if isinstance(number, Traced):
            return number
        if number == 0:
            return Traced.emit(self.steps, "zero", self.dtype)
        real = real_type(self.dtype)
        constant = Traced.emit(self.steps, "constant", real, real.type(number).item())
        return constant.astype(self.dtype)

    def apply(self, op: Op, *others: Operand) -> Traced:
        args = [self, *map(self.like, others)]
        assert all(arg.dtype == self.dtype for arg in args), op
        dtype = BOOL if op in COMPARISONS else self.dtype
        if op in ("abs", "abs2", "real", "imag"):
            dtype = real_type(dtype)
        elif op == "complex":
            dtype = np.dtype(f"c{2 * dtype.itemsize}")
        return Traced.emit(self.steps, op, dtype, *(arg.position for arg in args))

    def astype(self, dtype: DTypeLike) -> Traced:
        if np.dtype(dtype) == self.dtype:
            return self
        return Traced.emit(self.steps, "cast", dtype, self.position)

    def select(self, chosen: Operand, other: Operand) -> Traced:
        """``chosen`` where this boolean holds, else ``other``; one of them is traced."""
        model = chosen if isinstance(chosen, Traced) else other
        assert isinstance(model, Traced)
        args = self, model.like(chosen), model.like(other)
        return Traced.emit(self.steps, "where", model.dtype, *(arg.position for arg in args))

    @property
    def real(self) -> Traced:
        return self.apply("real") if self.kind == "c" else self

    @property
    def imag(self) -> Traced:
        return self.apply("imag") if self.kind == "c" else self.like(0)

    __neg__ = partialmethod(apply, "neg")
    __abs__ = partialmethod(apply, "abs")
    __add__ = partialmethod(apply, "add")
    __sub__ = partialmethod(apply, "sub")
    __mul__ = partialmethod(apply, "mul")
    __truediv__ = partialmethod(apply, "div")
    __and__ = partialmethod(apply, "bitwise_and")
    __or__ = partialmethod(apply, "bitwise_or")
    __xor__ = partialmethod(apply, "bitwise_xor")
    __lshift__ = partialmethod(apply, "bitwise_left_shift")
    __rshift__ = partialmethod(apply, "bitwise_right_shift")
    __lt__ = partialmethod(apply, "less")
    __le__ = partialmethod(apply, "less_equal")
    equals = partialmethod(apply, "equal")
    copysign = partialmethod(apply, "copysign")
    conj = partialmethod(apply, "conj")

    def __gt__(self, other: Operand) -> Traced:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Traced:
        return self.like(other) <= self

    def __rsub__(self, other: float) -> Traced:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Traced:
        return self.like(other) / self

    def __invert__(self) -> Traced:
        return self ^ (np.iinfo(self.dtype).max if self.kind == "u" else -1)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is known only when its program runs; use select")


Operand: TypeAlias = Traced | float
