"""Formulas written once in Python: traced they give a program, and on arrays NumPy's answer."""

import warnings
from functools import partialmethod

import numpy as np

from tilewise.dtypes import real_type
from tilewise.tables import Instruction


class _Traced:
    def __init__(self, steps, op, dtype, args=()):
        self.steps, self.dtype, self.position = steps, np.dtype(dtype), len(steps)
        steps.append(Instruction(op, self.dtype, args))

    def apply(self, op, *others):
        assert all(other.dtype == self.dtype for other in others)
        dtype = real_type(self.dtype) if op in ("abs", "abs2") else self.dtype
        return _Traced(self.steps, op, dtype, tuple(v.position for v in (self, *others)))

    def astype(self, dtype):
        return self if dtype == self.dtype else _Traced(self.steps, "cast", dtype, (self.position,))

    __neg__ = partialmethod(apply, "neg")
    __abs__ = partialmethod(apply, "abs")
    __add__ = partialmethod(apply, "add")
    __sub__ = partialmethod(apply, "sub")
    __mul__ = partialmethod(apply, "mul")
    __truediv__ = partialmethod(apply, "div")
    conj = partialmethod(apply, "conj")


def abs2(x):
    return x.apply("abs2") if isinstance(x, _Traced) else x.real * x.real + x.imag * x.imag


def zero_like(x):
    return _Traced(x.steps, "zero", x.dtype) if isinstance(x, _Traced) else np.zeros_like(x)


class Formula:
    """``function(*inputs, *scalars)`` on values of the given types."""

    def __init__(self, name, function, inputs, scalars=()):
        self.function = function
        self.inputs, self.scalars = (tuple(map(np.dtype, types)) for types in (inputs, scalars))
        steps = []
        function(
            *(_Traced(steps, "input", dtype, (n,)) for n, dtype in enumerate(self.inputs)),
            *(_Traced(steps, "scalar", dtype, (n,)) for n, dtype in enumerate(self.scalars)),
        )
        self.program, self.dtype = tuple(steps), steps[-1].dtype
        self.name = f"{name}-{(*self.inputs, self.dtype)[0]}"

    def __repr__(self):
        return self.name

    def evaluate(self, inputs, scalars):
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return np.asarray(self.function(*inputs, *scalars))


def copy(dtype):
    return Formula("copy", lambda x: x, [dtype])


def convert(source, target):
    return Formula(f"to-{np.dtype(target)}", lambda x: x.astype(target), [source])


def zeros(dtype):
    """The program with no input at all."""
    formula = Formula("zeros", lambda x: x, [dtype])
    formula.inputs, formula.program = (), (Instruction("zero", formula.dtype),)
    formula.function = lambda: np.zeros((), dtype)
    return formula


def fill(dtype):
    return Formula("fill", lambda a: a, [], [dtype])


def axpy(dtype):
    return Formula("axpy", lambda y, x, a: y + a * x, [dtype] * 2, [dtype])


def dot(dtype):
    return Formula("dot", lambda x, y: x * y, [dtype] * 2)
