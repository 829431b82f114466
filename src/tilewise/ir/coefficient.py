"""Scalars of a plan: recipes that turn a statement's numbers into a kernel's arguments."""

import cmath
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import COMPLEX64, FLOAT32, DType
from tilewise.errors import InvalidError, brief

_SINGLE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_DOUBLE = sys.float_info.min, sys.float_info.max


class Factor(NamedTuple):
    slot: int
    conj: bool = False
    divides: bool = False


class Coefficient(NamedTuple):
    """A signed product of the statement's scalars; 1 if it has no factors."""

    dtype: DType
    factors: tuple[Factor, ...] = ()
    negative: bool = False

    def number(self, scalars: Sequence[complex]) -> Any:
        """Its value as a Python number."""
        # Starting from the first factor keeps a complex infinity from turning into NaN.
        value: Any = None
        for slot, conj, divides in self.factors:
            scalar = scalars[slot].conjugate() if conj else scalars[slot]
            if divides:
                value = (1 if value is None else value) / scalar if scalar else cmath.inf
            else:
                value = scalar if value is None else value * scalar
        if value is None:
            value = 1
        return -value if self.negative else value

    def value(self, scalars: Sequence[complex]) -> Any:
        """Its value as a NumPy scalar."""
        try:
            return self.dtype.type(self.number(scalars))
        except OverflowError as error:
            given = ", ".join(brief(scalars[factor.slot]) for factor in self.factors)
            raise InvalidError(f"the scalar {given} does not fit in {self.dtype}") from error

    def is_ordinary(self, scalars: Sequence[complex]) -> bool:
        """Whether it can be a product's α; a BLAS takes α = 0 as leave to ignore NaN."""
        least, most = _SINGLE if self.dtype in (FLOAT32, COMPLEX64) else _DOUBLE
        try:
            return bool(least <= abs(self.number(scalars)) <= most)
        except OverflowError:
            return False
