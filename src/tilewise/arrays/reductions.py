"""Reductions of an expression to a Python number."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import LEAST_SAFE_SQUARE
from tilewise.runtime.tensor import Tensor


def reduce(name: str, form: Form, operands: Sequence[Tensor], scalars: Sequence[Any]) -> Any:
    result, _, skipped_zeros = evaluate(Form("reduce", (form,), (name,)), (), operands, scalars)
    value = result.backend.download(result.buffer).view(result.dtype).item()
    if name == "norm":
        return _root(value, form, operands, scalars)
    if not skipped_zeros or name not in ("prod", "min", "max", "abs_min"):
        return value
    zero = type(value)()
    if name == "prod":
        # The product of the stored values may overflow, but zero times finite numbers is zero.
        finite = cmath.isfinite(value) or math.isfinite(reduce("abs_max", form, operands, scalars))
        return zero if finite else value * zero
    # With the value first, a NaN wins both comparisons.
    return max(value, zero) if name == "max" else min(value, zero)


def _root(square: float, form: Form, operands: Sequence[Tensor], scalars: Sequence[Any]) -> float:
    """The norm, measured again on scaled values if the squares left the range of floats."""
    if LEAST_SAFE_SQUARE <= square < math.inf or math.isnan(square):
        return math.sqrt(square)
    largest = reduce("largest", form, operands, scalars)
    if not 0 < largest < math.inf:
        return float(largest)
    scaled = Form("product", (form, Form("inverse", (SCALAR,))))
    return float(largest * math.sqrt(reduce("squared_norm", scaled, operands, [*scalars, largest])))
